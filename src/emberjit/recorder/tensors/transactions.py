"""What a replay calls to keep written tensors apart, and to undo a segment whose check failed."""

from __future__ import annotations

import array
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from emberjit.ir import torch_private
from emberjit.ir.arrays import address_of
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Tensor

_data_ptr: Callable[[Any], int] = torch_private.TENSOR_METHODS.data_ptr


def span_of(tensor: Tensor) -> Size:
    """The bytes from a tensor's first element to the end of its last."""
    if 0 in tensor.sizes:
        return 0
    steps = [-stride if hint(stride) < 0 else stride for stride in tensor.strides]
    last: Size = sum((size - 1) * step for size, step in zip(tensor.sizes, steps))
    return (last + 1) * tensor.dtype.itemsize


class Ranges:
    """Where a recording's inputs lie. Most segments write none, and never look."""

    def __init__(self) -> None:
        self._unplaced: list[tuple[Tensor, Any]] = []
        self._numbers: dict[Tensor, int] = {}
        self._nodes: list[Tensor] = []
        self._starts, self._ends = array.array("q"), array.array("q")

    def add(self, node: Tensor, real: Any) -> None:
        self._unplaced.append((node, real))

    def overlapping(self, node: Tensor) -> list[Tensor]:
        """The other inputs that share bytes with this one."""
        for other, real in self._unplaced:
            span = hint(span_of(other))
            start = _start(real) if span else 0
            self._numbers[other] = len(self._nodes)
            self._nodes.append(other)
            self._starts.append(start)
            self._ends.append(start + span)
        self._unplaced.clear()
        starts, ends, own = np.array(self._starts), np.array(self._ends), self._numbers[node]
        found = np.flatnonzero((starts < ends[own]) & (ends > starts[own]))
        return [self._nodes[number] for number in found if number != own]


def are_disjoint(written: int, tensors: Sequence[Any], spans: tuple[int, ...]) -> bool:
    """Whether each of the first `written` tensors overlaps none of the others."""
    try:
        starts = tuple(map(_data_ptr, tensors))
    except TypeError:  # there is an array among them
        starts = tuple(map(_start, tensors))
    return _are_apart(written, starts, spans)


@functools.lru_cache(maxsize=32)  # a loop's tensors keep coming back to the same addresses
def _are_apart(written: int, starts: tuple[int, ...], spans: tuple[int, ...]) -> bool:
    # Mostly no two overlap at all, and then each range ends before the next begins.
    ends = sorted(map(operator.add, starts, spans))
    if all(map(operator.le, ends, sorted(starts)[1:])):
        return True
    any_end = written_end = 0
    for start, span, index in sorted(zip(starts, spans, range(len(starts)))):
        if not span:
            continue
        end = start + span
        if start < (any_end if index < written else written_end):
            return False
        if index < written:
            written_end = end
        if end > any_end:
            any_end = end
    return True


def _start(real: Any) -> int:
    """The lowest address, which with an array's negative stride is not its first element's."""
    if type(real) is not np.ndarray:
        return _data_ptr(real)
    back: int = sum([(n - 1) * step for n, step in zip(real.shape, real.strides) if step < 0])
    return address_of(real) + back


def undoing(root: Tensor) -> tuple[Any, Any]:
    """The functions that save an input and restore it."""
    return (np.ndarray.copy, np.copyto) if root.array else (save, restore)


def save(tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    version = None if tensor.is_inference() else torch_private.version_of(tensor)
    return (tensor.detach() if tensor.requires_grad else tensor).clone(), version


def restore(tensor: torch.Tensor, saved: tuple[torch.Tensor, int | None]) -> None:
    elements, version = saved
    tensor.detach().copy_(elements)
    if version is not None:
        torch_private.set_versions((tensor,), (version,))


def save_generator(generator: torch.Generator) -> torch.Tensor | None:
    """Inside a user's CUDA graph capture torch hides the state, and no work has been done yet."""
    is_hidden = generator.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return None if is_hidden else generator.get_state()


def restore_generator(generator: torch.Generator, state: torch.Tensor | None) -> None:
    if state is not None:
        generator.set_state(state)


def default_generator(device: torch.device) -> Any:
    """None for a device whose random stream we cannot put back."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type in ("cpu", "meta") else None
