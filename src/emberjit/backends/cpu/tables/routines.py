"""Kernels that are written directly, as Python functions that emit their body.

    @routine
    def double(code: Code, numbers: Array) -> None:
        with code.each() as i:
            numbers[i] = numbers[i] * 2

    double(tensor, over=len(tensor), grain=4096)

A routine is compiled at its first call, for the dtypes and row widths of the tensors that it gets.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from emberjit.backends.cpu import loader, threads
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.registers import Register, register_type
from emberjit.backends.cpu.target import Target, host_target
from emberjit.ir.arrays import CPU

SERIAL = 1 << 62
"""The grain of a routine whose steps depend on each other."""
AHEAD = 24
"""How many steps before its use memory is prefetched."""

# A tensor's dtype and the elements in each of its rows, or None for an integer.
Kind = tuple[torch.dtype, int] | None
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@dataclass(frozen=True)
class Place:
    """An address, and the type of what is there."""

    address: Register
    dtype: torch.dtype = torch.int64
    lanes: int = 1

    @property
    def pointer(self) -> str:
        return self.address.function.emit(f"inttoptr {self.address.typed} to ptr")

    def get(self) -> Register:
        f, type_ = self.address.function, register_type(self.dtype, self.lanes)
        name = f.emit(f"load {type_}, ptr {self.pointer}, align {self.dtype.itemsize}")
        return Register(f, self.dtype, self.lanes, name)

    def set(self, value: Register | float) -> None:
        f = self.address.function
        typed = Register(f, self.dtype, self.lanes, "").like(value).typed
        f.do(f"store {typed}, ptr {self.pointer}, align {self.dtype.itemsize}")

    def stream(self, value: Register) -> None:
        """Store an aligned vector without reading its line. Only a `fence` shows it to others."""
        f = self.address.function
        f.module.declare("!1 = !{i32 1}")
        alignment = self.lanes * self.dtype.itemsize
        f.do(f"store {value.typed}, ptr {self.pointer}, align {alignment}, !nontemporal !1")

    def add_atomically(self, amount: Register | int) -> None:
        f = self.address.function
        typed = Register(f, self.dtype, 1, "").like(amount).typed
        f.emit(f"atomicrmw add ptr {self.pointer}, {typed} monotonic")

    def claim(self, value: Register) -> Register:
        """Replace a zero atomically, and say whether there was one."""
        f = self.address.function
        swap = f"cmpxchg ptr {self.pointer}, {value.type} 0, {value.typed} monotonic monotonic"
        done = f.emit(f"extractvalue {{ {value.type}, i1 }} {f.emit(swap)}, 1")
        return value.named(done, torch.bool)

    def prefetch(self) -> None:
        """Any address will do: a prefetch never faults."""
        hints = [("i32", "0"), ("i32", "3"), ("i32", "1")]
        self.address.function.call("void", "llvm.prefetch.p0", [("ptr", self.pointer), *hints])


@dataclass(frozen=True)
class Array:
    """A vector or matrix, as `length` rows of `width` elements."""

    start: Register
    length: Register
    dtype: torch.dtype
    width: int

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def at(self, row: Register, column: Register | int = 0, lanes: int = 1) -> Place:
        address = self.start + row * self.row_bytes + column * self.dtype.itemsize
        return Place(address, self.dtype, lanes)

    def holds(self, row: Register) -> Register:
        return row.compare("ult", self.length)

    def ahead_of(self, position: Register, steps: Register | int = AHEAD) -> Register:
        """The element some steps after one that exists, or else the last."""
        return self[(position + steps).intrinsic("smin", self.length - 1)]

    def __getitem__(self, row: Register) -> Register:
        return self.at(row).get()

    def __setitem__(self, row: Register, value: Register | int) -> None:
        self.at(row).set(value)


class Code:
    """The body of a routine, which one thread runs for the steps from `begin` to `end`."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.begin, self.end = self._named("%begin"), self._named("%end")
        self.arguments = self._address_of("%block")

    def _named(self, name: str) -> Register:
        return Register(self.function, torch.int64, 1, name)

    def _address_of(self, pointer: str) -> Register:
        return self._named(self.function.emit(f"ptrtoint ptr {pointer} to i64"))

    def number(self, value: Register | int) -> Register:
        return self.begin.like(value)

    def scratch(self, length: int) -> Array:
        """Integers on the stack."""
        start = self._address_of(self.function.alloca("i64", length))
        return Array(start, self.number(length), torch.int64, 1)

    def variable(self, first: Register | int) -> Place:
        value = self.number(first)
        place = Place(self._address_of(self.function.alloca(value.type)), value.dtype, value.lanes)
        place.set(value)
        return place

    def report(self, amount: Register) -> None:
        """Add to the routine's result."""
        Place(self.arguments).add_atomically(amount)

    def fence(self) -> None:
        self.function.do("fence seq_cst")

    def when(self, condition: Register, *, unlikely: bool = False) -> AbstractContextManager[None]:
        return self.function.when(condition.name, unlikely=unlikely)

    @contextmanager
    def loop(
        self, start: Register | int, stop: Register | int, step: int = 1
    ) -> Iterator[Register]:
        with self.function.loop(self.number(start).name, self.number(stop).name, step) as loop:
            yield self._named(loop.index)

    def each(self) -> AbstractContextManager[Register]:
        return self.loop(self.begin, self.end)

    @contextmanager
    def block(self) -> Iterator[Callable[[Register], None]]:
        """Gives a function that leaves the block if a condition holds."""
        f = self.function
        after = f.label("left")

        def leave_if(condition: Register) -> None:
            staying = f.label("stayed")
            f.branch(condition.name, after, staying)
            f.start(staying)

        yield leave_if
        f.start(after)


