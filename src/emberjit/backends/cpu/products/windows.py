"""Copies the windows of an image into panels, which makes a convolution a product.

The matrix of windows has a row for each channel and place in a window. Places that lie under each
other mostly see the same elements, a few rows of windows later. So only a *plane* is copied for
each column of a window and each *phase* of its rows, and the matrix's rows overlap in the planes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from emberjit.backends.cpu import accesses
from emberjit.backends.cpu.accesses import Lanes, Spot, pick
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.products.copies import copy
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    address_of,
    counting,
    even_size,
    integer,
    lane_numbers,
    lanes_of,
    least,
    most,
    pieces,
    pointer_to,
    quotient,
    shuffle,
    spread,
)
from emberjit.backends.cpu.products.problems import Problem
from emberjit.backends.cpu.products.tiles import RUN, Panels, width_of
from emberjit.backends.cpu.registers import Register
from emberjit.ir.products import HEADER, MOST_TAPS, WindowAxis

ROOM = 64 << 10  # floats of planes that stay in the second level of cache
MOST_WINDOWS = 768  # that are copied at a time


class Windows:
    """At most `length` windows are copied at a time. If the image `is_wide`, they must be in one
    row of windows, and otherwise the planes hold whole rows."""

    def __init__(self, problem: Problem) -> None:
        f = self.f = problem.f
        slots = map(problem.slot, itertools.count(HEADER))
        self.channel_step = next(slots)
        self.down, self.across = _axis(slots), _axis(slots)
        down, across, width = self.down, self.across, width_of(f.target)
        self.taps: Register = down.taps * across.taps
        self.channels = quotient(problem.depth, self.taps)

        # A row of a window is the row `step` before it in the window `dilation` further down.
        phases = least(down.step, down.taps)
        length = quotient(integer(f, ROOM // width), self.channels * phases * across.taps)
        self.length = least(most(length, 2) * width, MOST_WINDOWS)
        self.is_wide = across.windows.compare("sgt", self.length)
        rows = (pieces(self.length, across.windows) + 1).replace(self.is_wide, 1)
        rows = least(rows, down.windows)
        halo = quotient(down.taps - 1, phases) * down.dilation
        overlaps = (phases * (rows + halo)).compare("slt", down.taps * rows)
        self.phases: Register = down.taps.replace(overlaps, phases)
        self.halo: Register = halo.replace(~overlaps, 0)
        self.pitch: Register = across.windows.replace(self.is_wide, self.length)
        # With an odd number of lines, planes start in different sets of the cache.
        self.plane = (pieces((rows + self.halo) * self.pitch + LINE, LINE) | 1) * LINE
        self.planes: Register = self.phases * across.taps
        self.room = self.channels * self.planes * self.plane
        self.run = even_size(self.channels, most(quotient(integer(f, RUN), self.taps), 1), 1)
        self.offsets = address_of(f, f.alloca("i32", max(RUN, MOST_TAPS)))
        self._fill_offsets()

    def _fill_offsets(self) -> None:
        f, down, across = self.f, self.down, self.across
        with counting(f, 0, down.taps) as i:
            lower = quotient(i, self.phases) * down.dilation * self.pitch
            first = i.binary("urem", self.phases) * across.taps
            with counting(f, 0, across.taps) as j, counting(f, 0, self.run) as channel:
                offset = ((channel * self.planes + first + j) * self.plane + lower) * 4
                slot = self.offsets + (channel * self.taps + i * across.taps + j) * 4
                f.do(f"store {convert(offset, torch.int32).typed}, ptr {pointer_to(slot)}")

    def panels(self, room: Register, image: Register, first: Register, count: Register) -> Panels:
        """Copy some windows."""
        top = quotient(first, self.across.windows)
        skipped = first - top * self.across.windows
        rows = pieces(skipped + count, self.across.windows) + self.halo
        side = skipped.replace(~self.is_wide, 0)
        columns = self.pitch.replace(self.is_wide, count)
        self._copy(room, Matrix(image, self.channel_step), (top, rows), (side, columns))
        width, leap = Panels.width_for(count), self.run * self.planes * self.plane
        start = room + (skipped - side) * 4
        return Panels(start, self.offsets, width, leap, width, self.run * self.taps)

    def extract(self, target: Matrix, panels: Panels, first: Register, count: Register) -> None:
        """Make rows of the target from a few of the panels' columns."""
        f = self.f
        with counting(f, 0, self.channels, self.run) as channel:
            run = panels.address + (channel * self.planes * self.plane + first) * 4
            with counting(f, 0, least(self.channels - channel, self.run) * self.taps) as step:
                offset = f.emit(f"load i32, ptr {pointer_to(self.offsets + step * 4)}")
                row = Matrix(run + integer(f, f.emit(f"zext i32 {offset} to i64")), 0)
                with counting(f, 0, count) as column:
                    target.at(column, channel * self.taps + step).store(row.at(0, column).load(1))

    def _copy(
        self,
        room: Register,
        image: Matrix,
        rows: tuple[Register, ...],
        columns: tuple[Register, ...],
    ) -> None:
        """Whole vectors are stored, in an order in which later ones correct what ran over."""
        f, down, across = self.f, self.down, self.across
        (top, height), (side, width), lanes = rows, columns, lanes_of(f.target)
        gap = across.step * across.stride

        def planes(channel: Register, phase: Register) -> tuple[Matrix, Register]:
            number = channel * self.planes + phase * across.taps
            y = top * down.step + phase * down.dilation - down.padding
            return Matrix(room + number * self.plane * 4, self.plane), y

        def patches() -> None:
            with counting(f, 0, self.channels) as channel, counting(f, 0, self.phases) as phase:
                into, y = planes(channel, phase)
                with counting(f, 0, height) as row:
                    within = least(y + row * down.step, down.size - 1) * down.stride + side * gap
                    source = image.at(channel, within).address
                    source_matrix = Matrix(source, across.dilation * across.stride, gap)
                    copy(into.at(0, row * self.pitch), source_matrix, across.taps, width)

        def vectors(known_gap: int | None) -> None:
            last = (width - 1) & -lanes
            with (
                counting(f, 0, self.channels) as channel,
                counting(f, 0, self.phases) as phase,
                counting(f, 0, last + 1, lanes) as passed,
                counting(f, 0, across.taps) as j,
            ):
                (into, y), column = planes(channel, phase), last - passed
                x = (side + column) * across.step + j * across.dilation - across.padding
                first, step, size = (
                    spread(convert(one, torch.int32), lanes)
                    for one in (x, across.step, across.size)
                )
                inside = (first + lane_numbers(f, lanes) * step).compare("ult", size)
                source = image.at(channel, x * across.stride)._replace(down=down.stride)
                into = into.at(j, column)._replace(down=self.pitch)
                with counting(f, 0, height) as row:
                    line = y + row * down.step
                    is_inside = line.compare("ult", down.size)
                    taken = source.at(line.replace(~is_inside, 0), 0)
                    loaded = _load(taken, inside, known_gap or gap)
                    into.at(row, 0).store(loaded.replace(~is_inside, 0.0))

        def far_apart() -> None:
            is_unpadded = [
                axis.padding.compare("eq", 0)
                & ((axis.windows - 1) * axis.step + (axis.taps - 1) * axis.dilation).compare(
                    "slt", axis.size
                )
                for axis in (down, across)
            ]
            f.if_else((is_unpadded[0] & is_unpadded[1]).name, patches, lambda: vectors(None))

        def apart() -> None:
            f.if_else(gap.compare("eq", 2).name, lambda: vectors(2), far_apart)

        f.if_else(gap.compare("eq", 1).name, lambda: vectors(1), apart)


def _axis(slots: Iterator[Register]) -> Any:
    """A `WindowAxis` of registers."""
    return WindowAxis._make(itertools.islice(slots, len(WindowAxis._fields)))


def _load(source: Matrix, inside: Register, gap: Register | int) -> Register:
    """Elements that are `gap` apart, with zeros for those that are not inside the image."""
    lanes = inside.lanes
    if not isinstance(gap, int):
        spot = Spot(pointer_to(source.address), gap.name)
        return accesses.load(inside.function, torch.float32, Lanes(lanes, inside.name), spot)
    order = [lanes if lane % gap else lane // gap for lane in range(lanes * gap)]
    mask = shuffle(inside, inside.like(False), order)
    return pick(source.load(mask.lanes, mask.name), range(0, mask.lanes, gap))
