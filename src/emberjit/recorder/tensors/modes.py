"""Grad mode and autocast, which a segment switches without a cut."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from emberjit.interpreter.frames import EMPTY
from emberjit.ir import torch_private
from emberjit.ir.modes import AUTOCAST_DEVICES, current_modes, set_modes
from emberjit.ir.nodes import Step
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import MODE_SAVERS, models
from emberjit.recorder.tensors.overrides import overridable
from emberjit.recorder.tensors.state import TensorState, state_of
from emberjit.recorder.tensors.watchers import unwatched
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value, boolean


def _unwatched(tracer: Tracer) -> TensorState:
    state = state_of(tracer)
    if state.watchers.intercepted:
        raise Unmodelled
    return state


def _setting(tracer: Tracer, value: Value, cls: type) -> Any:
    if value.cls is not cls:
        raise Unmodelled
    return tracer.fix(value)


@models(torch.is_grad_enabled)
def is_grad_enabled(tracer: Tracer) -> Value:
    return boolean(state_of(tracer).modes.grad)


@overridable(torch_private.set_grad_enabled)
def set_grad_enabled(tracer: Tracer, enabled: Value) -> Value:
    state = _unwatched(tracer)
    state.modes = state.modes._replace(grad=_setting(tracer, enabled, bool))
    _count_scopes(tracer, state)
    return NONE


def _count_scopes(tracer: Tracer, state: TensorState) -> None:
    """Under a caller's `no_grad` the program's own changes no mode, so its blocks are counted."""
    method = ""
    for frame in reversed(tracer.frames):
        if frame.globals is vars(torch.autograd.grad_mode):
            method = frame.program.qualname
        elif not frame.hidden:
            break
    if method.endswith("__exit__"):
        state.reliance.grad_scopes -= 1
    elif method == "set_grad_enabled.__enter__" and state.has_set_grad:
        state.has_set_grad = False  # making the object has opened the block already
    elif method.endswith("__enter__"):
        state.reliance.grad_scopes += 1
    else:
        state.has_set_grad = not state.has_set_grad
        state.reliance.grad_scopes += 1 if state.has_set_grad else -1


def _row(tracer: Tracer, device: Value) -> int:
    name = "cuda" if device is EMPTY else _setting(tracer, device, str)
    if name not in AUTOCAST_DEVICES:
        raise Unmodelled
    return AUTOCAST_DEVICES.index(name)


def _set_autocast(tracer: Tracer, device: Value, column: int, setting: Any) -> Value:
    state, index = _unwatched(tracer), _row(tracer, device)
    rows: list[Any] = list(state.modes.autocast)
    rows[index] = (*rows[index][:column], setting, *rows[index][column + 1 :])
    state.modes = state.modes._replace(autocast=tuple(rows))
    return NONE


@models(torch.is_autocast_enabled)
def is_autocast_enabled(tracer: Tracer, device: Value = EMPTY) -> Value:
    return boolean(state_of(tracer).modes.autocast[_row(tracer, device)][1])


@models(torch.get_autocast_dtype)
def autocast_dtype(tracer: Tracer, device: Value) -> Value:
    return Value(state_of(tracer).modes.autocast[_row(tracer, device)][2])


@models(torch.set_autocast_enabled)
def set_autocast_enabled(tracer: Tracer, device: Value, enabled: Value) -> Value:
    return _set_autocast(tracer, device, 1, _setting(tracer, enabled, bool))


@models(torch.set_autocast_dtype)
def set_autocast_dtype(tracer: Tracer, device: Value, dtype: Value) -> Value:
    return _set_autocast(tracer, device, 2, _setting(tracer, dtype, torch.dtype))


@models(torch.is_autocast_cache_enabled)
def is_autocast_cache_enabled(tracer: Tracer) -> Value:
    return boolean(state_of(tracer).modes.autocast_cache)


@models(torch.set_autocast_cache_enabled)
def set_autocast_cache_enabled(tracer: Tracer, enabled: Value) -> Value:
    state = _unwatched(tracer)
    state.modes = state.modes._replace(autocast_cache=_setting(tracer, enabled, bool))
    return NONE


def autocast_nesting() -> int:
    try:
        return torch.autocast_increment_nesting() - 1
    finally:
        torch.autocast_decrement_nesting()


def _saved_modes() -> Callable[[], None]:
    """All that a segment's effects may switch."""
    modes, nesting, level = current_modes(), autocast_nesting(), torch_private.override_level()
    stack = list(map(torch_private.function_mode_at, range(torch_private.function_mode_count())))

    def restore() -> None:
        unwatched(set_modes, modes)
        while autocast_nesting() > nesting:
            torch.autocast_decrement_nesting()
        while autocast_nesting() < nesting:
            torch.autocast_increment_nesting()
        for _ in range(torch_private.function_mode_count()):
            torch_private.pop_function_mode()
        for mode in stack:
            torch_private.push_function_mode(mode)
        torch_private.set_override_level(level)

    return restore


MODE_SAVERS.append(_saved_modes)


def _nest(tracer: Tracer, change: int) -> Value:
    state = _unwatched(tracer)
    on_entry = tracer.fix(tracer.load(autocast_nesting(), autocast_nesting))
    state.autocast_nesting += change
    return Value(on_entry + state.autocast_nesting)


@models(torch.autocast_increment_nesting)
def enter_autocast(tracer: Tracer) -> Value:
    return _nest(tracer, 1)


@models(torch.autocast_decrement_nesting)
def leave_autocast(tracer: Tracer) -> Value:
    return _nest(tracer, -1)


@models(torch.clear_autocast_cache)
def clear_autocast_cache(tracer: Tracer) -> Value:
    """It keeps its place among the calls, which fill the cache. It needs no undoing."""
    torch.clear_autocast_cache()
    tracer.trace.graph.append(Step(torch.clear_autocast_cache, (), required=True))
    return NONE
