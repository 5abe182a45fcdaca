"""The processors that tests compile for, besides the host."""

import functools

from emberjit.backends.cpu.target import AVX2, AVX512, SSE, Target, host_target


def _features(names: tuple[str, ...]) -> str:
    return ",".join(f"+{name}" for name in names)


FOREIGN_TARGETS = (
    Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16),
    Target("arm64-apple-macosx11.0.0", "apple-m1", "+neon", 16),
    Target("x86_64-pc-windows-msvc", "x86-64-v3", _features(AVX2), 32),
    Target("x86_64-unknown-linux-gnu", "x86-64-v4", _features(AVX512), 64),
)


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    """The host, then each older instruction set with narrower vectors that it also runs."""
    host = host_target()
    older = (
        Target(host.triple, "x86-64", _features(AVX2), 32),
        Target(host.triple, "x86-64", _features(SSE), 16),
    )
    return (host, *(target for target in older if target.vector_bytes < host.vector_bytes))
