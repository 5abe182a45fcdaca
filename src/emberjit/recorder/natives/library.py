"""Natives of the standard library that models and their frameworks reach on every call."""

from __future__ import annotations

import bisect
import contextvars
import enum
import keyword
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.twins import tools
from emberjit.interpreter.twins.tokens import OwnToken
from emberjit.recorder import fields
from emberjit.recorder.keys import HASHED_BY_IDENTITY, key_of
from emberjit.recorder.mappings import entries_of
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import PURE, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import FALSE, NONE, TRUE, Value, new_object

PURE.update((keyword.iskeyword, bisect.bisect_left, bisect.bisect_right))
HASHED_BY_IDENTITY.add(vars(enum.Enum)["__hash__"])
PURE.update((os.fspath, sys.intern, sys.getfilesystemencoding, str.maketrans))
PURE.update(
    getattr(owner, name)
    for owner in (re, re.Pattern)
    for name in ("match", "fullmatch", "search", "findall", "split", "sub")
)
PURE.update((re.compile, re.escape, re.Match.group, re.Match.groups, re.Match.__getitem__))


def reads_state(*functions: Callable[[], Any]) -> None:
    """Functions without arguments whose result no segment changes."""
    for function in functions:
        models(function)(_reader(function))


def _reader(function: Callable[[], Any]) -> Callable[[Tracer], Value]:
    def read(tracer: Tracer) -> Value:
        return tracer.load(function(), function)

    return read


reads_state(threading.get_ident, os.getpid, sys.getrecursionlimit)


def _variable_value(tracer: Tracer, variable: Value) -> Value:
    """What a context variable is set to, or UNSET."""
    shadow = tracer.shadow(variable)
    if "value" not in shadow.fields:
        get = contextvars.ContextVar.get
        value = tracer.load(get(variable.real, UNSET), get, variable.operand, UNSET)
        shadow.fields["value"] = value
    return shadow.fields["value"]


UNSET = object()


@models(contextvars.ContextVar.get)
def get_variable(tracer: Tracer, variable: Value, default: Value = EMPTY) -> Value:
    value = _variable_value(tracer, variable)
    if not tracer.is_object(value, UNSET):
        return value
    if default is not EMPTY:
        return default
    try:
        real = default_of(variable.real)
    except LookupError:
        raise Unmodelled from None
    return tracer.load(real, default_of, variable.operand, required=True)


def default_of(variable: contextvars.ContextVar[Any]) -> Any:
    """Asked in an empty context, since the variable may have been set on entry."""
    return contextvars.Context().run(variable.get)


@models(contextvars.ContextVar.set)
def set_variable(tracer: Tracer, variable: Value, value: Value) -> Value:
    """The token stands for the effect, which is dropped if the segment also resets it."""
    before = _variable_value(tracer, variable)
    tracer.shadow(variable).fields["value"] = value
    tracer.shadow(variable).written = True
    token = new_object(contextvars.Token, variable=variable, value=value)
    tracer.effects.append((made, (token,)))
    return new_object(OwnToken, token=token, variable=variable, before=before, spent=FALSE)


def made(token: object) -> None:
    """An effect that only needs its argument built."""


@models(contextvars.ContextVar.reset)
def reset_variable(tracer: Tracer, variable: Value, own: Value) -> Value:
    if own.cls is not OwnToken or not own.unbuilt:
        raise Unmodelled
    parts, reset = tracer.shadow(own).fields, contextvars.ContextVar.reset
    if tracer.truth(parts["spent"]) or not tracer.identical(parts["variable"], variable):
        raise Unmodelled
    token, effects, shadow = parts["token"], tracer.effects, tracer.shadow(variable)
    changes = [i for i, (function, _) in enumerate(effects) if function in (made, reset)]
    if changes and effects[changes[-1]][1][0] is token:
        del effects[changes[-1]]
        tracer.shadow(token).fields["used"] = TRUE
    else:
        tracer.effect(shadow, reset, token)
    shadow.fields["value"], parts["spent"] = parts["before"], TRUE
    return NONE


def token_for(variable: contextvars.ContextVar[Any], value: Any, used: bool) -> Any:
    token = variable.set(value)
    if used:
        variable.reset(token)
    return token


@models(tools.getter_arguments)
def getter_arguments(tracer: Tracer, getter: Value) -> Value:
    parts = tracer.load(tools.getter_arguments(getter.real), tools.getter_arguments, getter.operand)
    parts.typed = True
    return parts


@models(weakref.WeakKeyDictionary.__getitem__)
def entry_for_class(tracer: Tracer, mapping: Value, key: Value) -> Value:
    """`singledispatch` asks this. Guards keep the class alive, so its entry cannot vanish."""
    if tracer.type_of(mapping) is not weakref.WeakKeyDictionary or not issubclass(key.cls, type):
        raise Unmodelled
    cls, get = key_of(tracer, key), weakref.WeakKeyDictionary.get
    if mapping.unbuilt:
        raise Unmodelled
    # `get` reads the heap as it was on entry.
    namespace = entries_of(tracer, fields.get(tracer, mapping, "__dict__"))
    table = entries_of(tracer, namespace.named(tracer, "data"))
    if not (namespace.is_as_on_entry and table.is_as_on_entry):
        raise Unmodelled
    table.inspected = True
    found = tracer.load(get(mapping.real, cls, UNSET), get, mapping.operand, cls, UNSET)
    if tracer.is_object(found, UNSET):
        raise Unmodelled
    return found
