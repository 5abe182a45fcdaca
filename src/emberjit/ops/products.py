"""Matrix products, attention, convolution and pooling."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

import torch

from emberjit.ir.assumptions import Condition
from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.attention import Attention
from emberjit.ops.contractions import contract, convolve, is_contiguous, multiply
from emberjit.ops.declarations import New, Use, operation, require
from emberjit.ops.layouts import numel
from emberjit.ops.movement import pad_with_constant
from emberjit.ops.values import HALVES, Sizes, Value, apply, iota, maximum, read

MOST_POOLED = 9  # places in a window that a kernel spells out


def _product_sizes(use: Use, left: Sizes, right: Sizes) -> Sizes:
    use.same(left[-1], right[-2] if len(right) > 1 else right[0])
    columns = right[-1:] if len(right) > 1 else ()
    return (*use.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


@operation("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot")
def matmul(use: Use, x: Tensor, other: Tensor) -> New:
    def formula() -> Value:
        if len(x.sizes) > 1 or len(other.sizes) > 1:
            return multiply(use, read(x), read(other)).to(x.dtype)
        require(x.sizes != (0,) and x.dtype is not torch.bool)
        return (read(x).widen() * read(other).widen()).reduce("add", (0,)).arrange(()).to(x.dtype)

    return New(_product_sizes(use, x.sizes, other.sizes), formula)


@operation("addmm", "baddbmm", "addmv")
def add_product(
    use: Use, x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Operand = 1, alpha: Operand = 1
) -> New:
    use.scalar(beta, x.dtype)
    use.scalar(alpha, x.dtype)
    sizes = _product_sizes(use, mat1.sizes, mat2.sizes)
    use.expands(x.sizes, sizes)

    def formula() -> Value:
        if beta == alpha == 1:
            return multiply(use, read(mat1), read(mat2), read(x)).to(x.dtype)
        # A factor of zero leaves its operand unread, NaN and all.
        require(x.dtype is torch.float32 and use.assume.holds(_is_factor, alpha))
        scaled: Value = multiply(use, read(mat1), read(mat2)) * alpha
        if use.assume.holds(_is_factor, beta):
            return apply("add", scaled, read(x) * beta)
        require(use.assume.holds(operator.eq, beta, 0))
        return scaled

    return New(sizes, formula)


def _is_factor(number: float) -> bool:
    """Whether it is finite and not zero, in float32 too."""
    return 1e-30 < abs(number) < 1e30


@operation("linear")
def linear(use: Use, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> New:
    sizes = _product_sizes(use, x.sizes, weight.sizes[::-1])
    if bias is not None:
        use.expands(bias.sizes, sizes)

    def formula() -> Value:
        transposed = read(weight).arrange(range(len(weight.sizes))[::-1])
        if bias is None:
            return multiply(use, read(x), transposed).to(x.dtype)
        if x.dtype in HALVES and not _adds_before_rounding(x, bias):
            require(bias.dtype is x.dtype)
            rounded = multiply(use, read(x), transposed).to(x.dtype)
            return (rounded.widen() + read(bias).widen()).to(x.dtype)
        return multiply(use, read(x), transposed, read(bias)).to(x.dtype)

    return New(sizes, formula)


def _adds_before_rounding(x: Tensor, bias: Tensor) -> bool:
    """Whether `linear` is one `addmm`, and not a product and then a sum."""
    is_foldable = is_contiguous(x) and (len(x.sizes) == 3 or len(bias.sizes) == 1)
    return len(x.sizes) == 2 or is_foldable


@operation("outer", "ger")
def outer(use: Use, x: Tensor, vec2: Tensor) -> New:
    def formula() -> Value:
        dtype = use.result.dtype
        require(x.dtype is vec2.dtype and dtype is not torch.bool)
        return (read(x).widen().arrange((0, None)) * read(vec2).widen()).to(dtype)

    return New((*x.sizes, *vec2.sizes), formula)


@operation("einsum")
def einsum(use: Use, equation: str, tensors: Operand, *, path: Operand = None) -> New:
    require(isinstance(tensors, tuple | list) and "->" in equation and "." not in equation)
    inputs, output = equation.replace(" ", "").split("->")
    sizes: dict[str, Size] = {}
    for letters, tensor in zip(inputs.split(","), tensors):
        require(len(set(letters)) == len(letters))
        for letter, size in zip(letters, tensor.sizes):
            (sizes[letter],) = use.broadcast((sizes.get(letter, 1),), (size,))
    # With more operands, torch orders the products by their sizes, and that decides the layout.
    require(len(tensors) == 2)
    kept = tuple([sizes[letter] for letter in output])

    def formula() -> Value:
        axes = [*output, *(letter for letter in sizes if letter not in output)]
        require(len(axes) > len(output))
        left, right = (
            read(tensor).arrange([own.index(axis) if axis in own else None for axis in axes])
            for own, tensor in zip(inputs.split(","), tensors)
        )
        return contract(use, left, right, kept).to(left.dtype)

    return New(kept, formula)


@operation("scaled_dot_product_attention")
def attention(
    use: Use,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Operand = 0.0,
    is_causal: bool = False,
    *,
    scale: Operand = None,
    enable_gqa: bool = False,
) -> New:
    use.constant(dropout_p)
    use.same(query.sizes[-1], key.sizes[-1])
    length = use.same(key.sizes[-2], value.sizes[-2])
    # This picks the kernel, and the kernels lay out their results differently.
    is_fused = use.assume.equal(query.sizes[-1], value.sizes[-1])
    is_allowed: Callable[[], bool] = torch.backends.cuda.flash_sdp_enabled  # on the CPU too
    use.assume.conditions.append(Condition(is_allowed, (), is_allowed()))
    batches = [tensor.sizes[:-2] for tensor in (query, key, value)]
    group = 1
    if enable_gqa:
        require(all(batches))
        heads = [use.constant(batch[-1]) for batch in batches]
        batches = [(*batch[:-1], heads[0]) for batch in batches]
        group = heads[0] // max(1, heads[1])
        is_fused &= heads[1] == heads[2]
    batch = use.broadcast(*batches)
    if attn_mask is not None:
        use.expands(attn_mask.sizes, (*batch, query.sizes[-2], length))
    use.fallible = not query.plain  # elsewhere, the choice of a kernel depends on much more
    sizes = (*batch, query.sizes[-2], value.sizes[-1])
    # The kernels differ over NaN, so only what the fused one takes is lowered.
    is_fused &= all(len(x.sizes) == 4 and x.strides[-1] == 1 for x in (query, key, value))
    is_fused &= len({tuple(map(hint, own)) for own in batches}) == 1
    if not (is_fused and is_allowed() and group):
        return New(sizes)
    lowered = Attention(query, key, value, attn_mask, is_causal, scale, group)
    return New(sizes, lambda: lowered.formula(use), lowered.grouped(sizes) if group > 1 else None)


def _windows(
    use: Use, size: Size, kernel: Size, stride: int, padding: int, dilation: int, ceil: bool = False
) -> Size:
    """How many windows fit along an axis."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    use.at_most(0, room)
    if not ceil:
        return room // stride + 1
    count = (room + (stride - 1)) // stride + 1
    # The last window must start inside the input or its left padding.
    return count if use.assume.less((count - 1) * stride, size + padding) else count - 1


