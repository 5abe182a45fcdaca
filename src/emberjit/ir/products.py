"""Matrix products as a kernel, for any device.

All sizes and strides are in the argument block, so one kernel serves every product of a dtype.
The block has the `LOOPS` extents and then, for the target, the left operand, the right operand and
the addend: an address, and in elements an offset from it and a stride for each loop.

    target[b, i, j] = addend[b, i, j] + sum(left[b, i, k] * right[b, k, j] for k in range(depth))

Neighbours along a row of the target, and of the addend, are adjacent. The addend's address is 0
if there is none. The target overlaps no operand.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

BATCH_LOOPS = 4
ROWS, COLUMNS, DEPTH = range(BATCH_LOOPS, BATCH_LOOPS + 3)
LOOPS = DEPTH + 1


class ProductKernel(NamedTuple):
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"matrix product in {str(self.dtype).removeprefix('torch.')}"


class ProductShape(NamedTuple):
    """The sizes of a product in the recording: a guide to speed, never to correctness."""

    batch: int
    rows: int
    columns: int
    depth: int
