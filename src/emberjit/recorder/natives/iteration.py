"""`iter` and `next`, the commonest iterators without their twins' frames, and generators."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict

from emberjit.bytecode.primitives import MISSING, generator_over, is_suspended
from emberjit.interpreter.frames import EMPTY, Frame, Status
from emberjit.interpreter.twins import iterators, protocols
from emberjit.interpreter.twins.iterators import KeyIterator, SequenceIterator
from emberjit.recorder import fields
from emberjit.recorder.attributes import call_special
from emberjit.recorder.calls import inline
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import entries_of
from emberjit.recorder.natives.numbers import arithmetic
from emberjit.recorder.plain_data import as_builtin, bounds_of, compute
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import items_of, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value, new_object

_ENDED = Value(MISSING)


@models(iter)
def iterate(tracer: Tracer, value: Value) -> Value:
    cls = tracer.type_of(value)
    if issubclass(cls, iterators.Iterator) or cls is types.GeneratorType:
        return value
    if issubclass(cls, iterators.View):
        return _over_keys(tracer, fields.get(tracer, value, "mapping"), cls.part)
    method = lookup(tracer, cls, "__iter__")
    if method is EMPTY:
        if lookup(tracer, cls, "__getitem__") is EMPTY:
            raise Unmodelled
        return tracer.apply(iterators.IndexIterator, [value])
    if method.cls is types.WrapperDescriptorType:
        return call_special(tracer, value, "__iter__")
    return tracer.apply(protocols.iterator_of, [value])


@models(list.__iter__, tuple.__iter__, range.__iter__, str.__iter__, bytes.__iter__)
def over_sequence(tracer: Tracer, sequence: Value) -> Value:
    return new_object(SequenceIterator, sequence=as_builtin(tracer, sequence), position=Value(0))


@models(dict.__iter__, OrderedDict.__iter__, set.__iter__, frozenset.__iter__)
def over_keys(tracer: Tracer, mapping: Value) -> Value:
    return _over_keys(tracer, mapping, "keys")


def _over_keys(tracer: Tracer, mapping: Value, part: str) -> Value:
    entries = entries_of(tracer, mapping)
    if entries.is_restless(tracer):
        raise Unmodelled
    entries.is_empty(tracer)
    keys = new_tuple(entries.keys(tracer))
    return new_object(
        KeyIterator, mapping=mapping, listed=keys, part=Value(part), position=Value(0)
    )


def _goes_on(tracer: Tracer, iterator: Value, position: Value, end: Value) -> bool:
    """A loop whose end is a run-time value is cut rather than unrolled."""
    if position.fixed and end.fixed:
        return bool(position.real < end.real)
    test = arithmetic(tracer, operator.lt, position, end)
    return tracer.decide(test, loop=id(iterator.shadow), trips=1)


def _advanced(tracer: Tracer, iterator: Value, position: Value, item: Value) -> Value:
    following = NONE if item is _ENDED else tracer.size(tracer.scalar(position) + 1)
    if iterator.unbuilt:
        tracer.shadow(iterator).fields["position"] = following
    else:
        fields.put(tracer, iterator, "position", following)
    return item


@models(SequenceIterator.advance)
def next_item(tracer: Tracer, iterator: Value) -> Value:
    position = fields.get(tracer, iterator, "position")
    sequence = fields.get(tracer, iterator, "sequence")
    if tracer.is_object(position, None):
        return _ENDED
    item, cls = _ENDED, tracer.type_of(sequence)
    if cls is range:
        start, stop, step = bounds_of(tracer, sequence)
        stride = tracer.fix(step)
        current = tracer.size(tracer.scalar(start) + tracer.scalar(position) * stride)
        if _goes_on(tracer, iterator, *((current, stop) if stride > 0 else (stop, current))):
            item = current
    elif issubclass(cls, (list, tuple)):
        items = items_of(tracer, sequence)
        if _goes_on(tracer, iterator, position, items.length(tracer)):
            item = items.item(tracer, position)
    elif _goes_on(tracer, iterator, position, compute(tracer, len, [sequence], total=True)):
        item = compute(tracer, operator.getitem, [sequence, position])
    return _advanced(tracer, iterator, position, item)


@models(KeyIterator.advance)
def next_key(tracer: Tracer, iterator: Value) -> Value:
    position, mapping, keys, part = (
        fields.get(tracer, iterator, name) for name in ("position", "mapping", "listed", "part")
    )
    if tracer.is_object(position, None):
        return _ENDED
    entries, listed = entries_of(tracer, mapping), items_of(tracer, keys)
    count = listed.length(tracer)
    if tracer.decide(arithmetic(tracer, operator.eq, entries.length(tracer), count)):
        if not _goes_on(tracer, iterator, position, count):
            return _advanced(tracer, iterator, position, _ENDED)
        key, wanted = listed.item(tracer, position), tracer.fix(part)
        value = key if wanted == "keys" else entries.get(tracer, key)
        if value is not EMPTY:
            item = new_tuple([key, value]) if wanted == "items" else value
            return _advanced(tracer, iterator, position, item)
    return inline(tracer, Value(KeyIterator.advance), [iterator], {})


def _frame_of(generator: Value) -> Frame[Value]:
    if not generator.unbuilt or generator.shadow is None:
        raise Unmodelled
    frame: Frame[Value] = generator.shadow.content
    return frame


@models(generator_over)
def start_expression(tracer: Tracer, function: Value, iterator: Value) -> Value:
    return inline(tracer, function, [iterator], {}, prepared=True)


@models(is_suspended)
def has_paused(tracer: Tracer, coroutine: Value) -> Value:
    return Value(_frame_of(coroutine).status is Status.SUSPENDED)


@models(next)
def following(tracer: Tracer, iterator: Value, default: Value = EMPTY) -> Value:
    cls = tracer.type_of(iterator)
    if cls is types.GeneratorType:
        return tracer.resume(_frame_of(iterator), NONE, default=default)
    if issubclass(cls, iterators.Iterator):
        if default is EMPTY:
            return tracer.apply(protocols.next_or_stop, [iterator])
        if default.real is MISSING:
            return tracer.apply(cls.advance, [iterator])
        return tracer.apply(iterators.advance_or_default, [iterator, default])
    method = lookup(tracer, cls, "__next__")
    if method is EMPTY or (method.cls is types.WrapperDescriptorType and not iterator.unbuilt):
        raise Unmodelled
    if default is EMPTY:
        return call_special(tracer, iterator, "__next__")
    return tracer.apply(protocols.next_or_default, [iterator, default])


@models(types.GeneratorType.__iter__)
def itself(tracer: Tracer, generator: Value) -> Value:
    return generator


@models(types.GeneratorType.send, types.CoroutineType.send)
def send(tracer: Tracer, generator: Value, value: Value) -> Value:
    return tracer.resume(_frame_of(generator), value)


@models(types.GeneratorType.__next__)
def send_none(tracer: Tracer, generator: Value) -> Value:
    return tracer.resume(_frame_of(generator), NONE)


@models(types.GeneratorType.throw, types.CoroutineType.throw)
def throw(tracer: Tracer, generator: Value, error: Value, *others: Value) -> Value | None:
    frame = _frame_of(generator)
    if others or not issubclass(tracer.type_of(error), BaseException):
        return None
    return tracer.resume(frame, NONE, error=error)


@models(types.GeneratorType.close, types.CoroutineType.close)
def close(tracer: Tracer, generator: Value) -> Value | None:
    return NONE if _frame_of(generator).status is Status.FINISHED else None
