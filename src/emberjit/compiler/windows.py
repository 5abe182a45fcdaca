"""Views as index arithmetic: where the elements of one view lie in another of the same memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from emberjit.compiler.bounds import at_most, divide, nonnegative, quotient
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Tensor


class Run(NamedTuple):
    """`extent` elements, `step` apart along one axis of the view that was written."""

    axis: int
    step: Size
    extent: Size


class Window(NamedTuple):
    """For each axis that is read, its runs from the innermost outward; and where it all starts.

    An axis has several runs if it merges written axes, and none if it is broadcast.
    """

    runs: tuple[tuple[Run, ...], ...]
    corner: tuple[Size, ...]


def window(read: Tensor, written: Tensor) -> Window | None:
    """None unless every element of `read` is evidently one of `written`, which has no overlap."""
    if read.dtype != written.dtype:
        return None
    corner: list[Size] = [0] * len(written.sizes)
    if (read.sizes, read.strides, read.offset) == (written.sizes, written.strides, written.offset):
        whole = tuple((Run(axis, 1, size),) for axis, size in enumerate(read.sizes))
        return Window(whole, tuple(corner))

    axes = [
        axis for axis in memory_order(written.sizes, written.strides) if written.sizes[axis] != 1
    ]
    rest = read.offset - written.offset
    for axis in axes:
        corner[axis], rest = divide(rest, written.strides[axis])
    if rest != 0:
        return None

    runs, last = [], list(corner)
    for size, stride in zip(read.sizes, read.strides):
        found = () if size == 1 or stride == 0 else _runs(size, stride, written, axes)
        if found is None:
            return None
        runs.append(found)
        for run in found:
            last[run.axis] = last[run.axis] + run.step * (run.extent - 1)
    for axis in axes:
        if not (nonnegative(corner[axis]) and at_most(last[axis] + 1, written.sizes[axis])):
            return None
    return Window(tuple(runs), tuple(corner))


def _runs(size: Size, stride: Size, written: Tensor, axes: list[int]) -> tuple[Run, ...] | None:
    for axis in axes:
        step = quotient(stride, written.strides[axis])
        if step is None or not at_most(1, step):
            continue
        if hint(step) * (hint(size) - 1) < hint(written.sizes[axis]):
            return (Run(axis, step, size),)
        extent = quotient(written.sizes[axis], step)
        outer = None if extent is None or hint(extent) < 2 else quotient(size, extent)
        if extent is None or outer is None:
            return None
        others = _runs(outer, stride * extent, written, axes)
        return None if others is None else (Run(axis, step, extent), *others)
    return None


def memory_order(sizes: Sequence[Size], strides: Sequence[Size]) -> list[int]:
    """The axes from the outermost in memory to the innermost; as they come if one is broadcast."""
    axes = list(range(len(sizes)))
    if any(stride == 0 and size != 1 for size, stride in zip(sizes, strides)):
        return axes
    return sorted(axes, key=lambda axis: -abs(hint(strides[axis])))


def dense_strides(sizes: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides: list[Size] = [0] * len(sizes)
    step: Size = 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * sizes[axis]
    return tuple(strides)
