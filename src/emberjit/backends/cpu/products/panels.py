"""Copies part of the right operand into *panels*: matrices as wide as a tile, without gaps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from emberjit.backends.cpu.accesses import first_lanes
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.instructions import NO_MEMORY, fail
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    call,
    counting,
    integer,
    interleave,
    lanes_of,
    least,
    pieces,
    routine,
    shuffle,
)
from emberjit.backends.cpu.products.tiles import width_of
from emberjit.backends.cpu.registers import Register


def panel_on_stack(f: Function, depth: int) -> Matrix:
    width = width_of(f.target)
    return Matrix.on_stack(f, depth * width, width, depth)


@contextmanager
def panels_on_heap(depth: int, columns: Register) -> Iterator[Matrix]:
    """Room for a block, without which the function returns. `at` finds the panel that starts at a
    column. A spare row keeps the panels from all starting in the same set of the cache."""
    f, line = columns.function, 4 * LINE
    size = columns * (4 * (depth + 1)) + line
    pointer = f.call("ptr", "malloc", [("i64", size.name)])
    address = integer(f, f.emit(f"ptrtoint ptr {pointer} to i64"))
    with f.when(address.compare("eq", 0).name, unlikely=True):
        fail(f, NO_MEMORY)
        f.ret()
    yield Matrix((address + line) & -line, width_of(f.target), depth + 1)
    f.call("void", "free", [("ptr", pointer)])


def pack(panels: Matrix, source: Matrix, depth: Register, columns: Register) -> None:
    """The last panel is filled up with zeros or with repeats of the last column."""
    call(depth.function, "@product.pack", panels.address, panels.across, *source, depth, columns)


def emit_pack(module: Module) -> None:
    f, (address, spacing, *matrix, depth, columns) = routine(module, "product.pack", 7)
    panels, source = Matrix(address, width_of(module.target), spacing), Matrix(*matrix)
    with f.when(matrix[2].compare("eq", 1).name):
        _copy_rows(f, panels, source._replace(across=1), depth, columns)
        f.ret()
    f.if_else(
        (matrix[1].compare("eq", 1) & depth.compare("sge", 4)).name,
        lambda: _transpose(f, panels, source._replace(down=1), depth, columns),
        lambda: _copy_elements(f, panels, source, depth, columns),
    )


def column_of(panels: Matrix, column: Register) -> Matrix:
    """Any column, and those after it in its panel."""
    within = column & (width_of(column.function.target) - 1)
    return panels.at(0, column - within)._replace(across=1).at(0, within)


def _copy_rows(
    f: Function, panels: Matrix, source: Matrix, depth: Register, columns: Register
) -> None:
    width, lanes = width_of(f.target), lanes_of(f.target)
    whole = columns & -width
    with counting(f, 0, depth) as row, counting(f, 0, whole, width) as column:
        panels.at(row, column).store(source.at(row, column).load(width))
    with counting(f, whole, pieces(columns, width) * width, lanes) as column:
        mask, copy = first_lanes(f, lanes, (columns - column).name).mask, column_of(panels, column)
        with counting(f, 0, depth) as row:
            copy.at(row, 0).store(source.at(row, column).load(lanes, mask))


def _transpose(
    f: Function, panels: Matrix, source: Matrix, depth: Register, columns: Register
) -> None:
    """Four rows at a time. The last four may overlap those before them."""
    width, lanes = width_of(f.target), min(8, lanes_of(f.target))
    with counting(f, 0, pieces(columns, width) * width, lanes) as column:
        sources = [source.at(0, least(column + lane, columns - 1)) for lane in range(lanes)]
        copy = column_of(panels, column)
        with counting(f, 0, depth, 4) as start:
            row = least(start, depth - 4)
            fours = [one.at(row, 0).load(4) for one in sources]
            if lanes == 8:
                fours = [shuffle(low, high, range(8)) for low, high in zip(fours, fours[4:])]
            halves = zip(interleave(fours[0], fours[1], 1), interleave(fours[2], fours[3], 1))
            for step, one in enumerate(one for pair in halves for one in interleave(*pair, 2)):
                copy.at(row, 0).at(step, 0).store(one)


def _copy_elements(
    f: Function, panels: Matrix, source: Matrix, depth: Register, columns: Register
) -> None:
    width = width_of(f.target)
    with counting(f, 0, pieces(columns, width) * width) as column:
        original, copy = source.at(0, least(column, columns - 1)), column_of(panels, column)
        with counting(f, 0, depth) as row:
            copy.at(row, 0).store(original.at(row, 0).load(1))
