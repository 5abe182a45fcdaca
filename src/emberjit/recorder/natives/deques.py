"""Deques. One that the segment makes is a `Queue`, all of whose items are known.

One that outlives the segment is a `Window`: it is appended to, read, and taken from at the left,
which needs no guard on its length. Its other changes are cuts.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from emberjit.interpreter.machine import Raised
from emberjit.ir.nodes import Operand, hint_of
from emberjit.recorder.natives.containers import fixed_index, is_plain_sequence
from emberjit.recorder.plain_data import compute
from emberjit.recorder.reasons import LIMITS, Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, NONE, Value, new_object

DequeIterator: Any = type(iter(deque[None]()))
_BOUND = vars(deque)["maxlen"].__get__


@dataclass
class Window:
    """`readers` counts unfinished iterators. Those must be real to notice a change."""

    appended: list[Value] = field(default_factory=list)
    readers: int = 0
    dropped: int = 0


@dataclass
class Queue:
    items: deque[Value]
    readers: int = 0

    def parts(self) -> list[Value]:
        return list(self.items)


def _window(tracer: Tracer, source: Value) -> Window:
    shadow = tracer.shadow(source)
    window: Window = shadow.content or Window()
    shadow.content = window
    return window


def _queue(tracer: Tracer, source: Value, *, to_change: bool = False) -> deque[Value]:
    queue = tracer.shadow(source).content
    if not isinstance(queue, Queue) or (to_change and queue.readers):
        raise Unmodelled
    return queue.items


def _listed(tracer: Tracer, source: Value) -> list[Value]:
    if not is_plain_sequence(tracer, source):
        raise Unmodelled
    return all_items(tracer, source)


@models(deque)
def make(
    tracer: Tracer, source: Value = EMPTY, most: Value = EMPTY, *, maxlen: Value = NONE
) -> Value:
    if most is not EMPTY and maxlen is not NONE:
        raise Unmodelled
    limit = fixed_index(tracer, maxlen if most is EMPTY else most)
    if limit is not None and (type(limit) is not int or not 0 <= limit <= sys.maxsize):
        raise Unmodelled
    items = () if source is EMPTY else _listed(tracer, source)
    return new_object(deque, Queue(deque(items, limit)))


def _edit(method: Any, count: int, *, indexed: bool = False, listed: bool = False) -> None:
    """A method that does to a queue of values what it does to a real one."""

    @models(method)
    def edit(tracer: Tracer, target: Value, *args: Value) -> Value:
        items = _queue(tracer, target, to_change=True)
        if len(args) != count:
            raise Unmodelled
        given: list[Any] = list(args)
        if indexed or listed:
            given[0] = (fixed_index if indexed else _listed)(tracer, args[0])
        try:
            return method(items, *given) or NONE
        except (IndexError, TypeError, OverflowError):
            raise Unmodelled from None


_edit(deque.appendleft, 1)
_edit(deque.extend, 1, listed=True)
_edit(deque.extendleft, 1, listed=True)
_edit(deque.pop, 0)
_edit(deque.clear, 0)
_edit(deque.reverse, 0)
_edit(deque.rotate, 1, indexed=True)
_edit(deque.__setitem__, 2, indexed=True)


@models(_BOUND)
def bound(tracer: Tracer, source: Value) -> Value:
    if source.unbuilt:
        return Value(_queue(tracer, source).maxlen)
    return tracer.load(_BOUND(source.real), _BOUND, source.operand)


@models(deque.append)
def append(tracer: Tracer, target: Value, item: Value) -> Value:
    if target.unbuilt:
        _queue(tracer, target, to_change=True).append(item)
        return NONE
    window = _window(tracer, target)
    if window.readers:
        raise Unmodelled
    window.appended.append(item)
    tracer.effect(tracer.shadow(target), deque.append, item)
    return NONE


@models(deque.popleft)
def pop_left(tracer: Tracer, target: Value) -> Value:
    if target.unbuilt:
        if not (items := _queue(tracer, target, to_change=True)):
            raise Unmodelled
        return items.popleft()
    window = _window(tracer, target)
    if window.readers or window.dropped >= deque.__len__(target.real):
        raise Unmodelled
    # What was appended to a bounded one may have pushed older items out.
    if window.appended and not tracer.is_object(bound(tracer, target), None):
        raise Unmodelled
    oldest = _on_entry(tracer, target, window.dropped)
    window.dropped += 1
    tracer.effect(tracer.shadow(target), deque.popleft)
    return oldest


def _on_entry(tracer: Tracer, source: Value, position: Operand) -> Value:
    real = deque.__getitem__(source.real, hint_of(position))
    return tracer.load(real, deque.__getitem__, source.operand, position, required=True)


@models(deque.__len__)
def length(tracer: Tracer, source: Value) -> Value:
    if source.unbuilt:
        return Value(len(_queue(tracer, source)))
    window = _window(tracer, source)
    added = len(window.appended)
    on_entry = tracer.load(deque.__len__(source.real), deque.__len__, source.operand)
    grown = tracer.size(tracer.scalar(on_entry) - window.dropped + added)
    if not added or tracer.is_object(most := bound(tracer, source), None):
        return grown
    return compute(tracer, min, [grown, most], total=True)


@models(deque.__getitem__)
def item(tracer: Tracer, source: Value, index: Value) -> Value:
    if index.cls is not int or index.late:
        raise Unmodelled
    if not -length(tracer, source).real <= index.real < length(tracer, source).real:
        raise Unmodelled
    if source.unbuilt:
        chosen: Value = _queue(tracer, source)[fixed_index(tracer, index)]
        return chosen
    window = _window(tracer, source)
    appended = window.appended
    if not appended and not window.dropped:
        return _on_entry(tracer, source, tracer.scalar(index))
    if not index.fixed or not -len(appended) <= index.real < 0:
        raise Unmodelled
    tracer.fix(bound(tracer, source))
    newest: Value = appended[index.real]
    return newest


def _contents(source: deque[Any]) -> list[Any]:
    return list(deque.__iter__(source))


def _all_in_window(tracer: Tracer, source: Value) -> list[Value]:
    """Only of a full one, whose length no longer changes."""
    window, most = _window(tracer, source), fixed_index(tracer, bound(tracer, source))
    if most is None or most > LIMITS.container_items or window.dropped:
        raise Unmodelled
    size = tracer.load(deque.__len__(source.real), deque.__len__, source.operand)
    is_full = tracer.trace.step(operator.eq, (size.node, most))
    if not tracer.fix(Value(size.real == most, is_full)):
        raise Unmodelled
    on_entry = tracer.load(_contents(source.real), _contents, source.operand)
    return (all_items(tracer, on_entry) + window.appended)[len(window.appended) :]


@models(deque.__iter__)
def iterate(tracer: Tracer, source: Value) -> Value:
    items = _queue(tracer, source) if source.unbuilt else _all_in_window(tracer, source)
    tracer.shadow(source).content.readers += 1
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
        tracer.shadow(parts["deque"]).content.readers -= 1
    raise Raised(tracer.new_exception(StopIteration))
