"""What a call does besides returning a result, known before it runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.ops.natives import DROPOUTS, RECURRENT, Native, argument, is_packed, native_of

# Converting any other argument could run the user's code, or share memory with a foreign object.
_INERT = (
    *(int, float, complex, str, NoneType, EllipsisType, range, np.number, np.bool_, type),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
)

# The name of the flag under which each of these updates its running statistics, which no schema
# mentions. The statistics and the flag are the fourth to the sixth argument.
_KEEPS_STATISTICS = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "instance_norm": "use_input_stats",
}


class Behaviour(NamedTuple):
    """The arguments whose elements a call writes, and whether it draws from a generator."""

    writes: tuple[torch.Tensor, ...]
    random: bool


_PURE = Behaviour((), False)


def behaviour(
    function: object, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Behaviour | None:
    """The effects of a call on these real arguments, or None if a segment cannot replay it."""
    native = native_of(function)
    tensors: list[torch.Tensor] = []
    if native is None or not _collect(args, tensors) or not _collect(keywords.values(), tensors):
        return None
    if native.name == "new" and any(isinstance(arg, torch.Size) for arg in args):
        return None  # replayed with a plain tuple, it would take the sizes for elements
    random = native.seeded and _draws(native, args, keywords)
    if not (native.written or "out" in keywords or native.name in _KEEPS_STATISTICS):
        return Behaviour((), True) if random else _PURE

    writes: list[torch.Tensor] = []
    _collect([keywords.get("out")], writes)
    if any(out.numel() == 0 for out in writes):
        return None  # an empty `out` is resized
    if random or native.family not in DROPOUTS:
        _collect([argument(args, keywords, *place) for place in native.written], writes)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        differentiable = (t for t in writes if t.is_floating_point() or t.is_complex())
        if not all(tensor.requires_grad for tensor in differentiable):
            return None  # the written tensor and its views may start to require a gradient
    flag = _KEEPS_STATISTICS.get(native.name)
    if flag is not None and argument(args, keywords, 5, flag):
        places = (3, "running_mean"), (4, "running_var")
        _collect([argument(args, keywords, *place) for place in places], writes)
    return Behaviour(tuple({id(tensor): tensor for tensor in writes}.values()), random)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _collect(values: Iterable[Any], tensors: list[torch.Tensor]) -> bool:
    """Append the tensors among the values; false if there is one that an operand cannot be."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if not is_strided(value):
                return False
            tensors.append(value)
        elif isinstance(value, tuple | list):
            if not _collect(value, tensors):
                return False
        elif type(value) is slice:
            if not _collect((value.start, value.stop, value.step), tensors):
                return False
        elif not isinstance(value, _INERT):
            return False
    return True


def _draws(native: Native, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether an operation that torch tags as seeded really draws, given its switches."""
    if native.family in DROPOUTS:
        rate, training = argument(args, keywords, 1, "p"), argument(args, keywords, 2, "train")
    elif native.name == "scaled_dot_product_attention":
        rate, training = argument(args, keywords, 4, "dropout_p"), True
    elif native.family == "rrelu":
        rate, training = 1, argument(args, keywords, 3, "training")
    elif native.name in RECURRENT and not keywords:
        place = 6 if is_packed(args) else 5
        rate, training = argument(args, {}, place, ""), argument(args, {}, place + 1, "")
    else:
        return True
    return isinstance(rate, torch.Tensor) or bool(training and rate)
