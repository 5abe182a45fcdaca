"""Guards on what tensors and arrays are like: checked now for state, and else conditions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from emberjit.ir.nodes import Operand
from emberjit.saving._export.code import Misfit, quoted
from emberjit.saving._export.evaluation import Evaluation
from emberjit.saving._export.reliance import Needs
from emberjit.saving._export.values import Runtime


def require_tensor(at: Evaluation, needs: Needs, origin: Operand, expected: dict[str, Any]) -> None:
    """`expected` is what the guard on a segment's inputs has for this one."""
    tensor = at.value(origin)
    if type(tensor) is not Runtime:
        return _check_state(tensor, expected, needs)
    code, device = at.code, expected["device"]
    at.require_type(tensor, torch.Tensor)
    if needs.sizes:
        extents = tuple(2 if size is None else min(size, 2) for size in expected["shape"])
        if any(known not in (None, wanted) for known, wanted in zip(tensor.extents, extents)):
            raise Misfit
        at.heap.learn(tensor, extents=extents)
    at.require_dtype(tensor, expected["dtype"])
    at.require_rank(tensor, len(expected["shape"]))
    if tensor.argument:
        code.require_equal(at.attribute(tensor, "layout"), torch.strided)
        on_device = f"{quoted(tensor)} to be on the device of the program"
        code.require_equal(at.attribute(tensor, "device"), device, on_device)
        if origin in needs.tracking:
            code.require_equal(at.attribute(tensor, "requires_grad"), expected["requires_grad"])
    for axis, size in enumerate(expected["shape"]):
        if size is not None and (needs.sizes or tensor.argument):
            code.require_equal(at.size(tensor, axis), size)
    if needs.strides:
        _require_strides(at, tensor, expected["stride"])
    return None


def _check_state(tensor: object, expected: dict[str, Any], needs: Needs) -> None:
    """Freezing a weight changes none of a program's results."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != len(expected["shape"]):
        raise Misfit
    if any(getattr(tensor, name) != expected[name] for name in ("layout", "dtype", "device")):
        raise Misfit
    pairs = [*zip(expected["shape"], tensor.shape)]
    if needs.strides:
        pairs += zip(expected["stride"], tensor.stride())
    if any(wanted not in (None, found) for wanted, found in pairs):
        raise Misfit


def _require_strides(at: Evaluation, tensor: Runtime, strides: Sequence[Any]) -> None:
    listed = at.code.pure("Tensor.stride", tensor, kind="tuple")
    for axis, stride in enumerate(strides):
        if stride is not None:
            at.code.require_equal(at.code.pure("getitem", listed, axis, kind="int"), stride)


def require_layout(
    at: Evaluation, needs: Needs, tensor: Runtime, least: Any, sizes: Any, strides: Any
) -> None:
    """Of a result whose layout no rule gives. The last three are operands."""
    for axis, (low, size) in enumerate(zip(least, sizes)):
        found = at.size(tensor, axis)
        at.code.require_equal(found, at.value(size))
        if type(size) is not int:
            expected = f"dimension {axis} of the result to have a size of at least {low}"
            at.code.require(at.code.pure("ge", found, low), expected)
    if needs.strides and 0 not in sizes:
        wanted = [None if size == 1 else at.value(one) for size, one in zip(sizes, strides)]
        _require_strides(at, tensor, wanted)
