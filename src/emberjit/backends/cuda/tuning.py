"""The compiler's choices for a GPU, where a row has at most one block of threads."""

from __future__ import annotations

from emberjit.compiler.tuning import Tuning

FEW_ROWS = 128  # about a large GPU's multiprocessors
LONG_ROW = 1 << 16  # elements that take one block about as long as a further launch does
CHUNK = 1 << 13
FEW_COLUMNS = 1 << 16
LONG_COLUMN = 256
COLUMN_CHUNK = 64


class GpuTuning(Tuning):
    # Threads go on from the end of one loop into the next, so memory order is always the best.
    lanes = 1

    def starves(self, rows: int, size: int) -> bool:
        return rows < FEW_ROWS and size > rows * LONG_ROW

    def chunk(self, rows: int, size: int, by_columns: bool) -> int | None:
        if not by_columns:
            return CHUNK if self.starves(rows, size) else None
        length = size // rows
        if rows >= FEW_COLUMNS or length <= LONG_COLUMN or size <= 4 * LONG_ROW:
            return None
        chunks = max(LONG_COLUMN, FEW_COLUMNS // rows)
        return max(COLUMN_CHUNK, 1 << (length // chunks).bit_length())


TUNING = GpuTuning()
