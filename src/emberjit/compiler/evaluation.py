"""One element of a value, as instructions over a task's loop counters.

Values without a place are inlined, and views of them become arithmetic on indices. Indices stay
affine, with no division and no test: where a view merges axes, or a concatenation changes from
one operand to the next, evaluation stops and asks for different loops (`Split`, `Cut`), or if no
loops would do, for the value to be given a place (`Spill`).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from emberjit.compiler.bounds import at_most, divide, nonnegative, quotient, reach
from emberjit.compiler.dataflow import Value
from emberjit.compiler.indices import Index, combine
from emberjit.compiler.tasks import Access, Buffer, Place
from emberjit.compiler.windows import Run
from emberjit.ir import terms
from emberjit.ir.loops import Instruction, Literal
from emberjit.ir.nodes import Constant, Node, Operand, hint_of
from emberjit.ir.sizes import Expression, Size, hint
from emberjit.ir.tensors import Call

Indices = tuple[Index, ...]


class Spill(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Split(Exception):
    """A loop must become two nested ones."""

    def __init__(self, loop: int, outer: Size, inner: Size) -> None:
        self.loop, self.outer, self.inner = loop, outer, inner


class Cut(Exception):
    """A loop must become two in a row, the first with `trips` trips, for the sake of `value`."""

    def __init__(self, loop: int, trips: Size, value: Value) -> None:
        self.loop, self.trips, self.value = loop, trips, value


class Evaluation:
    """The instructions and accesses of one task. The first access is left for its target."""

    def __init__(self, extents: Sequence[Size]) -> None:
        self.extents = extents
        self.zero = Index((0,) * len(extents))
        self.instructions: dict[Instruction, int] = {}
        self.accesses: dict[Access, int] = {}
        self.calls: dict[Call, int] = {}
        self._known: dict[tuple[Value, Indices], int] = {}

    def element(self, value: Value, indices: Indices) -> int:
        """The value at these indices, to which it is broadcast."""
        indices = self._aligned(value, indices)
        key = value, indices
        if key not in self._known:
            if value.place is None:
                self._known[key] = self.compute(value, indices)
            else:
                self._known[key] = self._load(value.place, value.term.dtype, indices)
        return self._known[key]

    def compute(self, value: Value, indices: Indices) -> int:
        """The value from its operands, even if it has a place."""
        term, operands = value.term, value.operands
        if isinstance(term, terms.Read):
            return self._read(value, term, indices)
        self.calls.setdefault(value.call, value.position)
        if isinstance(term, terms.Map):
            numbers = tuple([self.element(operand, indices) for operand in operands])
            return self._emit(term.operation, term.dtype, numbers)
        if isinstance(term, terms.Number):
            return self._number(term.value, term.dtype)
        if isinstance(term, terms.Cast):
            number = self.element(operands[0], indices)
            is_needless = term.operand.dtype == term.dtype
            return number if is_needless else self._emit("cast", term.dtype, (number,))
        if isinstance(term, terms.Iota):
            return self._integer(indices[term.axis])
        if isinstance(term, terms.Arrange):
            return self.element(operands[0], self._arranged(term, indices))
        if isinstance(term, terms.Reduce):
            return self._unrolled(value, term, indices)
        if isinstance(term, terms.Gather):
            pairs = zip(operands[1:], term.operand.sizes)
            inner = [self._subscript(index, size, term.trusted, indices) for index, size in pairs]
            return self.element(operands[0], tuple(inner))
        assert isinstance(term, terms.Concatenate)
        return self._concatenated(value, term.axis, indices)

    def _emit(
        self, operation: str, dtype: torch.dtype, operands: tuple[int, ...], detail: Any = None
    ) -> int:
        instruction = Instruction(operation, dtype, operands, detail)
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _access(self, buffer: Buffer | None, dtype: torch.dtype, index: Index) -> int:
        is_gathered = buffer is not None and bool(index.computed)
        access = Access(buffer, dtype, index.strides, index.offset, is_gathered)
        return self.accesses.setdefault(access, len(self.accesses) + 1)

    def _aligned(self, value: Value, indices: Indices) -> Indices:
        sizes = value.term.sizes
        own = indices[len(indices) - len(sizes) :]
        if 1 not in sizes:
            return own
        return tuple([self.zero if size == 1 else index for size, index in zip(sizes, own)])

    def _arranged(self, term: terms.Arrange, indices: Indices) -> Indices:
        inner = [self.zero] * len(term.operand.sizes)
        for axis, index in zip(term.axes, indices):
            if axis is not None:
                inner[axis] = index
        return tuple(inner)

    def _number(self, number: Operand, dtype: torch.dtype) -> int:
        if isinstance(number, Constant) or not isinstance(number, Node | Expression):
            plain = hint_of(number)
            if not isinstance(plain, bool):
                plain = int(plain) if isinstance(plain, int) else float(plain)
            return self._emit("constant", dtype, (), Literal(repr(plain)))
        passed = torch.int64 if isinstance(number.hint, int) else torch.float64
        argument = self._emit("argument", passed, (), number)
        return argument if passed == dtype else self._emit("cast", dtype, (argument,))

    def _sum(self, computed: tuple[tuple[int, Size], ...], *others: int) -> int:
        numbers = list(others)
        for number, scale in computed:
            if scale != 1:
                number = self._emit("mul", torch.int64, (number, self._number(scale, torch.int64)))
            numbers.append(number)
        total = numbers[0]
        for number in numbers[1:]:
            total = self._emit("add", torch.int64, (total, number))
        return total

    def _integer(self, index: Index) -> int:
        affine = self._emit("index", torch.int64, (), self._access(None, torch.int64, index))
        return self._sum(index.computed, affine)

    def _load(self, place: Place, dtype: torch.dtype, indices: Indices) -> int:
        index = combine(zip(indices, place.strides), place.offset, len(self.extents))
        further = (self._sum(index.computed),) if index.computed else ()
        return self._emit("load", dtype, further, self._access(place.buffer, dtype, index))

    def _read(self, value: Value, term: terms.Read, indices: Indices) -> int:
        version, window, tensor = value.version, value.window, term.tensor
        assert version is not None
        if version.stored:
            place = Place(version.buffer, tensor.strides, tensor.offset)
            return self._load(place, term.dtype, indices)
        source = version.value
        assert source is not None and window is not None
        if source.place is not None:
            # A spilled value keeps the order of its axes, so runs that merge are still adjacent.
            buffer, strides, offset = source.place
            for start, stride in zip(window.corner, strides):
                offset = offset + start * stride
            steps = [runs[0].step * strides[runs[0].axis] if runs else 0 for runs in window.runs]
            return self._load(Place(buffer, tuple(steps), offset), term.dtype, indices)
        if tensor is version.view:
            return self.element(source, indices)
        parts: list[list[tuple[Index, Size]]] = [[] for _ in window.corner]
        for index, runs in zip(indices, window.runs):
            for run in runs[:-1]:
                index, inner = self._divided(index, run, source)
                parts[run.axis].append((inner, run.step))
            if runs:
                parts[runs[-1].axis].append((index, runs[-1].step))
        loops = len(self.extents)
        inside = [combine(part, start, loops) for part, start in zip(parts, window.corner)]
        return self.element(source, tuple(inside))

    def _divided(self, index: Index, run: Run, source: Value) -> tuple[Index, Index]:
        """The quotient and the remainder of an index by a run's extent."""
        if index.computed:
            raise Spill(source)
        high: list[Size] = []
        low: list[Size] = []
        for loop, (stride, extent) in enumerate(zip(index.strides, self.extents)):
            whole = quotient(stride, run.extent)
            if whole is None and hint(stride) * (hint(extent) - 1) >= hint(run.extent):
                inner = quotient(run.extent, stride)
                outer = None if inner is None else quotient(extent, inner)
                if inner is None or outer is None:
                    raise Spill(source)
                raise Split(loop, outer, inner)
            high.append(0 if whole is None else whole)
            low.append(stride if whole is None else 0)
        above, rest = divide(index.offset, run.extent)
        ends = reach(self.extents, low, rest)
        if ends is None or not (nonnegative(ends[0]) and at_most(ends[1] + 1, run.extent)):
            raise Spill(source)
        return Index(tuple(high), above), Index(tuple(low), rest)

    def _unrolled(self, value: Value, term: terms.Reduce, indices: Indices) -> int:
        # A sum starts from zero, as eager's does, so that of negative zeros is positive.
        is_float_sum = term.operation == "add" and term.dtype.is_floating_point
        total = self._number(0.0, term.dtype) if is_float_sum else None
        inner = list(indices)
        for point in itertools.product(*(range(hint(term.operand.sizes[a])) for a in term.axes)):
            for axis, position in zip(term.axes, point):
                inner[axis] = self.zero.shifted(position)
            item = self.element(value.operands[0], tuple(inner))
            total = item if total is None else self._emit(term.operation, term.dtype, (total, item))
        assert total is not None
        return total

    def _subscript(self, index: Value, size: Size, trusted: bool, indices: Indices) -> Index:
        """An index of a gather. A computed one is clamped: its check is a task of its own."""
        if trusted or isinstance(index.term, terms.Iota):
            affine = self._affine(index, indices)
            if affine is not None:
                return affine
        number = self.element(index, indices)
        number = self._emit("maximum", torch.int64, (number, self._number(0, torch.int64)))
        number = self._emit("minimum", torch.int64, (number, self._number(size - 1, torch.int64)))
        return Index(self.zero.strides, 0, ((number, 1),))

    def _affine(self, value: Value, indices: Indices) -> Index | None:
        term, indices = value.term, self._aligned(value, indices)
        if isinstance(term, terms.Iota):
            return indices[term.axis]
        if isinstance(term, terms.Number):
            is_size = type(term.value) in (int, Expression)
            return self.zero.shifted(term.value) if is_size else None
        if isinstance(term, terms.Arrange):
            return self._affine(value.operands[0], self._arranged(term, indices))
        if not isinstance(term, terms.Map) or term.operation not in ("add", "sub", "mul"):
            return None
        left, right = (self._affine(operand, indices) for operand in value.operands)
        if left is None or right is None:
            return None
        loops = len(self.extents)
        if term.operation != "mul":
            return combine([(left, 1), (right, 1 if term.operation == "add" else -1)], 0, loops)
        for index, factor in (left, right), (right, left):
            if factor.strides == self.zero.strides and not factor.computed:
                return combine([(index, factor.offset)], 0, loops)
        return None

    def _concatenated(self, value: Value, axis: int, indices: Indices) -> int:
        index = indices[axis]
        ends = None if index.computed else reach(self.extents, index.strides, index.offset)
        if ends is None:
            raise Spill(value)
        start: Size = 0
        for operand in value.operands:
            stop = start + operand.term.sizes[axis]
            if operand is value.operands[-1] or at_most(ends[1] + 1, stop):
                inner = (*indices[:axis], index.shifted(-start), *indices[axis + 1 :])
                return self.element(operand, inner)
            if not at_most(stop, ends[0]):
                raise self._cut(value, index, stop)
            start = stop
        raise AssertionError("a concatenation has operands")

    def _cut(self, value: Value, index: Index, boundary: Size) -> Exception:
        loop = max(range(len(self.extents)), key=lambda k: hint(index.strides[k]), default=None)
        if loop is not None and at_most(1, index.strides[loop]):
            trips = quotient(boundary - index.offset, index.strides[loop])
            if trips is not None and at_most(1, trips) and at_most(trips + 1, self.extents[loop]):
                return Cut(loop, trips, value)
        return Spill(value)
