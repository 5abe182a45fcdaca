"""Launches a batch of kernels in one native call, whatever their sizes are this time.

Python packs the stream and each distinct address and scalar of the batch once, into `values`. A
`Program` says how to make each kernel's argument block and grid from those:

    context, kernels, then for each kernel:
        function, threads, constant factor of its work, work per block, most blocks, slots, factors,
        for each slot: two indices into values and an addend, of which it is the sum
        for each factor: a slot, and what to divide it by, rounding up
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence

from emberjit.backends.cpu.builtins import POSITIONAL, builtin
from emberjit.backends.cuda import driver
from emberjit.backends.cuda.kernels import render
from emberjit.ir.loops import MAX_SLOTS, Address, Argument, Kernel, Launch, Scalar
from emberjit.ir.nodes import Inline, Location, Node, Step
from emberjit.ir.torch_private import PROFILER_FLAG, TENSOR_METHODS, current_raw_stream, named_range

_DRIVER_FUNCTIONS = "cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"
_ZERO = Scalar(0, False)
_STREAM = 0  # its index into the values

# `launch(program, values)` for Python, which gives the driver's status. It owns the addresses of
# `_DRIVER_FUNCTIONS`. A launch blocks when the stream's queue is full, so the GIL is let go.
_SOURCE = f"""
define ptr @launch(ptr %own, ptr %arguments, i64 %count) nounwind {{
entry:
  %block = alloca i64, i32 {MAX_SLOTS}, align 16
  %parameters = alloca ptr
  %popped = alloca ptr
  store ptr %block, ptr %parameters
  %functions = call ptr $PyBytes_AsString(ptr %own)
  %three = load [3 x ptr], ptr %functions
  %push = extractvalue [3 x ptr] %three, 0
  %launch = extractvalue [3 x ptr] %three, 1
  %pop = extractvalue [3 x ptr] %three, 2
  %given = load [2 x ptr], ptr %arguments
  %first = extractvalue [2 x ptr] %given, 0
  %second = extractvalue [2 x ptr] %given, 1
  %program = call ptr $PyByteArray_AsString(ptr %first)
  %values = call ptr $PyBytes_AsString(ptr %second)
  %stream = load ptr, ptr %values
  %opening = load {{ptr, i64}}, ptr %program
  %context = extractvalue {{ptr, i64}} %opening, 0
  %kernels = extractvalue {{ptr, i64}} %opening, 1
  %start = getelementptr i64, ptr %program, i64 2
  %thread = call ptr $PyEval_SaveThread()
  %pushed = call i32 %push(ptr %context)
  %is_pushed = icmp eq i32 %pushed, 0
  br i1 %is_pushed, label %kernel, label %done

kernel:
  %left = phi i64 [%kernels, %entry], [%fewer, %launching]
  %header_at = phi ptr [%start, %entry], [%factor_at, %launching]
  %header = load [7 x i64], ptr %header_at
  %function = extractvalue [7 x i64] %header, 0
  %threads = extractvalue [7 x i64] %header, 1
  %constant = extractvalue [7 x i64] %header, 2
  %per_block = extractvalue [7 x i64] %header, 3
  %most = extractvalue [7 x i64] %header, 4
  %slots = extractvalue [7 x i64] %header, 5
  %factors = extractvalue [7 x i64] %header, 6
  %first_slot = getelementptr i64, ptr %header_at, i64 7
  br label %slot

slot:
  %number = phi i64 [0, %kernel], [%next_number, %filling]
  %slot_at = phi ptr [%first_slot, %kernel], [%next_slot, %filling]
  %has_slot = icmp slt i64 %number, %slots
  br i1 %has_slot, label %filling, label %factor
filling:
  %parts = load [3 x i64], ptr %slot_at
  %base_index = extractvalue [3 x i64] %parts, 0
  %offset_index = extractvalue [3 x i64] %parts, 1
  %addend = extractvalue [3 x i64] %parts, 2
  %base_at = getelementptr i64, ptr %values, i64 %base_index
  %offset_at = getelementptr i64, ptr %values, i64 %offset_index
  %base = load i64, ptr %base_at
  %offset = load i64, ptr %offset_at
  %varying = add i64 %base, %offset
  %word = add i64 %varying, %addend
  %word_at = getelementptr i64, ptr %block, i64 %number
  store i64 %word, ptr %word_at
  %next_number = add i64 %number, 1
  %next_slot = getelementptr i64, ptr %slot_at, i64 3
  br label %slot

factor:
  %waiting = phi i64 [%factors, %slot], [%still_waiting, %multiplying]
  %work = phi i64 [%constant, %slot], [%more_work, %multiplying]
  %factor_at = phi ptr [%slot_at, %slot], [%next_factor, %multiplying]
  %has_factor = icmp sgt i64 %waiting, 0
  br i1 %has_factor, label %multiplying, label %launching
multiplying:
  %pair = load [2 x i64], ptr %factor_at
  %extent_index = extractvalue [2 x i64] %pair, 0
  %divisor = extractvalue [2 x i64] %pair, 1
  %extent_at = getelementptr i64, ptr %block, i64 %extent_index
  %extent = load i64, ptr %extent_at
  %padded = add i64 %extent, %divisor
  %rounding = sub i64 %padded, 1
  %pieces = sdiv i64 %rounding, %divisor
  %more_work = mul i64 %work, %pieces
  %still_waiting = sub i64 %waiting, 1
  %next_factor = getelementptr i64, ptr %factor_at, i64 2
  br label %factor

launching:
  %last = sub i64 %work, 1
  %whole = sdiv i64 %last, %per_block
  %needed = add i64 %whole, 1
  %is_few = icmp slt i64 %needed, 1
  %some = select i1 %is_few, i64 1, i64 %needed
  %is_many = icmp sgt i64 %some, %most
  %blocks = select i1 %is_many, i64 %most, i64 %some
  %x = trunc i64 %blocks to i32
  %width = trunc i64 %threads to i32
  %handle = inttoptr i64 %function to ptr
  %launched = call i32 %launch(ptr %handle, i32 %x, i32 1, i32 1, i32 %width, i32 1, i32 1, i32 0,
                               ptr %stream, ptr %parameters, ptr null)
  %fewer = sub i64 %left, 1
  %is_launched = icmp eq i32 %launched, 0
  %has_more = icmp sgt i64 %fewer, 0
  %goes_on = and i1 %is_launched, %has_more
  br i1 %goes_on, label %kernel, label %popping

popping:
  %ignored = call i32 %pop(ptr %popped)
  br label %done
done:
  %status = phi i32 [%pushed, %entry], [%launched, %popping]
  call void $PyEval_RestoreThread(ptr %thread)
  %wide = zext i32 %status to i64
  %result = call ptr $PyLong_FromSsize_t(i64 %wide)
  ret ptr %result
}}
"""


@functools.cache
def _native_loop() -> Callable[[bytearray, bytes], int]:
    addresses = struct.pack("3P", *map(driver.address_of, _DRIVER_FUNCTIONS))
    return builtin(_SOURCE, "launch", POSITIONAL, addresses)


class Program(bytearray):
    """It cannot run until it is linked, so that a whole segment's kernels compile together."""

    kernels: dict[int, Kernel]  # by the position of the word for each one's function
    names: list[str]

    def link(self, functions: Mapping[Kernel, int]) -> None:
        for position, kernel in self.kernels.items():
            struct.pack_into("P", self, 8 * position, functions[kernel])

    def __repr__(self) -> str:
        return f"<{len(self.kernels)} CUDA kernels>"


