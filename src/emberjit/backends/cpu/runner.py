"""Runs a batch of kernels in one native call.

Python packs each distinct address and scalar of the batch once, into `values`. A constant
`program` then says, for each kernel, where its code is and how to fill its argument block:

    kernels, then for each: code, slots, then for each slot: index into values, addend
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.builtins import POSITIONAL, builtin
from emberjit.backends.cpu.instructions import FAILED_CHECK, FAILURE_SLOT
from emberjit.ir.arrays import address_of
from emberjit.ir.loops import MAX_SLOTS, Address, Launch, Scalar
from emberjit.ir.nodes import Guard, Inline, Location, Node, Step
from emberjit.ir.tensors import Tensor
from emberjit.ir.torch_private import TENSOR_METHODS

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
    """It keeps alive the libraries whose addresses it holds."""

    libraries: Sequence[object]

    def __repr__(self) -> str:
        return f"<{struct.unpack_from('q', self)[0]} kernels>"


def emit_runner(module: Module) -> None:
    """`i32 run_batch(ptr program, ptr values)`, which is 1, or 0 after a failed check, or -1
    if a kernel found no memory."""
    f = module.function(NAME, "i32", [("ptr", "%program"), ("ptr", "%values")])

    def at(pointer: str, index: int | str) -> str:
        return f.emit(f"getelementptr i64, ptr {pointer}, i64 {index}")

    def word(pointer: str, index: int | str, type_: str = "i64") -> str:
        return f.emit(f"load {type_}, ptr {at(pointer, index)}, align 1")

    block = at(f.alloca("i64", MAX_SLOTS - FAILURE_SLOT, 8), -FAILURE_SLOT)
    f.do(f"store i64 0, ptr {at(block, FAILURE_SLOT)}")
    with f.loop(0, word("%program", 0), carried=[("ptr", at("%program", 1))]) as kernels:
        (entry,) = kernels.values
        with f.loop(0, word(entry, 1), carried=[("ptr", at(entry, 2))]) as slots:
            (pair,) = slots.values
            value = f.emit(f"add i64 {word('%values', word(pair, 0))}, {word(pair, 1)}")
            f.do(f"store i64 {value}, ptr {at(block, slots.index)}")
            slots.carry(at(pair, 2))
        f.do(f"call void {word(entry, 0, 'ptr')}(ptr {block})")
        reason = word(block, FAILURE_SLOT)
        with f.when(f.emit(f"icmp ne i64 {reason}, 0"), unlikely=True):
            is_check = f.emit(f"icmp eq i64 {reason}, {FAILED_CHECK}")
            f.ret(f.emit(f"select i1 {is_check}, i32 0, i32 -1"))
        kernels.carry(slots.results[0])
    f.ret("1")


def _as_sum(argument: Address | Scalar | int) -> tuple[Node | Scalar, int]:
    """What varies from call to call, and what the program adds to it."""
    if isinstance(argument, int):
        return Scalar(0, False), argument
    return argument if isinstance(argument, Address) else (argument, 0)


class Runner:
    def __init__(self, library: object, address: int) -> None:
        self._library = library
        self._holding_gil, self._releasing_gil = (
            builtin(_ENTRY, NAME, POSITIONAL, struct.pack("Pq", address, flag)) for flag in (0, 1)
        )

    def step(
        self,
        launches: Sequence[Launch],
        code: Sequence[tuple[object, int]],
        location: Location | None,
    ) -> Step:
        """`code` has the library and the address of each launch's kernel.

        The step names the tensors themselves, not their addresses, so that they outlive the call.
        """
        sources: dict[Node | Scalar, int] = {}
        words = [len(launches)]
        for launch, (_, address) in zip(launches, code):
            if len(launch.arguments) > MAX_SLOTS:
                raise ValueError(f"a kernel has {len(launch.arguments)} arguments")
            words += address, len(launch.arguments)
            for argument in launch.arguments:
                source, addend = _as_sum(argument)
                words += sources.setdefault(source, len(sources)), addend
        program = Program(struct.pack(f"{len(words)}q", *words))
        program.libraries = [self._library, *(library for library, _ in code)]

        formats, fields, operands = "", [], []
        for number, source in enumerate(sources, start=3):
            if isinstance(source, Scalar):
                formats += "d" if source.is_float else "q"
                fields.append(f"{{{number}}}")
                operands.append(source.value)
            elif isinstance(source, Tensor):
                # Not as a method, which would be looked for among the tensor's own attributes too.
                formats += "q"
                fields.append(f"{{{len(sources) + (3 if source.array else 4)}}}({{{number}}})")
                operands.append(source)
            else:
                formats += "q"
                fields.append(f"{{{number}}}.address")
                operands.append(source)
        is_brief = sum(BRIEF if one.work is None else one.work for one in launches) < BRIEF
        run = self._holding_gil if is_brief else self._releasing_gil
        kind = Guard if any(launch.fallible for launch in launches) else Step
        template = Inline(f"{{0}}({{1}}, {{2}}({', '.join(fields)}))")
        addresses = address_of, TENSOR_METHODS.data_ptr
        arguments = run, program, struct.Struct(formats).pack, *operands, *addresses
        return kind(template, arguments, late=True, required=True, location=location)
