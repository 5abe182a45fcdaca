"""exp, log, tanh, erf, sin and their relatives on whole vectors, in float32 and float64.

Each reduces its argument to a short interval, evaluates a polynomial from `coefficients` there,
and undoes the reduction. A lane's result depends on neither its neighbours nor the lane count.

Rounding to an integer is an addition: beside `1.5 * 2**mantissa` a float's last bit is worth 1, so
the sum holds the integer in its low bits, from where a shift moves it into an exponent field.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from emberjit.backends.cpu import coefficients
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.registers import ELEMENTS, Register

_LN2 = math.log(2)


@dataclass(frozen=True)
class _Format:
    mantissa: int
    bias: int
    tables: dict[str, tuple[float, ...]]
    exp_overflow: float
    """exp is infinite here, and the exponent after reduction is still `bias + 1`."""
    tanh_limit: float
    erf_limit: float
    """From these limits on, the function rounds to 1."""
    reduction_limit: float
    """Up to here, pi/2 in the tables has the digits that reducing an angle needs."""
    unfused_reduction_limit: float

    @property
    def rounder(self) -> float:
        return 1.5 * 2.0**self.mantissa


_FORMATS = {
    torch.float32: _Format(23, 127, coefficients.FLOAT32, 89.0, 10.0, 4.0, 2.0**17, 2.0**11),
    torch.float64: _Format(52, 1023, coefficients.FLOAT64, 710.0, 20.0, 6.0, 2.0**30, 2.0**20),
}


def exp(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    # 2**n is applied as two factors, which reaches both denormals and overflow. At the lower clamp
    # they are exactly zero, so masked scores do not take a processor's slow path for underflow.
    x = x.at_most(form.exp_overflow).at_least(-2 * form.bias * _LN2)
    remainder, exponent = _reduce_by_ln2(x, 2 * form.bias)
    series = _polynomial(remainder, (1.0, 1.0, *form.tables["exp"]))
    half = exponent >> 1
    return series * _power_of_two(half, form) * _power_of_two(exponent - half, form)


def expm1(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    clamped = x.at_most(form.exp_overflow).at_least(-2 * form.tanh_limit)
    # Half of the result is computed, because 2**n overflows slightly before the result does.
    remainder, exponent = _reduce_by_ln2(clamped, form.bias - 1)
    scale = _power_of_two(exponent, form)
    half = scale.multiply_add(_small_expm1(remainder), scale - 0.5)
    return (half + half).replace(abs(x).compare("olt", 2.0 ** -(form.mantissa + 2)), x)


def tanh(x: Register) -> Register:
    """`e / (e + 2)` with `e = expm1(2|x|)`: no cancellation near 0, and never above 1."""
    form = _FORMATS[x.dtype]
    magnitude = abs(x).at_most(form.tanh_limit)
    grown = _saturating_expm1(magnitude + magnitude)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    """`-expm1(log(erfc|x|))`. One polynomial fits that logarithm, since where it grows, its
    error matters ever less."""
    form = _FORMATS[x.dtype]
    magnitude = abs(x).at_most(form.erf_limit)
    logarithm = magnitude.multiply_add(_polynomial(magnitude, form.tables["erf"]), -magnitude)
    return _saturating_expm1(logarithm).intrinsic("copysign", x)


def log(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    denormal = x.compare("olt", 2.0 ** (1 - form.bias))
    exponent, fraction = _split(x.replace(denormal, x * 2.0**form.mantissa))
    exponent = exponent - x.like(0).replace(denormal, form.mantissa)
    return _outside_log_domain(x, _log_of_parts(exponent, fraction))


def log1p(x: Register) -> Register:
    total = x + 1
    lost = (x - (total - 1)) / total
    result = _log_of_parts(*_split(total)) + lost
    return _outside_log_domain(total, result).replace(x.compare("oeq", 0), x)


def sin(x: Register) -> Register:
    result = _sine(abs(x), quarter_turns=0)
    sign = x.bits() & 1 << 8 * x.dtype.itemsize - 1
    return _unless_huge("sin", x, (result.bits() ^ sign).as_float())


def cos(x: Register) -> Register:
    return _unless_huge("cos", x, _sine(abs(x), quarter_turns=1))


def power(base: Register, exponent: Register) -> Register:
    """float32 has `exp(exponent * log|base|)` in float64, where the product keeps enough digits."""
    if base.dtype == torch.float64:
        return call_per_lane("pow", base, exponent)
    logarithm = log(convert(abs(base), torch.float64))
    result = convert(exp(logarithm * convert(exponent, torch.float64)), torch.float32)
    whole = exponent.intrinsic("trunc").compare("oeq", exponent)
    half = exponent * 0.5
    odd = whole & half.intrinsic("trunc").compare("one", half)
    result = result.replace(odd, result.intrinsic("copysign", base))
    negative = base.compare("olt", 0) & base.compare("ogt", -math.inf)
    result = result.replace(negative & ~whole, math.nan)
    unit = abs(base).compare("oeq", 1) & abs(exponent).compare("oeq", math.inf)
    return result.replace(unit | base.compare("oeq", 1) | exponent.compare("oeq", 0), 1)


def call_per_lane(name: str, *operands: Register) -> Register:
    """Call the C library's function on each lane, in a loop so that the code stays short."""
    first = operands[0]
    f, element = first.function, ELEMENTS[first.dtype]
    name += "f" if first.dtype == torch.float32 else ""
    if first.lanes == 1:
        return first.named(f.call(element, name, [(element, x.name) for x in operands]))
    arrays = [f.alloca(first.type) for _ in operands]
    for operand, array in zip(operands, arrays):
        f.do(f"store {operand.typed}, ptr {array}, align 64")
    with f.loop(0, first.lanes) as loop:
        places = [f.emit(f"getelementptr {element}, ptr {a}, i64 {loop.index}") for a in arrays]
        arguments = [(element, f.emit(f"load {element}, ptr {place}")) for place in places]
        f.do(f"store {element} {f.call(element, name, arguments)}, ptr {places[0]}")
    return first.named(f.emit(f"load {first.type}, ptr {arrays[0]}, align 64"))


