"""Arenas for temporaries. All plans share them, and a call has one to itself while it runs."""

from __future__ import annotations

import torch

from emberjit.ir.torch_private import empty_strided_cpu

KEPT = 1 << 26  # bytes; a larger arena is freed after each call


class Arena:
    __slots__ = ("_bytes", "address", "size")

    def __init__(self, size: int) -> None:
        self._bytes = empty_strided_cpu((size,), (1,), torch.uint8)
        self.address: int = self._bytes.data_ptr()
        self.size = size


_idle: list[Arena] = []


def lease(size: int) -> Arena:
    try:
        arena = _idle.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size)


def release(arena: Arena) -> None:
    if arena.size <= KEPT:
        _idle.append(arena)
