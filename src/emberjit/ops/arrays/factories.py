"""New arrays: filled, counted, converted and joined."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor
from emberjit.ops.arrays.declarations import ArrayUse, array, declares, narrows, sizes_of
from emberjit.ops.arrays.ufuncs import keep_in_int64
from emberjit.ops.declarations import New, View, integer, require, whole
from emberjit.ops.values import Sizes, Value, concatenate, iota, number


def _filled(use: ArrayUse, sizes: Sizes, value: Operand, *options: Operand) -> New:
    for option in options:
        use.constant(option)
    if value is None:
        return New(sizes)
    require(not sizes_of(value))
    keep_in_int64(use, value)
    return New(sizes, lambda: use.elements(value, use.dtype))


def _declare_filled(name: str, value: bool | None) -> None:
    @declares(name)
    def fill(use: ArrayUse, shape: Operand, dtype: Operand = None, order: Operand = None) -> New:
        return _filled(use, use.shape(shape), value, dtype, order)

    @declares(f"{name}_like")
    def fill_like(use: ArrayUse, x: Tensor, /, dtype: Operand = None, order: Operand = None) -> New:
        return _filled(use, array(x).sizes, value, dtype, order)


_declare_filled("zeros", False)
_declare_filled("ones", True)
_declare_filled("empty", None)


@declares("full")
def full(use: ArrayUse, shape: Operand, fill_value: Operand, dtype: Operand = None) -> New:
    return _filled(use, use.shape(shape), fill_value, dtype)


@declares("full_like")
def full_like(use: ArrayUse, x: Tensor, /, fill_value: Operand, dtype: Operand = None) -> New:
    return _filled(use, array(x).sizes, fill_value, dtype)


@declares("arange")
def count_up(
    use: ArrayUse, first: Operand, stop: Operand = None, /, *, dtype: Operand = None
) -> New:
    use.constant(dtype)
    start, end = (0, integer(first)) if stop is None else (integer(first), integer(stop))
    keep_in_int64(use, start)
    keep_in_int64(use, end)
    sizes = (use.size(end - start),)

    def formula() -> Value:
        require(use.dtype is torch.int64 or (use.dtype is torch.float64 and start == 0))
        return (iota(sizes, 0) + number(start, torch.int64)).to(use.dtype)

    return New(sizes, formula)


def converted(use: ArrayUse, x: Tensor) -> Value:
    """The elements in the result's dtype, whatever that loses."""
    source, target = use.elements(x, x.dtype), use.dtype
    use.carries = [x]
    if narrows(x.dtype, target):
        use.flags = True
        if not target.is_floating_point:
            # Out of range the answer depends on the processor, with or without a warning.
            low, high = torch.iinfo(target).min - 1.0, torch.iinfo(target).max + 1.0
            require(low < float(use.arrays[x].min()) and float(use.arrays[x].max()) < high)
            use.failure = ~((source > low) & (source < high))
    return source.to(target)


@declares("array", "asarray", "asanyarray", "ascontiguousarray", "astype", ".astype")
def convert(
    use: ArrayUse,
    x: Operand,
    /,
    dtype: Operand = None,
    *,
    order: Operand = None,
    copy: Operand = None,
) -> New | View:
    for option in (dtype, order, copy):
        use.constant(option)
    if type(x) is not Tensor:
        for item in _numbers_in(x):
            require(type(item) is not Tensor and not sizes_of(item))
            keep_in_int64(use, item)
        return New(use.array.shape)
    use.pin(x)
    return New(x.sizes, lambda: converted(use, x)) if use.copies else whole(x)


def _numbers_in(operand: Operand) -> Iterator[Operand]:
    if type(operand) in (tuple, list):
        for item in operand:
            yield from _numbers_in(item)
    else:
        yield operand


@declares("copy", ".copy")
def copy(use: ArrayUse, x: Tensor, /, order: Operand = None) -> New:
    use.constant(order)
    return New(array(x).sizes, lambda: converted(use, x))


def _joined(use: ArrayUse, shapes: list[Sizes], axis: int, parts: Callable[[], list[Value]]) -> New:
    length: Size = sum(shape[axis] for shape in shapes)
    sizes = list(shapes[0])
    for shape in shapes:
        sizes = [length if k == axis else use.same(sizes[k], n) for k, n in enumerate(shape)]

    def formula() -> Value:
        require(all((*s[:axis], length, *s[axis + 1 :]) == tuple(sizes) for s in shapes))
        return concatenate(parts(), axis, tuple(sizes))

    return New(sizes, formula)


@declares("concatenate")
def join(use: ArrayUse, arrays: Operand, /, axis: Operand = 0) -> New:
    require(type(arrays) in (tuple, list) and axis is not None)
    shapes = [array(x).sizes for x in arrays]
    along = use.axis(axis, len(shapes[0]))
    return _joined(use, shapes, along, lambda: [use.elements(x, use.dtype) for x in arrays])


@declares("stack")
def stack(use: ArrayUse, arrays: Operand, /, axis: Operand = 0) -> New:
    require(type(arrays) in (tuple, list))
    rank = len(array(arrays[0]).sizes)
    along = use.axis(axis, rank + 1)
    shapes = [(*array(x).sizes[:along], 1, *x.sizes[along:]) for x in arrays]
    axes = [*range(along), None, *range(along, rank)]
    return _joined(
        use, shapes, along, lambda: [use.elements(x, use.dtype).arrange(axes) for x in arrays]
    )
