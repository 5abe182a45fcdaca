"""Reading and writing the rows of the parameter, and of what has a row for each of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from emberjit.backends.cpu.tables import rows as cpu_kernels
from emberjit.ir import torch_private

if TYPE_CHECKING:
    from emberjit.backends.cuda.tables import Kernels


def gpu_kernels(tensor: torch.Tensor) -> Kernels | None:
    if not tensor.is_cuda:
        return None
    from emberjit.backends.cuda import tables

    return tables.kernels_for(tensor.device)


def kernels_of(weight: torch.Tensor) -> Any:
    """What has `gather`, `scatter` and `pool` for this weight, or None."""
    if weight.dtype not in cpu_kernels.DTYPES or not weight.is_contiguous():
        return None
    return cpu_kernels if weight.is_cpu else gpu_kernels(weight)


def read(weight: torch.Tensor, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A negative row is zeros. Autograd must be off, here and in `write`."""
    rows = rows.to(weight.device)
    if kernels := kernels_of(weight):
        found: torch.Tensor = kernels.gather(weight, rows, shape)
        return found
    if not len(weight):
        return weight.new_zeros((*shape, weight.shape[1]))
    rows = rows.view(shape)
    return torch.embedding(weight, rows.clamp(min=0)).masked_fill_((rows < 0).unsqueeze(-1), 0)


def write(weight: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """Of several values for a row the last wins."""
    values = values.to(weight.device, weight.dtype).resolve_neg().contiguous()
    if kernels := kernels_of(weight):
        if _overlap(weight, values):
            values = values.clone()
        kernels.scatter(weight, rows.to(weight.device), values)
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
