"""What a tensor says about itself. The guards on inputs decide nearly all of it."""

from __future__ import annotations

import math
from typing import Any

import torch

from emberjit.interpreter.frames import EMPTY
from emberjit.ir.assumptions import Assumptions
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor
from emberjit.ir.torch_private import TENSOR_METHODS
from emberjit.recorder.plain_data import as_builtin
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import new_tuple
from emberjit.recorder.tensors.operations import read_data
from emberjit.recorder.tensors.overrides import overridable
from emberjit.recorder.tensors.state import asked, node_of, state_of
from emberjit.recorder.tensors.watchers import unwatched
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, TRUE, Value, boolean

_MEMBERS = vars(TENSOR_METHODS)
_GUARDED_ATTRIBUTES = (
    *("dtype", "device", "layout", "ndim", "itemsize", "is_nested", "is_mkldnn"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_mtia", "is_ipu"),
    *("is_sparse", "is_sparse_csr", "is_quantized"),
)
_GUARDED_METHODS = (
    *("dim", "ndimension", "element_size", "get_device", "is_floating_point", "is_complex"),
    *("is_signed", "is_conj", "is_neg", "is_inference"),
)


def _guarded(query: Any) -> None:
    @overridable(query)
    def answer(tracer: Tracer, tensor: Value) -> Value:
        node_of(tracer, tensor)
        return Value(query(tensor.real))


for _name in _GUARDED_ATTRIBUTES:
    _guarded(_MEMBERS[_name].__get__)
for _name in _GUARDED_METHODS:
    _guarded(_MEMBERS[_name])
    if hasattr(torch, _name):
        _guarded(getattr(torch, _name))


@overridable(_MEMBERS["requires_grad"].__get__)
def requires_grad(tracer: Tracer, tensor: Value) -> Value:
    asked(tracer, node_of(tracer, tensor), "requires_grad")
    return Value(_MEMBERS["requires_grad"].__get__(tensor.real))


def _sizes(tracer: Tracer, tensor: Value) -> tuple[Size, ...]:
    return asked(tracer, node_of(tracer, tensor), "sizes").sizes


def _select(tracer: Tracer, sizes: tuple[Size, ...], axis: Value, cls: type) -> Value:
    if axis is EMPTY or axis.real is None:
        if axis is not EMPTY:
            tracer.fix(axis)
        return new_tuple(map(tracer.size, sizes), cls)
    axis = as_builtin(tracer, axis)
    if axis.cls is not int or not -len(sizes) <= axis.real < len(sizes):
        raise Unmodelled
    return tracer.size(sizes[tracer.fix(axis)])


@overridable(_MEMBERS["shape"].__get__, _MEMBERS["size"])
def shape(tracer: Tracer, tensor: Value, axis: Value = EMPTY, *, dim: Value = EMPTY) -> Value:
    return _select(tracer, _sizes(tracer, tensor), dim if axis is EMPTY else axis, torch.Size)


@overridable(_MEMBERS["stride"])
def stride(tracer: Tracer, tensor: Value, axis: Value = EMPTY) -> Value:
    node = asked(tracer, node_of(tracer, tensor), "strides")
    if node.origin is not None or not (0 in node.sizes or 1 in node.sizes):
        return _select(tracer, node.strides, axis, tuple)
    given = [] if axis is EMPTY else [axis]
    return read_data(tracer, _MEMBERS["stride"], tensor, *given, fallible=bool(given))


@overridable(_MEMBERS["numel"], _MEMBERS["nelement"], torch.numel)
def element_count(tracer: Tracer, tensor: Value) -> Value:
    return tracer.size(math.prod(_sizes(tracer, tensor)))


@overridable(_MEMBERS["nbytes"].__get__)
def byte_count(tracer: Tracer, tensor: Value) -> Value:
    node = node_of(tracer, tensor)
    return tracer.size(math.prod(_sizes(tracer, tensor)) * node.dtype.itemsize)


@overridable(_MEMBERS["storage_offset"])
def storage_offset(tracer: Tracer, tensor: Value) -> Value:
    return read_data(tracer, _MEMBERS["storage_offset"], tensor, fallible=False)


@overridable(_MEMBERS["is_contiguous"])
def is_contiguous(tracer: Tracer, tensor: Value, *, memory_format: Value = EMPTY) -> Value:
    node = asked(tracer, node_of(tracer, tensor), "strides")
    wanted = torch.contiguous_format if memory_format is EMPTY else tracer.fix(memory_format)
    if not isinstance(wanted, torch.memory_format):
        raise Unmodelled
    if all(isinstance(size, int) for size in (*node.sizes, *node.strides)):
        return boolean(tensor.real.is_contiguous(memory_format=wanted))
    if wanted is not torch.contiguous_format:
        method = _MEMBERS["is_contiguous"]
        return read_data(tracer, method, tensor, fallible=False, memory_format=memory_format)
    return boolean(0 in node.sizes or _is_dense(tracer, node))


def _is_dense(tracer: Tracer, node: Tensor) -> bool:
    assumptions, dense = Assumptions(), True
    extent: Size = 1
    for size, step in zip(reversed(node.sizes), reversed(node.strides)):
        dense = dense and (size == 1 or assumptions.equal(step, extent))
        extent = extent * size
    tracer.assume(assumptions.conditions)
    return dense


@overridable(_MEMBERS["type"])
def type_name(tracer: Tracer, tensor: Value) -> Value:
    node_of(tracer, tensor)
    return Value(tensor.real.type())


@overridable(torch.result_type)
def result_type(tracer: Tracer, left: Value, right: Value) -> Value:
    for value in (left, right):
        if tracer.type_of(value) not in (bool, int, float):
            node_of(tracer, value)
        elif value.cls is int:
            tracer.fix(value)  # one past 63 bits is unsigned, or refused
    try:
        return Value(torch.result_type(left.real, right.real))
    except (RuntimeError, OverflowError):
        raise Unmodelled from None


def _history(name: str, fresh: Value) -> None:
    """No segment changes these on an input; a result that needs no gradient has none."""
    query = _MEMBERS[name].__get__

    @overridable(query)
    def answer(tracer: Tracer, tensor: Value) -> Value:
        node = node_of(tracer, tensor)
        if node.origin is not None:
            return tracer.load(query(tensor.real), *state_of(tracer).hidden(query, node.origin))
        if node.requires_grad:
            raise Unmodelled
        return fresh


_history("is_leaf", TRUE)
_history("grad_fn", NONE)


@overridable(_MEMBERS["requires_grad_"])
def leave_untracked(tracer: Tracer, tensor: Value, wanted: Value) -> Value:
    """`zero_grad` says so of every gradient that it keeps, which changes nothing."""
    if node_of(tracer, tensor).requires_grad or not tracer.is_object(wanted, False):
        raise Unmodelled
    return tensor


def _load(tracer: Tracer, tensor: Value, name: str) -> Value:
    state, query = state_of(tracer), _MEMBERS[name].__get__
    if state.shielded:
        return tracer.load(query(tensor.real), *state.hidden(query, tensor.operand))
    return tracer.load(query(tensor.real), getattr, tensor.operand, name)


def _assign_gradient(tensor: torch.Tensor, value: None) -> None:
    unwatched(_MEMBERS["grad"].__set__, tensor, value)


def _leaf_shadow(tracer: Tracer, tensor: Value) -> Any:
    """Reading the gradient of any other tensor may warn."""
    if tensor.late or not issubclass(tensor.cls, torch.Tensor):
        raise Unmodelled
    state_of(tracer).admit(tracer, tracer.type_of(tensor))
    shadow = tracer.shadow(tensor)
    if not tracer.fix(_load(tracer, tensor, "is_leaf")):
        raise Unmodelled
    return shadow


@overridable(_MEMBERS["grad"].__get__)
def gradient(tracer: Tracer, tensor: Value) -> Value:
    fields = _leaf_shadow(tracer, tensor).fields
    if "grad" not in fields:
        fields["grad"] = _load(tracer, tensor, "grad")
    found: Value = fields["grad"]
    state_of(tracer).lacks_gradient |= found.real is None
    return found


@overridable(_MEMBERS["grad"].__set__)
def set_gradient(tracer: Tracer, tensor: Value, value: Value) -> Value:
    if not tracer.is_object(value, None):
        raise Unmodelled
    shadow = _leaf_shadow(tracer, tensor)
    shadow.fields["grad"] = value
    state_of(tracer).lacks_gradient = True
    assign = _assign_gradient if state_of(tracer).shielded else _MEMBERS["grad"].__set__
    tracer.effect(shadow, assign, value)
    return NONE
