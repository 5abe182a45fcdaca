"""Matrix products as tasks: their axes sorted into the loops of the product kernel."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from emberjit.compiler.bounds import count, product
from emberjit.compiler.dataflow import Value
from emberjit.compiler.evaluation import Evaluation
from emberjit.compiler.indices import counter
from emberjit.compiler.tasks import PRODUCT, Access, Buffer, Place, Task, copy_task
from emberjit.compiler.windows import dense_strides, memory_order
from emberjit.ir import terms
from emberjit.ir.products import (
    ATTEND,
    BATCH_LOOPS,
    COLUMNS,
    CONVOLVE,
    DEPTH,
    ROWS,
    AttentionOptions,
    WindowAxis,
)
from emberjit.ir.sizes import Size, hint

FEW_ROWS = 32  # fewer are worth copying together, so that the right operand is read only once

_LEFT, _RIGHT, _ADDEND = 1, 2, 3


def product_tasks(value: Value, place: Place, position: int) -> list[Task]:
    """The product, after the copies that its operands need. They are all in memory."""
    if isinstance(value.term, terms.Convolution):
        return [_convolution(value, place, position)]
    if isinstance(value.term, terms.Attention):
        return [_attention(value, place, position)]
    task, copies = _along_axes(value, place, position), list[Task]()

    def densify(task: Task, number: int, loops: list[int]) -> Task:
        access = task.accesses[number]
        extents = tuple(task.extents[loop] for loop in loops)
        layout = dense_strides(extents, range(len(loops)))
        dense = Access(Buffer(access.dtype, product(extents)), access.dtype, layout, 0)
        source = access._replace(strides=tuple(access.strides[loop] for loop in loops))
        copies.append(copy_task(task, extents, dense, source).merged())
        by_loop = dict(zip(loops, layout))
        accesses = list(task.accesses)
        strides = tuple(by_loop.get(loop, 0) for loop in range(len(task.extents)))
        accesses[number] = dense._replace(strides=strides)
        return replace(task, accesses=tuple(accesses))

    summed = list(range(task.kept, len(task.extents)))
    for number in _LEFT, _RIGHT:
        if not _run_on(task, number, summed):
            task = densify(task, number, _moving(task, number) + summed)
    task, column = _oriented(task.merged())
    rows = [loop for loop in range(task.kept) if loop != column and _is_still(task, _RIGHT, loop)]
    is_scattered = _run_on(task, 0, rows) and not _run_on(task, _LEFT, rows)
    if is_scattered and max(hint(task.extents[loop]) for loop in rows) < FEW_ROWS:
        task = densify(task, _LEFT, [*_moving(task, _LEFT), *range(task.kept, len(task.extents))])
    if column is not None and task.accesses[_ADDEND:] and task.accesses[-1].strides[column] != 1:
        task = densify(task, _ADDEND, sorted({*_moving(task, _ADDEND), column}))
    return [*copies, _in_kernel_order(*_oriented(task.merged()))]


def _access(operand: Value, sizes: tuple[Size, ...], rank: int) -> Access:
    """Where an operand lies that broadcasts to the first `rank` of some loops."""
    evaluation = Evaluation(sizes)
    evaluation.element(operand, tuple(counter(axis, len(sizes)) for axis in range(rank)))
    (access,) = evaluation.accesses
    return access


def _convolution(value: Value, place: Place, position: int) -> Task:
    term = value.term
    assert isinstance(term, terms.Convolution)
    weights, images = (_access(operand, operand.term.sizes, 4) for operand in value.operands)
    (count_of_images, all_filters, *windows), (_, channels, *taps) = term.sizes, term.left.sizes
    filters, depth = all_filters // term.groups, channels * product(taps)
    (image_step, filter_step, *_), (outer, channel_step, *strides) = place.strides, images.strides

    def loops(image: Size, group: Size, *rest: Size, idle: int = 0) -> tuple[Size, ...]:
        return (*[idle] * (BATCH_LOOPS - 2), image, group, *rest)

    along = loops(image_step, filters * filter_step, filter_step, 1, 0)
    accesses = (
        Access(place.buffer, term.dtype, along, place.offset),
        weights._replace(strides=loops(0, filters * depth, depth, 0, 1)),
        images._replace(strides=loops(outer, channels * channel_step, 0, 0, 0)),
    )
    columns = (
        term.right.sizes[2:],
        strides,
        windows,
        taps,
        term.steps,
        term.paddings,
        term.dilations,
    )
    window = channel_step, *(size for axis in zip(*columns) for size in WindowAxis(*axis))
    extents = loops(count_of_images, term.groups, filters, product(windows), depth, idle=1)
    task = Task(position, [value.call], extents, accesses, [], 0, DEPTH, PRODUCT)
    return replace(task, kind=CONVOLVE, options=window)


def _attention(value: Value, place: Place, position: int) -> Task:
    term = value.term
    assert isinstance(term, terms.Attention)
    *batch, queries, width = term.sizes
    keys, idle = term.right.sizes[-2], BATCH_LOOPS - len(batch)

    def in_loops(access: Access, *loops: int) -> Access:
        """Its last two axes are those loops."""
        last = dict(zip(loops, access.strides[-2:]))
        inner = (last.get(loop, 0) for loop in (ROWS, COLUMNS, DEPTH))
        return access._replace(strides=(*[0] * idle, *access.strides[:-2], *inner))

    target = Access(place.buffer, term.dtype, place.strides, place.offset)
    accesses = [in_loops(target, ROWS, DEPTH)]
    roles = (ROWS, DEPTH), (COLUMNS, DEPTH), (COLUMNS, DEPTH), (ROWS, COLUMNS)
    for operand, loops in zip(value.operands, roles):
        sizes = operand.term.sizes
        accesses.append(in_loops(_access(operand, sizes, len(sizes)), *loops))
    extents = (*[1] * idle, *batch, queries, keys, width)
    by_bools = term.mask is not None and not term.mask.dtype.is_floating_point
    options = AttentionOptions(term.scale, int(term.is_causal), int(by_bools))
    task = Task(position, [value.call], extents, tuple(accesses), [], 0, DEPTH, PRODUCT)
    return replace(task, kind=ATTEND, options=options)


def _along_axes(value: Value, place: Place, position: int) -> Task:
    """A task with a loop for each axis: the result's in the order of its memory, then the sum's."""
    term = value.term
    assert isinstance(term, terms.Product)
    rank = len(term.sizes)
    sizes = (*term.sizes, *term.left.sizes[rank:])
    accesses = [
        Access(place.buffer, term.dtype, place.strides + (0,) * len(sizes[rank:]), place.offset)
    ]
    for operand, axes in zip(value.operands, (len(sizes), len(sizes), rank)):
        accesses.append(_access(operand, sizes, axes))
    larger = max(_LEFT, _RIGHT, key=lambda k: count(value.operands[k - 1].term.sizes))
    summed = memory_order(sizes[rank:], accesses[larger].strides[rank:])
    order = [*memory_order(term.sizes, place.strides), *(rank + axis for axis in summed)]
    loops = [axis for axis in order if sizes[axis] != 1]
    task = Task(position, [value.call], sizes, tuple(accesses), [], 0, rank)
    return task.picked(loops, sum(axis < rank for axis in loops))


def _is_still(task: Task, number: int, loop: int) -> bool:
    return task.accesses[number].strides[loop] == 0


def _moving(task: Task, number: int) -> list[int]:
    """The result's loops along which an access moves."""
    return [loop for loop in range(task.kept) if not _is_still(task, number, loop)]


