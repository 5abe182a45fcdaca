"""Tiles of dot products, for operands whose neighbours along the sum are adjacent."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.accesses import first_lanes
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    Operands,
    call,
    from_table,
    integer,
    interleave,
    lanes_of,
    least,
    routine,
    shuffle,
    zeros,
)
from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.target import Target

WIDTH = 4


def height_of(target: Target) -> int:
    return _heights(target)[-1]


def _heights(target: Target) -> tuple[int, ...]:
    return (1, 2, 4, 6) if target.vector_registers == 32 else (1, 2, 3)


def emit_dots(module: Module) -> None:
    for height in _heights(module.target):
        _emit_tile(module, height)


def multiply(
    sums: Matrix, part: Operands, rows: Register, columns: Register, depth: Register, ahead: Matrix
) -> None:
    """Fill `sums`, whose rows are `WIDTH` apart. A whole vector must end where the depth does.

    Row `k` of `ahead` is fetched into the cache at element `k` of the sum.
    """
    f = rows.function
    heights = _heights(f.target)
    names = [
        f"product.dots{min(height for height in heights if height >= needed)}"
        for needed in range(1, heights[-1] + 1)
    ]
    left, right = part.left, part.right
    tile = from_table(rows - 1, "product.dots", names)
    call(
        f,
        tile,
        *left[:2],
        right.address,
        right.across,
        depth,
        sums.address,
        rows,
        columns,
        *ahead[:2],
    )


def _emit_tile(module: Module, height: int) -> None:
    f, values = routine(module, f"product.dots{height}", 10)
    left, right = Matrix(values[0], values[1], 1), Matrix(values[2], 1, values[3])
    depth, sums, (rows, columns) = values[4], Matrix(values[5], WIDTH, 1), values[6:8]
    ahead = Matrix(values[8], values[9], 1)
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

    # The last vector comes first, without the lanes that the loop will cover.
    whole = (depth - 1) & -lanes
    mask = first_lanes(f, lanes, (whole + lanes - depth).name).mask
    skipped = Register(f, torch.bool, lanes, str(mask))
    first = step(depth - lanes, [zero] * (height * WIDTH), skipped)
    with f.loop(0, whole.name, lanes, [(one.type, one.name) for one in first]) as loop:
        at = integer(f, loop.index)
        for line in range(-(-WIDTH * lanes // (LINE * height))):
            ahead.at(at, line * LINE).prefetch(near=True)
        loop.carry(*(one.name for one in step(at, list(map(zero.named, loop.values)), None)))
    for row in range(height):
        sums.at(row, 0).store(_add_lanes(list(map(zero.named, loop.results[row::height]))))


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
