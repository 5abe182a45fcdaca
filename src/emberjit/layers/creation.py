"""`add_weight`: checking what it is given, and making the weight."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import nn

from emberjit.layers.initializers import initialize
from emberjit.layers.penalties import CONSTRAINTS, REGULARIZERS, checked
from emberjit.layers.state import LayerState, describe, weight_label
from emberjit.layers.tracking import free_name
from emberjit.layers.weights import Options, declare


def add_weight(
    layer: LayerState,
    shape: Any,
    initializer: Any,
    dtype: Any,
    trainable: Any,
    regularizer: Any,
    constraint: Any,
    name: Any,
) -> nn.Parameter:
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"the name of a weight of {describe(layer)} cannot be {name!r}")
    slot = free_name(layer, name or "variable")
    label = weight_label(layer, name or slot)
    options = Options(
        name=name,
        trainable=bool(trainable),
        regularizer=checked(regularizer, REGULARIZERS, f"the regularizer of {label}"),
        constraint=checked(constraint, CONSTRAINTS, f"the constraint of {label}"),
    )
    dtype = layer.dtype if dtype is None else dtype_for(dtype)
    if trainable and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"{label} is of {dtype}, which has no gradient: pass trainable=False")
    with torch.inference_mode(False), torch.no_grad():
        value = torch.empty(_sizes(shape, label), dtype=dtype, device=layer.device)
        initialize(value, initializer, label)
        weight = nn.Parameter(value, bool(trainable))
    declare(weight, options)
    layer._layer_loose.append(slot)
    layer.register_parameter(slot, weight)
    return weight


def dtype_for(dtype: Any) -> torch.dtype:
    """From torch's, NumPy's or a name."""
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{dtype!r} is not a dtype")
    return found


def _sizes(shape: Any, label: str) -> list[int]:
    try:
        sizes = [] if shape is None else [operator.index(size) for size in shape]
    except TypeError:
        sizes = [-1]
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape of {label} must be a tuple of known sizes, not {shape!r}")
    return sizes
