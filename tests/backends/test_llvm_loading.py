"""The text builder, the loader and the calls onto torch's threads."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from targets import FOREIGN_TARGETS, runnable_targets

from emberjit.backends.cpu import threads
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.loader import CompileError, assembly, compile_object, load
from emberjit.backends.cpu.target import Target, host_target

UNARY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
VISITOR = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def loaded(module):
    return load(compile_object(module.text(), module.target))


def adder(amount):
    module = Module(host_target())
    f = module.function("add", "i64", [("i64", "%n")])
    f.ret(f.emit(f"add i64 %n, {amount}"))
    return loaded(module)


def splitter(target):
    """`split(count, grain, visitor)` calls the visitor with each part of the range."""
    module = Module(target)
    threads.range_function(module, "part").do("call void %block(i64 %begin, i64 %end)")
    f = module.function("split", "void", [("i64", "%n"), ("i64", "%grain"), ("ptr", "%visitor")])
    threads.parallel_for(f, "part", 0, "%n", "%grain", "%visitor")
    return module


def parts(library, count, grain):
    seen = []
    visitor = VISITOR(lambda begin, end: seen.append((begin, end, threading.get_ident())))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, VISITOR)
    signature(library.address("split"))(count, grain, visitor)
    return sorted(seen)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("target", runnable_targets(), ids=str)
def test_nested_loops_and_branches_carry_values(target):
    module = Module(target)
    f = module.function("total", "i64", [("i64", "%n")])
    with f.when(f.emit("icmp eq i64 %n, 99"), unlikely=True):
        f.ret("-1")
    with f.loop(0, "%n", 3, [("i64", "5")]) as outer:
        with f.loop(0, outer.index, carried=[("i64", outer.values[0])]) as inner:
            inner.carry(
                *f.if_else(
                    f.emit(f"trunc i64 {inner.index} to i1"),
                    lambda: [f.emit(f"add i64 {inner.values[0]}, {inner.index}")],
                    lambda: inner.values,
                    ["i64"],
                )
            )
        outer.carry(*inner.results)
    f.ret(f.emit(f"add i64 {outer.results[0]}, {outer.end}"))
    library = loaded(module)
    total = UNARY(library.address("total"))
    for n in -4, 0, 1, 9, 20:
        steps = range(0, n, 3)
        assert total(n) == 5 + sum(sum(range(1, i, 2)) for i in steps) + 3 * len(steps)
    assert total(99) == -1


def test_large_frames_and_memory_intrinsics_link():
    module = Module(host_target())
    f = module.function("last", "i64", [("i64", "%n")])
    buffer = f.alloca("i8", 20_000)
    arguments = [("ptr", buffer), ("i8", "7"), ("i64", "%n"), ("i1", "false")]
    f.call("void", "llvm.memset.p0.i64", arguments)
    byte = f.emit(f"load i8, ptr {f.emit(f'getelementptr i8, ptr {buffer}, i64 19999')}")
    f.ret(f.emit(f"zext i8 {byte} to i64"))
    library = loaded(module)
    assert UNARY(library.address("last"))(20_000) == 7


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_products_and_sums_are_not_contracted(target):
    module = Module(target)
    f = module.function("f", "float", [("float", "%a"), ("float", "%b")])
    f.ret(f.emit(f"fadd float {f.emit('fmul float %a, %b')}, %a"))
    text = assembly(module.text(), target)
    assert "mul" in text and "fmadd" not in text


def test_errors_name_their_cause():
    with pytest.raises(CompileError, match="undefined value '%missing'"):
        compile_object("define i64 @f() { ret i64 %missing }", host_target())
    with pytest.raises(CompileError, match="does not dominate"):
        text = "define i64 @f() { %a = add i64 %b, 1 %b = add i64 1, 1 ret i64 %a }"
        compile_object(text, host_target())
    with pytest.raises(CompileError, match="cannot generate code for abacus"):
        compile_object("", Target("abacus", "", "", 16))
    with pytest.raises(CompileError, match="cannot load object code"):
        load(b"not an object file")
    with pytest.raises(CompileError, match="subtract"):
        adder(1).address("subtract")


def test_threads_compile_and_load_at_once():
    def work(amount):
        library = adder(amount)
        return UNARY(library.address("add"))(100)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == list(range(100, 124))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
def test_code_is_freed_with_its_library():
    def executable(address):
        rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = ([int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1])
        return any(low <= address < high for low, high in spans)

    library = adder(1)
    address = library.address("add")
    assert executable(address)
    del library
    gc.collect()
    assert not executable(address)


def test_llvmlite_is_not_imported_until_it_is_needed():
    script = "import sys, emberjit.backends.cpu.loader; print('llvmlite' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_ranges_are_shared_among_torchs_threads(two_threads):
    library, here = loaded(splitter(host_target())), threading.get_ident()
    assert threads.threads_reachable()
    found = parts(library, 100, 10)
    assert [part[:2] for part in found] == [(0, 50), (50, 100)]
    assert found[0][2] != found[1][2]
    assert parts(library, 10, 10) == [(0, 10, here)]
    assert parts(library, 0, 10) == []
    torch.set_num_threads(1)
    assert parts(library, 100, 10) == [(0, 100, here)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_on_one_thread(two_threads):
    library = loaded(splitter(host_target()))
    assert len(parts(library, 100, 10)) == 2
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(20)
            libraries = library, loaded(splitter(host_target()))
            serial = all(len(parts(each, 100, 10)) == 1 for each in libraries)
            status = 0 if serial and not threads.threads_reachable() else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert len(parts(library, 100, 10)) == 2


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_thread_calls_compile_for_foreign_targets(target):
    assert threads.CELL_SYMBOL.encode() in compile_object(splitter(target).text(), target)
