"""Lets a product's kernel take in its *siblings* and its *epilogue*.

Siblings have one left operand, as queries, keys and values do. An epilogue is a pointwise kernel on
the elements of a product's target. The tasks of such a group are products, each followed by those
of its epilogue, which have the loops of its target.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from emberjit.compiler.bounds import quotient
from emberjit.compiler.fusion import Group
from emberjit.compiler.tasks import PRODUCT, Access, Task
from emberjit.ir.products import ATTEND, COLUMNS, DEPTH, MULTIPLY
from emberjit.ir.sizes import Size, hint

LOOK_BACK = 4  # kernels past which a product waits for its epilogue
MOST_SIBLINGS = 3
MOST_ACCESSES = 10  # of an epilogue, so that the arguments of all siblings fit in one block
FEWEST_COLUMNS = 8


def absorb(groups: Sequence[Group]) -> list[Group]:
    result: list[Group] = []
    for group in groups:
        number = _movable_product(result)
        tasks = None if number is None else _extended(result[number].tasks, group.tasks)
        if number is not None and tasks is not None:
            group = Group(tasks, result.pop(number).rows, [tasks])
        result.append(group)
    return result


def records(tasks: Sequence[Task]) -> list[tuple[Task, list[Task]]]:
    """Each product of a group, with its epilogue."""
    found: list[tuple[Task, list[Task]]] = []
    for task in tasks:
        if task.reduction == PRODUCT:
            found.append((task, []))
        else:
            found[-1][1].append(task)
    return found


def in_place(product: Task, epilogue: list[Task]) -> tuple[Task, list[Task]]:
    """Keep sums that only the epilogue reads where its last result goes, if that fits them."""
    sums, result = _in_target_loops(product), epilogue[-1].target
    uses = sum(
        one.buffer is result.buffer for task in (product, *epilogue) for one in task.accesses
    )
    if uses > 1 or (result.dtype, result.strides) != (sums.dtype, sums.strides):
        return product, epilogue

    def moved(access: Access) -> Access:
        if access.buffer is not sums.buffer:
            return access
        return access._replace(buffer=result.buffer, offset=result.offset)

    tasks = (product, *epilogue)
    first, *rest = (replace(task, accesses=tuple(map(moved, task.accesses))) for task in tasks)
    return first, rest


def _in_target_loops(product: Task) -> Access:
    """A product's target, as its epilogue sees it."""
    pairs = zip(product.extents[:DEPTH], product.target.strides)
    return product.target._replace(strides=tuple(0 if n == 1 else stride for n, stride in pairs))


def _movable_product(groups: list[Group]) -> int | None:
    """The last product, if it could as well run after the kernels that follow it."""
    for number in reversed(range(max(0, len(groups) - LOOK_BACK), len(groups))):
        tasks = groups[number].tasks
        if tasks[0].reduction == PRODUCT:
            later = [task for group in groups[number + 1 :] for task in group.tasks]
            is_free = tasks[0].kind != ATTEND and not any(_meetings(tasks, later))
            return number if is_free else None
    return None


def _meetings(first: Sequence[Task], second: Sequence[Task]) -> Iterator[tuple[Task, int, Access]]:
    """Where the second touch a buffer of the first, and one writes: a task of the first, the number
    of its access, and the other access."""
    for task in first:
        for number, mine in enumerate(task.accesses):
            for other in second if mine.buffer is not None else ():
                for theirs in other.accesses[: 1 if number else None]:
                    if theirs.buffer is mine.buffer:
                        yield task, number, theirs


def _extended(tasks: list[Task], further: list[Task]) -> list[Task] | None:
    found = records(tasks)
    product, epilogue = found[-1]
    if hint(product.extents[COLUMNS]) < FEWEST_COLUMNS:
        return None
    if further[0].reduction == PRODUCT:
        is_sibling = len(found) < MOST_SIBLINGS and _are_siblings(product, further[0])
        return tasks + further if is_sibling and not any(_meetings(tasks, further)) else None

    fitted = [one for task in further if (one := _fitted(task, product)) is not None]
    if len(fitted) < len(further) or sum(map(_arguments, epilogue + fitted)) > MOST_ACCESSES:
        return None
    if not any(_meetings([product, *epilogue], fitted)):
        return None
    # A thread has finished the same part of each earlier sibling that is as large, and no other.
    for task, number, theirs in _meetings(tasks, fitted):
        mine = task.accesses[number]
        if task.reduction == PRODUCT:
            if number:
                return None
            mine = _in_target_loops(task)
        if mine != theirs or mine.gathered or task.extents[:DEPTH] != product.extents[:DEPTH]:
            return None
    return tasks + fitted


def _arguments(task: Task) -> int:
    """In accesses, each of which takes at most eight slots."""
    scalars = sum(one.operation == "argument" for one in task.instructions)
    return len(task.accesses) + (scalars + 7) // 8


def _are_siblings(first: Task, second: Task) -> bool:
    def likeness(task: Task) -> object:
        extents = [extent for loop, extent in enumerate(task.extents) if loop != COLUMNS]
        return task.kind, extents, task.accesses[1], task.accesses[2].strides[COLUMNS:]

    is_wide = hint(second.extents[COLUMNS]) >= FEWEST_COLUMNS
    return first.kind == MULTIPLY and is_wide and likeness(first) == likeness(second)


def _fitted(task: Task, product: Task) -> Task | None:
    """A pointwise task in the loops of a product's target, if they split its own."""
    if task.reduction is not None or task.target.buffer is None:
        return None
    extents, strides = product.extents[:DEPTH], product.target.strides
    loops = [loop for loop, extent in enumerate(extents) if extent != 1]
    loops.sort(key=lambda loop: hint(strides[loop]))
    sources: dict[int, tuple[int, Size]] = {}
    for own, extent in enumerate(task.extents):
        rest: Size | None = extent
        while rest != 1:
            rest = quotient(rest, extents[loops[-1]]) if loops and rest is not None else None
            if rest is None:
                return None
            sources[loops.pop()] = own, rest
    if loops:
        return None

    def split(own: tuple[Size, ...]) -> list[Size]:
        return [own[sources[k][0]] * sources[k][1] if k in sources else 0 for k in range(DEPTH)]

    return task.with_loops(extents, DEPTH, split)
