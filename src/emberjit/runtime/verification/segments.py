"""A segment that makes its tensor calls eagerly first, undoes them, and compares.

Only the graph runs twice, and without gradients. Effects, and the native calls at cuts, run once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.ir.nodes import Guard, Location, Node, Operand, Step, nodes_in
from emberjit.ir.segments import Exit, ExitKind, Segment
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import DisableOverrides
from emberjit.recorder.tensors.transactions import default_generator
from emberjit.runtime import rendering
from emberjit.runtime.errors import Refusal
from emberjit.runtime.verification.agreement import copy_of, difference
from emberjit.runtime.verification.probes import Fault, with_probes
from emberjit.runtime.verification.undoing import Saved

Plan = Callable[[list[Step | Call], set[Node]], Sequence[Step | Call]]


class Mismatch(Refusal):
    """Compiled code has given another result than eager. The segment has changed nothing."""


def verified(segment: Segment, inputs: Sequence[Node], plan: Plan) -> Segment:
    """`inputs` are those of its body. `plan` compiles the graph again, to find a call at fault."""
    segment = replace(segment, graph=list(_initialized(segment.graph)))
    verifier = Verifier(segment, inputs, plan)
    expected = Step(verifier.expect, (tuple(inputs), verifier.changed), required=True)
    compare = Step(verifier.compare, (expected, tuple(verifier.watched)), required=True)
    return replace(
        segment, backups=[expected, *segment.backups], effects=[compare, *segment.effects]
    )


class Expected(NamedTuple):
    """What eager gave for the inputs, and the state from which it started."""

    inputs: Sequence[Any]
    before: Saved
    eager: Any

    @property
    def has_failed(self) -> bool:
        return self.eager is rendering.FAILED


class Verifier:
    """`watched` has what the graph hands on or writes, each with the line that last set it."""

    def __init__(self, segment: Segment, inputs: Sequence[Node], plan: Plan) -> None:
        self.segment, self.inputs, self.plan = segment, inputs, plan
        self.graph = list(map(_without_gradients, segment.graph))
        outputs = rendering.outputs_of(segment)
        self.watched: dict[Node, Location | None] = {}
        changed: dict[Operand, None] = {}
        given = set(inputs)
        for step in self.graph:
            made = step.results if isinstance(step, Call) else (step,)
            self.watched |= {node: step.location for node in made if node and node in outputs}
            if isinstance(step, Call):
                roots = [one.memory.root for one in step.writes]
                roots = [root for root in roots if root.origin or root in given]
                self.watched |= dict.fromkeys(roots, step.location)
                changed |= dict.fromkeys((*roots, *_generators(step)))
        self.changed = tuple(changed)
        calls = [step for step in self.graph if type(step) is not Guard]
        self.eagerly = self._render(calls, calls)

    def _render(self, graph: list[Step | Call], steps: Sequence[Step | Call]) -> Callable[..., Any]:
        exit = Exit(ExitKind.RETURN, tuple(self.watched))
        return rendering.render_body(
            Segment([], graph, [], exit, self.segment.modes), steps, self.inputs
        )

    @functools.cached_property
    def _probing(self) -> tuple[Callable[..., Any], list[Fault]]:
        faults: list[Fault] = []
        graph = list(with_probes(self.graph, faults))
        return self._render(graph, self.plan(graph, set(self.watched))), faults

    def expect(self, inputs: Sequence[Any], changed: Sequence[Any]) -> Expected:
        with _unseen():
            before = Saved(one for one in changed if isinstance(one, _CHANGING))
            return Expected(inputs, before, _trial(self.eagerly, inputs, before))

    def compare(self, expected: Expected, found: Sequence[Any]) -> None:
        inputs, before, eager = expected
        with _unseen():
            fault = self._first_difference(eager, found)
            if fault is None:
                return
            found, after = list(map(copy_of, found)), Saved(before.owners)
            before.restore()
            body, faults = self._probing
            faults.clear()
            apart = _trial(body, inputs, before)
            fault = faults[0] if faults else self._first_difference(apart, found) and fault
            if fault is None:
                after.restore()
                return
        place = f" at {fault[0]}" if fault[0] else ""
        raise Mismatch(f"compiled code differs from eager{place}: {fault[1]}")

    def _first_difference(self, eager: Any, found: Sequence[Any]) -> Fault | None:
        if eager is rendering.FAILED:
            return self.segment.exit.location, "eager raises an error"
        for location, expected, ours in zip(self.watched.values(), eager, found):
            if text := difference(expected, ours):
                return location, text
        return None


_CHANGING = torch.Tensor, np.ndarray, torch.Generator


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with DisableOverrides(), np.errstate(all="ignore"):
        yield


def _trial(body: Callable[..., Any], inputs: Sequence[Any], before: Saved) -> Any:
    try:
        results = body(*inputs)
        return results if results is rendering.FAILED else list(map(copy_of, results))
    finally:
        before.restore()


def _without_gradients(step: Step | Call) -> Step | Call:
    if not isinstance(step, Call):
        return step
    lowering = step.tracked.lowering if step.tracked else step.lowering
    return replace(step, modes=step.modes._replace(grad=False), lowering=lowering, tracked=None)


def _generators(call: Call) -> list[Operand]:
    """What a call may draw from. Which of its run-time arguments is a generator shows later."""
    if not call.random:
        return []
    operands = (*call.args, *call.keywords.values())
    tensors = [tensor for tensor in (*call.results, *call.writes) if tensor is not None]
    return [
        *(default_generator(tensor.device) for tensor in tensors),
        *(one for one in operands if isinstance(one, torch.Generator)),
        *(n for n in nodes_in(operands) if not (n.late or isinstance(n, Tensor))),
    ]


def _initialized(graph: Sequence[Step | Call]) -> Iterator[Step | Call]:
    """Memory that the program leaves unset would differ between any two runs."""
    for step in graph:
        yield step
        if isinstance(step, Call) and "empty" in getattr(step.function, "__name__", ""):
            modes = step.modes._replace(grad=False)
            for made in filter(None, step.results):
                fill = np.ndarray.fill if made.array else torch.Tensor.fill_
                yield Call(fill, (made, 0), {}, modes, writes=(made,), fallible=False)
