"""Custom autograd functions. `forward` is inlined; making the node is a cut, if there is one."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from emberjit.ir.segments import InlinedFunction
from emberjit.ir.torch_private import CONTEXT_CLASS, FunctionBase, unwrap_if_dead
from emberjit.recorder import classes, fields
from emberjit.recorder.calls import allocate
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tensors import contexts, twins
from emberjit.recorder.tensors.state import node_of, state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, FALSE, NONE, Value, boolean

# The fields of a context that only store an object.
_MARKS = ("dirty_tensors", "non_differentiable")
_STORED = ("to_save", "saved_for_forward", "needs_input_grad", *_MARKS)
# These need the node, which does not exist while an inlined `forward` runs.
_NEED_THE_NODE = frozenset(
    ("next_functions", "metadata", "register_hook", "register_prehook", "_sequence_nr")
)
# Classes of function modes that ask whether they are in a `forward`. An inlined one does not show.
NOTICING_FORWARD: set[type] = set()


def _is_apply(native: object) -> bool:
    owner = getattr(native, "__self__", None)
    return (
        type(native) is types.BuiltinMethodType
        and native.__name__ == "apply"
        and isinstance(owner, type)
        and issubclass(owner, FunctionBase)
    )


def _static_function(tracer: Tracer, cls: type, name: str) -> Value:
    found = classes.lookup(tracer, cls, name)
    if found is not EMPTY and tracer.type_of(found) is staticmethod:
        found = fields.get(tracer, found, "__func__")
    if found is EMPTY or tracer.type_of(found) is not types.FunctionType:
        raise Unmodelled
    if not _NEED_THE_NODE.isdisjoint(tracer.fix(fields.get(tracer, found, "__code__")).co_names):
        raise Unmodelled
    return found


def _requires_grad(tracer: Tracer, value: Value) -> bool:
    return issubclass(tracer.type_of(value), torch.Tensor) and node_of(tracer, value).requires_grad


def _apply(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    cls, state = native.__self__, state_of(tracer)
    context_class = classes.lookup(tracer, cls, CONTEXT_CLASS)
    if keywords or state.watchers.intercepted or context_class is EMPTY:
        raise Unmodelled
    if any(tracer.type_of(mode) in NOTICING_FORWARD for mode in state.watchers.stack):
        raise Unmodelled
    _static_function(tracer, cls, "forward")
    setup = _static_function(tracer, cls, "setup_context")
    sets_up = not tracer.is_object(setup, torch.autograd.Function.setup_context)
    needs = [_requires_grad(tracer, arg) for arg in args]
    context = allocate(tracer, tracer.fix(context_class))
    tracer.shadow(context).fields["needs_input_grad"] = new_tuple(map(boolean, needs))
    flags = map(boolean, (sets_up, state.modes.grad and any(needs)))
    return tracer.apply(twins.apply_function, [Value(cls), context, *flags, *args])


FAMILIES.append((_is_apply, _apply))


def _stored_field(name: str) -> None:
    descriptor = vars(FunctionBase)[name]

    @models(descriptor.__get__)
    def read(tracer: Tracer, context: Value) -> Value:
        if not context.unbuilt:
            raise Unmodelled
        return tracer.shadow(context).fields.get(name, NONE)

    @models(descriptor.__set__)
    def write(tracer: Tracer, context: Value, value: Value) -> Value:
        if not context.unbuilt:
            raise Unmodelled
        tracer.shadow(context).fields[name] = value
        return NONE


for _name in _STORED:
    _stored_field(_name)


@models(vars(FunctionBase)["materialize_grads"].__set__)
def set_materializing(tracer: Tracer, context: Value, value: Value) -> Value:
    if not context.unbuilt or tracer.type_of(value) is not bool:
        raise Unmodelled
    tracer.shadow(context).fields["materialize_grads"] = value
    return NONE


@models(contexts.switch_grad)
def switch_grad(tracer: Tracer, enabled: Value, scopes: Value) -> Value:
    state = state_of(tracer)
    if state.watchers.intercepted:
        raise Unmodelled
    before, state.modes = state.modes, state.modes._replace(grad=tracer.fix(enabled))
    state.reliance.grad_scopes += scopes.real
    return boolean(before.grad)


@models(contexts.is_final)
def is_final(tracer: Tracer, context: Value, args: Value, outputs: Value) -> Value:
    """torch detaches an output that requires a gradient, and makes a view of a returned input."""
    if not context.unbuilt or any(name in tracer.shadow(context).fields for name in _MARKS):
        return FALSE
    inputs = all_items(tracer, args)
    results = all_items(tracer, outputs) if tracer.type_of(outputs) is tuple else [outputs]
    for output in results:
        if tracer.type_of(output) not in ATOMS and (
            not (issubclass(output.cls, torch.Tensor) and output.late)
            or _requires_grad(tracer, output)
            or any(one.real is output.real for one in inputs)
        ):
            return FALSE
    given, made = (
        tuple(node_of(tracer, one) for one in values if issubclass(one.cls, torch.Tensor))
        for values in (inputs, results)
    )
    name = context.cls.__name__.removesuffix("Backward")
    state_of(tracer).reliance.functions.append(InlinedFunction(name, given, made))
    return boolean(True)


@models(unwrap_if_dead)
def unwrapped(tracer: Tracer, tensor: Value) -> Value:
    """A tensor that a graph can take is no wrapper of functorch's."""
    node_of(tracer, tensor)
    return tensor
