"""Whether two results are the same but for rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# How many times the effect of one rounding of its inputs a call's result may be off.
_ROUNDINGS = 64


def copy_of(value: Any) -> Any:
    """What a tensor or an array holds now; anything else as it is."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return np.array(value) if isinstance(value, np.ndarray) else value


def nudged(value: Any, generator: torch.Generator) -> Any:
    """An argument whose floats are each one rounding off, up or down."""
    if type(value) in (tuple, list):
        return type(value)(nudged(item, generator) for item in value)
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value
    tensor = _as_tensor(value)
    if not tensor.is_floating_point():
        return value
    signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
    moved = tensor + tensor.nan_to_num(0, 0, 0) * torch.finfo(tensor.dtype).eps * signs.to(tensor)
    return moved.numpy() if isinstance(value, np.ndarray) else moved


def difference(eager: Any, ours: Any, nudges: Sequence[Any] = ()) -> str | None:
    """In words. `nudges` are eager's results on nudged arguments, which show what cancels."""
    if not isinstance(eager, torch.Tensor | np.ndarray | np.number | int | float | list):
        return None
    expected, found = _as_tensor(eager), _as_tensor(ours)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return f"eager gives {_kind(expected)}, and the compiled code {_kind(found)}"
    if expected.is_meta or not expected.numel():
        return None
    if expected.is_floating_point() or expected.is_complex():
        # A Python float has mostly come out of float32.
        dtype = torch.float32 if type(eager) in (float, list) else expected.dtype
        wrong = _beyond_rounding(expected, found, dtype, list(map(_as_tensor, nudges)))
    else:
        wrong = expected != found
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; at {list(index)} eager gives "
        f"{expected[index].item()}, and the compiled code {found[index].item()}"
    )


def _beyond_rounding(
    expected: torch.Tensor, found: torch.Tensor, dtype: torch.dtype, nudges: list[torch.Tensor]
) -> torch.Tensor:
    """Half of the type's digits must agree, counted from the element or from a typical one."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    expected, found = _widened(expected, wide), _widened(found, wide)
    sizes = expected.abs().nan_to_num(0, 0)
    typical = min(float(sizes.mean()), _ROUNDINGS * float(sizes.median()))
    allowed = math.sqrt(torch.finfo(dtype).eps) * (sizes + typical) + torch.finfo(dtype).tiny
    for other in nudges:
        allowed += _ROUNDINGS * (_widened(other, wide) - expected).abs().nan_to_num(0, 0).mean()
    is_same = (expected == found) | (expected.isnan() & found.isnan())
    return ~(is_same | ((expected - found).abs() <= allowed))


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Not every device has float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).to(dtype)


def _as_tensor(value: Any) -> torch.Tensor:
    return value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _kind(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"
