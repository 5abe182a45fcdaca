"""A run as one call of the segment around it.

Before its kernels are first used, and again before each CUDA graph is, they are *tried out*: run
beside the same calls made eagerly, compared, and undone. If the results differ, they are not used.
A trial waits for the GPU; other calls never do.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from emberjit.backends.cuda import driver
from emberjit.backends.cuda.backend import Backend
from emberjit.compiler import Plan, plan
from emberjit.compiler.selection import tensors_of
from emberjit.ir import torch_private
from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Node, Step, nodes_in
from emberjit.ir.notices import warn_once
from emberjit.ir.segments import Exit, ExitKind, Segment, is_check
from emberjit.ir.tensors import Call, Tensor
from emberjit.runtime import rendering
from emberjit.runtime.cuda.replays import Bodies, Replayer
from emberjit.runtime.verification import Mismatch, Verifier

_MOST_TRIALS = 2
_all: weakref.WeakSet[Run] = weakref.WeakSet()


class Run:
    """`results` are the new tensors that it hands on, and `written` the older ones that it changes.

    `str` says how it runs now.
    """

    def __init__(
        self,
        gpu: driver.Gpu,
        graph: list[Step | Call],
        planned: Plan,
        results: Sequence[Tensor],
        written: Sequence[Tensor],
        *,
        captures: bool,
    ) -> None:
        self.gpu, self.graph, self.results = gpu, graph, tuple(results)
        calls = [step for step in graph if isinstance(step, Call)]
        self.modes = calls[0].modes
        self.inputs = _inputs_of([*graph, *planned.steps])
        self._launch = self._render(planned.steps)
        self._replayer = None
        if captures:
            capturable = self._render(list(map(_without_weight_cache, planned.steps)))
            bodies = Bodies(self._launch, capturable, self._try_out)
            self._replayer = Replayer(gpu, planned, self.inputs, written, bodies)
        self._failure: str | None = None
        self._trials = 0
        self._body = self._check if planned.kernels else self._compiled
        self.call = Call(
            self.run,
            tuple(self.inputs),
            {},
            self.modes,
            calls[0].location,
            self.results,
            unpacks=True,
            writes=tuple(written),
            random=any(call.random for call in calls),
            fallible=any(map(is_check, graph)),
            remark=self,
        )
        _all.add(self)

    def __str__(self) -> str:
        if self._failure is not None:
            state = f"are torch's own, because {self._failure}"
        elif self._replayer is None:
            state = "are launched one by one: CUDA graphs are off"
        else:
            state = str(self._replayer)
        return f"{sum(isinstance(step, Call) for step in self.graph)} calls on the GPU {state}"

    def run(self, *values: Any) -> Any:
        return self._body(*values)

    @property
    def _compiled(self) -> Callable[..., Any]:
        return self._launch if self._replayer is None else self._replayer.run

    def _segment(self, graph: list[Step | Call]) -> Segment:
        return Segment([], graph, [], Exit(ExitKind.RETURN, self.results), self.modes, writes=True)

    def _render(self, steps: Sequence[Step | Call]) -> Callable[..., Any]:
        """Errors are left to the segment around it, which knows what can be retried."""
        return rendering.render_body(self._segment([]), steps, self.inputs, retries=False)

    def _eagerly(self, *values: Any) -> Any:
        body = self._render(self.graph)
        if self._failure is not None:
            self._body = body
        return body(*values)

    def give_up(self, reason: str) -> None:
        self._failure, self._body = reason, self._eagerly

    def _check(self, *values: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._eagerly(*values)  # nothing can be compared, and nothing unchecked may run
        try:
            if self._try_out(self._launch, values):
                self._body = self._compiled
        except Exception as error:
            torch.cuda.synchronize(self.gpu.device)  # raises, if the GPU is lost for all
            self._warn(str(error) if isinstance(error, Mismatch) else repr(error))
        if self._body != self._check:
            return self._body(*values)
        results = self._eagerly(*values)  # raises, if the trial failed on these values
        self._trials += 1
        if self._trials == _MOST_TRIALS:
            self._warn("its kernels cannot be checked against eager, as when memory is short")
        return results

    def _warn(self, reason: str) -> None:
        self.give_up(reason)
        place = f" from {self.call.location}" if self.call.location else ""
        warn_once(f"emberjit runs the CUDA calls{place} unfused, with eager's results: {reason}")

    def _try_out(self, body: Callable[..., Any], values: Sequence[Any]) -> bool:
        """Whether the two could be compared. It raises if they differ, and changes nothing."""
        verifier = Verifier(self._segment(self.graph), self.inputs, self._plan_again)
        known = Evaluator(dict(zip(self.inputs, values)))
        # A guard among the steps raises ValueError when a result's layout has changed.
        with _keeping_versions(values), contextlib.suppress(torch.OutOfMemoryError, ValueError):
            expected = verifier.expect(values, known.value(verifier.changed))
            try:
                if not expected.has_failed and (results := body(*values)) is not None:
                    known.values.update(zip(self.results, results))
                    verifier.compare(expected, known.value(tuple(verifier.watched)))
                    return True
            finally:
                expected.before.restore()
        return False

    def _plan_again(self, graph: list[Step | Call], outputs: set[Node]) -> Sequence[Step | Call]:
        backend = Backend(self.gpu)
        steps = plan(graph, outputs, backend).steps
        backend.link()
        return steps


def _inputs_of(steps: Sequence[Step | Call]) -> list[Node]:
    """With each tensor come its memory's root and their sizes, so the numbers fix every layout."""
    roots = {t.memory.root for step in steps for t in tensors_of(step)}
    by_origin = {root.origin: root for root in roots}
    inputs = {by_origin.get(node, node): None for node in rendering.inputs_of(steps, None)}
    for tensor in [node for node in inputs if isinstance(node, Tensor)]:
        for one in (tensor, tensor.memory.root):
            inputs.update(dict.fromkeys((one, *nodes_in((one.sizes, one.strides, one.offset)))))
    return list(inputs)


@contextlib.contextmanager
def _keeping_versions(values: Sequence[Any]) -> Iterator[None]:
    """The verifier puts back those of memories' roots, but a `.data` has a counter of its own."""
    tensors = [one for one in values if isinstance(one, torch.Tensor) and not one.is_inference()]
    versions = torch_private.versions_of(tensors)
    try:
        yield
    finally:
        torch_private.set_versions(tensors, versions)


def _without_weight_cache(step: Step | Call) -> Step | Call:
    """A graph must cast weights itself: the copies in autocast's cache die, or go stale."""
    if isinstance(step, Call):
        return replace(step, modes=step.modes._replace(autocast_cache=False))
    return step


def _leave_to_torch() -> None:
    """It has its own words for what a forked child may not do."""
    for run in _all:
        run.give_up("this is a forked child")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_torch)
