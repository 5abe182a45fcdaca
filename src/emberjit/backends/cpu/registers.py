"""How a dtype is held in a register and in memory, at any number of lanes. One lane is a scalar.

A bool is `i1` in a register and `i8` in memory. float16 and bfloat16 are `i16` in both: they are
only moved and converted, and LLVM would call helper functions for more.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

import torch

from emberjit.backends.cpu.builder import Function

ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "i16",
    torch.bfloat16: "i16",
    torch.float32: "float",
    torch.float64: "double",
}
HALVES = (torch.float16, torch.bfloat16)
UNSIGNED = (torch.bool, torch.uint8)
_SAME_SIZE_INTEGER = {torch.float32: torch.int32, torch.float64: torch.int64}


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def register_type(dtype: torch.dtype, lanes: int = 1) -> str:
    return vector_type(ELEMENTS[dtype], lanes)


def memory_type(dtype: torch.dtype, lanes: int = 1) -> str:
    return register_type(torch.uint8 if dtype == torch.bool else dtype, lanes)


def from_memory(function: Function, dtype: torch.dtype, lanes: int, value: str) -> str:
    """The register form of a value that was loaded as `memory_type`."""
    if dtype != torch.bool:
        return value
    return function.emit(f"icmp ne {memory_type(dtype, lanes)} {value}, zeroinitializer")


def to_memory(function: Function, dtype: torch.dtype, lanes: int, value: str) -> str:
    """The form of a register value that is stored as `memory_type`."""
    if dtype != torch.bool:
        return value
    narrow, wide = register_type(dtype, lanes), memory_type(dtype, lanes)
    return function.emit(f"zext {narrow} {value} to {wide}")


def constant(value: float, dtype: torch.dtype, lanes: int = 1) -> str:
    """A Python number in every lane, converted as by C: integers wrap and floats round."""
    literal = _literal(value, dtype)
    return literal if lanes == 1 else f"splat ({ELEMENTS[dtype]} {literal})"


def splat(function: Function, dtype: torch.dtype, lanes: int, value: str) -> str:
    """A scalar register or constant in every lane."""
    if lanes == 1:
        return value
    element, vector = ELEMENTS[dtype], register_type(dtype, lanes)
    if not value.startswith("%"):
        return f"splat ({element} {value})"
    first = function.emit(f"insertelement {vector} poison, {element} {value}, i64 0")
    mask = f"<{lanes} x i32> zeroinitializer"
    return function.emit(f"shufflevector {vector} {first}, {vector} poison, {mask}")


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        half = 1 << (8 * dtype.itemsize - 1)
        whole = int(value) if isinstance(value, int) or math.isfinite(value) else 0
        return str((whole + half) % (2 * half) - half)
    if dtype != torch.float64:
        value = _round_to_float32(value)
    if dtype in HALVES:
        return str(_half_bits(value, dtype))
    # LLVM spells a float as the double of the same value.
    return f"0x{struct.pack('>d', value).hex().upper()}"


def _round_to_float32(value: float) -> float:
    if isinstance(value, int) and (dropped := value.bit_length() - 53) > 0:
        # Keeping a sticky bit stops the step through float64 from making a false tie.
        value = (value >> dropped | bool(value % (1 << dropped))) << dropped
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _half_bits(value: float, dtype: torch.dtype) -> int:
    if dtype == torch.bfloat16:
        bits: int = struct.unpack("<i", struct.pack("<f", value))[0]
        return 0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if abs(value) >= 65520:
        value *= math.inf
    return int(struct.unpack("<h", struct.pack("<e", value))[0])


@dataclass(frozen=True, slots=True)
class Register:
    """A value that knows its type, so that formulas read as formulas. Each operator emits one
    instruction, and a Python number stands for a constant of the other operand's type."""

    function: Function
    dtype: torch.dtype
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return register_type(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """The type as it is spelled in an intrinsic's name."""
        element = {"float": "f32", "double": "f64"}.get(ELEMENTS[self.dtype], ELEMENTS[self.dtype])
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def named(self, name: str, dtype: torch.dtype | None = None) -> Register:
        return Register(self.function, dtype or self.dtype, self.lanes, name)

    def like(self, value: Register | float) -> Register:
        if isinstance(value, Register):
            return value
        return self.named(constant(value, self.dtype, self.lanes))

    def binary(self, opcode: str, other: Register | float) -> Register:
        return self.named(self.function.emit(f"{opcode} {self.typed}, {self.like(other).name}"))

    def compare(self, predicate: str, other: Register | float) -> Register:
        opcode = "fcmp" if self.dtype.is_floating_point else "icmp"
        return self.named(self.binary(f"{opcode} {predicate}", other).name, torch.bool)

    def convert(self, opcode: str, dtype: torch.dtype) -> Register:
        instruction = f"{opcode} {self.typed} to {register_type(dtype, self.lanes)}"
        return self.named(self.function.emit(instruction), dtype)

    def intrinsic(self, name: str, *others: Register | float) -> Register:
        arguments = [(self.type, self.like(operand).name) for operand in (self, *others)]
        return self.named(self.function.call(self.type, f"llvm.{name}.{self.suffix}", arguments))

    def reduce(self, name: str) -> Register:
        """The scalar that a bitwise operation makes of all lanes."""
        if self.lanes == 1:
            return self
        intrinsic = f"llvm.vector.reduce.{name}.{self.suffix}"
        result = self.function.call(ELEMENTS[self.dtype], intrinsic, [(self.type, self.name)])
        return Register(self.function, self.dtype, 1, result)

    def replace(self, condition: Register, value: Register | float) -> Register:
        """This register, with `value` in the lanes where the condition holds."""
        select = f"select {condition.typed}, {self.like(value).typed}, {self.typed}"
        return self.named(self.function.emit(select))

    def at_most(self, limit: Register | float) -> Register:
        """A NaN in this register stays. In this order of operands, x86 needs one instruction."""
        return self.replace(self.like(limit).compare("olt", self), limit)

    def at_least(self, limit: Register | float) -> Register:
        return self.replace(self.like(limit).compare("ogt", self), limit)

    def multiply_add(self, factor: Register | float, addend: Register | float) -> Register:
        """Fused where the processor can, as in eager: emulating it is many times slower."""
        if self.dtype.is_floating_point and self.function.target.has_fma:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def bits(self) -> Register:
        return self.convert("bitcast", _SAME_SIZE_INTEGER[self.dtype])

    def as_float(self) -> Register:
        return self.convert("bitcast", torch.float32 if self.dtype.itemsize == 4 else torch.float64)

    def __add__(self, other: Register | float) -> Register:
        return self.binary("fadd" if self.dtype.is_floating_point else "add", other)

    def __sub__(self, other: Register | float) -> Register:
        return self.binary("fsub" if self.dtype.is_floating_point else "sub", other)

    def __mul__(self, other: Register | float) -> Register:
        return self.binary("fmul" if self.dtype.is_floating_point else "mul", other)

    def __truediv__(self, other: Register | float) -> Register:
        return self.binary("fdiv", other)

    def __neg__(self) -> Register:
        if self.dtype.is_floating_point:
            return self.named(self.function.emit(f"fneg {self.typed}"))
        return self.like(0) - self

    def __abs__(self) -> Register:
        if self.dtype.is_floating_point:
            return self.intrinsic("fabs")
        return self if self.dtype in UNSIGNED else self.intrinsic("smax", -self)

    def __and__(self, other: Register | int) -> Register:
        return self.binary("and", other)

    def __or__(self, other: Register | int) -> Register:
        return self.binary("or", other)

    def __xor__(self, other: Register | int) -> Register:
        return self.binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, count: Register | int) -> Register:
        return self.binary("shl", count)

    def __rshift__(self, count: Register | int) -> Register:
        """A logical shift."""
        return self.binary("lshr", count)
