"""What a replay calls to keep written tensors apart, and to undo a segment whose check failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from emberjit.ir import torch_private
from emberjit.ir.arrays import address_of
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Tensor


def span_of(tensor: Tensor) -> Size:
    """The bytes from a tensor's first element to the end of its last."""
    if 0 in tensor.sizes:
        return 0
    steps = [-stride if hint(stride) < 0 else stride for stride in tensor.strides]
    last: Size = sum((size - 1) * step for size, step in zip(tensor.sizes, steps))
    return (last + 1) * tensor.dtype.itemsize


def are_disjoint(written: int, tensors: Sequence[Any], spans: Sequence[int]) -> bool:
    """Whether each of the first `written` tensors overlaps none of the others."""
    any_end = written_end = 0
    starts = [_start(t) if type(t) is np.ndarray else t.data_ptr() for t in tensors]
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


def _start(array: Any) -> int:
    """An array's lowest address, which with a negative stride is not its first element's."""
    back: int = sum([(n - 1) * step for n, step in zip(array.shape, array.strides) if step < 0])
    return address_of(array) + back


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


def default_generator(device: torch.device) -> Any:
    """None for a device whose random stream we cannot put back."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type in ("cpu", "meta") else None
