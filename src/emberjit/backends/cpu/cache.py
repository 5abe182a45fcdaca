"""Compiled kernels, found by their structure."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from emberjit.backends.cpu import loader, runner
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.emitter import emit_kernel
from emberjit.backends.cpu.products import Epilogue, emit_epilogue, emit_product
from emberjit.backends.cpu.target import Target
from emberjit.ir.loops import AnyKernel
from emberjit.ir.products import ProductKernel

# A kernel stays loaded while a plan uses it, or while it is among the last few that were loaded.
SPARE = 64

Compiled: TypeAlias = AnyKernel | Epilogue


class Code(NamedTuple):
    library: loader.Library
    address: int


def module_text(kernels: Sequence[Compiled], target: Target, *, with_runner: bool) -> str:
    """LLVM IR in which the kernels are named `kernel0`, `kernel1` and so on."""
    module = Module(target)
    for number, kernel in enumerate(kernels):
        if isinstance(kernel, ProductKernel):
            emit_product(module, f"kernel{number}", kernel)
        elif isinstance(kernel, Epilogue):
            emit_epilogue(module, f"kernel{number}", kernel)
        else:
            emit_kernel(module, f"kernel{number}", kernel)
    if with_runner:
        runner.emit_runner(module)
    return module.text()


class KernelCache:
    """It takes no lock: two threads may at worst compile one kernel twice."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._loaded = weakref.WeakValueDictionary[Compiled, loader.Library]()
        self._latest = collections.deque[loader.Library](maxlen=SPARE)

    def get(self, kernels: Iterable[Compiled]) -> list[Code]:
        libraries = (self._loaded.get(kernel) or self._load(kernel) for kernel in kernels)
        return [Code(library, library.address("kernel0")) for library in libraries]

    def _load(self, kernel: Compiled) -> loader.Library:
        """Each kernel is a module of its own, so that any later program finds it on disk."""
        library = loader.build(module_text([kernel], self.target, with_runner=False), self.target)
        self._loaded[kernel] = library
        self._latest.append(library)
        return library


@functools.cache
def cache_for(target: Target) -> KernelCache:
    return KernelCache(target)
