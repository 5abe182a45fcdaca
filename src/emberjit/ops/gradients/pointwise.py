"""Gradients of elementwise operations, with eager's choices at kinks, ties and NaN."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import torch

from emberjit.ir.nodes import Node, Operand
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.ops import activations, arithmetic, elementary, logic
from emberjit.ops.declarations import OPERATIONS
from emberjit.ops.gradients.declarations import derive, derive_like
from emberjit.ops.gradients.tape import Tape, Traced

# Eager has this in float32, whatever the type of the gradient.
_SIXTH = float(np.float32(1 / 6))


def same(grad: Traced) -> Traced:
    return grad


def _zeros(grad: Traced, tape: Tape) -> Any:
    return tape.call(torch.zeros_like, grad)


def scaled(x: Traced, factor: Operand) -> Traced:
    return x if factor == 1 else x * factor


def unless(condition: Traced, grad: Traced) -> Any:
    """Zero where the condition holds, whatever the gradient is there."""
    return grad.where(condition.logical_not(), 0.0)


def _is_number(operand: Operand) -> bool:
    return type(operand) is not Tensor


def _is_constant(operand: Operand) -> bool:
    return not isinstance(operand, Node | Expression)


derive(arithmetic.add, x=same, other=lambda grad, alpha: scaled(grad, alpha))
derive(arithmetic.sub, x=same, other=lambda grad, alpha: scaled(-grad, alpha))
derive(arithmetic.rsub, x=lambda grad, alpha: scaled(-grad, alpha), other=same)
derive(arithmetic.mul, x=lambda grad, other: grad * other, other=lambda grad, x: grad * x)
derive(
    arithmetic.true_divide,
    x=lambda grad, other: grad / other,
    other=lambda grad, x, other, tape: -grad * (tape.call(torch.div, x, other) / other),
)
derive_like(arithmetic.div, arithmetic.true_divide)
derive(arithmetic.remainder, arithmetic.fmod, arithmetic.fraction, x=same)
derive(
    arithmetic.addcmul,
    x=same,
    tensor1=lambda grad, tensor2, value: grad * scaled(tensor2, value),
    tensor2=lambda grad, tensor1, value: grad * scaled(tensor1, value),
)
derive(
    arithmetic.addcdiv,
    x=same,
    tensor1=lambda grad, tensor2, value: grad * scaled(tensor2.reciprocal(), value),
    tensor2=lambda grad, tensor1, tensor2, value: (
        -grad * (scaled(tensor1, value) / (tensor2 * tensor2))
    ),
)
derive(
    arithmetic.lerp,
    when=lambda weight: _is_constant(weight) or not _is_number(weight),
    x=lambda grad, weight: grad * (1 - weight),
    end=lambda grad, weight: grad * weight,
    weight=lambda grad, x, end: grad * (end - x),
)
derive(arithmetic.neg, x=lambda grad: -grad)
derive(arithmetic.absolute, x=lambda grad, x: grad * x.sgn())
derive(arithmetic.reciprocal, x=lambda grad, result: -grad * (result * result))
derive(arithmetic.sign, arithmetic.round_down, arithmetic.round_up, x=_zeros)
derive(arithmetic.round_to_zero, arithmetic.round_to_even, x=_zeros)


def _power_by_number(grad: Traced, x: Traced, exponent: Operand, tape: Tape) -> Any:
    exponent = tape.known(exponent)
    return _zeros(grad, tape) if exponent == 0 else grad * (x ** (exponent - 1.0) * exponent)


def _power_by_base(grad: Traced, x: Traced, exponent: Traced) -> Any:
    return unless(exponent.eq(0), grad * (exponent * x ** (exponent - 1)))


def _power_by_exponent(grad: Traced, x: Traced, exponent: Traced, result: Traced) -> Any:
    return grad * unless(x.eq(0) & (exponent >= 0), result * x.cast(result.dtype).log())


derive(arithmetic.power, when=lambda exponent: _is_number(exponent), x=_power_by_number)
derive(
    arithmetic.power,
    when=lambda x, exponent: not _is_number(x) and exponent.dtype.is_floating_point,
    x=_power_by_base,
    exponent=_power_by_exponent,
)
derive(
    arithmetic.power,
    when=lambda x: _is_constant(x) and x > 0,
    exponent=lambda grad, x, exponent, result: grad * (result * math.log(x)),
)
derive(arithmetic.square, x=lambda grad, x: grad * (x * 2))


def _if_it_wins(grad: Traced, is_tied: Traced, loses: Traced) -> Any:
    return unless(loses, (grad / 2).where(is_tied, grad))


derive(
    arithmetic.larger,
    x=lambda grad, x, other: _if_it_wins(grad, x.eq(other), x < other),
    other=lambda grad, x, other: _if_it_wins(grad, x.eq(other), x > other),
)
derive(
    arithmetic.smaller,
    x=lambda grad, x, other: _if_it_wins(grad, x.eq(other), x > other),
    other=lambda grad, x, other: _if_it_wins(grad, x.eq(other), x < other),
)
derive_like(OPERATIONS["max"], arithmetic.larger, when=lambda other: not _is_number(other))
derive_like(OPERATIONS["min"], arithmetic.smaller, when=lambda other: not _is_number(other))


def _passes_bounds() -> bool:
    """Whether a gradient passes a clamp exactly at its bound, which changed in torch 2.14."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu")
        node: Any = one.clone().requires_grad_().clamp(max=1).grad_fn
        return bool(node(one))


