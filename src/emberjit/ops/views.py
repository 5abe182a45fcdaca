"""Views, and the operations that return either a view or a copy."""

from __future__ import annotations

from collections.abc import Sequence

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size, exact_quotient, hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import (
    New,
    Outcome,
    Use,
    View,
    integer,
    operation,
    require,
    spread,
    whole,
)
from emberjit.ops.layouts import numel, pin_layout, reshaped_strides
from emberjit.ops.natives import CONVERSIONS
from emberjit.ops.values import Sizes, read


def replaced(sizes: Sizes, axis: int, *items: Size) -> Sizes:
    return (*sizes[:axis], *items, *sizes[axis + 1 :])


def permuted(x: Tensor, axes: Sequence[int]) -> View:
    return View(x, tuple([x.sizes[a] for a in axes]), tuple([x.strides[a] for a in axes]))


def narrowed(x: Tensor, axis: int, start: Size, length: Size) -> View:
    return View(x, replaced(x.sizes, axis, length), x.strides, start * x.strides[axis])


def position(use: Use, index: Operand, size: Size) -> Size:
    """An index that may count from the end, assumed to be in range."""
    place = integer(index)
    if use.assume.less(place, 0):
        place = place + size
        use.at_most(0, place)
    else:
        require(use.assume.less(place, size))
    return place


@operation("detach", "data", "alias", "positive", "real", "conj", "resolve_conj", "resolve_neg")
def alias(use: Use, x: Tensor) -> View:
    return whole(x)


@operation("clone")
def clone(use: Use, x: Tensor, *, memory_format: Operand = None) -> New:
    return New(x.sizes, lambda: read(x))


@operation("to", "type_as", "contiguous", *CONVERSIONS)
def convert(use: Use, x: Tensor, /, *args: Operand, **options: Operand) -> Outcome:
    """The dtypes and devices, which are guarded, and the layout decide whether it copies."""
    for option in (*args, *options.values()):
        if type(option) is not Tensor:
            use.constant(option)
    if use.copies:
        return New(x.sizes, lambda: read(x).to(use.result.dtype))
    pin_layout(use.assume, x)
    return whole(x)


def _resolved(use: Use, requested: Sizes, count: Size) -> Sizes:
    """Sizes that multiply to `count`, with the one that is -1 filled in."""
    if -1 not in requested:
        use.same(numel(requested), count)
        return requested
    axis = requested.index(-1)
    known = numel(replaced(requested, axis))
    missing = exact_quotient(count, known)
    if missing is None:
        require(known != 0)
        missing = count // known
        use.same(missing * known, count)
    return replaced(requested, axis, use.size(missing))


def _reshaped(use: Use, x: Tensor, sizes: Sizes) -> Outcome:
    strides = reshaped_strides(use.assume, x, sizes)
    if strides is None:
        return New(sizes, lambda: read(x), filled_as=x.sizes)
    return View(x, sizes, strides)


@operation("view", "reshape")
def reshape(
    use: Use, x: Tensor, /, *sizes: Operand, size: Operand = None, shape: Operand = None
) -> Outcome:
    requested = sizes or (shape if size is None else size,)
    return _reshaped(use, x, _resolved(use, use.sizes(requested), numel(x.sizes)))


@operation("view_as", "reshape_as")
def reshape_as(use: Use, x: Tensor, other: Tensor) -> Outcome:
    return _reshaped(use, x, _resolved(use, other.sizes, numel(x.sizes)))


@operation("flatten")
def flatten(use: Use, x: Tensor, start_dim: Operand = 0, end_dim: Operand = -1) -> Outcome:
    first, last = use.axes((start_dim, end_dim), len(x.sizes))
    merged = numel(x.sizes[first : last + 1])
    return _reshaped(use, x, (*x.sizes[:first], merged, *x.sizes[last + 1 :]))


@operation("ravel")
def ravel(use: Use, x: Tensor) -> Outcome:
    pin_layout(use.assume, x)
    sizes = (numel(x.sizes),)
    return New(sizes, lambda: read(x), filled_as=x.sizes) if use.copies else View(x, sizes, (1,))


