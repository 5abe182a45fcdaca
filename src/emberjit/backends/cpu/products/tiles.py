"""Tiles of the target whose sums stay in registers: each step of the sum loads a few vectors of a
row of the right operand, and multiplies them by one element from each of a few rows of the left."""

from __future__ import annotations

from emberjit.backends.cpu.accesses import first_lanes
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Count,
    Matrix,
    Operands,
    call,
    counting,
    from_table,
    integer,
    lanes_of,
    least,
    no_addend,
    pieces,
    routine,
    zeros,
)
from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.target import Target

HEIGHT = 6
_HEIGHTS = (2, 4, 6)  # with an odd number of rows, a tile does its last row twice


def width_of(target: Target) -> int:
    """The columns of a full tile, whose sums take three quarters of the registers."""
    return _vector_counts(target)[-1] * lanes_of(target)


def _vector_counts(target: Target) -> tuple[int, ...]:
    return (1, 2, 4) if target.vector_registers == 32 else (1, 2)


def emit_tiles(module: Module) -> None:
    """Unless another kernel of the module has them already."""
    if "product.edge" in module.functions:
        return
    for height in _HEIGHTS:
        for vectors in _vector_counts(module.target):
            _emit_tile(module, height, vectors)
    _emit_edge(module)


def full_tile(rows: Register) -> str:
    """The function for a tile of full width."""
    return _tile_for(rows, _vector_counts(rows.function.target)[-1])


def multiply(tile: str, part: Operands, rows: Register, depth: Register) -> None:
    """Neighbours along a row of the right operand are adjacent."""
    call(rows.function, tile, *_arguments(part, rows, depth))


def multiply_edge(part: Operands, rows: Register, columns: Register, depth: Register) -> None:
    """The same for fewer columns. The right operand is still read at the full width."""
    call(rows.function, "@product.edge", *_arguments(part, rows, depth), columns)


def _arguments(part: Operands, rows: Register, depth: Register) -> list[Count]:
    target, left, right, addend = part
    return [*left, *right[:2], depth, *target[:2], *addend[:2], rows]


def _parameters(values: list[Register]) -> tuple[Operands, Register, Register]:
    left, right, depth = Matrix(*values[:3]), Matrix(values[3], values[4], 1), values[5]
    target, addend = Matrix(values[6], values[7], 1), Matrix(values[8], values[9], 1)
    return Operands(target, left, right, addend), values[10], depth


def _tile_for(rows: Register, vectors: Count) -> str:
    counts = _vector_counts(rows.function.target)
    names = [
        f"product.tile{height}x{min(count for count in counts if count >= needed)}"
        for height in _HEIGHTS
        for needed in range(1, counts[-1] + 1)
    ]
    return from_table(((rows - 1) >> 1) * counts[-1] + vectors - 1, "product.tiles", names)


def _emit_tile(module: Module, height: int, vectors: int) -> None:
    f, values = routine(module, f"product.tile{height}x{vectors}", 11)
    (target, left, right, addend), count, depth = _parameters(values)
    lanes = lanes_of(module.target)
    rows: list[Count] = [*range(height - 1), count - 1]
    columns = range(0, vectors * lanes, lanes)
    targets = [target.at(row, 0) for row in rows]
    for row in targets:
        for column in range(0, vectors * lanes, LINE):
            row.at(0, column).prefetch(near=True)

    lefts, zero = [left.at(row, 0) for row in rows], zeros(f, lanes)
    with f.loop(0, depth.name, carried=[(zero.type, zero.name)] * (height * vectors)) as loop:
        step, sums = integer(f, loop.index), iter(loop.values)
        factors = [right.at(step, column).load(lanes) for column in columns]
        following = []
        for row in lefts:
            element = row.at(0, step).broadcast(lanes)
            following += [element.multiply_add(one, zero.named(next(sums))) for one in factors]
        loop.carry(*(one.name for one in following))

    # The addend may be the target, and a row may come twice, so all loads precede the stores.
    added = [addend.at(row, column).load(lanes) for row in rows for column in columns]
    totals = iter([zero.named(total) + more for total, more in zip(loop.results, added)])
    for row in targets:
        for column in columns:
            row.at(0, column).store(next(totals))


def _emit_edge(module: Module) -> None:
    f, values = routine(module, "product.edge", 12)
    (part, rows, depth), columns = _parameters(values), values[11]
    lanes, width = lanes_of(module.target), width_of(module.target)
    sums = Matrix.on_stack(f, HEIGHT * width, width)
    tile = _tile_for(rows, pieces(columns, lanes))
    multiply(tile, part._replace(target=sums, addend=no_addend(f)), rows, depth)
    with counting(f, 0, columns, lanes) as column:
        add_rows(f, part.at(0, column), sums.at(0, column), rows, columns - column, lanes)


def add_rows(
    f: Function, part: Operands, sums: Matrix, rows: Register, columns: Register, lanes: int
) -> None:
    """Set the target to sums plus the addend, in at most `lanes` of the columns."""

    def add(mask: str | None) -> None:
        with counting(f, 0, rows) as row:
            total = sums.at(row, 0).load(lanes) + part.addend.at(row, 0).load(lanes, mask)
            part.target.at(row, 0).store(total, mask)

    def masked() -> None:
        add(first_lanes(f, lanes, least(columns, lanes).name).mask)

    f.if_else(columns.compare("sge", lanes).name, lambda: add(None), masked)
