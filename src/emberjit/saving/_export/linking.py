"""Walking a function's sites from its entry. Each site gives a block for each outline it has."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Hashable, Sequence
from typing import Any

import torch

from emberjit.ir.modes import current_modes
from emberjit.ir.segments import Snapshot
from emberjit.saving._export.choices import Choice, Choices
from emberjit.saving._export.code import Misfit
from emberjit.saving._export.entries import Signature
from emberjit.saving._export.evaluation import Evaluation, NeedsConstant
from emberjit.saving._export.graphs import Context
from emberjit.saving._export.heap import Heap
from emberjit.saving._export.premises import Premises
from emberjit.saving._export.refusals import Refusal, stack_at
from emberjit.saving._export.segments import Draft, translate
from emberjit.saving._export.state import Names
from emberjit.saving._export.values import Runtime
from emberjit.saving._programs import data

MAX_BLOCKS = 4000
# A site that a path reaches this often, with nothing but numbers and lists changed, is in a loop.
_TRIPS = 3
# One that has not come back to an earlier block by then never will.
_MOST_TRIPS = 12


@dataclasses.dataclass(eq=False)
class Node:
    """A block while it is written. Its drafts' jumps name other nodes.

    It leaves out the segments that the `extents` of its parameters rule out. If another path comes
    with others, a `successor` that assumes less takes its place.
    """

    site: Snapshot
    parameters: list[Runtime]
    extents: list[tuple[int | None, ...]] = dataclasses.field(default_factory=list)
    successor: Node | None = None
    drafts: list[Draft] = dataclasses.field(default_factory=list)


class Again(Exception):
    """Something has been learnt that changes how segments are read."""


# It yields the visits that it needs made first, and is sent their results.
Visit = Generator["Visit", Any, Any]


class Linker:
    def __init__(self, names: Names, choices: Choices, signature: Signature) -> None:
        self.names, self.choices, self.signature = names, choices, signature
        self._closed: set[Snapshot] = set()
        self._unrolled: set[Snapshot] = set()

    def link(self) -> list[Node]:
        """The blocks, the entry first. It raises `Again` if a call turns out to change state."""
        while True:
            self._heap = Heap(self.names)
            self._nodes: dict[Hashable, Node] = {}
            self._path: list[tuple[Snapshot, Hashable]] = []
            self._classes: dict[str, type] = {}
            known = len(self._closed), len(self._unrolled)
            try:
                return _without_dead_ends([self._walk(), *self._nodes.values()])
            except Again:
                if known == (len(self._closed), len(self._unrolled)):
                    raise
            finally:
                self._heap.journal.undo()

    def _walk(self) -> Node:
        """Without recursion, since a path may have thousands of blocks."""
        entry = Node(self.choices.entry, [Runtime("dict", "the arguments", argument=True)])
        visits, result = [self._fill(entry, None, Context(current_modes(), 0))], None
        while visits:
            try:
                visits.append(visits[-1].send(result))
                result = None
            except StopIteration as stop:
                visits.pop()
                result = stop.value
        return entry

    def _fill(self, node: Node, slots: Sequence[Any] | None, context: Context) -> Visit:
        journal = self._heap.journal
        for choice in self.choices.at(node.site):
            kept = len(journal.changes)
            draft = self._draft(node, choice, slots, context)
            if draft is not None:
                try:
                    if draft.exit is None:
                        draft.exit = yield from self._jump(choice, draft)
                    else:
                        self._admit_changes()
                except Refusal as refusal:
                    raise refusal.at(*stack_at(choice.segment.exit)) from None
                node.drafts.append(draft)
            journal.undo(kept)

    def _draft(
        self, node: Node, choice: Choice, slots: Sequence[Any] | None, context: Context
    ) -> Draft | None:
        if choice.following is not None and not (
            self.choices.at(choice.following) or choice.catches
        ):
            return None
        at = Evaluation(self._heap, slots or (), self._classes)
        closed = node.site in self._closed - self._unrolled
        try:
            if slots is None:
                if choice.sketch is None or not self.signature.target.made(choice.sketch):
                    return None
                at.slots = self.signature.enter(at.code, node.parameters[0], choice.sketch)
                _require_settings(at, context)
            return translate(at, choice, context, closed=closed, writes=self.choices.writes)
        except Misfit:
            return None
        except NeedsConstant:
            closing = {site for site, _ in self._path} | {node.site}
            self._unrolled |= (closing & self._closed) - self._unrolled or self._closed
            raise Again from None
        except Refusal:
            if choice.optional:
                return None
            raise

    def _admit_changes(self) -> None:
        if any([self.names.admit(change) for change in self._heap.differences()]):
            raise Again

    def _jump(self, choice: Choice, draft: Draft) -> Visit:
        site, context = choice.following, draft.context
        assert site is not None
        assert context is not None
        outline = self._heap.outline(draft.slots)
        key = site, outline.exact, context.stored(), context.scopes
        extents = [parameter.extents for parameter in outline.parameters]
        if (earlier := self._nodes.get(key)) is not None:
            extents = list(map(_common, earlier.extents, extents))
        if earlier is None or earlier.extents != extents:
            if len(self._nodes) >= MAX_BLOCKS:
                raise Refusal(
                    f"needs over {MAX_BLOCKS:,} blocks: its objects look different on each trip of"
                    " a loop, or after each of many branches"
                )
            node = self._nodes[key] = Node(site, outline.parameters, extents)
            if earlier is None:
                self._close_loop(site, outline.vague)
            else:
                earlier.successor = node
            for parameter, known in zip(node.parameters, extents):
                self._heap.learn(parameter, extents=known)
            self._path.append((site, outline.vague))
            yield self._fill(node, draft.slots, context)
            self._path.pop()
        return data.Jump(self._nodes[key], tuple(outline.parameters))  # type: ignore[arg-type]

    def _close_loop(self, site: Snapshot, vague: Hashable) -> None:
        trips = [n for n, place in enumerate(self._path) if place[0] is site and place[1] == vague]
        if len(trips) + 1 >= _TRIPS:
            cycle = {place for place, _ in self._path[trips[-1] :]}
            if not cycle <= self._closed:
                self._closed |= cycle
                raise Again
            if len(trips) > _MOST_TRIPS and site not in self._unrolled:
                self._admit_changes()  # it may be adding to its state
                raise Refusal("has a loop whose objects look different on each trip")


def _common(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[int | None, ...]:
    if len(one) != len(other):
        return ()
    return tuple(left if left == right else None for left, right in zip(one, other))


def _require_settings(at: Evaluation, context: Context) -> None:
    """What the caller's settings decided is part of the segments."""
    code, dtype = at.code, torch.get_default_dtype()
    code.require_equal(code.pure("torch.get_default_dtype"), dtype, f"the default dtype {dtype}")
    for device, is_on, _ in context.modes.autocast:
        if not is_on:
            asked = code.pure("torch.is_autocast_enabled", device)
            code.require_equal(asked, False, "to be called outside autocast, as it was recorded")


