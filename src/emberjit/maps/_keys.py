"""A map's keys as hashable copies, which are equal when dtype, shape and bytes are."""

from __future__ import annotations

import reprlib
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch


class Packed(NamedTuple):
    """A tensor's elements in row-major order."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    elements: bytes


Key: TypeAlias = torch.Tensor | str | int | float
Frozen: TypeAlias = Packed | str
Stored: TypeAlias = tuple[torch.dtype, tuple[int, ...], bytearray] | str

# As Python numbers, these keep every bit. A narrow float's NaN would not.
_SCALAR_FORMATS = {torch.int64: "=q", torch.int32: "=i", torch.float64: "=d", torch.bool: "=?"}


def require_dense(tensor: torch.Tensor, role: str) -> None:
    if tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized"
        raise TypeError(f"a TensorMap's {role} cannot be a {kind} tensor")
    if tensor.layout is not torch.strided:
        raise TypeError(f"a TensorMap's {role} must be dense, not {tensor.layout}")


def freeze(key: object) -> Frozen:
    if isinstance(key, torch.Tensor):
        return _pack(key)
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, bool):
        return _scalar(torch.bool, key)
    if isinstance(key, float):
        return _scalar(torch.float64, key)
    if not isinstance(key, int):
        raise TypeError(
            "a TensorMap's key is a tensor, a str, an int, a float or a bool, "
            f"not the {type(key).__name__} {reprlib.repr(key)}"
        )
    if not -(1 << 63) <= key < 1 << 63:
        raise OverflowError(f"the key {key:#x} does not fit in int64")
    return _scalar(torch.int64, key)


def _scalar(dtype: torch.dtype, number: float) -> Packed:
    return Packed(dtype, (), struct.pack(_SCALAR_FORMATS[dtype], number))


def _pack(key: torch.Tensor) -> Packed:
    require_dense(key, "key")
    if key.is_meta:
        raise TypeError("a TensorMap's key needs elements, and a meta tensor has none")
    if key.dtype in _SCALAR_FORMATS and not key.dim():
        return _scalar(key.dtype, key.item())
    # The copy also resolves a lazy sign or conjugation. Inside a `torch.func` transform a tensor
    # has no address, so its bytes are read through a list.
    dense = key.detach().clone(memory_format=torch.contiguous_format)
    return Packed(key.dtype, tuple(key.shape), bytes(dense.view(-1).view(torch.uint8).tolist()))


def thaw(key: Frozen) -> torch.Tensor | str:
    return key if isinstance(key, str) else _unpack(key)


def _unpack(key: Packed) -> torch.Tensor:
    if not key.elements:
        return torch.empty(key.shape, dtype=key.dtype, device="cpu")
    return torch.frombuffer(bytearray(key.elements), dtype=key.dtype).view(key.shape).clone()


def stored(key: Frozen) -> Stored:
    """Not a tensor, since torch cannot unpickle those of all dtypes: uint64, for one."""
    return key if isinstance(key, str) else (key.dtype, key.shape, bytearray(key.elements))


def restored(key: Stored) -> Frozen:
    return key if isinstance(key, str) else Packed(key[0], key[1], bytes(key[2]))


def stack(keys: Sequence[Frozen]) -> torch.Tensor | list[str]:
    if not keys:
        raise ValueError("cannot stack the keys of an empty TensorMap")
    dtypes = {"str" if isinstance(key, str) else key.dtype for key in keys}
    if len(dtypes) > 1:
        raise TypeError(f"cannot stack keys of mixed dtypes: {', '.join(sorted(map(str, dtypes)))}")
    packed = [key for key in keys if isinstance(key, Packed)]
    if not packed:
        return list(map(str, keys))
    dtype, shape, _ = packed[0]
    for key in packed:
        if key.shape != shape:
            raise ValueError(f"cannot stack keys of mixed shapes: {shape} and {key.shape}")
    return _unpack(Packed(dtype, (len(packed), *shape), b"".join(key.elements for key in packed)))
