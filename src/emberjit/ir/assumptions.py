"""Decisions about run-time values: each is answered from the recording and becomes a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression, Size, hint, lower_bound


class Condition(NamedTuple):
    """`bool(function(*args))` is `outcome` on every call that uses the segment."""

    function: Callable[..., Any]
    args: tuple[Operand, ...]
    outcome: bool = True


def same_value(value: object, constant: object) -> bool:
    """Whether no program can tell two numbers or strings apart: 1 from 1.0, 0.0 from -0.0."""
    return value is constant or (type(value) is type(constant) and repr(value) == repr(constant))


class Assumptions:
    """Collects the conditions under which a size rule or a lowering is right.

    Unless it is `for_kernels` nothing is lowered, so that there are only those of the size rules.
    """

    def __init__(self, *, for_kernels: bool = True) -> None:
        self.for_kernels = for_kernels
        self.conditions: list[Condition] = []

    def equal(self, left: Size, right: Size) -> bool:
        difference = left - right
        if isinstance(difference, int):
            return difference == 0
        if _is_positive(difference) or _is_positive(-difference):
            return False
        return self.holds(operator.eq, left, right)

    def less(self, left: Size, right: Size) -> bool:
        if _is_positive(right - left):
            return True
        if _is_positive(left - right + 1):
            return False
        return self.holds(operator.lt, left, right)

    def holds(self, function: Callable[..., Any], *args: Operand) -> bool:
        """Decide a pure predicate on scalar operands."""
        outcome = bool(function(*map(hint_of, args)))
        if any(isinstance(arg, Node | Expression) for arg in args):
            self.conditions.append(Condition(function, args, outcome))
        return outcome

    def fix(self, operand: Operand) -> Any:
        """The recorded value of a scalar operand, which from now on must stay the same."""
        value = hint_of(operand)
        self.holds(operator.eq if type(value) is int else same_value, operand, value)
        return value

    def extent(self, size: Size) -> Size:
        """A tensor's size in normal form: sizes 0 and 1 are constants, the rest stay above 1."""
        if hint(size) < 2:
            self.equal(size, hint(size))
            return hint(size)
        self.less(1, size)
        return size


def _is_positive(size: Size) -> bool:
    low = lower_bound(size)
    return low is not None and low > 0
