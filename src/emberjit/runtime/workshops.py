"""How one segment is compiled, along with the backward passes that come of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from emberjit.ir.nodes import Node, Step
from emberjit.ir.segments import Segment
from emberjit.ir.tensors import Call

# From a graph and the nodes needed after it to the steps that run, and the kernels among them.
Planner = Callable[[list[Step | Call], set[Node]], tuple[Sequence[Step | Call], Sequence[Any]]]


@dataclass
class Workshop:
    """`guarded` deals with faults of ours. `kernels` has all that were planned here, and
    `remarked` the planned calls that `explain` has something to say of."""

    planner: Planner | None
    guarded: Callable[[], contextlib.AbstractContextManager[None]]
    verifies: bool
    is_sealed: Callable[[], bool]
    kernels: list[Any] = field(default_factory=list)
    remarked: list[Call] = field(default_factory=list)

    def plan(self, graph: list[Step | Call], outputs: set[Node]) -> Sequence[Step | Call]:
        assert self.planner is not None
        steps, kernels = self.planner(graph, outputs)
        self.kernels += kernels
        self.remarked += [step for step in steps if isinstance(step, Call) and step.remark]
        return steps

    def checked(self, segment: Segment, inputs: Sequence[Node]) -> Segment:
        """The segment to compile in the place of one whose body has those inputs."""
        if not self.verifies or (planner := self.planner) is None:
            return segment
        from emberjit.runtime.verification import verified

        return verified(segment, inputs, lambda graph, outputs: planner(graph, outputs)[0])
