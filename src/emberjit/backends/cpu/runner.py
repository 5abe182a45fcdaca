"""Runs a batch of kernels in one native call.

Python packs each distinct address and scalar of the batch once, into `values`. A constant
`program` then says, for each kernel, where its code is and how to fill its argument block:

    kernels, the address of `team`'s word or 0 if the batch is too brief for threads,
    then for each kernel: code, ticks, slots, then for each slot: index into values, addend
"""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Sequence

from emberjit.backends.cpu import loader, team, threads
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.builtins import POSITIONAL, builtin
from emberjit.backends.cpu.instructions import FAILED_CHECK, FAILURE_SLOT
from emberjit.backends.cpu.target import host_target
from emberjit.ir.arrays import address_of
from emberjit.ir.loops import MAX_SLOTS, Address, Launch, Scalar
from emberjit.ir.nodes import Guard, Inline, Location, Operand, Step
from emberjit.ir.sizes import terms_of
from emberjit.ir.tensors import Tensor
from emberjit.ir.torch_private import PROFILER_FLAG, TENSOR_METHODS, named_range

NAME = "run_batch"
# Below this many instructions, handing over the GIL would cost more than others could gain.
BRIEF = 1 << 17

# `run_batch(program, values)` for Python. It owns the runner's address and a flag: free the GIL.
_ENTRY = """
define ptr @run_batch(ptr %own, ptr %arguments, i64 %count) nounwind {
  %settings = call ptr $PyBytes_AsString(ptr %own)
  %runner = load ptr, ptr %settings
  %flag_at = getelementptr i64, ptr %settings, i64 1
  %flag = load i64, ptr %flag_at
  %first = load ptr, ptr %arguments
  %second_at = getelementptr ptr, ptr %arguments, i64 1
  %second = load ptr, ptr %second_at
  %program = call ptr $PyBytes_AsString(ptr %first)
  %values = call ptr $PyBytes_AsString(ptr %second)
  %holds = icmp eq i64 %flag, 0
  br i1 %holds, label %holding, label %releasing
holding:
  %brief = call i32 %runner(ptr %program, ptr %values)
  br label %done
releasing:
  %thread = call ptr $PyEval_SaveThread()
  %long = call i32 %runner(ptr %program, ptr %values)
  call void $PyEval_RestoreThread(ptr %thread)
  br label %done
done:
  %status = phi i32 [%brief, %holding], [%long, %releasing]
  %starved = icmp slt i32 %status, 0
  br i1 %starved, label %raising, label %returning
raising:
  %nothing = call ptr $PyErr_NoMemory()
  ret ptr %nothing
returning:
  %wide = zext i32 %status to i64
  %passed = call ptr $PyLong_FromSsize_t(i64 %wide)
  ret ptr %passed
}
"""


class Program(bytes):
    """It keeps alive the libraries and counters whose addresses it holds.

    `parts` has each kernel's name and the range of its words.
    """

    owners: Sequence[object]
    parts: Sequence[tuple[str, int, int]]

    def __repr__(self) -> str:
        return f"<{struct.unpack_from('q', self)[0]} kernels>"


def emit_runner(module: Module) -> None:
    """`i32 run_batch(ptr program, ptr values)`, which is 1, or 0 after a failed check, or -1
    if a kernel found no memory."""
    team.emit_team(module)
    _emit_kernels(module)
    f = module.function(NAME, "i32", [("ptr", "%program"), ("ptr", "%values")])
    batch = f.alloca("i64", 3, 8)
    f.do(f"store ptr %program, ptr {batch}")
    f.do(f"store ptr %values, ptr {_at(f, batch, 1)}")
    loops = _word(f, "%program", 1, "ptr")
    f.if_else(
        f.emit(f"icmp eq ptr {loops}, null"),
        lambda: f.do(f"call void @kernels(ptr {batch})"),
        lambda: f.do(f"call void @{team.RUN}(ptr @kernels, ptr {batch}, ptr {loops})"),
    )
    f.ret(_word(f, batch, 2, "i32"))


def _emit_kernels(module: Module) -> None:
    """`%batch` has the program and the values, and a word for the status."""
    f = module.function("kernels", "void", [("ptr", "%batch")], internal=True)
    program, values = _word(f, "%batch", 0, "ptr"), _word(f, "%batch", 1, "ptr")
    block = _at(f, f.alloca("i64", MAX_SLOTS - FAILURE_SLOT), -FAILURE_SLOT)
    f.do(f"store i64 0, ptr {_at(f, block, FAILURE_SLOT)}")
    first = [("ptr", _at(f, program, 2)), ("i64", f.call("i64", "llvm.readcyclecounter", []))]
    with f.loop(0, _word(f, program, 0), carried=first) as kernels:
        entry, before = kernels.values
        with f.loop(0, _word(f, entry, 2), carried=[("ptr", _at(f, entry, 3))]) as slots:
            (pair,) = slots.values
            value = f.emit(f"add i64 {_word(f, values, _word(f, pair, 0))}, {_word(f, pair, 1)}")
            f.do(f"store i64 {value}, ptr {_at(f, block, slots.index)}")
            slots.carry(_at(f, pair, 2))
        f.do(f"call void {_word(f, entry, 0, 'ptr')}(ptr {block})")
        now, ticks = f.call("i64", "llvm.readcyclecounter", []), _word(f, entry, 1, "ptr")
        total = f.emit(f"add i64 {_word(f, ticks, 0)}, {f.emit(f'sub i64 {now}, {before}')}")
        f.do(f"store i64 {total}, ptr {ticks}")
        reason = _word(f, block, FAILURE_SLOT)
        with f.when(f.emit(f"icmp ne i64 {reason}, 0"), unlikely=True):
            is_check = f.emit(f"icmp eq i64 {reason}, {FAILED_CHECK}")
            status = f.emit(f"select i1 {is_check}, i32 0, i32 -1")
            f.do(f"store i32 {status}, ptr {_at(f, '%batch', 2)}")
            f.ret()
        kernels.carry(slots.results[0], now)
    f.do(f"store i32 1, ptr {_at(f, '%batch', 2)}")


