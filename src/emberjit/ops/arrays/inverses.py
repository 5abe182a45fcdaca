"""Inverse trigonometric functions as polynomials, which vectorise where `atan2` does not.

Each table is a Chebyshev fit in `z = x * x`, in ascending powers, of `(f(x) / x - 1) / z`: for the
arcsine up to `x = 1/2`, and for the arctangent up to `x = tan(pi/8)`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from emberjit.ops.values import Value, copysign, multiply_add, number, sqrt, where

_ARCSINE = {
    torch.float32: (
        *(0.16666672414795305, 0.07498855072600821, 0.04500138006991017, 0.026554542206161328),
        0.038085023561092654,
    ),
    torch.float64: (
        *(0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247),
        *(0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906),
        *(0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204),
        0.028757851367421566,
    ),
}
_ARCTANGENT = {
    torch.float32: (
        *(-0.3333333175381697, 0.1999953879477192, -0.14263897112598675, 0.1074309966767457),
        -0.06449835224591496,
    ),
    torch.float64: (
        *(-0.3333333333333333, 0.1999999999999548, -0.14285714284657894, 0.11111111014561013),
        *(-0.09090904549884611, 0.07692182535116648, -0.06664502215671447, 0.058580687568615106),
        *(-0.05085030492810941, 0.03921955253255129, -0.019162068915902577),
    ),
}


def _series(x: Value, square: Value, tables: Mapping[torch.dtype, Sequence[float]]) -> Value:
    *lower, highest = tables[x.dtype]
    total = number(highest, x.dtype)
    for coefficient in reversed(lower):
        total = multiply_add(total, square, coefficient)
    return multiply_add(x * square, total, x)


def _reduced_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `|x|` is small; and then its arcsine, or else half of its arccosine."""
    size = abs(x)
    is_small = size <= 0.5
    square = where(is_small, size * size, (1 - size) * 0.5)
    return is_small, _series(where(is_small, size, sqrt(square)), square, _ARCSINE)


def arcsine(x: Value) -> Value:
    is_small, angle = _reduced_arcsine(x)
    return copysign(where(is_small, angle, math.pi / 2 - 2 * angle), x)


def arccosine(x: Value) -> Value:
    is_small, angle = _reduced_arcsine(x)
    outer = where(x < 0, math.pi - 2 * angle, 2 * angle)
    return where(is_small, math.pi / 2 - copysign(angle, x), outer)


def arctangent(x: Value) -> Value:
    size = abs(x)
    is_large, is_small = size > math.tan(3 * math.pi / 8), size <= math.tan(math.pi / 8)
    top = where(is_large, -1, where(is_small, size, size - 1))
    reduced = top / where(is_large, size, where(is_small, 1, size + 1))
    start = where(is_large, math.pi / 2, where(is_small, 0, number(math.pi / 4, x.dtype)))
    return copysign(start + _series(reduced, reduced * reduced, _ARCTANGENT), x)
