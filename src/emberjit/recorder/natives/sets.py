"""Comparing and combining sets, and the keys of dicts.

The order of a set that an operator makes depends on CPython's tables. So such sets come only from
the real operators, on plain data: see `plain_data`.
"""

from __future__ import annotations

import contextlib
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from emberjit.interpreter.twins.iterators import Keys
from emberjit.ir.nodes import nodes_in
from emberjit.recorder import fields
from emberjit.recorder.mappings import Entries, entries_of
from emberjit.recorder.natives.operators import OPERANDS, Operator
from emberjit.recorder.plain_data import compute, data_of, is_laid_out_like
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, NONE, Value, boolean

_KINDS = (set, frozenset, Keys)
_UPDATES: dict[Callable[..., Any], Any] = {
    operator.sub: set.difference_update,
    operator.and_: set.intersection_update,
    operator.xor: set.symmetric_difference_update,
}
_COMPARISONS = (operator.eq, operator.ne, operator.le, operator.lt, operator.ge, operator.gt)


def _members(tracer: Tracer, value: Value) -> Entries:
    if tracer.type_of(value) not in _KINDS:
        raise Unmodelled
    if value.cls is Keys:
        value = fields.get(tracer, value, "mapping")
        if value.cls not in (dict, OrderedDict):
            raise Unmodelled
    entries = entries_of(tracer, value)
    if entries.is_restless(tracer):
        raise Unmodelled
    return entries


def _compare(tracer: Tracer, function: Any, left: Value, right: Value) -> Value:
    """It needs no order, so it serves for sets of objects too."""
    ours, theirs = _members(tracer, left), _members(tracer, right)
    size, other_size = len(ours.all(tracer)), len(theirs.all(tracer))
    shared = sum(theirs.get(tracer, key) is not EMPTY for key, _ in ours.all(tracer).values())
    # Sets of numbers that overlap as these do.
    start = size - shared
    return boolean(function(set(range(size)), set(range(start, start + other_size))))


def _update(tracer: Tracer, method: Any, target: Value, other: Value) -> None:
    entries = entries_of(tracer, target)
    if entries.source is not None or entries.mirror is None:
        raise Unmodelled
    operand, real = data_of(tracer, other)
    is_constant = next(nodes_in([operand]), None) is None and is_laid_out_like(operand, real)
    if not is_constant or real is entries.mirror or other.cls not in (set, frozenset):
        raise Unmodelled
    entries.move(method, operand)
    entries.known = {key: (Value(key), NONE) for key in entries.mirror}


def _operate(
    tracer: Tracer, op: Operator, left: Value, right: Value, in_place: bool
) -> Value | None:
    if left.cls not in _KINDS or right.cls not in _KINDS:
        return None
    if in_place and left.cls is set:
        if op.function not in _UPDATES:
            return None
        _update(tracer, _UPDATES[op.function], left, right)
        return left
    with contextlib.suppress(Unmodelled):
        return compute(tracer, op.function, [left, right])
    return _compare(tracer, op.function, left, right) if op.function in _COMPARISONS else None


OPERANDS.update(dict.fromkeys(_KINDS, _operate))


def _updating(method: Any) -> None:
    @models(method)
    def update(tracer: Tracer, target: Value, other: Value) -> Value:
        _update(tracer, method, target, other)
        return NONE


def _testing(method: Any, function: Any) -> None:
    @models(method)
    def test(tracer: Tracer, members: Value, other: Value) -> Value:
        with contextlib.suppress(Unmodelled):
            return compute(tracer, method, [members, other])
        return _compare(tracer, function, members, other)


for _method in _UPDATES.values():
    _updating(_method)
for _name in ("issubset", "issuperset", "isdisjoint"):
    _testing(getattr(set, _name), getattr(set, _name))
    _testing(getattr(frozenset, _name), getattr(set, _name))
