"""Places for temporaries in one block of memory, which a plan leases for each call."""

from __future__ import annotations

from emberjit.compiler.tasks import Buffer

ALIGNMENT = 64
LARGEST = 1 << 23  # bytes; a larger temporary is allocated and freed, so that arenas stay small


class Arena:
    """Temporaries are placed and freed in the order in which kernels run."""

    def __init__(self) -> None:
        self.size = 0
        self._places: dict[Buffer, tuple[int, int]] = {}
        self._free: dict[int, list[int]] = {}

    def place(self, buffer: Buffer, size: int) -> int:
        if buffer not in self._places:
            # Programs repeat their sizes, so reusing only equal ones wastes little.
            size = -(-size // ALIGNMENT) * ALIGNMENT
            if self._free.get(size):
                start = self._free[size].pop()
            else:
                start, self.size = self.size, self.size + size
            self._places[buffer] = start, size
        return self._places[buffer][0]

    def free(self, buffer: Buffer) -> None:
        if buffer in self._places:
            start, size = self._places.pop(buffer)
            self._free.setdefault(size, []).append(start)
