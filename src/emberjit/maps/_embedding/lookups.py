"""Plain and pooled lookups of rows that have been found, with their gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.forward_ad import unpack_dual

from emberjit.backends.cpu.tables import buckets
from emberjit.maps._embedding import weights
from emberjit.maps._embedding.steps import Ticket
from emberjit.maps._embedding.table import Table


class Bags(NamedTuple):
    """Bag `i` has the ids from `bounds[i]` up to `bounds[i + 1]`."""

    bounds: torch.Tensor
    mode: str
    scales: torch.Tensor | None


class Source:
    """A table as it is at a lookup. Rows that are renewed later get nothing of its gradient."""

    def __init__(
        self, table: Table, weight: torch.Tensor, sparse: bool, ticket: Ticket | None
    ) -> None:
        self.table, self.weight, self.sparse, self.ticket = table, weight, sparse, ticket
        self.shape = weight.shape
        self.loads, self.generation = table.loads, table.index.generation
        self.needs_gradient = weight.requires_grad and torch.is_grad_enabled()

    def gradient(self, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The weight's, from one for each of the rows."""
        table = self.table
        with table.lock:
            if table.loads != self.loads:
                raise RuntimeError(
                    "a DynamicEmbedding was loaded between a lookup and its backward"
                )
            if self.ticket is not None:
                table.step.redeem(self.ticket, self.weight)
            kept = rows >= 0
            if table.index.generation != self.generation and self.shape[0]:
                kept &= table.index.are_unchanged(rows.clamp(min=0), self.generation)
        if not kept.all():
            rows, values = rows[kept], values[kept.to(values.device)]
        rows = rows.to(values.device)
        if self.sparse:
            return weights.sparse_rows(rows.unsqueeze(0), values, self.shape)
        return values.new_zeros(self.shape).index_add_(0, rows, values)


def look_up(source: Source, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if not source.needs_gradient and unpack_dual(source.weight).tangent is None:  # type: ignore[no-untyped-call]
        return weights.read(source.weight, rows, shape)
    result: torch.Tensor = _Gather.apply(source.weight, source, rows, shape)  # type: ignore[no-untyped-call]
    return result


def pool(source: Source, rows: torch.Tensor, bags: Bags) -> torch.Tensor:
    """One kernel, unless the backward needs the rows themselves, which may be gone by then."""
    bounds, mode, scales = bags
    scales_learn = scales is not None and scales.requires_grad and torch.is_grad_enabled()
    needs_rows = scales_learn or (mode == "max" and source.needs_gradient)
    count, device = len(rows), source.weight.device
    rows, bounds = rows.to(device), bounds.to(device)
    if weights.kernels_of(source.weight) and not needs_rows:
        result: torch.Tensor = _Pool.apply(source.weight, source, rows, bounds, mode, scales)  # type: ignore[no-untyped-call]
        return result
    found = look_up(source, F.pad(rows, (0, 1), value=buckets.PADDING), (count + 1,))
    positions = torch.arange(count, device=device).masked_fill_(rows == buckets.PADDING, count)
    return F.embedding_bag(
        positions, found, bounds[:-1], mode=mode, per_sample_weights=scales, padding_idx=count
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: torch.Tensor, source: Source, rows: torch.Tensor, shape: tuple[int, ...]
    ) -> torch.Tensor:
        ctx.source = source
        ctx.save_for_backward(rows)
        return weights.read(weight, rows, shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (rows,) = ctx.saved_tensors
        if ctx.source.sparse:
            # The weight's gradient takes these values over, and may be scaled in place.
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        values = gradient.reshape(len(rows), gradient.shape[-1])
        return ctx.source.gradient(rows, values), None, None, None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: torch.Tensor,
        source: Source,
        rows: torch.Tensor,
        bounds: torch.Tensor,
        mode: str,
        scales: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.source, ctx.mode = source, mode
        ctx.save_for_backward(rows, bounds, scales)
        pooled: torch.Tensor = weights.kernels_of(weight).pool(weight, rows, bounds, mode, scales)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        rows, bounds, scales = ctx.saved_tensors
        bag_of = torch.repeat_interleave(bounds.diff())
        if ctx.mode == "mean":
            sizes = bag_of[rows != buckets.PADDING].bincount(minlength=len(gradient))
            gradient = gradient / sizes.clamp(min=1).unsqueeze(1)
        values = gradient.index_select(0, bag_of)
        if scales is not None:
            values = values * scales.unsqueeze(1)
        return ctx.source.gradient(rows, values), None, None, None, None, None
