"""Calls that eager makes out of others, taken apart so that the same tensors are saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Operand, hint_of
from emberjit.ir.tensors import Call, Tensor, Tracked
from emberjit.ir.terms import Lowering
from emberjit.ir.torch_private import negative_log_likelihood
from emberjit.ops import activations, arithmetic, losses, norms, views
from emberjit.ops.declarations import Operation, Use
from emberjit.ops.gradients.declarations import Stage, stages_for
from emberjit.ops.layouts import contiguous_strides

_EXPANDED = losses.cross_entropy, activations.dropout


def _part(
    whole: Call, operation: Operation, function: Callable[..., Any], result: Tensor, *args: Operand
) -> Call:
    """What its rule assumes, the rule of the whole call has assumed already."""
    use = Use(Assumptions(), torch.empty(0, dtype=result.dtype, device="cpu"), True, False)
    formula = operation.single(use, *args).formula
    assert formula is not None
    lowering = Lowering(((result, formula().expand(result.sizes).term),))
    tracked = Tracked(operation, args, {}, lowering)
    return replace(
        whole,
        function=function,
        args=args,
        keywords={},
        results=(result,),
        unpacks=False,
        random=False,
        fallible=use.fallible,
        tracked=tracked,
    )


def _dense_like(x: Tensor, *, requires_grad: bool) -> Tensor:
    strides = contiguous_strides(x.sizes)
    return Tensor(x.dtype, x.device, x.sizes, strides, requires_grad=requires_grad)


def copy_of(user: Call, x: Tensor) -> Stage:
    """A contiguous copy of an operand of the call."""
    copy = _dense_like(x, requires_grad=x.requires_grad)
    (stage,) = stages_for(_part(user, views.clone, dense_copy, copy, x))
    return stage


def dense_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def dropout_noise(sizes: tuple[int, ...], dtype: torch.dtype, p: float) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device="cpu").bernoulli_(1 - p).div_(1 - p)


def expanded(call: Call) -> list[Call]:
    """The call itself, unless it is one of these."""
    if call.tracked is None:
        return [call]
    operation, args, keywords, lowering = call.tracked
    result = call.results[0]
    assert result is not None
    named: Any = operation.bind(args, keywords) if operation in _EXPANDED else None
    if operation is losses.cross_entropy and lowering is not None:
        x, rest = named["x"], [named[k] for k in ("target", "weight", "reduction", "ignore_index")]
        logs = _dense_like(x, requires_grad=True)
        return [
            _part(call, norms.log_softmax, torch.log_softmax, logs, x, 1),
            _part(
                call, losses.negative_log_likelihood, negative_log_likelihood, result, logs, *rest
            ),
        ]
    if call.function is torch.dropout and operation is activations.dropout and call.random:
        x, p = named["x"], named["p"]
        if x.strides == contiguous_strides(x.sizes) and hint_of(p) < 1:
            noise = _dense_like(x, requires_grad=False)
            draw = replace(call, function=dropout_noise, args=(x.sizes, x.dtype, p), keywords={})
            draw.results, draw.tracked = (noise,), None
            return [draw, _part(call, arithmetic.mul, torch.mul, result, x, noise)]
    return [call]
