"""The segments that a saved program may be made of: the rehearsal's, then the user's own."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from emberjit.ir.nodes import Guard, Slot
from emberjit.ir.segments import ExitKind, Segment, Snapshot
from emberjit.ir.sizes import hint
from emberjit.ir.tensors import Call
from emberjit.runtime.recordings import Recordings
from emberjit.runtime.sites import Replay
from emberjit.runtime.sketches import Sketch


class Choice(NamedTuple):
    """An `optional` one is left out if it cannot be stored. An entry's has its call's `sketch`."""

    segment: Segment
    following: Snapshot | None
    optional: bool
    catches: bool
    sketch: Sketch | None


class _Way(NamedTuple):
    """What a segment does, whatever its sizes, and the decisions that led it there."""

    outline: Hashable
    decisions: set[Hashable]


def _way_of(segment: Segment) -> _Way:
    calls = tuple(
        (step.location, id(step.function), _copies(step), *(_pattern(step) * step.fallible))
        for step in segment.graph
        if isinstance(step, Call)
    )
    decisions: set[Hashable] = {
        (guard.location, guard.args[1])
        for guard in segment.guards
        if type(guard) is Guard and guard.function in (operator.is_, operator.eq)
        if type(guard.args[1]) is bool or (type(guard.args[0]), type(guard.args[1])) == (Slot, int)
    }
    return _Way((calls, segment.exit.kind, segment.exit.snapshot), decisions)


def _copies(call: Call) -> bool:
    """As `contiguous` does for strides that made-up arguments do not have."""
    return not call.args or not any(node is call.args[0] for node in call.results)


def _pattern(call: Call) -> list[int]:
    return [min(hint(size), 2) for node in call.results if node is not None for size in node.sizes]


class Choices:
    """`redone` numbers the user's calls that the rehearsal has made again, at any size."""

    def __init__(
        self, rehearsal: Recordings, original: Recordings, redone: Collection[int]
    ) -> None:
        replays = [*rehearsal.replays, *original.replays]
        self._returning = _returning(rehearsal, original)
        self._choices: defaultdict[Snapshot, list[Choice]] = defaultdict(list)
        for snapshot, site in rehearsal.sites.items():
            self._choices[snapshot] += [self._choice(rehearsal, one, False) for one in site.replays]
        for snapshot, site in original.sites.items():
            ways = [_way_of(choice.segment) for choice in self._choices[snapshot]]
            for replay in site.replays:
                is_redone, own = replay.call in redone, _way_of(replay.segment)
                if not is_redone or not any(
                    way.outline == own.outline and way.decisions >= own.decisions for way in ways
                ):
                    self._choices[snapshot].append(self._choice(original, replay, is_redone))
        self.entry = rehearsal.first_site().snapshot
        # Whether a segment writes to a tensor that it was given.
        self.writes = any(
            node.memory.root.origin is not None
            for replay in replays
            for step in replay.segment.graph
            for node in getattr(step, "writes", ())
        )

    def _choice(self, owner: Recordings, replay: Replay, optional: bool) -> Choice:
        following = replay.following and replay.following.snapshot
        catches = replay.raising is not None and replay.raising.snapshot in self._returning
        returns = replay.kind is ExitKind.RETURN or following in self._returning or catches
        sketch = owner.sketches.get(replay.call)
        return Choice(replay.segment, following, optional or not returns, catches, sketch)

    def at(self, snapshot: Snapshot) -> list[Choice]:
        return self._choices[snapshot]


def _returning(*owners: Recordings) -> set[Snapshot]:
    """The sites from which some path returns. The others only lead to errors."""
    sources: defaultdict[Snapshot | None, list[Snapshot]] = defaultdict(list)
    for snapshot, site in (pair for owner in owners for pair in owner.sites.items()):
        for replay in site.replays:
            if replay.kind is ExitKind.RETURN:
                sources[None].append(snapshot)
            for following in filter(None, (replay.following, replay.raising)):
                sources[following.snapshot].append(snapshot)
    found: set[Snapshot] = set()
    pending = list(sources[None])
    while pending:
        if (snapshot := pending.pop()) not in found:
            found.add(snapshot)
            pending += sources[snapshot]
    return found
