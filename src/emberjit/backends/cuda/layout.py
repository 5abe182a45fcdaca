"""How a kernel's loops are dealt out to threads.

A *pack* is `lanes` neighbours along one loop, which one instruction loads or stores. In one *step*
a thread takes a few packs, and neighbouring threads take neighbouring packs, so that a warp's
accesses coalesce. There are three schemes:

| scheme    | packs lie along       | a row belongs to                                    |
|-----------|-----------------------|-----------------------------------------------------|
| pointwise | the last row loop     | one lane of one thread                              |
| rows      | each pass's last loop | a *team* of consecutive threads                     |
| columns   | the last row loop     | a team with one thread in each stripe of the block  |

A team is part of one block, and its size depends only on the kernel and its sizes. So any number
of blocks gives the same bits. If a team covers a pass in one step, the pass is *held*: its values
stay in registers for the passes that follow.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from emberjit.ir import terms
from emberjit.ir.loops import Extent, Instruction, Kernel, Pass

POINTWISE, ROWS, COLUMNS = "pointwise", "rows", "columns"

THREADS = 256
MAX_THREADS = 1024
VECTOR_BYTES = 16
LONG = 1024  # what a length that varies is taken to be
BUSY = 1 << 15  # threads that give each multiprocessor of a large GPU a block
# A thread's budget for one step: registers that loads fill, and instructions.
REGISTERS = 48
CODE = 1200
# A warp of a transposing kernel covers 4 packs by 8 rows: whole 32-byte sectors in both directions.
TILE_PACKS, TILE_ROWS = 4, 32

_COSTS = dict.fromkeys(terms.APPROXIMATE, 20) | {"div": 8, "sqrt": 8, "quot": 20, "rem": 20}
_COSTS |= {"pow": 80, "sin": 80, "cos": 80, "constant": 0, "argument": 0}


class Grid(NamedTuple):
    """How many blocks are useful: the product of each extent over its divisor, over `per_block`.

    Quotients round up, and the result is clamped between 1 and `most`.
    """

    factors: tuple[tuple[Extent, int], ...]
    per_block: int
    most: int = 1 << 24

    def blocks(self, values: Sequence[int] | Mapping[int, int]) -> int:
        """`values` has the integers of the argument block, by slot."""
        items = math.prod(
            ceiling(extent if isinstance(extent, int) else values[extent.slot], divisor)
            for extent, divisor in self.factors
        )
        return max(1, min(ceiling(items, self.per_block), self.most))


class Step(NamedTuple):
    """What a thread takes of some loops at once."""

    lanes: int
    packs: int
    is_held: bool = False


class Layout(NamedTuple):
    """`steps` are by the extents of passes, and that of `()` is for the rows.

    Without a `team`, the kernel works it out from its sizes. A pointwise kernel that reads across
    its last loop has the loop along which it finds those neighbours as `partner`.
    """

    scheme: str
    threads: int
    team: int | None
    steps: dict[tuple[Extent, ...], Step]
    grid: Grid
    partner: int | None = None


def ceiling(top: int, bottom: int) -> int:
    return -(-top // bottom)


def cost(instructions: Iterable[Instruction]) -> int:
    """Roughly, the machine's instructions for one element."""
    return sum(_COSTS.get(instruction.operation, 1) for instruction in instructions)


def accesses(passes: Iterable[Pass]) -> list[Instruction]:
    steps = (step for one in passes for step in one.instructions)
    return [step for step in steps if step.operation in ("load", "store")]


def lay_out(kernel: Kernel) -> Layout:
    if kernel.rows and not any(one.extents for one in kernel.passes):
        return _pointwise(kernel)
    return _columns(kernel) if kernel.across else _rows(kernel)


