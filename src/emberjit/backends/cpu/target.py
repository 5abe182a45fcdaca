"""The processors that kernels are compiled for."""

from __future__ import annotations

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`features` is in LLVM's form, `+avx2,-avx512f`, and spells out all that `has` is asked."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int

    def __str__(self) -> str:
        return f"{self.triple}-{self.vector_bytes * 8}"

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_float16(self) -> bool:
        """Whether instructions convert between float16 and float32."""
        return self.is_arm or self.has("f16c")

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16


@functools.cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


SSE = ("sse2", "ssse3", "sse4.1", "sse4.2")
AVX2 = (*SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
AVX512 = (*AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")


@functools.cache
def host_target() -> Target:
    """This machine, at its widest vectors."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    found = llvm.get_host_cpu_features()
    width = 16
    if all(found.get(name) for name in AVX512):
        width = 64
    elif all(found.get(name) for name in AVX2):
        width = 32
    return Target(triple, llvm.get_host_cpu_name(), found.flatten(), width)
