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
        self.runner: runner.Runner | None = None
        self._code: dict[AnyKernel, Code] = {}

    def get(self, kernels: Iterable[AnyKernel]) -> list[Code]:
        """The code of each kernel. Those that are new are compiled as one module."""
        wanted = list(kernels)
        found = {kernel: self._code.get(kernel) for kernel in wanted}
        known = {kernel: code for kernel, code in found.items() if code is not None}
        if len(known) < len(found):
            known |= self._compile([kernel for kernel in found if kernel not in known])
        return [known[kernel] for kernel in wanted]

    def _compile(self, kernels: list[AnyKernel]) -> dict[AnyKernel, Code]:
        with_runner = self.runner is None
        text = module_text(kernels, self.target, with_runner=with_runner)
        library = loader.load(loader.compile_object(text, self.target))
        if with_runner:
            self.runner = runner.Runner(library, library.address(runner.NAME))
        made = {
            kernel: Code(library, library.address(f"kernel{number}"))
            for number, kernel in enumerate(kernels)
        }
        if len(self._code) + len(made) > CAPACITY:
            self._code = dict(list(self._code.items())[-CAPACITY // 2 :])
        self._code.update(made)
        return made


@functools.cache
def cache_for(target: Target) -> KernelCache:
    return KernelCache(target)
