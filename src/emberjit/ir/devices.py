"""Which devices kernels run on, and the settings that steer torch's CUDA libraries."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

from emberjit.ir.torch_private import cuda_library_settings

# For each type of device but the CPU, its back end's test of one device. It may warn, once.
KERNEL_TESTS: dict[str, Callable[[torch.device], bool]] = {}


def has_kernels(device: torch.device) -> bool:
    test = KERNEL_TESTS.get(device.type)
    return device.type == "cpu" if test is None else test(device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read its bytes."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return not is_lazy and (tensor.is_cpu or has_kernels(tensor.device))


def has_cuda_settings(settings: Hashable) -> bool:
    return cuda_library_settings() == settings


def is_current_gpu(index: int) -> bool:
    return torch.cuda.current_device() == index
