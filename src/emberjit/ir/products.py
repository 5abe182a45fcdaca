"""Matrix products as a kernel, for any device.

All sizes and strides are in the argument block, so one kernel serves every product of a dtype.
The block has the `LOOPS` extents and then, for the target, the left operand, the right operand and
the addend: an address, and in elements an offset from it and a stride for each loop.

    target[b, i, j] = addend[b, i, j] + sum(left[b, i, k] * right[b, k, j] for k in range(depth))

Neighbours along a row of the target, and of the addend, are adjacent. The addend's address is 0
if there is none. The target overlaps no operand.

In a convolution the right operand is an image, whose strides along the sum and along the columns
are 0. It stands for the matrix with a column for each window, and a row for each channel and place
in a window. The block goes on with the stride between channels, and a `WindowAxis` for each of the
image's two axes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from emberjit.ir.sizes import Size

if TYPE_CHECKING:
    import torch

BATCH_LOOPS = 4
ROWS, COLUMNS, DEPTH = range(BATCH_LOOPS, BATCH_LOOPS + 3)
LOOPS = DEPTH + 1
MOST_TAPS = 256  # places in a window


class WindowAxis(NamedTuple):
    """Place `k` of window `n` is element `n * step + k * dilation - padding`, or else zero.

    With its padding, a channel of the image spans fewer than 2**31 elements.
    """

    size: Size
    stride: Size
    windows: Size
    taps: Size
    step: Size
    padding: Size
    dilation: Size


class ProductKernel(NamedTuple):
    dtype: torch.dtype
    convolves: bool = False

    def __str__(self) -> str:
        kind = "convolution" if self.convolves else "matrix product"
        return f"{kind} in {str(self.dtype).removeprefix('torch.')}"


class ProductShape(NamedTuple):
    """The sizes of a product in the recording: a guide to speed, never to correctness."""

    batch: int
    rows: int
    columns: int
    depth: int
