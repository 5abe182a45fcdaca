"""Sums, products, quotients, powers, extrema and rounding, bit for bit as eager has them."""

from __future__ import annotations

import operator

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Use, operation, require
from emberjit.ops.pointwise import FIRST, TO_FLOAT, common_dtype, operand_value, pointwise
from emberjit.ops.values import (
    HALVES,
    INTEGERS,
    Scalar,
    Value,
    apply,
    copysign,
    floor,
    is_nan,
    maximum,
    minimum,
    multiply_add,
    number,
    sqrt,
    trunc,
    where,
)

_EITHER = ("x", "other")


def _scaled_sum(x: Value, other: Value, alpha: Scalar, common: torch.dtype, on_gpu: bool) -> Value:
    require((on_gpu or common not in HALVES) and common is not torch.bool)
    return multiply_add(other, alpha, x)


@pointwise("add", host_numbers=_EITHER)
def add(x: Value, other: Value, *, alpha: Scalar = 1, common: torch.dtype, on_gpu: bool) -> Value:
    if alpha != 1:
        return _scaled_sum(x, other, alpha, common, on_gpu)
    return x | other if common is torch.bool else x + other


def _check_negated(use: Use, dtype: torch.dtype, alpha: Operand = 1, **_: Operand) -> None:
    """Eager subtracts by adding with `-alpha`, which must fit too."""
    if dtype in INTEGERS:
        use.scalar(-alpha, dtype)


@pointwise("sub", "subtract", check=_check_negated, host_numbers=_EITHER)
def sub(x: Value, other: Value, *, alpha: Scalar = 1, common: torch.dtype, on_gpu: bool) -> Value:
    return x - other if alpha == 1 else _scaled_sum(x, other, -alpha, common, on_gpu)


@pointwise("rsub", check=_check_negated, host_numbers=_EITHER)
def rsub(x: Value, other: Value, *, alpha: Scalar = 1, common: torch.dtype, on_gpu: bool) -> Value:
    return other - x if alpha == 1 else _scaled_sum(other, x, -alpha, common, on_gpu)


@pointwise("mul", "multiply", unrounded=True, host_numbers=_EITHER)
def mul(x: Value, other: Value) -> Value:
    return x & other if x.dtype is torch.bool else x * other


@pointwise("true_divide", promotes=TO_FLOAT, unrounded=True)
def true_divide(x: Value, other: Value, *, reciprocal: Value | None = None) -> Value:
    return x / other if reciprocal is None else x * reciprocal


def _check_divisor(use: Use, dtype: torch.dtype, other: Operand, **_: Operand) -> None:
    if dtype.is_floating_point:
        return
    if type(other) is Tensor:
        require(not use.result.is_cuda)  # there a division by zero gives a number of torch's choice
        use.fallible = True
    else:
        require(use.assume.holds(operator.ne, other, 0))


def _has_other_sign(remainder: Value, divisor: Value) -> Value:
    return remainder.differs(0) & ((remainder < 0) ^ (divisor < 0))


@pointwise("floor_divide", halves=False, check=_check_divisor)
def floor_divide(x: Value, other: Value, *, reciprocal: Value | None = None) -> Value:
    require(reciprocal is None)  # that one is worked out in float32
    left = apply("rem", x, other)
    if not x.is_float:
        return apply("quot", x, other) - _has_other_sign(left, other).to(x.dtype)
    # As in Python: the quotient of what divides evenly, which is within rounding of a whole number.
    even = (x - left) / other
    even = where(_has_other_sign(left, other), even - 1, even)
    whole = floor(even)
    whole = where(even - whole > 0.5, whole + 1, whole)
    plain = x / other
    return where(other.equals(0), plain, where(even.equals(0), copysign(0.0, plain), whole))


@pointwise(halves=False, check=_check_divisor)
def truncated_divide(x: Value, other: Value, *, reciprocal: Value | None = None) -> Value:
    require(reciprocal is None)  # that one is worked out in float32
    return trunc(x / other) if x.is_float else apply("quot", x, other)


@operation("div", "divide", elementwise=True)
def div(use: Use, x: Operand, other: Operand, *, rounding_mode: str | None = None) -> New:
    divide = {None: true_divide, "floor": floor_divide, "trunc": truncated_divide}[rounding_mode]
    return divide.single(use, x, other)


@pointwise("remainder", check=_check_divisor)
def remainder(x: Value, other: Value) -> Value:
    left = apply("rem", x, other)
    return where(_has_other_sign(left, other), left + other, left)


@pointwise("fmod", check=_check_divisor)
def fmod(x: Value, other: Value) -> Value:
    return apply("rem", x, other)


@pointwise("addcmul")
def addcmul(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1, on_gpu: bool) -> Value:
    require(x.dtype is not torch.bool)
    if on_gpu and value != 1:
        return multiply_add(value, tensor1 * tensor2, x)
    return multiply_add(tensor1 if value == 1 else tensor1 * value, tensor2, x)


@pointwise("addcdiv")
def addcdiv(x: Value, tensor1: Value, tensor2: Value, *, value: Scalar = 1, on_gpu: bool) -> Value:
    if on_gpu:
        return multiply_add(value, tensor1 / tensor2, x)
    return x + (tensor1 if value == 1 else tensor1 * value) / tensor2


