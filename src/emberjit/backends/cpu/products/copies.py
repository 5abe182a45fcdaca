"""Routines that move matrices: into room of the kernel's own, and from there into the target.

Each is emitted when it is first called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.products.matrices import (
    Count,
    Matrix,
    call,
    counting,
    integer,
    interleave,
    lanes_below,
    lanes_of,
    least,
    rounded_up,
    routine,
    shuffle,
)
from emberjit.backends.cpu.registers import Register

if TYPE_CHECKING:
    import torch


def copy(room: Matrix, source: Matrix, rows: Count, columns: Count) -> None:
    """As float32. Rows are filled up to whole vectors, with zeros or the last column again."""
    f, name = room.address.function, f"product.copy.{source.dtype}"
    if name not in f.module.functions:
        _emit_copy(f.module, name, source.dtype)
    call(f, f"@{name}", *room[:2], *source[:3], rows, columns)


def _emit_copy(module: Module, name: str, dtype: torch.dtype) -> None:
    f, (address, down, start, row_step, column_step, rows, columns) = routine(module, name, 7)
    room, source = Matrix(address, down), Matrix(start, row_step, column_step, dtype)
    lanes = lanes_of(module.target)
    padded = rounded_up(columns, lanes)
    with f.when(column_step.compare("eq", 1).name):
        source, whole = source._replace(across=1), columns & -lanes
        with counting(f, 0, rows) as row, counting(f, 0, whole, lanes) as column:
            room.at(row, column).store(source.at(row, column).load(lanes))
        with f.when(whole.compare("ne", columns).name):
            mask = lanes_below(columns - whole, lanes)
            with counting(f, 0, rows) as row:
                room.at(row, whole).store(source.at(row, whole).load(lanes, mask))
        f.ret()
    source = Matrix(start, row_step, column_step, dtype)
    with f.when(column_step.compare("eq", 0).name):
        with counting(f, 0, rows) as row:
            repeated = source.at(row, 0).broadcast(lanes)
            with counting(f, 0, padded, lanes) as column:
                room.at(row, column).store(repeated)
        f.ret()
    with f.when((row_step.compare("eq", 1) & rows.compare("sge", 4)).name):
        _transpose(room, source._replace(down=1), rows, columns)
        f.ret()
    with counting(f, 0, padded) as column, counting(f, 0, rows) as row:
        room.at(row, column).store(source.at(row, least(column, columns - 1)).load(1))


def _transpose(room: Matrix, source: Matrix, rows: Register, columns: Register) -> None:
    """Four rows at a time. The last four may overlap those before them."""
    f = rows.function
    lanes = min(8, lanes_of(f.target))
    with counting(f, 0, rounded_up(columns, lanes_of(f.target)), lanes) as column:
        sources = [source.at(0, least(column + lane, columns - 1)) for lane in range(lanes)]
        with counting(f, 0, rows, 4) as start:
            row = least(start, rows - 4)
            fours = [one.at(row, 0).load(4) for one in sources]
            if lanes == 8:
                fours = [shuffle(low, high, range(8)) for low, high in zip(fours, fours[4:])]
            halves = zip(interleave(fours[0], fours[1], 1), interleave(fours[2], fours[3], 1))
            for step, one in enumerate(one for pair in halves for one in interleave(*pair, 2)):
                room.at(row, column).at(step, 0).store(one)


def add(target: Matrix, sums: Matrix, addend: Matrix, rows: Count, columns: Count) -> None:
    """Set the target to sums plus the addend. The rows of the sums are whole vectors."""
    f = target.address.function
    if "product.add" not in f.module.functions:
        _emit_add(f.module)
    call(f, "@product.add", *target[:2], *sums[:2], *addend[:3], rows, columns)


def _emit_add(module: Module) -> None:
    f, values = routine(module, "product.add", 9)
    target, sums = Matrix(values[0], values[1]), Matrix(values[2], values[3])
    addend, (rows, columns) = Matrix(values[4], values[5], values[6]), values[7:]
    lanes = lanes_of(module.target)

    def add_vector(row: Register, column: Count, mask: str | None) -> None:
        total = sums.at(row, column).load(lanes) + addend.at(row, column).load(lanes, mask)
        target.at(row, column).store(total, mask)

    whole = columns & -lanes
    with counting(f, 0, rows) as row, counting(f, 0, whole, lanes) as column:
        add_vector(row, column, None)
    with f.when(whole.compare("ne", columns).name):
        mask = lanes_below(columns - whole, lanes)
        with counting(f, 0, integer(f, rows)) as row:
            add_vector(row, whole, mask)
