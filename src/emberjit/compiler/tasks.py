"""A task: one loop nest that fills one place, or makes one check. Kernels are groups of tasks.

All of a task's index arithmetic is in its table of accesses, as one stride for each loop. So
reordering, merging and splitting loops rewrites that table and never touches the instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from emberjit.compiler.bounds import count, product
from emberjit.ir.loops import Instruction
from emberjit.ir.nodes import Operand
from emberjit.ir.products import MULTIPLY
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Call, Tensor

if TYPE_CHECKING:
    import torch

PRODUCT = "product"


@dataclass(eq=False, slots=True)
class Buffer:
    """The bytes of a tensor's memory, whose `root` it has, or of a temporary of some `length`."""

    dtype: torch.dtype
    length: Size = 0
    root: Tensor | None = None
    is_input: bool = False

    @property
    def span(self) -> Size:
        """The elements from its first to its last."""
        if self.root is None:
            return self.length
        length: Size = 1
        for size, stride in zip(self.root.sizes, self.root.strides):
            length = length + (size - 1) * stride
        return length

    @property
    def bytes(self) -> Size:
        return self.span * self.dtype.itemsize


class Place(NamedTuple):
    """Where a value lies, with a stride for each of its axes."""

    buffer: Buffer
    strides: tuple[Size, ...]
    offset: Size


class Access(NamedTuple):
    """An affine index into a buffer, or by itself. A `gathered` one also has a computed part."""

    buffer: Buffer | None
    dtype: torch.dtype
    strides: tuple[Size, ...]
    offset: Size
    gathered: bool = False


@dataclass(eq=False, slots=True)
class Task:
    """The value of instruction `result` goes to the first access, or if that has no buffer, is a
    check. With a `reduction` it is first combined over all loops but the first `kept`.

    The detail of a `load` or an `index` is the number of an access, and that of an `argument` is
    an operand. `limit` is as in `loops.Pass`.

    A task whose reduction is `PRODUCT` has no instructions, and the loops and accesses of
    `ir.products`, which names its `kind`. `options` are its window, or those of attention.
    """

    position: int
    calls: list[Call]
    extents: tuple[Size, ...]
    accesses: tuple[Access, ...]
    instructions: list[Instruction]
    result: int
    kept: int
    reduction: str | None = None
    limit: Size | None = None
    kind: str = MULTIPLY
    options: tuple[Operand, ...] = ()

    @property
    def target(self) -> Access:
        return self.accesses[0]

    @property
    def size(self) -> int:
        return count(self.extents)

    @property
    def rows(self) -> Size:
        return product(self.extents[: self.kept])

    def with_loops(
        self,
        extents: Sequence[Size],
        kept: int,
        strides: Callable[[tuple[Size, ...]], Sequence[Size]],
    ) -> Task:
        accesses = tuple(
            Access(one.buffer, one.dtype, tuple(strides(one.strides)), one.offset, one.gathered)
            for one in self.accesses
        )
        return replace(self, extents=tuple(extents), kept=kept, accesses=accesses)

    def picked(self, loops: Sequence[int], kept: int) -> Task:
        """The task with only these loops, in this order."""
        extents = [self.extents[loop] for loop in loops]
        return self.with_loops(extents, kept, lambda strides: [strides[loop] for loop in loops])

    def merged(self) -> Task:
        """The same task in as few loops as its strides allow."""
        loops: list[int] = []
        extents: list[Size] = []
        for loop, extent in enumerate(self.extents):
            if extent == 1:
                continue
            if (
                loops
                and (loops[-1] < self.kept) == (loop < self.kept)
                and all(a.strides[loops[-1]] == a.strides[loop] * extent for a in self.accesses)
            ):
                loops[-1], extents[-1] = loop, extents[-1] * extent
            else:
                loops.append(loop)
                extents.append(extent)
        if len(loops) == len(self.extents):
            return self
        kept = sum(loop < self.kept for loop in loops)
        task = self.with_loops(extents, kept, lambda strides: [strides[loop] for loop in loops])
        return task if kept < len(loops) else replace(task, reduction=None)

    def scattered(self, loop: int) -> int:
        """How many accesses neither stand still nor move to a neighbour along a loop."""
        return sum(a.buffer is not None and a.strides[loop] not in (0, 1) for a in self.accesses)

    @property
    def reduces_columns(self) -> bool:
        """Whether a reduction finds its neighbours in memory in the next row, not in its own."""
        if self.reduction is None or self.kept < (1 if self.limit is None else 2):
            return False
        along, across = self.scattered(-1), self.scattered(self.kept - 1)
        width, length = count(self.extents[self.kept - 1 : self.kept]), count(self.extents[-1:])
        return width >= 4 and (across < along or (across == along and length < 4))


def copy_task(like: Task, extents: tuple[Size, ...], target: Access, source: Access) -> Task:
    load = Instruction("load", source.dtype, (), 1)
    return Task(like.position, like.calls, extents, (target, source), [load], 0, len(extents))
