"""Results whose metadata no rule gives: it is read, or checked, each time the call has run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from emberjit.ir.nodes import Guard, Location, Operand, Step
from emberjit.ir.sizes import Size, symbolic
from emberjit.ir.tensors import Tensor
from emberjit.ir.torch_private import TENSOR_METHODS, share_storage
from emberjit.ops.layouts import dense_strides


class Observer:
    """Collects the steps that follow one call."""

    def __init__(self, location: Location | None) -> None:
        self.location = location
        self.steps: list[Step] = []

    def check(self, function: Callable[..., Any], *args: Operand) -> None:
        guard = Guard(function, args, late=True, required=True, location=self.location)
        self.steps.append(guard)

    def bind(self, value: int, low: int | None, function: Callable[..., Any], *args: Any) -> Size:
        step = Step(function, args, hint=value, late=True, location=self.location)
        self.steps.append(step)
        return symbolic(step, value, low)

    def observe(
        self,
        node: Tensor,
        real: torch.Tensor,
        source: Tensor | None,
        others: Sequence[Tensor],
        known: Sequence[Size | None] | None,
    ) -> None:
        """Replace the recorded metadata of a result with what holds on every call.

        It is a view of `source`, or else has storage that none of the `others` has.
        """
        self.check(has_kind, node, real.dim(), real.dtype)
        if source is not None:
            self.check(share_storage, node, source)
        elif others:
            self.check(shares_nothing, node, *others)
        sizes = []
        for axis, size in enumerate(real.shape):
            if known is not None and (given := known[axis]) is not None:
                sizes.append(given)
            else:
                sizes.append(
                    size if size < 2 else self.bind(size, 2, TENSOR_METHODS.size, node, axis)
                )
        node.sizes = tuple(sizes)
        node.strides = dense_strides(node.sizes, real.stride()) or tuple(
            stride if stride < 2 else self.bind(stride, 0, TENSOR_METHODS.stride, node, axis)
            for axis, stride in enumerate(real.stride())
        )
        least = tuple(min(size, 2) for size in real.shape)
        self.check(has_layout, node, least, node.sizes, node.strides)

    def observe_offset(self, node: Tensor, source: Tensor, distance: int) -> None:
        node.offset = source.offset + self.bind(distance, None, distance_between, node, source)


def has_kind(tensor: torch.Tensor, rank: int, dtype: torch.dtype) -> bool:
    return tensor.dim() == rank and tensor.dtype is dtype


def shares_nothing(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    return not any(share_storage(tensor, other) for other in others)


def has_layout(
    tensor: torch.Tensor, least: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> bool:
    if tensor.shape != sizes or any(map(operator.lt, sizes, least)):
        return False
    real = tensor.stride()
    if real == strides or 0 in sizes:
        return True
    return all(size == 1 or a == b for size, a, b in zip(sizes, real, strides))


def distance_between(tensor: torch.Tensor, source: torch.Tensor) -> int:
    return int(tensor.storage_offset() - source.storage_offset())