def _launch_by_name(program: Program, values: bytes) -> int:
    """One kernel at a time, each in a range of torch's profiler."""
    starts = [8 * position for position in program.kernels]
    for name, start, end in zip(program.names, starts, [*starts[1:], len(program)]):
        one = program[:8] + struct.pack("q", 1) + program[start:end]
        with named_range(f"emberjit::{name}"):
            if status := _native_loop()(one, values):
                return status
    return 0


def _as_sum(argument: Address | Scalar | int) -> tuple[Node | Scalar, Scalar, int]:
    if isinstance(argument, int):
        return _ZERO, _ZERO, argument
    if isinstance(argument, Scalar):
        return argument, _ZERO, 0
    if isinstance(argument.offset, int):
        return argument.tensor, _ZERO, argument.offset
    return argument.tensor, Scalar(argument.offset, False), 0


def launch_step(
    gpu: driver.Gpu, launches: Sequence[Launch], location: Location | None
) -> tuple[Step, Program]:
    """The step names the tensors themselves, not their addresses, so that they outlive the call."""
    sources: dict[Node | Scalar, int] = {}
    words, kernels = [int(gpu.context), len(launches)], dict[int, Kernel]()
    for launch in launches:
        assert isinstance(launch.kernel, Kernel)
        if len(launch.arguments) > MAX_SLOTS:
            raise ValueError(f"a kernel has {len(launch.arguments)} arguments")
        rendered, kernels[len(words)] = render(launch.kernel), launch.kernel
        grid = rendered.grid
        varying = [(n.slot, by) for n, by in grid.factors if isinstance(n, Argument)]
        constant = math.prod(-(-n // by) for n, by in grid.factors if isinstance(n, int))
        words += 0, rendered.threads, constant, grid.per_block, grid.most
        words += len(launch.arguments), len(varying)
        for *parts, addend in map(_as_sum, launch.arguments):
            words += (sources.setdefault(part, _STREAM + 1 + len(sources)) for part in parts)
            words.append(addend)
        words += (word for factor in varying for word in factor)
    program = Program(struct.pack(f"{len(words)}q", *words))
    program.kernels, program.names = kernels, [launch.name for launch in launches]

    layout = "P" + "".join("d" if isinstance(s, Scalar) and s.is_float else "q" for s in sources)
    operands: list[object] = []

    def field(operand: object) -> str:
        operands.append(operand)
        return f"{{{len(operands) - 1}}}"

    address, pack = field(TENSOR_METHODS.data_ptr), field(struct.Struct(layout).pack)
    values = [f"{field(current_raw_stream)}({gpu.index})"]
    values += (
        field(s.value) if isinstance(s, Scalar) else f"{address}({field(s)})" for s in sources
    )
    flags, flag = map(field, PROFILER_FLAG)
    entry = f"({field(_launch_by_name)} if {flags}[{flag}] else {field(_native_loop())})"
    text = f"{field(driver.check)}({entry}({field(program)}, {pack}({', '.join(values)})))"
    step = Step(Inline(text), tuple(operands), late=True, required=True, location=location)
    return step, program