@operation("unflatten")
def unflatten(use: Use, x: Tensor, dim: Operand, sizes: Operand) -> Outcome:
    axis = use.axis(dim, len(x.sizes))
    parts = _resolved(use, use.sizes((sizes,)), x.sizes[axis])
    return _reshaped(use, x, replaced(x.sizes, axis, *parts))


@operation("squeeze")
def squeeze(use: Use, x: Tensor, /, *dims: Operand, dim: Operand = None) -> View:
    rank = len(x.sizes)
    named = spread(dims) if dims else dim
    axes = range(rank) if named is None else use.axes(named, rank)
    return permuted(x, [axis for axis in range(rank) if axis not in axes or x.sizes[axis] != 1])


@operation("unsqueeze")
def unsqueeze(use: Use, x: Tensor, dim: Operand) -> View:
    axis = use.axis(dim, len(x.sizes) + 1)
    stride = x.sizes[axis] * x.strides[axis] if axis < len(x.sizes) else 1
    return View(
        x, (*x.sizes[:axis], 1, *x.sizes[axis:]), (*x.strides[:axis], stride, *x.strides[axis:])
    )


@operation("transpose", "swapdims", "swapaxes")
def transpose(use: Use, x: Tensor, dim0: Operand, dim1: Operand) -> View:
    first, second = use.axes((dim0, dim1), len(x.sizes))
    swapped = {first: second, second: first}
    return permuted(x, [swapped.get(axis, axis) for axis in range(len(x.sizes))])


@operation("t", "T", "H")
def reverse_axes(use: Use, x: Tensor) -> View:
    return permuted(x, range(len(x.sizes))[::-1])


@operation("mT", "mH", "adjoint")
def transpose_matrices(use: Use, x: Tensor) -> Outcome:
    return transpose.outcome(use, x, -1, -2)


@operation("permute")
def permute(use: Use, x: Tensor, /, *order: Operand, dims: Operand = None) -> View:
    return permuted(x, use.axes(spread(order or (dims,)), len(x.sizes)))


@operation("movedim", "moveaxis")
def move_axes(use: Use, x: Tensor, source: Operand, destination: Operand) -> View:
    rank = len(x.sizes)
    moved = dict(zip(use.axes(destination, rank), use.axes(source, rank)))
    rest = (axis for axis in range(rank) if axis not in moved.values())
    return permuted(x, [moved[axis] if axis in moved else next(rest) for axis in range(rank)])


def _expanded(use: Use, x: Tensor, requested: Sizes) -> View:
    extra = len(requested) - len(x.sizes)
    sizes: list[Size] = list(requested[:extra])
    strides: list[Size] = [0] * extra
    for wanted, size, stride in zip(requested[extra:], x.sizes, x.strides):
        stretches = size == 1 and wanted not in (1, -1)
        sizes.append(wanted if stretches else size if wanted == -1 else use.same(size, wanted))
        strides.append(0 if stretches else stride)
    return View(x, tuple(sizes), tuple(strides))


@operation("expand", "broadcast_to")
def expand(use: Use, x: Tensor, /, *sizes: Operand, size: Operand = None) -> View:
    return _expanded(use, x, use.sizes(sizes or (size,)))


@operation("expand_as")
def expand_as(use: Use, x: Tensor, other: Tensor) -> View:
    return _expanded(use, x, other.sizes)


@operation("broadcast_tensors")
def broadcast_tensors(use: Use, tensors: Sequence[Tensor]) -> list[View]:
    require(isinstance(tensors, tuple | list) and tensors)
    sizes = use.broadcast(*(tensor.sizes for tensor in tensors))
    return [_expanded(use, tensor, sizes) for tensor in tensors]


@operation("meshgrid")
def meshgrid(use: Use, tensors: Sequence[Tensor], *, indexing: str | None = None) -> list[View]:
    require(isinstance(tensors, tuple | list) and all(len(t.sizes) == 1 for t in tensors))
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    sizes = tuple([tensors[axis].sizes[0] for axis in axes])
    return [
        View(tensor, sizes, replaced((0,) * len(sizes), axis, tensor.strides[0]))
        for tensor, axis in zip(tensors, axes)
    ]


