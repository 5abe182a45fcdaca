"""The usual cases of the twins that programs reach most, decided without interpreting them.

Each model leaves every other case to its twin, so these only make recording faster.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

from emberjit.bytecode import intrinsics, primitives
from emberjit.interpreter.twins import StandIn, iterators
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import name_of, native_lookup
from emberjit.recorder.classes import lookup
from emberjit.recorder.natives.containers import as_written
from emberjit.recorder.sequences import all_items, items_of, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, FALSE, TRUE, Value, boolean, new_object


@models(hasattr)
def has_attribute(tracer: Tracer, owner: Value, name: Value) -> Value | None:
    """Where no getter has to run."""
    cls = tracer.type_of(owner)
    getter = lookup(tracer, cls, "__getattribute__")
    if name.cls is not str or issubclass(cls, StandIn):
        return None
    is_native = getter.cls is types.WrapperDescriptorType
    find = native_lookup(tracer.fix(getter)) if is_native else None
    if find is None or cls in (types.GenericAlias, types.UnionType):
        return None
    found = find(tracer, owner, name_of(tracer, name))
    if type(found) is Value:
        return TRUE
    return FALSE if found is EMPTY and lookup(tracer, cls, "__getattr__") is EMPTY else None


@models(intrinsics.is_iterable)
def is_iterable(tracer: Tracer, value: Value) -> Value:
    cls = tracer.type_of(value)
    return boolean(any(lookup(tracer, cls, n) is not EMPTY for n in ("__iter__", "__getitem__")))


@models(intrinsics.exception_matches)
def exception_matches(tracer: Tracer, error: Value, wanted: Value) -> Value:
    several = all_items(tracer, wanted) if wanted.cls is tuple else [wanted]
    if not all(
        one.cls is type and primitives.has_flag(one.real, intrinsics.EXCEPTION_FLAG)
        for one in several
    ):
        return as_written(tracer, intrinsics.exception_matches, error, wanted)
    cls, bases = tracer.type_of(error), [tracer.fix(one) for one in several]
    return boolean(any(classes.is_subtype(tracer, cls, base) for base in bases))


def _view(cls: Any) -> None:
    @models(getattr(dict, cls.part), getattr(OrderedDict, cls.part))
    def view(tracer: Tracer, mapping: Value) -> Value:
        return new_object(cls, mapping=mapping)


for _cls in (iterators.Keys, iterators.Values, iterators.Items):
    _view(_cls)


def _upcoming(tracer: Tracer, iterator: Value) -> Value | None:
    """The next item of a list or tuple, if it has one and constants say so. Nothing advances."""
    if iterator.cls is not iterators.SequenceIterator or not iterator.unbuilt:
        return None
    position, sequence = (fields.get(tracer, iterator, name) for name in ("position", "sequence"))
    if not position.fixed or position.cls is not int or not issubclass(sequence.cls, list | tuple):
        return None
    items = items_of(tracer, sequence)
    length = items.length(tracer)
    return items.item(tracer, position) if length.fixed and position.real < length.real else None


def _count(tracer: Tracer, iterator: Value, name: str) -> None:
    fields.put(tracer, iterator, name, Value(fields.get(tracer, iterator, name).real + 1))


@models(iterators.Zip.advance)
def next_together(tracer: Tracer, zipped: Value) -> Value:
    inner = all_items(tracer, fields.get(tracer, zipped, "iterators"))
    items = [item for one in inner if (item := _upcoming(tracer, one)) is not None]
    if not items or len(items) < len(inner) or len({one.shadow for one in inner}) < len(inner):
        return as_written(tracer, iterators.Zip.advance, zipped)
    for one in inner:
        _count(tracer, one, "position")
    return new_tuple(items)


@models(iterators.Enumerate.advance)
def next_numbered(tracer: Tracer, numbered: Value) -> Value:
    inner, count = (fields.get(tracer, numbered, name) for name in ("iterator", "count"))
    item = _upcoming(tracer, inner) if count.fixed else None
    if item is None:
        return as_written(tracer, iterators.Enumerate.advance, numbered)
    _count(tracer, inner, "position")
    _count(tracer, numbered, "count")
    return new_tuple([count, item])
