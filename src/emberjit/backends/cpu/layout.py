"""How a kernel's work is divided into vectors, and into the units that threads share out."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from emberjit.backends.cpu import integers, transposes
from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.instructions import Arguments
from emberjit.backends.cpu.integers import Integer
from emberjit.ir import terms
from emberjit.ir.loops import Extent, Kernel, Pass

# The cost, summed over elements, that repays compiling loops four times as wide.
LONG_WORK = 1 << 22
TILE = 2048  # elements

_COSTS = dict.fromkeys(terms.APPROXIMATE, 16) | {"div": 3, "sqrt": 4, "constant": 0, "store": 2}


def cost_of(one: Pass) -> int:
    return sum(_COSTS.get(instruction.operation, 1) for instruction in one.instructions)


def _fixed_work(kernel: Kernel) -> int:
    """The cost of all elements, without the loops whose extents vary."""

    def trips(extents: tuple[Extent, ...]) -> int:
        return math.prod(extent for extent in extents if isinstance(extent, int))

    return trips(kernel.rows) * sum(trips(one.extents) * cost_of(one) for one in kernel.passes)


class Layout:
    """`counts` has the number of units along each row loop."""

    def __init__(self, f: Function, kernel: Kernel, arguments: Arguments) -> None:
        self.f, self.kernel, self.arguments = f, kernel, arguments
        self.rows = [arguments[extent] for extent in kernel.rows]
        self.is_long = _fixed_work(kernel) >= LONG_WORK
        self.partner = transposes.partner_loop(kernel)
        self.tile = 1
        self.counts = list(self.rows)
        if kernel.across:
            length = 1
            for one in kernel.passes:
                for extent in one.extents:
                    length *= extent if isinstance(extent, int) else TILE
            wide, _ = self.widths(kernel.passes, self.rows[-1])
            self.tile = max(1, TILE // (length * wide)) * wide
            if self.partner is not None:
                self.tile = max(wide, transposes.WIDTH)
                rounded = integers.add(f, self.rows[self.partner], transposes.HEIGHT - 1)
                self.counts[self.partner] = integers.divide(f, rounded, transposes.HEIGHT)
            rounded = integers.add(f, self.rows[-1], self.tile - 1)
            self.counts[-1] = integers.divide(f, rounded, self.tile)

    def units(self) -> Integer:
        return self._product(self.counts)

    def cost_of_unit(self) -> Integer:
        total: Integer = 0
        for one in self.kernel.passes:
            trips = self._product(self.arguments[extent] for extent in one.extents)
            total = integers.add(self.f, total, integers.multiply(self.f, trips, cost_of(one)))
        if self.kernel.across:
            total = integers.multiply(
                self.f, total, integers.least(self.f, self.tile, self.rows[-1])
            )
        if self.partner is not None:
            height = integers.least(self.f, transposes.HEIGHT, self.rows[self.partner])
            total = integers.multiply(self.f, total, height)
        return integers.add(self.f, total, 1)

    def widths(self, passes: Iterable[Pass], extent: Integer) -> tuple[int, int]:
        """The lanes of a loop's main part, and of its remainder."""
        passes = list(passes)
        steps = [step for one in passes for step in one.instructions]
        floats = [step.dtype.itemsize for step in steps if step.dtype.is_floating_point]
        moved = [step.dtype.itemsize for step in steps if step.operation in ("load", "store")]
        size = max(4, min(floats or moved or [8]))
        lanes = self.f.target.vector_bytes // size
        cost = sum(map(cost_of, passes))
        unroll = 1
        if self.kernel.large and cost < 200:
            reduces = any(step.operation == "reduce" for step in steps)
            unroll = 4 if reduces and cost < 12 and isinstance(extent, int) else 2
        if self.is_long and cost < 400 and self.f.target.vector_registers >= 32:
            unroll = 4
        if isinstance(extent, int):
            while unroll > 1 and extent % (unroll * lanes) >= lanes and extent < 32 * lanes:
                unroll //= 2
            while lanes > 2 and extent <= lanes // 2:
                lanes, unroll = lanes // 2, 1
        return unroll * lanes, lanes

    def _product(self, factors: Iterable[Integer]) -> Integer:
        one: Integer = 1
        return functools.reduce(functools.partial(integers.multiply, self.f), factors, one)
