"""`pow`, `atan2` and `fmod` on whole vectors, in float32 and float64.

Where a float has too few digits, a number is kept as a pair: a float, and what rounding took from
it. That needs a fused multiply-add, so processors without one call the C library for each lane.
"""

from __future__ import annotations

import math

import torch

from emberjit.backends.cpu import elementary
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.elementary import FORMATS, call_per_lane, polynomial, unless_rare
from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.target import Target

Pair = tuple[Register, Register]

_ATANH = tuple(2 / odd for odd in range(5, 25, 2))  # Taylor's, of `2 atanh(s)` from `s**5` on
_TWO_THIRDS = 2 / 3, 2.0**-53 / 3


def is_per_lane(operation: str, dtype: torch.dtype, target: Target) -> bool:
    if target.has_fma or not dtype.is_floating_point:
        return False
    return operation == "rem" or (operation, dtype) == ("pow", torch.float64)


def remainder(a: Register, b: Register) -> Register:
    """A quotient that fits the mantissa is at most one too large, and what it leaves is exact."""
    if is_per_lane("rem", a.dtype, a.function.target):
        return call_per_lane("fmod", a, b)
    top, bottom = abs(a), abs(b)
    quotient = (top / bottom).intrinsic("trunc")
    rest = (-quotient).multiply_add(bottom, top)
    rest = rest.replace(rest.compare("olt", 0), rest + bottom)
    rare = quotient.compare("oge", 2.0 ** FORMATS[a.dtype].mantissa) & b.compare("one", 0)
    rare |= bottom.compare("oeq", math.inf)
    return unless_rare(rare, rest.intrinsic("copysign", a), "fmod", a, b)


def angle(y: Register, x: Register) -> Register:
    """A whole number of eighths of a turn, and the arctangent of a ratio within `tan(pi/8)`."""
    form = FORMATS[x.dtype]
    is_steep = abs(y).compare("ogt", abs(x))
    low, high = abs(y).replace(is_steep, abs(x)), abs(x).replace(is_steep, abs(y))
    is_diagonal = low.compare("ogt", high * math.tan(math.pi / 8))
    bottom = high.replace(is_diagonal, low + high).replace(high.compare("oeq", 0), 1)
    ratio = low.replace(is_diagonal, low - high) / bottom
    square = ratio * ratio
    rest = (ratio * square).multiply_add(polynomial(square, form.tables["atan"]), ratio)
    eighths = x.like(0).replace(is_diagonal, 1)
    for is_mirrored, whole in (is_steep, 2), (x.bits().compare("slt", 0), 4):
        eighths = eighths.replace(is_mirrored, x.like(whole) - eighths)
        rest = rest.replace(is_mirrored, -rest)
    for piece in reversed(form.tables["half_pi"][:2]):
        rest = eighths.multiply_add(piece / 2, rest)
    # At the ends of the range, the sum may overflow and the product lose its digits.
    rare = high.compare("olt", 2.0 ** (3 - form.bias)) & high.compare("one", 0)
    rare |= high.compare("ogt", 2.0 ** (form.bias - 1))
    return unless_rare(rare, rest.intrinsic("copysign", y), "atan2", y, x)


def power(base: Register, exponent: Register) -> Register:
    """`exp(exponent * log|base|)`, with a product that has more digits than the result."""
    if is_per_lane("pow", base.dtype, base.function.target):
        return call_per_lane("pow", base, exponent)
    if base.dtype == torch.float64:
        result = _long_power(abs(base), exponent)
    else:
        logarithm = elementary.log(convert(abs(base), torch.float64))
        result = convert(elementary.exp(logarithm * convert(exponent, torch.float64)), base.dtype)
    whole = exponent.intrinsic("trunc").compare("oeq", exponent)
    half = exponent * 0.5
    odd = whole & half.intrinsic("trunc").compare("one", half)
    result = result.replace(odd, result.intrinsic("copysign", base))
    negative = base.compare("olt", 0) & base.compare("ogt", -math.inf)
    result = result.replace(negative & ~whole, math.nan)
    unit = abs(base).compare("oeq", 1) & abs(exponent).compare("oeq", math.inf)
    return result.replace(unit | base.compare("oeq", 1) | exponent.compare("oeq", 0), 1)


def _long_power(base: Register, exponent: Register) -> Register:
    """Its error before the last rounding is far below half an ulp, so exact powers are exact."""
    tables = FORMATS[base.dtype].tables
    high, low = _long_log(base)
    product, lost = _product(exponent, elementary.outside_log_domain(base, high))
    lost = exponent.multiply_add(low, lost).replace(abs(product).compare("uge", 800), 0)

    def rest(x: Register, whole: Register) -> Register:
        first, second = tables["ln2"]
        x, below = _sum(whole.multiply_add(-first, x), whole.multiply_add(-second, lost))
        linear, beneath = _sum(x.like(1), x)
        return linear + (x * x).multiply_add(polynomial(x, tables["exp"]), beneath + below * linear)

    return elementary.exponential(product, rest)


def _long_log(x: Register) -> Pair:
    """`n ln 2 + 2 atanh(s)` as in `elementary.log`, with pairs for the terms up to `s**3`."""
    whole, fraction = elementary.parts_of(x)
    first, second = FORMATS[x.dtype].tables["ln2"]
    bottom, beneath = _sum(x.like(2), fraction)
    inverse = x.like(1) / bottom
    s = fraction * inverse
    missed = (-s).multiply_add(beneath, (-s).multiply_add(bottom, fraction)) * inverse
    square, square_lost = _product(s, s)
    cube, cube_lost = _product(square, s)
    term, low = _product(cube, x.like(_TWO_THIRDS[0]))
    low = square_lost.multiply_add(s, cube_lost).multiply_add(_TWO_THIRDS[0], low)
    low = cube.multiply_add(_TWO_THIRDS[1], low)
    low = missed.multiply_add(polynomial(square, (2, 2, 2)), whole.multiply_add(second, low))
    high, one = _sum(whole * first, s + s)
    high, another = _sum(high, term)
    return _sum(high, (cube * square).multiply_add(polynomial(square, _ATANH), low + one + another))


def _sum(larger: Register, smaller: Register) -> Pair:
    total = larger + smaller
    return total, larger - total + smaller


def _product(a: Register, b: Register) -> Pair:
    product = a * b
    return product, a.multiply_add(b, -product)
