"""Subscripts, and the operations that pick or place elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Expression, Size
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Outcome, Store, Use, View, integer, operation, require
from emberjit.ops.values import Sizes, Unsupported, Value, iota, number, read, where
from emberjit.ops.views import position, replaced

_INDEX_DTYPES = (torch.int64, torch.int32)


class Pick(NamedTuple):
    """An advanced index, over `width` axes from `axis` on. `sizes` is None for a mask."""

    axis: int
    width: int
    positions: Tensor | Sequence[Operand]
    sizes: Sizes | None


def _width(item: Operand) -> int:
    if item is None or item is Ellipsis:
        return 0
    return len(item.sizes) if type(item) is Tensor and item.dtype is torch.bool else 1


def _bound(use: Use, bound: Operand, size: Size, default: Size) -> Size:
    if bound is None:
        return default
    place = integer(bound)
    if use.assume.less(place, 0):
        place = place + size
        return 0 if use.assume.less(place, 0) else place
    return size if use.assume.less(size, place) else place


def _slice(use: Use, item: slice, size: Size) -> tuple[Size, Size, int]:
    """The start, length and step."""
    step = 1 if item.step is None else use.constant(integer(item.step))
    if item.start is None and item.stop is None and step == 1:
        return 0, size, 1
    start, stop = _bound(use, item.start, size, 0), _bound(use, item.stop, size, size)
    if not use.assume.less(start, stop):
        return start, 0, step
    return start, use.size((stop - start + (step - 1)) // step), step


def _subscript(use: Use, x: Tensor, index: Operand) -> tuple[View, list[Pick]]:
    """The view that the basic indices select, and the advanced ones that apply to it."""
    items = index if type(index) is tuple else (index,)
    skipped = len(x.sizes) - sum(map(_width, items))
    require(sum(item is Ellipsis for item in items) <= 1)
    sizes: list[Size] = []
    strides: list[Size] = []
    picks: list[Pick] = []
    shift: Size = 0
    axis = 0
    for item in items:
        kind = type(item)
        if item is None:
            sizes.append(1)
            strides.append(x.sizes[axis] * x.strides[axis] if axis < len(x.sizes) else 1)
        elif kind is int or kind is Expression:
            shift = shift + position(use, item, x.sizes[axis]) * x.strides[axis]
            axis += 1
        elif kind is slice:
            start, length, step = _slice(use, item, x.sizes[axis])
            shift = shift + start * x.strides[axis]
            sizes.append(length)
            strides.append(x.strides[axis] * step)
            axis += 1
        else:
            width = skipped if item is Ellipsis else _width(item)
            if item is not Ellipsis:
                picks.append(Pick(len(sizes), width, item, _index_sizes(item)))
            sizes += x.sizes[axis : axis + width]
            strides += x.strides[axis : axis + width]
            axis += width
    return View(x, (*sizes, *x.sizes[axis:]), (*strides, *x.strides[axis:]), shift), picks


def _index_sizes(item: Operand) -> Sizes | None:
    if type(item) is Tensor:
        require(item.sizes and item.dtype in (torch.bool, *_INDEX_DTYPES))
        return None if item.dtype is torch.bool else item.sizes
    require(type(item) in (list, tuple) and all(type(i) in (int, Expression) for i in item))
    return (len(item),)


def _positions(index: Tensor) -> Value:
    require(index.dtype in _INDEX_DTYPES)
    return read(index).to(torch.int64)


@operation("getitem")
def getitem(use: Use, x: Tensor, index: Operand) -> Outcome:
    view, picks = _subscript(use, x, index)
    if not picks:
        return view
    use.fallible = True
    picked = {axis for pick in picks for axis in range(pick.axis, pick.axis + pick.width)}
    others = [axis for axis in range(len(view.sizes)) if axis not in picked]
    # The indices' axes replace those that they index if these are adjacent, and else come first.
    first = min(picked) if max(picked) - min(picked) < len(picked) else 0
    before, after = ([view.sizes[a] for a in part] for part in (others[:first], others[first:]))
    shapes = [pick.sizes for pick in picks if pick.sizes is not None]
    if len(shapes) < len(picks):
        require(len(picks) == 1)
        return New((*before, None, *after))
    middle = use.broadcast(*shapes)
    sizes = (*before, *middle, *after)

    def formula() -> Value:
        require(0 not in view.sizes)
        indices = {a: iota(sizes, n + (n >= first) * len(middle)) for n, a in enumerate(others)}
        for pick in picks:
            if not isinstance(pick.positions, Tensor):
                raise Unsupported
            own = _positions(pick.positions)
            own = where(own < 0, own + view.sizes[pick.axis], own)
            indices[pick.axis] = own.placed(first + len(middle) - len(own.sizes), len(sizes))
        return read(view.tensor()).gather([indices[axis] for axis in sorted(indices)], sizes)

    return New(sizes, formula)


@operation("setitem", elementwise=True)
def setitem(use: Use, x: Tensor, index: Operand, value: Operand) -> Store:
    view, picks = _subscript(use, x, index)
    if picks:
        return _fill_under_mask(use, view, picks, value)
    if type(value) is not Tensor:
        use.scalar(value, x.dtype)
        return Store(view, lambda: number(value, x.dtype))
    # Eager drops the leading axes of size 1 that the target lacks.
    extra = max(len(value.sizes) - len(view.sizes), 0)
    require(all(size == 1 for size in value.sizes[:extra]))
    require(value.sizes or value.dtype is x.dtype)  # one element is converted as a number is
    use.expands(value.sizes[extra:], view.sizes)
    return Store(view, lambda: read(value).arrange(range(extra, len(value.sizes))))


def _fill_under_mask(use: Use, view: View, picks: Sequence[Pick], value: Operand) -> Store:
    axis, _, mask, sizes = picks[0]
    if len(picks) > 1 or sizes is not None or not isinstance(mask, Tensor):
        raise Unsupported
    use.scalar(value, view.source.dtype)
    for size, own in zip(mask.sizes, view.sizes[axis:]):
        use.same(size, own)
    require(mask.memory is not view.source.memory)
    return Store(
        view,
        lambda: where(
            read(mask).placed(axis, len(view.sizes)),
            number(value, view.source.dtype),
            read(view.tensor()),
        ),
    )


def _take_along(use: Use, x: Tensor, axis: int, sizes: Sizes, first: int, index: Tensor) -> New:
    """`x` at `index` along one axis; the index's own axes start at `first` among the sizes."""
    use.fallible = True
    rank, extra = len(x.sizes), len(sizes) - len(x.sizes)

    def formula() -> Value:
        require(0 not in x.sizes)
        chosen = _positions(index).placed(first, len(sizes))
        indices = [
            chosen if a == axis else iota(sizes, a + extra * (a > axis)) for a in range(rank)
        ]
        return read(x).gather(indices, sizes)

    return New(sizes, formula)


