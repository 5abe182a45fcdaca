"""Compiles LLVM IR to object code, and loads object code into this process.

llvmlite takes a tenth of a second to import, so it is imported at first use.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from emberjit.backends import disk_cache
from emberjit.backends.cpu import threads
from emberjit.backends.cpu.target import Target, host_target

# What kernels call by name, and what LLVM calls for them where an instruction is missing. Half
# precision is converted inline, because the compiler's helper functions are not in every process.
_MATHEMATICS = ("sin", "cos", "pow", "atan2", "fmod", "fma", "floor", "ceil", "trunc", "rint")
_RUNTIME = ("malloc", "free", "memcpy", "memmove", "memset", "bzero", "__bzero", "__chkstk")

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class CompileError(RuntimeError):
    """LLVM rejected a module, or could not link its object code."""


def compile_object(text: str, target: Target) -> bytes:
    """Generate code at O2. No IR pass runs, and no arithmetic is contracted or regrouped."""
    with _lock, _llvm().create_context() as context, _parse(text, target, context) as module:
        return bytes(_machine(target).emit_object(module))


def assembly(text: str, target: Target) -> str:
    """The instructions that `compile_object` generates, for reading."""
    with _lock, _llvm().create_context() as context, _parse(text, target, context) as module:
        return str(_machine(target).emit_assembly(module))


class Library:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, engine: Any, tracker: Any) -> None:
        self._engine = engine
        self._tracker = tracker
        self._found: dict[str, Any] = {}

    def address(self, name: str) -> int:
        with _lock:
            if name not in self._found:
                try:
                    self._found[name] = self._engine.lookup(self._tracker.name, name)
                except RuntimeError as error:
                    raise CompileError(f"cannot link {name}: {error}") from None
            return int(self._found[name][name])


def build(text: str, target: Target, symbols: Mapping[str, int] | None = None) -> Library:
    """Load a module's code, which is compiled only if the disk cache lacks it.

    The text must hold no address of this process: it names those, and `symbols` gives them.
    """
    import llvmlite

    compiler = f"llvmlite {llvmlite.__version__}, LLVM {_llvm().llvm_version_info}"
    key = compiler, _triple(target), repr(_options(target)), text
    return load(disk_cache.cached(lambda: compile_object(text, target), *key), symbols)


def load(object_code: bytes, symbols: Mapping[str, int] | None = None) -> Library:
    """Load what `compile_object` made for a target that this machine can run."""
    with _lock:
        llvm = _llvm()
        linker = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name, address in {**_symbols(), **(symbols or {})}.items():
            if name.encode() in object_code:
                linker.import_symbol(name, address)
        try:
            # Each library has its own engine, since code is only unmapped along with its engine.
            host = host_target()
            engine = llvm.create_lljit_compiler(_machine(host), use_jit_link=not host.is_windows)
            return Library(engine, linker.link(engine, "kernels"))
        except RuntimeError as error:
            raise CompileError(f"cannot load object code: {error}") from None


def _parse(text: str, target: Target, context: Any) -> Any:
    layout = _machine(target).target_data
    header = f'target datalayout = "{layout}" target triple = "{_triple(target)}" '
    try:
        module = _llvm().parse_assembly(header + text, context)
    except RuntimeError as error:
        raise CompileError(f"invalid LLVM IR: {error}") from None
    try:
        module.verify()
    except RuntimeError as error:
        module.close()
        raise CompileError(f"invalid LLVM IR: {error}") from None
    return module


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _triple(target: Target) -> str:
    # llvmlite links ELF objects on Windows too. The calling convention stays that of Windows.
    return f"{target.triple}-elf" if target.is_windows else target.triple


@functools.cache
def _machine(target: Target) -> Any:
    if target.triple != host_target().triple:  # the other architectures take megabytes of memory
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    try:
        architecture = _llvm().Target.from_triple(_triple(target))
    except RuntimeError as error:
        raise CompileError(f"LLVM cannot generate code for {target.triple}: {error}") from None
    return architecture.create_target_machine(**_options(target))


def _options(target: Target) -> dict[str, object]:
    # JITLink keeps an object's sections together, so constants are reached relative to the code.
    # Windows has the older linker, which may scatter them, and needs absolute addresses.
    reloc, model = ("static", "large") if target.is_windows else ("pic", "small")
    return dict(cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel=model)


@functools.cache
def _symbols() -> dict[str, int]:
    """Addresses that a search of the process could miss, or find in the wrong C library."""
    names = ("ucrtbase", "ntdll") if sys.platform == "win32" else (None,)
    libraries = [ctypes.CDLL(name) for name in names]
    found = {threads.CELL_SYMBOL: threads.cell_address()}
    for name in (*_MATHEMATICS, *(f"{name}f" for name in _MATHEMATICS), *_RUNTIME):
        for library in libraries:
            if hasattr(library, name):
                found.setdefault(name, ctypes.cast(library[name], ctypes.c_void_p).value or 0)
    return found
