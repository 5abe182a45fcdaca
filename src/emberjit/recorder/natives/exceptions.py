"""Making exceptions, and asking which one is being handled."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from emberjit.bytecode import primitives
from emberjit.interpreter.machine import Raised
from emberjit.recorder import classes, fields
from emberjit.recorder.calls import allocate
from emberjit.recorder.natives.objects import class_for
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, FALSE, NONE, Value

_EXCEPTION_NEW = classes.slot_of(BaseException, classes.NEW_SLOT)
_EXCEPTION_INIT = classes.slot_of(BaseException, classes.INIT_SLOT)
# Exceptions whose `__init__`, given no keyword, only stores these fields besides `args`.
_EXCEPTION_FIELDS = {StopIteration: ["value"], NameError: ["name"], AttributeError: ["name", "obj"]}


def exception_fields(cls: type, args: Sequence[Value]) -> dict[str, Value]:
    made = {"args": new_tuple(args), "__suppress_context__": FALSE}
    made |= dict.fromkeys(("__cause__", "__context__", "__traceback__"), NONE)
    for base, names in _EXCEPTION_FIELDS.items():
        if issubclass(cls, base):
            made |= dict.fromkeys(names, args[0] if args and base is StopIteration else NONE)
    return made


def _is_exception_new(native: Any) -> bool:
    owner = getattr(native, "__self__", None)
    return (
        isinstance(owner, type)
        and native.__name__ == "__new__"
        and classes.slot_of(owner, classes.NEW_SLOT) == _EXCEPTION_NEW
    )


def _new_exception(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if not args:
        raise Unmodelled
    made = allocate(tracer, class_for(tracer, native, args[0]))
    tracer.shadow(made).fields.update(exception_fields(made.cls, []), args=new_tuple(args[1:]))
    return made


def _is_exception_init(native: Any) -> bool:
    if type(native) is not types.WrapperDescriptorType or native.__name__ != "__init__":
        return False
    owner = native.__objclass__
    return issubclass(owner, tuple(_EXCEPTION_FIELDS)) or (
        classes.slot_of(owner, classes.INIT_SLOT) == _EXCEPTION_INIT
    )


def _initialize_exception(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if keywords or not args[0].unbuilt:
        raise Unmodelled
    stored = exception_fields(native.__objclass__, args[1:])
    tracer.shadow(args[0]).fields.update({n: v for n, v in stored.items() if "__" not in n})
    return NONE


FAMILIES.append((_is_exception_new, _new_exception))
FAMILIES.append((_is_exception_init, _initialize_exception))


@models(BaseException.__str__)
def exception_text(tracer: Tracer, error: Value) -> Value:
    args = fields.get(tracer, error, "args", BaseException)
    items = all_items(tracer, args)
    return tracer.apply(str, items if len(items) < 2 else [args])


@models(BaseException.with_traceback)
def with_traceback(tracer: Tracer, error: Value, traceback: Value) -> Value:
    fields.put(tracer, error, "__traceback__", traceback, BaseException)
    return error


@models(primitives.reraise)
def reraise(tracer: Tracer, error: Value) -> Value:
    raise Raised(error, again=True)


@models(sys.exception)
def current_exception(tracer: Tracer) -> Value:
    error = tracer.handled()
    return NONE if error is EMPTY else error


@models(sys.exc_info)
def current_exception_parts(tracer: Tracer) -> Value:
    error = tracer.handled()
    if error is EMPTY:
        return new_tuple([NONE] * 3)
    traceback = fields.get(tracer, error, "__traceback__", BaseException)
    return new_tuple([Value(tracer.type_of(error)), error, traceback])
