"""Tensor operations: each is really made, and becomes a call in the graph if it can replay."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from emberjit import ops
from emberjit.interpreter import stubs
from emberjit.ir.assumptions import Assumptions
from emberjit.ir.modes import set_modes, switches
from emberjit.ir.nodes import Guard, Node, Operand, Step, hint_of, nodes_in
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import (
    TENSOR_METHODS,
    OperatorOverload,
    OperatorPacket,
    ScriptObjectOverload,
    operator_name,
)
from emberjit.ops.natives import Reading, native_of, reading
from emberjit.recorder.plain_data import TUPLES, as_builtin, bounds_of
from emberjit.recorder.reasons import LIMITS, Cut, CutBefore, Unmodelled
from emberjit.recorder.sequences import all_items, new_list, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tensors import transactions
from emberjit.recorder.tensors.overrides import LISTS, overridable, unless_overridden
from emberjit.recorder.tensors.state import TensorState, node_of, result_value, state_of
from emberjit.recorder.tracer import NativeCall, Tracer
from emberjit.recorder.values import ATOMS, EMPTY, NONE, Value

_PYTHON_DTYPES = (bool, int, float, complex)
# A call that `nn.Linear` makes is reported at the line that calls the layer.
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_LEGACY_TYPE = type(torch.FloatTensor)
# Foreign numbers that torch takes for Python's, and the way to each; NumPy adds its scalars.
UNBOXED: dict[type, Callable[[Tracer, Value], Value]] = {}
# The operations that look at such a number's own type.
_TELL_NUMBERS_APART = ("tensor", "as_tensor", "asarray", "new", "new_tensor", "__setitem__")
# Models of operators outside `aten`, by qualified name. They take positional arguments.
CUSTOM_OPERATORS: dict[str, Callable[..., Value]] = {}


class Arguments:
    """A call's arguments as operands and as real objects, and the tensors among them."""

    def __init__(
        self,
        tracer: Tracer,
        args: Sequence[Value],
        keywords: Mapping[str, Value],
        unboxes: bool = False,
    ) -> None:
        self.tracer = tracer
        self.unboxes = unboxes
        self.tensors: dict[Tensor, Value] = {}
        self.generators: list[Operand] = []
        self.operands, self.reals = self._sequence(args)
        operands, reals = self._sequence(list(keywords.values()))
        self.keyword_operands = dict(zip(keywords, operands))
        self.keyword_reals = dict(zip(keywords, reals))

    def _sequence(self, values: Sequence[Value]) -> tuple[tuple[Operand, ...], tuple[Any, ...]]:
        pairs = [self._convert(value) for value in values]
        return tuple([operand for operand, _ in pairs]), tuple([real for _, real in pairs])

    def _convert(self, value: Value) -> tuple[Operand, Any]:
        tracer = self.tracer
        cls: Any = value.cls
        if cls in ATOMS:
            return tracer.scalar(value), value.real
        if issubclass(cls, torch.Tensor):
            node = node_of(tracer, value)
            self.tensors[node] = value
            return node, value.real
        if cls in LISTS or cls in TUPLES:
            operands, reals = self._sequence(all_items(tracer, value))
            return (list(operands), list(reals)) if cls in LISTS else (operands, cls(reals))
        if cls is slice:
            operands, reals = self._sequence(bounds_of(tracer, value))
            return slice(*operands), slice(*reals)
        if cls is range:
            made = range(*map(tracer.fix, bounds_of(tracer, value)))
            return made, made
        if cls is torch.Generator:
            source = tracer.shadow(value).source
            assert source is not None
            self.generators.append(source.operand)
            if tracer.lessons.witness is not None:
                tracer.lessons.witness.before_write(value.real)
            return source.operand, value.real
        if cls is _LEGACY_TYPE or (cls is type and value.real in _PYTHON_DTYPES):
            return tracer.fix(value), value.real
        if self.unboxes and cls in UNBOXED:
            return self._convert(UNBOXED[cls](tracer, value))
        if issubclass(cls, int | float | str) and cls.__module__ != "numpy":
            return self._convert(as_builtin(tracer, value))
        raise Unmodelled

    def node_for(self, real: torch.Tensor) -> Tensor:
        return next(node for node, value in self.tensors.items() if value.real is real)


def under_modes(state: TensorState, function: Callable[..., Any], *args: Any) -> Any:
    if state.modes == state.entry:
        return function(*args)
    try:
        for switch, given in switches(state.entry, state.modes):
            switch(*given)
        result = function(*args)
        for switch, given in switches(state.modes, state.entry):
            switch(*given)
    except BaseException:
        set_modes(state.entry)
        raise
    return result


