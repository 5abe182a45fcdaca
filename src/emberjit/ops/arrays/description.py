"""From a NumPy call that has just run, or an assignment about to, to what holds on every run."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.ir.arrays import CPU, Array, address_of, torch_dtype
from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Node, Operand
from emberjit.ir.sizes import Expression, hint
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.terms import Lowering
from emberjit.ops import layouts
from emberjit.ops.arrays import views
from emberjit.ops.arrays.declarations import RULES, ArrayUse, Element, accepts, is_lowered
from emberjit.ops.arrays.ufuncs import not_finite
from emberjit.ops.declarations import New, View, require
from emberjit.ops.values import Sizes, Unsupported, where

_MAX_RANK = 8

# Functions whose result's layout follows from their arguments' metadata and from plain options.
# They need no rule while neither varies. Each has the number of leading arguments that are data.
SETTLED: dict[object, int] = {
    getattr(np, name): count
    for count, names in enumerate(
        (
            "eye identity arange linspace",
            "array stack vstack hstack column_stack roll tile repeat diff tril triu trace",
            "outer inner dot tensordot kron take searchsorted isclose",
        )
    )
    for name in names.split()
}
SETTLED |= {np.linalg.norm: 1, np.einsum: 8, operator.getitem: 2}
SETTLED |= {np.ndarray.repeat: 1, np.ndarray.take: 2, np.ndarray.trace: 1}


class Given(NamedTuple):
    """A call's operands as rules take them, and the real arrays of the nodes among them."""

    args: tuple[Operand, ...]
    keywords: Mapping[str, Operand]
    arrays: Mapping[Tensor, Array]


class Errors(NamedTuple):
    """Which floating-point errors NumPy acts on, and whether a kernel may test for them."""

    watched: frozenset[str]
    testable: bool


def is_known(function: object, given: Given) -> bool:
    """Whether the call may be tried. It then changes nothing, and runs none of the user's code."""
    if given.args and _is_hollow(given.args[0]):
        return False
    if "ddof" in given.keywords and not _has_freedom(given):
        return False
    rule = RULES.get(function)
    if rule is not None and accepts(rule, given.args, given.keywords):
        return True
    return _is_settled(function, given)


def _has_freedom(given: Given) -> bool:
    """Whether a variance evidently has a degree of freedom left. If not, NumPy warns."""
    x, *options = *given.args, *given.keywords.values()
    is_long = type(x) is Tensor and bool(x.sizes) and 1 not in x.sizes
    ddof = given.keywords["ddof"]
    return type(ddof) is int and ddof <= int(is_long and not any(map(_is_hollow, options)))


def _is_hollow(operand: Operand) -> bool:
    """Whether it stands for an empty array, of which a mean warns."""
    return type(operand) in (tuple, list) and (not operand or any(map(_is_hollow, operand)))


def _is_settled(function: object, given: Given) -> bool:
    if function not in SETTLED or "out" in given.keywords:
        return False
    options = _leaves((*given.args[SETTLED[function] :], *given.keywords.values()))
    if any(type(option) is Tensor for option in options):
        return False
    for leaf in _leaves((*given.args, *given.keywords.values())):
        if type(leaf) is Tensor:
            if Expression in map(type, leaf.sizes + leaf.strides):
                return False
        elif isinstance(leaf.value if type(leaf) is Element else leaf, Node | Expression):
            return False
    if function is operator.getitem:
        keys = _leaves(given.args[1:])
        return not any(type(key) is Tensor and key.dtype is torch.bool for key in keys)
    return True


def _leaves(operands: Sequence[Operand]) -> list[Operand]:
    leaves: list[Operand] = []
    for operand in operands:
        if type(operand) is slice:
            operand = operand.start, operand.stop, operand.step
            # An array as a bound decides a size by its value.
            leaves += [Node() for part in operand if type(part) is Tensor]
        leaves += _leaves(operand) if type(operand) in (tuple, list) else [operand]
    return leaves


def describe(
    call: Call, function: object, given: Given, result: Any, assume: Assumptions, errors: Errors
) -> bool:
    """Fill in a call's result, whether it can fail, and its lowering; false if it must be a cut.

    `function` is NumPy's own. For a `result` that is a scalar, the call's is an array of rank 0.
    """
    real = np.asarray(result)
    if torch_dtype(real.dtype) is None or not real.size:
        return False
    copies = not any(np.may_share_memory(real, other) for other in given.arrays.values())
    use = ArrayUse(assume, function, given.arrays, real, copies)
    rule = RULES.get(function)
    try:
        if rule is None or not accepts(rule, given.args, given.keywords):
            raise Unsupported
        outcome = rule(use, *given.args, **given.keywords)
        if isinstance(outcome, New):
            _new(call, use, outcome, given, errors)
        elif type(result) is np.ndarray:
            _view(call, use, outcome, given.arrays[outcome.source])
        else:
            require(not outcome.sizes)
            call.results, call.fallible = (_node(real, (), ()),), False
    except Unsupported:
        assume.conditions.clear()
        if not (copies and _is_settled(function, given) and _is_ordinary(real)):
            return False
        call.results = (_node(real, real.shape, strides_of(real)),)
    return True


