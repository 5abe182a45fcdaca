"""Slice specs, which say what part of a whole tensor a saved tensor is."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_SIZE = re.compile(r"[0-9]{1,18}")
_EXTENT = re.compile(r"([0-9]{1,18}),([0-9]{1,18})")


class Slice(NamedTuple):
    """A box of `shape` at `starts`, in a tensor of `full_shape`."""

    full_shape: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Slice:
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def is_whole(self) -> bool:
        return self.shape == self.full_shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Slice) -> Slice | None:
        """The elements that are in both, if there are any."""
        starts = tuple(map(max, self.starts, other.starts))
        ends = map(min, self._ends(), other._ends())
        shape = tuple(end - start for start, end in zip(starts, ends))
        return Slice(self.full_shape, starts, shape) if all(n > 0 for n in shape) else None

    def without(self, other: Slice) -> list[Slice]:
        """Disjoint boxes that hold what is in this one and not in the other."""
        common = self.overlap(other)
        if common is None:
            return [self] if self.numel else []
        rest = []
        for axis, (low, high) in enumerate(zip(common.starts, common._ends())):
            for start, end in (self.starts[axis], low), (high, self._ends()[axis]):
                if end > start:
                    starts = (*common.starts[:axis], start, *self.starts[axis + 1 :])
                    shape = (*common.shape[:axis], end - start, *self.shape[axis + 1 :])
                    rest.append(Slice(self.full_shape, starts, shape))
        return rest

    def index_in(self, outer: Slice) -> tuple[slice, ...]:
        """What selects this box from a tensor that holds the outer one."""
        return tuple(
            slice(start - base, start - base + size)
            for start, base, size in zip(self.starts, outer.starts, self.shape)
        )

    def _ends(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.starts, self.shape))

    def __str__(self) -> str:
        extents = (
            "-" if size == full else f"{start},{size}"
            for full, start, size in zip(self.full_shape, self.starts, self.shape)
        )
        return " ".join([*map(str, self.full_shape), ":".join(extents)])


def parse_slice(spec: str) -> Slice | None:
    """The box that a slice spec names, or None if the spec is empty and so means the whole.

    >>> parse_slice("6 4 2,3:-")
    Slice(full_shape=(6, 4), starts=(2, 0), shape=(3, 4))
    """
    if not isinstance(spec, str):
        raise TypeError(f"a slice spec is a str, such as '6 4 2,3:-' or '', not {spec!r}")
    if not spec.strip():
        return None
    *sizes, last = spec.split()
    extents = last.split(":")
    if len(sizes) != len(extents) or not all(map(_SIZE.fullmatch, sizes)):
        raise ValueError(
            f"the slice spec {spec!r} is not a full shape followed by one 'start,length' or '-' "
            "for each dimension, as in '6 4 2,3:-'"
        )
    full_shape = tuple(map(int, sizes))
    starts, shape = zip(*(_extent(spec, *pair) for pair in zip(extents, full_shape)))
    return Slice(full_shape, starts, shape)


def _extent(spec: str, text: str, size: int) -> tuple[int, int]:
    if text == "-":
        return 0, size
    if not (match := _EXTENT.fullmatch(text)):
        raise ValueError(f"the slice spec {spec!r} has {text!r} in place of 'start,length' or '-'")
    start, length = map(int, match.groups())
    if start + length > size:
        raise ValueError(f"in the slice spec {spec!r}, {text} leaves a dimension of size {size}")
    return start, length


def uncovered(wanted: Slice, pieces: Sequence[Slice]) -> list[Slice]:
    """The parts of a box that none of the pieces holds."""
    rest = [wanted] if wanted.numel else []
    for piece in pieces:
        rest = [part for box in rest for part in box.without(piece)]
    return rest
