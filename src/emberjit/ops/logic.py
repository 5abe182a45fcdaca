"""Comparisons, tests, bitwise operations, and choosing or overwriting elements."""

from __future__ import annotations

import math

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Use, operation, require
from emberjit.ops.pointwise import FIRST, Mask, pointwise
from emberjit.ops.values import Scalar, Value, apply, copysign, is_nan, number, read, where


def _ordered(x: Value) -> Value:
    return x.to(torch.uint8) if x.dtype is torch.bool else x


@pointwise("eq")
def equal(x: Value, other: Value) -> Value:
    return x.equals(other)


@pointwise("ne", "not_equal")
def not_equal(x: Value, other: Value) -> Value:
    return x.differs(other)


@pointwise("lt", "less")
def less(x: Value, other: Value) -> Value:
    return _ordered(x) < _ordered(other)


@pointwise("le", "less_equal")
def less_equal(x: Value, other: Value) -> Value:
    return _ordered(x) <= _ordered(other)


@pointwise("gt", "greater")
def greater(x: Value, other: Value) -> Value:
    return _ordered(x) > _ordered(other)


@pointwise("ge", "greater_equal")
def greater_equal(x: Value, other: Value) -> Value:
    return _ordered(x) >= _ordered(other)


@pointwise("isnan")
def isnan(x: Value) -> Value:
    return is_nan(x)


@pointwise("isinf")
def isinf(x: Value) -> Value:
    return abs(x).equals(math.inf) if x.is_float else number(False, torch.bool)


@pointwise("isposinf")
def isposinf(x: Value) -> Value:
    return x.equals(math.inf) if x.is_float else number(False, torch.bool)


@pointwise("isneginf")
def isneginf(x: Value) -> Value:
    return x.equals(-math.inf) if x.is_float else number(False, torch.bool)


@pointwise("isfinite")
def isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.is_float else number(True, torch.bool)


@pointwise("signbit", halves=False)
def signbit(x: Value) -> Value:
    return (copysign(1.0, x) if x.is_float else _ordered(x)) < 0


@pointwise("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.to(torch.bool)


@pointwise("logical_and")
def logical_and(x: Value, other: Value) -> Value:
    return x.to(torch.bool) & other.to(torch.bool)


@pointwise("logical_or")
def logical_or(x: Value, other: Value) -> Value:
    return x.to(torch.bool) | other.to(torch.bool)


@pointwise("logical_xor")
def logical_xor(x: Value, other: Value) -> Value:
    return x.to(torch.bool) ^ other.to(torch.bool)


@pointwise("bitwise_not")
def bitwise_not(x: Value) -> Value:
    return ~x


@pointwise("bitwise_and")
def bitwise_and(x: Value, other: Value) -> Value:
    return x & other


@pointwise("bitwise_or")
def bitwise_or(x: Value, other: Value) -> Value:
    return x | other


@pointwise("bitwise_xor")
def bitwise_xor(x: Value, other: Value) -> Value:
    return x ^ other


@pointwise("bitwise_left_shift")
def shift_left(x: Value, other: Value) -> Value:
    return apply("shift_left", x, other)


@pointwise("bitwise_right_shift")
def shift_right(x: Value, other: Value) -> Value:
    return apply("shift_right", x, other)


def _check_branches(use: Use, dtype: torch.dtype, **given: Operand) -> None:
    for operand in given.values():
        if type(operand) is not Tensor:
            use.scalar(operand, dtype)


@pointwise(check=_check_branches)
def where_function(condition: Mask, x: Value, other: Value) -> Value:
    return where(condition, x, other)


@pointwise(check=_check_branches)
def where_method(x: Value, condition: Mask, other: Value) -> Value:
    return where(condition, x, other)


@operation("where", elementwise=True)
def choose(use: Use, /, *args: Operand, **keywords: Operand) -> New:
    return (where_method if use.is_method else where_function).single(use, *args, **keywords)


def _check_filling(use: Use, dtype: torch.dtype, value: Operand, **_: Operand) -> None:
    """Eager takes a tensor's one element as a number, and raises if that overflows."""
    if type(value) is Tensor:
        require(value.dtype is dtype)


@pointwise("masked_fill", promotes=FIRST, check=_check_filling)
def masked_fill(x: Value, mask: Mask, value: Value) -> Value:
    return where(mask, value, x)


@pointwise("fill", promotes=FIRST, check=_check_filling)
def fill(x: Value, value: Value) -> Value:
    return value


@pointwise("zero")
def zero(x: Value) -> Value:
    return number(0, x.dtype)


@operation("copy", elementwise=True)
def copy(use: Use, x: Tensor, other: Operand, non_blocking: bool = False) -> New:
    require(type(other) is Tensor)
    use.expands(other.sizes, x.sizes)
    return New(x.sizes, lambda: read(other))


@pointwise("nan_to_num")
def nan_to_num(
    x: Value,
    nan: Scalar = 0.0,
    posinf: Scalar | None = None,
    neginf: Scalar | None = None,
    *,
    common: torch.dtype,
) -> Value:
    if not x.is_float:
        return x
    limits = torch.finfo(common)
    finite = where(x.equals(math.inf), limits.max if posinf is None else posinf, x)
    finite = where(x.equals(-math.inf), limits.min if neginf is None else neginf, finite)
    return where(is_nan(x), nan, finite)
