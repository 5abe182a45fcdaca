"""Our layers inside Keras's, which holds each in a wrapper that knows nothing of losses."""

from __future__ import annotations

from typing import Any

from torch import nn

from emberjit.layers.calls import CALL
from emberjit.layers.keras_layers import is_keras_layer
from emberjit.layers.losses import losses_of
from emberjit.layers.state import LayerState

HIDDEN_FRAMES = True
_hooks: list[object] = []


def watch_wrappers() -> None:
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_module_registration_hook(_notice_wrapper))


def _notice_wrapper(holder: nn.Module, name: str, module: nn.Module | None) -> None:
    is_wrapper = name == "module" and isinstance(module, LayerState) and is_keras_layer(holder)
    if is_wrapper and _pass_losses not in holder._forward_hooks.values():
        holder.register_forward_hook(_pass_losses)


def _pass_losses(wrapper: Any, args: object, outputs: object) -> None:
    """A layer of ours further out finds them itself. Regularizers count once in Keras's call."""
    if CALL.get(None) is None:
        for loss in losses_of(wrapper.module, regularized=not wrapper.losses):
            wrapper.add_loss(loss)
