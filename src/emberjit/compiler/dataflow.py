"""The graph in functional form: values, and the versions of each memory.

Every term of a lowered call becomes a `Value`, which is pure. Every write, by a kernel or by
torch, makes a new `Version` of a memory, and a `Read` is bound to the version current at its call.
Nothing is decided here about where values live: a version is `stored` so far only if torch, the
host or the caller will look at its bytes.

Values, versions, checks and the steps that remain all have a position, in program order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from emberjit.compiler.checks import calls_to_check
from emberjit.compiler.selection import only_makes_views, operands_of, ordered, tensors_of
from emberjit.compiler.tasks import Buffer, Place
from emberjit.compiler.windows import Window, window
from emberjit.ir import terms
from emberjit.ir.nodes import Node, Step
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ir.terms import Term


@dataclass(eq=False, slots=True)
class Value:
    """A term with its operands. The fields from `demand` on are filled in by `storage`.

    `corners` are those of the windows through which it is read.
    """

    term: Term
    operands: tuple[Value, ...]
    position: int
    call: Call
    version: Version | None = None
    layout: tuple[Size, ...] | None = None
    demand: float = 0
    window: Window | None = None
    corners: frozenset[tuple[Size, ...]] = frozenset()
    cost: int = 0
    depth: int = 0
    traffic: int = 0
    deadline: float = math.inf
    place: Place | None = None


@dataclass(eq=False, slots=True)
class Version:
    """A memory after `value` is written to `view`; with no value, as torch left it.

    Outside the view it is the same as `beneath`. It is `overwritten` at the position of the
    next version that is stored.
    """

    buffer: Buffer
    position: int
    stored: bool
    view: Tensor | None = None
    value: Value | None = None
    beneath: Version | None = None
    demand: float = 0
    overwritten: float = math.inf


@dataclass(eq=False, slots=True)
class Check:
    """The call fails if any element of `value` is true."""

    value: Value
    position: int


@dataclass(eq=False, slots=True)
class Kept:
    """A step that the plan makes as it stands. One that `only_views` touches no element."""

    step: Step | Call
    position: int
    tensors: list[Tensor]
    only_views: bool = False


@dataclass(eq=False, slots=True)
class Written:
    """A lowered call changed a tensor in place, which its version counter may have to show."""

    tensor: Tensor
    position: int


Event = Value | Version | Check | Kept | Written


@dataclass
class Dataflow:
    events: list[Event] = field(default_factory=list)
    buffers: dict[Memory, Buffer] = field(default_factory=dict)
    versions: dict[Memory, list[Version]] = field(default_factory=dict)
    # The lowered call that brings each memory that the plan itself must provide.
    makers: dict[Memory, Call] = field(default_factory=dict)
    # Memories that someone may hold beyond the graph: the caller, the host or autograd.
    held: set[Memory] = field(default_factory=set)

    def history(self, memory: Memory) -> list[Version]:
        if memory not in self.versions:
            root = memory.root
            is_input = root.origin is not None
            self.buffers[memory] = Buffer(root.dtype, root=root, is_input=is_input)
            self.versions[memory] = [Version(self.buffers[memory], -1, stored=True)]
            if is_input:
                self.held.add(memory)
        return self.versions[memory]

    def keep(self, step: Step | Call) -> None:
        tensors, position = tensors_of(step), len(self.events)
        if isinstance(step, Call) and only_makes_views(step):
            self.events.append(Kept(step, position, tensors, only_views=True))
            return
        self.events.append(Kept(step, position, tensors))
        for tensor in tensors:
            self.history(tensor.memory)[-1].stored = True
        if isinstance(step, Step):
            self.held.update(tensor.memory for tensor in tensors)
            return
        results = [result for result in step.results if result is not None]
        if step.modes.grad and any(tensor.requires_grad for tensor in results + tensors):
            self.held.update(tensor.memory for tensor in tensors + results)
        for tensor in step.writes:
            history = self.history(tensor.memory)
            history.append(Version(history[-1].buffer, position, stored=True))

    def lower(self, call: Call, found: list[Term], is_checked: bool) -> None:
        values: dict[Term, Value] = {}
        for term in found:
            self._add(term, call, values)
            for failure in _failures(term):
                for part in ordered([failure]):
                    self._add(part, call, values)
                self.events.append(Check(values[failure], len(self.events)))
        if is_checked:
            for part in ordered([call.lowering.failure]):
                self._add(part, call, values)
            self.events.append(Check(values[call.lowering.failure], len(self.events)))
        assigned = [
            (tensor, self._laid_out(values[term], tensor))
            for tensor, term in call.lowering.assignments
        ]
        arguments = tensors_of(call)
        for tensor, value in assigned:
            if tensor.memory.root in call.results and tensor.memory.root not in arguments:
                self.makers[tensor.memory] = call
            self._write(tensor, value)
        for tensor in call.writes:
            if not tensor.array:
                self.events.append(Written(tensor, len(self.events)))

    def _add(self, term: Term, call: Call, values: dict[Term, Value]) -> None:
        if term not in values:
            operands = tuple(values[operand] for operand in operands_of(term))
            value = values[term] = Value(term, operands, len(self.events), call)
            if isinstance(term, terms.Read):
                value.version = self.history(term.tensor.memory)[-1]
            self.events.append(value)

    def _laid_out(self, value: Value, tensor: Tensor) -> Value:
        """The value with exactly the tensor's sizes, and its order of axes in case of a spill."""
        if value.layout is not None or value.term.sizes != tensor.sizes:
            added = len(tensor.sizes) - len(value.term.sizes)
            axes = tuple(None if k < added else k - added for k in range(len(tensor.sizes)))
            term = terms.Arrange(tensor.dtype, tensor.sizes, value.term, axes)
            value = Value(term, (value,), len(self.events), value.call)
            self.events.append(value)
        pairs = zip(tensor.sizes, tensor.strides)
        value.layout = tuple(1 if size == 1 else stride for size, stride in pairs)
        return value

    def _write(self, view: Tensor, value: Value) -> None:
        history = self.history(view.memory)
        last = history[-1]
        is_covered = last.view is not None and window(last.view, view) is not None
        beneath = last.beneath if is_covered else last
        history.append(Version(last.buffer, len(self.events), False, view, value, beneath))
        self.events.append(history[-1])


