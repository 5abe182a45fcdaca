"""Runs CUDA C on the host, under a model of blocks, warps, barriers, shuffles and atomics.

It shows that a kernel's source computes the right thing in any order of threads, and that it stays
in bounds, aligned and free of races. It says nothing of NVRTC's code, or of speed. Elementary
functions are the C library's, and the few lines of PTX in the prelude are replaced by C.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from emberjit.backends import disk_cache

HERE = Path(__file__).parent
ASSERTED, FAULTED = 1, 2

_COMMON = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-U_FORTIFY_SOURCE"]
_RUNTIME = ["-O1"]
# With no library linked, the sanitizers' hooks are those of the runtime.
_KERNELS = [
    *("-O1", "-nostdlib", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    "-fsanitize=thread,alignment,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero",
    *("--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"),
    *("-fvisibility-inlines-hidden", "-fno-gnu-unique", "-Wl,-Bsymbolic", "-lm", "-lc"),
]
_ENTRY = re.compile(r"__global__ void __launch_bounds__\((\w+)\)\s+(\w+)\(")

_one_at_a_time = threading.Lock()
_seeds = itertools.count()


class DeviceAssertion(RuntimeError):
    """A kernel asserted."""


class Fault(AssertionError):
    """A kernel did what is undefined on a GPU."""


class Traffic(NamedTuple):
    """Bytes of the regions that a launch moved."""

    loaded: int
    stored: int


class _Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("entry", "block")),
        *((name, ctypes.c_long) for name in ("blocks", "threads")),
        ("regions", ctypes.c_void_p),
        *((name, ctypes.c_long) for name in ("region_count", "shared_start", "shared_stop")),
        *((name, ctypes.c_long) for name in ("seed", "outcome", *Traffic._fields)),
        ("message", ctypes.c_char * 256),
    ]


def _build(source: str, flags: list[str], mode: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")

        def make() -> bytes:
            command = ["g++", "-x", "c++", "-", *_COMMON, *flags, "-o", path]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return path.read_bytes()

        path.write_bytes(disk_cache.cached(make, "g++", *_COMMON, *flags, source))
        return ctypes.CDLL(str(path), mode)


@functools.cache
def _runtime() -> ctypes.CDLL:
    return _build((HERE / "shim.cpp").read_text(), _RUNTIME, ctypes.RTLD_GLOBAL)


class Module:
    """`names` are those of the source's kernels."""

    def __init__(self, source: str) -> None:
        found = _ENTRY.findall(source)
        self.names = [name for _, name in found]
        entries = "".join(
            f'extern "C" long enter_{name}(const void* a) {{ return shim_call({name}, a); }}'
            f'extern "C" int bound_{name}() {{ return {bound}; }}\n'
            for bound, name in found
        )
        _runtime()
        text = f"{(HERE / 'shim.h').read_text()}\n#line 1\n{source}\n{entries}"
        self._library = library = _build(text, _KERNELS, ctypes.RTLD_LOCAL)
        library.shim_shared_start.restype = library.shim_shared_stop.restype = ctypes.c_long

    def block_size(self, name) -> int:
        return self._library[f"enter_{name}"](None)

    def launch(self, name, blocks, threads, block, regions=None) -> Traffic:
        """`regions` has the address and the bytes of all the memory that the kernel may touch.

        With None, only shared memory is checked for bounds and races.
        """
        library, entry = self._library, self._library[f"enter_{name}"]
        if not (0 < blocks < 1 << 31 and threads % 32 == 0):
            raise Fault(f"{name} is launched with {blocks} blocks of {threads}")
        if not 0 < threads <= min(library[f"bound_{name}"](), 1024):
            raise Fault(f"{threads} threads exceed the bound of {name}")
        if len(block) < entry(None):
            raise Fault(f"{name} takes {entry(None)} bytes, not {len(block)}")
        words = [word for region in regions or () for word in region]
        table = (ctypes.c_long * (len(words) + 1))(*words)
        copy = ctypes.create_string_buffer(bytes(block))
        launch = _Launch(
            *(ctypes.cast(entry, ctypes.c_void_p), ctypes.addressof(copy), blocks, threads),
            *(None if regions is None else ctypes.addressof(table), len(words) // 2),
            *(library.shim_shared_start(), library.shim_shared_stop(), next(_seeds)),
        )
        with _one_at_a_time:
            _runtime().shim_launch(ctypes.byref(launch))
        if launch.outcome:
            kind = DeviceAssertion if launch.outcome == ASSERTED else Fault
            raise kind(f"{name}, {launch.message.decode()}")
        return Traffic(launch.loaded, launch.stored)
