"""A recording's tensors: its inputs with their guards, its modes, and what it has written."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from emberjit.bytecode import primitives
from emberjit.ir import devices, torch_private
from emberjit.ir.modes import current_modes, switches
from emberjit.ir.nodes import Constant, Node, Operand, Step
from emberjit.ir.segments import Reliance, Segment, is_check
from emberjit.ir.sizes import Expression, Size, hint, symbolic
from emberjit.ir.tensors import Call, Tensor
from emberjit.recorder import classes
from emberjit.recorder.history import origin_key
from emberjit.recorder.ordering import checks_first
from emberjit.recorder.reasons import LIMITS, Cut, CutBefore, Unmodelled
from emberjit.recorder.tensors import transactions
from emberjit.recorder.tensors.distributed import note_peers
from emberjit.recorder.tensors.scalars import Scalars
from emberjit.recorder.tensors.watchers import Effect, Watchers, unwatched
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Shadow, Value

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SHAPE = vars(torch_private.TENSOR_METHODS)["shape"].__get__
# Native code reaches a subclass's own version of these even while overrides are disabled.
_SEEN_NATIVELY = {
    name: primitives.lookup(torch.Tensor, name)
    for name in ("__torch_dispatch__", "__index__", "__int__", "__float__", "__del__")
}
# Its dispatch keys are the thread's, so guarding it guards those even where there is no input.
# It is made without the dispatcher, since this module may be imported under the program's modes.
with torch.inference_mode(False):
    _PROBE = torch_private.empty_strided_cpu((0,), (1,), torch.float32)
# What inputs are asked. A class that answers in its own way, as a lazy parameter's does, is cut.
_METADATA = {
    name: primitives.lookup(torch.Tensor, name)
    for name in ("shape", "stride", "dim", "dtype", "device", "layout")
}


class Input(NamedTuple):
    node: Tensor
    real: torch.Tensor


class TensorCheck:
    """The guard on all of a segment's input tensors, with what it expects in words."""

    def __init__(self, inputs: list[Input]) -> None:
        nodes = [node for node, _ in inputs]
        self.expected = [describe(node, real) for node, real in inputs]
        self.native = torch_private.TensorGuards(
            *(real for _, real in inputs),
            _PROBE,
            dynamic_dims_sizes=[_constants(node.sizes) for node in nodes] + [[0]],
            dynamic_dims_strides=[_constants(node.strides) for node in nodes] + [[1]],
        ).check

    def __call__(self, *tensors: torch.Tensor) -> bool:
        return bool(self.native(*tensors))

    def difference(self, *tensors: Any) -> tuple[int | None, str]:
        """Which argument failed the guard, and how."""
        with torch_private.DisableOverrides():
            return self._difference(tensors)

    def _difference(self, tensors: tuple[Any, ...]) -> tuple[int | None, str]:
        for index, (expected, tensor) in enumerate(zip(self.expected, tensors)):
            for name, wanted in expected.items():
                found = getattr(tensor, name)
                found = found() if callable(found) else found
                if isinstance(wanted, list):
                    found = list(found)
                    if len(found) == len(wanted) and all(
                        w in (None, f) for w, f in zip(wanted, found)
                    ):
                        continue
                if found != wanted:
                    return index, f"had {name} {wanted}, and now {found}".replace("None", "any")
        return None, "a tensor's dispatch keys, or one of torch's modes, changed"


def describe(node: Tensor, real: torch.Tensor) -> dict[str, Any]:
    facts = {name: getattr(real, name) for name in ("layout", "dtype", "device", "requires_grad")}
    return facts | {"shape": _constants(node.sizes), "stride": _constants(node.strides)}


def _constants(sizes: tuple[Size, ...]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in sizes]


