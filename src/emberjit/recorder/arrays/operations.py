"""NumPy calls: each is really made, and becomes a call or a step in the graph if it can replay.

Every call here is pure, so it may be tried and then left to a cut. Whatever changes an array is
split in two: computing the new elements, which can fail, and storing them, which cannot. That also
gives NumPy's rule for operands that overlap, that the old elements are read.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emberjit.ir.arrays import NUMPY_DTYPES, TORCH_DTYPES, DType
from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Step, nodes_in
from emberjit.ir.tensors import Call
from emberjit.ops.arrays import description
from emberjit.recorder.arrays.arguments import Arguments, with_python_integers
from emberjit.recorder.arrays.errors import EVERY_ERROR, boxing, errors_of, raising
from emberjit.recorder.arrays.inputs import array_node, array_value
from emberjit.recorder.reasons import Cut, CutBefore, Unmodelled
from emberjit.recorder.tensors.state import state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value

Args = Sequence[Value]
Keywords = Mapping[str, Value]

NUMBERS = frozenset((bool, int, float, *TORCH_DTYPES))


def attempt(function: Any, given: Arguments) -> Any:
    """A call that raises is left to a cut, where it raises again."""
    try:
        return function(*given.reals, **given.keyword_reals)
    except Exception:
        raise Unmodelled from None


def operate(tracer: Tracer, function: Any, args: Args, keywords: Keywords) -> Value:
    given = Arguments(tracer, args, keywords)
    if not description.is_known(function, given.given):
        raise Unmodelled
    errors = errors_of(tracer)
    strict = raising(function, errors.watched)
    result = attempt(strict, given)
    is_scalar = type(result) in TORCH_DTYPES
    if is_scalar and not given.arrays:
        return on_numbers(tracer, function, given)
    if not is_scalar and type(result) is not np.ndarray:
        raise Unmodelled
    tracer.idle_since = tracer.instructions
    modes, assumptions = state_of(tracer).modes, Assumptions()
    call = Call(strict, given.operands, given.keyword_operands, modes, tracer.location())
    if not description.describe(call, function, given.given, result, assumptions, errors):
        raise Unmodelled
    if call.fallible and tracer.trace.committed:
        raise CutBefore(Cut.CHECK)
    tracer.assume(assumptions.conditions)
    if not call.fallible:
        call.function = function
    (node,) = call.results
    assert node is not None
    if node in given.arrays:
        return given.arrays[node]
    if not is_scalar:
        tracer.trace.graph.append(call)
        return array_value(result, node)
    if call.lowering is None:
        step = Step(call.function, call.args, call.keywords, late=True, required=call.fallible)
    else:
        call.function = boxing(call.function)
        tracer.trace.graph.append(call)
        step = Step(operator.getitem, (node, ()), late=True)
    step.hint = result.item()
    tracer.trace.append(step)
    return Value(result, step, typed=True)


def on_numbers(tracer: Tracer, function: Any, given: Arguments, *, total: bool = False) -> Value:
    """A NumPy scalar from other numbers: a constant, or a step on the host."""
    nodes = list(nodes_in((*given.operands, *given.keyword_operands.values())))
    if not nodes:
        return Value(attempt(raising(function, EVERY_ERROR), given))
    strict = function if total else raising(function, errors_of(tracer).watched)
    result = attempt(strict, given)
    step = tracer.trace.step(
        strict, given.operands, given.keyword_operands, hint=result.item(), required=not total
    )
    # A Python integer beyond int64 may give the result another type.
    return Value(result, step, typed=not any(type(node.hint) is int for node in nodes))


def stored_as(value: Any, dtype: DType) -> Any:
    """What an array holds after this number has been assigned to an element."""
    cell = np.empty((), dtype)
    cell[()] = value
    return cell[()]


def store(tracer: Tracer, array: Value, key: Value, value: Value) -> Value:
    """`array[key] = value`."""
    node = array_node(tracer, array)
    dtype, cls = NUMPY_DTYPES[node.dtype], tracer.type_of(value)
    if not array.real.flags.writeable:
        raise Unmodelled
    if cls is np.ndarray:
        if array_node(tracer, value).dtype is not node.dtype:
            value = operate(tracer, np.ndarray.astype, [value, Value(dtype)], {})
    elif cls not in NUMBERS:
        raise Unmodelled
    elif cls is not dtype.type:
        is_exact = cls is bool or (cls is float and dtype.type is np.float64)
        numbers = Arguments(tracer, [value, Value(dtype)], {})
        value = on_numbers(tracer, stored_as, numbers, total=is_exact)
        value.typed = True

    given = Arguments(tracer, [array, with_python_integers(tracer, key), value], {})
    state, assumptions = state_of(tracer), Assumptions()
    call = Call(operator.setitem, given.operands, {}, state.modes, tracer.location())
    if not description.describe_store(call, given.given, assumptions):
        raise Unmodelled
    roots = [w.memory.root for w in call.writes if w.memory.root.origin is not None]
    if not state.can_write(roots):
        raise Unmodelled
    tracer.assume(assumptions.conditions)
    tracer.idle_since = tracer.instructions
    if call.writes:
        state.announce_writes(tracer, roots)
        operator.setitem(*given.reals)
        if not state.can_undo(roots):
            tracer.trace.commit(call)
        tracer.trace.graph.append(call)
        state.written.update(dict.fromkeys(roots))
    return NONE


def operate_into(tracer: Tracer, function: Any, args: Args, out: Value) -> Value:
    """An in-place operator, or a ufunc with `out`."""
    array_node(tracer, out)
    result = operate(tracer, function, args, {})
    if not np.can_cast(result.real.dtype, out.real.dtype, "same_kind"):
        raise Unmodelled
    store(tracer, out, Value(...), result)
    return out
