"""A copy of an index's buckets on a GPU, in which ids that are there can be found.

The index on the CPU decides everything. It only notes its changes here, which cannot fail, and the
next search makes them on the GPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from emberjit.backends.cuda.tables import Kernels

# What the copy and the launch for one change cost, in ids.
_CHANGE_COST = 4096


class Mirror:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._buckets: torch.Tensor | None = None
        self._changes: list[tuple[bool, torch.Tensor]] = []
        self._room = 0

    def note(self, ids: torch.Tensor, rows: torch.Tensor, *, are_added: bool) -> None:
        """Once that is less work, the buckets are copied again instead."""
        self._room -= len(ids) + _CHANGE_COST
        if self._room < 0:
            self._buckets, self._changes = None, []
        else:
            self._changes.append((are_added, torch.stack([ids, rows])))

    def find(self, original: torch.Tensor, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
        if self._buckets is None or self._changes:
            self._buckets = self._caught_up(original)
        return self.kernels.find(self._buckets, ids, padding)

    def _caught_up(self, original: torch.Tensor) -> torch.Tensor:
        """If this is interrupted, there is no copy. It waits, since any stream may search next."""
        kernels, device = self.kernels, self.kernels.gpu.device
        buckets, changes = self._buckets, self._changes
        self._buckets, self._changes, self._room = None, [], 0
        if buckets is None:
            buckets = original.to(device)
        for are_added, change in changes:
            (kernels.place if are_added else kernels.remove)(buckets, *change.to(device))
        torch.cuda.current_stream(device).synchronize()
        self._room = _CHANGE_COST * 4 + original.numel() // 2
        return buckets
