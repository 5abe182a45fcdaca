"""The values of one segment's operands, and the conditions on those that are run-time values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from emberjit.ir.nodes import Constant, Node, Operand, Slot, nodes_in
from emberjit.ir.sizes import Expression, Symbol
from emberjit.ir.tensors import Tensor
from emberjit.saving._export.code import Code, Misfit, quoted, shown
from emberjit.saving._export.heap import Heap
from emberjit.saving._export.lifting import Lifter
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.values import IGNORED, Runtime
from emberjit.saving._programs import objects

_KINDS: dict[type, str] = {
    **{cls: cls.__name__ for cls in (bool, int, float, complex, str, tuple, list, dict)},
    **{torch.Tensor: "tensor", torch.nn.Parameter: "tensor", np.ndarray: "array"},
    **{torch.Size: "tuple", torch.Generator: "generator", torch.device: "object"},
}
_ARITHMETIC = {"add": int.__add__, "mul": int.__mul__, "floordiv": int.__floordiv__}
_NEUTRAL = {"add": 0, "mul": 1, "floordiv": 1}


class NeedsConstant(Exception):
    """A loop has been closed whose counter chooses among objects, so it must be unrolled."""


class Evaluation:
    def __init__(self, heap: Heap, slots: Sequence[Any], classes: dict[str, type]) -> None:
        self.heap, self.slots = heap, slots
        self.code = Code()
        self.lifter = Lifter(self.code, heap)
        self.values: dict[Node, Any] = {}
        # The class of each argument that is a record, over all of a function's segments.
        self._classes = classes

    def value(self, operand: Operand, *, settled: bool = False) -> Any:
        """If `settled`, a run-time value that conditions have fixed is that constant."""
        if isinstance(operand, Node):
            found = self._node(operand)
            return self.code.settled(found) if settled else found
        kind = type(operand)
        if kind is tuple or kind is list:
            return kind(self.value(part, settled=settled) for part in operand)
        if kind is slice:
            return slice(*self.value((operand.start, operand.stop, operand.step), settled=settled))
        return self._size(operand) if kind is Expression else operand

    def _node(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        if type(node) is Slot:
            return self.slots[node.index]
        if type(node) is Tensor:
            return self.value(node.origin)
        assert type(node) is Constant
        return node.hint

    def _size(self, size: Any) -> Any:
        if type(size) is int:
            return size
        if self.is_ignored([size]):
            return IGNORED
        terms = (
            functools.reduce(self._multiply, map(self._factor, atoms), count)
            for atoms, count in reversed(size.terms)
        )
        return functools.reduce(functools.partial(self._arithmetic, "add"), terms, 0)

    def _factor(self, atom: Any) -> Any:
        if isinstance(atom, Symbol):
            return self.value(atom.node, settled=True)
        return self._arithmetic("floordiv", self._size(atom.top), self._size(atom.bottom))

    def _multiply(self, left: Any, right: Any) -> Any:
        return self._arithmetic("mul", left, right)

    def _arithmetic(self, operation: str, left: Any, right: Any) -> Any:
        if type(left) is int and operation != "floordiv":
            left, right = right, left
        if type(right) is int and right == _NEUTRAL[operation]:
            return left
        if type(left) is int and type(right) is int:
            return _ARITHMETIC[operation](left, right)
        return self.code.settled(self.code.pure(operation, left, right, kind="int"))

    def is_ignored(self, operands: Sequence[Operand]) -> bool:
        return any(self._node(node) is IGNORED for node in nodes_in(operands))

    def runtime_nodes(self, operands: Sequence[Operand]) -> list[Node]:
        return [n for n in nodes_in(operands) if type(self.value(n, settled=True)) is Runtime]

    def pin(self, operands: Sequence[Operand]) -> bool:
        """Require that the run-time numbers and strings among these are as they were recorded."""
        nodes = self.runtime_nodes(operands)
        if any(self.value(node).counter for node in nodes):
            raise NeedsConstant
        if not nodes or any(node.late or node.hint is None for node in nodes):
            return False
        for node in nodes:
            self.code.pinned.append((self.value(node), getattr(node, "location", None)))
            self.code.require_equal(self.value(node), node.hint, test="same")
        return True

    def require_type(self, value: Runtime, cls: type) -> None:
        kind = _KINDS.get(cls) or self._kind_of_record(value, cls)
        if value.kind is not None and value.kind != kind:
            raise Misfit
        if value.kind is None:
            name = "record" if kind == "object" else kind
            expected = f"{quoted(value)} to be {'an' if name[0] in 'aeiou' else 'a'} {name}"
            self.code.require_equal(self.code.pure("kind", value, kind="str"), kind, expected)
            self.heap.learn(value, kind=kind)

    def _kind_of_record(self, value: Runtime, cls: type) -> str:
        if issubclass(cls, np.generic):
            return f"numpy.{np.dtype(cls).name}"
        for name, kind in objects.KINDS.items():
            if cls is kind.cls:
                return name
        is_tuple = issubclass(cls, tuple) and hasattr(cls, "__match_args__")
        if not (is_tuple or (dataclasses.is_dataclass(cls) and not issubclass(cls, dict))):
            raise Refusal(
                f"takes a {cls.__qualname__} as {quoted(value)}, and a saved program takes only"
                " tensors, arrays, numbers, strings, and containers and dataclasses of those"
            )
        # A stored program sees no classes, so two would look the same to it.
        if value.argument and self._classes.setdefault(value.label, cls) is not cls:
            raise Refusal(f"takes records of several classes as {quoted(value)}")
        return "tuple" if is_tuple else "object"

    def attribute(self, value: Runtime, name: str) -> Runtime:
        owner = "ndarray" if value.kind == "array" else "Tensor"
        kind = {"shape": "tuple", "ndim": "int", "requires_grad": "bool"}.get(name)
        found = self.code.pure(f"{owner}.{name}", value, kind=kind)
        found.is_shape = name == "shape"
        return found

    def size(self, value: Runtime, axis: int) -> Runtime:
        return self.code.pure("getitem", self.attribute(value, "shape"), axis, kind="int")

    def require_rank(self, value: Runtime, rank: int) -> None:
        expected = f"{quoted(value)} to have {rank} dimension{'s' * (rank != 1)}"
        self.code.require_equal(self.attribute(value, "ndim"), rank, expected)

    def require_dtype(self, value: Runtime, dtype: Any) -> None:
        expected = f"{quoted(value)} to have dtype {shown(dtype)}"
        self.code.require_equal(self.attribute(value, "dtype"), dtype, expected)
