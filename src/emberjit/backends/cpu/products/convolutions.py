"""The convolution kernel: strips of filters, read in place, times a copy of some windows."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.products import dots
from emberjit.backends.cpu.products.matrices import (
    Matrix,
    counting,
    even_size,
    lanes_of,
    least,
    most,
    no_addend,
    on_heap,
)
from emberjit.backends.cpu.products.problems import (
    COLUMN_UNIT,
    Piece,
    Problem,
    Span,
    rectangles,
    share_out,
    work_of,
)
from emberjit.backends.cpu.products.tiles import Ahead, Strips, tiles_in, width_of
from emberjit.backends.cpu.products.windows import Windows
from emberjit.backends.cpu.registers import Register
from emberjit.ir.products import HEADER, WINDOW_SLOTS

FEW_WINDOWS = 512  # beside more, a vector that is mostly idle does not matter


def emit_convolve(entry: Function, dtype: torch.dtype) -> None:
    f, share = share_out(entry, work_of(Problem(entry, dtype)))
    strips, problem = Strips(f.module, dtype, uneven=True), Problem(f, dtype, HEADER + WINDOW_SLOTS)
    windows, lanes = Windows(problem), lanes_of(f.target)
    # The last windows are dot products if they would leave most of a vector idle.
    odd = problem.columns & lanes - 1
    pays = odd.compare("sle", lanes // 4) & problem.columns.compare("sle", FEW_WINDOWS)
    odd = odd.replace(~pays | windows.is_wide | problem.depth.compare("slt", lanes), 0)

    with (
        on_heap(windows.room + odd * problem.depth) as room,
        rectangles(problem, share, (strips.height, COLUMN_UNIT)) as (counters, filters, band),
    ):
        first, count = band.of(problem.columns, COLUMN_UNIT)
        line = problem.columns.replace(windows.is_wide, windows.across.windows)
        with counting(f, first - first.binary("urem", line), first + count, line) as origin:
            start, stop = most(origin, first), least(origin + line, first + count)
            step = even_size(most(stop - start, 1), windows.length, width_of(f.target))
            with counting(f, start, stop, step) as side:
                piece = problem.piece(counters, filters, Span(side, least(stop - side, step)))
                is_last = (side + piece.columns).compare("eq", problem.columns)
                _convolve(strips, windows, piece, room, odd.replace(~is_last, 0))


def _convolve(
    strips: Strips, windows: Windows, piece: Piece, room: Register, odd: Register
) -> None:
    f, depth, height = piece.problem.f, piece.problem.depth, strips.height
    panels = windows.panels(room, piece.right.address, piece.side, piece.columns)
    even, last = piece.columns - odd, Matrix(room + windows.room * 4, depth)
    width = panels.width_for(most(even, 1))
    panels = panels._replace(width=width, spacing=width)
    with f.when(odd.compare("ne", 0).name):
        windows.extract(last, panels, even, odd)
    tiles = tiles_in(panels, depth, most(even, 1))
    ahead = Ahead.along(room, depth * (4 * height), panels, tiles)
    with counting(f, 0, piece.rows, height) as row:
        strip = piece.part(row, height, 0, piece.columns)
        following = ahead._replace(address=strip.left.at(height, 0).address)
        sizes = strip.rows, even, depth
        strips.multiply(strip.target, strip.left, panels, no_addend(f), sizes, following)
        with f.when(odd.compare("ne", 0).name):
            target, filters = strip.target.at(0, even).flipped, strip.left.flipped
            dots.multiply(target, last, filters, no_addend(f), (odd, strip.rows, depth))
        strip.finish()
