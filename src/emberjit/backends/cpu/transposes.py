"""Large pointwise kernels that read an operand across its rows.

Such a kernel works in blocks of its last loop and of a *partner* loop, along which that operand's
neighbours lie. The operand's block is first copied to the stack, transposed in registers, so each
of its cache lines is read once and whole.
"""

from __future__ import annotations

import functools

import torch

from emberjit.backends.cpu import accesses, integers
from emberjit.backends.cpu.accesses import Lanes, Spot, first_lanes, shuffled
from emberjit.backends.cpu.instructions import Body
from emberjit.backends.cpu.integers import Integer
from emberjit.backends.cpu.registers import Register, memory_type
from emberjit.ir.loops import Kernel, Position

HEIGHT, WIDTH = 32, 64  # of a block: trips of the partner loop, and of the last
MOST_STAGED = 4  # operands, for the sake of the stack and of the time to compile

Span = tuple[Integer, Integer]


def partner_loop(kernel: Kernel) -> int | None:
    if not (kernel.large and kernel.across) or any(one.extents for one in kernel.passes):
        return None
    for one in kernel.passes:
        for operation, _, _, place in one.instructions:
            if operation in ("load", "store") and _is_far(place) and 1 in place.strides:
                return int(place.strides.index(1))
    return None


def _is_far(place: Position) -> bool:
    return not isinstance(place.strides[-1], int) or place.strides[-1] >= 16


def stage(body: Body, kernel: Kernel, partner: int, down: Span, across: Span, width: int) -> None:
    """Copy the block that the body's other counters give, and have its loads read the copies."""
    if any(isinstance(size, int) and size < 8 for size in (kernel.rows[partner], kernel.rows[-1])):
        return
    written = {one.detail.base for one in body.instructions if one.operation == "store"}
    loads = [
        number
        for number, (operation, dtype, operands, place) in enumerate(body.instructions)
        if operation == "load" and not operands and dtype.itemsize > 1
        if _is_far(place) and place.strides[partner] == 1 and place.base not in written
    ]
    for number in loads[:MOST_STAGED]:
        _, dtype, _, place = body.instructions[number]
        copy = _Copy(body, dtype, partner, (down[0], across[0]), width)
        copy.fill(place, down, across)
        body.staged[number] = copy.current


class _Copy:
    def __init__(
        self, body: Body, dtype: torch.dtype, partner: int, corner: Span, width: int
    ) -> None:
        self.body, self.dtype, self.corner, self.width = body, dtype, corner, width
        self.loops = partner, body.rows - 1
        self.start = body.f.alloca(memory_type(dtype), HEIGHT * width)

    def current(self) -> Spot:
        partner, last = self.loops
        return self._at(self.body.counters[partner], self.body.counters[last])

    def fill(self, place: Position, down: Span, across: Span) -> None:
        """In squares. Past the operand's last row, that row is read again."""
        body, f = self.body, self.body.f
        side = f.target.vector_bytes // max(4, self.dtype.itemsize)
        last = integers.subtract(f, across[1], 1)
        with f.loop(*across, side) as columns, f.loop(*down, side) as rows:

            def loaded(is_whole: bool) -> list[str]:
                lanes, names = Lanes(side) if is_whole else first_lanes(f, side, rest), []
                for step in range(side):
                    column = integers.least(f, integers.add(f, columns.index, step), last)
                    body.counters.update(zip(self.loops, (rows.index, column)))
                    spot = Spot(body.spot(place, self.dtype).pointer, 1)
                    names.append(accesses.load(f, self.dtype, lanes, spot).name)
                return names

            rest = integers.subtract(f, down[1], rows.index)
            is_whole = f.emit(f"icmp sge i64 {rest}, {side}")
            arms = functools.partial(loaded, True), functools.partial(loaded, False)
            names = f.if_else(is_whole, *arms, [memory_type(self.dtype, side)] * side)
            square = _transposed([Register(f, self.dtype, side, name) for name in names])
            for step, vector in enumerate(square):
                spot = self._at(integers.add(f, rows.index, step), columns.index)
                accesses.store(vector, Lanes(side), spot)

    def _at(self, row: Integer, column: Integer) -> Spot:
        f = self.body.f
        row, column = (integers.subtract(f, *pair) for pair in zip((row, column), self.corner))
        offset = integers.add(f, integers.multiply(f, row, self.width), column)
        element = memory_type(self.dtype)
        return Spot(f.emit(f"getelementptr {element}, ptr {self.start}, i64 {offset}"), 1)


def _transposed(square: list[Register]) -> list[Register]:
    """Each round exchanges one bit of a vector's number with that bit of a lane's."""
    side, bit = len(square), 1
    while bit < side:
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [lane + bit for lane in low]
        square = [
            shuffled(square[k & ~bit], square[k | bit], high if k & bit else low)
            for k in range(side)
        ]
        bit *= 2
    return square
