"""Which products stay with torch's library. Only sizes and the processor decide, never a timing."""

from __future__ import annotations

from emberjit.backends.cpu.target import Target
from emberjit.ir.products import ProductShape

SMALL = 1 << 21  # multiplications up to which the cost of a call outweighs a better inner loop
THIN = 32  # rows or columns up to which reading the other operand in place wins
BROAD = 512  # where every size is past this, the libraries' larger blocks win
LONG = 1 << 14  # a sum from this length on is worth splitting among threads, which libraries do


def beats_library(shape: ProductShape, target: Target) -> bool:
    batch, rows, columns, depth = shape
    if rows * columns * depth <= SMALL:
        return True
    if depth >= LONG and batch * rows * columns <= THIN * THIN:
        return False
    if min(rows, columns) <= THIN:
        return True
    # MKL is at its best on Intel's processors, and Arm's libraries may use matrix units.
    return target.cpu.startswith("znver") and min(rows, columns, depth) <= BROAD
