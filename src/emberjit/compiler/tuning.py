"""Choices that change only speed, and the rewrites of single tasks that follow from them."""

from __future__ import annotations

from dataclasses import replace

from emberjit.compiler.bounds import count, product, quotient
from emberjit.compiler.tasks import PRODUCT, Access, Buffer, Task, copy_task
from emberjit.compiler.windows import dense_strides
from emberjit.ir.sizes import hint

SERIAL = 1 << 16  # elements that one worker may visit while the others wait
FEW_ROWS = 8
FEW_COLUMNS = 256
CHUNK = 1 << 14
REUSE = 32  # visits to each element of a strided operand that repay a contiguous copy


class Tuning:
    """The choices for a CPU. `size` is the number of elements in all the rows."""

    lanes = 8  # a typical vector, for weighing one loop against another

    def starves(self, rows: int, size: int) -> bool:
        """Whether so few rows would leave most of the device idle for long."""
        return rows < FEW_ROWS and size >= SERIAL

    def chunk(self, rows: int, size: int, by_columns: bool) -> int | None:
        """How many elements of a row to reduce apart from the rest, if it is to be split."""
        if rows >= (FEW_COLUMNS if by_columns else FEW_ROWS) or size < rows * 1024:
            return None
        return CHUNK // rows if by_columns else CHUNK


def tune(task: Task, tuning: Tuning) -> list[Task]:
    if task.size < SERIAL or task.reduction == PRODUCT:
        return [task]
    if task.reduction is None:
        return _with_packed_operands(task)
    elements = tuning.chunk(hint(task.rows), task.size, task.reduces_columns)
    return [task] if elements is None else _in_two_stages(task, elements)


def _in_two_stages(task: Task, elements: int) -> list[Task]:
    """Reduce chunks, then their results. The chunks do not depend on the number of threads."""
    kept, target = task.kept, task.target
    rows, length, inner = task.extents[:kept], task.extents[kept], task.extents[kept + 1 :]
    chunk = max(1, elements // count(inner))
    if chunk >= hint(length):
        return [task]
    exact = quotient(length, chunk)
    chunks = (length + (chunk - 1)) // chunk if exact is None else exact

    first = task.with_loops(
        (chunks, *rows, chunk, *inner), kept + 1, lambda strides: (strides[kept] * chunk, *strides)
    )
    partial = Buffer(target.dtype, chunks * product(rows))
    layout = dense_strides((chunks, *rows), range(kept + 1))
    place = Access(partial, target.dtype, layout + (0,) * (1 + len(inner)), 0)
    first = replace(first, accesses=(place, *first.accesses[1:]))
    first = replace(first, limit=length) if exact is None else first.merged()

    source = Access(partial, target.dtype, (*layout[1:], layout[0]), 0)
    second = copy_task(
        task, (*rows, chunks), target._replace(strides=target.strides[: kept + 1]), source
    )
    return [first, replace(second, kept=kept, reduction=task.reduction)]


def _with_packed_operands(task: Task) -> list[Task]:
    """Copy beforehand each small operand that the last loop would pick from again and again."""
    copies, accesses = [], list(task.accesses)
    for number, access in enumerate(accesses):
        if not number or access.buffer is None or access.gathered or access.strides[-1] in (0, 1):
            continue
        loops = [loop for loop, stride in enumerate(access.strides) if stride != 0]
        extents = tuple(task.extents[loop] for loop in loops)
        if count(extents) * REUSE > task.size or hint(extents[-1]) < 8:
            continue
        packed, layout = (
            Buffer(access.dtype, product(extents)),
            dense_strides(extents, range(len(loops))),
        )
        source = access._replace(strides=tuple(access.strides[loop] for loop in loops))
        copies.append(copy_task(task, extents, Access(packed, access.dtype, layout, 0), source))
        by_loop = dict(zip(loops, layout))
        strides = tuple(by_loop.get(loop, 0) for loop in range(len(task.extents)))
        accesses[number] = Access(packed, access.dtype, strides, 0)
    return [*copies, replace(task, accesses=tuple(accesses))]
