"""Which products stay with torch's library. Only sizes and the processor decide, never a timing."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.target import Target
from emberjit.ir.products import ATTEND, CONVOLVE, ProductShape

SMALL = 1 << 21  # multiplications up to which the cost of a call outweighs a better inner loop
THIN = 32  # rows or columns up to which reading the other operand in place wins
MEDIUM = 256  # and up to which that, and what is fused, make up for a library's larger blocks
BROAD = 512  # where every size is past this, a library that is near the peak wins
LONG = 1 << 14  # a sum from this length on is worth splitting among threads, which libraries do
FEW = 8  # rows up to which memory bounds a product, whatever multiplies the numbers

# What lets a library multiply in half precision, while the kernels widen to float32.
_HALF_UNITS = {
    torch.bfloat16: ("amx-bf16", "avx512bf16", "bf16"),
    torch.float16: ("amx-fp16", "avx512fp16", "fullfp16"),
}


def beats_library(shape: ProductShape, dtype: torch.dtype, target: Target) -> bool:
    batch, rows, columns, depth, kind = shape
    side = min(rows, columns)
    if rows * columns * depth <= SMALL:
        return True
    if depth >= LONG and batch * rows * columns <= THIN * THIN:
        return False
    if dtype in _HALF_UNITS:
        if not any(map(target.has, _HALF_UNITS[dtype])):
            return True
        return side <= (FEW if any(map(target.has, _HALF_UNITS[dtype][:1])) else THIN)
    if side <= THIN:
        return True
    if not target.is_x86:  # Arm's libraries may use matrix units
        return False
    is_wide = target.vector_bytes == 64
    if kind in (ATTEND, CONVOLVE):  # torch's own copy their operands
        return is_wide or min(side, depth) <= BROAD
    if target.cpu.startswith("znver"):  # MKL leaves AVX-512 unused there
        return is_wide or min(side, depth) <= BROAD
    return is_wide and side <= MEDIUM
