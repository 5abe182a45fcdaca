"""`record_function` while no profiler is running: a range that nothing records is not made."""

from __future__ import annotations

from typing import Any

import torch

from emberjit.interpreter.twins import StandIn
from emberjit.ir import torch_private
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.tensors.operations import CUSTOM_OPERATORS
from emberjit.recorder.tensors.state import state_of
from emberjit.recorder.tensors.watchers import unwatched
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value, new_object


class IdleRange(StandIn):
    """A profiler that starts later never sees a range that is already open."""

    __slots__ = ("name",)
    stands_for = torch.ScriptObject
    name: str

    def native(self) -> Any:
        return unwatched(torch_private.open_range, self.name)


def _require_unwatched(tracer: Tracer) -> None:
    watchers = state_of(tracer).watchers
    if watchers.intercepted or watchers.has_mode:
        raise Unmodelled


def _require_no_profiler(tracer: Tracer) -> None:
    is_profiling = torch_private.is_profiling
    if tracer.fix(tracer.load(is_profiling(), is_profiling)):
        raise Unmodelled


def _open(tracer: Tracer, *args: Value) -> Value:
    kinds = [tracer.type_of(arg) for arg in args]
    if kinds not in ([str], [str, str], [str, type(None)]):
        raise Unmodelled
    _require_unwatched(tracer)
    _require_no_profiler(tracer)
    return new_object(IdleRange, name=args[0])


def _close(tracer: Tracer, *args: Value) -> Value:
    kinds = [tracer.type_of(arg) for arg in args]
    if kinds not in ([IdleRange], [torch.ScriptObject]):
        raise Unmodelled
    _require_unwatched(tracer)
    if kinds != [IdleRange]:
        _require_no_profiler(tracer)
        tracer.effects.append((unwatched, (Value(torch_private.close_range), *args)))
    return NONE


CUSTOM_OPERATORS.update(zip(torch_private.RANGE_OPERATORS, (_open, _close)))
