"""Arithmetic on Python numbers. Integers that change stay polynomials, so sizes can be compared."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Step
from emberjit.ir.sizes import Expression, Quotient, Size, hint, lower_bound, symbolic
from emberjit.recorder.history import origin_key
from emberjit.recorder.plain_data import compute
from emberjit.recorder.table import PURE, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

_POLYNOMIAL = (operator.add, operator.sub, operator.mul)
_DIVISIONS = (operator.floordiv, operator.mod)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_MAX_TERMS = 6
_MAX_DEGREE = 5

PURE.update(
    function
    for module in (math, cmath)
    for function in vars(module).values()
    if type(function) is type(len)
)
PURE.update((bin, hex, oct, chr, ord, round, pow, divmod, complex, bytes, ascii))


def arithmetic(tracer: Tracer, operation: Callable[..., Any], left: Value, right: Value) -> Value:
    """A binary operator on two atoms."""
    if left.fixed and right.fixed:
        return compute(tracer, operation, (left, right))
    if left.cls is int and right.cls is int:
        one, other = tracer.scalar(left), tracer.scalar(right)
        if isinstance(one, Expression) or isinstance(other, Expression):
            if operation in _POLYNOMIAL or (operation in _DIVISIONS and _is_positive(other)):
                return tracer.size(_simple(tracer, operation(one, other)))
            if operation in COMPARISONS and (known := _evident(operation, one, other)) is not None:
                return Value(known)
    if operation not in COMPARISONS:
        _expect_changes(tracer, left, right)
    kinds = {left.cls, right.cls}
    total = (operation in COMPARISONS and (kinds <= {int, float, bool} or len(kinds) == 1)) or (
        operation in _POLYNOMIAL and kinds == {float}
    )
    return compute(tracer, operation, [left, right], total=total)


def _expect_changes(tracer: Tracer, *values: Value) -> None:
    """A float in a dict of settings is often scheduled, and costs next to nothing as a step.

    Such a dict is itself an item or an attribute: it is no namespace, and no call's keywords.
    """
    for value in values:
        step = value.node if value.cls is float and value.loaded else None
        if _is_item(step) and type(step.args[1]) is str and _is_item(step.args[0]):
            tracer.history.promote(origin_key(step))


def _is_item(node: object) -> TypeGuard[Step]:
    return type(node) is Step and node.function in (operator.getitem, dict.get)


def _is_positive(size: Size) -> bool:
    return (lower_bound(size) or 0) > 0


def _evident(operation: Callable[..., Any], left: Size, right: Size) -> bool | None:
    """A comparison's outcome, if that is the same on every call."""
    assumptions = Assumptions()
    if operation is operator.eq or operation is operator.ne:
        assumptions.equal(left, right)
    elif operation is operator.lt or operation is operator.ge:
        assumptions.less(left, right)
    else:
        assumptions.less(right, left)
    return None if assumptions.conditions else operation(hint(left), hint(right))


def _simple(tracer: Tracer, size: Size) -> Size:
    """A polynomial, or a symbol for it once it has grown, as it would without end in a loop."""
    if isinstance(size, int):
        return size
    atoms = [atom for monomial, _ in size.terms for atom in monomial]
    nested = any(
        isinstance(inner, Quotient)
        for atom in atoms
        if isinstance(atom, Quotient)
        for part in (atom.top, atom.bottom)
        if isinstance(part, Expression)
        for monomial, _ in part.terms
        for inner in monomial
    )
    degree = max(len(monomial) for monomial, _ in size.terms)
    if nested or len(size.terms) > _MAX_TERMS or degree > _MAX_DEGREE:
        step = tracer.trace.step(operator.index, (size,), hint=size.hint)
        return symbolic(step, size.hint, lower_bound(size))
    return size


def negated(tracer: Tracer, value: Value) -> Value:
    if value.cls is int:
        return tracer.size(-tracer.scalar(value))
    _expect_changes(tracer, value)
    return compute(tracer, operator.neg, [value], total=value.cls is float)


def _extreme(function: Callable[..., Any]) -> None:
    @models(function)
    def choose(tracer: Tracer, *args: Value) -> Value | None:
        """Of floats it is a step, with no branch; sizes are compared, and stay polynomials."""
        kinds = {arg.cls for arg in args}
        if len(args) < 2 or not kinds <= {int, float, bool}:
            return None
        if kinds == {int} and not any(arg.late for arg in args):
            return None
        return compute(tracer, function, args, total=len(kinds) == 1)


_extreme(max)
_extreme(min)
