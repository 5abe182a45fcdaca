"""A tracing JIT for PyTorch programs: `jit(f)` behaves exactly like `f`, and is faster."""

from emberjit.report import explain, stats
from emberjit.runtime.api import disable, jit, reset

__all__ = ["disable", "explain", "jit", "reset", "stats"]
