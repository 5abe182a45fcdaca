"""NumPy arrays as `Tensor` nodes: their dtypes, their addresses, and making new ones."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, TypeAlias

import numpy as np
import torch

from emberjit.ir.sizes import hint
from emberjit.ir.tensors import Call, Modes, Tensor

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

CPU = torch.device("cpu")
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, n): np.dtype(n) for n in _NAMES.split()}
# By scalar type, since `long` and `longlong` are equal dtypes whose scalars differ.
TORCH_DTYPES: dict[type, torch.dtype] = {dtype.type: ours for ours, dtype in NUMPY_DTYPES.items()}

_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def address_of(array: Array) -> int:
    """Of the first element. It is the first field of the C struct, which NumPy's ABI fixes;
    `array.ctypes.data` takes ten times as long."""
    return _pointer_at(id(array) + _HEADER).value


def torch_dtype(dtype: DType) -> torch.dtype | None:
    """None for what a segment does not hold: complex numbers, strings, fields, swapped bytes..."""
    is_plain = dtype.isnative and dtype.metadata is None and dtype.names is None
    return TORCH_DTYPES.get(dtype.type) if is_plain else None


def allocation(array: Tensor, modes: Modes) -> Call:
    """A call that defines a dense array that owns its memory, with its elements unset."""
    sizes, dtype = array.sizes, NUMPY_DTYPES[array.dtype]
    axes = list(range(len(sizes)))
    order = sorted(axes, key=lambda axis: (-hint(array.strides[axis]), sizes[axis] == 1))
    if order == axes:
        return Call(np.empty, (sizes, dtype), {}, modes, results=(array,), fallible=False)
    arguments = _prototype(tuple(order)), dtype, "K", False, sizes
    return Call(np.empty_like, arguments, {}, modes, results=(array,), fallible=False)


@functools.lru_cache(maxsize=256)
def _prototype(order: tuple[int, ...]) -> Array:
    """A small array whose axes lie in memory in this order, outermost first."""
    return np.empty((2,) * len(order), np.uint8).transpose(np.argsort(order))
