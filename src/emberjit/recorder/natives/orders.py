"""What reads or changes the order of a dict's entries.

Listing a dict that was there on entry would guard its order, which is just what these methods keep
changing. So most are modelled only where the segment knows the order already.
"""

from __future__ import annotations

from collections import OrderedDict

from emberjit.interpreter.twins.iterators import ReversedKeys, View
from emberjit.recorder import fields
from emberjit.recorder.keys import Changing, key_of
from emberjit.recorder.mappings import entries_of, store
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, NONE, TRUE, Value, new_object


def _listed(tracer: Tracer, mapping: Value, cls: type) -> list[tuple[Value, Value]]:
    known = entries_of(tracer, mapping).known
    if known is None or mapping.cls is not cls:
        raise Unmodelled
    return list(known.values())


def _is_last(tracer: Tracer, flag: Value) -> bool:
    if flag.cls is not bool:
        raise Unmodelled
    return bool(tracer.fix(flag))


def _pop(tracer: Tracer, mapping: Value, cls: type, position: int) -> Value:
    pairs = _listed(tracer, mapping, cls)
    if not pairs:
        raise Unmodelled
    store(tracer, mapping, pairs[position][0], EMPTY)
    return new_tuple(pairs[position])


@models(dict.popitem)
def pop_last(tracer: Tracer, mapping: Value) -> Value:
    return _pop(tracer, mapping, dict, -1)


@models(OrderedDict.popitem)
def pop_end(tracer: Tracer, mapping: Value, *, last: Value = TRUE) -> Value:
    return _pop(tracer, mapping, OrderedDict, -1 if _is_last(tracer, last) else 0)


@models(OrderedDict.move_to_end)
def move_to_end(tracer: Tracer, mapping: Value, key: Value, *, last: Value = TRUE) -> Value:
    entries, is_last = entries_of(tracer, mapping), _is_last(tracer, last)
    filed, known = key_of(tracer, key), entries.known
    # The entry keeps its own key, which may be 1 where this one is 1.0.
    if known is None and not (is_last and key.cls is str):
        raise Unmodelled
    if entries.unsteady or type(filed) is Changing or (value := entries.get(tracer, key)) is EMPTY:
        raise Unmodelled
    own = key if known is None else known[filed][0]
    entries.put(tracer, own, EMPTY)
    entries.put(tracer, own, value)
    if known is not None and not is_last:
        entries.known = {filed: known[filed]} | known
    tracer.effect(tracer.shadow(mapping), OrderedDict.move_to_end, key, last)
    return NONE


@models(reversed)
def backwards(tracer: Tracer, source: Value) -> Value | None:
    mapping, part = source, "keys"
    if issubclass(source.cls, View):
        mapping, part = fields.get(tracer, source, "mapping"), source.cls.part
    if mapping.cls not in (dict, OrderedDict):
        return None
    keys = new_tuple(key for key, _ in _listed(tracer, mapping, mapping.cls)[::-1])
    return new_object(
        ReversedKeys, mapping=mapping, listed=keys, part=Value(part), position=Value(0)
    )