def _channels(use: Use, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, Sizes]:
    """Fix the weight's sizes, and give the number of spatial axes and the batch sizes."""
    for size in (*weight.sizes, *(() if bias is None else bias.sizes)):
        use.constant(size)
    count = len(weight.sizes) - 2
    use.constant(x.sizes[-count - 1])
    # Only in two dimensions do the kernels, which are picked by size, agree on the result's layout.
    require(count == 2 or use.result.is_contiguous())
    return count, x.sizes[: -count - 1]


@operation("conv1d", "conv2d", "conv3d")
def convolution(
    use: Use,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Operand = 1,
    padding: Operand = 0,
    dilation: Operand = 1,
    groups: Operand = 1,
) -> New:
    count, batch = _channels(use, x, weight, bias)
    groups = use.constant(groups)
    strides, dilations = use.constants(stride, count), use.constants(dilation, count)
    if padding == "same":
        # What does not halve goes at the end, where the last windows reach further.
        paddings = tuple(
            [(hint(taps) - 1) * d // 2 for taps, d in zip(weight.sizes[2:], dilations)]
        )
        sizes = (*batch, weight.sizes[0], *x.sizes[-count:])
    else:
        paddings = use.constants(0 if padding == "valid" else padding, count)
        rows = zip(x.sizes[-count:], weight.sizes[2:], strides, paddings, dilations)
        sizes = (*batch, weight.sizes[0], *(_windows(use, *row) for row in rows))

    def formula() -> Value:
        total = convolve(use, x, weight, sizes, groups, strides, paddings, dilations)
        if bias is None:
            return total
        require(bias.dtype is total.dtype)
        return total + read(bias).placed(len(batch), len(sizes))

    return New(sizes, formula)


@operation("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(
    use: Use,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Operand = 1,
    padding: Operand = 0,
    output_padding: Operand = 0,
    groups: Operand = 1,
    dilation: Operand = 1,
) -> New:
    count, batch = _channels(use, x, weight, bias)
    use.fallible = True
    options = (use.constants(o, count) for o in (stride, padding, output_padding, dilation))
    spatial = [
        (size - 1) * step - 2 * margin + spacing * (kernel - 1) + extra + 1
        for size, kernel, step, margin, extra, spacing in zip(
            x.sizes[-count:], weight.sizes[2:], *options
        )
    ]
    return New((*batch, weight.sizes[1] * use.constant(groups), *spatial))


def _largest(use: Use, x: Tensor, sizes: Sizes, ceil: bool, *options: tuple[int, ...]) -> Value:
    """The maximum of each window. The options are taps, steps, paddings and dilations."""
    taps, steps, paddings, dilations = options
    require(math.prod(taps) <= MOST_POOLED and use.result.is_contiguous())
    require(x.dtype.is_floating_point and 0 not in x.sizes)
    margins = [(margin, margin + (step - 1) * ceil) for margin, step in zip(paddings, steps)]
    amounts = [amount for pair in reversed(margins) for amount in pair]
    formula = pad_with_constant.single(use, x, amounts, -math.inf).formula
    assert formula is not None
    padded, positions = formula(), [iota(sizes, axis) for axis in range(len(sizes))]
    outer, inner = positions[: -len(taps)], positions[-len(taps) :]
    items = []
    for place in itertools.product(*map(range, taps)):
        moved = [at * step + k * d for at, step, k, d in zip(inner, steps, place, dilations)]
        items.append(padded.gather([*outer, *moved], sizes, trusted=True).widen())
    return functools.reduce(maximum, items).to(x.dtype)


def _declare_pooling(count: int) -> None:
    @operation(f"max_pool{count}d")
    def max_pool(
        use: Use,
        x: Tensor,
        kernel_size: Operand,
        stride: Operand = None,
        padding: Operand = 0,
        dilation: Operand = 1,
        ceil_mode: bool = False,
    ) -> New:
        step = kernel_size if stride in (None, (), []) else stride
        options = [use.constants(o, count) for o in (kernel_size, step, padding, dilation)]
        spatial = [
            _windows(use, size, kernel, hop, margin, spacing, ceil_mode)
            for size, kernel, hop, margin, spacing in zip(x.sizes[-count:], *options)
        ]
        sizes = (*x.sizes[:-count], *spatial)
        return New(sizes, lambda: _largest(use, x, sizes, ceil_mode, *options))

    @operation(f"max_pool{count}d_with_indices")
    def max_pool_with_indices(use: Use, /, *args: Operand, **keywords: Operand) -> list[New]:
        return [New(max_pool.single(use, *args, **keywords).sizes)] * 2

    @operation(f"avg_pool{count}d")
    def average_pool(
        use: Use,
        x: Tensor,
        kernel_size: Operand,
        stride: Operand = None,
        padding: Operand = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Operand = None,
    ) -> New:
        use.constant(divisor_override)
        use.fallible = count == 3  # it also wants the input to be as large as the kernel
        return New(max_pool.single(use, x, kernel_size, stride, padding, 1, ceil_mode).sizes)

    @operation(f"adaptive_avg_pool{count}d")
    def adaptive_average_pool(use: Use, x: Tensor, output_size: Operand) -> New:
        spatial = use.sizes((output_size,))
        spatial = spatial * count if len(spatial) == 1 else spatial
        axes = range(len(x.sizes) - count, len(x.sizes))

        def mean() -> Value:
            require(all(size == 1 for size in spatial) and 0 not in x.sizes)
            total = read(x).widen().reduce("add", axes)
            return (total / numel(x.sizes[-count:])).to(x.dtype)

        return New((*x.sizes[:-count], *spatial), mean)


for _count in 1, 2, 3:
    _declare_pooling(_count)
