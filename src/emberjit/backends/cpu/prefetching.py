"""What a kernel with several passes fetches from memory while it computes.

Left alone, such a kernel waits for memory in the passes that first touch a row, and leaves memory
idle in the others. So its busiest pass asks for the rest of this row, and for the next one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from emberjit.ir.loops import Kernel, Position

if TYPE_CHECKING:
    import torch

SHORTEST = 128  # elements of a row; the processor itself looks far enough ahead for shorter ones
LONGEST = 1 << 15  # beyond which two rows would not stay in the second level of cache
CACHED = 1 << 17  # elements of all rows that are likely to be in that cache already


class Stream(NamedTuple):
    position: Position
    dtype: torch.dtype
    rows_ahead: int


def streams_to_prefetch(kernel: Kernel, busiest: int) -> list[Stream]:
    extents = kernel.passes[busiest].extents
    if kernel.across or not (kernel.large and kernel.rows and extents):
        return []
    fixed = [extent for extent in (*kernel.rows, *extents) if isinstance(extent, int)]
    if len(fixed) == len(kernel.rows) + len(extents) and math.prod(fixed) <= CACHED:
        return []
    if isinstance(extents[-1], int) and not SHORTEST <= extents[-1] <= LONGEST:
        return []
    first_uses: dict[Position, Stream | None] = {}
    for number, one in enumerate(kernel.passes):
        for operation, dtype, operands, place in one.instructions:
            is_plain = operation == "store" or (operation == "load" and not operands)
            if is_plain and one.extents == extents and not place.private:
                moves = place.strides[-1] == 1 and place.strides[len(kernel.rows) - 1] != 0
                stream = Stream(place, dtype, int(number <= busiest))
                first_uses.setdefault(place, stream if moves else None)
    return [stream for stream in first_uses.values() if stream is not None]
