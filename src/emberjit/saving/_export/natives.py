"""Which of the calls that segments make, in steps or at cuts, a stored program can make too."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from emberjit.bytecode import primitives
from emberjit.interpreter.twins import protocols
from emberjit.ir.assumptions import same_value
from emberjit.ir.nodes import Node
from emberjit.ir.torch_private import TENSOR_METHODS, InferenceMode
from emberjit.recorder import mappings
from emberjit.recorder.tensors import contexts, scalars
from emberjit.recorder.tensors.watchers import unwatched
from emberjit.saving._export.values import Bound
from emberjit.saving._programs.operations import name_of

_OURS: dict[Any, str] = {
    same_value: "same",
    scalars.are_same: "same",
    scalars.single: "single",
    scalars.quotient: "truediv",
    primitives.build_dict: "dict",
    dict.get: "getitem",
    **{mappings.LISTINGS[base]: "keys" for base in (dict, OrderedDict)},
}
# The methods of built-in containers and numbers that do what one of the stored operators does.
_METHODS = {
    f"__{name}__": name
    for name in "getitem setitem delitem len contains add mul eq ne bool int float index".split()  # noqa: SIM905
}
_DATA = (tuple, list, dict, int, float, np.generic, np.ndarray)
_SET_DATA = vars(TENSOR_METHODS)["data"].__set__
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)


class NativeCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def plainly(function: Any, args: Any, keywords: Any) -> NativeCall:
    """The call without what only passes it on. A method gets its instance as first argument."""
    if function is unwatched or function is operator.call or function is primitives.natively:
        return plainly(args[0], args[1:], keywords)
    is_call = type(function) is types.WrapperDescriptorType and function.__name__ == "__call__"
    if is_call and not isinstance(args[0], Node):
        return plainly(args[0], args[1:], keywords)
    if function is protocols.enter and type(args[1]) is tuple and type(args[2]) is dict:
        return plainly(*args)
    if type(function) is Bound:
        return plainly(function.descriptor, (function.instance, *args), keywords)
    if type(function) is types.MethodType:
        return plainly(function.__func__, (function.__self__, *args), keywords)
    if type(function) in _BOUND and operation_of(function) is None:
        method = primitives.lookup(type(function.__self__), function.__name__)
        if method is not primitives.MISSING and operation_of(method) is not None:
            return NativeCall(method, (function.__self__, *args), keywords)
    return NativeCall(function, tuple(args), keywords)


def operation_of(function: Any) -> str | None:
    if (name := name_of(function)) is not None:
        return name
    if type(function) is types.MethodWrapperType:
        return "set_data" if function == _SET_DATA else None
    if type(function) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        if issubclass(function.__objclass__, _DATA) and function.__name__ in _METHODS:
            return _METHODS[function.__name__]
        return _OURS.get(function)
    if type(function) is not types.FunctionType:
        return None
    # NumPy's calls are recorded inside wrappers that make its warnings errors.
    is_wrapper = function.__globals__["__name__"].startswith(_WRAPPERS) and "__wrapped__" in vars(
        function
    )
    return operation_of(vars(function)["__wrapped__"]) if is_wrapper else _OURS.get(function)


_WRAPPERS = ("numpy.", "emberjit.recorder.arrays.")


def inference_step(call: NativeCall) -> int | None:
    """For the native parts of `inference_mode`: how many blocks the call opens. Else None."""
    if call.function is InferenceMode:
        return 0
    if getattr(call.function, "__name__", "") == "__get__" and call.args[-1] is InferenceMode:
        return 0
    if call.args and type(call.args[0]) is InferenceMode:
        return {"__enter__": 1, "__exit__": -1}.get(call.function.__name__)
    return None


def reshapes(call: NativeCall) -> bool:
    """Whether it changes the sizes or strides of its first argument."""
    name = (operation_of(call.function) or "").rpartition(".")[2]
    return name in ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_")


def can_store(call: NativeCall) -> bool:
    """Of a call with real arguments."""
    if operation_of(call.function) == "set_data":
        return len({(one.shape, one.dtype, one.device) for one in call.args}) == 1
    return (
        operation_of(call.function) is not None
        or call.function is contexts.attach
        or inference_step(call) is not None
    )