def following(draft: Draft) -> Node | None:
    node: Any = draft.exit.block if type(draft.exit) is data.Jump else None
    while node is not None and node.successor is not None:
        node = node.successor
    found: Node | None = node
    return found


def _needed(drafts: list[Draft]) -> list[Draft]:
    """Without those that only serve calls which another serves too, as one for any size does."""
    if len(drafts) < 2:
        return drafts
    premises = {draft: Premises(draft.code) for draft in drafts}
    sites = {draft: getattr(following(draft), "site", None) for draft in drafts}
    kept = list(drafts)
    for draft in reversed(drafts):
        others = (other for other in kept if other is not draft and sites[other] is sites[draft])
        if any(premises[draft].imply(premises[other]) for other in others):
            kept.remove(draft)
    return kept


def _without_dead_ends(nodes: list[Node]) -> list[Node]:
    """The blocks that the entry leads to, by the alternatives from which a call can end."""
    sources: dict[Node | None, list[Node]] = {node: [] for node in (None, *nodes)}
    for node in nodes:
        for draft in node.drafts:
            sources[following(draft)].append(node)
    ending: set[Node | None] = set()
    pending: list[Node | None] = [None]
    while pending:
        if (found := pending.pop()) not in ending:
            ending.add(found)
            pending += sources[found]
    reached = [nodes[0]]
    seen = {None, nodes[0]}
    for node in reached:
        node.drafts = _needed([draft for draft in node.drafts if following(draft) in ending])
        for target in map(following, node.drafts):
            if target not in seen:
                seen.add(target)
                reached.append(target)  # type: ignore[arg-type]
    return reached