class TensorState:
    """Modes are switched only around each call, so between calls they are those of the entry."""

    def __init__(self, tracer: Tracer) -> None:
        self.entry = self.modes = current_modes()
        self.autocast_nesting = 0
        self.inputs: list[Input] = []
        self.written: dict[Tensor, None] = {}
        self._ranges = transactions.Ranges()
        self.generators: list[Operand] = []
        self._symbols: dict[Hashable, Expression] = {}
        tracer.trace.guard(torch_private.GlobalStateGuard().check)
        self.watchers = Watchers(tracer)
        # Whether a mode or a subclass could see what guards and the graph do with tensors.
        self.shielded = self.watchers.on_entry
        self.scalars = Scalars()
        # Whether the program has found a gradient missing, or has cleared one.
        self.lacks_gradient = False
        # Whether it has started a copy from a GPU that the host does not wait for.
        self.is_downloading = False
        self.reliance = Reliance()
        # Whether the program has set grad mode outside a `with`, and not yet set it back.
        self.has_set_grad = False

    def admit(self, tracer: Tracer, cls: type) -> None:
        """Let a class's instances into the graph, if torch's kernels treat them as plain ones."""
        if self.watchers.intercepted:
            raise Unmodelled
        if cls not in PLAIN_TYPES:
            for name, inherited in (_SEEN_NATIVELY | _METADATA).items():
                if not classes.inherits(tracer, cls, name, inherited):
                    raise Unmodelled
            self.shielded = True

    def hidden(self, function: Callable[..., Any], *args: Operand) -> tuple[Any, ...]:
        """A function of tensors and its arguments, as a call that no override sees."""
        return (unwatched, function, *args) if self.shielded else (function, *args)

    def _read(self, tracer: Tracer, function: Callable[..., Any], *args: Operand) -> Step:
        function, *operands = self.hidden(function, *args)
        return tracer.trace.step(function, tuple(operands))

    def bind(self, tracer: Tracer, source: Value) -> Tensor:
        """Take a tensor from the heap as an input."""
        real: torch.Tensor = source.real
        if source.late or real.layout is not torch.strided or real.is_nested or real.is_quantized:
            raise Unmodelled
        origin = Constant(real) if source.node is None else source.node
        assert isinstance(origin, Node)
        key = origin_key(origin)
        weight = isinstance(real, torch.nn.Parameter)
        sizes = tuple(
            self.input_size(tracer, origin, (key, real.dim(), axis), axis, size, weight=weight)
            for axis, size in enumerate(real.shape)
        )
        node = Tensor(
            real.dtype,
            real.device,
            sizes,
            self._strides(tracer, origin, key, sizes, real.stride()),
            requires_grad=real.requires_grad,
            plain=devices.is_plain(real),
            origin=origin,
        )
        self.add_input(node, real)
        self.scalars.note_input(node, real)
        return node

    def add_input(self, node: Tensor, real: Any) -> None:
        """Of a tensor or an array."""
        self._ranges.add(node, real)
        if self.written and any(other in self.written for other in self._ranges.overlapping(node)):
            raise CutBefore(Cut.OVERLAP)
        self.inputs.append(Input(node, real))

    def input_size(
        self,
        tracer: Tracer,
        origin: Node,
        key: Hashable,
        axis: int,
        size: int,
        *,
        array: bool = False,
        weight: bool = False,
    ) -> Size:
        """Sizes that have been equal in every recording share a symbol."""
        token = tracer.history.observe_size(key, size, of_weight=weight)
        if token is None or size < 2:
            return size
        read = (_SHAPE, origin) if self.shielded and not array else (getattr, origin, "shape")
        shape = self._read(tracer, *read)
        step = tracer.trace.step(operator.getitem, (shape, axis), hint=size)
        if token in self._symbols:
            tracer.trace.guard(operator.eq, step, self._symbols[token])
        else:
            tracer.trace.guard(operator.gt, step, 1)
            self._symbols[token] = symbolic(step, size, 2)
        return self._symbols[token]

    def _strides(
        self, tracer: Tracer, origin: Node, key: int, sizes: tuple[Size, ...], real: tuple[int, ...]
    ) -> tuple[Size, ...]:
        """A stride is the extent of the dimensions inside it where that fits, as it mostly does."""
        strides: list[Size] = list(real)
        extent: Size = 1
        previous: Size = 1
        for axis in sorted(range(len(real)), key=lambda axis: (real[axis], hint(sizes[axis]) > 1)):
            changes = tracer.history.observe((key, len(real), ~axis), real[axis])
            fitting = next((s for s in (extent, previous) if hint(s) == real[axis]), None)
            if fitting is not None:
                strides[axis] = fitting
            elif changes and real[axis] > 1:
                listed = self._read(tracer, torch.Tensor.stride, origin)
                step = tracer.trace.step(operator.getitem, (listed, axis), hint=real[axis])
                tracer.trace.guard(operator.gt, step, 1)
                strides[axis] = symbolic(step, real[axis], 2)
            if real[axis] and hint(sizes[axis]) > 1:
                previous, extent = strides[axis], strides[axis] * sizes[axis]
        if not all(isinstance(stride, int) for stride in strides):
            listed = self._read(tracer, torch.Tensor.stride, origin)
            tracer.trace.guard(operator.eq, listed, tuple(strides))
        return tuple(strides)

    def can_write(self, roots: list[Tensor]) -> bool:
        return not any(self._ranges.overlapping(root) for root in roots if root not in self.written)

    def announce_writes(self, tracer: Tracer, roots: list[Tensor]) -> None:
        witness = tracer.lessons.witness
        if witness is not None and roots:
            for node, real in self.inputs:
                if node in roots:
                    witness.before_write(real)

    def can_undo(self, roots: list[Tensor]) -> bool:
        return all(
            math.prod(map(hint, root.sizes)) <= LIMITS.undone_elements and 0 not in root.strides
            for root in roots
        )

    def with_switches(self, effects: list[Effect]) -> list[Effect]:
        """A segment's effects, and those that leave torch's modes as the program has set them."""
        nest = torch.autocast_increment_nesting
        if self.autocast_nesting < 0:
            nest = torch.autocast_decrement_nesting
        calls = switches(self.entry, self.modes) + [(nest, ())] * abs(self.autocast_nesting)
        hidden = [self.hidden(function, *args) for function, args in calls]
        first: list[Effect] = [(function, list(map(Value, args))) for function, *args in hidden]
        return first + effects + self.watchers.final_effects()

    def finish(self, tracer: Tracer, segment: Segment) -> None:
        tensors = [one for one in self.inputs if not one.node.array]
        origins = [node.origin for node, _ in tensors]
        tracer.trace.guard(unwatched(TensorCheck, tensors), *origins, _PROBE)
        if self.written and len(self.inputs) > 1:
            nodes = sorted((node for node, _ in self.inputs), key=lambda n: n not in self.written)
            spans = tuple(map(transactions.span_of, nodes))
            ordered = tuple(node.origin for node in nodes)
            apart = self.hidden(transactions.are_disjoint, len(self.written), ordered, spans)
            tracer.trace.guard(*apart)
        note_peers(segment, tracer.trace, self.inputs)
        segment.modes, segment.reliance = self.entry, self.reliance
        segment.switches_modes = bool(self.with_switches([]))
        segment.shield = torch_private.DisableOverrides if self.shielded else None
        segment.writes = bool(self.written or self.generators or tracer.trace.is_sealed)
        self.reliance.graph = tracer.trace.graph
        graph = tracer.trace.graph = checks_first(tracer.trace.graph)
        checks = [index for index, step in enumerate(graph) if is_check(step)]
        before = (
            [step for step in graph[: checks[-1] + 1] if isinstance(step, Call)] if checks else []
        )
        roots = {written.memory.root: None for call in before for written in call.writes}
        undone: list[tuple[Any, Any, Operand]] = [
            (*transactions.undoing(root), root.origin) for root in roots if root.origin
        ]
        if any(call.random for call in before):
            state = transactions.save_generator, transactions.restore_generator
            undone += [(*state, generator) for generator in self.generators]
        for save, restore, owner in undone:
            segment.backups.append(saved := Step(save, (owner,), required=True))
            segment.rollback.append(Step(restore, (owner, saved), required=True))
        if (witness := tracer.lessons.witness) is not None:
            for target in (*(root.origin for root in self.written), *self.generators):
                segment.backups.append(Step(witness.before_write, (target,), required=True))


def state_of(tracer: Tracer) -> TensorState:
    if tracer.tensors is None:
        tracer.tensors = TensorState(tracer)
    state: TensorState = tracer.tensors
    return state


def node_of(tracer: Tracer, value: Value) -> Tensor:
    shadow = value.shadow
    if shadow is None or shadow.content is None:
        if value.unbuilt or not issubclass(tracer.type_of(value), torch.Tensor):
            raise Unmodelled
        state = state_of(tracer)
        state.admit(tracer, value.cls)
        shadow = tracer.shadow(value)
        if shadow.content is None:
            assert shadow.source is not None
            shadow.content = unwatched(state.bind, tracer, shadow.source)
    if type(shadow.content) is not Tensor:
        raise Unmodelled
    return shadow.content


def asked(tracer: Tracer, node: Tensor, fact: str) -> Tensor:
    """Note that the program's own code reads this of a tensor."""
    state_of(tracer).reliance.asked.add((node, fact))
    return node


def result_value(real: torch.Tensor, node: Tensor) -> Value:
    value = Value(real, node, typed=True)
    value.shadow = Shadow(type(real), Value(real, node, typed=True))
    value.shadow.content = node
    return value
