"""Fewer trips to memory than the loops ask for.

The loops pass values from one pass to the next through memory, which on a CPU is its cache. Here:

- a held pass (see `layout`) uses the registers of an earlier one with the same extents;
- a longer pass computes a private value again, rather than store and load it;
- a long softmax finds its maximum and its sum in the same pass.

So, beyond what `ir.loops` allows, an instruction may use one of an earlier held pass, and
`EXPONENTIALS` of `x` and of its own pass's maximum `m` is the sum of `exp(x - m)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from emberjit.backends.cuda.layout import Layout, accesses, cost
from emberjit.ir.loops import Extent, Instruction, Kernel, Pass

EXPONENTIALS = "exponentials"
RECOMPUTED = 60  # the instructions that take about as long as storing and loading an element


def may_overlap(kernel: Kernel, first: Instruction, second: Instruction) -> bool:
    """Whether the order of two accesses matters.

    A memory has one base for each size of element. Only a kernel with no rows both writes a memory
    and uses it at another size.
    """
    if "store" not in (first.operation, second.operation):
        return False
    is_reinterpreted = not kernel.rows and first.dtype.itemsize != second.dtype.itemsize
    return is_reinterpreted or bool(first.detail.base == second.detail.base)


def rewrite(kernel: Kernel, layout: Layout) -> Kernel:
    if not any(one.extents for one in kernel.passes):
        return kernel
    rewriter = _Rewriter(kernel, lambda extents: layout.steps[extents].is_held)
    for one in kernel.passes:
        rewriter.add(one)
    return kernel._replace(passes=tuple(rewriter.live()))


class _Rewriter:
    """Instructions get new numbers as they are added; `drafts` lists those of each pass."""

    def __init__(self, kernel: Kernel, is_held: Callable[[tuple[Extent, ...]], bool]) -> None:
        self.kernel, self.is_held = kernel, is_held
        self.stores = [one for one in accesses(kernel.passes) if one.operation == "store"]
        self.instructions: list[Instruction] = []
        self.homes: list[int] = []  # the pass of each instruction
        self.drafts: list[tuple[Pass, list[int]]] = []
        self.renumbered: list[int] = []
        # What has been computed, and what elements are known to hold, in loops of some extents.
        self.computed: dict[tuple[Any, Instruction], int] = {}
        self.contents: dict[tuple[Any, Instruction], int] = {}
        self.loops: Any = None
        self.holds = False

    def add(self, one: Pass) -> None:
        self.drafts.append((one, []))
        self.loops = one.extents, one.limit
        self.holds = bool(one.extents) and self.is_held(one.extents)
        if not self.holds:
            self.computed = {key: k for key, k in self.computed.items() if key[0] != self.loops}
        for instruction in one.instructions:
            operands = tuple(self.renumbered[k] for k in instruction.operands)
            instruction = instruction._replace(operands=operands)
            if instruction.operation == "store":
                number = self._store(instruction)
            elif instruction.operation == "load":
                number = self._load(instruction)
            elif instruction.operation == "reduce":
                number = self._reduce(instruction)
            else:
                number = self._shared(instruction)
            self.renumbered.append(number)

    def live(self) -> Iterable[Pass]:
        """The passes, numbered in order and without what nobody uses."""
        effects = [k for k, one in enumerate(self.instructions) if one.operation == "check"]
        stores = [k for k, one in enumerate(self.instructions) if one.operation == "store"]
        needed = self._tree([*effects, *(k for k in stores if not self._is_private(k))])
        while True:
            loads = [self.instructions[k] for k in needed if self._is(k, "load")]
            read = {k for k in stores if self._overlaps(self.instructions[k], loads)}
            if read <= needed:
                break
            needed |= self._tree(read)
        final: dict[int, int] = {}
        for one, numbers in self.drafts:
            kept = []
            for number in filter(needed.__contains__, numbers):
                instruction = self.instructions[number]
                operands = tuple(final[k] for k in instruction.operands)
                kept.append(instruction._replace(operands=operands))
                final[number] = len(final)
            if kept:
                yield one._replace(instructions=tuple(kept))

    def _emit(self, instruction: Instruction, home: int | None = None) -> int:
        home = len(self.drafts) - 1 if home is None else home
        self.drafts[home][1].append(len(self.instructions))
        self.instructions.append(instruction)
        self.homes.append(home)
        return len(self.instructions) - 1

    def _shared(self, instruction: Instruction) -> int:
        key = self.loops, instruction
        if key not in self.computed:
            self.computed[key] = self._emit(instruction)
        return self.computed[key]

    def _store(self, store: Instruction) -> int:
        for known in self.contents, self.computed:
            for key in [key for key in known if key[1].operation == "load"]:
                if may_overlap(self.kernel, store, key[1]):
                    del known[key]
        load = Instruction("load", store.dtype, (), store.detail)
        self.contents[self.loops, load] = store.operands[0]
        return self._emit(store)

    def _load(self, load: Instruction) -> int:
        stored = self.contents.get((self.loops, load))
        if stored is not None:
            if self.holds or self._is_at_hand(stored):
                return stored
            if load.detail.private and self._can_repeat(stored):
                return self._repeated(stored)
        return self._shared(load)

    def _is_at_hand(self, number: int) -> bool:
        """Whether a pass that holds nothing can use the instruction."""
        return self.homes[number] == len(self.drafts) - 1 or self._is_of_the_row(number)

    def _is_of_the_row(self, number: int) -> bool:
        is_total = self._is(number, "reduce") or self._is(number, EXPONENTIALS)
        return is_total or not self.drafts[self.homes[number]][0].extents

    def _can_repeat(self, number: int) -> bool:
        tree = [self.instructions[k] for k in self._tree([number], self._is_of_the_row)]
        loads = (one for one in tree if one.operation == "load")
        is_stale = any(self._overlaps(load, self.stores) for load in loads)
        return not is_stale and cost(tree) <= RECOMPUTED

    def _repeated(self, number: int) -> int:
        copies: dict[int, int] = {}
        for original in sorted(self._tree([number], self._is_of_the_row)):
            instruction = self.instructions[original]
            operands = tuple(copies.get(k, k) for k in instruction.operands)
            copies[original] = self._shared(instruction._replace(operands=operands))
        return copies[number]

    def _reduce(self, total: Instruction) -> int:
        (term,) = total.operands
        if total.detail == "add" and self._is(term, "exp") and not self.holds:
            (shifted,) = self.instructions[term].operands
            if self._is(shifted, "sub"):
                score, peak = self.instructions[shifted].operands
                if self._is_maximum_of(peak, score):
                    operands = self.instructions[peak].operands[0], peak
                    both = Instruction(EXPONENTIALS, total.dtype, operands)
                    return self._emit(both, self.homes[peak])
        return self._emit(total)

    def _is_maximum_of(self, peak: int, score: int) -> bool:
        """Whether an earlier pass reduced the very values that `score` has in this one."""
        operation, _, operands, detail = self.instructions[peak]
        earlier = self.drafts[self.homes[peak]][0]
        if (operation, detail) != ("reduce", "maximum"):
            return False
        if (earlier.extents, earlier.limit) != self.loops or self._is_of_the_row(operands[0]):
            return False
        if self._can_repeat(operands[0]) and self._repeated(operands[0]) == score:
            return True
        return self.contents.get((self.loops, self.instructions[score])) == operands[0]

    def _tree(self, roots: Iterable[int], stop: Callable[[int], bool] | None = None) -> set[int]:
        found: set[int] = set()
        waiting = list(roots)
        while waiting:
            number = waiting.pop()
            if number not in found and not (stop and stop(number)):
                found.add(number)
                waiting += self.instructions[number].operands
        return found

    def _overlaps(self, access: Instruction, others: Iterable[Instruction]) -> bool:
        return any(may_overlap(self.kernel, access, other) for other in others)

    def _is(self, number: int, operation: str) -> bool:
        return self.instructions[number].operation == operation

    def _is_private(self, number: int) -> bool:
        return bool(self.instructions[number].detail.private)
