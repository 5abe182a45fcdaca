"""torch.distributed: what is not inlined, and which calls must give eager's bits under it.

Replicas stay equal only if every rank computes the same bits from the same gradients, and a rank
may be recording, replaying other segments, or not compiled at all. Eager's bits are the one result
that all of those share. A forward and backward pass need not have them, since its gradients are
averaged. Nothing tells an update from other code that tracks no gradient, so all such code does.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import torch

from emberjit.ir.nodes import Constant, Node, Step, nodes_in
from emberjit.ir.segments import Segment
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ir.torch_private import DEFAULT_GROUP
from emberjit.recorder.table import OPAQUE, TRANSPARENT
from emberjit.recorder.trace import Trace

# Communication and the keeping of its books, which would be nothing but cuts. None of it calls a
# model, and it runs once on every call, so a retry cannot repeat a collective.
OPAQUE.update(
    f"torch.distributed.{module}"
    for module in (
        *("distributed_c10d", "c10d_logger", "_functional_collectives", "device_mesh"),
        *("fsdp._fully_shard._fsdp_state", "tensor._api", "tensor.parallel"),
    )
)
OPAQUE.update(
    f"torch.nn.parallel.distributed:DistributedDataParallel.{name}"
    for name in ("_pre_forward", "_post_forward")
)
TRANSPARENT.update(
    f"torch.distributed.distributed_c10d:{name}"
    for name in ("is_initialized", "_WorldMeta.WORLD", "_World.default_pg")
)


def note_peers(
    segment: Segment, trace: Trace, inputs: Sequence[tuple[Tensor, torch.Tensor]]
) -> None:
    """Guard whether there is a process group, and if so find the calls that may be an update's."""
    calls = [step for step in trace.graph if isinstance(step, Call)]
    if not calls:
        return
    namespace, name = DEFAULT_GROUP
    group = trace.step(operator.getitem, (Constant(namespace), name))
    group.name = "the default process group"
    trace.guard(operator.is_ if namespace[name] is None else operator.is_not, group, None)
    if namespace[name] is None:
        return
    segment.has_peers = True
    parameters = {node.memory for node, real in inputs if isinstance(real, torch.nn.Parameter)}
    others = {node.memory for node, _ in inputs} - parameters
    # An update that is written without `no_grad` tracks gradients too.
    forward = _computed_from(others, trace.graph) - _leading_to(parameters, trace.graph)
    segment.exact = [call for call in calls if call not in forward or not _tracks_gradient(call)]


def _tracks_gradient(call: Call) -> bool:
    return call.modes.grad and any(node is not None and node.requires_grad for node in call.results)


def _memories(nodes: Iterable[Node | None]) -> set[Memory | Node]:
    return {node.memory if isinstance(node, Tensor) else node for node in nodes if node is not None}


def _read_by(step: Step | Call) -> set[Memory | Node]:
    return _memories(nodes_in((*step.args, *step.keywords.values())))


def _changed_by(step: Step | Call) -> set[Memory | Node]:
    if isinstance(step, Step):
        return {step}
    return _memories(step.writes) | (_memories(step.results) - _read_by(step))


def _computed_from(sources: set[Memory], graph: list[Step | Call]) -> set[Step | Call]:
    reached: set[Memory | Node] = {*sources}
    found = set()
    for step in graph:
        if (isinstance(step, Call) and step.random) or not reached.isdisjoint(_read_by(step)):
            reached |= _changed_by(step)
            found.add(step)
    return found


def _leading_to(targets: set[Memory], graph: list[Step | Call]) -> set[Step | Call]:
    needed: set[Memory | Node] = {*targets}
    found = set()
    for step in reversed(graph):
        if not needed.isdisjoint(_changed_by(step)):
            needed |= _read_by(step)
            found.add(step)
    return found
