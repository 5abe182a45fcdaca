"""A back end that plans as for a GPU and runs the CUDA kernels on the shim, over CPU tensors.

Any suite of tensor programs can go through it, with eager on the CPU as the reference:

    PYTHONPATH=tests:tests/cuda python -m hosted suites.opinfo --samples 1 --shard 1/8

With --as-if-large before the suite's name, its small tensors get the code of large ones: vectors,
tiles, passes that are not held, and reductions in chunks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import runpy
import struct
import sys
from unittest import mock

import shim

from emberjit.backends import cpu
from emberjit.backends.cuda import layout, tuning
from emberjit.backends.cuda.arithmetic import TYPES
from emberjit.backends.cuda.kernels import module_source, render
from emberjit.compiler import planner
from emberjit.ir.loops import Address, Scalar
from emberjit.ir.nodes import Guard, Step

MODULES: dict[str, shim.Module] = {}
"""By the name of each kernel that has been built."""
LAUNCHED: list[tuple[str, shim.Traffic]] = []

_waiting = {}
# Kernels are right for any number of blocks: all that are useful, and too few.
_most_blocks = itertools.cycle([1 << 30, 1 << 30, 3])


def _module(name):
    """Kernels that have been planned are built together, since g++ is slow to start."""
    if name not in MODULES:
        module = shim.Module(module_source(_waiting.values()))
        MODULES.update(dict.fromkeys(module.names, module))
        _waiting.clear()
    return MODULES[name]


def run(kernel, *arguments):
    """Arguments are numbers, and for addresses a tensor with an offset in bytes."""
    rendered, words, regions = render(kernel), [], set()
    if rendered.name not in MODULES:
        _waiting[rendered.name] = kernel
    for argument in arguments:
        if isinstance(argument, tuple):
            tensor, offset = argument
            storage = tensor.untyped_storage()
            regions.add((storage.data_ptr(), storage.nbytes()))
            argument = tensor.data_ptr() + offset
        words.append(argument)
    block = b"".join(struct.pack("d" if isinstance(w, float) else "q", w) for w in words)
    blocks = min(rendered.grid.blocks(words), next(_most_blocks))
    name = rendered.name
    traffic = _module(name).launch(name, blocks, rendered.threads, block, regions)
    LAUNCHED.append((name, traffic))


def _run_batch(launches, *blocks):
    """False after an assertion, upon which a segment gives eager's own error."""
    try:
        for launch, block in zip(launches, blocks):
            pairs = zip(launch.arguments, block)
            run(launch.kernel, *(float(v) if _is_float(one) else v for one, v in pairs))
    except shim.DeviceAssertion:
        return False
    return True


def _is_float(argument):
    return isinstance(argument, Scalar) and argument.is_float


def _operand(argument):
    if isinstance(argument, Address):
        return argument.tensor, argument.offset
    return argument.value if isinstance(argument, Scalar) else argument


class Backend:
    tuning = tuning.TUNING
    allocate = cpu.Backend.allocate

    def accepts(self, tensor):
        is_tensor = tensor.plain and not tensor.array
        return is_tensor and tensor.device.type == "cpu" and tensor.dtype in TYPES

    def is_slow(self, operation, dtype):
        return False

    def multiplies(self, shape, dtype):
        return False

    def prepare(self, kernels):
        named = ((render(kernel).name, kernel) for kernel in kernels)
        _waiting.update((name, kernel) for name, kernel in named if name not in MODULES)

    def launch(self, launches, location):
        blocks = [tuple(map(_operand, launch.arguments)) for launch in launches]
        kind = Guard if any(launch.fallible for launch in launches) else Step
        batch = functools.partial(_run_batch, launches)
        return kind(batch, tuple(blocks), late=True, required=True, location=location)


@contextlib.contextmanager
def without_arenas():
    """Each temporary is then a tensor of its own, whose bounds the shim knows."""
    with mock.patch.object(planner, "LARGEST", -1):
        yield


@contextlib.contextmanager
def on_the_shim():
    """Within it, `jit` compiles for the shim."""
    with without_arenas(), mock.patch("emberjit.runtime.api._backend", Backend):
        yield


@contextlib.contextmanager
def as_if_large():
    with (
        mock.patch.multiple(layout, BUSY=1, MAX_THREADS=2, TILE_PACKS=1, TILE_ROWS=2, REGISTERS=16),
        mock.patch.multiple(tuning, LONG_ROW=8, CHUNK=8, LONG_COLUMN=4, COLUMN_CHUNK=4),
        mock.patch("emberjit.compiler.tuning.SERIAL", 64),
    ):
        yield


def main():
    is_enlarged = sys.argv[1] == "--as-if-large"
    del sys.argv[: 1 + is_enlarged]
    try:
        with on_the_shim(), as_if_large() if is_enlarged else contextlib.nullcontext():
            runpy.run_module(sys.argv[0], run_name="__main__")
    finally:
        print(f"{len(MODULES)} kernels ran {len(LAUNCHED)} times on the shim")


if __name__ == "__main__":
    main()
