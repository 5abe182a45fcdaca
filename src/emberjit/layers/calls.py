"""One call of a layer: its build, the `training` and `mask` that flow through it, and its losses.

The recorder interprets all of this, so what it reads becomes guards, which every compiled call
pays for. The usual path reads little, and writes only a context variable that it also resets.
"""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from emberjit.bytecode.primitives import natively
from emberjit.ir.torch_private import current_checkpoint
from emberjit.layers import keras_layers
from emberjit.layers.building import build_for
from emberjit.layers.masks import attach_masks, find_masks
from emberjit.layers.modes import call_in_mode
from emberjit.layers.nests import leaves, mapped, replaced
from emberjit.layers.scopes import Substitution, open_scope
from emberjit.layers.signatures import Signature, by_name, signature_of
from emberjit.layers.state import LayerState, describe, entries, sort_modules, unbuilt
from emberjit.layers.tracking import excuse_unbuilt
from emberjit.layers.visits import needs_visit

HIDDEN_FRAMES = True
# Inside a call: the explicit `training` and `mask`, and the checkpoint that each was given in.
CALL: contextvars.ContextVar[tuple[Any, ...] | None] = contextvars.ContextVar("call", default=None)


def call_layer(layer: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    state, call, outer = layer.__dict__, layer.call, CALL.get(None)
    signature = signature_of(layer, call)
    if outer is None and (keywords or len(args) != 1 or not isinstance(args[0], Tensor)):
        args, keywords = _from_arrays(layer, args, keywords)
    outer_training, flowing, training_place, mask_place = outer or (None, None, None, None)
    training = mask = None
    if keywords or signature.takes_training or signature.takes_masks:
        given = by_name(signature, args, keywords)
        training, mask = given.get("training"), given.get("mask")
        if "mask" in given:
            flowing, mask_place = mask, None if mask is None else current_checkpoint()
        if not signature.takes_training:
            keywords.pop("training", None)
        if "mask" in keywords and "mask" not in signature.names and not signature.takes_any:
            del keywords["mask"]
    if training is not None:
        training_place = current_checkpoint()
    elif outer_training is not None:
        training = outer_training
        if signature.takes_training and bool(training) != state["training"]:
            _check_flow(layer, "training", training_place)

    is_first = not layer._layer_ready
    if is_first and (unbuilt(layer) is not None or layer._layer_building):
        natively(build_for, layer, signature, by_name(signature, args, keywords))
    if signature.takes_training:
        mode = state["training"] if training is None else training
        args = _give(signature, args, keywords, "training", mode)
    masks = layer.supports_masking
    if masks or signature.takes_masks:
        given = by_name(signature, args, keywords)
        found, mask = find_masks(signature, {**given, "mask": mask}, flowing)
        if flowing is not None and found.get("mask") is flowing:
            _check_flow(layer, "mask", mask_place)
        for name, value in found.items():
            args = _give(signature, args, keywords, name, value)

    scope = open_scope()
    token = CALL.set((training, flowing, training_place, mask_place))
    try:
        if outer is None:
            visits = scope is not None or needs_visit(layer, training is not None)
        else:
            visits = (
                training is not outer_training and state["_modules"] and needs_visit(layer, True)
            )
        if visits or is_first:
            outputs = _enter(layer, call, args, keywords, training, outer is None, scope)
        else:
            outputs = call(*args, **keywords)
        if scope is not None:
            outputs = replaced(scope.resolve, outputs)
        if masks:
            inputs = next(iter(given.values()), None)
            outputs = attach_masks(layer, inputs, outputs, mask, is_flowing=flowing is not None)
    finally:
        CALL.reset(token)
    if is_first and not layer._layer_building:
        state.update(built=True, _layer_ready=True)
        excuse_unbuilt(layer)
    return outputs


def _check_flow(layer: LayerState, name: str, given_in: object) -> None:
    if current_checkpoint() is not given_in and torch.is_grad_enabled():
        raise RuntimeError(
            f"`{name}` flows to {describe(layer)} from outside a checkpoint, which would "
            f"recompute without it: pass `{name}` among the checkpoint's arguments"
        )


def _from_arrays(layer: LayerState, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """NumPy arrays become tensors: any that is an argument, and those nested in the first."""

    def convert(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            return value
        dtype = layer.dtype if value.dtype.kind == "f" and layer.dtype.is_floating_point else None
        return torch.tensor(value.copy(), dtype=dtype, device=layer.device)

    if args and any(isinstance(leaf, np.ndarray) for leaf in leaves(args[0])):
        args = (mapped(convert, args[0]), *args[1:])
    return tuple(map(convert, args)), {name: convert(value) for name, value in keywords.items()}


def _give(
    signature: Signature, args: tuple[Any, ...], keywords: dict[str, Any], name: str, value: Any
) -> tuple[Any, ...]:
    if name in signature.positions[: len(args)]:
        index = signature.positions.index(name)
        return (*args[:index], value, *args[index + 1 :])
    keywords[name] = value
    return args


def _enter(
    layer: LayerState,
    call: Any,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    training: Any,
    is_outermost: bool,
    scope: Substitution | None,
) -> Any:
    """A call that has something to tell all that is below the layer."""
    layers: list[LayerState] = []
    plain: list[nn.Module] = []
    keras: list[Any] = []
    sort_modules(layer, layers, plain, keras)
    if scope is not None and not scope.builds:
        scope.seal()
        if any(isinstance(one, ScriptModule) and one.state_dict() for one in plain):
            raise ValueError(
                f"{describe(layer)} has weights in TorchScript, which a StatelessScope cannot reach"
            )
        for _, tensor, _ in entries(layer):
            if tensor not in scope.variables and not nn.parameter.is_lazy(tensor):
                scope.variables[tensor] = tensor
    if is_outermost and (scope is not None or needs_visit(layer, False)):
        for one in layers:
            if scope is not None:
                scope.losses.pop(one._layer_key, None)
            elif one._layer_losses:
                one._layer_losses.clear()
        for one in keras:
            keras_layers.clear_losses(one)

    def run() -> Any:
        if not keras:
            return call(*args, **keywords)
        with keras_layers.keras_call(layer.training):
            return call(*args, **keywords)

    return run() if training is None else call_in_mode(plain, bool(training), run)
