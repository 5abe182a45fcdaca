"""Choices that change only speed, and the rewrites of single tasks that follow from them."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import torch

from emberjit.compiler.bounds import count, product, quotient
from emberjit.compiler.tasks import PRODUCT, Access, Buffer, Task, copy_task
from emberjit.compiler.windows import dense_strides
from emberjit.ir.loops import Instruction, Literal
from emberjit.ir.sizes import Size, hint, terms_of

SERIAL = 1 << 16  # elements that one worker may visit while the others wait
FEW_ROWS = 8
FEW_COLUMNS = 256
CHUNK = 1 << 14
BAND = 128  # rows of a large matrix that are read side by side, for a sum over its columns
SHORT = 16  # terms of a reduction that may be written out
REUSE = 32  # visits to each element of a strided operand that repay a contiguous copy


class Tuning:
    """The choices for a CPU. `size` is the number of elements in all the rows."""

    lanes = 8  # a typical vector, for weighing one loop against another

    def starves(self, rows: int, size: int) -> bool:
        """Whether so few rows would leave most of the device idle for long."""
        return rows < FEW_ROWS and size >= SERIAL

    def chunk(self, rows: int, size: int, by_columns: bool) -> int | None:
        """How many elements of a row to reduce apart from the rest, if it is to be split."""
        if by_columns and rows >= FEW_COLUMNS and size >= max(4 * SERIAL, 4 * BAND * rows):
            return BAND
        if rows >= (FEW_COLUMNS if by_columns else FEW_ROWS) or size < rows * 1024:
            return None
        return CHUNK // rows if by_columns else CHUNK


def tune(task: Task, tuning: Tuning) -> list[Task]:
    if task.size < SERIAL or task.reduction == PRODUCT:
        return [task]
    if task.reduction is None:
        return _with_packed_operands(task)
    if _is_short_and_shared(task):
        return _with_packed_operands(_written_out(task))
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
    target = target._replace(strides=target.strides[: kept + 1])
    if (task.reduction, target.dtype) != ("add", torch.float32):
        second = copy_task(task, (*rows, chunks), target, source)
        return [first, replace(second, kept=kept, reduction=task.reduction)]
    # The last additions are of the largest numbers, and would make most of the error.
    total = Access(Buffer(torch.float64, product(rows)), torch.float64, (*layout[1:], 0), 0)
    second = replace(_converting(task, (*rows, chunks), total, source), kept=kept, reduction="add")
    target, total = (one._replace(strides=one.strides[:kept]) for one in (target, total))
    return [first, second, _converting(task, rows, target, total)]


def _converting(like: Task, extents: tuple[Size, ...], target: Access, source: Access) -> Task:
    copy = copy_task(like, extents, target, source)
    cast = Instruction("cast", target.dtype, (0,))
    return replace(copy, instructions=[*copy.instructions, cast], result=1)


def _is_short_and_shared(task: Task) -> bool:
    """As in the distances between two sets of points. Such a reduction is quicker with a row in
    each lane, once the operand that changes from row to row is packed."""
    terms, last = task.extents[-1], task.kept - 1
    if task.kept != len(task.extents) - 1 or last < 1 or not isinstance(terms, int):
        return False
    if terms > SHORT or terms * len(task.instructions) > 160 or terms * len(task.accesses) > 48:
        return False
    strided = [one for one in task.accesses[1:] if one.strides[last] not in (0, 1)]
    return bool(strided) and all(_repays_packing(one, task.extents[:-1]) for one in strided)


def _written_out(task: Task) -> Task:
    """A reduction over one short loop as pointwise arithmetic, which combines terms in pairs."""
    assert task.reduction is not None
    dtype = task.target.dtype
    accesses = {task.target._replace(strides=task.target.strides[:-1]): 0}
    numbers: dict[Instruction, int] = {}

    def emit(instruction: Instruction) -> int:
        return numbers.setdefault(instruction, len(numbers))

    def term(step: int) -> int:
        own: list[int] = []
        for operation, kind, operands, detail in task.instructions:
            if operation in ("load", "index"):
                one = task.accesses[detail]
                one = one._replace(
                    strides=one.strides[:-1], offset=one.offset + step * one.strides[-1]
                )
                detail = accesses.setdefault(one, len(accesses))
            own.append(emit(Instruction(operation, kind, tuple(own[k] for k in operands), detail)))
        return own[task.result]

    def combined(steps: range, operation: str) -> int:
        if len(steps) == 1:
            return term(steps[0])
        halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        return emit(Instruction(operation, dtype, tuple(combined(h, operation) for h in halves)))

    result = combined(range(hint(task.extents[-1])), task.reduction)
    if task.reduction == "add" and dtype.is_floating_point:  # a sum of negative zeros is positive
        zero = emit(Instruction("constant", dtype, (), Literal("0.0")))
        result = emit(Instruction("add", dtype, (result, zero)))
    return Task(
        task.position, task.calls, task.extents[:-1], (*accesses,), [*numbers], result, task.kept
    )


def _repays_packing(access: Access, extents: tuple[Size, ...]) -> bool:
    if access.buffer is None or access.gathered or hint(extents[-1]) < 8:
        return False
    moving = (extent for extent, stride in zip(extents, access.strides) if stride != 0)
    return count(moving) * REUSE <= count(extents)


def _with_packed_operands(task: Task) -> list[Task]:
    """Copy beforehand each small operand that the last loop would pick from again and again."""
    alike: dict[Access, list[int]] = {}
    for number, access in enumerate(task.accesses):
        if number and access.strides[-1] not in (0, 1) and _repays_packing(access, task.extents):
            fixed = dict(terms_of(access.offset)).get((), 0)
            alike.setdefault(access._replace(offset=access.offset - fixed), []).append(number)
    copies, accesses = [], list(task.accesses)
    for numbers in alike.values():
        # Those at even distances, such as the coordinates of points, are copied together.
        numbers.sort(key=lambda number: hint(accesses[number].offset))
        steps = {accesses[b].offset - accesses[a].offset for a, b in pairwise(numbers)}
        step = steps.pop() if len(steps) == 1 else 0
        for run in [[number] for number in numbers] if step == 0 else [numbers]:
            first = accesses[run[0]]
            loops = [loop for loop, stride in enumerate(first.strides) if stride != 0]
            extents = (len(run), *(task.extents[loop] for loop in loops))
            layout = dense_strides(extents, range(len(extents)))
            packed = Access(Buffer(first.dtype, product(extents)), first.dtype, layout, 0)
            source = first._replace(strides=(step, *(first.strides[loop] for loop in loops)))
            copies.append(copy_task(task, extents, packed, source).merged())
            by_loop = dict(zip(loops, layout[1:]))
            strides = tuple(by_loop.get(loop, 0) for loop in range(len(task.extents)))
            for place, number in enumerate(run):
                accesses[number] = packed._replace(strides=strides, offset=place * layout[0])
    return [*copies, replace(task, accesses=tuple(accesses))]
