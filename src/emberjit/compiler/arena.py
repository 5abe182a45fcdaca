"""Places for temporaries in one block of memory, which a plan leases for each call."""

from __future__ import annotations

from emberjit.compiler.bounds import at_most
from emberjit.compiler.tasks import Buffer
from emberjit.ir.sizes import Size, hint

ALIGNMENT = 64
LARGEST = 1 << 23  # bytes; a larger temporary is allocated and freed, so that arenas stay small


class Arena:
    """Temporaries are placed and freed in the order in which kernels run.

    The arena is a row of slots. A temporary takes the smallest free one that it surely fits, the
    most recently used among equals, which is the likeliest to be in a cache. Failing that, it
    enlarges one. So places are known only once all are taken.
    """

    def __init__(self) -> None:
        self._sizes: list[Size] = []
        self._slots: dict[Buffer, int] = {}
        self._free: list[int] = []

    def take(self, buffer: Buffer, size: Size) -> None:
        if buffer in self._slots:
            return
        sizes = self._sizes
        free = sorted(reversed(self._free), key=lambda slot: hint(sizes[slot]))
        slot = next((slot for slot in free if at_most(size, sizes[slot])), None)
        if slot is None:
            slot = next((slot for slot in reversed(free) if at_most(sizes[slot], size)), len(sizes))
            sizes[slot : slot + 1] = [size]
        if slot in free:
            self._free.remove(slot)
        self._slots[buffer] = slot

    def free(self, buffer: Buffer) -> None:
        if buffer in self._slots:
            self._free.append(self._slots[buffer])

    def laid_out(self) -> tuple[dict[Buffer, Size], Size]:
        """Where each temporary starts, and the size of the whole."""
        starts: dict[int, Size] = {}
        end: Size = 0
        # Slots of fixed size come first, so that their places are fixed too.
        for slot, size in sorted(enumerate(self._sizes), key=lambda one: type(one[1]) is not int):
            starts[slot], end = end, end + (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
        return {buffer: starts[slot] for buffer, slot in self._slots.items()}, end
