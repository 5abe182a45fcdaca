"""How a gradient is declared.

`derive` takes one rule for each operand that has a gradient, under the name that the operation's
own declaration gives it. A rule's parameters say what it needs, and so what must be saved:

    grad            the gradient of the result; `grads` has one, or None, for each of several
    result, second  the first and the second result
    other           an operand, by its name
    other_sizes     only its sizes, or `other_strides`; `results_sizes` has those of each result
    tape            what makes a call that is no tensor's method

A rule reads the tensors that eager's reads, no fewer and no more, since changing one of those in
place is an error. Its result is summed over broadcast axes and given its operand's dtype. One
rule may serve several operands, and then gives a dict by their names. Rules are listed in the order
in which eager's gradients reach the operands.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodDescriptorType
from typing import Any, NamedTuple

from emberjit.ir.nodes import Operand, nodes_in
from emberjit.ir.tensors import Call, Tensor
from emberjit.ops.declarations import Operation

Rule = Callable[..., Any]
_RESULTS = "result", "second"


class Derivative(NamedTuple):
    signature: Operation
    rules: Mapping[str, Rule | None]
    when: Rule | None
    widens: bool
    copies: Rule | None
    views: Rule | None
    is_product: bool


DERIVATIVES: dict[Operation, list[Derivative]] = {}


def derive(
    *operations: Operation,
    like: Operation | None = None,
    when: Rule | None = None,
    widens: bool = False,
    copies: Rule | None = None,
    views: Rule | None = None,
    is_product: bool = False,
    **rules: Rule | None,
) -> None:
    """Declare a gradient. An operand with None for a rule lends only its metadata.

    `when` says whether the rules cover a call, from its operands as nodes, `is_method` and
    `is_lowered`; the operands are then named as by `like`. With `widens`, 16-bit floats are
    computed in float32 and rounded once. `copies` names the operands of which eager may save a
    copy instead, and `views` those of which it saves a view. The rules of a product read their
    tensors from memory, so recomputing one would gain nothing.
    """
    for operation in operations:
        derivative = Derivative(like or operation, rules, when, widens, copies, views, is_product)
        DERIVATIVES.setdefault(operation, []).append(derivative)


def derive_like(operation: Operation, other: Operation, when: Rule | None = None) -> None:
    """Calls of one operation that fit another's signature have that one's gradient."""
    for derivative in DERIVATIVES[other]:
        DERIVATIVES.setdefault(operation, []).append(
            derivative._replace(when=when or derivative.when)
        )


@functools.cache
def parameters_of(rule: Rule) -> tuple[str, ...]:
    return tuple(inspect.signature(rule).parameters)


def tensors_in(operands: Iterable[Operand]) -> Iterator[Tensor]:
    return (node for node in nodes_in(operands) if type(node) is Tensor)


@dataclass(eq=False)
class Stage:
    """A call with its gradient. `args` and `keywords` are the call's, as autograd sees them."""

    call: Call
    derivative: Derivative
    args: tuple[Operand, ...]
    keywords: Mapping[str, Operand]
    named: dict[str, Operand]

    @property
    def results(self) -> list[Tensor]:
        return list(tensors_in(self.call.results))

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in((*self.args, *self.keywords.values())))

    @property
    def is_view(self) -> bool:
        return all(result.memory.root is not result for result in self.results)

    @property
    def is_elementwise(self) -> bool:
        return self.derivative.signature.elementwise

    @property
    def lowering(self) -> Any:
        return self.call.tracked and self.call.tracked.lowering

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        """Those of the operands that want a gradient."""
        return {
            name: rule
            for name, rule in self.derivative.rules.items()
            if rule and any(tensor.requires_grad for tensor in tensors_in([self.named[name]]))
        }

    @property
    def targets(self) -> list[Tensor]:
        """The tensors that get a gradient."""
        operands = [self.named[name] for name in self.rules]
        return [tensor for tensor in tensors_in(operands) if tensor.requires_grad]

    @property
    def _read(self) -> dict[str, Operand]:
        names = (name for rule in self.rules.values() for name in parameters_of(rule))
        return {name: self.named[name] for name in names if name in self.named}

    @property
    def needs(self) -> list[Tensor]:
        """The operands and results whose elements the rules read."""
        return list(tensors_in(self._read.values()))

    @property
    def saves(self) -> bool:
        """Whether eager's node would. It makes a tensor of a number that is the `other` operand."""
        return bool(self.needs) or "other" in self._read

    def needed_among(self, question: Rule | None) -> list[Tensor]:
        names: Collection[str] = self.ask(question) if question else ()
        return [t for t in dict.fromkeys(self.named[name] for name in names) if t in self.needs]

    def replacing(self, old: Tensor, new: Tensor) -> Stage:
        def swapped(operands: Mapping[str, Operand]) -> dict[str, Operand]:
            return {name: new if value is old else value for name, value in operands.items()}

        args = tuple(new if value is old else value for value in self.args)
        return Stage(self.call, self.derivative, args, swapped(self.keywords), swapped(self.named))

    def ask(self, question: Rule) -> Any:
        given = self.named | {
            "is_method": type(self.call.function) is MethodDescriptorType,
            "is_lowered": self.lowering is not None,
        }
        return question(*(given[name] for name in parameters_of(question)))


def stages_for(call: Call) -> Iterator[Stage]:
    """The call with each declared gradient that is meant for it."""
    assert call.tracked is not None
    operation, args, keywords, _ = call.tracked
    for derivative in DERIVATIVES.get(operation, ()):
        named = derivative.signature.bind(args, keywords)
        if named is not None:
            named.update(zip(_RESULTS, call.results))
            stage = Stage(call, derivative, args, keywords, named)
            if derivative.when is None or stage.ask(derivative.when):
                yield stage


def stage_of(call: Call) -> Stage | None:
    """None if the call has no gradient of ours, or none for one of its operands."""
    if call.tracked is None or call.random or call.writes:
        return None
    stage = next(stages_for(call), None)
    if stage is None or not stage.targets or any(0 in one.sizes for one in stage.results):
        return None
    covered = (*stage.derivative.rules, *_RESULTS)
    others = tensors_in(value for name, value in stage.named.items() if name not in covered)
    return None if any(tensor.requires_grad for tensor in others) else stage
