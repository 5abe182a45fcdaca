"""Whether kernels can run on a GPU. If not, torch's own calls do, after one warning."""

from __future__ import annotations

import functools

import torch

from emberjit.backends.cuda import driver, nvrtc
from emberjit.ir.notices import warn_once
from emberjit.ir.torch_private import is_in_bad_fork


def has_kernels(device: torch.device) -> bool:
    """In a forked child torch refuses the GPU itself, in better words than the driver's."""
    return not is_in_bad_fork() and _is_usable(device.index)


def summary() -> str:
    """In a line, what was found or is lacking."""
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if (obstacle := _obstacle(0)) is not None:
        return f"unfused: {obstacle}"
    compiler = ".".join(map(str, nvrtc.version()))
    name = torch.cuda.get_device_name(0)
    return f"{name}, NVRTC {compiler}, driver for {_spelled(driver.version())}"


def _spelled(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


@functools.cache
def _is_usable(index: int) -> bool:
    obstacle = _obstacle(index)
    if obstacle is not None:
        warn_once(f"emberjit runs CUDA tensors unfused, with eager's results: {obstacle}")
    return obstacle is None


def _obstacle(index: int) -> str | None:
    if torch.version.hip:
        return "it has no kernels for ROCm"
    try:
        if (missing := nvrtc.unavailable()) is not None:
            return missing
        found = driver.version()
        needed = max(driver.OLDEST, nvrtc.version()[0] * 1000)
        if found < needed:
            return (
                f"the NVIDIA driver is for {_spelled(found)}; update it to one for "
                f"{_spelled(needed)}, or install the cuda-bindings that go with torch's build"
            )
        nvrtc.architecture(driver.gpu(index).capability)
    except Exception as error:  # a broken installation can raise anything
        return str(error) or repr(error)
    return None
