"""GFLOP/s of single products, attention and convolutions: jitted, eager, and the machine's peak.

Each figure is the best of several rounds, in which all take turns, and includes the call's
overhead. Weights "from memory" are a different part of 256 MB at each call, as in a large model.
"""

import ctypes
import functools
import math
import time

import torch
import torch.nn.functional as F

import emberjit
from emberjit.backends.cpu import loader, threads
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.registers import Register, constant
from emberjit.backends.cpu.target import host_target

ROUNDS = 30
ROUND_SECONDS = 0.02
MEMORY = torch.randn(1 << 20).repeat(64)


def best_seconds(calls):
    """For each call. Each is given a number that none has had."""
    best, number = [math.inf] * len(calls), 0
    for _ in range(ROUNDS):
        for which, call in enumerate(calls):
            call(number - 1)
            first, start = number, time.perf_counter()
            while (spent := time.perf_counter() - start) < ROUND_SECONDS:
                call(number)
                number += 1
            best[which] = min(best[which], spent / (number - first))
    return best


def peak():
    """A call that makes independent multiply-adds on registers in every thread, and how many."""
    target, steps, parts = host_target(), 1 << 18, torch.get_num_threads()
    lanes, chains = target.vector_bytes // 4, target.vector_registers * 3 // 4
    module = Module(target)
    f = threads.range_function(module, "part")
    half = Register(f, torch.float32, lanes, constant(0.5, torch.float32, lanes))
    starts = [(half.type, half.like(chain).name) for chain in range(chains)]
    with f.loop(0, steps, carried=starts) as loop:
        loop.carry(*(half.named(one).multiply_add(half, half).name for one in loop.values))
    for result in loop.results:
        f.do(f"store volatile {half.type} {result}, ptr {f.alloca(half.type)}")
    threads.parallel_for(module.function("peak"), "part", 0, parts, 0, "null")
    library = loader.load(loader.compile_object(module.text(), target))
    run = ctypes.CFUNCTYPE(None)(library.address("peak"))
    run.library = library  # which must outlive it
    return (lambda _: run()), parts * steps * chains * lanes


def product(form, rows, columns, depth, from_memory=False):
    x = torch.randn(depth, rows).t() if form.startswith("x.T") else torch.randn(rows, depth)
    size = columns * depth
    parts = MEMORY[: len(MEMORY) // size * size if from_memory else size].split(size)
    is_transposed = form.endswith("w.T")
    weights = [w.view(columns, depth).t() if is_transposed else w.view(depth, -1) for w in parts]
    name = f"`{form}`, {rows} x {columns} x {depth}" + ", from memory" * from_memory
    return name, rows * size, lambda x, w: x @ w, [(x, w) for w in weights]


def attention(batch, heads, length, width, causal):
    args = [torch.randn(batch, length, heads, width).transpose(1, 2) for _ in range(3)]
    name = f"attention, {batch} x {heads} heads of {length} x {width}" + ", causal" * causal
    work = 2 * batch * heads * length * length * width
    return name, work, lambda *args: F.scaled_dot_product_attention(*args, is_causal=causal), [args]


def convolution(batch, channels, size):
    args = torch.randn(batch, channels, size, size), torch.randn(channels, channels, 3, 3)
    name = f"3 x 3 convolution, {batch} x {channels} channels of {size} x {size}"
    work = batch * size * size * args[1].numel()
    return name, work, lambda x, w: F.conv2d(x, w, padding=1), [args]


CASES = [
    (product, "x @ w.T", 1, 2048, 768, True),
    (product, "x @ w", 1, 2048, 768, True),
    (product, "x @ w.T", 16, 1536, 384, True),
    (product, "x @ w.T", 64, 3072, 768, True),
    (product, "x @ w", 64, 3072, 768, True),
    (product, "x @ w.T", 64, 64, 64),
    (product, "x @ w.T", 512, 512, 128),
    (product, "x @ w", 512, 128, 512),
    (product, "x.T @ g", 128, 512, 512),
    (product, "x @ w.T", 512, 2048, 768),
    (attention, 8, 4, 64, 32, True),
    (attention, 1, 12, 256, 64, False),
    (convolution, 1, 64, 56),
    (convolution, 1, 512, 7),
    (convolution, 16, 64, 32),
]


def call_with(function, inputs, number):
    return function(*inputs[number % len(inputs)])


def main():
    spin, spins = peak()
    calls, rows = [spin, lambda _: MEMORY.sum()], []
    for make, *sizes in CASES:
        name, work, function, inputs = make(*sizes)
        jitted = emberjit.jit(function, strict=True)
        for _ in range(3):
            torch.testing.assert_close(jitted(*inputs[0]), function(*inputs[0]), atol=1e-3, rtol=0)
        calls += (functools.partial(call_with, one, inputs) for one in (jitted, function))
        rows.append((name if emberjit.stats(jitted).kernels else f"{name} (left to torch)", work))
    spinning, reading, *seconds = best_seconds(calls)
    limit = 2e-9 * spins / spinning
    print(f"{torch.get_num_threads()} threads, peak {limit:.0f} GFLOP/s,", end=" ")
    print(f"torch's sum reads {MEMORY.nbytes / reading / 1e9:.0f} GB/s\n")
    print("| Operation | emberjit | eager | Share of peak |\n|---|---|---|---|")
    for (name, work), *pair in zip(rows, seconds[::2], seconds[1::2]):
        ours, theirs = (2e-9 * work / one for one in pair)
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / limit:.0%} |")


if __name__ == "__main__":
    main()
