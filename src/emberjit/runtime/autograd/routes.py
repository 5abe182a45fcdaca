"""A node's backward towards some of its inputs: traced when it first runs, and compiled.

Each trace is a segment whose slots are the gradient, the saved tensors and the run-time numbers.
The gradient's layout decides those of the results, as in eager, so there may be several. What fits
none (a batched or sparse gradient, a dispatch mode) runs the same rules as torch's own calls.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from emberjit.compiler.autograd.backward import Values, gradients, with_history
from emberjit.compiler.autograd.residuals import Residuals
from emberjit.ir import torch_private
from emberjit.ir.nodes import Guard, Node, Operand, Slot, Step
from emberjit.ir.segments import Exit, ExitKind, Segment
from emberjit.ir.sizes import Size, hint, symbolic
from emberjit.ir.tensors import Tensor
from emberjit.ops.gradients import Tape, Traced
from emberjit.ops.observed import has_layout
from emberjit.recorder.reasons import LIMITS
from emberjit.recorder.tensors.watchers import function_modes
from emberjit.recorder.trace import prune, use
from emberjit.runtime import rendering
from emberjit.runtime.sites import Replay
from emberjit.runtime.workshops import Workshop

Gradients = Sequence[torch.Tensor | None]


class Route:
    """`releasing` has the stages on it that save something, and `shared` the inputs they save."""

    def __init__(
        self, residuals: Residuals, wanted: tuple[bool, ...] | None, workshop: Workshop
    ) -> None:
        self.residuals, self.workshop = residuals, workshop
        self.edges = [e for n, e in enumerate(residuals.edges) if wanted is None or wanted[n]]
        self.stages = residuals.following(self.edges)
        self.releasing = frozenset(stage for stage in self.stages if stage.saves)
        read = {tensor for stage in self.stages for tensor in residuals.read_by(stage)}
        self.shared = [n for n in range(residuals.shared) if residuals.saved[n] in read]
        self.replays: list[Replay] = []
        self.traces = 0

    def run(self, state: Sequence[Any]) -> Gradients:
        grads = self._replay(state)
        may_trace = grads is None and self.traces < LIMITS.backward_layouts
        if may_trace and not self.workshop.is_sealed() and self._is_ordinary(state):
            self.traces += 1
            with self.workshop.guarded():
                self._trace(state)
            grads = self._replay(state)
        return self._plainly(state[0], *self._named(state)) if grads is None else grads

    def _replay(self, state: Sequence[Any]) -> Gradients | None:
        for replay in self.replays:
            value = replay.check(state)
            if type(value) is tuple:
                grads: Gradients = replay.run(*value)
                if grads is not rendering.FAILED:
                    return grads
        return None

    def differentiably(
        self, state: Sequence[Any], anchors: Mapping[Tensor, torch.Tensor]
    ) -> Gradients:
        saved, scalars = self._named(state)
        saved = {tensor: real for tensor, real in saved.items() if real is not None}
        return self._plainly(
            state[0], with_history(self.residuals, scalars, saved, anchors), scalars
        )

    def _named(self, state: Sequence[Any]) -> tuple[dict[Tensor, Any], dict[Node, Any]]:
        residuals = self.residuals
        scalars = state[1 + len(residuals.saved) :]
        return dict(zip(residuals.saved, state[1:])), dict(zip(residuals.scalars, scalars))

    def _plainly(
        self, grad: torch.Tensor, saved: Mapping[Tensor, torch.Tensor], scalars: Mapping[Node, Any]
    ) -> Gradients:
        tape = Tape(records=False)

        def fetch(tensor: Tensor) -> Traced | None:
            return Traced(tape, saved[tensor], None) if tensor in saved else None

        found = self._gradients(
            Values(self.residuals, tape, scalars, fetch), Traced(tape, grad, None)
        )
        return [None if one is None else one.real for one in found]

    def _gradients(self, values: Values, grad: Traced) -> list[Traced | None]:
        grads = gradients(values, self.stages, self.edges, grad)
        return [grads.get(edge) for edge in self.residuals.edges]

    def _is_ordinary(self, state: Sequence[Any]) -> bool:
        """Assigning to `.data` may have made a saved tensor into anything."""
        if function_modes() < 0 or not torch_private.is_ordinary(state[0]):
            return False
        saved, scalars = self._named(state)
        sizes = Values(self.residuals, Tape(records=False), scalars, lambda _: None).of
        return all(
            torch_private.is_ordinary(real)
            and (real.dtype, real.device) == (tensor.dtype, tensor.device)
            and has_layout(real, (), sizes(tensor.sizes), sizes(tensor.strides))
            for tensor, real in saved.items()
            if real is not None
        )

    def _trace(self, state: Sequence[Any]) -> None:
        inputs = _Inputs(self.residuals, state)
        try:
            found = self._gradients(inputs.values, inputs.gradient())
            results = tuple(one and one.node and (one.node.origin or one.node) for one in found)
            segment = inputs.segment(results)
        finally:
            # It is in a cycle, which would keep the saved tensors until a collection.
            vars(inputs).clear()
        replay = Replay(segment, None, None)
        replay.render_guards()
        segment = self.workshop.checked(segment, replay.inputs)
        steps = self.workshop.plan(segment.graph, rendering.outputs_of(segment))
        replay.run = rendering.render_body(segment, steps, replay.inputs)
        self.replays.append(replay)


class _Inputs:
    """A state as the inputs of a trace, with guards on those that the program can change."""

    def __init__(self, residuals: Residuals, state: Sequence[Any]) -> None:
        self.residuals, self.state = residuals, state
        self.tape = Tape(records=True)
        self.slots = {tensor: number for number, tensor in enumerate(residuals.saved, 1)}
        self.guarded: list[Traced] = []
        self.guards: list[Step] = []
        lows = residuals.lower_bounds
        scalars: dict[Node, Operand] = {}
        for number, node in enumerate(residuals.scalars, 1 + len(residuals.saved)):
            slot = Slot(number, "a number")
            slot.hint = state[number]
            scalars[node] = symbolic(slot, slot.hint, lows[node]) if node in lows else slot
        self.values = Values(residuals, self.tape, scalars, self._saved)

    def _bind(self, number: int, like: Tensor, strides: Sequence[Size]) -> Traced:
        real, sizes = self.state[number], self.values.of(like.sizes)
        node = Tensor(
            like.dtype,
            like.device,
            sizes,
            tuple(strides),
            requires_grad=real.requires_grad,
            origin=Slot(number, "a tensor"),
        )
        return Traced(self.tape, real, node)

    def _saved(self, tensor: Tensor) -> Traced | None:
        if tensor not in self.slots:
            return None
        bound = self._bind(self.slots[tensor], tensor, self.values.of(tensor.strides))
        if tensor is self.residuals.output or tensor not in self.residuals.makers:
            self.guarded.append(bound)
        return bound

    def gradient(self) -> Traced:
        """A stride is the extent of the axes inside it where that fits."""
        real, sizes = self.state[0], self.values.of(self.residuals.output.sizes)
        strides: list[Size] = list(real.stride())
        extent: Size = 1
        for stride, axis in sorted((s, a) for a, s in enumerate(real.stride()) if sizes[a] != 1):
            if stride == hint(extent):
                strides[axis] = extent
            elif stride > 1 and self.residuals.lower_bounds:
                step = Step(torch.Tensor.stride, (Slot(0, "a tensor"), axis), hint=stride)
                self.guards += [step, _guard(operator.gt, step, 1)]
                strides[axis] = symbolic(step, stride, 2)
            if stride:
                extent = strides[axis] * sizes[axis]
        self.guarded.append(self._bind(0, self.residuals.output, strides))
        return self.guarded[-1]

    def segment(self, results: tuple[Operand, ...]) -> Segment:
        nodes = [bound.node for bound in self.guarded if bound.node is not None]
        kinds = torch_private.TensorGuards(
            *(bound.real for bound in self.guarded),
            dynamic_dims_sizes=[[n if type(n) is int else None for n in t.sizes] for t in nodes],
            dynamic_dims_strides=[
                [s if type(s) is int and n != 1 else None for n, s in zip(t.sizes, t.strides)]
                for t in nodes
            ],
        )
        watchers = Step(function_modes, ())
        guards = [
            _guard(torch_private.GlobalStateGuard().check),
            watchers,
            _guard(operator.ge, watchers, 0),
            _guard(kinds.check, *(node.origin for node in nodes)),
            *self.guards,
        ]
        for node in nodes:
            if not all(type(size) is int for size in node.sizes + node.strides):
                guards.append(_guard(has_layout, node.origin, (), node.sizes, node.strides))
        used: set[Node] = set()
        use([results], used)
        graph = prune(self.tape.graph, used)
        exit = Exit(ExitKind.RETURN, results)
        return Segment(guards + self.tape.guards, graph, [], exit, self.tape.modes)


def _guard(function: Callable[..., Any], *args: Operand) -> Guard:
    return Guard(function, args, required=True)
