"""Ufuncs, the operators that stand for them, `where` and `clip`.

NumPy itself names the dtypes that a ufunc computes in, so its promotion rules are not restated.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.ir.arrays import NUMPY_DTYPES
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.ops import values
from emberjit.ops.arrays import inverses
from emberjit.ops.arrays.declarations import (
    RULES,
    ArrayUse,
    Element,
    declares,
    lowered,
    sizes_of,
)
from emberjit.ops.declarations import New, require
from emberjit.ops.values import Unsupported, Value, apply, copysign, is_nan, number, where

OPERATORS: dict[object, np.ufunc] = {
    getattr(operator, name): getattr(np, ufunc)
    for name, _, ufunc in (
        pair.partition(":")
        for pair in (
            *("add:add", "sub:subtract", "mul:multiply", "truediv:divide", "mod:remainder"),
            *("floordiv:floor_divide", "pow:power", "and_:bitwise_and", "or_:bitwise_or"),
            *("xor:bitwise_xor", "lshift:left_shift", "rshift:right_shift", "eq:equal"),
            *("ne:not_equal", "lt:less", "le:less_equal", "gt:greater", "ge:greater_equal"),
            *("neg:negative", "pos:positive", "abs:absolute", "invert:invert"),
        )
    )
}


class _Formula(NamedTuple):
    compute: Callable[..., Value]
    kinds: str
    flags: bool
    carries: tuple[int, ...]


_FORMULAS: dict[np.ufunc, _Formula] = {}


def _formula(
    names: str,
    kinds: str,
    compute: Callable[..., Value],
    *,
    flags: bool = False,
    carries: tuple[int, ...] = (),
) -> None:
    """For operands of these dtype `kinds`. See `ArrayUse` for `flags` and `carries`."""
    for name in names.split():
        _FORMULAS[getattr(np, name)] = _Formula(compute, kinds, flags, carries)


def _map(name: str) -> Callable[..., Value]:
    return lambda *operands: apply(name, *operands)


def _or_on_bools(logic: str, arithmetic: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: apply(logic, a, b) if a.dtype is torch.bool else arithmetic(a, b)


def _truth(x: Value) -> Value:
    return x.to(torch.bool)


def larger(a: Value, b: Value) -> Value:
    """Of two zeros it is the second, as in NumPy's vector loops."""
    return where((a > b) | is_nan(a), a, b) if a.is_float else values.maximum(a, b)


def smaller(a: Value, b: Value) -> Value:
    return where((a < b) | is_nan(a), a, b) if a.is_float else values.minimum(a, b)


