"""Runs a kernel's loop on torch's own threads, through `torch_parallel_for` of its C interface.

Kernels find that function in a cell of this process rather than by its name. So their object code
holds no address and can be cached, and emptying the cell puts every loaded kernel on one thread.
Once `team` is loaded the cell has its stand-in, and torch's own function is in the next word.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

from emberjit.backends.cpu.builder import Function, Module

CELL_SYMBOL = "emberjit_parallel_for"

_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_cell = (ctypes.c_void_p * 2)()
_stand_ins: list[object] = []
_forked = False


def range_function(module: Module, name: str) -> Function:
    """Start a function that `parallel_for` can run. It takes `%begin`, `%end` and `%block`."""
    parameters = [("i64", "%begin"), ("i64", "%end"), ("ptr", "%block")]
    return module.function(name, "void", parameters, internal=True)


def parallel_for(
    function: Function, body: str, begin: str | int, end: str | int, grain: str | int, block: str
) -> None:
    """Emit a call of `void body(i64 begin, i64 end, ptr block)` on parts that cover the range.

    Each of torch's threads takes at most one part. A range no longer than `grain` is one part, run
    on the calling thread, and an empty range is none.
    """
    f = function
    f.module.declare(f"@{CELL_SYMBOL} = external global ptr")

    def threaded() -> None:
        arguments = f"i64 {begin}, i64 {end}, i64 {grain}, ptr @{body}, ptr {block}"
        f.emit(f"call i32 {entry}({arguments})")

    def serial() -> None:
        with f.when(f.emit(f"icmp sgt i64 {length}, 0")):
            f.do(f"call void @{body}(i64 {begin}, i64 {end}, ptr {block})")

    entry = f.emit(f"load ptr, ptr @{CELL_SYMBOL}")
    length = f.emit(f"sub i64 {end}, {begin}")
    reachable = f.emit(f"icmp ne ptr {entry}, null")
    long = f.emit(f"icmp sgt i64 {length}, {grain}")
    f.if_else(f.emit(f"and i1 {reachable}, {long}"), threaded, serial)


def torchs_own(f: Function) -> str:
    """`torch_parallel_for` itself, or null."""
    f.module.declare(f"@{CELL_SYMBOL} = external global ptr")
    return f.emit(f"load ptr, ptr {f.emit(f'getelementptr ptr, ptr @{CELL_SYMBOL}, i64 1')}")


def stand_in(library: object, address: int) -> None:
    """Have kernels call this function from now on. Its library is never unloaded."""
    _stand_ins.append(library)
    if threads_reachable():
        _cell[0] = address


def threads_reachable() -> bool:
    """False in a forked child and where torch lacks the function: kernels then use one thread."""
    return not _forked and _find_parallel_for() is not None


def cell_address() -> int:
    """What the loader binds `CELL_SYMBOL` to."""
    if not _forked and _cell[0] is None:
        _cell[0] = _cell[1] = _find_parallel_for()
    return ctypes.addressof(_cell)


@functools.cache
def _find_parallel_for() -> int | None:
    name = _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    # Wheels keep the library inside the package. Elsewhere the bare name finds the loaded copy.
    for path in Path(torch.__file__).parent / "lib" / name, name:
        try:
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


def _leave_threads() -> None:
    """OpenMP waits forever for workers that a fork did not copy."""
    global _forked
    _forked, _cell[0], _cell[1] = True, None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_threads)
