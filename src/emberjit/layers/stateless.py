"""`stateless_call`, and what a layer's attributes are while other tensors stand for its weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from emberjit.ir.torch_private import is_in_custom_forward, is_transformed
from emberjit.layers.building import require_built
from emberjit.layers.losses import losses_of
from emberjit.layers.scopes import StatelessScope, Substitution, fitted
from emberjit.layers.state import (
    Entry,
    LayerState,
    describe,
    distinct_entries,
    is_trainable,
    weight_label,
)
from emberjit.layers.weights import Lent

HIDDEN_FRAMES = True


def paired(
    layer: LayerState, weights: list[Entry], values: Iterable[Any], kind: str
) -> list[tuple[Tensor, Tensor]]:
    """Each weight with its value, if there is one for each and all of them fit."""
    values = list(values)
    if len(values) != len(weights):
        paths = ", ".join(repr(entry.path) for entry in weights)
        raise ValueError(
            f"{describe(layer)} has {len(weights)} {kind} ({paths}), "
            f"and was given {len(values)} values for them"
        )
    pairs = []
    for (path, weight, _), value in zip(weights, values):
        # A label is made only where it may be needed.
        if not (isinstance(value, Tensor) and value.shape == weight.shape):
            value = fitted(weight, value, weight_label(layer, path))
        pairs.append((weight, value))
    return pairs


def stateless_call(
    layer: LayerState,
    trainable: Iterable[Any],
    non_trainable: Iterable[Any],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    return_losses: bool,
) -> tuple[Any, ...]:
    require_built(layer)
    weights = distinct_entries(layer)
    trained = [entry for entry in weights if is_trainable(layer, entry)]
    others = [entry for entry in weights if not is_trainable(layer, entry)]
    pairs = paired(layer, trained, trainable, "trainable weights")
    pairs += paired(layer, others, non_trainable, "non-trainable weights")
    with StatelessScope(pairs) as scope:
        outputs = layer(*args, **keywords)
        losses = losses_of(layer) if return_losses else []
    updated = [scope.get_current_value(entry.tensor) for entry in others]
    return (outputs, updated, losses) if return_losses else (outputs, updated)


def stand_in(weight: Tensor, scope: Substitution | None) -> Tensor:
    """What a layer's attribute is during a call.

    A plain tensor is `functional_call`'s, and lacks a weight's methods. With gradients on, a
    substitute must itself be the argument of a custom autograd function, which no mode sees.
    """
    if type(weight) is torch.Tensor:
        return weight.as_subclass(Lent)
    if scope is None:
        return weight
    value = scope.resolve(weight)
    if value is weight:
        return weight
    # Under `no_grad`, a view of a substitute that needs a gradient would lose it.
    is_constant = scope.has_gradients and not value.requires_grad and not is_in_custom_forward()
    if not (is_transformed() or torch.is_grad_enabled() or is_constant):
        return weight
    lent = value.as_subclass(Lent)
    scope.variables[lent] = weight
    return lent
