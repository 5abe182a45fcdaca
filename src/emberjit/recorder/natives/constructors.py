"""Native objects that cost nothing to make and throw away, so that the guards can make them."""

from __future__ import annotations

import operator
import types
from typing import Any

from emberjit.recorder.classes import is_constant_class, lookup
from emberjit.recorder.natives.objects import class_for
from emberjit.recorder.plain_data import data_of, fresh
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, Value


def _made(tracer: Tracer, make: Any, *args: Value) -> Value:
    """What a constructor makes of atoms, and of a class."""
    pairs = [
        (arg.real, arg.real) if issubclass(arg.cls, type) and arg.fixed else data_of(tracer, arg)
        for arg in args
    ]
    try:
        real = make(*(real for _, real in pairs))
    except Exception:
        raise Unmodelled from None
    return fresh(tracer, real, make, *(operand for operand, _ in pairs))


def _getter(cls: type) -> None:
    @models(cls)
    def make(tracer: Tracer, *args: Value) -> Value:
        if any(arg.cls not in ATOMS for arg in args):
            raise Unmodelled
        return _made(tracer, cls, *args)


for _cls in (operator.itemgetter, operator.attrgetter, operator.methodcaller):
    _getter(_cls)


def _subclass(tracer: Tracer, base: Any, callee: Value) -> Value:
    cls = class_for(tracer, base.__new__, callee)
    is_foreign = is_constant_class(cls) and cls is not types.SimpleNamespace
    if is_foreign or lookup(tracer, cls, "__del__") is not EMPTY:
        raise Unmodelled
    return Value(cls)


def _with_value(base: Any) -> None:
    @models(base.__new__)
    def new(tracer: Tracer, callee: Value, value: Value) -> Value:
        if value.cls not in ATOMS:
            raise Unmodelled
        return _made(tracer, base.__new__, _subclass(tracer, base, callee), value)


for _base in (int, float, str):
    _with_value(_base)


@models(types.SimpleNamespace.__new__)
def new_namespace(tracer: Tracer, callee: Value, /, **named: Value) -> Value:
    base = types.SimpleNamespace
    return _made(tracer, base.__new__, _subclass(tracer, base, callee))
