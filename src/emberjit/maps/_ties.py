"""How a value that no lookup has read gets a gradient of zeros, and not None.

A map's *tie* is an empty tensor that autograd believes to depend on every value that the map has
held, and each lookup's result depends on the tie. Both are made by torch's own operations, and by
ones that save no tensor. So a backward pass frees nothing that a later one needs, and double
backward, forward mode and `torch.func` need no rules. No element passes through a tie, so an
infinite gradient cannot turn the zeros into NaN.
"""

from __future__ import annotations

import torch

from emberjit.ir.torch_private import DisableAutocast


def extend(tie: torch.Tensor | None, value: object) -> torch.Tensor | None:
    if not (isinstance(value, torch.Tensor) and value.requires_grad):
        return tie
    with torch.enable_grad():
        # `cat` gives an empty vector a constant gradient, at which a double backward would stop.
        nothing = value.reshape(-1, 1)[:0]
        nothing = (nothing.real if nothing.is_complex() else nothing).float()
        return nothing if tie is None else nothing + tie.to(nothing.device)


def read(value: torch.Tensor, tie: torch.Tensor | None) -> torch.Tensor:
    """A contiguous copy of the value."""
    is_differentiable = value.is_floating_point() or value.is_complex()
    if tie is None or not (is_differentiable and torch.is_grad_enabled()):
        return value.clone(memory_format=torch.contiguous_format)
    with DisableAutocast():
        return torch.cat([value.reshape(-1, 1), tie.to(value)]).view(value.shape)
