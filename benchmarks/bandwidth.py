"""The `fusion` programs against the memory bandwidth of this machine.

    python benchmarks/bandwidth.py

A program's traffic is the size of its inputs and its result: the least that any code must move. Its
limit is the time of a plain loop that moves as much, on the same threads, with as many inputs taken
in turn so that the caches help both alike. The two take turns; figures are medians over rounds.
"""

import ctypes
import os
import subprocess
import sys
import time
from statistics import median

import torch
from run import STEADY_HEAP
from workloads import WORKLOADS

import emberjit
from emberjit.backends.cpu import loader, threads
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.target import host_target

ROUNDS = 15
LINE = 64


def plain_loop(reads, writes):
    """A function of tensors of one size, which adds up the first ones and may store the sums."""
    module = Module(host_target())
    f = threads.range_function(module, "part")
    slots = (f.emit(f"getelementptr ptr, ptr %block, i64 {k}") for k in range(reads + 1))
    *sources, target = (f.emit(f"load ptr, ptr {slot}") for slot in slots)
    line = f"<{LINE // 4} x i32>"
    with f.loop("%begin", "%end", carried=[(line, "zeroinitializer")]) as loop:
        (total,) = loop.values
        for source in sources:
            place = f.emit(f"getelementptr {line}, ptr {source}, i64 {loop.index}")
            total = f.emit(f"add {line} {total}, {f.emit(f'load {line}, ptr {place}')}")
        if writes:
            place = f.emit(f"getelementptr {line}, ptr {target}, i64 {loop.index}")
            f.do(f"store {line} {total}, ptr {place}")
        loop.carry(total)
    f.do(f"store {line} {loop.results[0]}, ptr {target}")
    entry = module.function("move", "void", [("ptr", "%block"), ("i64", "%lines")])
    threads.parallel_for(entry, "part", 0, "%lines", 1, "%block")
    library = loader.build(module.text(), module.target)

    def move(*tensors):
        block = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("move"))(
            block, tensors[0].nbytes // LINE
        )

    return move


def with_its_limit(build):
    """A program's step, a step of the plain loop, and the bytes that either moves."""
    calls = []

    def jit(function):
        compiled = emberjit.jit(function)
        return lambda *args: compiled(*args) if len(calls) == 4 else calls.append(args)

    step = build(jit, "cpu")
    result = [step(i) for i in range(8)][-1]
    size = max(tensor.nbytes for tensor in (*calls[0], result))
    calls = [[tensor for tensor in args if tensor.nbytes == size] for args in calls]
    writes = result.nbytes == size
    move, target = plain_loop(len(calls[0]), writes), torch.empty(size, dtype=torch.uint8)
    return step, lambda i: move(*calls[i % 4], target), size * (len(calls[0]) + writes)


def timed(step):
    for _ in range(2):
        start = time.perf_counter()
        for i in range(4):
            step(i)
    return (time.perf_counter() - start) / 4


def measure(programs):
    print(f"{'':15}{'MB':>7}{'GB/s':>7}{'plain':>7}{'share':>7}")
    for name, (*steps, size) in programs.items():
        ours, plain = map(median, zip(*([timed(step) for step in steps] for _ in range(ROUNDS))))
        rates = (f"{size / seconds / 1e9:7.0f}" for seconds in (ours, plain))
        print(f"{name:15}{size / 1e6:7.0f}", *rates, f"{plain / ours:7.0%}", sep="")


def main():
    if not STEADY_HEAP.items() <= os.environ.items():
        sys.exit(
            subprocess.run([sys.executable, __file__], env=os.environ | STEADY_HEAP).returncode
        )
    fusion = {name: build for name, build in WORKLOADS.items() if build.group == "fusion"}
    programs = {name: with_its_limit(build) for name, build in fusion.items()}
    large, move = torch.ones(1 << 28, dtype=torch.uint8), plain_loop(1, False)
    spare = torch.empty(LINE, dtype=torch.uint8)
    measure(programs)
    seconds = min(timed(lambda i: move(large, spare)) for _ in range(2))
    print(f"A plain read of {large.nbytes >> 20} MiB: {large.nbytes / seconds / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
