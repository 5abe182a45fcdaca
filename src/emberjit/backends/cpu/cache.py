"""Compiled kernels, found by their structure."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from emberjit.backends.cpu import loader, runner
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.emitter import emit_kernel
from emberjit.backends.cpu.products import emit_product
from emberjit.backends.cpu.target import Target
from emberjit.ir.loops import AnyKernel
from emberjit.ir.products import ProductKernel

CAPACITY = 2048  # kernels; a plan keeps its own alive after they leave the cache


class Code(NamedTuple):
    library: loader.Library
    address: int


def module_text(kernels: Sequence[AnyKernel], target: Target, *, with_runner: bool) -> str:
    """LLVM IR in which the kernels are named `kernel0`, `kernel1` and so on."""
    module = Module(target)
    for number, kernel in enumerate(kernels):
        if isinstance(kernel, ProductKernel):
            emit_product(module, f"kernel{number}", kernel)
        else:
            emit_kernel(module, f"kernel{number}", kernel)
    if with_runner:
        runner.emit_runner(module)
    return module.text()


class KernelCache:
    """It takes no lock: two threads may at worst compile one kernel twice."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._code: dict[AnyKernel, Code] = {}

    def get(self, kernels: Iterable[AnyKernel]) -> list[Code]:
        return [self._code.get(kernel) or self._load(kernel) for kernel in kernels]

    def _load(self, kernel: AnyKernel) -> Code:
        """Each kernel is a module of its own, so that any later program finds it on disk."""
        library = loader.build(module_text([kernel], self.target, with_runner=False), self.target)
        if len(self._code) >= CAPACITY:
            self._code = dict(list(self._code.items())[-CAPACITY // 2 :])
        code = self._code[kernel] = Code(library, library.address("kernel0"))
        return code


@functools.cache
def cache_for(target: Target) -> KernelCache:
    return KernelCache(target)
