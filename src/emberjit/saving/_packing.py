"""From tensors of any kind to what a safetensors file can hold, and records that describe them.

A *memory* is a run of bytes in the file. A tensor that overlaps no other has one to itself, with
its elements in row-major order and under its own name, so that other tools read it. Tensors that
overlap are views of one memory. The rest are made of parts, which are dense tensors.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from emberjit.ir import torch_private
from emberjit.saving._entries import CODES
from emberjit.saving._fields import MAX_RANK, dtype_name

# Together these keep the header under the library's limit. Smaller memories share one entry.
MAX_ENTRIES = 100_000
MAX_NAME = 160
_MAX_LISTED_RANK = 12

RESERVED = "emberjit."
OVERFLOW = "emberjit.overflow"

COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
# How many elements of a quantized dtype are in one integer, and that integer's dtype.
QUANTIZED = {
    torch.qint8: (1, torch.int8),
    torch.quint8: (1, torch.uint8),
    torch.qint32: (1, torch.int32),
    torch.quint4x2: (2, torch.uint8),
    torch.quint2x4: (4, torch.uint8),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packed(NamedTuple):
    """`entries` are for the library. `memories` and `tensors` are JSON."""

    entries: dict[str, torch.Tensor]
    memories: list[list[Any]]
    tensors: dict[str, dict[str, Any]]


class _View(NamedTuple):
    """A dense tensor, the bytes of its storage that it spans, and its record."""

    start: int
    end: int
    name: str
    tensor: torch.Tensor
    record: dict[str, Any]


def pack(tensors: Mapping[str, torch.Tensor], copy: bool = False) -> Packed:
    """With `copy`, the result shares no memory with the tensors."""
    with torch.no_grad(), torch_private.DisableOverrides():
        packer = _Packer(copy)
        records: dict[str, dict[str, Any]] = {}
        first: dict[int, str] = {}
        for name, tensor in tensors.items():
            if first.setdefault(id(tensor), name) != name:
                records[name] = {"same": first[id(tensor)]}
                continue
            records[name] = packer.describe(name, tensor)
            if tensor.requires_grad:
                records[name]["requires_grad"] = True
            if isinstance(tensor, torch.nn.Parameter):
                records[name]["parameter"] = True
        return Packed(*packer.finish(), records)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a tensor to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def keeps_gaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether strides are worth their memory: a column must not cost its whole matrix."""
    return extent(shape, strides) <= 64 * math.prod(shape) + 4096


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape) if size > 1):
        if stride < reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under a dtype that `copy_` knows, and whose every bit it keeps."""
    bits = _INTEGERS.get(tensor.itemsize)
    return tensor if bits is None or tensor.is_conj() or tensor.is_neg() else tensor.view(bits)


class _Packer:
    def __init__(self, copy: bool) -> None:
        self.copy = copy
        self.storages: dict[object, list[_View]] = collections.defaultdict(list)
        self.memories: list[tuple[str, torch.Tensor]] = []

    def describe(self, name: str, tensor: Any) -> dict[str, Any]:
        _require_storable(name, tensor)
        record: dict[str, Any] = {"dtype": dtype_name(tensor.dtype)}
        if not tensor.is_cpu:
            record["device"] = str(tensor.device)
        if not tensor.is_nested:
            record["shape"] = list(tensor.shape)
        kind, parts = _split(tensor.detach(), record)
        if kind != "dense":
            record["kind"] = kind
            record["parts"] = {
                part: self.describe(f"{name}#{part}", value) for part, value in parts.items()
            }
            return record
        record["strides"] = list(tensor.stride())
        record |= {flag: True for flag in ("conj", "neg") if getattr(tensor, f"is_{flag}")()}
        if tensor.is_meta:
            return record
        storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
        end = start + extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if tensor.numel() and end > storage.nbytes():
            raise ValueError(f"cannot save {name!r}: its memory has been freed")
        owner = (tensor.device, storage.data_ptr()) if tensor.numel() else id(record)
        self.storages[owner].append(_View(start, end, name, tensor.detach(), record))
        return record

    def finish(self) -> tuple[dict[str, torch.Tensor], list[list[Any]]]:
        for views in self.storages.values():
            group: list[_View] = []
            end = 0
            for view in sorted(views, key=lambda view: (view.start, -view.end)):
                if group and view.start >= end:
                    self._store(group)
                    group = []
                group.append(view)
                end = max(end, view.end)
            self._store(group)
        return _name_entries(self.memories)

    def _store(self, group: list[_View]) -> None:
        first, number = group[0], len(self.memories)
        tensor, shape = first.tensor, first.tensor.shape
        if len(group) == 1 and not may_overlap_itself(shape, tensor.stride()):
            first.record["memory"] = number
            if not keeps_gaps(shape, tensor.stride()):
                first.record["strides"] = list(torch.empty_like(tensor, device="meta").stride())
            self._add(first.name, tensor)
            return
        widest = max(view.tensor.itemsize for view in group)
        start, end = first.start - first.start % widest, max(view.end for view in group)
        for view in group:
            view.record.update(memory=number, offset=(view.start - start) // view.tensor.itemsize)
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        if is_plain and (first.start, first.end) == (start, end):
            self._add(first.name, tensor)
        else:
            storage = max(group, key=lambda view: view.end).tensor.untyped_storage()
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            self._add(f"{first.name}#memory", whole.set_(storage, start, (end - start,), (1,)))

    def _add(self, name: str, tensor: torch.Tensor) -> None:
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if self.copy or is_lazy or not tensor.is_cpu or not tensor.is_contiguous():
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            as_bits(dense).copy_(as_bits(tensor.resolve_conj().resolve_neg()))
            tensor = dense
        if tensor.dtype not in CODES:
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else as_bits(tensor)
        if tensor.dim() > _MAX_LISTED_RANK:
            tensor = tensor.reshape(-1)
        self.memories.append((name, tensor))


def _require_storable(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"cannot save {name!r}: it is a {type(tensor).__name__}, and not a tensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"cannot save {name!r}: it is not initialised until its module is called")
    if is_wrapper(tensor):
        raise TypeError(f"cannot save {name!r}: a {type(tensor).__name__} has no memory of its own")
    if tensor.dim() > MAX_RANK:
        raise ValueError(f"cannot save {name!r}: it has over {MAX_RANK} dimensions")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass whose operations are its own, such as DTensor."""
    dispatch = type(tensor).__torch_dispatch__
    return dispatch is not torch.Tensor.__torch_dispatch__ and tensor.layout is not torch.jagged


