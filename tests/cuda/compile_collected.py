"""Compile, with the real NVRTC, every kernel that a run of the tests planned for any device.

python tests/cuda/compile_collected.py FOLDER [--architectures 80,90]
"""

import argparse
import itertools
import os
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emberjit.backends import disk_cache
from emberjit.backends.cuda import nvrtc
from emberjit.backends.cuda.kernels import module_source, render
from emberjit.ir.loops import Kernel

BATCH = 24
_USAGE = re.compile(
    r"Function properties for (ember_\w+)\s+.*?(\d+) bytes spill stores.*\s+.*Used (\d+) registers"
)


def collected(folder):
    """By name. Products have no loops, and are cuBLAS's on a GPU."""
    kernels = set()
    for path in folder.glob("*.pickle"):
        with path.open("rb") as file:
            while file.peek(1):
                kernels.add(pickle.load(file))
    return {render(one).name: one for one in kernels if isinstance(one, Kernel)}


def usage(source, architecture):
    """For each kernel, the bytes that it spills and the registers that it takes."""
    options = *nvrtc.OPTIONS, f"--gpu-architecture=sm_{architecture}", "--ptxas-options=-v"
    key = f"log of nvrtc {nvrtc.version()}", *options, source
    log = disk_cache.cached(lambda: nvrtc.run(source, options)[1].encode(), *key).decode()
    return {name: (int(spilled), int(used)) for name, spilled, used in _USAGE.findall(log)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architectures", default="80,90")
    options, start = parser.parse_args(), time.monotonic()
    kernels = collected(options.folder)
    if not kernels:
        return f"no kernels were collected in {options.folder}: run `make test` first"
    if problem := nvrtc.unavailable():
        return problem
    names = sorted(kernels)
    batches = (names[first : first + BATCH] for first in range(0, len(names), BATCH))
    sources = [module_source(kernels[name] for name in batch) for batch in batches]
    for architecture in options.architectures.split(","):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            parts = pool.map(usage, sources, itertools.repeat(architecture))
            found = {name: used for part in parts for name, used in part.items()}
        if missing := kernels.keys() - found.keys():
            return f"sm_{architecture} has no code for {sorted(missing)}"
        spills = [spilled for spilled, _ in found.values() if spilled]
        registers = sorted(used for _, used in found.values())
        print(
            f"sm_{architecture}: {len(found)} kernels compiled, with a median of"
            f" {registers[len(registers) // 2]} registers and at most {registers[-1]};"
            f" {len(spills)} spill, at most {max(spills, default=0)} bytes"
            f" ({time.monotonic() - start:.0f} s so far)"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
