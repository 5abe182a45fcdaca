"""Which way a rehearsal goes at a branch on data.

Made-up data would not go the ways that real data went, so a run is *steered*: it may take any side
that a real call has taken. That is sound, since a segment is right wherever its guards hold,
however it was reached.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable

from emberjit.ir.nodes import Guard
from emberjit.ir.segments import Snapshot
from emberjit.runtime.recordings import Recordings

# A steered run changes sides after this many equal turns that recorded nothing, which ends loops.
_IDLE_TURNS = 3


def branch_at(snapshot: Snapshot) -> tuple[Hashable, int] | None:
    """If a site starts with a branch: its place in the program, and the slot that it tests."""
    top = snapshot.frames[snapshot.active[-1]]
    if top.place.program.instructions[top.place.position][0] != "BRANCH" or snapshot.raising:
        return None
    slot = top.stack[-1]
    if slot is None or slot < 0:
        return None
    # CPython has two copies of a `while`'s test, so the place is told by the source.
    callers = tuple(snapshot.frames[number].place for number in snapshot.active[:-1])
    program, position = top.place.program, top.place.position
    return (callers, program, tuple(program.spans[max(position - 2, 0) : position + 1])), slot


def sides_taken(recordings: Recordings) -> defaultdict[Hashable, set[bool]]:
    sides: defaultdict[Hashable, set[bool]] = defaultdict(set)
    for site in recordings.sites.values():
        if branch := branch_at(site.snapshot):
            for guard in (step for replay in site.replays for step in replay.segment.guards[:1]):
                if type(guard) is Guard and guard.function is operator.is_:
                    sides[branch[0]].add(guard.args[1])
    return sides


class Steering:
    """Chooses sides for the runs of one sample: as the data has it, then each, then the rarer."""

    def __init__(self, sides: defaultdict[Hashable, set[bool]]) -> None:
        self.sides = sides
        self.runs = 0
        self.has_choice = False
        self._taken: Counter[tuple[Hashable, bool]] = Counter()
        self._streaks: dict[Hashable, tuple[bool, int, int]] = {}

    def start(self) -> None:
        self.runs += 1
        self._streaks.clear()

    def choose(self, place: Hashable, natural: bool, recordings: int) -> bool:
        sides = self.sides[place]
        if len(sides) < 2:
            return next(iter(sides), natural)
        self.has_choice = True
        rarer = min((natural, not natural), key=lambda side: self._taken[place, side])
        side = {1: natural, 2: True, 3: False}.get(self.runs, rarer)
        last, turns, then = self._streaks.get(place, (side, 0, recordings))
        turns = turns + 1 if last is side and then == recordings else 1
        if turns > _IDLE_TURNS:
            side, turns = not side, 1
        self._streaks[place] = side, turns, recordings
        self._taken[place, side] += 1
        return side
