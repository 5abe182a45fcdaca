"""Which calls that autograd records become one node.

A region has a single output, which depends on all of its inputs, and nothing else sees what it
makes on the way. So whatever a program can do with the output, it reaches the same inputs as it
does in eager: a gradient that would stay None stays None, and hooks see whole gradients.

Regions grow backwards from their outputs, and run in the place of their last call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

from emberjit.compiler.bounds import count
from emberjit.compiler.selection import tensors_of
from emberjit.ir.nodes import Node, Step
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ops.gradients import Stage, expanded, out_of_place, stage_of
from emberjit.recorder.reasons import LIMITS

_CRUMB = 64


@dataclass(eq=False)
class Region:
    output: Tensor
    position: int
    stages: list[Stage] = field(default_factory=list)
    parameters: set[Tensor] = field(default_factory=set)
    parameter_bytes: int = 0
    # For each input that has one, the alias through which it gets its gradient.
    gates: dict[Tensor, Tensor] = field(default_factory=dict)

    def prepend(self, stage: Stage) -> None:
        self.stages.insert(0, stage)
        self.parameter_bytes += self.bytes_added_by(stage)
        self.parameters |= _parameters(stage)

    def bytes_added_by(self, stage: Stage) -> int:
        return sum(count(t.sizes) * t.dtype.itemsize for t in _parameters(stage) - self.parameters)

    @property
    def pays(self) -> bool:
        working = [stage for stage in self.stages if not stage.is_view]
        if len(working) >= LIMITS.node_operations:
            return True
        # Alone, only a product or a call that visits its rows several times gains from kernels.
        (lone, *others), kind = working, working[0].derivative
        is_heavy = kind.is_product or (kind.widens and not lone.is_elementwise)
        gains = bool(others) or (is_heavy and lone.lowering is not None)
        largest = max(count(t.sizes) for stage in working for t in (*stage.tensors, self.output))
        return gains and largest >= LIMITS.node_elements


def _parameters(stage: Stage) -> set[Tensor]:
    return {t.memory.root for t in stage.targets if t.memory.root.origin is not None}


def partition(
    graph: list[Step | Call], outputs: set[Node], *, gated: bool
) -> list[Step | Call | Region]:
    """The graph with each region in the place of its calls, and if `gated` with their gates."""
    steps: list[Step | Call] = []
    for step in graph:
        if not isinstance(step, Call):
            steps.append(step)
        elif not _returns_its_argument(step):
            steps += expanded(step)
    _remove_writes(steps, outputs)
    homes = _Partition(outputs).homes(steps)
    paying = {region for region in set(homes.values()) if region.pays}
    result: list[Step | Call | Region] = []
    for position, step in enumerate(steps):
        region = homes.get(position)
        if region not in paying:
            result.append(step)
            continue
        if gated:
            result += _gates(region, next(one for one in region.stages if one.call is step))
        if region.position == position:
            result.append(region)
    return result if paying else list(graph)


def _gates(region: Region, stage: Stage) -> Iterator[Call]:
    """An alias of each input of the segment that this is the region's first stage to use.

    A region's gradients are all ready at once. The engine runs later nodes first, so through
    these they arrive in eager's order, from which hooks start their collectives.
    """
    for x in reversed(stage.targets):
        if x.origin is not None and x not in region.gates:
            gate = Tensor(x.dtype, x.device, x.sizes, x.strides, memory=x.memory)
            gate.requires_grad, region.gates[x] = True, gate
            call = stage.call
            yield Call(getitem, (x, ...), {}, call.modes, call.location, (gate,), fallible=False)


def _remove_writes(steps: list[Step | Call], outputs: set[Node]) -> None:
    """Those to a tensor that has just been made, and whose version nobody will see."""
    seen = {node.memory for node in outputs if isinstance(node, Tensor)}
    seen.update(t.memory for step in steps if isinstance(step, Step) for t in tensors_of(step))
    last_use: dict[Memory, int] = {}
    for position, step in enumerate(steps):
        if not isinstance(step, Call):
            continue
        if step.tracked and len(step.writes) == 1 and step.writes[0].memory not in seen:
            previous = last_use.get(step.writes[0].memory, position)
            maker: Any = steps[previous]
            steps[previous], steps[position] = out_of_place(maker, step) or (maker, step)
        results = [result for result in step.results if result is not None]
        last_use.update((tensor.memory, position) for tensor in (*tensors_of(step), *results))


def _returns_its_argument(call: Call) -> bool:
    """A needless `to` or `contiguous`, say."""
    if call.writes or call.fallible or call.random or not call.results:
        return False
    return set(call.results) <= set(tensors_of(call))


class _Partition:
    """One pass from the last step to the first. A user that is in no region counts as None."""

    def __init__(self, outputs: set[Node]) -> None:
        self.users: dict[Node, set[Region | None]] = {node: {None} for node in outputs}
        self.next_write: dict[Memory, int] = {}
        # The next step that cannot be undone, which no call that can fail may be put off beyond.
        self.next_commitment = math.inf

    def homes(self, steps: list[Step | Call]) -> dict[int, Region]:
        homes: dict[int, Region] = {}
        for position, step in reversed(list(enumerate(steps))):
            stage = stage_of(step) if isinstance(step, Call) else None
            region = self._home(stage, position) if stage else None
            targets: list[Tensor] = []
            if stage and region:
                region.prepend(stage)
                homes[position] = region
                targets = stage.targets
            for tensor in tensors_of(step):
                self.users.setdefault(tensor, set()).add(region if tensor in targets else None)
            if isinstance(step, Call):
                self.next_write.update((tensor.memory, position) for tensor in step.writes)
                if step.writes or step.random:
                    self.next_commitment = position
        return homes

    def _home(self, stage: Stage, position: int) -> Region | None:
        used = [result for result in stage.results if result in self.users]
        users = {user for result in used for user in self.users[result]}
        if len(users) == 1 and (region := users.pop()) and self._may_join(stage, region):
            return region
        # Autograd treats views specially, so one that escapes is made outside any node.
        if used == stage.results[:1] and used[0].requires_grad and not stage.is_view:
            return Region(used[0], position)
        return None

    def _may_join(self, stage: Stage, region: Region) -> bool:
        call = stage.call
        if call.modes != region.stages[-1].call.modes:
            return False
        if call.fallible and self.next_commitment < region.position:
            return False
        if any(self.next_write.get(t.memory, math.inf) < region.position for t in stage.tensors):
            return False
        # A full region still takes a bias or a norm's weights, which are not worth a split.
        limit = LIMITS.node_parameter_bytes
        return region.parameter_bytes < limit or region.bytes_added_by(stage) < limit // _CRUMB
