"""When tasks run, relative to the steps that stay as they are.

Tasks wait until some step needs them done, so that as many as possible can be fused and launched
in one batch. Waiting only ever moves a task later: a write never overtakes a step that can fail.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from emberjit.compiler.dataflow import Dataflow, Kept, Written
from emberjit.compiler.epilogues import absorb
from emberjit.compiler.fusion import Group, fuse
from emberjit.compiler.stencils import rewrite_stencils
from emberjit.compiler.tasks import Buffer, Task
from emberjit.compiler.tuning import Tuning
from emberjit.ir.nodes import Guard, Node, Step
from emberjit.ir.tensors import Call, Tensor


@dataclass
class Batch:
    """Kernels to run in a row, and the tensors whose version counters then advance."""

    groups: list[Group]
    written: list[Tensor]


@dataclass
class _Waiting:
    tasks: list[Task] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    reads: set[Buffer | None] = field(default_factory=set)
    writes: set[Buffer | None] = field(default_factory=set)

    def batch(self, tuning: Tuning) -> Batch:
        return Batch(absorb(fuse(rewrite_stencils(self.tasks), tuning)), self.written)

    def blocks(self, kept: Kept, flow: Dataflow) -> bool:
        step = kept.step
        if kept.only_views:
            return False
        has_effect = isinstance(step, Step) and step.required and not isinstance(step, Guard)
        if has_effect or (None in self.writes and not _is_pure(step)):
            return True
        changed = step.writes if isinstance(step, Call) else ()
        return any(flow.buffers[tensor.memory] in self.writes for tensor in kept.tensors) or any(
            flow.buffers[tensor.memory] in self.reads for tensor in changed
        )


def _is_pure(step: Step | Call) -> bool:
    """Whether nobody could tell that a call was made, but by its results."""
    return isinstance(step, Call) and not (step.fallible or step.writes or step.random)


def schedule(
    flow: Dataflow, tasks: list[Task], outputs: set[Node], tuning: Tuning
) -> list[Kept | Batch]:
    """Views that only kernels use are left out, as are empty tensors that only they use."""
    events = [
        event
        for event in flow.events
        if isinstance(event, Kept)
        or (isinstance(event, Written) and event.tensor.memory in flow.held)
    ]
    timeline: list[Kept | Written | Task] = [*_without_idle_views(events, outputs), *tasks]
    timeline.sort(key=lambda event: event.position)

    order: list[Kept | Batch] = []
    waiting = _Waiting()
    for event in timeline:
        if isinstance(event, Task):
            waiting.tasks.append(event)
            waiting.writes.add(event.target.buffer)
            waiting.reads.update(access.buffer for access in event.accesses)
        elif isinstance(event, Written):
            waiting.written.append(event.tensor)
            waiting.writes.add(flow.buffers[event.tensor.memory])
        else:
            if waiting.writes and waiting.blocks(event, flow):
                order.append(waiting.batch(tuning))
                waiting = _Waiting()
            order.append(event)
    if waiting.writes:
        order.append(waiting.batch(tuning))
    return order


def _without_idle_views(events: list[Kept | Written], outputs: set[Node]) -> list[Kept | Written]:
    needed = set(outputs)
    remaining: list[Kept | Written] = []
    for event in reversed(events):
        if isinstance(event, Written):
            needed.add(event.tensor)
        else:
            if isinstance(event.step, Call):
                made = [one for one in event.step.results if one and one not in event.tensors]
                is_void = _is_pure(event.step) and all(0 in one.sizes for one in made)
                if (event.only_views or is_void) and needed.isdisjoint(made):
                    continue
            needed.update(event.tensors)
        remaining.append(event)
    return remaining[::-1]
