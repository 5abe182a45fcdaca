"""What the argument block holds, as `ir.products` lays it out, and how threads share the work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from emberjit.backends.cpu import threads
from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Count,
    Matrix,
    address_of,
    counting,
    integer,
    least,
    most,
    no_addend,
    pieces,
    pointer_to,
    quotient,
)
from emberjit.backends.cpu.registers import Register
from emberjit.ir import products as layout
from emberjit.ir.products import BATCH_LOOPS, COLUMNS, DEPTH, LOOPS, OPERAND_SLOTS, ROWS

PARALLEL_WORK = 1 << 17  # the multiplications that are worth giving to a thread
FETCH = 12  # multiplications that take as long as fetching an element of an operand
COLUMN_UNIT = LINE  # threads write no cache line of a dense target together
_WHOLE = 1 << 40  # a range from whose nearly equal parts threads tell their number and their count


class Problem:
    """One record, by default the first. Its epilogue's arguments start after `header` slots."""

    def __init__(
        self,
        f: Function,
        dtype: torch.dtype,
        header: int = layout.HEADER,
        address: Register | None = None,
    ) -> None:
        self.f, self.dtype, self.header = f, dtype, header
        self.address = address or address_of(f, "%block")
        self.rows, self.columns, self.depth = map(self.slot, (ROWS, COLUMNS, DEPTH))

    def slot(self, number: int) -> Register:
        pointer = pointer_to(self.address + 8 * number)
        return integer(self.f, self.f.emit(f"load i64, ptr {pointer}"))

    def batches(self) -> Register:
        total = self.slot(0)
        for loop in range(1, BATCH_LOOPS):
            total *= self.slot(loop)
        return total

    def counters(self, batch: Register) -> list[Register]:
        """Of the batch's loops."""
        found: list[Register] = []
        for loop in reversed(range(1, BATCH_LOOPS)):
            extent = self.slot(loop)
            found.insert(0, batch.binary("urem", extent))
            batch = quotient(batch, extent)
        return [batch, *found]

    def matrix(
        self,
        number: int,
        loops: tuple[int, int | None],
        counters: list[Register],
        dtype: torch.dtype = torch.float32,
    ) -> Matrix:
        """An operand along two loops, or along one and its adjacent elements."""
        first, (down, across) = LOOPS + number * OPERAND_SLOTS, loops
        offset = self.slot(first + 1)
        for loop, counter in enumerate(counters):
            offset += counter * self.slot(first + 2 + loop)
        step = 1 if across is None else self.slot(first + 2 + across)
        address = self.slot(first) + offset * dtype.itemsize
        return Matrix(address, self.slot(first + 2 + down), step, dtype)

    def left(self, counters: list[Register]) -> Matrix:
        return self.matrix(1, (ROWS, DEPTH), counters, self.dtype)

    def right(self, counters: list[Register]) -> Matrix:
        return self.matrix(2, (DEPTH, COLUMNS), counters, self.dtype)

    def piece(self, counters: list[Register], rows: Span, columns: Span) -> Piece:
        addend = self.matrix(3, (ROWS, None), counters)
        addend = addend.unless(addend.address.compare("eq", 0), no_addend(self.f))
        operands = self.matrix(0, (ROWS, None), counters), self.left(counters), self.right(counters)
        origin = integer(self.f, 0)
        whole = Piece(*operands, addend, self.rows, self.columns, self, counters, origin, origin)
        return whole.part(rows.start, rows.length, columns.start, columns.length)

    @contextmanager
    def siblings(self) -> Iterator[Problem]:
        """A loop over the records."""
        count, first = self.slot(layout.SIBLINGS), [("i64", self.address.name)]
        with self.f.loop(0, count.name, carried=first) as loop:
            sibling = Problem(self.f, self.dtype, self.header, integer(self.f, loop.values[0]))
            yield sibling
            loop.carry((sibling.address + sibling.slot(layout.LENGTH) * 8).name)


