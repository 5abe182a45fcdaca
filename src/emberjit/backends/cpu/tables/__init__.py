"""Kernels for a table of rows that are found by int64 ids.

All state is in the caller's tensors, which are contiguous and on the CPU. Every number that is read
from one is checked before it is used as a position, so no contents can make a kernel leave its
buffers. No result depends on the number of threads.
"""

from emberjit.backends.cpu.tables import buckets, recency, rows

__all__ = ["buckets", "recency", "rows"]
