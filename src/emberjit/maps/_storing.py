"""A TensorMap's entries, however many and of whatever dtypes and shapes, as four vectors.

`types` is a JSON list of `[dtype, shape, device, requires_grad]`. `entries` has three numbers for
each entry: its key's type, or -1 for a string, the length of its key in bytes, and its value's
type. `keys` and `values` are the bytes, one entry after another.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from emberjit.maps._keys import Frozen, Packed
from emberjit.saving._fields import Malformed, dtype_name, dtype_named, expect, sizes
from emberjit.saving._packing import QUANTIZED
from emberjit.saving._unpacking import usable

PARTS = {"types": torch.uint8, "entries": torch.int64, "keys": torch.uint8, "values": torch.uint8}

_STRING = -1


def to_vectors(entries: Mapping[Frozen, torch.Tensor]) -> list[torch.Tensor]:
    types: dict[tuple[Any, ...], int] = {}

    def number(dtype: torch.dtype, shape: Sequence[int], device: str, has_grad: bool) -> int:
        return types.setdefault((dtype_name(dtype), tuple(shape), device, has_grad), len(types))

    numbers, keys, values = [], bytearray(), [_vector(b"")]
    for key, value in entries.items():
        if value.is_meta:
            raise ValueError("a TensorMap with a meta tensor in it cannot be saved")
        if isinstance(key, str):
            kind, data = _STRING, key.encode("utf-8", "surrogatepass")
        else:
            kind, data = number(key.dtype, key.shape, "cpu", False), key.elements
        of_value = number(value.dtype, value.shape, str(value.device), value.requires_grad)
        numbers += [kind, len(data), of_value]
        keys += data
        if value.numel():
            flat = value.detach().resolve_conj().resolve_neg().contiguous()
            values.append(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).cpu())
    listed = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return [_vector(json.dumps(list(types)).encode()), listed, _vector(keys), torch.cat(values)]


def from_vectors(vectors: Sequence[torch.Tensor]) -> list[tuple[Frozen, torch.Tensor]]:
    """The entries of vectors that are not trusted."""
    if [(one.dtype, one.dim()) for one in vectors] != [(dtype, 1) for dtype in PARTS.values()]:
        raise Malformed(f"a TensorMap is stored as the vectors {', '.join(PARTS)}")
    if any(
        one.is_meta or one.layout is not torch.strided or not one.is_contiguous() for one in vectors
    ):
        raise Malformed("a TensorMap's vectors must be dense and contiguous")
    text, listed, keys, values = (one.detach().resolve_neg().cpu() for one in vectors)
    try:
        types = dict(enumerate(map(_type, json.loads(text.numpy().tobytes()))))
        return _entries(types, listed.view(-1, 3).tolist(), keys.numpy().tobytes(), values)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Malformed(f"a TensorMap's vectors do not agree: {error!r}") from error


def _type(record: Any) -> tuple[torch.dtype, tuple[int, ...], torch.device, bool, int]:
    name, listed, device, has_grad = record
    dtype, shape = dtype_named(name), sizes({"shape": listed}, "shape")
    if dtype in QUANTIZED:
        raise ValueError(f"a TensorMap holds no {dtype}")
    place = usable(torch.device(expect(device, str, "a device")))
    size = math.prod(shape) * dtype.itemsize
    return dtype, shape, place, expect(has_grad, bool, "requires_grad"), size


def _entries(
    types: Mapping[int, Any], rows: list[list[int]], keys: bytes, values: torch.Tensor
) -> list[tuple[Frozen, torch.Tensor]]:
    if sum(row[1] for row in rows) != len(keys) or any(row[1] < 0 for row in rows):
        raise ValueError("the keys are not as long as their entries say")
    if sum(types[row[2]][-1] for row in rows) != len(values):
        raise ValueError("the values are not as long as their types say")
    entries: list[tuple[Frozen, torch.Tensor]] = []
    key_start = value_start = 0
    for kind, length, of_value in rows:
        data = keys[key_start : key_start + length]
        if kind != _STRING and types[kind][-1] != length:
            raise ValueError("a key is not as long as its type says")
        dtype, shape, device, has_grad, size = types[of_value]
        value = torch.empty(shape, dtype=dtype, device="cpu")
        if size:
            value.view(-1).view(torch.uint8).copy_(values[value_start : value_start + size])
        if dtype is torch.bool:
            value.view(torch.uint8).clamp_(max=1)
        key = (
            data.decode("utf-8", "surrogatepass")
            if kind == _STRING
            else Packed(types[kind][0], types[kind][1], data)
        )
        entries.append((key, value.to(device).requires_grad_(has_grad)))
        key_start, value_start = key_start + length, value_start + size
    return entries


def _vector(data: bytes | bytearray) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
