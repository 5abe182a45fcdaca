"""Checks first, effects last: which steps of a graph may pass one another.

A check that does not depend on a write can replay before it, and then the write never has to be
undone. Two steps keep their order if one changes something that the other uses: a node, a memory,
or one of the things that all calls share.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from emberjit.ir.nodes import Step, nodes_in
from emberjit.ir.segments import is_check
from emberjit.ir.tensors import Call, Tensor

# The random streams, the order of autograd's nodes and of the versions that they save, and
# whatever a step that is neither pure nor a check may change.
_RANDOM, _AUTOGRAD, _TORCH = object(), object(), object()
# The functions of host steps that change a random stream.
SEEDING: set[object] = set()


class Footprint(NamedTuple):
    reads: set[Hashable]
    writes: set[Hashable]

    def meets(self, other: Footprint) -> bool:
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )

    def add(self, other: Footprint) -> None:
        self.reads.update(other.reads)
        self.writes.update(other.writes)


def footprint_of(step: Step | Call) -> Footprint:
    nodes = list(nodes_in((*step.args, *step.keywords.values())))
    tensors = [node for node in nodes if isinstance(node, Tensor)]
    reads: set[Hashable] = {*nodes}
    for tensor in tensors:
        reads.add(tensor.memory)
        reads.update(nodes_in((tensor.sizes, tensor.strides, tensor.offset)))
    if isinstance(step, Step):
        if step.function in SEEDING:
            return Footprint(reads, {step, _RANDOM})
        return Footprint(reads, {step, _TORCH} if step.required and not step.late else {step})
    made = [node for node in step.results if node is not None and node not in reads]
    writes: set[Hashable] = {*made, *(tensor.memory for tensor in step.writes)}
    reads.add(_TORCH)
    if step.writes:
        reads.add(_AUTOGRAD)
    if step.random:
        writes.add(_RANDOM)
    if step.modes.grad and any(tensor.requires_grad for tensor in tensors + made):
        writes.add(_AUTOGRAD)
    return Footprint(reads, writes)


class Consequences:
    """The calls of a growing graph that cannot be undone, and all that must follow them."""

    def __init__(self, graph: list[Step | Call]) -> None:
        self._graph = graph
        self._seen = len(graph)
        self._all = Footprint(set(), set())

    def start_at(self, call: Call) -> None:
        """The call is about to join the graph."""
        self._catch_up()
        self._all.add(footprint_of(call))

    def include(self, step: Step | Call) -> bool:
        self._catch_up()
        return footprint_of(step).meets(self._all)

    def _catch_up(self) -> None:
        for footprint in map(footprint_of, self._graph[self._seen :]):
            if footprint.meets(self._all):
                self._all.add(footprint)
        self._seen = len(self._graph)


def has_effect(step: Step | Call) -> bool:
    if not isinstance(step, Call):
        return False
    return step.random or any(tensor.memory.root.origin is not None for tensor in step.writes)


def checks_first(graph: list[Step | Call]) -> list[Step | Call]:
    """The graph with its checks, and only what they depend on, before the writes and draws."""
    first = next((number for number, step in enumerate(graph) if has_effect(step)), len(graph))
    needed = Footprint(set(), set())
    early: list[Step | Call] = []
    late: list[Step | Call] = []
    spared = False
    for step in reversed(graph[first:]):
        if is_check(step) or (early and footprint_of(step).meets(needed)):
            needed.add(footprint_of(step))
            early.append(step)
        else:
            spared |= bool(early) and has_effect(step)
            late.append(step)
    return [*graph[:first], *early[::-1], *late[::-1]] if spared else graph
