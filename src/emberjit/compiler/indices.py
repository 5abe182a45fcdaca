"""Indices as affine functions of a task's loop counters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from emberjit.ir.sizes import Size


class Index(NamedTuple):
    """`offset`, plus a multiple of each counter, plus multiples of the values of instructions."""

    strides: tuple[Size, ...]
    offset: Size = 0
    computed: tuple[tuple[int, Size], ...] = ()

    def shifted(self, amount: Size) -> Index:
        return Index(self.strides, self.offset + amount, self.computed)

    def split(self, loop: int, inner: Size) -> Index:
        """This index once a loop has become two, of which the second has `inner` trips."""
        stride = self.strides[loop]
        strides = (*self.strides[:loop], stride * inner, *self.strides[loop:])
        return Index(strides, self.offset, self.computed)


def counter(loop: int, loops: int) -> Index:
    return Index(tuple(int(other == loop) for other in range(loops)))


def combine(parts: Iterable[tuple[Index, Size]], offset: Size, loops: int) -> Index:
    """The sum of each index times its factor, plus `offset`."""
    strides: list[Size] = [0] * loops
    computed: list[tuple[int, Size]] = []
    for index, factor in parts:
        if factor == 0:
            continue
        for loop, stride in enumerate(index.strides):
            if stride != 0:
                strides[loop] = strides[loop] + stride * factor
        if index.offset != 0:
            offset = offset + index.offset * factor
        computed.extend((number, scale * factor) for number, scale in index.computed)
    return Index(tuple(strides), offset, tuple(computed))
