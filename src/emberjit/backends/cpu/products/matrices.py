"""A product's sizes and matrices as values of LLVM IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch

from emberjit.backends.cpu import accesses
from emberjit.backends.cpu.accesses import Lanes, Spot
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.registers import Register, splat
from emberjit.backends.cpu.target import Target
from emberjit.ir.products import BATCH_LOOPS, COLUMNS, DEPTH, LOOPS, ROWS, WindowAxis

Count: TypeAlias = Register | int
"""An i64."""
Pair: TypeAlias = tuple[Register, Register]
"""Of rows and of columns."""

LINE = 16  # floats in a cache line


def lanes_of(target: Target) -> int:
    return target.vector_bytes // 4


def integer(f: Function, value: Count | str) -> Register:
    return value if isinstance(value, Register) else Register(f, torch.int64, 1, str(value))


def least(x: Register, other: Count) -> Register:
    return x.intrinsic("smin", other)


def most(x: Register, other: Count) -> Register:
    return x.intrinsic("smax", other)


def pieces(total: Register, size: Count) -> Register:
    """How many pieces of a size cover the total."""
    return (total + size - 1).binary("udiv", size)


def even_size(total: Register, limit: Count, multiple: int) -> Register:
    """The size of the fewest, nearly equal pieces within a limit that is itself a multiple."""
    return pieces(pieces(total, pieces(total, limit)), multiple) * multiple


@contextmanager
def counting(f: Function, start: Count, stop: Count, step: Count = 1) -> Iterator[Register]:
    with f.loop(*(integer(f, bound).name for bound in (start, stop, step))) as loop:  # type: ignore[arg-type]
        yield integer(f, loop.index)


def shuffle(first: Register, second: Register, order: Sequence[int]) -> Register:
    """Lanes of two vectors, numbered through both."""
    numbers = ", ".join(f"i32 {lane}" for lane in order)
    f = first.function
    name = f.emit(f"shufflevector {first.typed}, {second.typed}, <{len(order)} x i32> <{numbers}>")
    return Register(f, first.dtype, len(order), name)


def interleave(first: Register, second: Register, run: int) -> tuple[Register, Register]:
    """Runs of one or two lanes from each vector in turn, within each group of four lanes: from the
    groups' lower halves, and from their upper halves. These are the cheapest shuffles."""
    lanes = first.lanes
    picks = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
    lower = [group + pick for group in range(0, lanes, 4) for pick in picks]
    return shuffle(first, second, lower), shuffle(first, second, [lane + 2 for lane in lower])


def zeros(f: Function, lanes: int) -> Register:
    return Register(f, torch.float32, lanes, "zeroinitializer")


class Matrix(NamedTuple):
    """The address of a first element, and how many floats lie between rows and between columns."""

    address: Register
    down: Count
    across: Count

    @staticmethod
    def on_stack(f: Function, floats: int, down: Count, across: Count = 1) -> Matrix:
        address = f.emit(f"ptrtoint ptr {f.alloca('float', floats)} to i64")
        return Matrix(integer(f, address), down, across)

    def at(self, row: Count, column: Count) -> Matrix:
        """The part that starts at an element."""
        address = self.address
        for count, stride in (row, self.down), (column, self.across):
            if isinstance(count, int) and isinstance(stride, int):
                address = address + 4 * count * stride if count * stride else address
            elif count != 0 and stride != 0:
                address += integer(address.function, count) * stride * 4
        return Matrix(address, self.down, self.across)

    def unless(self, condition: Register, other: Matrix) -> Matrix:
        f = self.address.function
        address, down, across = (
            integer(f, mine).replace(condition, theirs) for mine, theirs in zip(self, other)
        )
        return Matrix(address, down, across)

    @property
    def pointer(self) -> str:
        return self.address.function.emit(f"inttoptr {self.address.typed} to ptr")

    def load(self, lanes: int, mask: str | None = None) -> Register:
        """Adjacent floats. Those that the mask leaves out are zero."""
        f = self.address.function
        return accesses.load(f, torch.float32, Lanes(lanes, mask), Spot(self.pointer, 1))

    def broadcast(self, lanes: int) -> Register:
        f = self.address.function
        return Register(f, torch.float32, lanes, splat(f, torch.float32, lanes, self.load(1).name))

    def store(self, value: Register, mask: str | None = None) -> None:
        accesses.store(value, Lanes(value.lanes, mask), Spot(self.pointer, 1))

    def prefetch(self, *, near: bool) -> None:
        """Into the first level of cache if `near`, else into the second."""
        hints = [("i32", "0"), ("i32", "3" if near else "2"), ("i32", "1")]
        self.address.function.call("void", "llvm.prefetch.p0", [("ptr", self.pointer), *hints])


