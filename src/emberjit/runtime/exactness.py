"""Which of the calls that must give eager's bits can still be computed in kernels.

One IEEE operation has one result. Sums and `exp` do not, so they stay torch's. For a formula that
rounds several times, such as `lerp`, it depends on how torch was built and on the processor
(is the multiply-add fused, and also in the loop's tail?), so its kernel is tried against torch.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from emberjit.compiler.selection import ordered
from emberjit.ir import terms
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import DisableOverrides
from emberjit.ops.declarations import OPERATIONS
from emberjit.ops.natives import native_of

_BASIC = ("add", "sub", "mul", "div")
_ROUNDING = (*_BASIC, "fma", "quot", "sqrt")
# MKL's square root is an ulp off, on some processors too seldom for a trial to see.
_UNTRUSTED = (*terms.APPROXIMATE, *["sqrt"] * torch.backends.mkl.is_available())  # type: ignore[no-untyped-call]
_MOVING = terms.Read, terms.Number, terms.Cast, terms.Arrange, terms.Gather, terms.Concatenate
_TRIALS = 10
# Rows are shorter than a vector, so that apart they go through the tail of torch's loop.
_ROWS, _COLUMNS = 150, 7

# Gives a new dispatcher that compiles whatever it can.
_Factory = Callable[[], Any]
_verdicts: dict[Hashable, bool] = {}


class _Varying(NamedTuple):
    """An argument that a trial draws: a tensor of some `shape`, or with None a number."""

    kind: Any
    shape: tuple[int, ...] | None


def withhold_inexact(calls: list[Call], new_dispatcher: _Factory) -> None:
    """Leave to torch each of the calls whose kernel might differ from it."""
    for call in calls:
        lowering = call.tracked.lowering if call.tracked else call.lowering
        if lowering is None or not _is_exact(call, lowering, new_dispatcher):
            call.lowering = call.tracked = None


def _is_exact(call: Call, lowering: terms.Lowering, new_dispatcher: _Factory) -> bool:
    roundings = []
    for term in ordered(term for _, term in lowering.assignments):
        if not term.dtype.is_floating_point:
            continue
        if isinstance(term, terms.Map):
            if term.operation in _UNTRUSTED:
                return False
            roundings += [term.operation] * (term.operation in _ROUNDING)
        elif isinstance(term, terms.Reduce):
            if term.operation in _BASIC:
                return False
        elif not isinstance(term, _MOVING):
            return False
    if not roundings or (len(roundings) == 1 and roundings[0] in _BASIC):
        return True
    native = native_of(call.function)
    operation = None if native is None else OPERATIONS.get(native.family)
    is_on_cpu = all(target.device.type == "cpu" for target, _ in lowering.assignments)
    if operation is None or not operation.elementwise or not is_on_cpu:
        return False
    forms = tuple(map(_form_of, (*call.args, *call.keywords.values())))
    key = call.function, forms, tuple(map(type, forms)), tuple(call.keywords)
    if key not in _verdicts:
        _verdicts[key] = _passes_trials(call.function, forms, tuple(call.keywords), new_dispatcher)
    return _verdicts[key]


def _form_of(operand: Operand) -> Any:
    if type(operand) is Tensor:
        is_single = all(size == 1 for size in operand.sizes)
        rank = min(len(operand.sizes), 1)
        return _Varying(operand.dtype, (1,) * rank if is_single else (_ROWS, _COLUMNS))
    if isinstance(operand, Node | Expression):
        value = hint_of(operand)
        return _Varying(type(value), None) if type(value) in (int, float) else value
    return operand


def _passes_trials(
    function: Callable[..., Any],
    forms: tuple[Any, ...],
    names: tuple[str, ...],
    new_dispatcher: _Factory,
) -> bool:
    if not any(type(form) is _Varying and form.shape == (_ROWS, _COLUMNS) for form in forms):
        return False
    count = len(forms) - len(names)

    def trial(*given: Any) -> Any:
        # The copy gives the call something to fuse with.
        return function(*given[:count], **dict(zip(names, given[count:]))).clone()

    dispatcher = new_dispatcher()
    numbers, elements = random.Random(0), torch.Generator().manual_seed(0)
    with DisableOverrides(), torch.autocast("cpu", enabled=False):
        for _ in range(_TRIALS):
            drawn = [_draw(form, numbers, elements) for form in forms]
            ours = dispatcher.call((trial, _laid_out(drawn, 1, 0), {}))
            for step, gap in ((1, 0), (1, 1), (2, 0)):
                eager = trial(*_laid_out(drawn, step, gap))
                if not ((ours == eager) | (ours.isnan() & eager.isnan())).all():
                    return False
    return any(replay.kernels for replay in dispatcher.replays)


def _draw(form: Any, numbers: random.Random, elements: torch.Generator) -> Any:
    if type(form) is not _Varying:
        return form
    if form.shape is None:
        return numbers.random() if form.kind is float else numbers.randrange(3, 100)
    values = torch.rand(form.shape, generator=elements, dtype=torch.float64, device="cpu")
    if not form.kind.is_floating_point:
        return (values * (2 if form.kind is torch.bool else 100)).long().to(form.kind)
    if values.numel() > 1:
        # Whatever the call's constants are, some terms of a sum must be of one magnitude.
        reach = min(math.log2(torch.finfo(form.kind).max) / 3, 40)
        powers = torch.empty_like(values).uniform_(-reach, reach, generator=elements)
        values = (values - 0.5) * powers.exp2()
    return values.to(form.kind)


def _laid_out(arguments: list[Any], step: int, gap: int) -> tuple[Any, ...]:
    """With copies of the tensors, whose elements are `step` apart and whose rows have gaps."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 1:
            return tensor.clone()
        strides = _COLUMNS * step + gap, step
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    return tuple(copy(one) if isinstance(one, torch.Tensor) else one for one in arguments)
