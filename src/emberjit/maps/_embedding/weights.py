"""Reading and writing the rows of the parameter, and of what has a row for each of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from emberjit.backends.cpu.tables import rows as kernels
from emberjit.ir import torch_private


def has_kernels(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype in kernels.DTYPES and weight.is_contiguous()


def read(weight: torch.Tensor, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A negative row is zeros. Autograd must be off, here and in `write`."""
    if has_kernels(weight):
        return kernels.gather(weight, rows, shape)
    if not len(weight):
        return weight.new_zeros((*shape, weight.shape[1]))
    rows = rows.to(weight.device).view(shape)
    return torch.embedding(weight, rows.clamp(min=0)).masked_fill_((rows < 0).unsqueeze(-1), 0)


def write(weight: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """Of several values for a row the last wins."""
    values = values.to(weight.device, weight.dtype).resolve_neg().contiguous()
    if has_kernels(weight):
        if _overlap(weight, values):
            values = values.clone()
        kernels.scatter(weight, rows, values)
        torch_private.increment_versions([weight])
        return
    distinct, numbers = torch.unique(rows, return_inverse=True)
    positions = torch.arange(len(rows), device="cpu")
    last = torch.zeros_like(distinct).scatter_reduce_(0, numbers, positions, "amax")
    weight[distinct.to(weight.device)] = values[last.to(weight.device)]


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """By address, since a view from before the weight grew has another storage over its memory."""
    return -one.nbytes < one.data_ptr() - other.data_ptr() < other.nbytes


def lengthened(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """A gradient, or something made of gradients, with rows of zeros after its own.

    One from `create_graph` keeps its history.
    """
    if len(tensor) == length:
        return tensor
    with torch.enable_grad():
        if not tensor.is_sparse:
            return torch.nn.functional.pad(tensor, (0, 0, 0, length - len(tensor)))
        if tensor.requires_grad:
            tensor = tensor.coalesce()
            parts = tensor.indices(), tensor.values()
        else:
            parts = torch_private.sparse_parts(tensor)
        return sparse_rows(*parts, (length, *tensor.shape[1:]))


def filtered(tensor: torch.Tensor, keeps: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A sparse tensor with only the rows for which `keeps` is true."""
    indices, values = torch_private.sparse_parts(tensor)
    kept = keeps(indices[0])
    return tensor if kept.all() else sparse_rows(indices[:, kept], values[kept], tensor.shape)


def sparse_rows(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), device=values.device, check_invariants=False
    )
