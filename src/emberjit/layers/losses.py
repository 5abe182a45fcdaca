"""Losses: those that calls add, and those of regularizers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from emberjit.layers.nests import leaves
from emberjit.layers.scopes import open_scope
from emberjit.layers.state import LayerState, describe, slots, sort_modules
from emberjit.layers.visits import new_epoch

HIDDEN_FRAMES = True


def add_loss(layer: LayerState, loss: Any) -> None:
    losses, scope = leaves(loss), open_scope()
    for one in losses:
        if not isinstance(one, Tensor):
            raise ValueError(f"a loss of {describe(layer)} must be a tensor, not {one!r}")
    if scope is None:
        layer._layer_losses.extend(losses)
        new_epoch()
    else:
        scope.losses.setdefault(layer._layer_key, []).extend(map(scope.resolve, losses))


def losses_of(root: LayerState, *, regularized: bool = True) -> list[Tensor]:
    layers: list[LayerState] = []
    keras: list[Any] = []
    sort_modules(root, layers, [], keras)
    scope = open_scope()
    # A shared layer or weight counts once.
    added: dict[object, list[Tensor]] = {}
    penalties: dict[Tensor, Tensor] = {}
    for layer in layers:
        own = layer._layer_losses if scope is None else scope.losses.get(layer._layer_key)
        if own:
            added[layer._layer_key] = own
        if (
            regularized
            and layer._layer_regularizers
            and layer._layer_trainable
            and root._layer_trainable
        ):
            weights = dict(slots(layer))
            for path, regularizer in layer._layer_regularizers:
                weight = weights.get(path)
                if weight is None or weight in penalties:
                    continue
                # What `functional_call` has put there need not require gradients.
                if weight.requires_grad or not isinstance(weight, nn.Parameter):
                    penalties[weight] = regularizer(weight)
    losses = [loss for own in added.values() for loss in own]
    losses += [loss for layer in dict.fromkeys(keras) for loss in layer.losses]
    return losses + list(penalties.values())
