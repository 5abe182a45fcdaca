"""The back end for one GPU, as the compiler sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from emberjit.backends.cuda import driver, nvrtc
from emberjit.backends.cuda.arithmetic import TYPES
from emberjit.backends.cuda.kernels import render
from emberjit.backends.cuda.launcher import Program, launch_step
from emberjit.backends.cuda.tuning import TUNING
from emberjit.ir import torch_private
from emberjit.ir.loops import AnyKernel, Kernel, Launch
from emberjit.ir.nodes import Location, Step
from emberjit.ir.products import ProductShape
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Call, Modes, Tensor


@functools.cache
def allocator(gpu: driver.Gpu) -> Callable[..., torch.Tensor]:
    """A function of sizes, strides and a dtype. The quick one knows only the current device."""

    def allocate(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=gpu.device)

    return torch_private.empty_strided_cuda if torch.cuda.device_count() == 1 else allocate


def is_allocation(call: Call) -> bool:
    made = call.results[0] if call.results else None
    return made is not None and call.function is allocator(driver.gpu(made.device.index))


@functools.cache
def _functions(gpu: driver.Gpu) -> dict[Kernel, int]:
    return {}


class Backend:
    """It serves one graph, in any number of plans. None of them can run before `link`."""

    tuning = TUNING

    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu = gpu
        self._programs: list[Program] = []

    def accepts(self, tensor: Tensor) -> bool:
        return tensor.plain and tensor.device == self.gpu.device and tensor.dtype in TYPES

    def is_slow(self, operation: str, dtype: torch.dtype) -> bool:
        return False

    def multiplies(self, shape: ProductShape, dtype: torch.dtype) -> bool:
        return False

    def prepare(self, kernels: Sequence[AnyKernel]) -> None:
        """That is left to `link`."""

    def allocate(self, tensor: Tensor, modes: Modes) -> Call:
        arguments = tensor.sizes, tensor.strides, tensor.dtype
        allocate = allocator(self.gpu)
        return Call(allocate, arguments, {}, modes, results=(tensor,), fallible=False)

    def lease(self, size: Size) -> Step:
        """From torch's allocator on every call, since that knows of streams and of captures."""
        return Step(allocator(self.gpu), ((size,), (1,), torch.uint8), late=True, required=True)

    def release(self, arena: Step) -> Step:
        """The arena is freed along with the variables of its function."""
        return Step(id, (arena,), late=True, required=True)

    def launch(self, launches: Sequence[Launch], location: Location | None) -> Step:
        """Never a guard: a failed check is an assertion on the device, as in eager."""
        step, program = launch_step(self.gpu, launches, location)
        self._programs.append(program)
        return step

    def link(self) -> None:
        """Compile the kernels that are new, as one module."""
        gpu, functions = self.gpu, _functions(self.gpu)
        wanted = {kernel: None for one in self._programs for kernel in one.kernels.values()}
        if new := [kernel for kernel in wanted if kernel not in functions]:
            module = gpu.load(nvrtc.compile_kernels(new, gpu.capability))
            functions.update({kernel: gpu.function(module, render(kernel).name) for kernel in new})
        while self._programs:
            self._programs.pop().link(functions)
