"""Refusing, by name, a backward pass through an operation that has no gradient."""

from __future__ import annotations

from typing import Any

import torch

from emberjit.recorder.table import opaque


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.operation = name
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise RuntimeError(
            f"cannot fine-tune through {ctx.operation}: the saved program has no gradient for it"
        )


@opaque
def refuse_gradient(name: str, result: Any, *inputs: Any) -> Any:
    """A copy of the result, or of each in a tuple, that autograd sees as made of the inputs."""
    if type(result) is tuple:
        return tuple(refuse_gradient(name, item, *inputs) for item in result)
    if not isinstance(result, torch.Tensor) or not (
        result.is_floating_point() or result.is_complex()
    ):
        return result
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    return _Refusal.apply(name, result.detach(), *tensors)  # type: ignore[no-untyped-call]
