"""A kernel's instructions in LLVM IR, at whatever counters and lanes its loops have set.

One loop at a time runs in the lanes of a vector. An instruction is a vector only if it depends on
that loop, and is emitted just inside the innermost loop that it depends on.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from emberjit.backends.cpu import accesses, integers
from emberjit.backends.cpu.accesses import SCALAR, Lanes, Spot
from emberjit.backends.cpu.arithmetic import apply
from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.integers import Integer
from emberjit.backends.cpu.registers import Register, constant, memory_type, register_type, splat
from emberjit.ir.loops import Argument, Extent, Instruction, Kernel, Position

FAILURE_SLOT = -1
"""The word before the argument block. It is 0 until a kernel gives one of these reasons."""
FAILED_CHECK, NO_MEMORY = 1, 2

_EFFECTS = ("store", "reduce", "check")
_LINE = 64  # bytes


def fail(f: Function, reason: int) -> None:
    """No further kernel of the batch will run."""
    flag = f.emit(f"getelementptr i64, ptr %block, i64 {FAILURE_SLOT}")
    f.do(f"store atomic i64 {reason}, ptr {flag} monotonic, align 8")


class Arguments:
    """The slots of `%block`, all loaded where the function starts."""

    def __init__(self, f: Function, kernel: Kernel) -> None:
        self._names: dict[Argument, str] = {}
        extents = list(kernel.rows)
        for one in kernel.passes:
            extents += [*one.extents, 0 if one.limit is None else one.limit]
            for operation, dtype, _, detail in one.instructions:
                if operation == "argument":
                    self._load(f, detail, register_type(dtype))
                elif isinstance(detail, Position):
                    extents += [*detail.strides, detail.offset]
                    if detail.base is not None:
                        self._load(f, detail.base, "ptr")
        for extent in extents:
            if isinstance(extent, Argument):
                self._load(f, extent, "i64")

    def __getitem__(self, extent: Extent) -> Integer:
        return extent if isinstance(extent, int) else self._names[extent]

    def _load(self, f: Function, argument: Argument, type_: str) -> None:
        if argument not in self._names:
            slot = f.emit(f"getelementptr i64, ptr %block, i64 {argument.slot}")
            self._names[argument] = f.emit(f"load {type_}, ptr {slot}")


class Body:
    """`counters` are the loops' current values, rows first; loop number `axis` is in the lanes."""

    def __init__(self, f: Function, kernel: Kernel) -> None:
        self.f = f
        self.arguments = Arguments(f, kernel)
        self.rows = len(kernel.rows)
        self.counters: dict[int, Integer] = {}
        self.first_row: dict[int, Integer] = {}
        self.axis = -1
        self.lanes = SCALAR
        self.values: dict[int, Register] = {}
        # The loads that find their elements in a copy, and where that has the current ones.
        self.staged: dict[int, Callable[[], Spot]] = {}
        self.instructions: list[Instruction] = []
        # For each pass, the numbers of the instructions that belong just inside each loop.
        self.levels: list[dict[int, list[int]]] = []
        self._loops: list[int] = []  # for each instruction, a bit for each loop that it depends on
        for one in kernel.passes:
            self.levels.append({})
            for instruction in one.instructions:
                self._register(instruction, self.rows + len(one.extents))

    def _register(self, instruction: Instruction, depth: int) -> None:
        operation, _, operands, detail = instruction
        loops = 0
        for operand in operands:
            loops |= self._loops[operand]
        if isinstance(detail, Position):
            loops |= sum(1 << loop for loop, stride in enumerate(detail.strides) if stride != 0)
        level = depth - 1 if operation in _EFFECTS else loops.bit_length() - 1
        self.levels[-1].setdefault(level, []).append(len(self.instructions))
        self._loops.append((1 << self.rows) - 1 if operation == "reduce" else loops)
        self.instructions.append(instruction)

    def emit_level(self, number: int, level: int) -> None:
        """What pass `number` does just inside a loop, its reductions aside."""
        self.emit(self.levels[number].get(level, []))

    def emit_outside(self, number: int, level: int) -> None:
        """What pass `number` does that depends on no loop from `level` inward, in its own order."""
        levels = self.levels[number]
        self.emit(sorted(k for own, numbers in levels.items() if own < level for k in numbers))

    def emit(self, numbers: list[int]) -> None:
        for number in numbers:
            operation, _, operands, detail = self.instructions[number]
            if operation == "store":
                spot = self.spot(detail, self.values[operands[0]].dtype)
                accesses.store(self.spread(operands[0]), self.lanes, spot)
            elif operation == "check":
                self._check(operands[0])
            elif operation != "reduce":
                varies = self.axis >= 0 and self._loops[number] >> self.axis & 1
                self.values[number] = self._value(number, self.lanes if varies else SCALAR)

    def prefetch(self, position: Position, dtype: torch.dtype, rows_ahead: int) -> None:
        """The lines of the current lanes, some rows further on. No address can fault."""
        f, pointer = self.f, self.spot(position, dtype).pointer
        ahead = integers.multiply(f, self.arguments[position.strides[self.rows - 1]], rows_ahead)
        for lane in range(0, self.lanes.width, _LINE // dtype.itemsize):
            offset = integers.add(f, ahead, lane)
            line = f.emit(f"getelementptr {memory_type(dtype)}, ptr {pointer}, i64 {offset}")
            hints = [("i32", "0"), ("i32", "3"), ("i32", "1")]
            f.call("void", "llvm.prefetch.p0", [("ptr", line), *hints])

    def spread(self, number: int, count: int | None = None) -> Register:
        """An instruction's value in all lanes."""
        value, count = self.values[number], count or self.lanes.width
        if value.lanes == count:
            return value
        return Register(self.f, value.dtype, count, splat(self.f, value.dtype, count, value.name))

    def _value(self, number: int, lanes: Lanes) -> Register:
        f, count = self.f, lanes.width
        operation, dtype, operands, detail = self.instructions[number]
        if operation == "constant":
            return Register(f, dtype, 1, constant(detail.value, dtype))
        if operation == "argument":
            return Register(f, dtype, 1, str(self.arguments[detail]))
        if operation == "index":
            first = Register(f, dtype, count, splat(f, dtype, count, str(self._offset(detail))))
            if count == 1:
                return first
            return first + first.named(accesses.ramp(f, count, self._stride(detail)))
        if number in self.staged:
            return accesses.load(f, dtype, lanes, self.staged[number]())
        if operation == "load":
            further = self.values[operands[0]] if operands else None
            return accesses.load(f, dtype, lanes, self.spot(detail, dtype, further))
        if operation in ("maximum", "minimum") and self.values[operands[0]].lanes < count:
            operands = operands[::-1]  # the second is tested for NaN, which then leaves the loop
        registers = [self.spread(operand, count) for operand in operands]
        if operation == "cast":
            return convert(registers[0], dtype)
        names = [register.name for register in registers]
        return Register(f, dtype, count, apply(f, operation, registers[-1].dtype, count, names))

    def _check(self, number: int) -> None:
        f, failed = self.f, self.values[number]
        if failed.lanes > 1 and self.lanes.mask is not None:
            failed &= failed.named(self.lanes.mask)
        with f.when(failed.reduce("or").name, unlikely=True):
            fail(f, FAILED_CHECK)

    def _offset(self, position: Position) -> Integer:
        offset = self.arguments[position.offset]
        for loop, stride in enumerate(position.strides):
            if stride != 0:
                counters = (
                    self.first_row if position.private and loop < self.rows else self.counters
                )
                step = integers.multiply(self.f, counters[loop], self.arguments[stride])
                offset = integers.add(self.f, offset, step)
        return offset

    def _stride(self, position: Position) -> Integer:
        is_in_lanes = 0 <= self.axis < len(position.strides)
        return self.arguments[position.strides[self.axis]] if is_in_lanes else 0

    def spot(self, position: Position, dtype: torch.dtype, further: Register | None = None) -> Spot:
        assert position.base is not None
        offset, offsets = self._offset(position), None
        if further is not None and further.lanes == 1:
            offset = integers.add(self.f, offset, further.name)
        elif further is not None:
            offsets = further.name
        base = self.arguments[position.base]
        pointer = self.f.emit(f"getelementptr {memory_type(dtype)}, ptr {base}, i64 {offset}")
        return Spot(pointer, self._stride(position), offsets)
