"""Tiles of the target whose sums stay in registers: each step of the sum loads a few vectors of a
row of the right operand, and multiplies them by one element from each of a few rows of the left.

A *strip* is the tiles of some rows. Its left operand may have any strides, and stays in the first
level of cache while the right operand's *panels*, each as wide as a tile, go by.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.products.copies import add, copy
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Count,
    Matrix,
    call,
    counting,
    even_size,
    from_table,
    integer,
    lanes_of,
    least,
    no_addend,
    pieces,
    pointer_to,
    prefetch,
    rounded_up,
    routine,
    zeros,
)
from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.target import Target

RUN = 256  # the longest run of additions, which keeps sums accurate
FAR_APART = 512  # floats between the columns of a strip whose lines evict each other


def height_of(target: Target) -> int:
    return 8 if target.vector_registers == 32 else 6


def width_of(target: Target) -> int:
    """The columns of a full tile, whose sums take three quarters of the registers."""
    return _most_vectors(target) * lanes_of(target)


def _most_vectors(target: Target) -> int:
    return 3 if target.vector_registers == 32 else 2


class Panels(NamedTuple):
    """A right operand of floats, which can be read in whole vectors. The sum goes in runs.

    The first three steps are in floats: between rows, between panels and between runs. If the rows
    are not evenly spaced, `down` is the address of their offsets within a run, as int32 in bytes.
    """

    address: Register
    down: Count
    spacing: Count
    leap: Count
    width: Count
    run: Count

    @staticmethod
    def packed(address: Register, depth: Register, columns: Register) -> Panels:
        """Panels without gaps, which take `room` floats."""
        width = Panels.width_for(columns)
        run = even_size(depth, RUN, 1)
        return Panels(address, width, width * depth, width * run, width, run)

    @staticmethod
    def room(depth: Register, columns: Register) -> Register:
        return rounded_up(columns, width_of(depth.function.target)) * depth

    @staticmethod
    def width_for(columns: Register) -> Register:
        target = columns.function.target
        return even_size(columns, width_of(target), lanes_of(target))

    def fill(self, source: Matrix, depth: Register, columns: Register) -> None:
        with counting(depth.function, 0, columns, self.width) as column:
            panel = Matrix(self.address + column * depth * 4, self.width)
            copy(panel, source.at(0, column), depth, least(columns - column, self.width))


class Ahead(NamedTuple):
    """What a strip fetches into the cache, in bytes: the pace is for each step of a tile's sum,
    and the shift is from each tile's start to the next one's."""

    address: Register
    pace: Count = 0
    shift: Count = 0

    @staticmethod
    def along(address: Register, size: Register, panels: Panels, tiles: Register) -> Ahead:
        """Adjacent bytes, in the course of so many tiles."""
        shift = pieces(size, tiles)
        return Ahead(address, pieces(shift, panels.run), shift)


def tiles_in(panels: Panels, depth: Register, columns: Register) -> Register:
    """Of one strip."""
    return pieces(columns, panels.width) * pieces(depth, panels.run)


class Strips:
    """The routines of one kernel. Only with `low` tiles are a few rows quicker than many."""

    def __init__(
        self, module: Module, dtype: torch.dtype, *, low: bool = False, uneven: bool = False
    ) -> None:
        self.module, self.dtype, self.uneven = module, dtype, uneven
        self.height = height_of(module.target)
        self.heights = (self.height // 2, self.height)[not low :]
        self.names = [
            self._emit_tile(height, vectors + 1)
            for height in self.heights
            for vectors in range(_most_vectors(module.target))
        ]
        self._emit_strip()

    def multiply(
        self,
        target: Matrix,
        left: Matrix,
        right: Panels,
        addend: Matrix,
        sizes: tuple[Count, Count, Count],
        ahead: Ahead | None = None,
    ) -> None:
        """A strip of so many rows, columns and terms. The addend may be the target."""
        arguments = *target[:2], *left[:3], *addend[:3], *sizes, *right
        call(target.address.function, "@product.strip", *arguments, *ahead or Ahead(right.address))

    def _emit_strip(self) -> None:
        f, values = routine(self.module, "product.strip", 20)
        target, left = (
            Matrix(values[0], values[1]),
            Matrix(values[2], values[3], values[4], self.dtype),
        )
        addend, (rows, columns, depth) = Matrix(values[5], values[6], values[7]), values[8:11]
        right, ahead = Panels(*values[11:17]), Ahead(*values[17:])
        lanes, vectors = lanes_of(f.target), _most_vectors(f.target)
        is_high = rows.compare("sgt", self.heights[0])
        variant = integer(f, -1).replace(is_high, (len(self.heights) - 1) * vectors - 1)
        edge = Matrix.on_stack(f, self.height * width_of(f.target), width_of(f.target))
        room = Matrix.on_stack(f, RUN * max(lanes, 8), 0)

        with f.loop(0, depth.name, values[16].name, _carried(right.address, ahead.address)) as runs:
            start, (first_panel, first_fetched) = integer(f, runs.index), runs.values
            steps = least(depth - start, right.run)
            near = self._near(left.at(0, start), room, (rows, columns, steps))
            earlier = addend.unless(start.compare("ne", 0), target)
            carried = [("i64", first_panel), ("i64", first_fetched)]
            with f.loop(0, columns.name, values[15].name, carried) as panels:
                column, panel, fetched = (integer(f, x) for x in (panels.index, *panels.values))
                count = least(columns - column, right.width)
                tile = from_table(variant + pieces(count, lanes), "product.tiles", self.names)
                is_edge = (count & lanes - 1).compare("ne", 0)
                into = target.at(0, column).unless(is_edge, edge)
                more = earlier.at(0, column).unless(is_edge, no_addend(f))
                factors = *near[:3], panel, right.down
                call(f, tile, *into[:2], *factors, *more[:2], rows, steps, fetched, ahead.pace)
                with f.when(is_edge.name):
                    add(target.at(0, column), edge, earlier.at(0, column), rows, count)
                panels.carry((panel + values[13] * 4).name, (fetched + ahead.shift).name)
            runs.carry((integer(f, first_panel) + values[14] * 4).name, panels.results[1])

    def _near(self, left: Matrix, room: Matrix, sizes: tuple[Register, ...]) -> Matrix:
        """A copy of the strip's left operand if that is not of floats, or if a copy pays."""
        f, (rows, columns, steps) = room.address.function, sizes
        height = max(lanes_of(f.target), 8)
        by_columns = Matrix(room.address, 1, height)
        is_flipped = left.flipped.has_adjacent_columns
        if self.dtype is torch.float32:
            pays = is_flipped & integer(f, left.across).compare("sge", FAR_APART)
            pays &= columns.compare("sgt", width_of(f.target))
            with f.when(pays.name):
                copy(by_columns.flipped, left.flipped, steps, rows)
            return left.unless(pays, by_columns)
        by_rows = Matrix(room.address, RUN)
        f.if_else(
            is_flipped.name,
            lambda: copy(by_columns.flipped, left.flipped, steps, rows),
            lambda: copy(by_rows, left, rows, steps),
        )
        return by_rows.unless(is_flipped, by_columns)

    def _emit_tile(self, height: int, vectors: int) -> str:
        """With too few rows, it does the last one again."""
        f, values = routine(self.module, f"product.tile{height}x{vectors}", 13)
        target, left = Matrix(values[0], values[1]), Matrix(values[2], values[3], values[4])
        right, addend = Matrix(values[5], values[6]), Matrix(values[7], values[8])
        count, depth, ahead, pace = values[9:]
        lanes = lanes_of(f.target)
        rows: list[Count] = [0, *(least(count - 1, row) for row in range(1, height))]
        columns = range(0, vectors * lanes, lanes)
        with counting(f, 0, count) as counted:
            for column in range(0, vectors * lanes, LINE):
                prefetch(target.at(counted, column).address, near=True)

        lefts, zero = [left.at(row, 0) for row in rows], zeros(f, lanes)
        with f.loop(0, depth.name, carried=[(zero.type, zero.name)] * (height * vectors)) as loop:
            step, sums = integer(f, loop.index), iter(loop.values)
            prefetch(ahead + step * pace)
            line = right.at(step, 0)
            if self.uneven:
                offset = f.emit(f"load i32, ptr {pointer_to(values[6] + step * 4)}")
                line = Matrix(values[5] + integer(f, f.emit(f"zext i32 {offset} to i64")), 0)
            factors = [line.at(0, column).load(lanes) for column in columns]
            following = []
            for one in lefts:
                element = one.at(0, step).broadcast(lanes)
                following += [element.multiply_add(x, zero.named(next(sums))) for x in factors]
            loop.carry(*(one.name for one in following))

        # The addend may be the target, and a row may come twice, so all loads precede the stores.
        added = [addend.at(row, 0).at(0, column).load(lanes) for row in rows for column in columns]
        totals = iter([zero.named(total) + more for total, more in zip(loop.results, added)])
        for row in rows:
            line = target.at(row, 0)
            for column in columns:
                line.at(0, column).store(next(totals))
        return f.name


def _carried(*values: Register) -> list[tuple[str, str]]:
    return [(value.type, value.name) for value in values]