def _pointwise(kernel: Kernel) -> Layout:
    rows, passes, axis = kernel.rows, kernel.passes, len(kernel.rows) - 1
    size = _product(rows)
    if size is not None and size <= BUSY:
        return Layout(POINTWISE, THREADS, 1, {(): Step(1, 1)}, Grid(_factors(rows, 1), THREADS))
    lanes = _lanes(passes, axis, rows[-1])
    # The memory's latency is hidden once each thread has some 32 bytes on their way.
    moving = (one for one in accesses(passes) if one.operation == "load" and _moves(one, 0))
    loaded = lanes * sum(one.dtype.itemsize for one in moving)
    packs = min(4, ceiling(32, max(loaded, 8)), _most_packs(passes, 0, lanes))
    if size is not None:
        packs = max(1, min(packs, size // (4 * BUSY * lanes)))
    factors, per_block = list(_factors(rows, lanes)), THREADS * packs
    partner = _partner(kernel, lanes)
    if partner is not None:
        factors[partner], factors[axis] = (rows[partner], TILE_ROWS), (rows[-1], TILE_PACKS * lanes)
        per_block //= TILE_PACKS * TILE_ROWS
    grid = Grid(tuple(factors), per_block)
    return Layout(POINTWISE, THREADS, 1, {(): Step(lanes, packs)}, grid, partner)


def _partner(kernel: Kernel, lanes: int) -> int | None:
    def is_long(extent: Extent, least: int) -> bool:
        return not isinstance(extent, int) or extent >= least

    if is_long(kernel.rows[-1], 2 * TILE_PACKS * lanes):
        for access in accesses(kernel.passes):
            *outer, last = access.detail.strides
            if 1 in outer and is_long(last, 16) and is_long(kernel.rows[outer.index(1)], TILE_ROWS):
                return int(outer.index(1))
    return None


def _rows(kernel: Kernel) -> Layout:
    depth, rows = len(kernel.rows), _product(kernel.rows)
    shapes: dict[tuple[Extent, ...], tuple[int, int | None, int]] = {}
    for extents, passes in _by_extents(kernel).items():
        size, last = _product(extents), extents[-1]
        is_small = rows is not None and size is not None and size <= THREADS and rows * size <= BUSY
        lanes = 1
        if isinstance(last, int) and not is_small:
            lanes = _lanes(passes, depth + len(extents) - 1, last)
        items = _product(extents, lanes)
        shapes[extents] = lanes, items, _most_packs(passes, depth, lanes)

    team: int | None = 1
    for _, items, most in shapes.values():
        team = None if team is None or items is None else max(team, _team(rows, items, most))
    steps = {
        extents: _step(lanes, items, most, team) for extents, (lanes, items, most) in shapes.items()
    }
    steps[()] = Step(1, 1)
    factors = _factors(kernel.rows, 1)
    if team is None:
        return Layout(ROWS, THREADS, None, steps, Grid(factors, 1, 4096))
    # Few rows are spread over as many multiprocessors as they can be.
    threads = max(team, 32 if rows is not None and rows * team < BUSY else THREADS)
    return Layout(ROWS, threads, team, steps, Grid(factors, threads // team))


def _team(rows: int | None, items: int, most: int) -> int:
    """With many rows a team is as small as can hold a row, and with few as large as helps."""
    if rows is not None and rows * items <= 4 * BUSY:
        return min(_power_of_two(items), MAX_THREADS)
    team = max(_power_of_two(ceiling(items, most)), min(_power_of_two(items), 8))
    has_few_rows = rows is not None and rows * MAX_THREADS <= 8 * BUSY
    return team if team <= MAX_THREADS else MAX_THREADS if has_few_rows else MAX_THREADS // 2


def _columns(kernel: Kernel) -> Layout:
    rows, depth = kernel.rows, len(kernel.rows)
    size = _product(rows)
    lanes = 1 if size is not None and size <= BUSY else _lanes(kernel.passes, depth - 1, rows[-1])
    groups = _by_extents(kernel)
    lengths = {extents: _product(extents) for extents in groups}
    longest = max(LONG if length is None else length for length in lengths.values())
    # A stripe is a warp wide, or with few columns just one sector.
    is_narrow = size is not None and size <= BUSY // 8
    team = min(_power_of_two(ceiling(longest, 4 if is_narrow else 8)), 64 if is_narrow else 8)
    threads = max(THREADS, 8 * team)
    steps = {
        extents: _step(lanes, lengths[extents], _most_packs(passes, depth, lanes), team)
        for extents, passes in groups.items()
    }
    steps[()] = Step(lanes, 1)
    return Layout(COLUMNS, threads, team, steps, Grid(_factors(rows, lanes), threads // team))


def _step(lanes: int, items: int | None, most: int, team: int | None) -> Step:
    if items is not None and team is not None and items <= team * most:
        return Step(lanes, max(1, ceiling(items, team)), is_held=True)
    return Step(lanes, min(most, 4 if items is None else 8))


def _lanes(passes: Sequence[Pass], axis: int, extent: Extent) -> int:
    """The widest pack for which most accesses are aligned, given that their tensors are."""
    along = [one for one in accesses(passes) if one.detail.strides[axis : axis + 1] == (1,)]
    if not along:
        return 1
    sizes = [one.dtype.itemsize for one in along if one.dtype.is_floating_point]
    lanes = min(8, VECTOR_BYTES // min(sizes or [max(one.dtype.itemsize for one in along)]))
    while lanes > 1:
        is_ragged = isinstance(extent, int) and extent % lanes and extent < 32 * lanes
        aligned = sum(_is_aligned(one, axis, lanes) for one in along)
        if not is_ragged and 3 * aligned >= 2 * len(along) and _affordable(passes, 0) >= lanes:
            break
        lanes //= 2
    # Packs of a few bytes gain nothing over single elements, of which a step can take more.
    return lanes if lanes * max(one.dtype.itemsize for one in along) >= 8 else 1


def _is_aligned(access: Instruction, axis: int, lanes: int) -> bool:
    strides = access.detail.strides
    others = (*strides[:axis], *strides[axis + 1 :], access.detail.offset)
    return all(not isinstance(one, int) or one % lanes == 0 for one in others)


def _affordable(passes: Sequence[Pass], depth: int) -> int:
    """How many elements a thread can work on at once, in the loops from `depth` on."""
    moving = {(one.operation, one.detail): one for one in accesses(passes) if _moves(one, depth)}
    loads = (one for one in moving.values() if one.operation == "load" and not one.detail.private)
    loaded = sum(one.dtype.itemsize for one in loads)
    instructions = sum(cost(one.instructions) for one in passes)
    return min(4 * REGISTERS // max(loaded, 4), CODE // max(instructions, 1))


def _most_packs(passes: Sequence[Pass], depth: int, lanes: int) -> int:
    return max(1, min(_affordable(passes, depth), 8 if lanes == 1 else 16) // lanes)


def _moves(access: Instruction, depth: int) -> bool:
    return bool(access.operands) or any(stride != 0 for stride in access.detail.strides[depth:])


def _by_extents(kernel: Kernel) -> dict[tuple[Extent, ...], list[Pass]]:
    groups: dict[tuple[Extent, ...], list[Pass]] = {}
    for one in kernel.passes:
        if one.extents:
            groups.setdefault(one.extents, []).append(one)
    return groups


def _factors(extents: tuple[Extent, ...], lanes: int) -> tuple[tuple[Extent, int], ...]:
    return tuple(zip(extents, (*[1] * (len(extents) - 1), lanes)))


def _product(extents: tuple[Extent, ...], lanes: int = 1) -> int | None:
    """The number of packs in some loops, if that is constant."""
    total = 1
    for extent, divisor in _factors(extents, lanes):
        if not isinstance(extent, int):
            return None
        total *= ceiling(extent, divisor)
    return total


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