def _sign(x: Value) -> Value:
    sign = (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return where(is_nan(x), x, sign) if x.is_float else sign


def _divide(a: Value, b: Value) -> Value:
    """By a small power of two, a product has the same bits."""
    return a * (1 / b.constant) if b.constant in (2, 4, 8) else a / b


def _positive(divisor: Value) -> Value:
    """Any other divisor may be zero, or overflow."""
    require(divisor.constant is not None and divisor.constant > 0)
    return divisor


def _floor_divide(a: Value, b: Value) -> Value:
    return apply("quot", a, _positive(b)) - (apply("rem", a, b) < 0).to(a.dtype)


def _remainder(a: Value, b: Value) -> Value:
    rest = apply("rem", a, _positive(b))
    return where(rest < 0, rest + b, rest)


def _area_tangent(x: Value) -> Value:
    return copysign(0.5 * values.log1p(2 * abs(x) / (1 - abs(x))), x)


_ALL, _NUMBERS, _BITS, _BOTH, _FIRST = "biuf", "iuf", "biu", (0, 1), (0,)
_formula("add", _ALL, _or_on_bools("or", operator.add), flags=True, carries=_BOTH)
_formula("multiply", _ALL, _or_on_bools("and", operator.mul), flags=True, carries=_BOTH)
_formula("subtract", _NUMBERS, operator.sub, flags=True, carries=_BOTH)
_formula("divide", "f", _divide, flags=True, carries=_FIRST)
_formula("reciprocal", "f", lambda x: 1 / x, flags=True)
_formula("square", _NUMBERS, lambda x: x * x, flags=True, carries=_FIRST)
_formula("floor_divide", "iu", _floor_divide)
_formula("remainder", "iu", _remainder)
_formula("negative", _NUMBERS, operator.neg, carries=_FIRST)
_formula("positive conjugate", _NUMBERS, lambda x: x, carries=_FIRST)
_formula("absolute fabs", _NUMBERS, abs, carries=_FIRST)
_formula("sign", _NUMBERS, _sign)
_formula("copysign", "f", copysign, carries=_FIRST)
_formula("maximum", _ALL, _or_on_bools("or", larger))
_formula("minimum", _ALL, _or_on_bools("and", smaller))
_formula("rint", "f", _map("round"), carries=_FIRST)
for _name in ("floor", "ceil", "trunc"):
    _formula(_name, "f", _map(_name), carries=_FIRST)
for _name in ("sqrt", "log", "log1p", "sin", "cos"):
    _formula(_name, "f", _map(_name), flags=True, carries=_FIRST)
for _name in ("exp", "expm1"):
    _formula(_name, "f", _map(_name), flags=True)
_formula("tanh", "f", values.tanh)
_formula("tan", "f", lambda x: values.sin(x) / values.cos(x), flags=True, carries=_FIRST)
_formula("arcsin", "f", inverses.arcsine, flags=True, carries=_FIRST)
_formula("arccos", "f", inverses.arccosine, flags=True, carries=_FIRST)
_formula("arctan", "f", inverses.arctangent)
_formula("arctanh", "f", _area_tangent, flags=True, carries=_FIRST)
_formula("arctan2", "f", values.atan2)
_formula("radians deg2rad", "f", lambda x: x * (math.pi / 180), carries=_FIRST)
_formula("degrees rad2deg", "f", lambda x: x * (180 / math.pi), flags=True, carries=_FIRST)
_formula("isnan", "f", is_nan)
_formula("isinf", "f", lambda x: abs(x).equals(math.inf))
_formula("isfinite", "f", lambda x: abs(x) < math.inf)
_formula("equal", _ALL, _map("eq"))
_formula("not_equal", _ALL, _map("ne"))
_formula("less", _NUMBERS, operator.lt)
_formula("less_equal", _NUMBERS, operator.le)
_formula("greater", _NUMBERS, operator.gt)
_formula("greater_equal", _NUMBERS, operator.ge)
_formula("invert", _BITS, operator.invert)
_formula("logical_not", _ALL, lambda x: ~_truth(x))
_formula("logical_and", _ALL, lambda a, b: _truth(a) & _truth(b))
_formula("logical_or", _ALL, lambda a, b: _truth(a) | _truth(b))
_formula("logical_xor", _ALL, lambda a, b: _truth(a) ^ _truth(b))
for _name in ("and", "or", "xor"):
    _formula(f"bitwise_{_name}", _BITS, _map(_name))


def _promoted_as(operand: Operand) -> Any:
    if type(operand) is Tensor:
        return NUMPY_DTYPES[operand.dtype]
    if type(operand) is Element:
        return operand.dtype
    kind = type(hint_of(operand))
    return np.dtype(bool) if kind is bool else kind


def _inputs(use: ArrayUse, ufunc: np.ufunc, operands: tuple[Operand, ...]) -> list[Value]:
    """The operands in the one dtype that the ufunc's loop takes."""
    try:
        *wanted, _ = ufunc.resolve_dtypes((*map(_promoted_as, operands), None))
    except TypeError:
        raise Unsupported from None
    require(len(set(wanted)) == 1)
    return [use.elements(operand, lowered(wanted[0])) for operand in operands]


def _elementwise(use: ArrayUse, x: Operand, other: Operand = None, /) -> New:
    ufunc = OPERATORS.get(use.function, use.function)
    operands = (x,) if other is None else (x, other)
    require(len(operands) == ufunc.nin)

    def formula() -> Value:
        known = _FORMULAS.get(ufunc)
        if known is None:
            raise Unsupported
        inputs = _inputs(use, ufunc, operands)
        require(NUMPY_DTYPES[inputs[0].dtype].kind in known.kinds)
        use.flags, use.carries = known.flags, [operands[k] for k in known.carries]
        return known.compute(*inputs)

    return New(use.broadcast(*map(sizes_of, operands)), formula)


UFUNCS = frozenset(
    ufunc
    for ufunc in vars(np).values()
    if type(ufunc) is np.ufunc and ufunc.signature is None and ufunc.nout == 1 and ufunc.nin < 3
)
RULES.update(dict.fromkeys((*UFUNCS, *OPERATORS), _elementwise))


@declares(operator.pow, "power")
def power(use: ArrayUse, x: Operand, exponent: Operand, /) -> New:
    # The operator squares by another ufunc, which gives bools another dtype.
    require(type(x) is not Tensor or x.dtype is not torch.bool)

    def formula() -> Value:
        base, general = _inputs(use, np.power, (x, exponent))
        is_known = type(exponent) in (int, float)
        use.flags = True
        if is_known and exponent in (1, 2, 3, 4):
            use.carries, square = [x], base * base
            return (base, square, square * base, square * square)[int(exponent) - 1]
        require(base.is_float)
        if is_known and exponent == 0.5 and use.function is operator.pow:
            use.carries = [x]
            return values.sqrt(base)
        if is_known and exponent == -1:
            return 1 / base
        # NumPy takes the root for a single exponent of one half, which differs at -0 and -inf.
        is_single = type(exponent) is not Tensor or all(
            size == 1 or stride == 0 for size, stride in zip(exponent.sizes, exponent.strides)
        )
        if is_single and type(exponent) in (Tensor, Element):
            raise Unsupported
        require(not is_single or not use.assume.holds(operator.eq, exponent, 0.5))
        return apply("pow", base, general)

    return New(use.broadcast(sizes_of(x), sizes_of(exponent)), formula)


@declares("where")
def select(use: ArrayUse, condition: Operand, x: Operand, y: Operand, /) -> New:
    def formula() -> Value:
        chosen, other = use.elements(x, use.dtype), use.elements(y, use.dtype)
        return where(use.elements(condition, torch.bool), chosen, other)

    for operand in (x, y):
        keep_in_int64(use, operand)
    return New(use.broadcast(*map(sizes_of, (condition, x, y))), formula)


@declares("clip", ".clip")
def clip(use: ArrayUse, x: Operand, /, min: Operand = None, max: Operand = None) -> New:
    bounds = [(bound, pick) for bound, pick in ((min, larger), (max, smaller)) if bound is not None]
    require(bounds)

    def formula() -> Value:
        require(use.dtype is not torch.bool)
        result = use.elements(x, use.dtype)
        for bound, pick in bounds:
            limit = use.elements(bound, use.dtype)
            result = pick(result, limit) if len(bounds) == 1 else pick(limit, result)
        return result

    return New(use.broadcast(sizes_of(x), *(sizes_of(bound) for bound, _ in bounds)), formula)


@declares("round", "around", ".round")
def rounded(use: ArrayUse, x: Operand, /, decimals: Operand = 0) -> New:
    require(type(x) is Tensor and x.dtype.is_floating_point)

    def formula() -> Value:
        require(not isinstance(decimals, Node | Expression) and decimals == 0)
        return apply("round", use.elements(x, use.dtype))

    require(type(hint_of(decimals)) is int)
    return New(x.sizes, formula)


def keep_in_int64(use: ArrayUse, operand: Operand) -> None:
    """A larger Python integer may give the result another dtype."""
    if type(operand) is Expression:
        require(use.assume.holds(fits_int64, operand))


def fits_int64(value: int) -> bool:
    return -(2**63) <= value < 2**63


def not_finite(x: Value) -> Value:
    return ~(abs(x) < number(math.inf, x.dtype))