def _at(f: Function, pointer: str, index: int | str) -> str:
    return f.emit(f"getelementptr i64, ptr {pointer}, i64 {index}")


def _word(f: Function, pointer: str, index: int | str, type_: str = "i64") -> str:
    return f.emit(f"load {type_}, ptr {_at(f, pointer, index)}, align 1")


def _as_sum(argument: Address | Scalar | int) -> tuple[Address | Scalar, int]:
    """What varies from call to call, and what the program adds to it."""
    if isinstance(argument, int):
        return Scalar(0, False), argument
    if isinstance(argument, Scalar):
        return argument, 0
    fixed = dict(terms_of(argument.offset)).get((), 0)
    return Address(argument.tensor, argument.offset - fixed), fixed


class Runner:
    def __init__(self) -> None:
        module = Module(host_target())
        emit_runner(module)
        library = loader.build(module.text(), module.target, team.symbols())
        threads.stand_in(library, library.address(team.SHARE))
        address = library.address(NAME)
        self._holding_gil, self._releasing_gil = (
            builtin(_ENTRY, NAME, POSITIONAL, struct.pack("Pq", address, flag)) for flag in (0, 1)
        )

    def _run_by_name(self, program: Program, values: bytes) -> bool:
        """One kernel at a time, each in a range of torch's profiler."""
        header = struct.pack("q", 1) + program[8:16]
        for name, start, end in program.parts:
            with named_range(f"emberjit::{name}"):
                if not self._releasing_gil(header + program[8 * start : 8 * end], values):
                    return False
        return True

    def step(
        self,
        launches: Sequence[Launch],
        code: Sequence[tuple[object, int]],
        location: Location | None,
    ) -> Step:
        """`code` has the library and the address of each launch's kernel.

        The step names the tensors themselves, not their addresses, so that they outlive the call.
        """
        is_brief = sum(BRIEF if one.work is None else one.work for one in launches) < BRIEF
        loops = array("Q", [0])
        owners: list[object] = [loops]
        parts = []
        sources: dict[Address | Scalar, int] = {}
        words = [len(launches), 0 if is_brief else loops.buffer_info()[0]]
        for launch, (library, address) in zip(launches, code):
            if len(launch.arguments) > MAX_SLOTS:
                raise ValueError(f"a kernel has {len(launch.arguments)} arguments")
            ticks = launch.ticks or array("Q", [0])
            owners += library, ticks
            parts.append((launch.name, len(words), len(words) + 3 + 2 * len(launch.arguments)))
            words += address, ticks.buffer_info()[0], len(launch.arguments)
            for argument in launch.arguments:
                source, addend = _as_sum(argument)
                words += sources.setdefault(source, len(sources)), addend
        program = Program(struct.pack(f"{len(words)}q", *words))
        program.owners, program.parts = owners, parts

        formats = "".join("d" if isinstance(s, Scalar) and s.is_float else "q" for s in sources)
        operands: list[Operand] = [struct.Struct(formats).pack, address_of, TENSOR_METHODS.data_ptr]

        def field(operand: Operand) -> str:
            operands.append(operand)
            return f"{{{len(operands) + 1}}}"

        def spelled(source: Address | Scalar) -> str:
            if isinstance(source, Scalar):
                return field(source.value)
            holder, offset = source
            if isinstance(holder, Tensor):
                # Not as a method, which would be looked for among the tensor's own attributes too.
                start = f"{{{3 if holder.array else 4}}}({field(holder)})"
            else:
                start = f"{field(holder)}.address"
            return start if offset == 0 else f"{start} + {field(offset)}"

        flags, flag = map(field, PROFILER_FLAG)
        entry = f"({field(self._run_by_name)} if {flags}[{flag}] else {{0}})"
        template = Inline(f"{entry}({{1}}, {{2}}({', '.join(map(spelled, sources))}))")
        run = self._holding_gil if is_brief else self._releasing_gil
        kind = Guard if any(launch.fallible for launch in launches) else Step
        arguments = run, program, *operands
        return kind(template, arguments, late=True, required=True, location=location)


@functools.cache
def runner() -> Runner:
    return Runner()