@operation("select")
def select(use: Use, x: Tensor, dim: Operand, index: Operand) -> View:
    axis = use.axis(dim, len(x.sizes))
    shift = position(use, index, x.sizes[axis]) * x.strides[axis]
    return View(x, replaced(x.sizes, axis), replaced(x.strides, axis), shift)


@operation("narrow")
def narrow(use: Use, x: Tensor, dim: Operand, start: Operand, length: Operand) -> View:
    axis, first, count = use.axis(dim, len(x.sizes)), integer(start), use.size(length)
    if use.assume.less(first, 0):
        first = first + x.sizes[axis]
        use.at_most(0, first)
    use.at_most(first + count, x.sizes[axis])
    return narrowed(x, axis, first, count)


def _pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[View]:
    start: Size = 0
    pieces = []
    for length in lengths:
        pieces.append(narrowed(x, axis, start, length))
        start = start + length
    return pieces


def _even_pieces(use: Use, x: Tensor, axis: int, length: Size) -> list[View]:
    """Pieces of one length and a last one with the rest; how many there are is a constant."""
    size = x.sizes[axis]
    require(hint(length) > 0 and size != 0)
    full = (hint(size) - 1) // hint(length)
    rest = size - full * length
    use.at_most(1, rest)
    use.at_most(rest, length)
    return _pieces(x, axis, [length] * full + [rest])


@operation("split_with_sizes")
def split_with_sizes(use: Use, x: Tensor, split_sizes: Operand, dim: Operand = 0) -> list[View]:
    axis, lengths = use.axis(dim, len(x.sizes)), use.sizes((split_sizes,))
    use.same(sum(lengths), x.sizes[axis])
    return _pieces(x, axis, lengths)


@operation("split")
def split(use: Use, x: Tensor, split_size: Operand, dim: Operand = 0) -> list[View]:
    require(not isinstance(split_size, tuple | list))
    return _even_pieces(use, x, use.axis(dim, len(x.sizes)), use.size(split_size))


@operation("chunk")
def chunk(use: Use, x: Tensor, chunks: Operand, dim: Operand = 0) -> list[View]:
    axis, count = use.axis(dim, len(x.sizes)), use.constant(chunks)
    return _even_pieces(use, x, axis, use.size((x.sizes[axis] + (count - 1)) // count))


@operation("unbind")
def unbind(use: Use, x: Tensor, dim: Operand = 0) -> list[View]:
    axis = use.axis(dim, len(x.sizes))
    sizes, strides = replaced(x.sizes, axis), replaced(x.strides, axis)
    count = use.constant(x.sizes[axis])
    return [View(x, sizes, strides, index * x.strides[axis]) for index in range(count)]


@operation("diagonal")
def diagonal(
    use: Use, x: Tensor, offset: Operand = 0, dim1: Operand = 0, dim2: Operand = 1
) -> View:
    row, column = use.axes((dim1, dim2), len(x.sizes))
    shift = use.constant(offset)
    down, across = max(-shift, 0), max(shift, 0)
    rows, columns = x.sizes[row] - down, x.sizes[column] - across
    length = rows if use.assume.less(rows, columns) else columns
    use.at_most(1, length)
    rest = permuted(x, [axis for axis in range(len(x.sizes)) if axis not in (row, column)])
    return View(
        x,
        (*rest.sizes, length),
        (*rest.strides, x.strides[row] + x.strides[column]),
        down * x.strides[row] + across * x.strides[column],
    )


@operation("unfold")
def unfold(use: Use, x: Tensor, dimension: Operand, size: Operand, step: Operand) -> View:
    require(x.sizes)
    axis, window, hop = use.axis(dimension, len(x.sizes)), use.size(size), use.constant(step)
    use.at_most(window, x.sizes[axis])
    count, stride = (x.sizes[axis] - window) // hop + 1, x.strides[axis]
    sizes, strides = replaced(x.sizes, axis, count), replaced(x.strides, axis, stride * hop)
    return View(x, (*sizes, window), (*strides, stride))
