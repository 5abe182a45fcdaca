"""The ways in which a program reaches NumPy: functions, methods, operators and conversions."""

from __future__ import annotations

import operator
import types
from typing import Any

import numpy as np

from emberjit.ir.arrays import NUMPY_DTYPES, TORCH_DTYPES
from emberjit.ir.nodes import Step
from emberjit.ops.arrays.declarations import RULES
from emberjit.ops.arrays.description import SETTLED
from emberjit.ops.arrays.ufuncs import OPERATORS
from emberjit.recorder.arrays.arguments import Arguments, names_dtype, with_python_integers
from emberjit.recorder.arrays.operations import (
    NUMBERS,
    attempt,
    on_numbers,
    operate,
    operate_into,
    store,
)
from emberjit.recorder.natives.operators import OPERANDS, Operator
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, INTERNED, Value

INTERNED.add(np.bool)

_DISPATCHER = type(np.sum)
_NUMERIC = frozenset((*NUMBERS, np.ndarray))
# Functions that dispatch through `__array_function__`, and have models of their own.
DISPATCHED: dict[object, Any] = {}


def _declare(function: Any) -> None:
    @models(function)
    def call(tracer: Tracer, /, *args: Value, **keywords: Value) -> Value:
        return operate(tracer, function, args, keywords)


for _function in {*RULES, *SETTLED} - {*OPERATORS, operator.getitem, operator.matmul}:
    if type(_function) not in (np.ufunc, _DISPATCHER):
        _declare(_function)


@models(_DISPATCHER.__call__)
def call_dispatcher(tracer: Tracer, function: Value, /, *args: Value, **keywords: Value) -> Value:
    if function.real in DISPATCHED and len(args) == 1 and not keywords:
        found: Value = DISPATCHED[tracer.fix(function)](tracer, args[0])
        return found
    if function.real not in RULES and function.real not in SETTLED:
        raise Unmodelled
    return operate(tracer, tracer.fix(function), args, keywords)


@models(np.ufunc.__call__)
def call_ufunc(tracer: Tracer, ufunc: Value, /, *args: Value, **keywords: Value) -> Value:
    if ufunc.real not in RULES or len(args) != ufunc.real.nin or not keywords.keys() <= {"out"}:
        raise Unmodelled
    if not keywords:
        return operate(tracer, tracer.fix(ufunc), args, {})
    if ufunc.real.signature is not None:
        raise Unmodelled
    return operate_into(tracer, tracer.fix(ufunc), args, keywords["out"])


@models(np.ndarray.__getitem__)
def get_item(tracer: Tracer, array: Value, key: Value) -> Value:
    return operate(tracer, operator.getitem, [array, with_python_integers(tracer, key)], {})


models(np.ndarray.__setitem__)(store)


@models(np.ndarray.fill)
def fill(tracer: Tracer, array: Value, value: Value) -> Value:
    if value.cls not in NUMBERS:
        raise Unmodelled
    return store(tracer, array, Value(...), value)


def binary(tracer: Tracer, op: Operator, left: Value, right: Value, in_place: bool) -> Value | None:
    """Beside anything but numbers and arrays, the operands' own methods decide."""
    if not {tracer.type_of(left), tracer.type_of(right)} <= _NUMERIC:
        return None
    if not in_place or left.cls is not np.ndarray:
        return operate(tracer, op.function, [left, right], {})
    if op.function is operator.matmul:
        raise Unmodelled
    return operate_into(tracer, op.function, [left, right], left)


def compare_dtypes(
    tracer: Tracer, op: Operator, left: Value, right: Value, in_place: bool
) -> Value | None:
    sides = left, right
    if op.function not in (operator.eq, operator.ne) or not all(map(names_dtype, sides)):
        return None
    return Value(op.function(*map(tracer.fix, sides)))


OPERANDS.update(dict.fromkeys((np.ndarray, *TORCH_DTYPES), binary))
OPERANDS.update(dict.fromkeys(map(type, NUMPY_DTYPES.values()), compare_dtypes))


def _own_methods(name: str) -> set[object]:
    """Of arrays and scalars, without those that float64 has from Python's float."""
    found = [getattr(cls, name, None) for cls in (np.ndarray, *TORCH_DTYPES)]
    kinds = types.MethodDescriptorType, types.WrapperDescriptorType
    return {m for m in found if isinstance(m, kinds) and m.__objclass__.__module__ == "numpy"}


def _declare_unary(name: str) -> None:
    @models(*_own_methods(f"__{name}__"))
    def unary(tracer: Tracer, value: Value) -> Value:
        return operate(tracer, getattr(operator, name), [value], {})


for _name in ("neg", "pos", "abs", "invert"):
    _declare_unary(_name)


def _declare_reader(method: Any, *, fallible: bool, any_rank: bool) -> None:
    @models(method)
    def read(tracer: Tracer, value: Value) -> Value:
        """Python data from NumPy's: a run-time value, and no cut until something depends on it."""
        given = Arguments(tracer, [value], {})
        if value.real.size != 1 or (value.real.ndim and not any_rank):
            raise Unmodelled
        result = attempt(method, given)
        if type(result) not in ATOMS:
            raise Unmodelled
        if not given.arrays:
            if value.fixed:
                return Value(result)
            step = tracer.trace.step(method, given.operands, hint=result, required=fallible)
        else:
            step = Step(method, given.operands, hint=result, late=True, required=fallible)
            tracer.trace.append(step)
        return Value(result, step, typed=True, loaded=value.loaded and not step.late)


for _name in ("item", "__bool__", "__float__", "__index__", "__int__"):
    for _method in _own_methods(_name):
        _declare_reader(
            _method, fallible=_name == "__int__", any_rank=_name in ("item", "__bool__")
        )


def _declare_scalar_type(cls: type) -> None:
    @models(cls)
    def convert(tracer: Tracer, value: Value) -> Value:
        if tracer.type_of(value) not in NUMBERS:
            raise Unmodelled
        return on_numbers(tracer, cls, Arguments(tracer, [value], {}))


for _cls in TORCH_DTYPES:
    _declare_scalar_type(_cls)
