"""The CPU back end, as the compiler sees it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from emberjit.backends.cpu import binary, leases, products
from emberjit.backends.cpu.cache import Compiled, KernelCache, cache_for
from emberjit.backends.cpu.registers import ELEMENTS
from emberjit.backends.cpu.runner import runner
from emberjit.backends.cpu.target import Target, host_target
from emberjit.compiler.tuning import Tuning
from emberjit.ir.arrays import allocation
from emberjit.ir.loops import AnyKernel, Launch
from emberjit.ir.nodes import Location, Step
from emberjit.ir.products import ProductKernel, ProductShape
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Call, Modes, Tensor
from emberjit.ir.torch_private import empty_strided_cpu


class Backend:
    """Compiles for `target`, by default this machine. LLVM is not loaded until a kernel is."""

    tuning = Tuning()

    def __init__(self, target: Target | None = None) -> None:
        self._target = target

    @property
    def _cache(self) -> KernelCache:
        return cache_for(self._target or host_target())

    def accepts(self, tensor: Tensor) -> bool:
        return tensor.plain and tensor.device.type == "cpu" and tensor.dtype in ELEMENTS

    def is_slow(self, operation: str, dtype: torch.dtype) -> bool:
        return binary.is_per_lane(operation, dtype, self._cache.target)

    def multiplies(self, shape: ProductShape, dtype: torch.dtype) -> bool:
        return products.beats_library(shape, dtype, self._cache.target)

    def prepare(self, kernels: Sequence[AnyKernel]) -> None:
        """Each kernel is compiled alone, when its launch is made."""

    def allocate(self, tensor: Tensor, modes: Modes) -> Call:
        if tensor.array:
            return allocation(tensor, modes)
        arguments = tensor.sizes, tensor.strides, tensor.dtype
        return Call(empty_strided_cpu, arguments, {}, modes, results=(tensor,), fallible=False)

    def lease(self, size: Size) -> Step:
        return Step(leases.lease, (size,), late=True, required=True)

    def release(self, arena: Step) -> Step:
        return Step(leases.release, (arena,), late=True, required=True)

    def launch(self, launches: Sequence[Launch], location: Location | None) -> Step:
        linked, code = [], []
        for launch in launches:
            own, *epilogues = parts = self._cache.get(_parts(launch.kernel))
            if isinstance(launch.kernel, ProductKernel):
                arguments = list(launch.arguments)
                for (slot, _), epilogue in zip(launch.kernel.epilogues, epilogues):
                    arguments[slot] = epilogue.address
                launch = launch._replace(arguments=tuple(arguments))
            linked.append(launch)
            code.append((parts, own.address))
        return runner().step(linked, code, location)


def _parts(kernel: AnyKernel) -> list[Compiled]:
    """What is compiled for a kernel: itself, and then a product's epilogues."""
    if not isinstance(kernel, ProductKernel):
        return [kernel]
    return [kernel._replace(epilogues=()), *(products.Epilogue(one) for _, one in kernel.epilogues)]