_AT_MOST = operator.le if _passes_bounds() else operator.lt


def _between(grad: Traced, x: Traced, min: Operand, max: Operand) -> Any:
    tests = [_AT_MOST(*pair) for pair in ((min, x), (x, max)) if None not in pair]
    return grad.where(functools.reduce(operator.and_, tests), 0.0)


derive(arithmetic.clamp, when=lambda min, max: _is_number(min) and _is_number(max), x=_between)
derive(
    arithmetic.clamp_min,
    when=lambda min: _is_number(min),
    x=lambda grad, x, min: _between(grad, x, min, None),
)
derive(
    arithmetic.clamp_max,
    when=lambda max: _is_number(max),
    x=lambda grad, x, max: _between(grad, x, None, max),
)

for _like, _is_method in (logic.where_function, False), (logic.where_method, True):
    derive(
        logic.choose,
        like=_like,
        when=(lambda is_method: is_method) if _is_method else (lambda is_method: not is_method),
        x=lambda grad, condition: grad.where(condition, 0.0),
        other=lambda grad, condition: unless(condition, grad),
    )
derive(logic.masked_fill, x=lambda grad, mask: grad.masked_fill(mask, 0))
derive(logic.nan_to_num, x=lambda grad, x: grad * x.isfinite())

derive(elementary.square_root, x=lambda grad, result: grad / (result * 2))
derive(elementary.reciprocal_root, x=lambda grad, result: grad * -0.5 * result**3)
derive(
    elementary.hypot,
    x=lambda grad, x, result: grad * (x / result),
    other=lambda grad, other, result: grad * (other / result),
)
derive(elementary.exponential, x=lambda grad, result: grad * result)
derive(elementary.exponential_less_one, x=lambda grad, result: grad * (result + 1))
derive(elementary.power_of_two, x=lambda grad, result: grad * result * math.log(2))
derive(elementary.logarithm, x=lambda grad, x: grad / x)
derive(elementary.logarithm_of_one_plus, x=lambda grad, x: grad / (x + 1))
derive(elementary.log2, x=lambda grad, x: grad / (x * math.log(2)))
derive(elementary.log10, x=lambda grad, x: grad / (x * math.log(10)))
derive(
    elementary.logaddexp,
    x=lambda grad, x, other: grad / ((other - x).exp() + 1),
    other=lambda grad, x, other: grad / ((x - other).exp() + 1),
)
derive(
    elementary.error_function, x=lambda grad, x: (-(x * x)).exp() * (2 / math.sqrt(math.pi)) * grad
)
derive(elementary.sine, x=lambda grad, x: grad * x.cos())
derive(elementary.cosine, x=lambda grad, x: grad * -x.sin())
derive(elementary.tangent, x=lambda grad, result: grad * (result * result + 1))
derive(elementary.arcsine, x=lambda grad, x: grad * (-x * x + 1).rsqrt())
derive(elementary.arccosine, x=lambda grad, x: grad * -(-x * x + 1).rsqrt())
derive(elementary.arctangent, x=lambda grad, x: grad / (x * x + 1))
derive(elementary.area_tangent, x=lambda grad, x: grad / (1 - x * x))
derive(elementary.to_radians, x=lambda grad: grad * (math.pi / 180))
derive(elementary.to_degrees, x=lambda grad: grad * (180 / math.pi))


