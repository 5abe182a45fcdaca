"""The tasks of a graph: loops around every value that is stored, spilled or checked."""

from __future__ import annotations

from typing import NamedTuple

from emberjit.compiler.dataflow import Check, Dataflow, Value, Version
from emberjit.compiler.evaluation import Cut, Evaluation, Spill, Split
from emberjit.compiler.indices import Index, combine, counter
from emberjit.compiler.products import product_tasks
from emberjit.compiler.storage import is_unrolled, natural_order, spill
from emberjit.compiler.tasks import Access, Place, Task
from emberjit.compiler.windows import memory_order
from emberjit.ir import terms
from emberjit.ir.sizes import Size

MAX_PIECES = 6  # of one task, for the sake of concatenations that it inlines


class _Domain(NamedTuple):
    """Loops, of which the first `kept` are not reduced, and each axis's index in their terms."""

    extents: tuple[Size, ...]
    kept: int
    indices: tuple[Index, ...]

    def split(self, loop: int, outer: Size, inner: Size) -> _Domain:
        extents = (*self.extents[:loop], outer, inner, *self.extents[loop + 1 :])
        indices = tuple(index.split(loop, inner) for index in self.indices)
        return _Domain(extents, self.kept + (loop < self.kept), indices)

    def part(self, loop: int, start: Size, trips: Size) -> _Domain:
        extents = (*self.extents[:loop], trips, *self.extents[loop + 1 :])
        indices = tuple(index.shifted(index.strides[loop] * start) for index in self.indices)
        return _Domain(extents, self.kept, indices)


def make_tasks(flow: Dataflow) -> list[Task]:
    """In program order."""
    maker = _Maker()
    for event in flow.events:
        if isinstance(event, Value):
            if event.place is not None:
                maker.fill(event)
        elif isinstance(event, Check):
            maker.tasks += maker.loops(event.value, None, event.position)
        elif isinstance(event, Version) and event.stored:
            maker.store(event)
    return sorted(maker.tasks, key=lambda task: task.position)


class _Maker:
    def __init__(self) -> None:
        self.tasks: list[Task] = []

    def fill(self, value: Value) -> None:
        tasks = self.loops(value, value.place, value.position)
        self.tasks += tasks

    def spill(self, value: Value) -> None:
        assert value.place is None
        spill(value)
        self.fill(value)

    def store(self, version: Version) -> None:
        view, value = version.view, version.value
        assert view is not None and value is not None
        place = Place(version.buffer, view.strides, view.offset)
        tasks = self.loops(value, place, version.position)
        if any(_reads_what_it_overwrites(task) for task in tasks):
            self.spill(value)
            tasks = self.loops(value, place, version.position)
        self.tasks += tasks

    def loops(self, value: Value, place: Place | None, position: int) -> list[Task]:
        """Tasks that put a value in a place, or with no place, check it."""
        term = value.term
        is_computed = value.place is None or value.place is place
        if isinstance(term, terms.Contraction) and is_computed and place is not None:
            return product_tasks(value, place, position)
        if isinstance(term, terms.Concatenate) and is_computed and place is not None:
            parts = self._side_by_side(value, term.axis, place, position)
            if parts is not None:
                return parts
        while True:
            try:
                return self._pieces(value, place, position)
            except Spill as request:
                self.spill(request.value)

    def _side_by_side(
        self, value: Value, axis: int, place: Place, position: int
    ) -> list[Task] | None:
        sizes = value.term.sizes
        for operand in value.operands:
            own = operand.term.sizes
            if (*own[:axis], sizes[axis], *own[axis + 1 :]) != sizes:
                return None
        tasks: list[Task] = []
        for operand in value.operands:
            tasks += self.loops(operand, place, position)
            passed = operand.term.sizes[axis] * place.strides[axis]
            place = place._replace(offset=place.offset + passed)
        for task in tasks:
            task.calls.append(value.call)
        return tasks

    def _pieces(self, value: Value, place: Place | None, position: int) -> list[Task]:
        term = value.term
        is_own = place is not None and value.place is place
        reduces = term if is_own and isinstance(term, terms.Reduce) else None
        if reduces is not None and is_unrolled(reduces):
            reduces = None
        tasks: list[Task] = []
        waiting = [_domain(value, place, reduces)]
        while waiting:
            domain = waiting.pop()
            evaluation = Evaluation(domain.extents)
            try:
                if reduces is not None:
                    result = evaluation.element(value.operands[0], domain.indices)
                elif is_own:
                    result = evaluation.compute(value, domain.indices)
                else:
                    result = evaluation.element(value, domain.indices)
            except Split as split:
                waiting.append(domain.split(split.loop, split.outer, split.inner))
                continue
            except Cut as cut:
                is_dear = cut.loop >= domain.kept or len(tasks) + len(waiting) + 2 > MAX_PIECES
                if is_dear and cut.value.place is None:
                    raise Spill(cut.value) from None
                rest = domain.extents[cut.loop] - cut.trips
                waiting.append(domain.part(cut.loop, cut.trips, rest))
                waiting.append(domain.part(cut.loop, 0, cut.trips))
                continue
            evaluation.calls.setdefault(value.call, value.position)
            task = Task(
                position,
                sorted(evaluation.calls, key=evaluation.calls.__getitem__),
                domain.extents,
                (_target(value, place, domain), *evaluation.accesses),
                list(evaluation.instructions),
                result,
                domain.kept,
                None if reduces is None else reduces.operation,
            )
            tasks.append(task.merged())
        return tasks


def _domain(value: Value, place: Place | None, reduces: terms.Reduce | None) -> _Domain:
    sizes = value.term.sizes
    order = natural_order(value) if place is None else memory_order(sizes, place.strides)
    axes = [axis for axis in order if sizes[axis] != 1]
    kept = len(axes)
    if reduces is not None:
        sizes = reduces.operand.sizes
        axes += [axis for axis in natural_order(value.operands[0]) if axis in reduces.axes]
    loops = {axis: loop for loop, axis in enumerate(axes)}
    indices = tuple(counter(loops.get(axis, -1), len(axes)) for axis in range(len(sizes)))
    return _Domain(tuple(sizes[axis] for axis in axes), kept, indices)


def _target(value: Value, place: Place | None, domain: _Domain) -> Access:
    term, loops = value.term, len(domain.extents)
    if place is None:
        return Access(None, term.dtype, (0,) * loops, 0)
    strides = [0 if size == 1 else stride for size, stride in zip(term.sizes, place.strides)]
    index = combine(zip(domain.indices, strides), place.offset, loops)
    return Access(place.buffer, term.dtype, index.strides, index.offset)


def _reads_what_it_overwrites(task: Task) -> bool:
    """Reading the very element that is then written is the only harmless case."""
    target = task.target
    return any(one.buffer is target.buffer and one != target for one in task.accesses[1:])
