"""What gradient rules compute on: real tensors, whose calls may also be noted down as a graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.modes import current_modes
from emberjit.ir.nodes import Guard, Location, Node, Operand, Step, hint_of, nodes_in
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import TENSOR_METHODS
from emberjit.ops.description import describe
from emberjit.ops.effects import behaviour


class Untraceable(Exception):
    """A rule made a call that a graph cannot hold."""


def _method(name: str) -> Callable[..., Traced]:
    function = getattr(TENSOR_METHODS, name)
    return lambda self, *args: self.tape.call(function, self, *args)


class Traced:
    """A tensor with torch's methods. Its `node` is None unless the tape is recording."""

    __slots__ = ("node", "real", "tape")

    def __init__(self, tape: Tape, real: torch.Tensor, node: Tensor | None) -> None:
        self.tape, self.real, self.node = tape, real, node

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __truediv__, __neg__ = _method("sub"), _method("div"), _method("neg")
    __pow__, __matmul__, __getitem__ = _method("pow"), _method("matmul"), _method("__getitem__")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __and__, __or__ = _method("bitwise_and"), _method("bitwise_or")

    def __rsub__(self, other: Operand) -> Traced:
        result: Traced = self.tape.call(torch.rsub, self, other)
        return result

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self.tape.call, getattr(TENSOR_METHODS, name), self)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.real.shape) if self.node is None else self.node.sizes

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype

    @property
    def rank(self) -> int:
        return self.real.dim()

    def cast(self, dtype: torch.dtype) -> Traced:
        return self if dtype is self.dtype else self.to(dtype)

    def positions(self, axis: int, length: Operand, rank: int) -> Traced:
        """0 to `length` along one of `rank` axes."""
        counted = self.tape.call(torch.arange, length, device=self.real.device)
        placed: Traced = counted.view([length if other == axis else 1 for other in range(rank)])
        return placed


class Tape:
    """Makes calls. One that `records` also has them in `graph`, and what they rest on in `guards`.

    A number that changes between calls is a node or a size whose hint is its present value.
    """

    def __init__(self, *, records: bool) -> None:
        self.records = records
        self.graph: list[Step | Call] = []
        self.guards: list[Step] = []
        self.location: Location | None = None
        self.modes = current_modes()

    def known(self, number: Operand) -> Any:
        """The value of a number, which the graph is then right for alone."""
        assumptions = Assumptions()
        value = assumptions.fix(number)
        self._assume(assumptions)
        return value

    def call(self, function: Any, /, *args: Operand, **keywords: Operand) -> Any:
        reals = each(args, _real)
        named = {name: each(value, _real) for name, value in keywords.items()}
        result = function(*reals, **named)
        results = result if isinstance(result, tuple | list) else [result]
        nodes: Any = [None] * len(results)
        if self.records:
            nodes = self._note(function, args, keywords, reals, named, result)
        made = [Traced(self, real, node) for real, node in zip(results, nodes)]
        return made if isinstance(result, tuple | list) else made[0]

    def _note(
        self,
        function: Any,
        args: tuple[Operand, ...],
        keywords: Mapping[str, Operand],
        reals: tuple[Any, ...],
        named: Mapping[str, Any],
        result: Any,
    ) -> tuple[Tensor | None, ...]:
        effects = behaviour(function, reals, named)
        if effects is None:
            raise Untraceable(function)
        operands = {name: each(value, _operand) for name, value in keywords.items()}
        call = Call(function, each(args, _operand), operands, self.modes, self.location)
        if effects.writes:  # rules write only with methods, to tensors of their own
            call.writes = call.args[:1]
        assumptions = Assumptions()
        after = describe(call, reals, named, result, assumptions)
        if after is None:
            raise Untraceable(function)
        self.graph += [call, *after]
        self._assume(assumptions)
        return call.results

    def _assume(self, assumptions: Assumptions) -> None:
        for function, args, outcome in assumptions.conditions:
            late = any(node.late for node in nodes_in(args))
            steps: Any = self.graph if late else self.guards
            if not outcome:
                steps.append(Step(function, args, late=late))
                function, args = operator.not_, (steps[-1],)
            steps.append(Guard(function, args, late=late, required=True))


def each(operand: Operand, convert: Callable[[Operand], Any]) -> Any:
    """The operand with everything inside its tuples, lists and slices converted."""
    kind = type(operand)
    if kind is tuple or kind is list:
        return kind([each(item, convert) for item in operand])
    if kind is slice:
        return slice(*map(convert, (operand.start, operand.stop, operand.step)))
    return convert(operand)


def _real(operand: Operand) -> Any:
    return operand.real if type(operand) is Traced else hint_of(operand)


def _operand(operand: Operand) -> Node | Operand:
    return operand.node if type(operand) is Traced else operand
