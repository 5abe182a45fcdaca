"""Lengths and indices that keep changing, such as those of a history that grows on every call.

Taking a list apart, or choosing one of its items, needs a constant, and so a segment for each
value. After a few values the operation is left to a native call, which serves them all.
"""

from __future__ import annotations

from collections.abc import Hashable

from emberjit.ir.nodes import Operand, Slot
from emberjit.ir.sizes import Expression
from emberjit.recorder.history import origin_key
from emberjit.recorder.reasons import LIMITS
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, Value

_INDICES = "restless indices"


def result_hint(slot: int) -> Hashable:
    """What a native call makes of something restless is restless too."""
    return _hint(Slot(slot, ""))


def _hint(origin: Operand) -> Hashable:
    return "restless origin", origin_key(origin)


def has_restless_length(tracer: Tracer, container: Value, length: int, *, counted: bool) -> bool:
    """For a container that was there on entry. One that is not `counted` needs a site's word."""
    history, origin = tracer.history, _hint(container.node)
    # The site before has seen this very object, perhaps by another path.
    identity = "restless object", id(container.real)
    if history.is_promoted(identity) or (
        counted and history.count_values(origin, length) >= LIMITS.restless_values
    ):
        history.promote(origin)
    if history.is_promoted(origin):
        tracer.restless.append(identity)
        return True
    return False


def is_restless(tracer: Tracer, key: Value) -> bool:
    """For an index, or an object that counts by its identity. A constant never is."""
    if key.fixed or key.late:
        return False
    node, history = key.node, tracer.history
    origin: Hashable = origin_key(node)
    if isinstance(node, Expression):
        origin = node.spell(lambda part: str(origin_key(part)))
    value = key.real if key.cls in ATOMS else id(key.real)
    found = history.count_values(origin, value) >= LIMITS.restless_values or (
        history.is_promoted(_INDICES) and (not key.loaded or history.is_promoted(origin_key(node)))
    )
    if found:
        tracer.restless.append(_INDICES)
    return found
