"""Tiles of dot products, for operands whose neighbours along the sum are adjacent."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.accesses import first_lanes
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.products.matrices import (
    Matrix,
    call,
    counting,
    even_size,
    from_table,
    integer,
    interleave,
    lanes_of,
    least,
    pieces,
    routine,
    shuffle,
    zeros,
)
from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.target import Target

WIDTH = 4
STEPS = 256  # the longest run of additions in a lane
STREAMED = 1 << 15  # elements of a right operand that is unlikely to be in the cache


def _heights(target: Target) -> tuple[int, ...]:
    return (1, 2, 4) if target.vector_registers == 32 else (1, 2, 3)


def multiply(
    target: Matrix, left: Matrix, right: Matrix, addend: Matrix, sizes: tuple[Register, ...]
) -> None:
    """So many rows, columns and terms. The rows are few, and the terms at least a vector.

    The target and the addend may have any strides, but only `no_addend` has none.
    """
    f = target.address.function
    if "product.dots" not in f.module.functions:
        _emit_dots(f.module, left.dtype)
    factors = *left[:2], right.address, right.across
    call(f, "@product.dots", *target[:3], *addend[:3], *factors, *sizes)


def _emit_dots(module: Module, dtype: torch.dtype) -> None:
    """A large right operand is read in four quarters side by side, since memory gives a few long
    streams more quickly than one, or than many short ones."""
    heights = _heights(module.target)
    names = {height: _emit_tile(module, dtype, height) for height in heights}
    table = [names[min(h for h in heights if h > fewer)] for fewer in range(heights[-1])]
    f, values = routine(module, "product.dots", 13)
    target, addend = (Matrix(values[k], values[k + 1], values[k + 2]) for k in (0, 3))
    left, right = Matrix(values[6], values[7], 1, dtype), Matrix(values[8], 1, values[9], dtype)
    (rows, columns, depth), lanes = values[10:], lanes_of(module.target)
    step, height = even_size(depth, STEPS * lanes, lanes), even_size(rows, heights[-1], 1)
    sums = Matrix.on_stack(f, heights[-1] * WIDTH, WIDTH)
    tiles, is_streamed = pieces(columns, WIDTH), (columns * depth).compare("sge", STREAMED)
    apart, pace = integer(f, 1).replace(is_streamed, tiles), integer(f, WIDTH)
    pace = pace.replace(is_streamed, 1)
    are_adjacent = target.has_adjacent_columns & apart.compare("eq", 1)
    are_adjacent &= addend.has_adjacent_columns | (values[4] | values[5]).compare("eq", 0)

    with counting(f, 0, tiles) as number, counting(f, 0, depth, step) as start:
        column, earlier = number * pace, addend.unless(start.compare("ne", 0), target)
        count = least(pieces(columns - column, apart), WIDTH)
        with counting(f, 0, rows, height) as row:
            some = least(rows - row, height)
            tile = from_table(some - 1, "product.dots.tiles", table)
            factors = *left.at(row, start)[:2], right.at(start, column).address, apart * values[9]
            call(f, tile, sums.address, *factors, some, count, least(depth - start, step))
            into, more = target.at(row, column), earlier.at(row, column)

            def together() -> None:
                with counting(f, 0, some) as k:
                    into.at(k, 0).store(sums.at(k, 0).load(WIDTH) + more.at(k, 0).load(WIDTH))

            def singly() -> None:
                with counting(f, 0, some) as k, counting(f, 0, count) as j:
                    total = sums.at(k, j).load(1) + more.at(k, j * apart).load(1)
                    into.at(k, j * apart).store(total)

            f.if_else((are_adjacent & count.compare("eq", WIDTH)).name, together, singly)


def _emit_tile(module: Module, dtype: torch.dtype, height: int) -> str:
    """A whole vector must end where the depth does."""
    f, values = routine(module, f"product.dots{height}", 8)
    sums, (rows, columns, depth) = Matrix(values[0], WIDTH), values[5:]
    left, right = Matrix(values[1], values[2], 1, dtype), Matrix(values[3], 1, values[4], dtype)
    lanes = lanes_of(module.target)
    lefts = [left.at(least(rows - 1, row) if row else 0, 0) for row in range(height)]
    rights = [right.at(0, least(columns - 1, column) if column else 0) for column in range(WIDTH)]
    zero = zeros(f, lanes)

    def step(at: Register, totals: list[Register], skipped: Register | None) -> list[Register]:
        def load(matrix: Matrix) -> Register:
            vector = matrix.load(lanes)
            return vector if skipped is None else vector.replace(skipped, zero)

        held, earlier = [load(row.at(0, at)) for row in lefts], iter(totals)
        following = []
        for column in rights:
            factor = load(column.at(at, 0))
            following += [one.multiply_add(factor, next(earlier)) for one in held]
        return following

    whole = (depth - 1) & -lanes
    with f.loop(0, whole.name, lanes, [(zero.type, zero.name)] * (height * WIDTH)) as loop:
        totals = step(integer(f, loop.index), list(map(zero.named, loop.values)), None)
        loop.carry(*(one.name for one in totals))
    # The last vector leaves out the lanes that the loop has covered.
    mask = first_lanes(f, lanes, (whole + lanes - depth).name).mask
    skipped = Register(f, torch.bool, lanes, str(mask))
    totals = step(depth - lanes, list(map(zero.named, loop.results)), skipped)
    for row in range(height):
        sums.at(row, 0).store(_add_lanes(totals[row::height]))
    return f.name


def _add_lanes(vectors: list[Register]) -> Register:
    """Lane `k` of the result is the sum of the lanes of the `k`th of four vectors."""

    def fold(first: Register, second: Register, run: int) -> Register:
        lower, upper = interleave(first, second, run)
        return lower + upper

    total = fold(fold(vectors[0], vectors[1], 1), fold(vectors[2], vectors[3], 1), 2)
    while total.lanes > WIDTH:
        half = total.lanes // 2
        total = shuffle(total, total, range(half)) + shuffle(total, total, range(half, 2 * half))
    return total
