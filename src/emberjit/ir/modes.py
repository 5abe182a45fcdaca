"""Reading and switching the modes that a segment tracks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from emberjit.ir.tensors import Modes
from emberjit.ir.torch_private import set_grad_enabled

AUTOCAST_DEVICES = ("cpu", "cuda")

Switch = tuple[Callable[..., Any], tuple[Any, ...]]


def current_modes() -> Modes:
    rows = tuple(
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in AUTOCAST_DEVICES
    )
    return Modes(torch.is_grad_enabled(), rows, torch.is_autocast_cache_enabled())


def switches(old: Modes, new: Modes) -> list[Switch]:
    """The calls that lead from one set of modes to another."""
    calls: list[Switch] = []
    if old.grad != new.grad:
        calls.append((set_grad_enabled, (new.grad,)))
    for (device, was_enabled, old_dtype), (_, enabled, dtype) in zip(old.autocast, new.autocast):
        if was_enabled != enabled:
            calls.append((torch.set_autocast_enabled, (device, enabled)))
        if old_dtype is not dtype:
            calls.append((torch.set_autocast_dtype, (device, dtype)))
    if old.autocast_cache != new.autocast_cache:
        calls.append((torch.set_autocast_cache_enabled, (new.autocast_cache,)))
    return calls


def set_modes(modes: Modes) -> None:
    for function, args in switches(current_modes(), modes):
        function(*args)
