"""The product kernel: the choice of a form, and the loops of those that work in strips."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.products import dots, streams
from emberjit.backends.cpu.products.copies import add, copy
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    counting,
    even_size,
    integer,
    lanes_of,
    least,
    most,
    no_addend,
    on_heap,
    pieces,
    quotient,
    rounded_up,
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
from emberjit.backends.cpu.products.tiles import RUN, Ahead, Panels, Strips, tiles_in, width_of
from emberjit.backends.cpu.registers import Register

DOTS, NARROW, STREAMS, FLIPPED, BLOCKS = range(5)

BLOCK = 48 << 10  # floats of the right operand that are copied at a time
BLOCK_COLUMNS = 384
LONG_DEPTH = 1536  # of a block whose columns are adjacent runs
SHORT_DEPTH = RUN
SLAB = 512  # rows that a block serves
IN_PLACE = 8 << 10  # floats that a right operand may span and still not be worth copying
FLIPPED_ROWS = 128
FLIPPED_ROOM = 128 << 10  # floats of the left operand that stay in the second level of cache
CHUNK = 48  # columns that the flipped form turns back at a time


def emit_multiply(entry: Function, dtype: torch.dtype) -> None:
    f, share = share_out(entry, work_of(Problem(entry, dtype)))
    strips, problem = Strips(f.module, dtype, low=True), Problem(f, dtype)
    form, depth, lanes = _choose(problem), problem.depth, lanes_of(f.target)
    is_flipped, is_blocks = form.compare("eq", FLIPPED), form.compare("eq", BLOCKS)
    unit = integer(f, LINE).replace(is_flipped, lanes).replace(is_blocks, strips.height)
    tallest = integer(f, SLAB // (LINE * 3) * LINE * 3)
    tallest = tallest.replace(
        is_flipped, most(quotient(integer(f, FLIPPED_ROOM), depth) & -lanes, 2 * lanes)
    )
    blocks = _Blocks(problem)
    flipped_rows = least(problem.rows, tallest)
    floats = integer(f, 0).replace(is_blocks, blocks.room)
    floats = floats.replace(is_flipped, Panels.room(depth + 2 * CHUNK, flipped_rows))

    with (
        on_heap(floats) as room,
        rectangles(problem, share, (unit, COLUMN_UNIT)) as (counters, span, band),
    ):
        height, bottom = even_size(span.length, tallest, unit), span.start + span.length
        with counting(f, span.start, bottom, height) as top:
            rows = Span(top, least(bottom - top, height))
            panels = Panels.packed(room, depth, rows.length)
            with f.when(is_flipped.name):
                panels.fill(problem.left(counters).at(top, 0).flipped, depth, rows.length)
            with problem.siblings() as sibling:
                piece = sibling.piece(counters, rows, band.of(sibling.columns, COLUMN_UNIT))
                with f.when(piece.columns.compare("ne", 0).name):
                    with f.when(form.compare("sle", NARROW).name):
                        _dots(piece, form.compare("eq", NARROW))
                    with f.when(form.compare("eq", STREAMS).name):
                        streams.multiply(piece)
                    with f.when(is_flipped.name):
                        _flipped(strips, piece, panels)
                    with f.when(is_blocks.name):
                        blocks.multiply(strips, piece, room)


def _choose(problem: Problem) -> Register:
    """By what the first of the siblings is like. They have the same strides."""
    f, rows, columns, depth = problem.f, problem.rows, problem.columns, problem.depth
    left, right, lanes = problem.left([]), problem.right([]), lanes_of(f.target)
    is_along = right.flipped.has_adjacent_columns
    are_along = is_along & left.has_adjacent_columns & depth.compare("sge", lanes)

    def is_thin(count: Register) -> Register:
        """Adding up the lanes of each sum must cost less than leaving lanes idle."""
        is_cheap = (count * (depth + 8 * lanes)).compare("sle", depth * (lanes * 3 // 4))
        return are_along & (is_cheap | count.compare("sle", 2))

    flips = is_along & rows.compare("sle", least(columns, FLIPPED_ROWS))
    flips &= rows.compare("sle", 2 * lanes) | (depth * (2 * lanes)).compare("sle", FLIPPED_ROOM)
    flips &= depth.compare("sle", FLIPPED_ROOM)
    form = integer(f, BLOCKS).replace(flips, FLIPPED)
    form = form.replace(
        right.has_adjacent_columns & rows.compare("sle", streams.MOST_ROWS), STREAMS
    )
    form = form.replace(is_thin(columns) & columns.compare("slt", rows), NARROW)
    return form.replace(is_thin(rows) & rows.compare("sle", columns), DOTS)


def _dots(piece: Piece, is_narrow: Register) -> None:
    """With few columns, it is the transposed product that has few rows."""
    target, addend = (one.unless(is_narrow, one.flipped) for one in (piece.target, piece.addend))
    left = piece.left.unless(is_narrow, piece.right.flipped)
    right = piece.right.unless(is_narrow, piece.left.flipped)
    rows = piece.rows.replace(is_narrow, piece.columns)
    columns = piece.columns.replace(is_narrow, piece.rows)
    dots.multiply(target, left, right, addend, (rows, columns, piece.problem.depth))
    piece.finish()


def _flipped(strips: Strips, piece: Piece, panels: Panels) -> None:
    """The transposed product: the panels hold the left operand, and the right one streams by in
    place. A chunk of sums at a time is turned back."""
    f, depth, height = piece.problem.f, piece.problem.depth, strips.height
    padded = rounded_up(piece.rows, lanes_of(f.target))
    sums = Matrix(panels.address + Panels.room(depth, piece.rows) * 4, padded)
    turned = Matrix(sums.at(CHUNK, 0).address, CHUNK)
    weights = piece.right.flipped
    size = least(integer(f, weights.down), depth) * (height * weights.dtype.itemsize)
    ahead = Ahead.along(weights.address, size, panels, tiles_in(panels, depth, padded))
    with counting(f, 0, piece.columns, CHUNK) as side:
        chunk = piece.part(0, piece.rows, side, CHUNK)
        with counting(f, 0, chunk.columns, height) as column:
            strip, sizes = weights.at(side + column, 0), (least(chunk.columns - column, height),)
            following = ahead._replace(address=strip.at(height, 0).address)
            strips.multiply(
                sums.at(column, 0), strip, panels, no_addend(f), (*sizes, padded, depth), following
            )
        copy(turned, sums.flipped, most(piece.rows, 4), chunk.columns)
        add(chunk.target, turned, chunk.addend, chunk.rows, chunk.columns)
        chunk.finish()


class _Blocks:
    """The right operand is copied a block at a time, which stays in the second level of cache while
    the strips go by, and they fetch the next block."""

    def __init__(self, problem: Problem) -> None:
        f, width = problem.f, width_of(problem.f.target)
        self.is_along = ~problem.right([]).has_adjacent_columns
        deepest = integer(f, SHORT_DEPTH).replace(self.is_along, LONG_DEPTH)
        self.depth = even_size(problem.depth, deepest, 1)
        panels = most(quotient(integer(f, BLOCK // width), self.depth), 1)
        self.columns = least(panels, BLOCK_COLUMNS // width) * width
        self.room = self.columns * self.depth

    def multiply(self, strips: Strips, piece: Piece, room: Register) -> None:
        f, depth = piece.problem.f, piece.problem.depth
        step = even_size(piece.columns, self.columns, width_of(f.target))
        with (
            counting(f, 0, piece.columns, step) as side,
            counting(f, 0, depth, self.depth) as start,
        ):
            band, terms = piece.part(0, piece.rows, side, step), least(depth - start, self.depth)
            is_last = (start + terms).compare("eq", depth)
            block = band.right.at(start, 0)
            panels = self._panels(block, room, terms, band.columns)
            following = block.at(terms, 0).unless(is_last, band.right.at(0, step))
            tiles = tiles_in(panels, terms, band.columns)
            ahead = self._ahead(
                following, panels, (terms, step), tiles * pieces(band.rows, strips.height)
            )
            with counting(f, 0, band.rows, strips.height) as row:
                strip = band.part(row, strips.height, 0, band.columns)
                earlier = strip.addend.unless(start.compare("ne", 0), strip.target)
                fetched = ahead.address + quotient(row, strips.height) * tiles * ahead.shift
                sizes = strip.rows, strip.columns, terms
                left, own = strip.left.at(0, start), ahead._replace(address=fetched)
                strips.multiply(strip.target, left, panels, earlier, sizes, own)
                with f.when(is_last.name):
                    strip.finish()

    def _panels(self, block: Matrix, room: Register, depth: Register, columns: Register) -> Panels:
        f, panels = room.function, Panels.packed(room, depth, columns)
        stays = block.has_adjacent_columns & (depth * block.down).compare("sle", IN_PLACE)
        stays &= (columns & lanes_of(f.target) - 1).compare("eq", 0)
        stays &= block.dtype is torch.float32
        with f.when((~stays).name):
            panels.fill(block, depth, columns)
        return panels._replace(
            address=room.replace(stays, block.address),
            down=integer(f, panels.down).replace(stays, block.down),
            spacing=integer(f, panels.spacing).replace(stays, panels.width),
            leap=integer(f, panels.leap).replace(stays, integer(f, panels.run) * block.down),
        )

    def _ahead(
        self, block: Matrix, panels: Panels, sizes: tuple[Register, Register], tiles: Register
    ) -> Ahead:
        """A block without gaps is fetched in order. Otherwise each tile fetches a line from each of
        its runs of adjacent elements."""
        f, (depth, columns), size = tiles.function, sizes, block.dtype.itemsize
        stride = integer(f, block.down).replace(self.is_along, block.across) * size
        length = columns.replace(self.is_along, depth) * size
        dense = Ahead.along(block.address, depth * columns * size, panels, tiles)
        has_gaps = stride.compare("sgt", length)
        pace = integer(f, dense.pace).replace(has_gaps, stride)
        shift = integer(f, dense.shift).replace(has_gaps, pieces(length, tiles))
        return Ahead(block.address, pace, shift)
