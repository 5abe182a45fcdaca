"""The operations of `Map`, casts and constants as CUDA C.

Floats use the functions that torch's own CUDA kernels call, compiled as torch compiles them. Sums
and products are intrinsics that are never contracted into a fused multiply-add, since eager rounds
between two operations. Integers wrap, by way of their unsigned types.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float16: "u16",
    torch.bfloat16: "u16",
    torch.float32: "float",
    torch.float64: "double",
}
_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}

_ORDERED = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
}
_BITS = {
    **_ORDERED,
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
}
_BOOL = {
    **_BITS,
    "not": "!{0}",
    "add": "{0} | {1}",
    "mul": "{0} & {1}",
    "abs": "{0}",
    "fma": "({0} & {1}) | {2}",
}
_INTEGER = {
    **_BITS,
    "not": "~{0}",
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "fma": "({u}){0} * ({u}){1} + ({u}){2}",
    "neg": "0 - ({u}){0}",
    "abs": "{0} > 0 ? ({u}){0} : 0 - ({u}){0}",
    "quot": "quotient({0}, {1})",
    "rem": "leftover({0}, {1})",
    "shift_left": "shift_left({0}, {1})",
    "shift_right": "shift_right({0}, {1})",
    "pow": "power({0}, {1})",
}
_UNARY = ("sqrt", "floor", "ceil", "trunc", "exp", "expm1", "log", "log1p", "tanh", "erf")
_FLOAT = {
    **_ORDERED,
    **{name: "__{width}" + name + "_rn({0}, {1})" for name in ("add", "sub", "mul")},
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "fma": "fma{f}({0}, {1}, {2})",
    "quot": "trunc{f}({0} / {1})",
    "rem": "fmod{f}({0}, {1})",
    "round": "rint{f}({0})",
    **{name: name + "{f}({0})" for name in (*_UNARY, "sin", "cos")},
    **{name: name + "{f}({0}, {1})" for name in ("copysign", "pow", "atan2")},
}


def memory_type(dtype: torch.dtype) -> str:
    """A bool is a byte in memory, where any value but zero is true."""
    return "u8" if dtype == torch.bool else TYPES[dtype]


def apply(operation: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    """An expression to assign to a variable of the result's type.

    For a comparison, `dtype` is that of the operands. Those are names, or in parentheses.
    """
    if operation == "where":
        return "{} ? {} : {}".format(*operands)
    rules = _FLOAT if dtype.is_floating_point else _BOOL if dtype == torch.bool else _INTEGER
    if dtype in _HALVES or operation not in rules:
        raise ValueError(f"{operation} is not defined on {dtype}")
    unsigned, suffix, width = ("u64", "", "d") if dtype.itemsize == 8 else ("u32", "f", "f")
    return rules[operation].format(*operands, u=unsigned, f=suffix, width=width)


def cast(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    """The casts of torch's own kernels, so that a number out of range ends as it does there."""
    if source == dtype:
        return value
    if source in _HALVES:
        return cast(f"from_{_HALVES[source]}({value})", torch.float32, dtype)
    if dtype in _HALVES:
        return f"to_{_HALVES[dtype]}({cast(value, source, torch.float32)})"
    if dtype == torch.uint8 and source.is_floating_point:
        return f"(u8)(i64){value}"
    return f"({TYPES[dtype]}){value}"


def constant(value: float, dtype: torch.dtype) -> str:
    """A Python number, converted as by C: integers wrap and floats round."""
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        whole = int(value) if isinstance(value, int) or math.isfinite(value) else 0
        return f"({TYPES[dtype]}){whole % (1 << 8 * dtype.itemsize)}ull"
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        # Through float64, a large integer would be rounded twice on its way to float32.
        return cast(constant(value, torch.int64), torch.int64, dtype)
    if math.isfinite(value):
        return cast(f"({float(value)!r})", torch.float64, dtype)
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    return cast(f"__uint_as_float({bits:#x}u)", torch.float32, dtype)


def identity(operation: str, dtype: torch.dtype) -> str:
    """What a reduction starts from."""
    if operation not in ("maximum", "minimum"):
        return constant({"add": 0, "or": 0, "mul": 1, "and": -1}[operation], dtype)
    if dtype == torch.bool:
        low, high = 0.0, 1.0
    elif dtype.is_floating_point:
        low, high = -math.inf, math.inf
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return constant(low if operation == "maximum" else high, dtype)
