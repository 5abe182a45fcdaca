"""Where NumPy meets torch. An array and a tensor over the same bytes are views of one memory."""

from __future__ import annotations

import operator
from types import NoneType
from typing import Any

import numpy as np
import torch

from emberjit.ir.arrays import TORCH_DTYPES
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.terms import Lowering
from emberjit.ir.torch_private import TENSOR_METHODS
from emberjit.ops.declarations import whole
from emberjit.recorder.arrays.arguments import python_number
from emberjit.recorder.arrays.inputs import array_node, array_value, is_ordinary
from emberjit.recorder.arrays.library import binary
from emberjit.recorder.attributes import call_special
from emberjit.recorder.natives import operators
from emberjit.recorder.natives.numbers import COMPARISONS
from emberjit.recorder.reasons import Cut, CutBefore, Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tensors.operations import UNBOXED
from emberjit.recorder.tensors.overrides import overridable
from emberjit.recorder.tensors.state import PLAIN_TYPES, node_of, result_value, state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value

# torch takes a NumPy bool for a float, and a uint64 may fit none of its integers.
_NUMBERS = TORCH_DTYPES.keys() - {np.bool, np.uint64}
_TAKEN_BY_TENSORS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
    *COMPARISONS,
)
UNBOXED.update(dict.fromkeys(_NUMBERS, python_number))


def _alias(tracer: Tracer, function: Any, source: Tensor, *, fallible: bool) -> Tensor:
    node = whole(source).tensor()
    node.array = not source.array
    call = Call(function, (source,), {}, state_of(tracer).modes, tracer.location(), (node,))
    call.fallible, call.lowering = fallible, None if fallible else Lowering(())
    tracer.trace.graph.append(call)
    return node


def _is_unwatched(tracer: Tracer) -> bool:
    state = state_of(tracer)
    return not (state.shielded or state.watchers.intercepted)


@overridable(TENSOR_METHODS.numpy)
def to_array(tracer: Tracer, tensor: Value) -> Value:
    node = node_of(tracer, tensor)
    if not _is_unwatched(tracer) or not node.plain or node.requires_grad:
        raise Unmodelled
    try:
        real = TENSOR_METHODS.numpy(tensor.real)
    except (RuntimeError, TypeError):
        raise Unmodelled from None
    if not is_ordinary(real):
        raise Unmodelled
    return array_value(real, _alias(tracer, TENSOR_METHODS.numpy, node, fallible=False))


@models(torch.from_numpy)
def to_tensor(tracer: Tracer, array: Value) -> Value:
    node, real = array_node(tracer, array), array.real
    if not _is_unwatched(tracer) or not real.flags.writeable or min((0, *real.strides)) < 0:
        raise Unmodelled
    # torch refuses a negative stride even along an axis of size 1, where no guard looks.
    fallible = 1 in node.sizes
    if fallible and tracer.trace.committed:
        raise CutBefore(Cut.CHECK)
    tensor = torch.from_numpy(real)
    return result_value(tensor, _alias(tracer, torch.from_numpy, node, fallible=fallible))


def _converter(function: Any, *, copies: bool) -> None:
    @models(function)
    def convert(
        tracer: Tracer, data: Value, *, dtype: Value = NONE, device: Value = NONE
    ) -> Value | None:
        """Of an array, torch takes a view and converts that."""
        if data.cls is not np.ndarray:
            return None
        if tracer.type_of(dtype) not in (torch.dtype, NoneType) or not _is_cpu(tracer, device):
            raise Unmodelled
        view = to_tensor(tracer, data)
        wanted = Value(view.real.dtype) if dtype.real is None else dtype
        return tracer.call(Value(TENSOR_METHODS.to), [view, wanted], {"copy": Value(copies)})


def _is_cpu(tracer: Tracer, device: Value) -> bool:
    if not _is_unwatched(tracer) or state_of(tracer).watchers.has_mode:
        return False
    if tracer.is_object(device, None):
        return bool(tracer.fix(tracer.load(_default_is_cpu(), _default_is_cpu)))
    return device.cls in (str, torch.device) and str(tracer.fix(device)) == "cpu"


def _default_is_cpu() -> bool:
    return torch.empty(0).is_cpu


_converter(torch.as_tensor, copies=False)
_converter(torch.tensor, copies=True)


def beside_a_scalar(
    tracer: Tracer, op: operators.Operator, left: Value, right: Value, in_place: bool
) -> Value | None:
    """A NumPy scalar leaves an operator to a tensor, which takes it for a Python number."""
    if op.function in _TAKEN_BY_TENSORS:
        if left.cls in PLAIN_TYPES and right.cls in _NUMBERS:
            name = f"__i{op.method[2:]}" if in_place else op.method
            return call_special(tracer, left, name, right)
        if left.cls in _NUMBERS and right.cls in PLAIN_TYPES:
            return call_special(tracer, right, op.reflected, left)
    return binary(tracer, op, left, right, in_place)


operators.OPERANDS.update(dict.fromkeys(_NUMBERS, beside_a_scalar))
