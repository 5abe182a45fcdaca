"""Sums of products as terms, for the lowerings of matrix products, attention and convolution."""

from __future__ import annotations

import torch

from emberjit.ir import terms
from emberjit.ir.assumptions import Condition
from emberjit.ir.products import BATCH_LOOPS, MOST_TAPS
from emberjit.ir.sizes import hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import Use, View, require
from emberjit.ops.layouts import coincide, contiguous_strides, numel
from emberjit.ops.values import HALVES, Sizes, Value, read

FEWEST_FILTERS = 8  # in a group of a convolution; fewer do not repay copying the windows
FEWEST_WINDOWS = 8  # fewer leave a tile mostly empty, while torch fills its own from several images
FEW_IMAGES = 3
LONGEST_STEP = 1 << 20  # a vector of windows must span no more than an int32 counts
SHORT_SUM = 4  # terms that are better spelled out than given to tiles with one row or one term
_SETTINGS = {name: getattr(torch.backends.mkldnn, name) for name in ("matmul", "conv")}


def has_full_precision(operation: str) -> bool:
    """False once the user has allowed torch to round the float32 factors of an operation."""
    return _SETTINGS[operation].fp32_precision in ("none", "ieee")


def is_contiguous(x: Tensor) -> bool:
    return coincide(x, View(x, x.sizes, contiguous_strides(x.sizes)).tensor())


def require_factors(use: Use, operation: str, *operands: Value) -> None:
    """They have the result's dtype, in which the kernels compute as torch does."""
    dtype = use.result.dtype
    require(all(one.dtype is dtype and 0 not in one.sizes for one in operands))
    require(use.result.is_cpu)  # a GPU's products are cuBLAS's and cuDNN's, with their TF32
    if dtype not in HALVES:
        require(dtype is torch.float32 and has_full_precision(operation))
        use.assume.conditions.append(Condition(has_full_precision, (operation,)))


def contract(
    use: Use, left: Value, right: Value, sizes: Sizes, addend: Value | None = None
) -> Value:
    """The sum of `left * right` over the axes after `sizes`, plus the addend, in float32."""
    rank = len(sizes)
    require_factors(use, "matmul", left, right, *([] if addend is None else [addend]))
    pairs = list(zip(left.sizes, right.sizes))
    require(all((a == 1) == (b == 1) for a, b in pairs[rank:]))
    broadcasting = {a == 1 for a, b in pairs if (a == 1) != (b == 1)}
    depth = numel(left.sizes[rank:])
    is_short = type(depth) is int and depth <= (SHORT_SUM if len(broadcasting) == 1 else 1)
    if is_short or not broadcasting:
        products = left.widen() * right.widen()
        total = products.reduce("add", range(rank, len(pairs))).arrange(range(rank))
        return total if addend is None else total + addend.widen()
    require(sum(size != 1 for size in sizes) <= BATCH_LOOPS + 1)
    if addend is not None and addend.dtype in HALVES:
        return contract(use, left, right, sizes) + addend.widen()
    added = None if addend is None else addend.term
    return Value(terms.Product(torch.float32, sizes, left.term, right.term, added))


def multiply(use: Use, left: Value, right: Value, addend: Value | None = None) -> Value:
    """As `torch.matmul` before it rounds, of operands whose sizes the rule has assumed to fit."""
    batch = use.broadcast(left.sizes[:-2], right.sizes[:-2])
    rows, columns = left.sizes[-2:-1], right.sizes[1:][-1:]

    def axes(x: Value, *last: int | None) -> list[int | None]:
        own = range(len(x.sizes) - 2)
        return [*[None] * (len(batch) - len(own)), *own, *last]

    a, b = len(left.sizes) - 1, len(right.sizes) - 1
    left = left.arrange(axes(left, *[a - 1] * len(rows), *[None] * len(columns), a))
    right = right.arrange(axes(right, *[None] * len(rows), *[b] * len(columns), b - len(columns)))
    return contract(use, left, right, (*batch, *rows, *columns), addend)


def convolve(
    use: Use, x: Tensor, weight: Tensor, sizes: Sizes, groups: int, *options: tuple[int, ...]
) -> Value:
    """As `conv1d` or `conv2d` with no bias. The options are steps, paddings and dilations."""
    count = len(weight.sizes) - 2
    require(count <= 2 and hint(numel(weight.sizes[2:])) <= MOST_TAPS)
    require(hint(weight.sizes[0]) >= FEWEST_FILTERS * groups and use.result.is_contiguous())
    images_in_batch, windows = (hint(numel(own)) for own in (sizes[: -count - 1], sizes[-count:]))
    require(windows >= FEWEST_WINDOWS or images_in_batch <= FEW_IMAGES)
    require(is_contiguous(weight))
    extents = [size + 2 * margin for size, margin in zip(x.sizes[-count:], options[1])]
    span = sum(extent * stride for extent, stride in zip(extents, x.strides[-count:]))
    require(max(options[0]) <= LONGEST_STEP)
    require(use.assume.less(span + numel(extents), 1 << 30))

    def axes(rank: int) -> list[int | None]:
        """Those of a tensor of that rank as a batch, channels, a height and a width."""
        outer = [None, *range(rank - count)][-2:]
        return [*outer, *[None] * (2 - count), *range(rank - count, rank)]

    images, weights = (read(one).arrange(axes(len(one.sizes))) for one in (x, weight))
    require(x.dtype is torch.float32)
    require_factors(use, "conv", images, weights)
    placed = axes(len(sizes))
    full = tuple([1 if axis is None else sizes[axis] for axis in placed])
    steps, paddings, dilations = ((idle, *own)[-2:] for idle, own in zip((1, 0, 1), options))
    term = terms.Convolution(
        x.dtype, full, weights.term, images.term, steps, paddings, dilations, groups
    )
    return Value(term).arrange([at for at, axis in enumerate(placed) if axis is not None])
