"""A few rows times a right operand whose rows are read in place, several side by side."""

from __future__ import annotations

from emberjit.backends.cpu.products.copies import add
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Count,
    Matrix,
    counting,
    even_size,
    lanes_below,
    lanes_of,
    least,
    prefetch,
    quotient,
    rounded_up,
    zeros,
)
from emberjit.backends.cpu.products.problems import Piece
from emberjit.backends.cpu.registers import Register

MOST_ROWS = 4
ROOM = 4096  # floats of sums, which stay in the first level of cache
STREAMS = 8
RUN = 256  # terms that are added up apart from the rest


def multiply(piece: Piece) -> None:
    f, depth = piece.problem.f, piece.problem.depth
    lanes = lanes_of(f.target)
    widest = quotient(piece.rows.like(ROOM), piece.rows) & -LINE
    width = even_size(piece.columns, widest, LINE)
    sums = Matrix.on_stack(f, ROOM, width)
    with counting(f, 0, piece.columns, width) as side:
        band = piece.part(0, piece.rows, side, width)
        with counting(f, 0, depth, RUN) as start:
            with counting(f, 0, band.rows * width, lanes) as position:
                sums.at(0, position).store(zeros(f, lanes))
            run = band._replace(left=band.left.at(0, start), right=band.right.at(start, 0))
            _add_run(sums, run, least(depth - start, RUN))
            earlier = band.addend.unless(start.compare("ne", 0), band.target)
            add(band.target, sums, earlier, band.rows, band.columns)
        band.finish()


def _add_run(sums: Matrix, piece: Piece, depth: Register) -> None:
    f, left, right = depth.function, piece.left, piece.right._replace(across=1)
    lanes = lanes_of(f.target)
    whole, grouped = piece.columns & -lanes, depth & -STREAMS
    with counting(f, 0, grouped, STREAMS) as step, counting(f, 0, piece.rows) as row:
        steps = [step + k for k in range(STREAMS)]
        factors = [left.at(row, k).broadcast(lanes) for k in steps]
        lines = [right.at(k, 0) for k in steps]
        with counting(f, 0, whole, lanes) as column:
            total = sums.at(row, column).load(lanes)
            for factor, line in zip(factors, lines):
                prefetch(line.at(STREAMS, column).address)
                total = factor.multiply_add(line.at(0, column).load(lanes), total)
            sums.at(row, column).store(total)

    # What is left gets the same terms in the same order: the last columns, and the last steps.
    with counting(f, 0, rounded_up(piece.columns, lanes), lanes) as column:
        first: Count = grouped.replace(column.compare("eq", whole), 0)
        mask = lanes_below(piece.columns - column, lanes)
        with counting(f, first, depth) as step, counting(f, 0, piece.rows) as row:
            factor, into = left.at(row, step).broadcast(lanes), sums.at(row, column)
            into.store(
                factor.multiply_add(right.at(step, column).load(lanes, mask), into.load(lanes))
            )
