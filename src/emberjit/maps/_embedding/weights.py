"""The parameter: reading and writing its rows, and changing their number under autograd.

Autograd gives a leaf one *accumulator* node, which knows the leaf's shape. A graph that was built
before the weight grew still ends in the old one, so that is made to pass on what it gets.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from emberjit.backends.cpu.tables import rows as kernels
from emberjit.ir import torch_private
from emberjit.maps._embedding.stretching import stretch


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
        if torch_private.share_storage(weight, values):
            values = values.clone()
        kernels.scatter(weight, rows, values)
        torch_private.increment_versions([weight])
        return
    distinct, numbers = torch.unique(rows, return_inverse=True)
    positions = torch.arange(len(rows), device="cpu")
    last = torch.zeros_like(distinct).scatter_reduce_(0, numbers, positions, "amax")
    weight[distinct.to(weight.device)] = values[last.to(weight.device)]


def lengthened(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """A gradient, or something made of gradients, with rows of zeros after its own."""
    if not tensor.is_sparse:
        return torch.nn.functional.pad(tensor, (0, 0, 0, length - len(tensor)))
    return sparse_rows(*torch_private.sparse_parts(tensor), (length, *tensor.shape[1:]))


def filtered(tensor: torch.Tensor, keeps: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A sparse tensor with only the rows for which `keeps` is true."""
    indices, values = torch_private.sparse_parts(tensor)
    kept = keeps(indices[0])
    return tensor if kept.all() else sparse_rows(indices[:, kept], values[kept], tensor.shape)


def sparse_rows(indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), device=values.device, check_invariants=False
    )


class Growth:
    """Lengthens a weight, and looks after the graphs that know it by an earlier shape."""

    def __init__(self) -> None:
        # The lookups whose backward can still run, each with the weight's length at its time.
        self._open: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._checked: weakref.ref[torch.Tensor] | None = None

    def open(self, lookup: object, weight: torch.Tensor) -> None:
        self._open[lookup] = weight.shape[0]

    def close(self, lookup: object) -> None:
        if not torch_private.keeps_graph():
            self._open.pop(lookup, None)

    def lengthen(self, weight: torch.Tensor, length: int) -> None:
        if length == len(weight):
            return
        gradient = None if weight.grad is None else lengthened(weight.grad, length)
        if weight.requires_grad:
            # `set_` makes the weight forget this accumulator, which only graphs keep alive.
            get_gradient_edge(weight).node.register_prehook(functools.partial(_relay, weight))
            if self._open and (self._checked is None or self._checked() is not weight):
                self._checked = weakref.ref(weight)
                weight.register_hook(self._refuse_partial_pass)  # type: ignore[no-untyped-call]
        stretch(weight, length)
        weight.grad = gradient

    def replace(self, weight: torch.Tensor, contents: torch.Tensor) -> None:
        self._open.clear()
        weight.set_(contents)  # type: ignore[call-overload]
        weight.grad = None

    def _refuse_partial_pass(self, gradient: torch.Tensor | None) -> None:
        """One that asks for certain gradients skips all that leads only to an old accumulator."""
        weight = None if self._checked is None else self._checked()
        if weight is None or all(length == len(weight) for length in self._open.values()):
            return
        if torch_private.is_partial_backward(get_gradient_edge(weight).node):
            raise RuntimeError(
                "this DynamicEmbedding has grown since a lookup whose result is still alive, and"
                " `torch.autograd.grad` or `backward(inputs=...)` would miss that part of its"
                " gradient. Use `backward()`, or first look all the ids up under `torch.no_grad()`"
            )


def _relay(weight: torch.Tensor, gradients: tuple[torch.Tensor | None, ...]) -> tuple[None] | None:
    (gradient,) = gradients
    if gradient is None or gradient.shape == weight.shape:
        return None
    accumulator: Any = get_gradient_edge(weight).node
    accumulator(lengthened(gradient, len(weight)))
    return (None,)
