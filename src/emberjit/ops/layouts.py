"""Reasoning about strides: dense orders, reshaping without a copy, and overlap."""

from __future__ import annotations

import math
from collections.abc import Sequence

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.values import Sizes


def numel(sizes: Sequence[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = size if total == 1 else total * size
    return total


def contiguous_strides(sizes: Sizes) -> Sizes:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(sizes):
        strides.append(step)
        if size != 0:
            step = step * size
    return tuple(reversed(strides))


def dense_strides(sizes: Sizes, real: Sequence[int]) -> Sizes | None:
    """Strides without gaps in the order of the real ones, or None if those have gaps."""
    if 0 in sizes:
        return contiguous_strides(sizes)
    step: Size = 1
    steps: dict[int, Size] = {1: 1}
    for stride, axis in sorted((real[axis], axis) for axis, n in enumerate(sizes) if n != 1):
        if stride != hint(step):
            return None
        step = step * sizes[axis]
        steps[hint(step)] = step
    return tuple([steps.get(stride, stride) for stride in real])


def with_idle_strides(sizes: Sizes, strides: Sizes, real: Sequence[int]) -> Sizes:
    """Give the axes of size 1 their real strides, from which a convolution picks its layout."""
    if tuple(map(hint, strides)) == real:
        return strides
    steps = {hint(s): s for n, stride in zip(sizes, strides) for s in (stride, stride * n)}
    rows = zip(sizes, strides, real)
    return tuple([steps.get(theirs, theirs) if n == 1 else ours for n, ours, theirs in rows])


def _by_stride(tensor: Tensor) -> list[tuple[Size, Size]]:
    """The strides and sizes of the axes that matter, innermost first."""
    axes = [(stride, size) for stride, size in zip(tensor.strides, tensor.sizes) if size != 1]
    return sorted(axes, key=lambda axis: (hint(axis[0]), hint(axis[1])))


def pin_layout(assume: Assumptions, tensor: Tensor) -> None:
    """Assume all that torch looks at when it picks a result's layout from this argument.

    That is the order of the strides, and which of them follow each other without a gap.
    """
    if 0 in tensor.sizes:
        return
    previous: tuple[Size, Size] | None = None
    for stride, size in _by_stride(tensor):
        if previous is None:
            if assume.equal(stride, 0):
                continue
            assume.equal(stride, 1)
        elif not assume.equal(stride, previous[0] * previous[1]) and not assume.less(
            previous[0], stride
        ):
            assume.equal(previous[0], stride)
            assume.less(previous[1], size)
            assume.less(size, previous[1])
        previous = stride, size


def reshaped_strides(assume: Assumptions, x: Tensor, sizes: Sizes) -> Sizes | None:
    """The strides with which `x` can be viewed at other sizes, if there are any.

    Each run of axes that follow each other without a gap must be covered by whole new axes.
    """
    if 0 in sizes or all(size == 1 for size in sizes):
        return contiguous_strides(sizes)
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(reversed(x.sizes), reversed(x.strides)):
        if size == 1:
            continue
        if runs and assume.equal(stride, runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    pending = list(sizes)
    strides: list[Size] = []
    for length, stride in runs:
        covered: Size = 1
        before: Size = 1
        while pending and (hint(covered) < hint(length) or pending[-1] == 1):
            strides.append(covered * stride)
            before, covered = covered, covered * pending.pop()
        if not assume.equal(covered, length):
            assume.less(before, length)
            assume.less(length, covered)
            return None
    return tuple(reversed(strides))


def overlaps_itself(assume: Assumptions, tensor: Tensor) -> bool:
    """Whether two of its elements may be at one place."""
    reach: Size = 0
    for stride, size in _by_stride(tensor):
        if not assume.less(reach, stride):
            return True
        reach = reach + (size - 1) * stride
    return False


def coincide(left: Tensor, right: Tensor) -> bool:
    """Whether two tensors in one memory have the same element at each position."""
    return (
        left.offset == right.offset
        and left.sizes == right.sizes
        and all(a == b or n == 1 for a, b, n in zip(left.strides, right.strides, left.sizes))
    )


def are_apart(assume: Assumptions, left: Tensor, right: Tensor) -> bool:
    """Whether two tensors in one memory are known to have no element in common."""
    first, second = sorted((left, right), key=lambda tensor: hint(tensor.offset))
    gap = second.offset - first.offset
    if assume.less(_reach(_by_stride(first)), gap):
        return True
    # Columns of one matrix interleave, and are apart within the period of their outer strides.
    axes = _by_stride(first), _by_stride(second)
    numbers = [gap, *(number for own in axes for axis in own for number in axis)]
    if not all(type(number) is int for number in numbers):
        return False
    for threshold in {hint(stride) for own in axes for stride, _ in own} - {0}:
        period = math.gcd(*(hint(s) for own in axes for s, _ in own if hint(s) >= threshold))
        inner = [hint(_reach([a for a in own if hint(a[0]) < threshold])) for own in axes]
        if inner[0] < hint(gap) % period < period - inner[1]:
            return True
    return False


def _reach(axes: Sequence[tuple[Size, Size]]) -> Size:
    return sum((size - 1) * stride for stride, size in axes)
