"""torch's native code that calls back into Python, written again so that it can be inlined."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch

from emberjit.bytecode.primitives import natively
from emberjit.interpreter.twins.table import StandIn, twin_of
from emberjit.ir.torch_private import (
    ALL_DISABLED,
    DEVICE_MODE,
    DISABLED_OVERRIDE,
    SUBCLASSES_DISABLED,
    DisableOverrides,
    DisableSubclassOverrides,
    is_function_mode_enabled,
    override_level,
    pop_function_mode,
    push_function_mode,
    set_override_level,
)
from emberjit.recorder.tensors.contexts import attach, is_final, switch_grad
from emberjit.recorder.tensors.probes import refusal

HIDDEN_FRAMES = True
_DEVICE_MODULE, _DEVICE_CLASS = DEVICE_MODE
_modules = sys.modules


def hand_on(
    native: Any,
    function: Any,
    types: tuple[type, ...],
    overriders: tuple[Any, ...],
    given: tuple[Any, ...],
) -> Any:
    """The innermost mode, then each overrider. `given` has the arguments, and any keywords."""
    modes = []
    if is_function_mode_enabled():
        mode = pop_function_mode()
        try:
            result = mode.__torch_function__(function, types, *given)
        finally:
            push_function_mode(mode)
        if result is not NotImplemented:
            return result
        modes.append(mode)
    for overrider in overriders:
        result = overrider.__torch_function__(function, types, *given)
        if result is not NotImplemented:
            return result
    keywords = given[1] if len(given) > 1 else {}
    raise natively(refusal, native, given[0], keywords, modes, types)


def hand_on_operator(*parts: Any) -> Any:
    try:
        return hand_on(*parts)
    except TypeError:
        return NotImplemented


def hand_on_assignment(*parts: Any) -> None:
    hand_on(*parts)


class _Disabling(StandIn):
    __slots__ = ("previous",)
    least: int
    previous: int

    def __enter__(self) -> None:
        self.previous = override_level()
        set_override_level(self.least if self.least > self.previous else self.previous)

    def __exit__(self, *details: object) -> None:
        set_override_level(self.previous)

    def native(self) -> Any:
        """The native object learns which level to go back to only by being entered."""
        made, level = self.stands_for(), override_level()
        set_override_level(self.previous)
        made.__enter__()
        set_override_level(level)
        return made


@twin_of(DisableOverrides)
class DisablingAll(_Disabling):
    __slots__ = ()
    stands_for, least = DisableOverrides, ALL_DISABLED

    def __init__(self) -> None:
        self.previous = 0


@twin_of(DisableSubclassOverrides)
class DisablingSubclasses(_Disabling):
    __slots__ = ()
    stands_for, least = DisableSubclassOverrides, SUBCLASSES_DISABLED

    def __init__(self) -> None:
        self.previous = 0


@twin_of(DISABLED_OVERRIDE)
def call_past_subclasses(function: Any, types: Any, args: Any = (), keywords: Any = None, /) -> Any:
    with DisableSubclassOverrides():
        return function(*args, **(keywords or {}))


@twin_of(torch.device.__enter__)
def enter_device(device: torch.device, /) -> torch.device:
    module = _modules.get(_DEVICE_MODULE) or natively(importlib.import_module, _DEVICE_MODULE)
    push_function_mode(getattr(module, _DEVICE_CLASS)(device))
    return device


@twin_of(torch.device.__exit__)
def leave_device(device: torch.device, /, *details: object) -> None:
    pop_function_mode()


def from_items(cls: Any, items: Any) -> Any:
    return cls(tuple(items))


def call_each(function: Any, rows: Any) -> Any:
    return tuple([function(*args, **keywords) for args, keywords in rows])


def change_each(function: Any, rows: Any, result: Any) -> Any:
    for args, keywords in rows:
        function(*args, **keywords)
    return result


def apply_function(cls: Any, context: Any, sets_up: bool, is_tracked: bool, *args: Any) -> Any:
    """A custom autograd function: `forward` first, and then the node that stands for it."""
    was_enabled = switch_grad(False, 1)
    try:
        if sets_up:
            outputs = cls.forward(*args)
            cls.setup_context(context, args, outputs)
        else:
            outputs = cls.forward(context, *args)
    finally:
        switch_grad(was_enabled, -1)
    if not is_tracked and is_final(context, args, outputs):
        return outputs
    return natively(attach, cls, context, args, outputs)


def raise_accelerator_error(message: str, code: int) -> None:
    error: Any = torch.AcceleratorError(message)
    error.error_code = code
    raise error
