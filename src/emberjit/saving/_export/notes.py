"""What a saved program cannot do: the branches that no call took, and the sizes that are fixed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from emberjit.ir.nodes import Location
from emberjit.ir.segments import Snapshot
from emberjit.recorder.history import origin_key
from emberjit.saving._export.code import shown
from emberjit.saving._export.linking import Node, following
from emberjit.saving._export.segments import Draft
from emberjit.saving._programs.data import Note, Return

_SIZE = re.compile(r"(.+)\.shape\[\d+\]")


def untaken_branches(nodes: list[Node]) -> list[tuple[Location | None, str]]:
    """The lines at which all calls went one way, or data chose among a few constants."""
    outcomes: defaultdict[Location | None, defaultdict[Hashable, set[Any]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for node in nodes:
        for draft in node.drafts:
            for location in dict.fromkeys(place for place, _ in draft.branches):
                taken = tuple(outcome for place, outcome in draft.branches if place == location)
                outcomes[location][node.site].add(taken)
    found = [
        (location, _never(next(iter(seen))[0]))
        for location, by_site in outcomes.items()
        for seen in by_site.values()
        if len(seen) == 1
    ]
    for location, values in pinned_data(nodes).items():
        found.append((location, f"a value was only ever {' or '.join(sorted(values))}"))
    return list(dict.fromkeys(found))


def _never(outcome: bool | str) -> str:
    if type(outcome) is bool:
        return f"the condition was never {'false' if outcome else 'true'}"
    return f"`{outcome}` always held" if " " in outcome else "the condition always came out alike"


def pinned_data(nodes: list[Node]) -> dict[Location | None, set[str]]:
    """Where a value from tensors or from state has to be one of a few, and which those are."""
    found = defaultdict(set)
    for code in (draft.code for node in nodes for draft in node.drafts):
        for value, location in code.pinned:
            if value.data and not value.measure:
                found[location].add(shown(code.settled(value)))
    return found


def pinned_variables(nodes: list[Node]) -> set[tuple[Snapshot, Hashable]]:
    """The origins, at each site, of numbers that change and that a recording took for constants."""
    return {
        (node.site, origin_key(step))
        for node in nodes
        for draft in node.drafts
        for value, step in draft.code.readers.items()
        if type(draft.code.settled(value)) in (int, float)
    }


def _pinned(draft: Draft) -> dict[str, int]:
    code = draft.code
    return {
        value.label: size
        for value in code.facts
        if value.argument and _SIZE.fullmatch(value.label)
        if type(size := code.settled(value)) is int
    }


def fixed_sizes(nodes: list[Node]) -> list[Note]:
    """The sizes of arguments that no path leaves free."""
    pins = {draft: _pinned(draft) for node in nodes for draft in node.drafts}
    sizes: defaultdict[str, set[int]] = defaultdict(set)
    for pinned in pins.values():
        for label, size in pinned.items():
            sizes[label].add(size)
    return [
        Note(f"{label} is {' or '.join(map(str, sorted(values)))}")
        for label, values in sizes.items()
        if not _is_ever_free(label, nodes[0], pins)
    ]


def is_free(argument: str, nodes: list[Node]) -> bool:
    """Whether no path needs one value of it, which is the only argument."""
    return not any(
        any(value.argument for value, _ in draft.code.pinned)
        or any(value.label == argument for value in draft.code.facts)
        for node in nodes
        for draft in node.drafts
    )


def _is_ever_free(label: str, entry: Node, pins: dict[Draft, dict[str, int]]) -> bool:
    """Of the calls that have a tensor there, which the entry mostly knows."""
    pending = [draft for draft in entry.drafts if draft.code.mentions(label.rpartition("[")[0])]
    pending = pending or list(entry.drafts)
    seen: set[Node] = set()
    while pending:
        draft = pending.pop()
        if label not in pins[draft]:
            if type(draft.exit) is Return:
                return True
            if (node := following(draft)) is not None and node not in seen:
                seen.add(node)
                pending += node.drafts
    return False
