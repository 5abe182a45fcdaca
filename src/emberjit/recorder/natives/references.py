"""Calling a weak reference. Objects die only at a cut, so it is one unless this object cannot."""

from __future__ import annotations

import operator
import types
import weakref

from emberjit.ir.nodes import Node, Operand, Step
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, Value, parts_of_frame

_STRONG_READS = (operator.getitem, dict.get, getattr)


def _is_strong_read(step: Step) -> bool:
    field = getattr(step.function, "__self__", None)
    is_field = isinstance(field, types.GetSetDescriptorType | types.MemberDescriptorType)
    return is_field or step.function in _STRONG_READS


def _in_frames(tracer: Tracer) -> list[Value]:
    return [one for frame in tracer.frames for one in parts_of_frame(frame) if one is not EMPTY]


def _is_still_held(tracer: Tracer, value: Value) -> bool:
    """Whether the path that led to an object starts at a frame or a global, and is unchanged."""
    held = {one.node for one in _in_frames(tracer)}
    sources = [s.source for s in tracer.shadows.values() if s.written and s.source is not None]
    changed = {id(source.real if source.node is None else source.node) for source in sources}
    node: Operand = value.node
    while node is None or node not in held:
        if not isinstance(node, Step) or not _is_strong_read(node) or id(node.args[0]) in changed:
            return False
        node = node.args[0]
        if not isinstance(node, Node):
            return type(node) is dict
    return True


@models(weakref.ref.__call__)
def referent(tracer: Tracer, reference: Value) -> Value:
    real = None if reference.unbuilt else weakref.ref.__call__(reference.real)
    for held in _in_frames(tracer):
        if real is not None and held.real is real and not held.late:
            called = tracer.trace.step(weakref.ref.__call__, (reference.operand,))
            tracer.trace.guard(operator.is_, called, held.operand)
            return held
    shadow = tracer.shadows.get(id(real))
    if shadow is None or shadow.source is None or not _is_still_held(tracer, shadow.source):
        raise Unmodelled
    found = tracer.load(real, weakref.ref.__call__, reference.operand)
    tracer.shadow(found)
    return found
