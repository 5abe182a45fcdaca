"""Matrix products, convolutions and attention as kernels, for any device.

All sizes and strides are in the argument block, so one kernel of each kind serves a dtype. That is
the dtype of the factors. Sums, addends and targets are float32, and a target overlaps no operand.

The block of a product is a chain of *records*, for siblings that differ only in their target,
right operand, addend and number of columns. A record has the `LOOPS` extents and then, for the
target, the left operand, the right operand and the addend: an address, and in elements an offset
from it and a stride for each loop.

    target[b, i, j] = addend[b, i, j] + sum(left[b, i, k] * right[b, k, j] for k in range(depth))

Neighbours along a row of the target, and of the addend, are adjacent. The addend's address is 0
if there is none. Then come the slots from `SIBLINGS` on, and the arguments of the epilogue.

In a convolution the right operand is an image, whose strides along the sum and along the columns
are 0. It stands for the matrix with a column for each window, and a row for each channel and place
in a window. Before the epilogue's arguments, the record has the stride between channels, and a
`WindowAxis` for each of the image's two axes.

Attention has a record whose rows are the queries, whose columns are the keys, and whose depth is
the width of a head. Its operands are the target, the queries, the keys, the values and the mask,
and all but the mask are adjacent along the depth. They are followed by `AttentionOptions`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size

if TYPE_CHECKING:
    import torch

    from emberjit.ir.loops import Kernel

BATCH_LOOPS = 4
ROWS, COLUMNS, DEPTH = range(BATCH_LOOPS, BATCH_LOOPS + 3)
LOOPS = DEPTH + 1
OPERAND_SLOTS = 2 + LOOPS
# How many records there are from this one on; its length in slots; its epilogue's code, or 0.
SIBLINGS, LENGTH, EPILOGUE, HEADER = range(LOOPS + 4 * OPERAND_SLOTS, LOOPS + 4 * OPERAND_SLOTS + 4)
MOST_TAPS = 256  # places in a window
CAUSAL_BLOCK = 512  # keys that torch's attention visits together, whether they are masked or not

MULTIPLY, CONVOLVE, ATTEND = "matrix product", "convolution", "attention"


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


WINDOW_SLOTS = 1 + 2 * len(WindowAxis._fields)


class AttentionOptions(NamedTuple):
    """The scale is a float64. A mask that is not of bools has the dtype of the factors."""

    scale: Operand
    is_causal: int
    masks_by_bools: int


class ProductKernel(NamedTuple):
    """Each of the `epilogues` comes with the slot for its code, which is left to the back end.

    Its rows are the loops of a target, at whose elements it runs once their sums are complete.
    """

    dtype: torch.dtype
    kind: str = MULTIPLY
    epilogues: tuple[tuple[int, Kernel], ...] = ()

    def __str__(self) -> str:
        title = f"{self.kind} in {str(self.dtype).removeprefix('torch.')}"
        return "\n".join([title, *(f"then {loops}" for _, loops in self.epilogues)])


class ProductShape(NamedTuple):
    """The sizes of a product in the recording: a guide to speed, never to correctness."""

    batch: int
    rows: int
    columns: int
    depth: int
    kind: str = MULTIPLY
