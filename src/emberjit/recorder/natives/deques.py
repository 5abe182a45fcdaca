"""A deque that outlives the segment and serves as a sliding window: appended to, and read.

Its other changes, and making one, are cuts.
"""

from __future__ import annotations

import operator
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from emberjit.interpreter.machine import Raised
from emberjit.recorder.plain_data import compute
from emberjit.recorder.reasons import LIMITS, Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value, new_object

DequeIterator: Any = type(iter(deque[None]()))
_BOUND = vars(deque)["maxlen"].__get__


@dataclass
class Window:
    """`readers` counts unfinished iterators. Those must be real to notice a change."""

    appended: list[Value] = field(default_factory=list)
    readers: int = 0


def _window(tracer: Tracer, source: Value) -> Window:
    shadow = tracer.shadow(source)
    window: Window = shadow.content or Window()
    shadow.content = window
    return window


@models(_BOUND)
def bound(tracer: Tracer, source: Value) -> Value:
    return tracer.load(_BOUND(source.real), _BOUND, source.operand)


@models(deque.append)
def append(tracer: Tracer, target: Value, item: Value) -> Value:
    window = _window(tracer, target)
    if window.readers:
        raise Unmodelled
    window.appended.append(item)
    tracer.effect(tracer.shadow(target), deque.append, item)
    return NONE


@models(deque.__len__)
def length(tracer: Tracer, source: Value) -> Value:
    added = len(_window(tracer, source).appended)
    on_entry = tracer.load(deque.__len__(source.real), deque.__len__, source.operand)
    grown = tracer.size(tracer.scalar(on_entry) + added)
    if not added or tracer.is_object(most := bound(tracer, source), None):
        return grown
    return compute(tracer, min, [grown, most], total=True)


@models(deque.__getitem__)
def item(tracer: Tracer, source: Value, index: Value) -> Value:
    if index.cls is not int or index.late:
        raise Unmodelled
    appended = _window(tracer, source).appended
    if not -length(tracer, source).real <= index.real < length(tracer, source).real:
        raise Unmodelled
    if not appended:
        real = deque.__getitem__(source.real, index.real)
        position = tracer.scalar(index)
        return tracer.load(real, deque.__getitem__, source.operand, position, required=True)
    if not index.fixed or not -len(appended) <= index.real < 0:
        raise Unmodelled
    tracer.fix(bound(tracer, source))
    newest: Value = appended[index.real]
    return newest


def _contents(source: deque[Any]) -> list[Any]:
    return list(deque.__iter__(source))


@models(deque.__iter__)
def iterate(tracer: Tracer, source: Value) -> Value:
    """Only over a full one, whose length no longer changes."""
    window, most = _window(tracer, source), tracer.fix(bound(tracer, source))
    if most is None or most > LIMITS.container_items:
        raise Unmodelled
    size = tracer.load(deque.__len__(source.real), deque.__len__, source.operand)
    is_full = tracer.trace.step(operator.eq, (size.node, most))
    if not tracer.fix(Value(size.real == most, is_full)):
        raise Unmodelled
    on_entry = tracer.load(_contents(source.real), _contents, source.operand)
    items = (all_items(tracer, on_entry) + window.appended)[len(window.appended) :]
    window.readers += 1
    return new_object(DequeIterator, deque=source, items=new_tuple(items), position=Value(0))


@models(DequeIterator.__iter__)
def itself(tracer: Tracer, iterator: Value) -> Value:
    return iterator


@models(DequeIterator.__next__)
def next_item(tracer: Tracer, iterator: Value) -> Value:
    if not iterator.unbuilt:
        raise Unmodelled
    parts = tracer.shadow(iterator).fields
    items, position = all_items(tracer, parts["items"]), parts["position"].real
    if position < len(items):
        parts["position"] = Value(position + 1)
        found: Value = items[position]
        return found
    if "ended" not in parts:
        parts["ended"] = NONE
        _window(tracer, parts["deque"]).readers -= 1
    raise Raised(tracer.new_exception(StopIteration))
