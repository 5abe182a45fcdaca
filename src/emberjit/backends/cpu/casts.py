"""Conversions between dtypes, with eager's rounding and eager's answers out of range."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.registers import HALVES, UNSIGNED, Register, register_type, vector_type

_REBIAS = (127 - 15) << 23
"""The difference between the exponent biases of float32 and float16, in float32's position."""


def cast(
    function: Function, source: torch.dtype, dtype: torch.dtype, lanes: int, value: str
) -> str:
    """Convert a register of dtype `source` to `dtype`."""
    return convert(Register(function, source, lanes, value), dtype).name


def convert(x: Register, dtype: torch.dtype) -> Register:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        widen = _from_float16 if x.dtype == torch.float16 else _from_bfloat16
        return convert(widen(x.named(x.name, torch.int16)), dtype)
    if dtype in HALVES:
        # Eager also goes through float32, and so rounds a float64 or a large integer twice.
        narrow = _to_float16 if dtype == torch.float16 else _to_bfloat16
        return x.named(narrow(convert(x, torch.float32)).name, dtype)
    if dtype == torch.bool:
        return x.compare("une" if x.dtype.is_floating_point else "ne", 0)
    if x.dtype.is_floating_point:
        if not dtype.is_floating_point:
            return _to_integer(x, dtype)
        return x.convert("fpext" if dtype == torch.float64 else "fptrunc", dtype)
    if dtype.is_floating_point:
        return x.convert("uitofp" if x.dtype in UNSIGNED else "sitofp", dtype)
    if x.dtype == torch.bool or x.dtype.itemsize < dtype.itemsize:
        return x.convert("zext" if x.dtype in UNSIGNED else "sext", dtype)
    if x.dtype.itemsize > dtype.itemsize:
        return x.convert("trunc", dtype)
    return x.named(x.name, dtype)


def _to_integer(x: Register, dtype: torch.dtype) -> Register:
    """Out of range, eager gives what the processor does: Arm saturates, and x86 gives the smallest
    integer. Narrow types are the low bits of an int32, except that uint8 goes through int64."""
    on_x86 = x.function.target.is_x86
    wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
    if on_x86 and (x.dtype, dtype) == (torch.float32, torch.uint8):
        wide = torch.int32  # A float32 beyond int32 has a low byte of zero either way.
    if on_x86:
        smallest = torch.iinfo(wide).min
        whole = x.convert("fptosi", wide).replace(abs(x).compare("uge", -smallest), smallest)
    else:
        name = f"llvm.fptosi.sat.{x.named('', wide).suffix}.{x.suffix}"
        result = x.function.call(register_type(wide, x.lanes), name, [(x.type, x.name)])
        whole = x.named(result, wide)
    return convert(whole, dtype)


def _from_bfloat16(bits: Register) -> Register:
    return (bits.convert("zext", torch.int32) << 16).as_float()


def _to_bfloat16(x: Register) -> Register:
    bits = x.bits()
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)).replace(x.compare("uno", x), 0x7FC00000)
    # With the shift last, LLVM makes one mask of this and of widening the result again.
    return (rounded >> 16).convert("trunc", torch.int16)


def _from_float16(bits: Register) -> Register:
    f = bits.function
    if f.target.converts_float16:
        halves, floats = vector_type("half", bits.lanes), vector_type("float", bits.lanes)
        half = f.emit(f"bitcast {bits.typed} to {halves}")
        return bits.named(f.emit(f"fpext {halves} {half} to {floats}"), torch.float32)
    wide = bits.convert("zext", torch.int32)
    magnitude = wide & 0x7FFF
    result = (magnitude << 13) + _REBIAS
    result = result.replace(magnitude.compare("sge", 0x7C00), result + _REBIAS)
    denormal = magnitude.convert("sitofp", torch.float32) * 2.0**-24
    result = result.replace(magnitude.compare("slt", 0x0400), denormal.bits())
    return (result | (wide & 0x8000) << 16).as_float()


def _to_float16(x: Register) -> Register:
    f = x.function
    if f.target.converts_float16:
        halves, shorts = vector_type("half", x.lanes), vector_type("i16", x.lanes)
        half = f.emit(f"fptrunc {x.typed} to {halves}")
        return x.named(f.emit(f"bitcast {halves} {half} to {shorts}"), torch.int16)
    magnitude = abs(x)
    bits = magnitude.bits()
    result = (bits + (0xFFF - _REBIAS) + (bits >> 13 & 1)) >> 13
    # Beside 0.5 a float32's last bit is worth 2**-24, so the addition rounds to a denormal.
    denormal = (magnitude + 0.5).bits() & 0xFFFF
    result = result.replace(magnitude.compare("olt", 2.0**-14), denormal)
    result = result.replace(magnitude.compare("oge", 65520), 0x7C00)
    result = result.replace(x.compare("uno", x), 0x7E00)
    return (result | x.bits() >> 16 & 0x8000).convert("trunc", torch.int16)