class Piece(NamedTuple):
    """Some rows and columns of one product of a batch, which start at `top` and `side`."""

    target: Matrix
    left: Matrix
    right: Matrix
    addend: Matrix
    rows: Register
    columns: Register
    problem: Problem
    counters: list[Register]
    top: Register
    side: Register

    def part(self, row: Count, rows: Count, column: Count, columns: Count) -> Piece:
        """At most that many, as far as this piece goes."""
        return Piece(
            self.target.at(row, column),
            self.left.at(row, 0),
            self.right.at(0, column),
            self.addend.at(row, column),
            least(self.rows - row, rows),
            least(self.columns - column, columns),
            self.problem,
            self.counters,
            self.top + row,
            self.side + column,
        )

    def finish(self) -> None:
        """Run the epilogue on sums that are complete, and still in the cache."""
        problem, f = self.problem, self.problem.f
        code = problem.slot(layout.EPILOGUE)
        with f.when(code.compare("ne", 0).name):
            block = pointer_to(problem.address + 8 * problem.header)
            corners = self.top, self.top + self.rows, self.side, self.side + self.columns
            arguments = ", ".join(one.typed for one in (*self.counters, *corners))
            f.do(f"call void {pointer_to(code)}(ptr {block}, {arguments})")


class Span(NamedTuple):
    start: Register
    length: Register


class Share(NamedTuple):
    """The `number`th of so many nearly equal shares."""

    number: Register
    parts: Register

    def of(self, total: Register, unit: Count = 1) -> Span:
        """It starts at a multiple of the unit, and may be empty."""
        units = pieces(total, unit)
        start, stop = (
            least(quotient(units * number, self.parts) * unit, total)
            for number in (self.number, self.number + 1)
        )
        return Span(start, stop - start)


def share_out(f: Function, work: Register) -> tuple[Function, Share]:
    """Have an entry run a new function on as many threads as its multiplications deserve."""
    part = threads.range_function(f.module, f"{f.name}.part")
    grain = pieces(integer(f, _WHOLE), most(quotient(work, PARALLEL_WORK), 1))
    threads.parallel_for(f, part.name, 0, _WHOLE, grain.name, "%block")
    begin = integer(part, "%begin")
    length = integer(part, "%end") - begin
    count = quotient((length >> 1) + _WHOLE, length)
    return part, Share(quotient(begin * count + _WHOLE // 2, _WHOLE), count)


def work_of(problem: Problem) -> Register:
    each = most(problem.rows, FETCH) * most(problem.columns, FETCH) * problem.depth
    return each * problem.batches() * problem.slot(layout.SIBLINGS)


@contextmanager
def rectangles(
    problem: Problem, share: Share, units: tuple[Count, Count]
) -> Iterator[tuple[list[Register], Span, Share]]:
    """A loop over a thread's part: the batch's counters, some rows, and its share of the columns.

    Few products are each cut into a grid, whose cells have the least to fetch and to compute.
    """
    f, batches = problem.f, problem.batches()
    is_even = batches.binary("urem", share.parts).compare("eq", 0)
    cells = share.parts.replace(is_even | batches.compare("sge", share.parts * 8), 1)
    with f.loop(1, (cells + 1).name, carried=[("i64", "1"), ("i64", str(1 << 62))]) as loop:
        slabs, best, lowest = (integer(f, name) for name in (loop.index, *loop.values))
        bands = quotient(cells, slabs)
        rows, columns = (
            least(pieces(pieces(total, unit), count) * unit, total) + FETCH
            for total, unit, count in zip((problem.rows, problem.columns), units, (slabs, bands))
        )
        cost = rows * columns
        # At a tie rows win, since the kernels around a product share out rows.
        is_better = (slabs * bands).compare("eq", cells) & cost.compare("sle", lowest)
        loop.carry(best.replace(is_better, slabs).name, lowest.replace(is_better, cost).name)
    slabs = integer(f, loop.results[0])
    bands, own = quotient(cells, slabs), share.of(batches * cells)
    with counting(f, own.start, own.start + own.length) as number:
        slab = quotient(number, bands)
        counters = problem.counters(quotient(slab, slabs))
        span = Share(slab.binary("urem", slabs), slabs).of(problem.rows, units[0])
        with f.when(span.length.compare("ne", 0).name):
            yield counters, span, Share(number.binary("urem", bands), bands)
