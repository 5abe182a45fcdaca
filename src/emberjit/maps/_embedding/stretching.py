"""Tensors that gain rows at a cost in proportion to the rows gained.

Such a tensor has a storage of exactly its own size, so that saving it saves no more, at the start
of a larger *reserve* of zeros. On Linux a reserve is mapped memory: the spare part is not resident,
and a full one is remapped rather than copied, so a table is never in memory twice.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import sys

import numpy as np
import torch

_RESERVE = "emberjit_reserve"
_HUGE_PAGE = 1 << 21
_MAPS_MEMORY = sys.platform == "linux"


class _Allocated:
    """`used` is the size of the one storage that may be extended: older ones are just views."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.used = 0
        self.size = size + size // 4
        self._whole = torch.zeros(self.size, dtype=torch.uint8, device=device).untyped_storage()

    def storage(self, size: int) -> torch.UntypedStorage:
        part: torch.UntypedStorage = self._whole[:size]
        return part

    def enlarge(self, tensor: torch.Tensor, size: int) -> None:
        """Such memory cannot."""


class _Mapped:
    def __init__(self, size: int) -> None:
        self.used = 0
        self.size = self._room_for(size)
        self._memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        # Random rows miss the TLB far less in huge pages, which a kernel may be built without.
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    @staticmethod
    def _room_for(size: int) -> int:
        unit = _HUGE_PAGE if size > _HUGE_PAGE else mmap.PAGESIZE
        return -(-(size + size // 2) // unit) * unit

    def storage(self, size: int) -> torch.UntypedStorage:
        return torch.from_numpy(np.frombuffer(self._memory, np.uint8, size)).untyped_storage()

    def enlarge(self, tensor: torch.Tensor, size: int) -> None:
        """The memory may move, which `mmap` refuses while any other tensor is a view of it."""
        shape = tensor.shape
        try:
            tensor.set_()  # type: ignore[call-overload]
            with contextlib.suppress(BufferError):
                self._memory.resize(self._room_for(size))
        finally:
            self.size = len(self._memory)
            _point(tensor, self, shape)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """A tensor that already has its reserve."""
    tensor = torch.empty((0, *shape[1:]), dtype=dtype, device=device)
    stretch(tensor, shape[0])
    return tensor


def stretch(tensor: torch.Tensor, length: int) -> None:
    """Add rows of zeros, in place, until there are `length`. Autograd must be off."""
    if length <= tensor.shape[0]:
        return
    shape = (length, *tensor.shape[1:])
    if tensor.is_meta:
        tensor.set_(tensor.new_empty(shape))  # type: ignore[call-overload]
        return
    size = math.prod(shape) * tensor.itemsize
    reserve = _reserve_of(tensor)
    if reserve is not None and reserve.size < size:
        reserve.enlarge(tensor, size)
    if reserve is None or reserve.size < size:
        mapped = _MAPS_MEMORY and tensor.is_cpu
        reserve = _Mapped(size) if mapped else _Allocated(size, tensor.device)
        moved = tensor.new_empty(0).set_(reserve.storage(size))
        moved[: tensor.numel()].view_as(tensor).copy_(tensor)
    _point(tensor, reserve, shape)


def _point(tensor: torch.Tensor, reserve: _Allocated | _Mapped, shape: tuple[int, ...]) -> None:
    reserve.used = math.prod(shape) * tensor.itemsize
    storage = reserve.storage(reserve.used)
    setattr(storage, _RESERVE, (reserve, storage.data_ptr()))
    tensor.set_(storage, 0, shape)  # type: ignore[call-overload]


def _reserve_of(tensor: torch.Tensor) -> _Allocated | _Mapped | None:
    """`share_memory_` moves a storage's contents elsewhere, and leaves its attributes."""
    reserve: _Allocated | _Mapped | None
    reserve, address = getattr(tensor.untyped_storage(), _RESERVE, (None, 0))
    is_whole = reserve is not None and tensor.nbytes == reserve.used and tensor.is_contiguous()
    return reserve if is_whole and tensor.data_ptr() == address else None
