"""Whether a call must go over the modules below its layer: to clear losses, or to set modes.

In most models there is nothing to find, and a compiled call would pay for guards on every module.
So the answer is kept until any layer gets a loss or a sublayer, and is itself the only guard.
"""

from __future__ import annotations

from typing import Any

from emberjit.layers.state import LayerState, sort_modules
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import TRUE, Value

HIDDEN_FRAMES = True


class _Epoch:
    __slots__ = ("now",)

    def __init__(self) -> None:
        self.now = object()


_epoch = _Epoch()


def new_epoch() -> None:
    _epoch.now = object()


def needs_visit(layer: LayerState, sets_modes: bool) -> bool:
    """Once it has had losses below it, or Keras's layers, a layer is always visited."""
    state, now = layer.__dict__, _epoch.now
    then, is_busy, has_plain = state["_layer_findings"]
    if then is not now and not is_busy:
        layers: list[LayerState] = []
        plain: list[Any] = []
        keras: list[Any] = []
        sort_modules(layer, layers, plain, keras)
        is_busy, has_plain = bool(keras) or any(one._layer_losses for one in layers), bool(plain)
        state["_layer_findings"] = now, is_busy, has_plain
    return bool(is_busy or (sets_modes and has_plain))


@models(needs_visit)
def _asked_by_a_guard(tracer: Tracer, layer: Value, sets_modes: Value) -> Value:
    """What other models do to the epoch then never causes a recording."""
    if layer.unbuilt or tracer.shadow(Value(_epoch)).written:
        return TRUE
    flag = tracer.fix(sets_modes)
    return tracer.load(needs_visit(layer.real, flag), needs_visit, layer.operand, flag)
