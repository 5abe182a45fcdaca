"""Tensors of rank 0 whose value the host can work out for itself.

`count += 1; count.item()` would put a tensor call and its undoing before all that uses the number.
Instead the number is computed from what the inputs held on entry, among the guards, and the write
takes its turn with the other effects. Inputs that hold the same number share one node, so that the
arithmetic on a hundred equal counters is done once.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from emberjit.ir import terms
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ir.torch_private import TENSOR_METHODS
from emberjit.recorder.history import origin_key
from emberjit.recorder.tracer import Tracer

_FLOATS = (torch.float32, torch.float64)
_LONGEST_CHAIN = 16


def quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom else top * math.copysign(math.inf, bottom)


def single(number: float) -> float:
    return ctypes.c_float(number).value


def are_same(left: float, right: float) -> bool:
    return left == right and (left != 0 or math.copysign(1, left) == math.copysign(1, right))


# Computing one of these in float64 and then rounding gives float32's own result.
_OPERATIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": quotient,
    "neg": operator.neg,
}


class _Entry(NamedTuple):
    tensor: Tensor
    value: float
    depth: int = 0


class _Computed(NamedTuple):
    term: terms.Term
    reads: dict[Memory, _Entry | _Computed]
    depth: int


def _is_scalar(tensor: Tensor) -> bool:
    is_root = tensor.memory.root is tensor and not tensor.array
    is_on_host = tensor.plain and tensor.device.type == "cpu"
    return is_root and not tensor.sizes and is_on_host and tensor.dtype in _FLOATS


class Scalars:
    def __init__(self) -> None:
        self._known: dict[Memory, _Entry | _Computed] = {}
        self._updated: set[Memory] = set()
        self._seen = 0
        self._entries: dict[Hashable, Node] = {}

    def note_input(self, tensor: Tensor, real: torch.Tensor) -> None:
        if _is_scalar(tensor):
            self._known[tensor.memory] = _Entry(tensor, real.item())

    def number_in(self, tracer: Tracer, tensor: Tensor, *, only_updated: bool) -> Operand | None:
        """What `item` would give at the end of the graph so far, if the host can know it.

        A branch on the number becomes a guard. That suits state which is updated in place, but
        other data would have a recording for each path, where cuts let branches rejoin.
        """
        graph = tracer.trace.graph
        for step in graph[self._seen :]:
            if isinstance(step, Call):
                self._follow(step)
        self._seen = len(graph)
        known = self._known.get(tensor.memory) if _is_scalar(tensor) else None
        if known is None or (only_updated and tensor.memory not in self._updated):
            return None
        return self._number(tracer, known)

    def _follow(self, call: Call) -> None:
        found = {}
        for target, term in call.lowering.assignments if call.lowering else ():
            reads: dict[Memory, _Entry | _Computed] = {}
            if _is_scalar(target) and self._can_compute(term, reads):
                depth = 1 + max((known.depth for known in reads.values()), default=0)
                if depth <= _LONGEST_CHAIN:
                    found[target.memory] = _Computed(term, reads, depth)
        for tensor in call.writes:
            self._known.pop(tensor.memory, None)
            self._updated.add(tensor.memory)
        self._known.update(found)

    def _can_compute(self, term: terms.Term, reads: dict[Memory, _Entry | _Computed]) -> bool:
        if term.dtype not in _FLOATS or term.sizes:
            return False
        if isinstance(term, terms.Read):
            memory = term.tensor.memory
            if memory in self._known:
                reads[memory] = self._known[memory]
            return memory in self._known
        if isinstance(term, terms.Number):
            is_exact = type(term.value) is int and abs(term.value) < 2**53
            return is_exact or type(hint_of(term.value)) is float
        if isinstance(term, terms.Map) and term.operation in _OPERATIONS:
            return all(self._can_compute(operand, reads) for operand in term.operands)
        return isinstance(term, terms.Cast) and self._can_compute(term.operand, reads)

    def _number(self, tracer: Tracer, known: _Entry | _Computed) -> Operand:
        if isinstance(known, _Entry):
            return self._on_entry(tracer, known)
        reads = {memory: self._number(tracer, read) for memory, read in known.reads.items()}
        return _evaluate(tracer, known.term, reads)

    def _on_entry(self, tracer: Tracer, entry: _Entry) -> Node:
        origin, value = entry.tensor.origin, entry.value
        function, *args = tracer.tensors.hidden(TENSOR_METHODS.item, origin)
        step = tracer.trace.step(function, tuple(args), hint=value)
        past = tracer.history.observe(("element", origin_key(origin)), value)
        shared = step if math.isnan(value) else self._entries.setdefault((past, repr(value)), step)
        if shared is not step:
            tracer.trace.guard(are_same, step, shared)
        return shared


def _evaluate(tracer: Tracer, term: terms.Term, reads: dict[Memory, Operand]) -> Operand:
    if isinstance(term, terms.Read):
        return reads[term.tensor.memory]
    if isinstance(term, terms.Number):
        number = term.value if isinstance(term.value, Node) else float(term.value)
    elif isinstance(term, terms.Map):
        operands = (_evaluate(tracer, operand, reads) for operand in term.operands)
        number = _apply(tracer, _OPERATIONS[term.operation], *operands)
    else:
        assert isinstance(term, terms.Cast)
        number = _evaluate(tracer, term.operand, reads)
    return _apply(tracer, single, number) if term.dtype is torch.float32 else number


def _apply(tracer: Tracer, function: Callable[..., float], *operands: Operand) -> Operand:
    value = function(*map(hint_of, operands))
    if not any(isinstance(operand, Node) for operand in operands):
        return value
    return tracer.trace.step(function, operands, hint=value)
