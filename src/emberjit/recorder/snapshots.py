"""From frames to a snapshot and its slots at a cut, and back at the next site.

What the frames hold is built and passed in slots, with one exception: our iterators and generators,
and the objects that hold them, stay unbuilt and become part of the snapshot.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any

from emberjit.bytecode.primitives import MISSING, lookup
from emberjit.interpreter.frames import Frame
from emberjit.interpreter.twins import StandIn
from emberjit.ir.nodes import Node, Operand, Slot, Step
from emberjit.ir.segments import FrameShape, ObjectShape, Reference, Snapshot
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.recorder.calls import generator_for
from emberjit.recorder.escapes import Builder, frame_at, place_of
from emberjit.recorder.history import origin_key
from emberjit.recorder.mappings import Entries, base_of
from emberjit.recorder.natives.deques import Queue
from emberjit.recorder.sequences import Items
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import (
    ATOMS,
    EMPTY,
    Shadow,
    Value,
    new_object,
    parts_of,
    parts_of_frame,
)


def _unbuilt(values: list[Value], builder: Builder) -> list[Value]:
    return [v for v in values if v is not EMPTY and v.unbuilt and v.shadow not in builder.built]


def _to_keep(frames: list[Frame[Value]], builder: Builder) -> set[Shadow]:
    """The unbuilt objects from which one of ours can be reached."""
    holders: dict[Any, list[Any]] = {}
    values: dict[Any, Value] = {}
    pending: list[tuple[Any, Value]] = [
        (None, value) for frame in frames for value in _unbuilt(parts_of_frame(frame), builder)
    ]
    while pending:
        holder, value = pending.pop()
        shadow: Any = value.shadow
        if shadow not in holders:
            holders[shadow], values[shadow] = [], value
            pending += [(shadow, part) for part in _unbuilt(parts_of(shadow), builder)]
        if holder is not None:
            holders[shadow].append(holder)
    kept: set[Shadow] = set()
    found = [s for s in holders if issubclass(s.cls, StandIn) or isinstance(s.content, Frame)]
    while found:
        if (shadow := found.pop()) not in kept:
            kept.add(shadow)
            found += holders[shadow]
    for shadow in values:
        if shadow in kept and not _has_fixed_shape(shadow):
            builder.operand(values[shadow])
            return _to_keep(frames, builder)
    return kept


def _has_fixed_shape(shadow: Shadow) -> bool:
    content = shadow.content
    if isinstance(content, Entries):
        return not content.is_set and all(type(key) is str for key in content.known or ())
    return not isinstance(content, Queue)


def _changing_in(value: Value, origin: Node) -> Iterator[Hashable]:
    """What is a run-time value here need not be found out again at the next site."""
    content = value.shadow and value.shadow.content
    if value.cls in (int, float) and not value.fixed and not value.loaded:
        yield origin_key(origin)
    elif isinstance(content, Tensor):
        for axis, size in enumerate(content.sizes):
            if isinstance(size, Expression):
                yield origin_key(origin), len(content.sizes), axis
    elif value.unbuilt and issubclass(value.cls, tuple) and isinstance(origin, Slot):
        fetch = operator.getitem if value.cls is tuple else tuple.__getitem__
        for index, item in enumerate(content.parts() if content else ()):
            yield from _changing_in(item, Step(fetch, (origin, index)))


class _Taker:
    def __init__(self, builder: Builder, kept: set[Shadow]) -> None:
        self.builder, self.kept = builder, kept
        self.slots: list[Operand] = []
        self.changing: list[Hashable] = []
        self.frames: list[Any] = []
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def reference(self, value: Value) -> Reference:
        if value is EMPTY:
            return None
        if value.shadow in self.kept:
            return ~self._object(value.shadow)
        self.changing += _changing_in(value, Slot(len(self.slots), ""))
        self.slots.append(self.builder.operand(value))
        return len(self.slots) - 1

    def _references(self, values: Sequence[Value]) -> tuple[Reference, ...]:
        return tuple(map(self.reference, values))

    def frame(self, frame: Frame[Value]) -> int:
        if id(frame) not in self._numbers:
            number = self._numbers[id(frame)] = len(self.frames)
            self.frames.append(None)
            self.frames[number] = FrameShape(
                place_of(frame),
                self._references(frame.variables),
                self._references(frame.stack),
                *self._references([frame.handled, frame.default]),
            )
        return self._numbers[id(frame)]

    def _object(self, shadow: Any) -> int:
        if id(shadow) not in self._numbers:
            number = self._numbers[id(shadow)] = len(self.objects)
            self.objects.append(None)
            content = shadow.content
            self.objects[number] = ObjectShape(
                shadow.cls,
                tuple((key, self.reference(value)) for key, value in shadow.fields.items()),
                self._references(content.parts()) if isinstance(content, Items) else None,
                tuple((key, self.reference(pair[1])) for key, pair in (content.known or {}).items())
                if isinstance(content, Entries)
                else None,
                self.frame(content) if isinstance(content, Frame) else None,
            )
        return self._numbers[id(shadow)]


def take(
    frames: list[Frame[Value]], builder: Builder
) -> tuple[Snapshot, list[Operand], list[Hashable]]:
    """A snapshot, its slots, and the origins there of the numbers known to change.

    Whatever escapes must have been built already.
    """
    taker = _Taker(builder, _to_keep(frames, builder))
    active = tuple(map(taker.frame, frames))
    return Snapshot(tuple(taker.frames), active, tuple(taker.objects)), taker.slots, taker.changing


def _has_finalizer(real: object) -> bool:
    """A `__del__`, or a weak reference's callback. Those on classes and code only empty caches."""
    return lookup(type(real), "__del__") is not MISSING or (
        not issubclass(type(real), type | CodeType)
        and any(type(r) is weakref.ref and r.__callback__ for r in weakref.getweakrefs(real))
    )


def restore(tracer: Tracer, snapshot: Snapshot, state: Sequence[Any]) -> Value:
    """Give the tracer a site's frames. Returns the exception to raise there, or EMPTY."""
    frames = [frame_at(shape.place) for shape in snapshot.frames]
    objects = [
        new_object(shape.cls)
        if shape.frame is None
        else generator_for(tracer, shape.cls, frames[shape.frame])
        for shape in snapshot.objects
    ]

    def value(reference: Reference, name: str = "") -> Value:
        if reference is None:
            return EMPTY
        if reference < 0:
            return objects[~reference]
        real, slot = state[reference], Slot(reference, name or "a temporary")
        slot.hint = real if type(real) in ATOMS else None
        loaded = Value(real, slot, loaded=True)
        if _has_finalizer(real):
            weakref.finalize(loaded, tracer.released.append, None).atexit = False
        return loaded

    for frame, shape in zip(frames, snapshot.frames):
        frame.variables = list(map(value, shape.variables, frame.program.variables))
        frame.stack = list(map(value, shape.stack))
        frame.handled, frame.default = value(shape.handled), value(shape.default)
    for made, described in zip(objects, snapshot.objects):
        shadow = tracer.shadow(made)
        shadow.fields.update((key, value(ref, str(key))) for key, ref in described.fields)
        if described.items is not None:
            shadow.content = Items(list(map(value, described.items)))
        elif described.entries is not None:
            shadow.content = Entries(base_of(described.cls) or dict)
            shadow.content.known = {k: (Value(k), value(ref, k)) for k, ref in described.entries}
    tracer.frames += [frames[number] for number in snapshot.active]
    return value(len(state) - 1, "the exception") if snapshot.raising else EMPTY
