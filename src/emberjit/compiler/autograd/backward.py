"""A region's backward: its gradient rules on a tape, from the last call to the first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from emberjit.compiler.autograd.residuals import Residuals
from emberjit.ir import torch_private
from emberjit.ir.nodes import Node, Operand
from emberjit.ir.sizes import Expression, substituted
from emberjit.ir.tensors import Tensor
from emberjit.ops.gradients import Stage, Tape, Traced
from emberjit.ops.gradients.declarations import Rule, parameters_of
from emberjit.ops.gradients.tape import each
from emberjit.ops.values import Sizes, widened


class Values:
    """The forward's operands as the tape has them. A tensor that is not known is made again.

    `scalars` has a value, or a node of the tape's, for each of the forward's run-time numbers.
    """

    def __init__(
        self,
        residuals: Residuals,
        tape: Tape,
        scalars: Mapping[Node, Operand],
        fetch: Callable[[Tensor], Traced | None],
    ) -> None:
        self.residuals, self.tape, self.scalars, self.fetch = residuals, tape, scalars, fetch
        self.known: dict[Tensor, Traced] = {}

    def of(self, operand: Operand) -> Any:
        return each(operand, self._one)

    def _one(self, operand: Operand) -> Any:
        if type(operand) is Expression:
            return substituted(operand, lambda symbol: self.scalars[symbol.node])
        if type(operand) is not Tensor:
            return self.scalars[operand] if isinstance(operand, Node) else operand
        if operand not in self.known:
            found = self.fetch(operand)
            if found is None:
                self.run(self.residuals.makers[operand])
            else:
                self.known[operand] = found
        return self.known[operand]

    def run(self, stage: Stage) -> None:
        keywords = {name: self.of(value) for name, value in stage.keywords.items()}
        made = self.tape.call(stage.call.function, *self.of(stage.args), **keywords)
        self.known.update(zip(stage.results, made if isinstance(made, list) else [made]))


def gradients(
    values: Values, stages: Sequence[Stage], edges: Sequence[Tensor], grad: Traced
) -> dict[Tensor, Traced]:
    """The gradients of some inputs, through the stages that follow from them."""
    wanted = {*edges, *(result for stage in stages for result in stage.results)}
    grads = {values.residuals.output: grad}
    for stage in reversed(stages):
        values.tape.location = stage.call.location
        arriving = [grads.pop(result, None) for result in stage.results]
        answers: dict[Rule, Any] = {}
        for name, rule in stage.rules.items():
            operand = stage.named[name]
            is_list = type(operand) is not Tensor
            targets = operand if is_list else [operand]
            if wanted.isdisjoint(targets):
                continue
            if rule not in answers:
                given = [_argument(values, stage, arriving, one) for one in parameters_of(rule)]
                answers[rule] = rule(*given)
            answer = answers[rule][name] if isinstance(answers[rule], dict) else answers[rule]
            for target, part in zip(targets, answer if is_list else [answer]):
                if target in wanted and target.requires_grad:
                    part = _summed_to(part, values.of(target.sizes)).cast(target.dtype)
                    grads[target] = grads[target] + part if target in grads else part
        for result in stage.results:
            values.known.pop(result, None)
    return _kept_apart(grads)


def _kept_apart(grads: Mapping[Tensor, Traced]) -> dict[Tensor, Traced]:
    """A leaf takes for its `.grad` a tensor that nothing else holds, even one that has views.

    In eager the nodes that have yet to make those views hold it, but ours all arrive at once.
    """
    firsts: dict[torch.Tensor, torch.Tensor] = {}
    apart = {}
    for edge, grad in grads.items():
        first = firsts.setdefault(torch_private.base_of(grad.real), grad.real)
        apart[edge] = grad if first is grad.real else grad.clone()
    return apart


def _argument(values: Values, stage: Stage, arriving: list[Traced | None], name: str) -> Any:
    if name == "tape":
        return values.tape
    if name == "grads":
        return arriving
    if name == "results_sizes":
        return [values.of(result.sizes) for result in stage.results]
    if name == "grad" or name in stage.named:
        value = arriving[0] if name == "grad" else values.of(stage.named[name])
        widens = stage.derivative.widens and type(value) is Traced
        return value.cast(widened(value.dtype)) if widens else value  # type: ignore[union-attr]
    owner, _, attribute = name.rpartition("_")
    return values.of(each(stage.named[owner], lambda tensor: getattr(tensor, attribute)))


def _summed_to(grad: Traced, sizes: Sizes) -> Traced:
    extra = grad.rank - len(sizes)
    stretched = [a for a, n in enumerate(sizes, extra) if n == 1 and grad.shape[a] != 1]
    if extra or stretched:
        grad = grad.sum([*range(extra), *stretched], keepdim=bool(stretched))
    if extra and stretched:
        grad = grad.view(sizes)
    return grad


def with_history(
    residuals: Residuals,
    scalars: Mapping[Node, Operand],
    saved: Mapping[Tensor, torch.Tensor],
    anchors: Mapping[Tensor, torch.Tensor],
) -> dict[Tensor, torch.Tensor]:
    """The saved tensors, each with the history that it would have in eager.

    The calls run again under autograd. An input that was not saved may have changed, or be gone:
    its `anchor` has only its place in the graph. So every saved value is put back as it comes by,
    and with that, whatever a second derivative reads is right.
    """
    tape = Tape(records=False)

    def fetch(tensor: Tensor) -> Traced | None:
        if tensor in residuals.makers:
            return None
        real = saved.get(tensor, anchors.get(tensor))
        if real is None or (tensor not in saved and real.grad_fn is not None):
            layout = values.of((tensor.sizes, tensor.strides))
            zeros = torch.empty_strided(*layout, dtype=tensor.dtype, device=tensor.device).zero_()
            if real is None:
                real = zeros
            else:
                real.data = zeros
        return Traced(tape, real, None)

    values, found = Values(residuals, tape, scalars, fetch), dict(saved)
    inner = [t for t in saved if t in residuals.makers and t is not residuals.output]
    for stage in residuals.leading_to(inner):
        values.run(stage)
        for result in stage.results:
            if result in inner:
                found[result] = values.known[result].real
                found[result].data.copy_(saved[result])
    return found
