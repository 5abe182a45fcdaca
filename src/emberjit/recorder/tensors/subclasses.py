"""The natives that Python's side of `__torch_function__` is made of, and `as_subclass`."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from emberjit.ir import torch_private
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.terms import Lowering
from emberjit.ir.torch_private import ALL_DISABLED, TENSOR_METHODS, DisableOverrides
from emberjit.recorder import classes
from emberjit.recorder.attributes import instance_dict
from emberjit.recorder.mappings import entries_of
from emberjit.recorder.natives import containers, operators
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tensors.operations import under_modes
from emberjit.recorder.tensors.overrides import OVERRIDE, overrides, unless_overridden
from emberjit.recorder.tensors.state import PLAIN_TYPES, node_of, result_value, state_of
from emberjit.recorder.tensors.watchers import Watchers
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, NONE, Value, boolean


def _watchers(tracer: Tracer) -> Watchers:
    watchers = state_of(tracer).watchers
    if watchers.intercepted:
        raise Unmodelled
    return watchers


def _has_override(tracer: Tracer, value: Value) -> bool:
    """torch asks the instance, so anything that could answer in its class's place is a cut."""
    if overrides(tracer, value):
        return True
    cls = value.cls
    if cls in PLAIN_TYPES or cls in ATOMS or classes.is_constant_class(cls):
        return False
    if classes.lookup(tracer, cls, OVERRIDE) is EMPTY:
        own = instance_dict(tracer, value)
        if classes.lookup(tracer, cls, "__getattr__") is not EMPTY or (
            own is not None and entries_of(tracer, own).get(tracer, Value(OVERRIDE)) is not EMPTY
        ):
            raise Unmodelled
    return False


@models(*torch_private.OVERRIDE_TESTS[1:])
def one_overrides(tracer: Tracer, *values: Value) -> Value:
    watchers = _watchers(tracer)
    if watchers.has_mode:
        return boolean(values)
    return boolean(watchers.asks_subclasses and any(_has_override(tracer, v) for v in values))


@models(torch_private.OVERRIDE_TESTS[0])
def any_overrides(tracer: Tracer, values: Value) -> Value:
    if not containers.is_plain_sequence(tracer, values):
        raise Unmodelled
    return one_overrides(tracer, *all_items(tracer, values))


@models(torch_private.is_function_mode_enabled)
def has_mode(tracer: Tracer) -> Value:
    return boolean(_watchers(tracer).has_mode)


@models(torch_private.are_subclasses_enabled)
def asks_subclasses(tracer: Tracer) -> Value:
    return boolean(_watchers(tracer).asks_subclasses)


@models(torch_private.are_all_disabled)
def asks_nothing(tracer: Tracer) -> Value:
    return boolean(_watchers(tracer).level == ALL_DISABLED)


@models(torch_private.override_level)
def level(tracer: Tracer) -> Value:
    return Value(_watchers(tracer).level)


@models(torch_private.set_override_level)
def set_level(tracer: Tracer, wanted: Value) -> Value:
    watchers = _watchers(tracer)
    watchers.level = tracer.fix(wanted)
    return NONE


@models(torch_private.function_mode_count)
def mode_count(tracer: Tracer) -> Value:
    return Value(len(_watchers(tracer).stack))


@models(torch_private.function_mode_at)
def mode_at(tracer: Tracer, index: Value) -> Value:
    stack = _watchers(tracer).stack
    if index.cls is not int or not 0 <= index.real < len(stack):
        raise Unmodelled
    return stack[int(tracer.fix(index))]


@models(torch_private.push_function_mode)
def push_mode(tracer: Tracer, mode: Value) -> Value:
    stack = _watchers(tracer).stack
    if not tracer.is_object(mode, None):
        stack.append(mode)
    return NONE


@models(torch_private.pop_function_mode)
def pop_mode(tracer: Tracer) -> Value:
    stack = _watchers(tracer).stack
    if not stack:
        raise Unmodelled
    return stack.pop()


def _may_decline(tracer: Tracer, left: type, right: type) -> bool:
    """Under a mode, an operator of two plain tensors can give NotImplemented too."""
    return (left in PLAIN_TYPES or right in PLAIN_TYPES) and state_of(tracer).watchers.has_mode


operators.MAY_DECLINE.append(_may_decline)


@models(TENSOR_METHODS.as_subclass)
def as_subclass(tracer: Tracer, tensor: Value, cls: Value) -> Value:
    """A view of the whole tensor, so kernels fuse across it. No override sees this call."""
    if not issubclass(cls.cls, type) or not issubclass(cls.real, torch.Tensor):
        raise Unmodelled
    state, source = state_of(tracer), node_of(tracer, tensor)
    state.admit(tracer, wanted := tracer.fix(cls))
    with DisableOverrides():
        real = under_modes(state, TENSOR_METHODS.as_subclass, tensor.real, wanted)
        node = Tensor(
            source.dtype,
            source.device,
            source.sizes,
            source.strides,
            memory=source.memory,
            offset=source.offset,
            requires_grad=real.requires_grad,
            plain=source.plain,
        )
    call = Call(TENSOR_METHODS.as_subclass, (source, wanted), {}, state.modes, tracer.location())
    call.results, call.fallible = (node,), False
    if node.plain and not (node.requires_grad or source.memory.root.requires_grad):
        call.lowering = Lowering(())
    tracer.trace.graph.append(call)
    return result_value(real, node)


def _is_accessor(native: object) -> bool:
    descriptor = getattr(native, "__self__", None)
    return (
        type(native) is types.MethodWrapperType
        and type(descriptor) is types.GetSetDescriptorType
        and descriptor.__objclass__ is TENSOR_METHODS
        and native.__name__ in ("__get__", "__set__")
    )


def _access(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value | None:
    """An attribute with no model is a cut, but its override is still inlined."""
    return unless_overridden(tracer, native, args, keywords, lambda: None)


FAMILIES.append((_is_accessor, _access))
