"""First values of weights. Fans are Keras's: a shape ends in `(inputs, outputs)`."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from emberjit.layers.penalties import checked
from emberjit.layers.scopes import fitted

_SCALE = 0.05
# The standard deviation that is left of a unit normal when it is cut at two.
_TRUNCATED_DEVIATION = math.sqrt(1 - 4 / math.sqrt(2 * math.pi * math.e**4) / math.erf(2**0.5))

Fill = Callable[[Tensor], object]


def _fans(shape: torch.Size) -> tuple[int, int]:
    if len(shape) < 2:
        return shape.numel(), shape.numel()
    field = shape[:-2].numel()
    return shape[-2] * field, shape[-1] * field


def _truncated(weight: Tensor, deviation: float) -> None:
    nn.init.trunc_normal_(weight, 0, deviation, -2 * deviation, 2 * deviation)


def _scaled(gain: float, averaged: bool, is_uniform: bool) -> Fill:
    def fill(weight: Tensor) -> None:
        inputs, outputs = _fans(weight.shape)
        variance = gain / max(1, (inputs + outputs) / 2 if averaged else inputs)
        if is_uniform:
            weight.uniform_(-math.sqrt(3 * variance), math.sqrt(3 * variance))
        else:
            _truncated(weight, math.sqrt(variance) / _TRUNCATED_DEVIATION)

    return fill


def _orthogonal(weight: Tensor) -> None:
    if weight.ndim < 2:
        raise ValueError("an orthogonal weight needs two dimensions or more")
    rows, dtype = weight.shape[:-1].numel(), torch.promote_types(weight.dtype, torch.float32)
    matrix = weight.new_empty(rows, weight.shape[-1], dtype=dtype)
    weight.copy_(nn.init.orthogonal_(matrix).view_as(weight))


_RANDOM: dict[str, Fill] = {
    **dict.fromkeys(("random_normal", "normal"), lambda weight: weight.normal_(0, _SCALE)),
    **dict.fromkeys(("random_uniform", "uniform"), lambda weight: weight.uniform_(-_SCALE, _SCALE)),
    "truncated_normal": lambda weight: _truncated(weight, _SCALE),
    **{
        f"{family}_{kind}": _scaled(gain, family == "glorot", kind == "uniform")
        for family, gain in (("glorot", 1), ("he", 2), ("lecun", 1))
        for kind in ("uniform", "normal")
    },
    "variance_scaling": _scaled(1, averaged=False, is_uniform=False),
    "orthogonal": _orthogonal,
}
_NAMED: dict[str, Fill] = {
    **dict.fromkeys(("zeros", "zero", "constant"), nn.init.zeros_),
    **dict.fromkeys(("ones", "one"), nn.init.ones_),
    "identity": nn.init.eye_,
    **_RANDOM,
}


def initialize(weight: Tensor, initializer: Any, label: str) -> None:
    if initializer is None:
        initializer = "glorot_uniform" if weight.is_floating_point() else "zeros"
    initializer = checked(initializer, _NAMED, f"the initializer of {label}")
    if not isinstance(initializer, str):
        _call(initializer, weight, label)
    elif initializer in _RANDOM and not (weight.is_floating_point() or weight.is_complex()):
        raise ValueError(f"{label} is of {weight.dtype}, which {initializer!r} cannot fill")
    else:
        try:
            _NAMED[initializer](weight)
        except ValueError as error:
            raise ValueError(f"{label} cannot be initialized: {error}") from None


def _call(initializer: Callable[..., Any], weight: Tensor, label: str) -> None:
    """One of Keras's kind gives a value for a shape and a dtype; one of torch's fills a tensor."""
    try:
        parameters = inspect.signature(initializer).parameters
        required = [name for name, one in parameters.items() if _is_required(one)]
        names = list(parameters)
    except ValueError:  # a built-in, such as `torch.randn`
        names, required = ["shape", "dtype"], []
    function = initializer.func if isinstance(initializer, functools.partial) else initializer
    if getattr(function, "__name__", "").endswith("_") or names[:1] == ["tensor"]:
        initializer(weight)
        return
    shape = tuple(weight.shape)
    if "dtype" in names:
        value = initializer(shape, dtype=weight.dtype)
    else:
        value = initializer(shape, weight.dtype) if len(required) > 1 else initializer(shape)
    weight.copy_(fitted(weight, value, label))


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