def _run_on(task: Task, number: int, loops: list[int]) -> bool:
    """Whether an access could take these loops as one."""
    strides = task.accesses[number].strides
    return all(strides[a] == strides[b] * task.extents[b] for a, b in pairwise(loops))


def _oriented(task: Task) -> tuple[Task, int | None]:
    """The task with its operands in the kernel's order, and the loop over its columns if any."""
    target, left, right, *addend = task.accesses
    swapped = replace(task, accesses=(target, right, left, *addend))
    last = task.kept - 1
    if last >= 0 and target.strides[last] == 1:
        for candidate in task, swapped:
            if _is_still(candidate, _LEFT, last):
                return candidate, last
    return (task if len(_moving(task, _RIGHT)) < task.kept else swapped), None


def _in_kernel_order(task: Task, column: int | None) -> Task:
    others = [loop for loop in range(task.kept) if loop != column]
    rows = [loop for loop in others if _is_still(task, _RIGHT, loop)]
    row = max(rows, key=lambda loop: hint(task.extents[loop]), default=None)
    batch = [loop for loop in others if loop != row]
    assert len(batch) <= BATCH_LOOPS and len(task.extents) == task.kept + 1
    loops = [*[None] * (BATCH_LOOPS - len(batch)), *batch, row, column, task.kept]
    extents = [1 if loop is None else task.extents[loop] for loop in loops]
    # Along a loop of one trip, neighbours may as well be adjacent, which every form can use.
    task = task.with_loops(extents, DEPTH, lambda own: [1 if k is None else own[k] for k in loops])
    return replace(task, reduction=PRODUCT)