def routine(module: Module, name: str, count: int) -> tuple[Function, list[Register]]:
    """Start a function of `count` integers, which may be addresses."""
    parameters = [("i64", f"%p{number}") for number in range(count)]
    f = module.function(name, "void", parameters, internal=True)
    return f, [integer(f, value) for value in f.parameters]


def call(f: Function, callee: str, *arguments: Count) -> None:
    f.do(f"call void {callee}({', '.join(integer(f, value).typed for value in arguments)})")


def from_table(index: Register, name: str, functions: Sequence[str]) -> str:
    """The function with that number."""
    f = index.function
    entries = ", ".join(f"ptr @{function}" for function in functions)
    f.module.declare(f"@{name} = internal constant [{len(functions)} x ptr] [{entries}]")
    return f.emit(f"load ptr, ptr {f.emit(f'getelementptr ptr, ptr @{name}, {index.typed}')}")


def no_addend(f: Function) -> Matrix:
    """Zeros, as many as any tile is wide."""
    f.module.declare("@product.zeros = internal constant [64 x float] zeroinitializer, align 64")
    return Matrix(integer(f, f.emit("ptrtoint ptr @product.zeros to i64")), 0, 0)


class Operands(NamedTuple):
    """The matrices of one product of a batch, or of a part of it."""

    target: Matrix
    left: Matrix
    right: Matrix
    addend: Matrix

    def at(self, row: Count, column: Count) -> Operands:
        target, left, right, addend = self
        return Operands(
            target.at(row, column), left.at(row, 0), right.at(0, column), addend.at(row, column)
        )

    def from_depth(self, start: Register) -> Operands:
        """A later part of the sum, which adds to what the earlier ones left in the target."""
        target, left, right, addend = self
        addend = addend.unless(start.compare("ne", 0), target)
        return Operands(target, left.at(0, start), right.at(start, 0), addend)


class Problem:
    """What `%block` holds, as `ir.products` lays it out."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.rows, self.columns, self.depth = map(self._slot, (ROWS, COLUMNS, DEPTH))

    def batches(self) -> Register:
        total = self._slot(0)
        for loop in range(1, BATCH_LOOPS):
            total *= self._slot(loop)
        return total

    def operands(self, batch: Register | None = None) -> Operands:
        """Those of the first product by default."""
        counters: dict[int, Register] = {}
        if batch is not None:
            for loop in reversed(range(1, BATCH_LOOPS)):
                extent = self._slot(loop)
                counters[loop], batch = batch.binary("urem", extent), batch.binary("udiv", extent)
            counters[0] = batch

        def matrix(number: int, down: int, across: int | None) -> Matrix:
            first = LOOPS + number * (2 + LOOPS)
            offset = self._slot(first + 1)
            for loop, counter in counters.items():
                offset += counter * self._slot(first + 2 + loop)
            step = 1 if across is None else self._slot(first + 2 + across)
            return Matrix(self._slot(first) + offset * 4, self._slot(first + 2 + down), step)

        addend = matrix(3, ROWS, None)
        addend = addend.unless(addend.address.compare("eq", 0), no_addend(self.f))
        return Operands(
            matrix(0, ROWS, None), matrix(1, ROWS, DEPTH), matrix(2, DEPTH, COLUMNS), addend
        )

    def window(self) -> tuple[Register, Any, Any]:
        """Of a convolution: the stride between channels, and each `WindowAxis`, in registers."""
        slots = map(self._slot, itertools.count(LOOPS + 4 * (2 + LOOPS)))

        def axis() -> Any:
            return WindowAxis._make(itertools.islice(slots, len(WindowAxis._fields)))

        return next(slots), axis(), axis()

    def _slot(self, number: int) -> Register:
        pointer = self.f.emit(f"getelementptr i64, ptr %block, i64 {number}")
        return integer(self.f, self.f.emit(f"load i64, ptr {pointer}"))
