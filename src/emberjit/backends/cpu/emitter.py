"""A kernel's loops in LLVM IR, as `void name(ptr block)`.

One loop runs in the lanes of vectors. *Along* rows, it is the last loop of each pass, and a
reduction ends by combining its lanes. *Across* rows, it is the last row loop, and each lane does a
whole row of its own; pointwise kernels are of this kind. A loop's remainder is one masked vector,
so every element goes through the same arithmetic wherever it lies.

Hot loops use vectors of two or four times the machine's width, which LLVM splits: that unrolls
the loop and gives reductions independent accumulators. A long sum of floats runs in short blocks,
whose results are added up with twice the digits.

Threads share out *units*: whole rows, or tiles of the last row loop. No reduction spans two units,
so results do not depend on the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from emberjit.backends.cpu import integers, threads, transposes
from emberjit.backends.cpu.accesses import SCALAR, Lanes, first_lanes
from emberjit.backends.cpu.accumulators import Accumulators, State, carried, carry, renamed
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.instructions import Arguments, Body
from emberjit.backends.cpu.integers import Integer
from emberjit.backends.cpu.layout import Layout, cost_of
from emberjit.backends.cpu.prefetching import streams_to_prefetch
from emberjit.ir.loops import Kernel

PARALLEL_WORK = 1 << 18  # the cost, summed over elements, that is worth waking other threads for
BLOCK = 16  # steps of a float sum between two visits to its precise total


def emit_kernel(module: Module, name: str, kernel: Kernel) -> None:
    entry = module.function(name, "void", [("ptr", "%block")])
    layout = Layout(entry, kernel, Arguments(entry, kernel))
    units, cost = layout.units(), layout.cost_of_unit()
    is_small = isinstance(units, int) and isinstance(cost, int) and units * cost <= PARALLEL_WORK
    if is_small or units == 1:
        _Emitter(entry, kernel).emit(0, units)
        return
    part = threads.range_function(module, f"{name}.part")
    _Emitter(part, kernel).emit("%begin", "%end")
    grain = integers.add(entry, integers.divide(entry, PARALLEL_WORK, cost), 1)
    threads.parallel_for(entry, part.name, 0, units, grain, "%block")


class _Emitter:
    def __init__(self, f: Function, kernel: Kernel) -> None:
        self.f, self.kernel = f, kernel
        self.body = Body(f, kernel)
        self.layout = Layout(f, kernel, self.body.arguments)
        self.rows = len(kernel.rows)
        costs = [cost_of(one) if one.extents else 0 for one in kernel.passes]
        self.busiest = costs.index(max(costs))
        self.streams = streams_to_prefetch(kernel, self.busiest)

    def emit(self, begin: Integer, end: Integer) -> None:
        whole = self._across if self.kernel.across else self._along
        unit = whole if self.layout.partner is None else self._in_block
        self.body.first_row = self._coordinates(begin)
        if (begin, end) == (0, 1):
            unit(self._coordinates(0))
            return
        with self.f.loop(begin, end) as loop:
            unit(self._coordinates(loop.index))

    def _coordinates(self, unit: Integer) -> dict[int, Integer]:
        f, counts = self.f, self.layout.counts
        found: dict[int, Integer] = dict.fromkeys(range(self.rows), 0)
        loops = [loop for loop in found if counts[loop] != 1]
        for loop in reversed(loops[1:]):
            outer = integers.divide(f, unit, counts[loop])
            found[loop] = integers.subtract(f, unit, integers.multiply(f, outer, counts[loop]))
            unit = outer
        return found | dict.fromkeys(loops[:1], unit)

    def _along(self, row: dict[int, Integer]) -> None:
        body = self.body
        body.counters = row
        for number, one in enumerate(self.kernel.passes):
            body.axis, body.lanes = -1, SCALAR
            body.emit_outside(number, self.rows)
            if one.extents:
                body.axis = self.rows + len(one.extents) - 1
                wide, lanes = self.layout.widths([one], body.arguments[one.extents[-1]])
                totals = Accumulators(body, number)
                totals.finish(totals.narrow(self._nest(number, totals, wide, lanes), 1))

    def _across(self, tile: dict[int, Integer]) -> None:
        body, axis = self.body, self.rows - 1
        body.counters, body.axis, body.lanes = dict(tile), axis, SCALAR
        for number in range(len(self.kernel.passes)):
            body.emit_outside(number, axis)

        def rows(state: State) -> State:
            count = body.lanes.width
            for number, one in enumerate(self.kernel.passes):
                body.emit_level(number, axis)
                if one.extents:
                    totals = Accumulators(body, number)
                    totals.finish(self._nest(number, totals, count, count))
            return state

        extent, (start, stop) = self.layout.rows[-1], self._part(tile, axis, self.layout.tile)
        wide, lanes = self.layout.widths(self.kernel.passes, extent)
        self._sweep(start, stop, extent, (wide, lanes), [], rows, lambda state: state)

    def _in_block(self, block: dict[int, Integer]) -> None:
        """Some trips of the partner loop, each over the same tile."""
        partner = self.layout.partner
        assert partner is not None
        down = self._part(block, partner, transposes.HEIGHT)
        across = self._part(block, self.rows - 1, self.layout.tile)
        self.body.counters = dict(block)
        transposes.stage(self.body, self.kernel, partner, down, across, self.layout.tile)
        with self.f.loop(*down) as loop:
            self._across(block | {partner: loop.index})

    def _part(self, unit: dict[int, Integer], loop: int, trips: int) -> tuple[Integer, Integer]:
        start = integers.multiply(self.f, unit[loop], trips)
        stop = integers.add(self.f, start, trips)
        return start, integers.least(self.f, stop, self.layout.rows[loop])

    def _nest(self, number: int, totals: Accumulators, wide: int, lanes: int) -> State:
        """The loops of a pass. Returns its reductions, in `lanes` lanes."""
        f, body, one = self.f, self.body, self.kernel.passes[number]
        extents = [body.arguments[extent] for extent in one.extents]
        if one.limit is not None:
            done = integers.multiply(f, body.counters[0], extents[0])
            rest = integers.subtract(f, body.arguments[one.limit], done)
            extents[0] = integers.least(f, extents[0], rest)
        last = self.rows + len(extents) - 1
        block = BLOCK * (wide if body.axis == last else 1)
        is_short = len(extents) == 1 and isinstance(extents[0], int) and extents[0] <= block
        in_blocks = totals.has_float_sum and not is_short
        merge = totals.merge_precise if in_blocks else totals.merge

        def step(state: State) -> State:
            if number == self.busiest and body.lanes.mask is None:
                for stream in self.streams:
                    body.prefetch(*stream)
            body.emit_level(number, last)
            return totals.step(state)

        def run(start: Integer, stop: Integer) -> State:
            if body.axis != last:
                return self._count(last, start, stop, 1, totals.start(lanes), step)
            narrow = functools.partial(totals.narrow, lanes=lanes)
            first = totals.start(wide)
            return self._sweep(start, stop, extents[-1], (wide, lanes), first, step, narrow)

        def one_block(state: State) -> State:
            start = body.counters[last]
            stop = integers.least(f, integers.add(f, start, block), extents[-1])
            return merge(state, run(start, stop))

        def loops(loop: int, state: State) -> State:
            if loop < last:

                def inside(state: State) -> State:
                    body.emit_level(number, loop)
                    return loops(loop + 1, state)

                return self._count(loop, 0, extents[loop - self.rows], 1, state, inside)
            if in_blocks and not (isinstance(extents[-1], int) and extents[-1] <= block):
                return self._count(last, 0, extents[-1], block, state, one_block)
            return merge(state, run(0, extents[-1]))

        if in_blocks:
            return totals.settle(loops(self.rows, totals.start_precise(lanes)))
        return run(0, extents[0]) if len(extents) == 1 else loops(self.rows, totals.start(lanes))

    def _count(
        self,
        loop: int,
        start: Integer,
        stop: Integer,
        step: int,
        state: State,
        inside: Callable[[State], State],
    ) -> State:
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            self.body.counters[loop] = start
            return inside(state) if start < stop else state
        with self.f.loop(start, stop, step, carried(state)) as counted:
            self.body.counters[loop] = counted.index
            carry(counted, inside(renamed(state, counted.values)))
        return renamed(state, counted.results)

    def _sweep(
        self,
        start: Integer,
        stop: Integer,
        extent: Integer,
        widths: tuple[int, int],
        state: State,
        inside: Callable[[State], State],
        narrow: Callable[[State], State],
    ) -> State:
        """The vector loop over a part of `extent` that starts at a multiple of the wider width."""
        f, body, axis = self.f, self.body, self.body.axis
        wide, lanes = widths
        middle = stop
        if not (isinstance(extent, int) and extent % wide == 0):
            middle = integers.multiply(f, integers.divide(f, stop, wide), wide)
        body.lanes = Lanes(wide)
        state = narrow(self._count(axis, start, middle, wide, state, inside))

        def masked(state: State) -> State:
            if isinstance(extent, int) and extent % lanes == 0:
                body.lanes = Lanes(lanes)
            elif isinstance(extent, int) and extent % wide < lanes:
                body.lanes = first_lanes(f, lanes, extent % wide)
            else:
                body.lanes = first_lanes(f, lanes, integers.subtract(f, stop, body.counters[axis]))
            return inside(state)

        return state if middle == stop else self._count(axis, middle, stop, lanes, state, masked)
