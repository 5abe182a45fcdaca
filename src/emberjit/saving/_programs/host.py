"""A stored program's operations on Python data: numbers, strings, containers and records."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from emberjit.saving._programs import objects, records
from emberjit.saving._programs.gradients import refuse_gradient
from emberjit.saving._programs.refusals import UnrecordedError

HIDDEN_FRAMES = True

_OPERATORS = """
add sub mul truediv floordiv mod pow matmul lshift rshift xor neg pos invert index truth
eq ne lt le gt ge contains getitem setitem delitem concat
"""
_BUILTINS = (abs, round, divmod, sum, len, bool, int, float, complex, str, format, tuple, list)
_KINDS: tuple[tuple[str, Any], ...] = (
    *((cls.__name__, cls) for cls in (bool, int, float, complex, str, tuple, list, dict)),
    ("array", np.ndarray),
    ("generator", torch.Generator),
)


def kind_of(value: object) -> str:
    """One of `_KINDS` or `objects.KINDS`, "none", "tensor", "numpy.int8" and so on, or "object"."""
    if value is None:
        return "none"
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, np.generic):
        return "numpy." + value.dtype.name
    for name, cls in _KINDS:
        if isinstance(value, cls):
            return name
    return objects.kind_of_object(value) or ("dict" if isinstance(value, Mapping) else "object")


def same(value: Any, constant: Any) -> bool:
    """Whether no program can tell a value from a constant: 1 from 1.0, or 0.0 from -0.0."""
    if type(value) is not type(constant):
        return False
    if type(constant) is complex or (type(constant) is float and not abs(constant) > 0):
        return repr(value) == repr(constant)
    return bool(value == constant)


def has_keys(mapping: Mapping[Any, Any], keys: tuple[Any, ...]) -> bool:
    """Whether it has these and no others, in any order."""
    if len(mapping) != len(keys):
        return False
    for key in keys:  # noqa: SIM110  (a generator costs the recorder several times as much)
        if key not in mapping:
            return False
    return True


def in_order(mapping: Mapping[Any, Any], keys: tuple[Any, ...]) -> bool:
    """Whether it has these keys in this order, among others."""
    return [key for key in mapping if key in keys] == list(keys)


def keys_of(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping.keys())


def make_dict(*parts: Any) -> dict[Any, Any]:
    """From a key, its value, the next key..."""
    return {parts[index]: parts[index + 1] for index in range(0, len(parts), 2)}


def least(*numbers: Any) -> Any:
    return min(*numbers)


def greatest(*numbers: Any) -> Any:
    return max(*numbers)


def single(number: float) -> float:
    return ctypes.c_float(number).value


def device_type(device: torch.device) -> str:
    return device.type


def seeded_generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`. A program takes the sizes and dtypes of its state for constants."""
    if not (isinstance(tensor, torch.Tensor) and isinstance(data, torch.Tensor)):
        raise TypeError("only a tensor can be the `data` of a tensor")
    if (tensor.shape, tensor.dtype, tensor.device) != (data.shape, data.dtype, data.device):
        raise UnrecordedError("a saved program's new `data` must keep the shape, dtype and device")
    tensor.data = data


def no_gradient(name: str, result: Any, /, *inputs: Any) -> Any:
    """`result`, which `name` made of the inputs by a rule whose backward the file does not have."""
    if torch.is_grad_enabled():
        for value in inputs:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return refuse_gradient(name, result, *inputs)
    return result


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(operator, name + "_") for name in ("and", "or", "not", "is")},
    **{function.__name__: function for function in _BUILTINS},
    "is_not": operator.is_not,
    "min": least,
    "max": greatest,
    "kind": kind_of,
    "same": same,
    "has_keys": has_keys,
    "in_order": in_order,
    "keys": keys_of,
    "dict": make_dict,
    "append": list.append,
    "range": range,
    "single": single,
    "device_type": device_type,
    "seeded_generator": seeded_generator,
    "set_data": set_data,
    "no_gradient": no_gradient,
    "make": records.make,
    "field": records.field_of,
    "torch.Size": torch.Size,
    "torch.is_grad_enabled": torch.is_grad_enabled,
    "torch.is_autocast_enabled": torch.is_autocast_enabled,
    "torch.get_default_dtype": torch.get_default_dtype,
}
# Python's own functions that are stored under one of those names.
SPELLINGS: dict[Any, str] = {min: "min", max: "max", pow: "pow", operator.abs: "abs"}
