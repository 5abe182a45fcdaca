"""Operations that copy elements to new places: joining, padding, flipping and repeating."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Use, integer, operation, require, spread
from emberjit.ops.values import Sizes, Value, concatenate, iota, number, read, where
from emberjit.ops.views import narrowed, replaced


def _common_sizes(use: Use, shapes: Sequence[Sizes]) -> Sizes:
    common = shapes[0]
    for shape in shapes[1:]:
        require(len(shape) == len(common))
        if shape != common:
            common = tuple(map(use.same, common, shape))
    return common


@operation("cat", "concat", "concatenate")
def cat(use: Use, tensors: Sequence[Tensor], dim: Operand = 0) -> New:
    # A tensor of sizes (0,) may be joined to one of any rank.
    parts = [tensor for tensor in tensors if tensor.sizes != (0,)] or list(tensors)
    axis, dtype = use.axis(dim, len(parts[0].sizes)), use.result.dtype
    common = _common_sizes(use, [replaced(part.sizes, axis, 1) for part in parts])
    sizes = replaced(common, axis, sum(part.sizes[axis] for part in parts))

    def formula() -> Value:
        return concatenate([read(p).to(dtype) for p in parts if p.sizes[axis] != 0], axis, sizes)

    return New(sizes, formula)


@operation("stack")
def stack(use: Use, tensors: Sequence[Tensor], dim: Operand = 0) -> New:
    common = _common_sizes(use, [tensor.sizes for tensor in tensors])
    axis, dtype = use.axis(dim, len(common) + 1), use.result.dtype
    sizes = (*common[:axis], len(tensors), *common[axis:])
    axes = [*range(axis), None, *range(axis, len(common))]
    return New(
        sizes, lambda: concatenate([read(t).to(dtype).arrange(axes) for t in tensors], axis, sizes)
    )


@operation("constant_pad_nd")
def pad_with_constant(use: Use, x: Tensor, pad: Sequence[Operand], value: Operand = 0) -> New:
    use.scalar(value, x.dtype)
    kept, sizes = x, x.sizes
    margins: list[tuple[int, Size, Size]] = []
    for axis, pair in zip(range(len(sizes))[::-1], zip(pad[::2], pad[1::2])):
        added: list[Size] = []
        cropped: list[Size] = []
        for amount in map(integer, pair):
            crops = use.assume.less(amount, 0)
            added.append(0 if crops else use.size(amount))
            cropped.append(-amount if crops else 0)
        length = sizes[axis] - sum(cropped)
        use.at_most(0, length)
        kept = narrowed(kept, axis, cropped[0], use.size(length)).tensor()
        sizes = replaced(sizes, axis, use.size(kept.sizes[axis] + sum(added)))
        margins.append((axis, added[0], added[1]))

    def formula() -> Value:
        filling = number(value, x.dtype)
        if 0 in kept.sizes:
            return filling
        result = read(kept)
        for axis, *lengths in margins:
            left, right = (
                [filling.expand(replaced(result.sizes, axis, length))] if length != 0 else []
                for length in lengths
            )
            grown = replaced(result.sizes, axis, sizes[axis])
            result = concatenate([*left, result, *right], axis, grown)
        return result

    return New(sizes, formula)


@operation("pad")
def pad(
    use: Use, x: Tensor, pad: Sequence[Operand], mode: str = "constant", value: Operand = None
) -> New:
    if mode == "constant":
        filling = 0 if value is None else value
        # The number reaches the kernel as a double.
        require(
            x.dtype.is_floating_point or (type(filling) in (int, float) and abs(filling) < 2**53)
        )
        return pad_with_constant.single(use, x, pad, filling)
    use.fallible = True
    sizes = x.sizes
    for axis, left, right in zip(range(len(sizes))[::-1], pad[::2], pad[1::2]):
        sizes = replaced(sizes, axis, sizes[axis] + integer(left) + integer(right))
    return New(sizes)


@operation("flip")
def flip(use: Use, x: Tensor, /, *given: Operand, dims: Operand = None) -> New:
    require(x.sizes)
    axes = use.axes(spread(given or (dims,)), len(x.sizes))

    def formula() -> Value:
        indices = [iota(x.sizes, axis) for axis in range(len(x.sizes))]
        for axis in axes:
            indices[axis] = number(x.sizes[axis] - 1, torch.int64) - indices[axis]
        return read(x).gather(indices, x.sizes, trusted=True)

    return New(x.sizes, formula)


@operation("roll")
def roll(use: Use, x: Tensor, shifts: Operand, dims: Operand = ()) -> New:
    amounts = [integer(shift) for shift in spread((shifts,))]
    axes = use.axes(dims, len(x.sizes))

    def formula() -> Value:
        require(x.sizes and (axes or len(x.sizes) == 1))
        indices = [iota(x.sizes, axis) for axis in range(len(x.sizes))]
        for axis, amount in zip(axes or (0,), amounts):
            size = x.sizes[axis]
            moved = indices[axis] + (-amount) % size
            indices[axis] = where(moved < size, moved, moved - size)
        return read(x).gather(indices, x.sizes, trusted=True)

    return New(x.sizes, formula)


def _repeated(x: Tensor, counts: Sizes) -> New:
    extra = len(counts) - len(x.sizes)
    pairs = list(zip(counts, (1,) * extra + x.sizes))
    axes = [a for axis in range(-extra, len(x.sizes)) for a in (None, axis if axis >= 0 else None)]
    return New(
        tuple([count * size for count, size in pairs]),
        lambda: read(x).arrange(axes),
        filled_as=tuple([size for pair in pairs for size in pair]),
    )


@operation("repeat")
def repeat(use: Use, x: Tensor, /, *counts: Operand, repeats: Operand = None) -> New:
    return _repeated(x, use.sizes(counts or (repeats,)))


@operation("tile")
def tile(use: Use, x: Tensor, /, *given: Operand, dims: Operand = None) -> New:
    counts = use.sizes(given or (dims,))
    return _repeated(x, (1,) * (len(x.sizes) - len(counts)) + counts)


@operation("repeat_interleave")
def repeat_interleave(use: Use, x: Tensor, repeats: Operand, dim: Operand = None) -> New:
    require(x.sizes and (dim is not None or len(x.sizes) == 1))
    rank, count = len(x.sizes), use.size(repeats)
    axis = 0 if dim is None else use.axis(dim, rank)
    return New(
        replaced(x.sizes, axis, x.sizes[axis] * count),
        lambda: read(x).arrange([*range(axis + 1), None, *range(axis + 1, rank)]),
        filled_as=replaced(x.sizes, axis, x.sizes[axis], count),
    )


def _above_diagonal(x: Tensor) -> Value:
    """How far each element of a matrix is above the main diagonal."""
    rank = len(x.sizes)
    return iota(x.sizes, rank - 1) - iota(x.sizes, rank - 2)


@operation("tril", elementwise=True)
def lower_triangle(use: Use, x: Tensor, diagonal: Operand = 0) -> New:
    return New(x.sizes, lambda: where(_above_diagonal(x) <= integer(diagonal), read(x), 0))


@operation("triu", elementwise=True)
def upper_triangle(use: Use, x: Tensor, diagonal: Operand = 0) -> New:
    return New(x.sizes, lambda: where(_above_diagonal(x) >= integer(diagonal), read(x), 0))
