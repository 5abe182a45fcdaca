"""Softmax and the normalisation layers. Half types are computed in float32 and rounded once."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Use, View, operation, require
from emberjit.ops.layouts import contiguous_strides, numel
from emberjit.ops.values import Value, apply, exp, iota, log, multiply_add, number, read, sqrt


def _shifted(x: Tensor, axis: int, dtype: torch.dtype) -> Value:
    require(x.sizes)
    scores = read(x).to(dtype).widen()
    return scores - scores.reduce("maximum", (axis,))


@operation("softmax", "special_softmax")
def softmax(use: Use, x: Tensor, dim: Operand, dtype: Operand = None) -> New:
    axis, result = use.axis(dim, len(x.sizes)), use.result.dtype

    def formula() -> Value:
        weights = exp(_shifted(x, axis, result))
        return (weights * (1 / weights.reduce("add", (axis,)))).to(result)

    return New(x.sizes, formula)


@operation("log_softmax", "special_log_softmax")
def log_softmax(use: Use, x: Tensor, dim: Operand, dtype: Operand = None) -> New:
    axis, result = use.axis(dim, len(x.sizes)), use.result.dtype

    def formula() -> Value:
        # Along the last axis on a CPU, eager rounds the sum and its logarithm to the result's type.
        rounds = axis == len(x.sizes) - 1 and x.device.type == "cpu"
        scores = _shifted(x, axis, result)
        held = result if rounds else scores.dtype
        total = exp(scores).reduce("add", (axis,)).to(held).widen()
        return (scores - log(total).to(held).widen()).to(result)

    return New(x.sizes, formula)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return x.reduce("add", axes) / numel([x.sizes[axis] for axis in axes])


def _moments(x: Value, axes: Sequence[int], eps: Operand) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the reciprocal of their size."""
    mean = _mean(x, axes)
    centred = x - mean
    return mean, centred, 1 / sqrt(_mean(centred * centred, axes) + number(eps, x.dtype))


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else multiply_add(x, weight, bias)


def _parameter(tensor: Tensor | None, like: Value, first: int | None = None) -> Value | None:
    if tensor is None:
        return None
    value = read(tensor).to(like.dtype)
    return value if first is None else value.placed(first, len(like.sizes))


def _trailing_axes(use: Use, x: Tensor, shape: Operand, *parameters: Tensor | None) -> range:
    sizes = use.sizes((shape,))
    for tensor in (x, *parameters):
        if tensor is not None:
            for size, wanted in zip(reversed(tensor.sizes), reversed(sizes)):
                use.same(size, wanted)
    return range(len(x.sizes) - len(sizes), len(x.sizes))


@operation("layer_norm")
def layer_norm(
    use: Use,
    x: Tensor,
    normalized_shape: Operand,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
    cudnn_enable: bool = True,
) -> New:
    axes = _trailing_axes(use, x, normalized_shape, weight, bias)

    def formula() -> Value:
        v = read(x).widen()
        _, centred, scale = _moments(v, axes, eps)
        return _affine(centred * scale, _parameter(weight, v), _parameter(bias, v)).to(x.dtype)

    return New(x.sizes, formula)


@operation("rms_norm")
def rms_norm(
    use: Use,
    x: Tensor,
    normalized_shape: Operand,
    weight: Tensor | None = None,
    eps: Operand = None,
) -> New:
    axes = _trailing_axes(use, x, normalized_shape, weight)

    def formula() -> Value:
        require(weight is None or weight.dtype is x.dtype)
        v = read(x).widen()
        floor = number(torch.finfo(v.dtype).eps if eps is None else eps, v.dtype)
        scaled = v * (1 / sqrt(_mean(v * v, axes) + floor))
        return _affine(scaled, _parameter(weight, v), None).to(x.dtype)

    return New(x.sizes, formula)


def _per_channel(use: Use, x: Tensor, *parameters: Tensor | None) -> None:
    require(len(x.sizes) > 1)
    for tensor in parameters:
        if tensor is not None:
            require(len(tensor.sizes) == 1)
            use.same(tensor.sizes[0], x.sizes[1])


@operation("group_norm")
def group_norm(
    use: Use,
    x: Tensor,
    num_groups: Operand,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
    cudnn_enabled: bool = True,
) -> New:
    _per_channel(use, x, weight, bias)
    groups, channels = use.constant(num_groups), use.constant(x.sizes[1])
    width, rank = channels // groups, len(x.sizes)

    def formula() -> Value:
        (batch, _, *rest), (outer, step, *inner) = x.sizes, x.strides
        grouped = View(x, (batch, groups, width, *rest), (outer, step * width, step, *inner))
        mean, _, scale = _moments(read(grouped.tensor()).widen(), range(2, rank + 1), eps)
        sizes = (batch, channels) + (1,) * (rank - 2)
        indices = iota(sizes, 0), apply("quot", iota(sizes, 1), width)
        mean, scale = (
            s.arrange((0, 1)).gather(indices, sizes, trusted=True) for s in (mean, scale)
        )
        v = read(x).widen()
        scaled = (v - mean) * scale
        return _affine(scaled, _parameter(weight, v, 1), _parameter(bias, v, 1)).to(x.dtype)

    return New(x.sizes, formula)


def _is_packed(x: Tensor) -> bool:
    """Whether it is contiguous, or an image with its channels last, at every size."""
    orders = [list(range(len(x.sizes)))]
    if len(x.sizes) in (4, 5):
        orders.append([0, *range(2, len(x.sizes)), 1])
    return any(
        all(
            x.sizes[axis] == 1 or x.strides[axis] == stride
            for axis, stride in zip(order, contiguous_strides(tuple(x.sizes[a] for a in order)))
        )
        for order in orders
    )


@operation("batch_norm")
def batch_norm(
    use: Use,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Operand,
    eps: Operand,
    cudnn_enabled: bool,
) -> New:
    _per_channel(use, x, weight, bias, running_mean, running_var)
    if training or running_mean is None or running_var is None:
        return New(x.sizes)

    def formula() -> Value:
        # With any other layout, eager computes the scale in the 16-bit type of the statistics.
        tensors = filter(None, (x, weight, bias, running_mean, running_var))
        require(running_var.dtype.itemsize > 2 or all(map(_is_packed, tensors)))
        v = read(x).widen()
        mean, variance = (
            read(tensor).to(v.dtype).placed(1, len(x.sizes))
            for tensor in (running_mean, running_var)
        )
        scale = _affine(1 / sqrt(variance + number(eps, v.dtype)), _parameter(weight, v, 1), None)
        shift = _affine(-mean, scale, _parameter(bias, v, 1))
        return multiply_add(v, scale, shift).to(x.dtype)

    return New(x.sizes, formula)
