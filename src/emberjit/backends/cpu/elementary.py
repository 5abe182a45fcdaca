"""exp, log, tanh, erf, sin and their relatives on whole vectors, in float32 and float64.

Each reduces its argument to a short interval, evaluates a polynomial from `coefficients` there,
and undoes the reduction. A lane's result depends on neither its neighbours nor the lane count.

Rounding to an integer is an addition: beside `1.5 * 2**mantissa` a float's last bit is worth 1, so
the sum holds the integer in its low bits, from where a shift moves it into an exponent field.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from emberjit.backends.cpu import coefficients
from emberjit.backends.cpu.accesses import pick, shuffled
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


FORMATS = {
    torch.float32: _Format(23, 127, coefficients.FLOAT32, 89.0, 10.0, 4.0, 2.0**17, 2.0**11),
    torch.float64: _Format(52, 1023, coefficients.FLOAT64, 710.0, 20.0, 6.0, 2.0**30, 2.0**20),
}


def exp(x: Register) -> Register:
    return exponential(x, lambda x, whole: _exp_series(_less(x, whole, _tables(x)["ln2"])))


def exponential(x: Register, rest: Callable[[Register, Register], Register]) -> Register:
    """`2**n * rest(x, n)` for the whole `n` nearest `x / ln 2`, with `x` clamped.

    Far below zero no multiplication underflows, so masked scores do not take a processor's slow
    path.
    """
    form = FORMATS[x.dtype]
    x = x.at_most(form.exp_overflow)
    is_native = x.function.target.has("avx512f") and x.lanes * x.dtype.itemsize % 64 == 0
    if not is_native:
        x = x.at_least(-2 * form.bias * _LN2)
    whole, exponent = _nearest(x, _LN2, 2 * form.bias)
    series = rest(x, whole)
    if is_native:
        vanishes = x.compare("olt", -(form.bias + form.mantissa + 2) * _LN2)
        return _scaled(series, whole).replace(vanishes, 0)
    # Two factors reach both denormals and overflow, and round once, as the one instruction does.
    half = exponent >> 1
    return series * _power_of_two(half, form) * _power_of_two(exponent - half, form)


def _exp_series(x: Register) -> Register:
    return polynomial(x, (1.0, 1.0, *_tables(x)["exp"]))


def _scaled(x: Register, whole: Register) -> Register:
    """`x * 2**whole` on AVX-512."""
    f, lanes = x.function, 64 // x.dtype.itemsize
    if x.lanes > lanes:
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (_scaled(pick(x, half), pick(whole, half)) for half in halves)
        return shuffled(low, high, list(range(x.lanes)))
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if lanes == 16 else 'pd'}.512"
    vectors = [(x.type, value) for value in (x.name, whole.name, "poison")]
    return x.named(f.call(x.type, name, [*vectors, (f"i{lanes}", "-1"), ("i32", "4")]))


def expm1(x: Register) -> Register:
    form = FORMATS[x.dtype]
    clamped = x.at_most(form.exp_overflow).at_least(-2 * form.tanh_limit)
    # Half of the result is computed, because 2**n overflows slightly before the result does.
    remainder, exponent = _reduce_by_ln2(clamped, form.bias - 1)
    scale = _power_of_two(exponent, form)
    half = scale.multiply_add(_small_expm1(remainder), scale - 0.5)
    return (half + half).replace(abs(x).compare("olt", 2.0 ** -(form.mantissa + 2)), x)


def tanh(x: Register) -> Register:
    """`e / (e + 2)` with `e = expm1(2|x|)`: no cancellation near 0, and never above 1."""
    form = FORMATS[x.dtype]
    magnitude = abs(x).at_most(form.tanh_limit)
    grown = _saturating_expm1(magnitude + magnitude)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    """`-expm1(log(erfc|x|))`. One polynomial fits that logarithm, since where it grows, its
    error matters ever less."""
    form = FORMATS[x.dtype]
    magnitude = abs(x).at_most(form.erf_limit)
    logarithm = magnitude.multiply_add(polynomial(magnitude, form.tables["erf"]), -magnitude)
    return _saturating_expm1(logarithm).intrinsic("copysign", x)


def log(x: Register) -> Register:
    return outside_log_domain(x, _log_of_parts(*parts_of(x)))


def parts_of(x: Register) -> tuple[Register, Register]:
    """`_split`, of denormals too."""
    form = FORMATS[x.dtype]
    denormal = x.compare("olt", 2.0 ** (1 - form.bias))
    exponent, fraction = _split(x.replace(denormal, x * 2.0**form.mantissa))
    return exponent - x.like(0).replace(denormal, form.mantissa), fraction


def log1p(x: Register) -> Register:
    total = x + 1
    lost = (x - (total - 1)) / total
    result = _log_of_parts(*_split(total)) + lost
    return outside_log_domain(total, result).replace(x.compare("oeq", 0), x)


def sin(x: Register) -> Register:
    result = _sine(abs(x), quarter_turns=0)
    sign = x.bits() & 1 << 8 * x.dtype.itemsize - 1
    return _unless_huge("sin", x, (result.bits() ^ sign).as_float())


def cos(x: Register) -> Register:
    return _unless_huge("cos", x, _sine(abs(x), quarter_turns=1))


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


def polynomial(x: Register, ascending: Sequence[float]) -> Register:
    result = x.like(ascending[-1])
    for coefficient in reversed(ascending[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _reduce(
    x: Register, period: float, pieces: Sequence[float], offset: int
) -> tuple[Register, Register]:
    """`x - n * sum(pieces)` for the nearest whole `n`, and bits that end in `n + offset`."""
    whole, bits = _nearest(x, period, offset)
    return _less(x, whole, pieces), bits


def _nearest(x: Register, period: float, offset: int) -> tuple[Register, Register]:
    rounder = FORMATS[x.dtype].rounder + offset
    shifted = x.multiply_add(1 / period, rounder)
    return shifted - rounder, shifted.bits()


def _less(x: Register, whole: Register, pieces: Sequence[float]) -> Register:
    for piece in pieces:
        x = whole.multiply_add(-piece, x)
    return x


def _tables(x: Register) -> dict[str, tuple[float, ...]]:
    return FORMATS[x.dtype].tables


def _reduce_by_ln2(x: Register, offset: int) -> tuple[Register, Register]:
    return _reduce(x, _LN2, _tables(x)["ln2"], offset)


def _power_of_two(biased_exponent: Register, form: _Format) -> Register:
    return (biased_exponent << form.mantissa).as_float()


def _small_expm1(x: Register) -> Register:
    return (x * x).multiply_add(polynomial(x, _tables(x)["exp"]), x)


def _saturating_expm1(x: Register) -> Register:
    """For callers that flatten out as `|x|` grows, which hides the error of a one-piece ln 2."""
    form = FORMATS[x.dtype]
    remainder, exponent = _reduce(x, _LN2, (_LN2,), form.bias)
    scale = _power_of_two(exponent, form)
    return scale.multiply_add(_small_expm1(remainder), scale - 1)


def _split(x: Register) -> tuple[Register, Register]:
    """`n` and `f` such that a normal `x` is `2**n * (1 + f)`, with `1 + f` within sqrt 2 of 1."""
    form = FORMATS[x.dtype]
    unit = 1 << form.mantissa
    lowest = form.bias * unit - round((2 - math.sqrt(2)) * unit)
    bits = x.bits() + (form.bias * unit - lowest)
    # The exponent field becomes the mantissa of 2**mantissa: AVX2 cannot convert an int64.
    exponent = (bits >> form.mantissa | (form.bias + form.mantissa) * unit).as_float()
    return exponent - (unit + form.bias), ((bits & unit - 1) + lowest).as_float() - 1


def _log_of_parts(exponent: Register, fraction: Register) -> Register:
    """`log(1 + f) = 2 atanh(s)` for `s = f / (2 + f)`, arranged as `f` plus a small correction."""
    tables = _tables(fraction)
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    tail = square.multiply_add(polynomial(square, tables["log"]), -fraction)
    high, low = tables["ln2"]
    return exponent.multiply_add(high, ratio.multiply_add(tail, exponent * low) + fraction)


def outside_log_domain(x: Register, result: Register) -> Register:
    result = result.replace(x.compare("oeq", math.inf), x)
    return result.replace(x.compare("oeq", 0), -math.inf).replace(x.compare("ult", 0), math.nan)


def _sine(angle: Register, quarter_turns: int) -> Register:
    """`sin(angle + quarter_turns * pi/2)`."""
    tables = _tables(angle)
    pieces = tables["half_pi" if angle.function.target.has_fma else "half_pi_unfused"]
    x, quadrant = _reduce(angle, math.pi / 2, pieces, quarter_turns)
    square = x * x
    sine = (x * square).multiply_add(polynomial(square, tables["sin"]), x)
    cosine = polynomial(square, (1.0, -0.5, *tables["cos"]))
    width = 8 * angle.dtype.itemsize
    result = sine.replace((quadrant << width - 1).compare("slt", 0), cosine)
    return (result.bits() ^ (quadrant & 2) << width - 2).as_float()


def _unless_huge(name: str, x: Register, result: Register) -> Register:
    """Leave angles that need hundreds of digits of pi, and infinities, to the C library."""
    form = FORMATS[x.dtype]
    limit = form.reduction_limit if x.function.target.has_fma else form.unfused_reduction_limit
    return unless_rare(abs(x).compare("ogt", limit), result, name, x)


def unless_rare(rare: Register, result: Register, name: str, *operands: Register) -> Register:
    """The result, with that of the C library's function in the lanes that are `rare`."""
    (merged,) = result.function.if_else(
        rare.reduce("or").name,
        lambda: [result.replace(rare, call_per_lane(name, *operands)).name],
        lambda: [result.name],
        [result.type],
        unlikely=True,
    )
    return result.named(merged)
