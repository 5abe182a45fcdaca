"""Kernels for the CPU, compiled by LLVM and run on torch's threads."""

from emberjit.backends.cpu.backend import Backend

__all__ = ["Backend"]
