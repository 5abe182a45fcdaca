"""What a saved program cannot do: the branches that no call took, and the sizes that are fixed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable

from emberjit.ir.nodes import Location
from emberjit.saving._export.linking import Node, following
from emberjit.saving._export.segments import Draft
from emberjit.saving._programs.data import Note, Return

_SIZE = re.compile(r"(.+)\.shape\[\d+\]")


def untaken_branches(nodes: list[Node]) -> list[tuple[Location | None, str]]:
    outcomes: defaultdict[tuple[Hashable, Location | None], set[bool]] = defaultdict(set)
    for node in nodes:
        for draft in node.drafts:
            for location, outcome in draft.branches:
                outcomes[node.site, location].add(outcome)
    found = (
        (location, f"the condition was never {'false' if True in seen else 'true'}")
        for (_, location), seen in outcomes.items()
        if len(seen) == 1
    )
    return list(dict.fromkeys(found))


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
        if not _is_free(label, nodes[0], pins)
    ]


def _is_free(label: str, entry: Node, pins: dict[Draft, dict[str, int]]) -> bool:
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
