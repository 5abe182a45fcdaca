"""Grouping tasks into kernels.

The tasks of a kernel share its rows: the outer loops of each are split until they are the same
loops. A reduction fixes how many rows there are; with none, every element is a row. A task may
join a kernel if no element that one of them writes is touched by the other *in a different row*.
Within a row, it shares a pass with others of its length if they meet only at the same element,
and otherwise gets a later pass, by which time the row is in the cache.

A task only ever moves up, to the last kernel that it depends on or to a later one, so program
order between dependent tasks is kept without a search for cycles. A matrix product is a
kernel by itself, and is passed only on the way to a kernel that the task depends on, so that equal
layers keep equal kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from emberjit.compiler.bounds import apart, at_most, product, quotient, reach
from emberjit.compiler.tasks import PRODUCT, Access, Buffer, Task
from emberjit.compiler.tuning import SERIAL, Tuning
from emberjit.ir.sizes import Size, hint

MAX_TASKS = 16
MAX_INSTRUCTIONS = 400
MAX_ACCESSES = 48
TIED = 1 << 12  # elements, up to which sharing anything at all is a reason to share a kernel
LOOK_BACK = 4  # kernels that a task tries to join


@dataclass(eq=False)
class Group:
    """`tasks` in program order, and the same fitted to the rows and sorted into `passes`."""

    tasks: list[Task]
    rows: tuple[Size, ...]
    passes: list[list[Task]]
    buffers: set[Buffer] = field(default_factory=set)


def fuse(tasks: Sequence[Task], tuning: Tuning) -> list[Group]:
    """Kernels for tasks between which nothing else happens, in the order to run them."""
    groups: list[Group] = []
    last_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    last_check = last_product = -1
    for task in tasks:
        written = task.target.buffer
        read = {access.buffer for access in task.accesses[1:] if access.buffer is not None}
        needed = max((last_write.get(buffer, -1) for buffer in read), default=-1)
        earliest = needed
        if written is not None:
            # An input is written only once the checks before it have passed.
            barrier = last_check + 1 if written.is_input else -1
            earliest = max(needed, last_use.get(written, -1), barrier)
        for number in _candidates(earliest, len(groups)):
            group = groups[number]
            if number == needed or (number > last_product and _has_affinity(group, task)):
                joined = _joined(group, [task], tuning)
                if joined is not None:
                    groups[number] = joined
                    break
        else:
            number = len(groups)
            groups.append(Group([task], task.extents[: task.kept], [[task]]))
        if task.reduction == PRODUCT:
            last_product = number
        if written is None:
            last_check = max(last_check, number)
        else:
            last_write[written] = number
            read.add(written)
        groups[number].buffers |= read
        for buffer in read:
            last_use[buffer] = max(last_use.get(buffer, -1), number)
    return _with_feeders(groups, tuning)


def _with_feeders(groups: list[Group], tuning: Tuning) -> list[Group]:
    """Merge neighbours that began as strangers, if a later task needed a large result of each."""
    merged: list[Group] = []
    for group in groups:
        while merged and _feeds(merged[-1], group):
            joined = _joined(merged[-1], group.tasks, tuning)
            if joined is None:
                break
            joined.buffers = merged.pop().buffers | group.buffers
            group = joined
        merged.append(group)
    return merged


def _feeds(first: Group, second: Group) -> bool:
    if any(task.target.buffer is None for task in first.tasks) and any(
        task.target.buffer is not None and task.target.buffer.is_input for task in second.tasks
    ):
        return False
    large = {task.target.buffer for task in first.tasks if hint(task.rows) >= SERIAL} - {None}
    return any(one.buffer in large for task in second.tasks[1:] for one in task.accesses[1:])


def _candidates(earliest: int, groups: int) -> Iterator[int]:
    if 0 <= earliest < groups:
        yield earliest
    yield from reversed(range(max(earliest + 1, groups - LOOK_BACK), groups))


def _has_affinity(group: Group, task: Task) -> bool:
    """Kernels follow each other at no cost, so strangers stay apart and are compiled once each.

    Work on equal rows around reductions is the exception: a later task tends to need both.
    """
    if task.target.buffer is None:
        return False
    # A number that many tasks read, such as the scale of all gradients, does not tie them together.
    is_long = task.size >= TIED
    moving = (one for one in task.accesses[1:] if not is_long or any(s != 0 for s in one.strides))
    if any(one.buffer in group.buffers for one in moving):
        return True
    reduces = any(other.reduction for other in group.tasks)
    return reduces and task.reduction is not None and task.size >= SERIAL


def _joined(group: Group, further: list[Task], tuning: Tuning) -> Group | None:
    tasks = [*group.tasks, *further]
    if (
        len(tasks) > MAX_TASKS
        or sum(len(one.instructions) for one in tasks) > MAX_INSTRUCTIONS
        or sum(len(one.accesses) for one in tasks) > MAX_ACCESSES
        or any(one.reduction == PRODUCT for one in tasks)
    ):
        return None
    if any(one.limit is not None for one in tasks):
        # Chunked reductions write only temporaries of their own, which none of the others reads.
        kinds = {(one.limit, one.extents, one.kept, one.reduces_columns) for one in tasks}
        return Group(tasks, group.rows, [tasks], group.buffers) if len(kinds) == 1 else None
    total = _number_of_rows(tasks, tuning)
    if total is None:
        return None
    marks = [_marks(one) for one in tasks]
    outer = {mark for own in marks for mark in own if hint(mark) <= hint(total)}
    row_marks = sorted((outer | {total}) - {1}, key=hint)
    rows = _steps(row_marks)
    if rows is None:
        return None

    # Tasks of one length get the same inner loops where they can, so that they may share a pass.
    inner: dict[Size, set[Size]] = {}
    for own in marks:
        inner.setdefault(own[-1], set()).update(m for m in own if hint(m) > hint(total))
    passes: list[list[Task]] = []
    for one, own in zip(tasks, marks):
        fitted = _refined(one, row_marks + sorted(inner[own[-1]], key=hint), len(rows))
        if fitted is None:
            deeper = [mark for mark in own if hint(mark) > hint(total)]
            fitted = _refined(one, row_marks + deeper, len(rows))
        if fitted is None or not _place(fitted, passes, len(rows)):
            return None
    return Group(tasks, tuple(rows), passes, group.buffers)


def _number_of_rows(tasks: list[Task], tuning: Tuning) -> Size | None:
    reductions = [task for task in tasks if task.reduction is not None]
    if not reductions:
        total = tasks[0].rows
        return total if all(task.rows == total for task in tasks) else None
    total, by_columns = reductions[0].rows, reductions[0].reduces_columns
    for task in tasks:
        if task.reduction is not None:
            if task.rows != total or task.reduces_columns != by_columns:
                return None
        elif task.rows != total:
            is_serialised = tuning.starves(hint(total), task.size)
            if by_columns or is_serialised or task.size <= hint(total):
                return None
    return total


def _marks(task: Task) -> list[Size]:
    """How many iterations the first loop, the first two loops and so on make together."""
    return [product(task.extents[: loops + 1]) for loops in range(len(task.extents))] or [1]


def _steps(marks: list[Size]) -> list[Size] | None:
    """The extents of the loops that have these marks."""
    extents = []
    for before, mark in zip([1, *marks], marks):
        extent = quotient(mark, before)
        if extent is None:
            return None
        extents.append(extent)
    return extents


def _refined(task: Task, marks: list[Size], rows: int) -> Task | None:
    """The task with its loops split at further marks."""
    extents = _steps(marks)
    if extents is None:
        return None
    if tuple(extents) == task.extents:
        return task
    own, loop = _marks(task), 0
    sources: list[tuple[int, Size]] = []
    for mark in marks:
        scale = quotient(own[loop], mark) if loop < len(task.extents) else None
        if scale is None:
            return None
        sources.append((loop, scale))
        loop += mark == own[loop]
    if loop != len(task.extents):
        return None
    kept = len(extents) if task.reduction is None else rows
    return task.with_loops(extents, kept, lambda strides: [strides[k] * by for k, by in sources])


def _place(task: Task, passes: list[list[Task]], rows: int) -> bool:
    """Put the task in the first pass where it may be, unless it needs another row's work."""
    earliest = 0
    for number, others in enumerate(passes):
        for other in others:
            for mine, theirs in _conflicts(task, other):
                is_same = mine == theirs and task.extents == other.extents
                if not is_same and not _stay_in_their_row(task, mine, other, theirs, rows):
                    return False
                is_reduced = other.reduction is not None and theirs is other.target
                is_at_once = is_same and not is_reduced
                earliest = max(earliest, number if is_at_once else number + 1)
    for others in passes[earliest:]:
        if others[0].extents == task.extents:
            others.append(task)
            return True
    passes.append([task])
    return True


def _conflicts(task: Task, other: Task) -> Iterator[tuple[Access, Access]]:
    if other.target.buffer is not None:
        for access in task.accesses:
            if access.buffer is other.target.buffer:
                yield access, other.target
    if task.target.buffer is not None:
        for access in other.accesses[1:]:
            if access.buffer is task.target.buffer:
                yield task.target, access


def _stay_in_their_row(task: Task, mine: Access, other: Task, theirs: Access, rows: int) -> bool:
    if rows == 0:
        return True
    if mine.gathered or theirs.gathered or mine.dtype != theirs.dtype:
        return False
    if mine.strides[:rows] != theirs.strides[:rows]:
        return False
    first = reach(task.extents[rows:], mine.strides[rows:], mine.offset)
    second = reach(other.extents[rows:], theirs.strides[rows:], theirs.offset)
    if first is None or second is None:
        return False
    # Rows are apart if the distance from either one's start to either one's end fits between them.
    widths = {high - low + 1 for low, _ in (first, second) for _, high in (first, second)}
    widest = max(widths, key=hint)
    if not all(at_most(width, widest) for width in widths):
        return False
    return apart(task.extents[:rows], mine.strides[:rows], widest)
