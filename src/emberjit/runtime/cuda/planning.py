"""A graph with one call in the place of each run."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from emberjit.backends.cuda import driver
from emberjit.backends.cuda.backend import Backend
from emberjit.compiler import PlannedKernel, plan
from emberjit.compiler.selection import select, tensors_of
from emberjit.ir.nodes import Node, Step
from emberjit.ir.tensors import Call
from emberjit.runtime.cuda.grouping import Stretch, group, is_view, made_by, with_views
from emberjit.runtime.cuda.replays import FEWEST_LAUNCHES, launches_in
from emberjit.runtime.cuda.runs import Run
from emberjit.runtime.cuda.scalars import with_host_scalars


def with_runs(
    graph: Sequence[Step | Call], outputs: set[Node], gpus: set[torch.device], *, captures: bool
) -> tuple[list[Step | Call], list[PlannedKernel]]:
    """Also gives the runs' kernels. With `captures`, hot runs become CUDA graphs."""
    backends = {device: Backend(driver.gpu(device.index)) for device in gpus}
    rewritten = list(with_host_scalars(graph))
    lowered = {call for backend in backends.values() for call in select(rewritten, backend)}
    entries = group(rewritten, lowered)
    views = [entry for entry in entries if isinstance(entry, Call) and is_view(entry)]
    makers: dict[Node, Call] = {view: call for call in views for view in made_by(call)}

    # From the last step to the first, to know what each must hand on.
    needed, steps, kernels = set(outputs), list[Step | Call](), list[PlannedKernel]()
    for entry in reversed(entries):
        if not isinstance(entry, Stretch):
            is_idle = is_view(entry) and needed.isdisjoint(made_by(entry))
            emitted = [] if is_idle else [entry]
        else:
            backend, emitted = backends[entry.device], with_views(entry, makers)
            results = [tensor for tensor in entry.made if tensor in needed]
            calls = [step for step in entry.steps if isinstance(step, Call)]
            roots = {tensor.memory.root: None for call in calls for tensor in call.writes}
            written = [root for root in roots if root not in entry.made]
            planned = plan(emitted, {*results, *written}, backend)
            if planned.kernels or (captures and launches_in(planned) >= FEWEST_LAUNCHES):
                run = Run(backend.gpu, emitted, planned, results, written, captures=captures)
                emitted, kernels[:0] = [run.call], planned.kernels
        for step in emitted:
            needed.update(node for t in tensors_of(step) for node in (t, t.memory.root))
        steps += reversed(emitted)
    for backend in backends.values():
        backend.link()
    return steps[::-1], kernels
