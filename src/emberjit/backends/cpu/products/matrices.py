"""Counts and matrices as values of LLVM IR, and functions that take them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import torch

from emberjit.backends.cpu import accesses
from emberjit.backends.cpu.accesses import Lanes, Spot, first_lanes
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.instructions import NO_MEMORY, fail
from emberjit.backends.cpu.registers import Register, splat
from emberjit.backends.cpu.target import Target

Count: TypeAlias = Register | int
"""An i64."""

LINE = 16  # floats in a cache line


def lanes_of(target: Target) -> int:
    return target.vector_bytes // 4


def integer(f: Function, value: Count | str) -> Register:
    return value if isinstance(value, Register) else Register(f, torch.int64, 1, str(value))


def least(x: Register, other: Count) -> Register:
    return x.intrinsic("smin", other)


def most(x: Register, other: Count) -> Register:
    return x.intrinsic("smax", other)


def quotient(total: Register, size: Count) -> Register:
    return total.binary("udiv", size)


def pieces(total: Register, size: Count) -> Register:
    """How many pieces of a size cover the total."""
    return quotient(total + size - 1, size)


def rounded_up(total: Register, multiple: Count) -> Register:
    return pieces(total, multiple) * multiple


def even_size(total: Register, limit: Count, multiple: Count) -> Register:
    """The size of the fewest, nearly equal pieces within a limit that is itself a multiple."""
    return rounded_up(pieces(total, pieces(total, limit)), multiple)


@contextmanager
def counting(f: Function, start: Count, stop: Count, step: Count = 1) -> Iterator[Register]:
    with f.loop(*(integer(f, bound).name for bound in (start, stop, step))) as loop:  # type: ignore[arg-type]
        yield integer(f, loop.index)


def spread(x: Register, lanes: int) -> Register:
    """A scalar in every lane."""
    return Register(x.function, x.dtype, lanes, splat(x.function, x.dtype, lanes, x.name))


def lane_numbers(f: Function, lanes: int) -> Register:
    return convert(Register(f, torch.int64, lanes, accesses.ramp(f, lanes, 1)), torch.int32)


def lanes_below(count: Register, lanes: int) -> str | None:
    """A mask. The count is not negative."""
    return first_lanes(count.function, lanes, least(count, lanes).name).mask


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


def pointer_to(address: Register) -> str:
    return address.function.emit(f"inttoptr {address.typed} to ptr")


def address_of(f: Function, pointer: str) -> Register:
    return integer(f, f.emit(f"ptrtoint ptr {pointer} to i64"))


def prefetch(address: Register, *, near: bool = False) -> None:
    """Into the first level of cache if `near`, else into the second."""
    hints = [("i32", "0"), ("i32", "3" if near else "2"), ("i32", "1")]
    address.function.call("void", "llvm.prefetch.p0", [("ptr", pointer_to(address)), *hints])


class Matrix(NamedTuple):
    """The address of a first element, and how many lie between rows and between columns.

    Elements are loaded as float32. A bool is a mask of attention: 0 if true, else minus infinity.
    """

    address: Register
    down: Count
    across: Count = 1
    dtype: torch.dtype = torch.float32

    @staticmethod
    def on_stack(f: Function, floats: int, down: Count, across: Count = 1) -> Matrix:
        return Matrix(address_of(f, f.alloca("float", floats)), down, across)

    def at(self, row: Count, column: Count) -> Matrix:
        """The part that starts at an element."""
        address, size = self.address, self.dtype.itemsize
        for count, stride in (row, self.down), (column, self.across):
            if isinstance(count, int) and isinstance(stride, int):
                address = address + size * count * stride if count * stride else address
            elif count != 0 and stride != 0:
                address += integer(address.function, count) * stride * size
        return self._replace(address=address)

    @property
    def flipped(self) -> Matrix:
        return self._replace(down=self.across, across=self.down)

    @property
    def has_adjacent_columns(self) -> Register:
        return integer(self.address.function, self.across).compare("eq", 1)

    def unless(self, condition: Register, other: Matrix) -> Matrix:
        f = self.address.function
        address, down, across = (
            integer(f, mine).replace(condition, theirs) for mine, theirs in zip(self[:3], other[:3])
        )
        return Matrix(address, down, across, self.dtype)

    def load(self, lanes: int, mask: str | None = None) -> Register:
        """Adjacent elements. Those that the mask leaves out are zero, or false."""
        f = self.address.function
        loaded = accesses.load(f, self.dtype, Lanes(lanes, mask), Spot(pointer_to(self.address), 1))
        if self.dtype is torch.bool:
            return zeros(f, lanes).like(-math.inf).replace(loaded, 0.0)
        return convert(loaded, torch.float32)

    def broadcast(self, lanes: int) -> Register:
        return spread(self.load(1), lanes)

    def store(self, value: Register, mask: str | None = None) -> None:
        accesses.store(value, Lanes(value.lanes, mask), Spot(pointer_to(self.address), 1))


def no_addend(f: Function) -> Matrix:
    """Zeros, as many as any tile is wide."""
    f.module.declare("@product.zeros = internal constant [64 x float] zeroinitializer, align 64")
    return Matrix(address_of(f, "@product.zeros"), 0, 0)


@contextmanager
def on_heap(floats: Register) -> Iterator[Register]:
    """The address of room that starts a cache line, without which the function returns.

    A thread's stack may be too small for it.
    """
    f, line = floats.function, 4 * LINE
    pointer = f.call("ptr", "malloc", [("i64", (floats * 4 + line).name)])
    address = address_of(f, pointer)
    with f.when(address.compare("eq", 0).name, unlikely=True):
        fail(f, NO_MEMORY)
        f.ret()
    yield (address + line) & -line
    f.call("void", "free", [("ptr", pointer)])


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