@operation("embedding")
def embedding(
    use: Use,
    weight: Tensor,
    indices: Tensor,
    padding_idx: Operand = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> New:
    return _take_along(use, weight, 0, (*indices.sizes, *weight.sizes[1:]), 0, indices)


@operation("index_select")
def index_select(use: Use, x: Tensor, dim: Operand, index: Tensor) -> New:
    require(x.sizes)
    axis = use.axis(dim, len(x.sizes))
    sizes = replaced(x.sizes, axis, *(index.sizes or (1,)))
    return _take_along(use, x, axis, sizes, axis, index)


@operation("gather")
def gather(use: Use, x: Tensor, dim: Operand, index: Tensor, *, sparse_grad: bool = False) -> New:
    require(x.sizes and len(x.sizes) == len(index.sizes))
    axis = use.axis(dim, len(x.sizes))
    for wanted, size in zip(replaced(index.sizes, axis), replaced(x.sizes, axis)):
        use.at_most(wanted, size)
    return _take_along(use, x, axis, index.sizes, 0, index)


@operation(
    *("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill"),
    *("index_put", "isin", "bucketize", "bernoulli"),
)
def keeps_sizes(use: Use, x: Operand, /, *args: Operand, **keywords: Operand) -> New:
    require(type(x) is Tensor)
    use.fallible = True
    return New(x.sizes)


@operation("nonzero", "argwhere")
def nonzero(use: Use, x: Tensor, *, as_tuple: bool = False) -> New:
    require(not as_tuple)
    return New((None, len(x.sizes)))


@operation("masked_select")
def masked_select(use: Use, x: Tensor, mask: Tensor) -> New:
    return New((None,))
