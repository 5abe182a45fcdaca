"""Views of arrays, and the functions that return either a view or a copy."""

from __future__ import annotations

import operator

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Expression, Size, exact_quotient
from emberjit.ir.tensors import Tensor
from emberjit.ops.arrays.declarations import ArrayUse, array, declares
from emberjit.ops.declarations import New, View, integer, require, whole
from emberjit.ops.layouts import numel, reshaped_strides
from emberjit.ops.values import Sizes, Unsupported
from emberjit.ops.views import permuted, position


def is_basic(key: Operand) -> bool:
    """Whether indexing with this key gives a view, or one element."""
    items = key if type(key) is tuple else (key,)
    return all(i is None or i is ... or type(i) in (int, Expression, slice) for i in items)


@declares(operator.getitem)
def index(use: ArrayUse, x: Tensor, key: Operand, /) -> View:
    """The key need not have been tried, since that of an assignment is not."""
    require(is_basic(key))
    items = list(key) if type(key) is tuple else [key]
    left_out = len(array(x).sizes) - sum(item is not None and item is not ... for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    require(left_out >= 0 and len(ellipses) < 2)
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * left_out
    axes = zip(x.sizes, x.strides)
    sizes: list[Size] = []
    strides: list[Size] = []
    shift: Size = 0
    for item in items:
        size, stride = (1, 0) if item is None else next(axes)
        if item is None or type(item) is slice:
            start, count, step = _span(use, item or slice(None), size)
            sizes.append(count)
            strides.append(stride * step)
        else:
            start = position(use, item, size)
        shift = shift + start * stride
    return View(x, tuple(sizes), tuple(strides), shift)


def _span(use: ArrayUse, part: slice, size: Size) -> tuple[Size, Size, int]:
    """The first position, the length and the step of a slice that is not empty."""
    step: int = 1 if part.step is None else use.constant(integer(part.step))
    require(step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(operand: Operand, default: Size) -> Size:
        if operand is None:
            return default
        place = integer(operand)
        if use.assume.less(place, 0):
            return low if use.assume.less(place + size, low) else place + size
        return high if use.assume.less(high, place) else place

    start = bound(part.start, low if step > 0 else high)
    stop = bound(part.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    require(use.assume.less(0, distance))
    return start, use.assume.extent((distance + (abs(step) - 1)) // abs(step)), step


@declares(".real")
def itself(use: ArrayUse, x: Tensor, /) -> View:
    return whole(x)


@declares(".T", "transpose", ".transpose")
def transpose(use: ArrayUse, x: Tensor, /, *listed: Operand, axes: Operand = None) -> View:
    rank = len(array(x).sizes)
    given = listed[0] if len(listed) == 1 else listed or axes
    return permuted(x, range(rank)[::-1] if given is None else use.axes(given, rank))


@declares(".mT", "matrix_transpose", "swapaxes", ".swapaxes")
def swap_axes(use: ArrayUse, x: Tensor, first: Operand = -2, second: Operand = -1, /) -> View:
    order = list(range(len(array(x).sizes)))
    one, other = use.axes((first, second), len(order))
    order[one], order[other] = other, one
    return permuted(x, order)


@declares("moveaxis")
def move_axis(use: ArrayUse, x: Tensor, source: Operand, destination: Operand, /) -> View:
    order = list(range(len(array(x).sizes)))
    moved, place = use.axes((source, destination), len(order))
    order.insert(place, order.pop(moved))
    return permuted(x, order)


@declares("squeeze", ".squeeze")
def squeeze(use: ArrayUse, x: Tensor, /, axis: Operand = None) -> View:
    axes = range(len(array(x).sizes))
    dropped = [k for k in axes if x.sizes[k] == 1] if axis is None else use.axes(axis, len(axes))
    return permuted(x, [k for k in axes if k not in dropped])


@declares("expand_dims")
def expand_dims(use: ArrayUse, x: Tensor, /, axis: Operand) -> View:
    added = use.axes(axis, use.array.ndim)
    return index(use, x, tuple(None if k in added else slice(None) for k in range(use.array.ndim)))


@declares("flip")
def flip(use: ArrayUse, x: Tensor, /, axis: Operand = None) -> View:
    axes = range(len(array(x).sizes))
    flipped = axes if axis is None else use.axes(axis, len(axes))
    return index(use, x, tuple(slice(None, None, -1 if k in flipped else 1) for k in axes))


@declares("broadcast_to")
def broadcast(use: ArrayUse, x: Tensor, /, shape: Operand) -> View:
    sizes = use.shape(shape)
    use.expands(array(x).sizes, sizes)
    own = [0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides)]
    return View(x, sizes, (*[0] * (len(sizes) - len(own)), *own))


def _reshaped(use: ArrayUse, x: Tensor, sizes: Sizes) -> New | View:
    strides = reshaped_strides(use.assume, x, sizes)
    if use.copies:
        use.carries = [x]
        return New(sizes, lambda: use.elements(x, use.dtype), filled_as=x.sizes)
    if strides is None:
        raise Unsupported
    return View(x, sizes, strides)


@declares("ravel", ".ravel", ".flatten")
def flatten(use: ArrayUse, x: Tensor, /) -> New | View:
    use.pin(array(x))
    return _reshaped(use, x, (numel(x.sizes),))


@declares(".reshape")
def reshape(use: ArrayUse, x: Tensor, /, *shape: Operand) -> New | View:
    sizes, total = list(use.shape(*shape)), numel(array(x).sizes)
    open_axes = [k for k, size in enumerate(sizes) if isinstance(size, int) and size < 0]
    if open_axes:
        others = numel([size for k, size in enumerate(sizes) if k != open_axes[0]])
        exact = exact_quotient(total, others)
        sizes[open_axes[0]] = use.assume.extent(total // others if exact is None else exact)
    use.same(numel(sizes), total)
    return _reshaped(use, x, tuple(sizes))


@declares("reshape")
def reshape_function(use: ArrayUse, x: Tensor, /, shape: Operand) -> New | View:
    return reshape(use, x, shape)
