"""Whether one alternative's conditions imply another's, for two of the same block."""

from __future__ import annotations

from typing import Any, NamedTuple

from emberjit.saving._export.code import Code
from emberjit.saving._export.values import Runtime
from emberjit.saving._programs.data import Condition, Read, Step
from emberjit.saving._programs.operations import function_of

_FOLDED = frozenset(
    (
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "same",
        "is",
        "not",
    )
)
_UNKNOWN = object()


class _Term(NamedTuple):
    """A value by how it is computed from the block's parameters and from state."""

    operation: str
    args: tuple[Any, ...]


class _Literal(NamedTuple):
    cls: type
    text: str


class Premises:
    def __init__(self, code: Code) -> None:
        self._terms: dict[Runtime, Any] = {}
        self._literals: dict[_Literal, Any] = {}
        self._conditions: set[Any] = set()
        # The steps that have to succeed.
        self._demands: set[Any] = set()
        for line in code.lines:
            part = line.instruction
            if type(part) is Condition:
                self._conditions.add(self._term(part.test))
            elif type(part) is Read and line.result is not None:
                self._terms[line.result] = _Term("read", (_Literal(str, part.state),))
            elif type(part) is Step and line.is_pure and line.result is not None:
                term = _Term(part.operation, tuple(map(self._term, part.args)))
                self._terms[line.result] = term
                if not line.removable:
                    self._demands.add(term)
        self._facts = {
            self._term(value): known
            for value in code.facts
            if type(known := code.settled(value)) is not Runtime
        }

    def _term(self, operand: Any) -> Any:
        """The result of a tensor call stands for itself, so it equals nothing of another's."""
        if type(operand) is Runtime:
            return self._terms.get(operand, operand)
        if type(operand) in (tuple, list):
            return _Term(type(operand).__name__ + " of", tuple(map(self._term, operand)))
        if type(operand) is slice:
            return _Term("slice of", (self._term((operand.start, operand.stop, operand.step)),))
        self._literals[literal := _Literal(type(operand), repr(operand))] = operand
        return literal

    def imply(self, other: Premises) -> bool:
        return other._demands <= self._demands and all(
            self._value(test, other) is True for test in other._conditions - self._conditions
        )

    def _value(self, term: Any, owner: Premises) -> Any:
        if term in self._facts:
            return self._facts[term]
        if type(term) is _Literal:
            return owner._literals[term]
        if type(term) is not _Term or term.operation not in _FOLDED:
            return _UNKNOWN
        args = [self._value(arg, owner) for arg in term.args]
        function = function_of(term.operation)
        if function is None or any(arg is _UNKNOWN for arg in args):
            return _UNKNOWN
        try:
            return function(*args)
        except (ArithmeticError, TypeError):
            return _UNKNOWN
