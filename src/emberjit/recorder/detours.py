"""Choosing a detour in place of a native call that would run the program's Python unseen.

A detour and its native do the same, so what decides between them needs no guard.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emberjit.bytecode.primitives import has_flag, lookup
from emberjit.interpreter.twins import ordering, texts
from emberjit.interpreter.twins.iterators import Iterator
from emberjit.interpreter.twins.table import DETOURS, Detour
from emberjit.recorder.calls import inline
from emberjit.recorder.natives.operators import NUMERIC
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import PURE, is_opaque
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, Value, parts_of

PURE.update((texts.fields_of, texts.percent_pieces))

# Opaque Python code is its own detour.
DETOURS[copy.deepcopy] = Detour(None, ("__deepcopy__", "__getstate__", "__setstate__"), 3)
for _function in (random.Random.choice, random.Random.shuffle):
    DETOURS[_function] = Detour(None, ("__getitem__",), 0)

_HASHABLE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
# How many of a container's items are looked at.
_SAMPLE = 16
# Their Python is not the program's, and a native call runs it faster than cuts inside it would.
_LIBRARIES = ("torch", "collections", "decimal", "enum", "fractions", "typing")


def take_detour(
    tracer: Tracer, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]
) -> bool:
    """Enter the detour of a call that has no model, if it has one and needs it."""
    found = DETOURS.get(function.real) if function.cls in _HASHABLE else None
    if found is None or function.late:
        return False
    if not any(_brings_python(arg, found, found.depth) for arg in (*args, *keywords.values())):
        return False
    tracer.fix(function)
    with contextlib.suppress(Unmodelled):
        if found.function is None:
            inline(tracer, function, args, keywords, opened=True)
        else:
            inline(tracer, Value(found.function), [function, *args], keywords)
        return True
    return False


def _brings_python(value: Any, detour: Detour, depth: int) -> bool:
    """For a `Value`, or for an object that one holds."""
    if type(value) is Value and not value.unbuilt:
        value = value.real
    is_unbuilt = type(value) is Value
    cls = value.cls if is_unbuilt else type(value)
    if is_unbuilt and (cls is types.GeneratorType or issubclass(cls, Iterator)):
        return "__iter__" in detour.methods
    if cls is types.FunctionType or cls is types.MethodType:
        return "__call__" in detour.methods
    if cls is ordering.ComparisonKey:
        return "__lt__" in detour.methods
    if issubclass(cls, tuple(NUMERIC)):
        return False
    if not has_flag(cls, 1 << 8) and any(_is_own(lookup(cls, name)) for name in detour.methods):
        return True
    parts = itertools.islice(_parts(value), _SAMPLE) if depth else ()
    return any(_brings_python(part, detour, depth - 1) for part in parts if part is not EMPTY)


def _is_own(method: object) -> bool:
    if type(method) is not types.FunctionType:
        return False
    module = str(method.__globals__.get("__name__"))
    return module.partition(".")[0] not in (*_LIBRARIES, "emberjit") and not is_opaque(module, "")


def _parts(value: Any) -> Iterable[Any]:
    cls = type(value)
    if cls is Value:
        return parts_of(value.shadow) if value.cls in (list, tuple, dict, slice) else ()
    if cls is dict:
        return itertools.chain.from_iterable(value.items())
    return value if cls is list or cls is tuple else ()
