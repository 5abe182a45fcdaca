"""Checks what a DynamicEmbedding is given, before anything changes."""

from __future__ import annotations

import operator
from typing import Any

import torch

from emberjit.maps._embedding.lookups import Bags

_MODES = ("sum", "mean", "max")


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {number:,}")
    return number


def dense(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return value


def flat_integers(name: str, value: object, gpu: torch.device | None = None) -> torch.Tensor:
    """As kernels take them: on the CPU, unless they are on `gpu`."""
    tensor = dense(name, value)
    if tensor.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if tensor.dtype is not torch.int64 or not tensor.is_cpu:
        tensor = tensor.to(gpu if tensor.is_cuda and tensor.device == gpu else "cpu", torch.int64)
    flat = tensor.resolve_neg().contiguous().flatten()
    return flat if type(flat) is torch.Tensor else flat.as_subclass(torch.Tensor)


def flat_rows(rows: object, ids: torch.Tensor, dim: int) -> torch.Tensor:
    rows = dense("rows", rows)
    if rows.shape != (*ids.shape, dim):
        raise ValueError(f"rows must have shape {(*ids.shape, dim)}, not {tuple(rows.shape)}")
    if rows.is_complex():
        raise TypeError(f"rows must be real, not {rows.dtype}")
    return rows.detach().reshape(-1, dim)


def bags(
    ids: torch.Tensor, offsets: object, mode: str, scales: object, weight: torch.Tensor
) -> Bags:
    if mode not in _MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    bounds = _bounds(ids, offsets)
    if scales is None:
        return Bags(bounds, mode, None)
    scales = dense("per_sample_weights", scales)
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode 'sum', not {mode!r}")
    if scales.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of ids, {tuple(ids.shape)}, not"
            f" {tuple(scales.shape)}"
        )
    if (scales.dtype, scales.device) != (weight.dtype, weight.device):
        raise TypeError(
            f"per_sample_weights must be {weight.dtype} on {weight.device}, as the table is, not"
            f" {scales.dtype} on {scales.device}"
        )
    return Bags(bounds, mode, scales.resolve_neg().contiguous().view(-1))


def _bounds(ids: torch.Tensor, offsets: object) -> torch.Tensor:
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when ids has two dimensions: each row is a bag")
        return torch.arange(len(ids) + 1, device="cpu") * ids.shape[1]
    if ids.dim() != 1:
        raise ValueError(f"the ids of bags must have one or two dimensions, not {ids.dim()}")
    if offsets is None or dense("offsets", offsets).dim() != 1:
        raise ValueError("ids of one dimension need offsets of one dimension")
    bounds = torch.nn.functional.pad(flat_integers("offsets", offsets), (0, 1), value=len(ids))
    if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(
            f"offsets must start at 0, never fall, and not pass the number of ids, {len(ids):,}"
        )
    return bounds