def _split(tensor: Any, record: dict[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
    """A tensor's kind and dense parts. What else it takes to make it again goes to its record."""
    layout = str(tensor.layout).removeprefix("torch.").lstrip("_")
    if tensor.layout is torch.jagged:
        record["jagged_dim"] = [type(size) is int for size in tensor.shape].index(False)
        parts = {"values": tensor.values(), "offsets": tensor.offsets()}
        return layout, parts | ({} if tensor.lengths() is None else {"lengths": tensor.lengths()})
    if tensor.is_nested:
        return "nested", {str(n): part for n, part in enumerate(tensor.unbind())}
    if tensor.layout is torch.sparse_coo:
        record["coalesced"] = tensor.is_coalesced()
        return layout, dict(zip(("indices", "values"), torch_private.sparse_parts(tensor)))
    if tensor.layout in COMPRESSED:
        compressed, plain = (getattr(tensor, name)() for name in COMPRESSED[tensor.layout])
        return layout, {"compressed": compressed, "plain": plain, "values": tensor.values()}
    if tensor.is_mkldnn:
        return layout, {"values": tensor.to_dense()}
    if not tensor.is_quantized:
        return "dense", {}
    parts = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
        zero = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        record["axis"] = tensor.q_per_channel_axis()
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "quantized", parts | {"scales": scale, "zero_points": zero}


def _name_entries(
    memories: list[tuple[str, torch.Tensor]],
) -> tuple[dict[str, torch.Tensor], list[list[Any]]]:
    """The entries, and for each memory its entry, its start in that and its size."""
    by_size = sorted(range(len(memories)), key=lambda n: -memories[n][1].nbytes)
    crowded = set(by_size[MAX_ENTRIES:])
    entries: dict[str, torch.Tensor] = {}
    places: list[list[Any]] = []
    overflow, size = [], 0
    for n, (name, tensor) in enumerate(memories):
        if n in crowded:
            places.append([OVERFLOW, size, tensor.nbytes])
            size += tensor.nbytes
            if tensor.nbytes:
                overflow.append(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
            continue
        name = name[:MAX_NAME]
        if not name.isprintable():
            name = "".join(letter if letter.isprintable() else "?" for letter in name)
        while name in entries or name == "__metadata__" or name.startswith(RESERVED):
            name = f"{n}#{name}"
        entries[name] = tensor
        places.append([name, 0, tensor.nbytes])
    if crowded:
        entries[OVERFLOW] = torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *overflow])
    return entries, places