def trace(
    graph: list[Step | Call], outputs: set[Node], lowered: dict[Call, list[Term]]
) -> Dataflow:
    flow, checked = Dataflow(), calls_to_check(graph, lowered)
    for step in graph:
        if isinstance(step, Call) and step in lowered:
            flow.lower(step, lowered[step], step in checked)
        else:
            flow.keep(step)
    flow.held.update(node.memory for node in outputs if isinstance(node, Tensor))
    for memory in list(flow.held):
        flow.history(memory)[-1].stored = True
    return flow


def _failures(term: Term) -> list[Term]:
    """The conditions under which eager raises for this term."""

    def compare(operation: str, left: Term, right: Term, like: Term) -> Term:
        return terms.Map(torch.bool, like.sizes, operation, (left, right))

    failures: list[Term] = []
    if isinstance(term, terms.Gather) and not term.trusted:
        for index, size in zip(term.indices, term.operand.sizes):
            if not isinstance(index, terms.Iota):
                below = compare("lt", index, terms.Number(index.dtype, (), 0), index)
                above = compare("le", terms.Number(index.dtype, (), size), index, index)
                failures.append(compare("or", below, above, index))
    elif isinstance(term, terms.Map) and term.operation in ("quot", "rem"):
        divisor = term.operands[1]
        number = divisor.value if isinstance(divisor, terms.Number) else None
        is_safe = type(number) is int and number % (1 << 8 * term.dtype.itemsize) != 0
        if not term.dtype.is_floating_point and not is_safe:
            failures.append(compare("eq", divisor, terms.Number(divisor.dtype, (), 0), divisor))
    return failures
