"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math

import torch

from emberjit.ops import values
from emberjit.ops.declarations import require
from emberjit.ops.pointwise import TO_FLOAT, pointwise
from emberjit.ops.values import (
    Value,
    apply,
    atan2,
    copysign,
    cos,
    exp,
    expm1,
    is_nan,
    log,
    log1p,
    maximum,
    sin,
    sqrt,
    where,
)


def _precise(x: Value) -> Value:
    """In float64, for a formula that would lose bits or overflow early in the operand's type."""
    require(x.dtype is torch.float32)
    return x.to(torch.float64)


@pointwise("sqrt", promotes=TO_FLOAT)
def square_root(x: Value) -> Value:
    return sqrt(x)


@pointwise("rsqrt", promotes=TO_FLOAT)
def reciprocal_root(x: Value) -> Value:
    return 1 / sqrt(x)


@pointwise("hypot")
def hypot(x: Value, other: Value) -> Value:
    a, b = _precise(x), _precise(other)
    is_infinite = abs(x).equals(math.inf) | abs(other).equals(math.inf)
    return where(is_infinite, math.inf, sqrt(a * a + b * b).to(x.dtype))


@pointwise("exp", promotes=TO_FLOAT)
def exponential(x: Value) -> Value:
    return exp(x)


@pointwise("expm1", "special_expm1", promotes=TO_FLOAT)
def exponential_less_one(x: Value) -> Value:
    return expm1(x)


@pointwise("exp2", "special_exp2", promotes=TO_FLOAT)
def power_of_two(x: Value) -> Value:
    return exp(_precise(x) * math.log(2)).to(x.dtype)


@pointwise("log", promotes=TO_FLOAT)
def logarithm(x: Value) -> Value:
    return log(x)


@pointwise("log1p", "special_log1p", promotes=TO_FLOAT)
def logarithm_of_one_plus(x: Value) -> Value:
    return log1p(x)


# Programs round these to whole numbers, so they must be exact at the powers of their bases.
@pointwise("log2", promotes=TO_FLOAT)
def log2(x: Value) -> Value:
    return (log(_precise(x)) * math.log2(math.e)).to(x.dtype)


@pointwise("log10", promotes=TO_FLOAT)
def log10(x: Value) -> Value:
    return (log(_precise(x)) * math.log10(math.e)).to(x.dtype)


@pointwise("xlogy", "special_xlogy", promotes=TO_FLOAT, halves=False)
def xlogy(x: Value, other: Value) -> Value:
    return where(x.equals(0) & ~is_nan(other), 0, x * log(other))


@pointwise("logaddexp")
def logaddexp(x: Value, other: Value) -> Value:
    same_infinity = x.equals(other) & abs(x).equals(math.inf)
    return where(same_infinity, x, maximum(x, other) + log1p(exp(-abs(x - other))))


@pointwise("erf", "special_erf", promotes=TO_FLOAT)
def error_function(x: Value) -> Value:
    return values.erf(x)


@pointwise("sin", promotes=TO_FLOAT)
def sine(x: Value) -> Value:
    return sin(x)


@pointwise("cos", promotes=TO_FLOAT)
def cosine(x: Value) -> Value:
    return cos(x)


@pointwise("tan", promotes=TO_FLOAT)
def tangent(x: Value) -> Value:
    return sin(x) / cos(x)


@pointwise("asin", "arcsin", promotes=TO_FLOAT)
def arcsine(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@pointwise("acos", "arccos", promotes=TO_FLOAT)
def arccosine(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@pointwise("atan", "arctan", promotes=TO_FLOAT)
def arctangent(x: Value) -> Value:
    return atan2(x, 1.0)


@pointwise("atan2", "arctan2", promotes=TO_FLOAT)
def angle_of(x: Value, other: Value) -> Value:
    return apply("atan2", x, other)


@pointwise("tanh", promotes=TO_FLOAT)
def hyperbolic_tangent(x: Value) -> Value:
    return values.tanh(x)


@pointwise("atanh", "arctanh", promotes=TO_FLOAT)
def area_tangent(x: Value) -> Value:
    size = abs(x)
    return copysign(0.5 * log1p(2 * size / (1 - size)), x)


@pointwise("deg2rad", promotes=TO_FLOAT)
def to_radians(x: Value) -> Value:
    return x * (math.pi / 180)


@pointwise("rad2deg", promotes=TO_FLOAT)
def to_degrees(x: Value) -> Value:
    return x * (180 / math.pi)