def operate(
    tracer: Tracer, function: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value | None:
    def make() -> Value:
        unboxes = getattr(function, "__name__", "") not in _TELL_NUMBERS_APART
        named = {name: _as_taken(tracer, function, name, v) for name, v in keywords.items()}
        state, given = state_of(tracer), Arguments(tracer, args, named, unboxes)
        result: Value = under_modes(state, _operate, tracer, state, function, args, keywords, given)
        return result

    tracer.idle_since = tracer.instructions
    return unless_overridden(tracer, function, args, keywords, make)


def _as_taken(tracer: Tracer, function: Any, keyword: str, value: Value) -> Value:
    """A tensor that is passed for a number (`alpha=-rate`) is that number."""
    if value.cls is not torch.Tensor or (native := native_of(function)) is None:
        return value
    kinds = {one.named[keyword].type for one in native.overloads if keyword in one.named}
    if kinds != {"number"} or (node := node_of(tracer, value)).sizes or node.requires_grad:
        return value
    return _known_number(tracer, value, only_updated=False) or value


def _known_number(tracer: Tracer, tensor: Value, *, only_updated: bool) -> Value | None:
    scalars = state_of(tracer).scalars
    number = scalars.number_in(tracer, node_of(tracer, tensor), only_updated=only_updated)
    if number is None:
        return None
    return Value(hint_of(number), number if isinstance(number, Node) else None, typed=True)


def _operate(
    tracer: Tracer,
    state: TensorState,
    function: Any,
    args: Sequence[Value],
    keywords: Mapping[str, Value],
    given: Arguments,
) -> Value:
    if state.lacks_gradient and state.modes.grad and not tracer.trace.graph:
        # `zero_grad` goes another way in the first step, which must not cost a second forward pass.
        raise CutBefore(Cut.GRADIENTS)
    behaviour = ops.behaviour(function, given.reals, given.keyword_reals)
    if behaviour is None:
        raise Unmodelled
    writes = tuple(map(given.node_for, behaviour.writes))
    roots = [node.memory.root for node in writes if node.memory.root.origin is not None]
    # A write that autograd records changes the input's history, which cannot be put back.
    is_recorded = _is_tracked(state, given) and any(n.requires_grad for n in (*writes, *roots))
    if roots and (is_recorded or not state.can_write(roots)):
        raise Unmodelled
    state.announce_writes(tracer, roots)
    try:
        result = function(*given.reals, **given.keyword_reals)
    except Exception as error:
        outcome = None, stubs.below_stubs(error, 0)
        tracer.native_call = NativeCall(Value(function), args, keywords, outcome)
        return EMPTY
    call = Call(
        function,
        given.operands,
        given.keyword_operands,
        state.modes,
        tracer.location(outside=_TORCH),
        writes=writes,
        random=behaviour.random,
        grad_scopes=state.reliance.grad_scopes,
    )
    if not _append(tracer, state, call, given, result, roots):
        tracer.native_call = NativeCall(Value(function), args, keywords, (result, None))
        return EMPTY
    reals = result if call.unpacks else [result] * len(call.results)
    values = []
    for node, real in zip(call.results, reals):
        if node is not None and node not in given.tensors:
            given.tensors[node] = result_value(real, node)
        values.append(NONE if node is None else given.tensors[node])
    if call.unpacks:
        return new_list(values) if type(result) is list else new_tuple(values, type(result))
    return values[0] if values else NONE


def _is_tracked(state: TensorState, given: Arguments) -> bool:
    return state.modes.grad and any(node.requires_grad for node in given.tensors)


def _is_unsettled(tracer: Tracer, call: Call, given: Arguments, assumptions: Assumptions) -> bool:
    """Whether keeping a call in the graph would take ever more recordings at this site.

    One is needed for each number of pieces, and for each pattern of sizes 0, 1 and more among the
    results of `nonzero` and its like.
    """
    history, native = tracer.history, native_of(call.function)
    if call.unpacks and assumptions.conditions:
        counts = history.count_values(("pieces", call.location), len(call.results))
        if counts >= LIMITS.restless_values:
            return True
    return (
        history.failed_checks >= LIMITS.failed_size_checks
        and native is not None
        and reading(native, given.reals, given.keyword_reals, False) is Reading.METADATA
        and any(node is not None and node.memory.root is node for node in call.results)
    )


def _append(
    tracer: Tracer,
    state: TensorState,
    call: Call,
    given: Arguments,
    result: Any,
    roots: list[Tensor],
) -> bool:
    """Add a call that has been made to the graph, unless a failure of it could not be undone."""
    # A recording with a witness is made to be saved, and what a kernel needs must not limit a file.
    assumptions, trace = Assumptions(for_kernels=tracer.lessons.witness is None), tracer.trace
    after = ops.describe(call, given.reals, given.keyword_reals, result, assumptions)
    if after is None or _is_unsettled(tracer, call, given, assumptions):
        return False
    # Autograd refuses some views once they have been written, and no guard tells which.
    if state.modes.grad and any(n.requires_grad and n in state.written for n in given.tensors):
        call.fallible |= any(node is not None and node.requires_grad for node in call.results)
    generators = given.generators
    if call.random and not generators:
        tensors = [node for node in (*call.results, *call.writes) if node is not None]
        generators = [transactions.default_generator(node.device) for node in tensors]
    # A checkpoint matches what is saved by position, so such a call is made once, and as it is.
    is_counted = state.watchers.checkpointing and _is_tracked(state, given)
    final = not state.can_undo(roots) or any(generator is None for generator in generators)
    final |= is_counted
    late = [c for c in assumptions.conditions if any(node.late for node in nodes_in(c.args))]
    afterwards = [c for c in late if not set(after).isdisjoint(nodes_in(c.args))]
    checked = call.fallible or bool(afterwards) or any(isinstance(step, Guard) for step in after)
    if checked and (final or not trace.may_fail(call)):
        return False
    if not all(trace.may_fail(Step(c.function, c.args)) for c in late):
        return False
    tracer.assume([c for c in assumptions.conditions if not any(c is a for a in afterwards)])
    if final:
        trace.commit(call)
    trace.graph += [call, *after]
    tracer.assume(afterwards)
    if is_counted:
        call.tracked, trace.is_sealed = None, True
        trace.graph.append(Step(id, (call.results,), required=True))
    _note_transfer(tracer, call, given)
    state.written.update(dict.fromkeys(roots))
    for generator in generators:
        is_outside = generator is not None and not getattr(generator, "late", False)
        if is_outside and not any(generator is known for known in state.generators):
            state.generators.append(generator)
    return True


def _note_transfer(tracer: Tracer, step: Step | Call, given: Arguments) -> None:
    """Any wait for a GPU may be what makes the result of a `non_blocking` copy safe to read.

    So after such a copy, a step that may wait is never dropped, and no call passes it.
    """
    if all(node.device.type != "cuda" for node in given.tensors):
        return
    state = state_of(tracer)
    made = step.results if isinstance(step, Call) else step
    if state.is_downloading and not (isinstance(step, Call) and step.enqueues):
        tracer.trace.graph.append(Step(id, (made,), required=True))
    if isinstance(step, Call) and any(t and t.device.type == "cpu" for t in step.results):
        flags = (*given.reals, *given.keyword_reals.values())
        state.is_downloading |= any(flag is True for flag in flags)


FAMILIES.append((ops.is_operation, operate))


@models(OperatorPacket.__call__, OperatorOverload.__call__, ScriptObjectOverload.__call__)
def call_operator(
    tracer: Tracer, operator: Value, /, *args: Value, **keywords: Value
) -> Value | None:
    """`torch.ops`. A schema names what is written by keyword in its own way, so those are cuts."""
    custom = CUSTOM_OPERATORS.get(operator_name(operator.real))
    if custom is not None and not keywords:
        tracer.fix(operator)
        return custom(tracer, *args)
    native = native_of(operator.real)
    if native is None or "self" in keywords:
        raise Unmodelled
    named = (overload.named.get(name) for overload in native.overloads for name in keywords)
    if any(parameter is not None and parameter.written for parameter in named):
        raise Unmodelled
    return operate(tracer, tracer.fix(operator), args, keywords)


def read_data(tracer: Tracer, function: Any, *args: Value, fallible: bool, **named: Value) -> Value:
    """Python data from tensors: a run-time value, and no cut until something depends on it."""
    given = Arguments(tracer, args, named)
    tracer.idle_since = tracer.instructions
    try:
        result = function(*given.reals, **given.keyword_reals)
    except Exception:
        raise Unmodelled from None
    step = Step(
        function,
        given.operands,
        given.keyword_operands,
        hint=result if type(result) in ATOMS else None,
        late=True,
        required=fallible,
    )
    tracer.trace.append(step)
    _note_transfer(tracer, step, given)
    return Value(result, step, typed=True)


def _reader(function: Any, *, fallible: bool) -> None:
    @overridable(function)
    def read(tracer: Tracer, /, *args: Value, **keywords: Value) -> Value:
        return read_data(tracer, function, *args, fallible=fallible, **keywords)


@overridable(TENSOR_METHODS.item)
def item(tracer: Tracer, tensor: Value) -> Value:
    known = _known_number(tracer, tensor, only_updated=True)
    return known or read_data(tracer, TENSOR_METHODS.item, tensor, fallible=False)


for _name in ("tolist", "__bool__", "__float__", "__index__", "is_nonzero", "equal"):
    _reader(vars(TENSOR_METHODS)[_name], fallible=False)
for _function in (TENSOR_METHODS.__int__, TENSOR_METHODS.allclose, torch.allclose, torch.equal):
    _reader(_function, fallible=True)
