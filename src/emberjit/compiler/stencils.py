"""Rewrites of a batch's tasks that spare passes over an array of which most is overwritten."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from emberjit.compiler.bounds import at_most, count, nonnegative, product
from emberjit.compiler.tasks import Access, Buffer, Task, copy_task
from emberjit.compiler.tuning import SERIAL
from emberjit.ir.sizes import Size, hint


class _Grid(NamedTuple):
    """Elements of a buffer."""

    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


def rewrite_stencils(tasks: list[Task]) -> list[Task]:
    return _alternated(_with_borders_only(tasks))


def _with_borders_only(tasks: list[Task]) -> list[Task]:
    """`out = zeros_like(u); out[1:-1, 1:-1] = ...` fills only the border."""
    unread: dict[Buffer | None, Task] = {}
    borders: dict[Task, list[Task]] = {}
    for task in tasks:
        for access in task.accesses[1:]:
            unread.pop(access.buffer, None)
        target = task.target
        filler = unread.pop(target.buffer, None)
        if task.size < SERIAL // 2 or task.reduction is not None or target.buffer is None:
            continue
        if filler is not None and (border := _border(task)) is not None:
            borders[filler] = [_restricted(filler, grid) for grid in border]
        whole = _Grid((target.buffer.span,), (1,), 0)
        if _grid(task) == whole and target.dtype == target.buffer.dtype:
            unread[target.buffer] = task
    return [part for task in tasks for part in borders.get(task, [task])]


def _alternated(tasks: list[Task]) -> list[Task]:
    """A stencil that updates an array goes through a temporary, which is then copied back.

    Of two such steps, the first copies to a twin of the array instead, and the second reads that.
    Each copy is then free to join the kernel that computes it, and the temporaries vanish.
    """
    for buffer, steps in _write_backs(tasks).items():
        twin = Buffer(buffer.dtype, buffer.span)
        pairs = list(zip(steps[::2], steps[1::2]))
        leaving, returning = {first for first, _ in pairs}, {second for _, second in pairs}
        rewritten: list[Task] = []
        current = buffer
        differing: _Grid | None = None  # outside which the two are known to be equal
        for task in tasks:
            previous = current
            current = twin if task in leaving else buffer if task in returning else current
            rewritten.append(task if current is buffer else _moved(task, buffer, twin))
            if current is not previous and differing != _grid(task):
                differing = _grid(task)
                target, source = (Access(one, one.dtype, (1,), 0) for one in (current, previous))
                copy = copy_task(task, (buffer.span,), target, source)
                rewritten += [_restricted(copy, grid) for grid in _border(task) or ()]
                if current is buffer and buffer.is_input:
                    break  # another thread may be writing the rest of it
            elif current is previous and task.target.buffer is buffer:
                differing = None
        else:
            tasks = rewritten
    return tasks


def _write_backs(tasks: list[Task]) -> dict[Buffer, list[Task]]:
    """Copies to most of an array, of a temporary that was computed from its neighbours there."""
    found: dict[Buffer, list[Task]] = {}
    makers: dict[Buffer | None, Task] = {}
    for task in tasks:
        target = task.target
        if target.buffer is None or task.size < SERIAL // 2 or task.reduction is not None:
            continue
        if target.buffer.root is None:
            makers[target.buffer] = task
        elif [one.operation for one in task.instructions] == ["load"]:
            maker = makers.get(task.accesses[1].buffer)
            reads = [] if maker is None else maker.accesses[1:]
            is_shifted = any(a.buffer is target.buffer and a.offset != target.offset for a in reads)
            if is_shifted and _border(task) is not None:
                found.setdefault(target.buffer, []).append(task)
    return {buffer: steps for buffer, steps in found.items() if len(steps) > 1}


def _grid(task: Task) -> _Grid:
    return _Grid(task.extents, task.target.strides, task.target.offset)


def _border(task: Task) -> list[_Grid] | None:
    """What a task leaves of a buffer without gaps, if that is evident and little."""
    buffer, (extents, strides, offset) = task.target.buffer, _grid(task)
    if buffer is None or buffer.dtype != task.target.dtype or strides[-1:] != (1,):
        return None
    root = buffer.root
    if root and (buffer.span != product(root.sizes) or not all(map(nonnegative, root.strides))):
        return None
    if 4 * count(extents) < 3 * hint(buffer.span):
        return None
    # A loop of changing length is not known to have a second trip, so a gap after each comes first.
    for between in 0, 1:
        grids, reach = [_Grid((offset,), (1,), 0)], extents[-1]
        for loop in reversed(range(len(extents) - 1)):
            gaps = (*extents[:loop], extents[loop] - between, strides[loop] - reach)
            grids.append(_Grid(gaps, (*strides[: loop + 1], 1), offset + reach))
            reach = (extents[loop] - 1) * strides[loop] + (reach if between else strides[loop])
        grids.append(_Grid((buffer.span - offset - reach,), (1,), offset + reach))
        grids = [grid for grid in grids if 0 not in grid.extents]
        if all(size in extents or at_most(1, size) for grid in grids for size in grid.extents):
            return grids
    return None


def _restricted(task: Task, grid: _Grid) -> Task:
    """A task of one loop, at only these values of its counter."""
    accesses = tuple(
        one._replace(
            strides=tuple(one.strides[0] * stride for stride in grid.strides),
            offset=one.offset + one.strides[0] * grid.offset,
        )
        for one in task.accesses
    )
    return replace(task, extents=grid.extents, kept=len(grid.extents), accesses=accesses).merged()


def _moved(task: Task, old: Buffer, new: Buffer) -> Task:
    if all(one.buffer is not old for one in task.accesses):
        return task
    accesses = (one._replace(buffer=new) if one.buffer is old else one for one in task.accesses)
    return replace(task, accesses=tuple(accesses))