class Routine:
    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._compiled: dict[Hashable, tuple[Any, loader.Library]] = {}

    def __call__(
        self, *args: torch.Tensor | int, over: int, grain: int = SERIAL, **constants: Hashable
    ) -> int:
        """Run `over` steps, at least `grain` to a thread, and give the sum of what they report."""
        if not over:
            return 0
        words = [0]
        kinds: list[Kind] = []
        for arg in args:
            if isinstance(arg, int):
                words.append(arg)
                kinds.append(None)
            else:
                shape = arg.shape
                words += checked_address(arg), shape[0]
                kinds.append((arg.dtype, shape[1] if len(shape) > 1 else 1))
        key = (*kinds, *constants.items())
        compiled = self._compiled.get(key)
        if compiled is None:
            target = host_target()
            library = loader.build(self.text(kinds, constants, target), target)
            # Of two threads that compile at once, neither may unload the code that the other runs.
            compiled = self._compiled.setdefault(key, (_ENTRY(library.address("run")), library))
        block = (ctypes.c_int64 * len(words))(*words)
        compiled[0](block, over, grain)
        return int(block[0])

    def text(self, kinds: Sequence[Kind], constants: Mapping[str, Hashable], target: Target) -> str:
        module = Module(target)
        code = Code(threads.range_function(module, "part"))
        words = (
            Place(code.arguments + 8 * number).get() for number in range(1, 1 + 2 * len(kinds))
        )
        args = [Array(next(words), next(words), *kind) if kind else next(words) for kind in kinds]
        self._emit(code, *args, **constants)
        parameters = [("ptr", "%block"), ("i64", "%steps"), ("i64", "%grain")]
        entry = module.function("run", "void", parameters)
        threads.parallel_for(entry, "part", 0, "%steps", "%grain", "%block")
        return module.text()


routine = Routine


def checked_address(tensor: torch.Tensor, device: torch.device = CPU) -> int:
    """A wrapper subclass has no memory of its own, and a storage can be freed under its tensor."""
    address, size = tensor.data_ptr(), tensor.nbytes
    end = tensor.storage_offset() * tensor.itemsize + size
    is_there = not size or (address and end <= tensor.untyped_storage().nbytes())
    if not (is_there and tensor.device == device and tensor.is_contiguous()):
        raise RuntimeError(
            f"a table's kernels need contiguous memory on {device}, which this"
            f" {type(tensor).__name__} of shape {tuple(tensor.shape)} does not have"
        )
    return address
