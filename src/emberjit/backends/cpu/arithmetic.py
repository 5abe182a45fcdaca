"""The operations of `Map` as LLVM instructions. No input makes one trap or give poison.

This module also gives emitters the rest of what they need to handle values: types, constants,
splats and casts. Some operations branch, so the current block may differ afterwards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from emberjit.backends.cpu import binary, elementary
from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.casts import cast, convert
from emberjit.backends.cpu.registers import (
    HALVES,
    UNSIGNED,
    Register,
    constant,
    from_memory,
    memory_type,
    register_type,
    splat,
    to_memory,
    vector_type,
)

__all__ = [
    "apply",
    "cast",
    "constant",
    "from_memory",
    "memory_type",
    "register_type",
    "splat",
    "supports",
    "to_memory",
    "vector_type",
]

Rule = Callable[..., Register]


def apply(
    function: Function, operation: str, dtype: torch.dtype, lanes: int, operands: Sequence[str]
) -> str:
    """Emit an operation on registers of `dtype`, which for a comparison is its operands' dtype.

    An integer `quot` or `rem` by zero gives some value: the caller checks the divisor.
    """
    if not supports(operation, dtype):
        raise ValueError(f"{operation} is not defined on {dtype}")
    registers = [Register(function, dtype, lanes, operand) for operand in operands]
    if operation == "where":
        condition, chosen, other = registers
        return other.replace(condition.named(condition.name, torch.bool), chosen).name
    return _rules(dtype)[operation](*registers).name


def supports(operation: str, dtype: torch.dtype) -> bool:
    return operation == "where" or operation in _rules(dtype)


def _rules(dtype: torch.dtype) -> dict[str, Rule]:
    if dtype in HALVES:
        return {}
    if dtype == torch.bool:
        return _BOOL
    return _FLOAT if dtype.is_floating_point else _INTEGER


def _float_extremum(name: str, bound: Callable[[Register, Register], Register]) -> Rule:
    def rule(a: Register, b: Register) -> Register:
        if a.function.target.is_arm:
            return a.intrinsic(name, b)
        # `bound` keeps a NaN in its first operand. The test of the second folds for a constant.
        if not a.name.startswith("%"):
            a, b = b, a
        return b.replace(b.compare("ord", b), bound(a, b))

    return rule


def _signed(x: Register, name: str) -> str:
    return ("u" if x.dtype in UNSIGNED else "s") + name


def _safe_divisor(b: Register) -> Register:
    """Replaces the divisors that can trap, 0 and -1, with 1."""
    unsafe = b.compare("eq", 0) if b.dtype in UNSIGNED else (b + 1).compare("ult", 2)
    return b.replace(unsafe, 1)


def _quotient(a: Register, b: Register) -> Register:
    result = a.binary(_signed(a, "div"), _safe_divisor(b))
    return result if a.dtype in UNSIGNED else result.replace(b.compare("eq", -1), -a)


def _shift_left(a: Register, count: Register) -> Register:
    return (a << count).replace(count.compare("uge", 8 * a.dtype.itemsize), 0)


def _shift_right(a: Register, count: Register) -> Register:
    width = 8 * a.dtype.itemsize
    if a.dtype in UNSIGNED:
        return (a >> count).replace(count.compare("uge", width), 0)
    return a.binary("ashr", count.intrinsic("umin", width - 1))


def _integer_power(base: Register, exponent: Register) -> Register:
    """By squaring. As in eager, a negative exponent gives 0 unless the base is 1 or -1."""
    f = base.function
    present = convert(exponent.reduce("or"), torch.int64)
    zeros = f.call("i64", "llvm.ctlz.i64", [("i64", present.name), ("i1", "false")])
    carried = [(base.type, value.name) for value in (base.like(1), base, exponent)]
    with f.loop(zeros, 64, carried=carried) as loop:
        product, square, rest = map(base.named, loop.values)
        product = product.replace((rest & 1).compare("ne", 0), product * square)
        loop.carry(product.name, (square * square).name, (rest >> 1).name)
    result = base.named(loop.results[0])
    if base.dtype in UNSIGNED:
        return result
    return result.replace(exponent.compare("slt", 0) & abs(base).compare("ne", 1), 0)


def _unchanged(x: Register) -> Register:
    return x


_NUMBERS: dict[str, Rule] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "fma": Register.multiply_add,
}
_BITS: dict[str, Rule] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "eq": lambda a, b: a.compare("eq", b),
    "ne": lambda a, b: a.compare("ne", b),
    "lt": lambda a, b: a.compare(_signed(a, "lt"), b),
    "le": lambda a, b: a.compare(_signed(a, "le"), b),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _unchanged),
}
_BOOL: dict[str, Rule] = {
    **_BITS,
    "add": operator.or_,
    "mul": operator.and_,
    "maximum": operator.or_,
    "minimum": operator.and_,
    "abs": _unchanged,
    "fma": lambda a, b, c: a & b | c,
}
_INTEGER: dict[str, Rule] = {
    **_NUMBERS,
    **_BITS,
    "quot": _quotient,
    "rem": lambda a, b: a.binary(_signed(a, "rem"), _safe_divisor(b)),
    "maximum": lambda a, b: a.intrinsic(_signed(a, "max"), b),
    "minimum": lambda a, b: a.intrinsic(_signed(a, "min"), b),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "pow": _integer_power,
}
_FLOAT: dict[str, Rule] = {
    **_NUMBERS,
    "div": operator.truediv,
    "quot": lambda a, b: (a / b).intrinsic("trunc"),
    "rem": binary.remainder,
    "maximum": _float_extremum("maximum", Register.at_least),
    "minimum": _float_extremum("minimum", Register.at_most),
    "eq": lambda a, b: a.compare("oeq", b),
    "ne": lambda a, b: a.compare("une", b),
    "lt": lambda a, b: a.compare("olt", b),
    "le": lambda a, b: a.compare("ole", b),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "copysign": lambda a, b: a.intrinsic("copysign", b),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "pow": binary.power,
    "atan2": binary.angle,
}
