"""`emberjit --version`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

from emberjit import bytecode
from emberjit.backends.cpu import threads
from emberjit.backends.cpu.target import host_target
from emberjit.backends.cuda import availability

# Those that decide which kernels are made.
_FEATURES = ("sse4.2", "avx2", "fma", "f16c", "avx512f", "avx512bf16", "neon")


def version_lines() -> Iterator[str]:
    yield f"emberjit {version('emberjit')}"
    unknown = "" if bytecode.is_supported() else " (unknown to emberjit: nothing is compiled)"
    yield f"{platform.python_implementation()} {platform.python_version()}{unknown}"
    yield f"torch {torch.__version__}, NumPy {version('numpy')}, llvmlite {version('llvmlite')}"
    target = host_target()
    features = " ".join(filter(target.has, _FEATURES))
    count = torch.get_num_threads() if threads.threads_reachable() else 1
    yield (
        f"CPU: {target.cpu} ({features}), {target.vector_bytes * 8}-bit vectors, "
        f"{count} thread{'s' * (count != 1)}"
    )
    yield f"CUDA: {availability.summary()}"