def _gelu(grad: Traced, x: Traced, approximate: str) -> Any:
    if approximate != "tanh":
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
        return grad * (((x * math.sqrt(0.5)).erf() + 1) * 0.5 + x * density)
    scale, bend, square = math.sqrt(2 / math.pi), 0.044715, x * x
    gate = ((x + square * x * bend) * scale).tanh()
    slope = (1 - gate * gate) * ((square * (3 * bend) + 1) * scale)
    return grad * ((gate + 1) * 0.5 + x * 0.5 * slope)


def _silu(grad: Traced, x: Traced) -> Any:
    gate = x.sigmoid()
    return grad * gate * (x * (1 - gate) + 1)


def _mish(grad: Traced, x: Traced) -> Any:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def _softplus(grad: Traced, x: Traced, beta: Operand, threshold: Operand) -> Any:
    x = scaled(x, beta)
    is_linear = x > threshold
    growth = unless(is_linear, x).exp()
    return grad.where(is_linear, grad * growth / (growth + 1))


def _exponential_unit(grad: Traced, x: Traced, below: Operand, above: float, rate: float) -> Any:
    """The exponent is masked too, since a second derivative would meet its overflow."""
    is_above = x > 0
    growth = scaled(unless(is_above, x), rate).exp()
    return scaled(grad, above).where(is_above, scaled(grad, below) * growth)


def _hardswish(grad: Traced, x: Traced) -> Any:
    return unless(x <= -3, grad.where(x >= 3, grad * (x / 3 + 0.5)))


def _fused(operation: Any, rule: Any) -> None:
    derive(operation, widens=True, x=rule)


_fused(elementary.hyperbolic_tangent, lambda grad, result: grad * (1 - result * result))
_fused(activations.sigmoid, lambda grad, result: grad * (1 - result) * result)
_fused(activations.log_sigmoid, lambda grad, x: grad * (-x).sigmoid())
_fused(activations.gelu, _gelu)
_fused(activations.silu, _silu)
_fused(activations.mish, _mish)
_fused(activations.softplus, _softplus)
_fused(activations.elu, lambda grad, x, alpha: _exponential_unit(grad, x, alpha, 1, 1))
_fused(
    activations.celu,
    lambda grad, x, alpha, tape: _exponential_unit(grad, x, 1, 1, 1 / tape.known(alpha)),
)
_fused(
    activations.selu,
    lambda grad, x: _exponential_unit(
        grad, x, activations.SELU_ALPHA * activations.SELU_SCALE, activations.SELU_SCALE, 1
    ),
)
_fused(activations.hardsigmoid, lambda grad, x: (grad * _SIXTH).where((x > -3) & (x < 3), 0.0))
_fused(activations.hardswish, _hardswish)
_fused(
    activations.leaky_relu, lambda grad, x, negative_slope: grad.where(x > 0, grad * negative_slope)
)
derive(activations.relu, x=lambda grad, result: unless(result <= 0, grad))
_fused(activations.threshold, lambda grad, x, threshold: unless(x <= threshold, grad))
_fused(activations.relu6, lambda grad, x: grad.where((x > 0) & (x < 6), 0.0))
_fused(
    activations.hardtanh,
    lambda grad, x, min_val, max_val: grad.where((x > min_val) & (x < max_val), 0.0),
)
