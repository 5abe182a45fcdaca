"""Guards that keep distinct objects distinct, where the segment relies on it.

Two origins that were one object are guarded when the second is reached. The converse matters only
for an object that is written, whose twin would see the write, and for objects used as keys.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from emberjit.ir.predicates import are_apart, are_distinct
from emberjit.recorder.mappings import Entries
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, Shadow


def guard_distinctness(tracer: Tracer) -> None:
    by_class: defaultdict[type, list[Shadow]] = defaultdict(list)
    for shadow in tracer.shadows.values():
        if shadow.source is not None and not shadow.source.late:
            by_class[shadow.cls].append(shadow)
    for shadows in by_class.values():
        keys = [shadow for shadow in shadows if shadow.keyed]
        if len(keys) > 1:
            tracer.trace.guard(are_distinct, *_operands(keys))
        written = [shadow for shadow in shadows if shadow.written]
        if written:
            changed = _changed_keys(written)
            others = [s for s in shadows if not s.written and _would_notice(s, changed)]
            held = _keys_held_by_all(written)
            others = [s for s in others if not _lacks_any(s, held)]
            sources = [shadow.source for shadow in written + others]
            if len(sources) > 1 and not all(source and source.fixed for source in sources):
                tracer.trace.guard(are_apart, _operands(written), _operands(others))


def _operands(shadows: list[Shadow]) -> tuple[Any, ...]:
    return tuple(shadow.source.operand for shadow in shadows if shadow.source is not None)


def _changed_keys(written: list[Shadow]) -> set[Any] | None:
    """The keys that were written, if the objects are dicts and nothing else about them changed."""
    keys: set[Any] = set()
    for shadow in written:
        content = shadow.content
        if not isinstance(content, Entries) or content.unsteady or content.cleared or shadow.fields:
            return None
        keys.update(content.changed)
    return keys if all(type(key) is str for key in keys) else None


def _keys_held_by_all(written: list[Shadow]) -> set[str]:
    """The strings that guards find in each of these dicts on entry."""
    held = []
    for shadow in written:
        read = shadow.content.read if isinstance(shadow.content, Entries) else {}
        held.append({key for key, value in read.items() if type(key) is str and value is not EMPTY})
    return set.intersection(*held)


def _lacks_any(shadow: Shadow, keys: set[str]) -> bool:
    """Whether guards list all the keys of a dict that is not written, and one of these is none."""
    content = shadow.content
    if not isinstance(content, Entries) or content.known is None or content.unsteady:
        return False
    is_listed = content.is_as_on_entry and all(type(key) is str for key in content.known)
    return is_listed and any(key not in content.known for key in keys)


def _would_notice(shadow: Shadow, changed: set[Any] | None) -> bool:
    content = shadow.content
    if changed is None or not isinstance(content, Entries):
        return bool(shadow.fields) or content is not None
    return content.inspected or not changed.isdisjoint(content.read)
