"""Rewrites of recorded calls into ones that have gradient rules.

A call that eager makes out of others is taken apart, so that the same tensors are saved.
"""

from __future__ import annotations

from dataclasses import replace
from types import MethodDescriptorType
from typing import Any

import torch

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Operand, hint_of
from emberjit.ir.tensors import Call, Tensor, Tracked
from emberjit.ir.terms import Lowering
from emberjit.ir.torch_private import FUNCTION_NAMESPACES, TENSOR_METHODS, negative_log_likelihood
from emberjit.ops import activations, arithmetic, losses, norms, views
from emberjit.ops.declarations import Operation, Use, View
from emberjit.ops.gradients.declarations import DERIVATIVES, Stage, stage_of, stages_for, tensors_in
from emberjit.ops.layouts import contiguous_strides
from emberjit.ops.natives import native_of

_EXPANDED = losses.cross_entropy, activations.dropout


def _part(
    whole: Call,
    operation: Operation,
    function: Any,
    result: Tensor,
    /,
    *args: Operand,
    **keywords: Operand,
) -> Call:
    """What its rule assumes, the rule of the whole call has assumed already."""
    use = Use(
        Assumptions(),
        torch.empty(0, dtype=result.dtype, device="cpu"),
        True,
        type(function) is MethodDescriptorType,
    )
    formula = operation.single(use, *args, **keywords).formula
    assert formula is not None
    lowering = Lowering(((result, formula().expand(result.sizes).term),))
    tracked = Tracked(operation, args, keywords, lowering)
    return replace(
        whole,
        function=function,
        args=args,
        keywords=keywords,
        results=(result,),
        writes=(),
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
    if call.tracked is None or call.tracked[0] not in _EXPANDED:
        return [call]
    operation, args, keywords, lowering = call.tracked
    result = call.results[0]
    assert result is not None
    named: Any = operation.bind(args, keywords)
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
        # On a GPU, eager draws in a kernel of its own, from other places in the random stream.
        if x.device.type == "cpu" and x.strides == contiguous_strides(x.sizes) and hint_of(p) < 1:
            noise = _dense_like(x, requires_grad=False)
            draw = replace(call, function=dropout_noise, args=(x.sizes, x.dtype, p), keywords={})
            draw.results, draw.tracked = (noise,), None
            return [draw, _part(call, arithmetic.mul, torch.mul, result, x, noise)]
    return [call]


def out_of_place(maker: Call, write: Call) -> tuple[Call, Call] | None:
    """Two calls for one that makes a tensor and one that then changes all of it in place.

    Nothing else may have seen the tensor in between. If its maker saves it, the write is an error
    of the program's, which stays.
    """
    (x,), made, native = write.writes, stage_of(maker), native_of(write.function)
    if not (made and maker.tracked and write.tracked and write.tracked.lowering and native):
        return None
    operation, args, keywords, _ = write.tracked
    if maker.results != (x,) or x.memory.root is not x or x in made.needs or args[0] is not x:
        return None
    others = list(tensors_in((args[1:], *keywords.values())))
    if x.strides != contiguous_strides(x.sizes) or any(
        other.memory is x.memory or other.dtype not in (x.dtype, torch.bool) for other in others
    ):
        return None
    is_method = type(write.function) is MethodDescriptorType
    spaces = (TENSOR_METHODS,) if is_method else FUNCTION_NAMESPACES
    function = next((getattr(s, native.family) for s in spaces if hasattr(s, native.family)), None)
    if function is None or operation not in DERIVATIVES:
        return None
    before = _dense_like(x, requires_grad=True)
    after = _part(write, operation, function, x, before, *args[1:], **keywords)
    return (_making(maker, maker.tracked, before), after) if stage_of(after) else None


def _making(call: Call, tracked: Tracked, result: Tensor) -> Call:
    lowering = tracked.lowering
    if lowering is not None:
        ((target, term),) = lowering.assignments
        is_whole = target.memory.root is target
        filled = result if is_whole else View(result, target.sizes, target.strides).tensor()
        lowering = lowering._replace(assignments=((filled, term),))
    return replace(call, results=(result,), tracked=tracked._replace(lowering=lowering))