def strides_of(array: Array) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def _is_ordinary(real: Array) -> bool:
    return layouts.dense_strides(real.shape, strides_of(real)) is not None


def _node(real: Array, sizes: Sizes, strides: Sizes) -> Tensor:
    dtype = torch_dtype(real.dtype)
    assert dtype is not None
    return Tensor(dtype, CPU, sizes, strides, array=True)


def _view(call: Call, use: ArrayUse, view: View, base: Array) -> None:
    real, source = use.array, view.source
    require(real.dtype == base.dtype and tuple(map(hint, view.sizes)) == real.shape)
    rows = zip(real.shape, view.strides, strides_of(real))
    require(all(size == 1 or hint(ours) == theirs for size, ours, theirs in rows))
    require(address_of(real) - address_of(base) == hint(view.shift) * real.itemsize)
    node = source
    if real is not base:
        node = view.tensor()
        node.array = True
    call.results, call.fallible, call.lowering = (node,), False, Lowering(())


def _new(call: Call, use: ArrayUse, new: New, given: Given, errors: Errors) -> None:
    real = use.array
    sizes = tuple(use.size(size) for size in new.sizes)
    require(use.copies and tuple(map(hint, sizes)) == real.shape)
    strides = layouts.dense_strides(sizes, strides_of(real))
    if strides is None:
        raise Unsupported
    for operand in given.arrays:
        use.pin(operand)
    node = _node(real, sizes, strides)
    call.results = (node,)
    start = len(use.assume.conditions)
    try:
        call.lowering = _lower(use, new, node, errors)
        call.fallible = call.lowering.failure is not None
    except Unsupported:
        del use.assume.conditions[start:]


def _lower(use: ArrayUse, new: New, node: Tensor, errors: Errors) -> Lowering:
    real = use.array
    if new.formula is None or not real.flags.owndata or real.ndim > _MAX_RANK:
        raise Unsupported
    value, target = new.formula(), node
    require(value.dtype is use.dtype)
    # A kernel cannot tell that a result has underflowed.
    require("under" not in errors.watched or not value.is_float)
    if new.filled_as is not None:
        require(real.flags.c_contiguous)
        target = View(node, new.filled_as, layouts.contiguous_strides(new.filled_as)).tensor()
    failure = use.failure
    if failure is None and use.flags and value.is_float and errors.watched:
        # Where infinities and NaNs are data, the test would fail on every call.
        require(np.isfinite(real).all())
        failure = not_finite(value)
    require(failure is None or errors.testable)
    carries = [x for x in use.carries if type(x) is Tensor] if value.is_float else []
    return Lowering(
        ((target, value.expand(target.sizes).term),),
        None if failure is None else failure.term,
        tuple(carries),
    )


def describe_store(call: Call, given: Given, assume: Assumptions) -> bool:
    """`array[key] = value`, for a value that needs no conversion; false if it must be a cut.

    What is assumed ensures that it cannot fail. `writes` stays empty if nothing would change.
    """
    array, key, value = given.args
    use = ArrayUse(assume, operator.setitem, given.arrays, given.arrays[array], copies=False)
    try:
        if type(key) is Tensor:
            _store_where(call, use, array, key, value)
        else:
            _store_in_view(call, use, array, key, value)
    except Unsupported:
        return False
    call.fallible = False
    return True


def _store_in_view(call: Call, use: ArrayUse, array: Tensor, key: Operand, value: Operand) -> None:
    target = views.index(use, array, key).tensor()
    is_lowerable = is_lowered(array.dtype) and bool(target.sizes)
    if type(value) is Tensor:
        use.expands(value.sizes, target.sizes)
        if value.memory is target.memory:
            if layouts.coincide(value, target):
                return
            # Along one axis NumPy copies in place, and with unequal steps reads what it wrote.
            is_lowerable &= len(target.sizes) > 1 or value.strides == target.strides
    call.writes = (array,)
    if is_lowerable and _can_pass(value):
        term = use.elements(value, array.dtype).expand(target.sizes).term
        call.lowering = Lowering(((target, term),))


def _store_where(call: Call, use: ArrayUse, array: Tensor, mask: Tensor, value: Operand) -> None:
    rank = len(array.sizes)
    require(mask.dtype is torch.bool and 0 < len(mask.sizes) <= rank and type(value) is Element)
    require(mask.memory is not array.memory)
    for size, own in zip(mask.sizes, array.sizes):
        use.same(size, own)
    call.writes = (array,)
    if is_lowered(array.dtype) and _can_pass(value):
        chosen = use.elements(mask, torch.bool).placed(0, rank)
        new = where(chosen, use.elements(value, array.dtype), use.elements(array, array.dtype))
        call.lowering = Lowering(((array, new.expand(array.sizes).term),))


def _can_pass(value: Operand) -> bool:
    """A kernel takes no run-time bool."""
    return type(value) is Tensor or value.dtype.kind != "b" or not isinstance(value.value, Node)
