"""Tensors whose elements are not all in their own memory: DTensors, and other wrappers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from emberjit.saving._packing import is_wrapper
from emberjit.saving._slices import Slice


def is_sharded(tensor: object) -> bool:
    """Whether it tells `torch.distributed.checkpoint` what part of it this rank has."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor, "__create_chunk_list__")


def shards_of(tensor: Any) -> list[tuple[Slice, torch.Tensor]]:
    """The parts of a sharded tensor that are here and are not empty."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    shards = []
    with torch.no_grad():
        for n, chunk in enumerate(tensor.__create_chunk_list__()):
            box = Slice(tuple(tensor.shape), tuple(chunk.offsets), tuple(chunk.sizes))
            if box.numel:
                local = tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, n))
                shards.append((box, local.detach()))
    return shards


def sharded_like(model: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty DTensor that is split as another of its rank is, but for a reduced dimension."""
    library = sys.modules["torch.distributed.tensor"]
    placements = [
        library.Replicate()
        if hasattr(one, "dim") and shape[one.dim] == 1 != model.shape[one.dim]
        else one
        for one in model.placements
    ]
    if tuple(shape) == model.shape:
        return torch.empty_like(model.detach(), dtype=dtype)
    made: torch.Tensor = library.empty(
        *shape, dtype=dtype, device_mesh=model.device_mesh, placements=placements
    )
    return made


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor] | None:
    """Those of a subclass that lists them, as quantization libraries' do."""
    if is_sharded(tensor) or not is_wrapper(tensor) or not hasattr(tensor, "__tensor_flatten__"):
        return None
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
