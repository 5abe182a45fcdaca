"""The losses that pick a class: negative log likelihood, and cross-entropy on class numbers."""

from __future__ import annotations

from collections.abc import Callable

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops import norms
from emberjit.ops.declarations import New, Use, integer, operation, require
from emberjit.ops.values import Value, iota, number, read, where
from emberjit.ops.views import replaced

NONE, MEAN = 0, 1


def _picked(
    use: Use,
    x: Tensor,
    logs: Callable[[], Value],
    target: Tensor,
    weight: Tensor | None,
    reduction: Operand,
    ignore_index: Operand,
) -> New:
    rank, kind, ignored = len(x.sizes), use.constant(reduction), integer(ignore_index)
    require(rank > 1 and len(target.sizes) == rank - 1 and target.dtype is torch.int64)
    sizes = tuple(map(use.same, replaced(x.sizes, 1), target.sizes))
    if weight is not None:
        require(len(weight.sizes) == 1)
        use.same(weight.sizes[0], x.sizes[1])
    use.fallible = True

    def formula() -> Value:
        # Only on a GPU does eager add up 16-bit losses in float32.
        is_widened = x.device.type == "cuda" and weight is None
        require((x.dtype.itemsize > 2 or is_widened) and 0 not in x.sizes)
        counts = read(target).differs(number(ignored, torch.int64))
        classes = where(counts, read(target), 0)
        indices = [iota(sizes, axis) for axis in range(rank - 1)]
        losses = -logs().gather([indices[0], classes, *indices[1:]], sizes).widen()
        shares = counts.to(losses.dtype)
        if weight is not None:
            shares = where(counts, read(weight).gather([classes], sizes), 0)
            losses = losses * shares
        losses = where(counts, losses, 0)
        if kind == NONE:
            return losses.to(x.dtype)
        # Eager's sums start at a positive zero.
        total, share = (
            v.reduce("add", range(rank - 1)).arrange(()) + 0.0 for v in (losses, shares)
        )
        return (total / share if kind == MEAN else total).to(x.dtype)

    return New(sizes if kind == NONE else (), formula)


@operation("nll_loss_nd")
def negative_log_likelihood(
    use: Use,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: Operand = MEAN,
    ignore_index: Operand = -100,
) -> New:
    return _picked(use, x, lambda: read(x), target, weight, reduction, ignore_index)


@operation("cross_entropy_loss")
def cross_entropy(
    use: Use,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: Operand = MEAN,
    ignore_index: Operand = -100,
    label_smoothing: Operand = 0.0,
) -> New:
    require(use.constant(label_smoothing) == 0 and len(x.sizes) > 1)
    logs = norms.log_softmax.single(use, x, 1).formula
    assert logs is not None
    return _picked(use, x, logs, target, weight, reduction, ignore_index)