@pointwise("lerp", promotes=FIRST, halves=False, host_numbers=("weight",))
def lerp(x: Value, end: Value, weight: Value) -> Value:
    # Rounding to the dtype decides only for a weight very close to a half.
    if weight.constant is not None and abs(weight.constant) < 0.49:
        return multiply_add(weight, end - x, x)
    near = abs(weight) < 0.5
    return multiply_add(where(near, weight, weight - 1), end - x, where(near, x, end))


@pointwise("neg", "negative")
def neg(x: Value) -> Value:
    return -x


@pointwise("abs", "absolute")
def absolute(x: Value) -> Value:
    return abs(x) if x.dtype.is_signed else x


@pointwise("reciprocal", promotes=TO_FLOAT)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise("sign", "sgn")
def sign(x: Value) -> Value:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("copysign", promotes=TO_FLOAT)
def copy_sign(x: Value, other: Value) -> Value:
    return copysign(x, other)


# Eager has a kernel of its own for each of these exponents.
_SPECIAL_EXPONENTS = (0, 1, 2, 3, -1, -2, 0.5, -0.5)


def is_special_exponent(exponent: float) -> bool:
    return exponent in _SPECIAL_EXPONENTS


@operation("pow", elementwise=True)
def power(use: Use, x: Operand, exponent: Operand) -> New:
    dtype = common_dtype((x, exponent))
    shapes = [operand.sizes for operand in (x, exponent) if type(operand) is Tensor]
    if type(x) is not Tensor:
        use.scalar(x, dtype)
    if type(exponent) is not Tensor:
        use.scalar(exponent, dtype)
        if use.assume.holds(is_special_exponent, exponent):
            exponent = use.constant(exponent)
        elif not dtype.is_floating_point:
            require(use.assume.holds(operator.ge, exponent, 0))

    def formula() -> Value:
        base = operand_value(x, dtype).widen()
        if not dtype.is_floating_point:
            require(type(exponent) is int and exponent < 128 and dtype is not torch.bool)
            return _integer_power(base, exponent)
        if exponent in ((0, 1, 2) if dtype is torch.float16 else _SPECIAL_EXPONENTS):
            return _special_power(base, exponent, dtype).to(dtype)
        return apply("pow", base, operand_value(exponent, dtype).widen()).to(dtype)

    return New(use.broadcast(*shapes), formula)


def _integer_power(base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else number(1, base.dtype)
    rest = _integer_power(base * base, exponent // 2)
    return rest * base if exponent % 2 else rest


def _special_power(base: Value, exponent: float, dtype: torch.dtype) -> Value:
    if exponent in (0, 1, 2):
        return _integer_power(base, int(exponent))
    if exponent in (3, -2):
        squared = (base * base).to(dtype).widen()
        return squared * base if exponent == 3 else 1 / squared
    root = base if exponent == -1 else sqrt(base)
    return root if exponent > 0 else 1 / root


@operation("square", elementwise=True)
def square(use: Use, x: Tensor) -> New:
    return power.single(use, x, 2)


@pointwise("maximum")
def larger(x: Value, other: Value) -> Value:
    return x | other if x.dtype is torch.bool else maximum(x, other)


@pointwise("minimum")
def smaller(x: Value, other: Value) -> Value:
    return x & other if x.dtype is torch.bool else minimum(x, other)


@pointwise("fmax")
def fmax(x: Value, other: Value) -> Value:
    require(x.dtype is not torch.bool)
    return where((x < other) | is_nan(x), other, x)


@pointwise("fmin")
def fmin(x: Value, other: Value) -> Value:
    require(x.dtype is not torch.bool)
    return where((x > other) | is_nan(x), other, x)


def clamped(x: Value, low: Scalar | None, high: Scalar | None) -> Value:
    """A NaN on either side wins, and a zero at a bound keeps its own sign."""
    require(x.dtype is not torch.bool)
    for bound, is_beyond in (low, operator.lt), (high, operator.gt):
        if bound is not None:
            limit = bound if isinstance(bound, Value) else number(bound, x.dtype)
            replaced = is_beyond(x, limit)
            if x.is_float and (limit.constant is None or limit.constant != limit.constant):
                replaced = replaced | is_nan(limit)
            x = where(replaced, limit, x)
    return x


def _check_bounds(use: Use, dtype: torch.dtype, **given: Operand) -> None:
    """Eager ignores a bound that an integer type cannot reach, where a conversion would wrap."""
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        require(all(limits.min <= v <= limits.max for v in given.values() if type(v) is int))


@pointwise("clamp", "clip", check=_check_bounds)
def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    return clamped(x, min, max)


@pointwise("clamp_min", check=_check_bounds)
def clamp_min(x: Value, min: Value) -> Value:
    return clamped(x, min, None)


@pointwise("clamp_max", check=_check_bounds)
def clamp_max(x: Value, max: Value) -> Value:
    return clamped(x, None, max)


@pointwise("floor")
def round_down(x: Value) -> Value:
    return floor(x) if x.is_float else x


@pointwise("ceil")
def round_up(x: Value) -> Value:
    return apply("ceil", x) if x.is_float else x


@pointwise("trunc", "fix")
def round_to_zero(x: Value) -> Value:
    return trunc(x) if x.is_float else x


@pointwise("round", "special_round")
def round_to_even(x: Value, *, decimals: int | None = None) -> Value:
    require(decimals is None)
    return apply("round", x) if x.is_float else x


@pointwise("frac")
def fraction(x: Value) -> Value:
    return x - trunc(x)