def _polynomial(x: Register, ascending: Sequence[float]) -> Register:
    result = x.like(ascending[-1])
    for coefficient in reversed(ascending[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _reduce(
    x: Register, period: float, pieces: Sequence[float], offset: int
) -> tuple[Register, Register]:
    """`x - n * sum(pieces)` for the nearest whole `n`, and bits that end in `n + offset`."""
    rounder = _FORMATS[x.dtype].rounder + offset
    shifted = x.multiply_add(1 / period, rounder)
    whole = shifted - rounder
    for piece in pieces:
        x = whole.multiply_add(-piece, x)
    return x, shifted.bits()


def _reduce_by_ln2(x: Register, offset: int) -> tuple[Register, Register]:
    return _reduce(x, _LN2, _FORMATS[x.dtype].tables["ln2"], offset)


def _power_of_two(biased_exponent: Register, form: _Format) -> Register:
    return (biased_exponent << form.mantissa).as_float()


def _small_expm1(x: Register) -> Register:
    return (x * x).multiply_add(_polynomial(x, _FORMATS[x.dtype].tables["exp"]), x)


def _saturating_expm1(x: Register) -> Register:
    """For callers that flatten out as `|x|` grows, which hides the error of a one-piece ln 2."""
    form = _FORMATS[x.dtype]
    remainder, exponent = _reduce(x, _LN2, (_LN2,), form.bias)
    scale = _power_of_two(exponent, form)
    return scale.multiply_add(_small_expm1(remainder), scale - 1)


def _split(x: Register) -> tuple[Register, Register]:
    """`n` and `f` such that a normal `x` is `2**n * (1 + f)`, with `1 + f` within sqrt 2 of 1."""
    form = _FORMATS[x.dtype]
    unit = 1 << form.mantissa
    lowest = form.bias * unit - round((2 - math.sqrt(2)) * unit)
    bits = x.bits() + (form.bias * unit - lowest)
    # The exponent field becomes the mantissa of 2**mantissa: AVX2 cannot convert an int64.
    exponent = (bits >> form.mantissa | (form.bias + form.mantissa) * unit).as_float()
    return exponent - (unit + form.bias), ((bits & unit - 1) + lowest).as_float() - 1


def _log_of_parts(exponent: Register, fraction: Register) -> Register:
    """`log(1 + f) = 2 atanh(s)` for `s = f / (2 + f)`, arranged as `f` plus a small correction."""
    tables = _FORMATS[fraction.dtype].tables
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    tail = square.multiply_add(_polynomial(square, tables["log"]), -fraction)
    high, low = tables["ln2"]
    return exponent.multiply_add(high, ratio.multiply_add(tail, exponent * low) + fraction)


def _outside_log_domain(x: Register, result: Register) -> Register:
    result = result.replace(x.compare("oeq", math.inf), x)
    return result.replace(x.compare("oeq", 0), -math.inf).replace(x.compare("ult", 0), math.nan)


def _sine(angle: Register, quarter_turns: int) -> Register:
    """`sin(angle + quarter_turns * pi/2)`."""
    tables = _FORMATS[angle.dtype].tables
    pieces = tables["half_pi" if angle.function.target.has_fma else "half_pi_unfused"]
    x, quadrant = _reduce(angle, math.pi / 2, pieces, quarter_turns)
    square = x * x
    sine = (x * square).multiply_add(_polynomial(square, tables["sin"]), x)
    cosine = _polynomial(square, (1.0, -0.5, *tables["cos"]))
    width = 8 * angle.dtype.itemsize
    result = sine.replace((quadrant << width - 1).compare("slt", 0), cosine)
    return (result.bits() ^ (quadrant & 2) << width - 2).as_float()


def _unless_huge(name: str, x: Register, result: Register) -> Register:
    """Leave angles that need hundreds of digits of pi, and infinities, to the C library."""
    f, form = x.function, _FORMATS[x.dtype]
    limit = form.reduction_limit if f.target.has_fma else form.unfused_reduction_limit
    huge = abs(x).compare("ogt", limit)
    (merged,) = f.if_else(
        huge.reduce("or").name,
        lambda: [result.replace(huge, call_per_lane(name, x)).name],
        lambda: [result.name],
        [x.type],
        unlikely=True,
    )
    return x.named(merged)
