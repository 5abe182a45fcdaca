"""Gradients of reductions, of softmax and the normalisations, and of losses."""

from __future__ import annotations

from typing import Any

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops import losses, norms, reductions
from emberjit.ops.declarations import OPERATIONS, spread
from emberjit.ops.gradients.declarations import derive
from emberjit.ops.gradients.pointwise import same, unless
from emberjit.ops.gradients.structure import axis_of
from emberjit.ops.gradients.tape import Tape, Traced
from emberjit.ops.layouts import contiguous_strides, numel
from emberjit.ops.values import HALVES, Sizes


class _Over:
    """The axes that a call reduced."""

    def __init__(self, tape: Tape, sizes: Sizes, dim: Operand) -> None:
        rank = len(sizes)
        dims = range(rank) if dim is None or type(dim) is bool else spread((dim,))
        self.axes = [axis_of(tape, one, rank) for one in dims][:rank]
        self.count = numel([sizes[axis] for axis in self.axes])
        self._kept = [1 if axis in self.axes else size for axis, size in enumerate(sizes)]

    def kept(self, reduced: Traced) -> Any:
        """With those axes back, of size 1."""
        return reduced.reshape(self._kept)

    def total(self, x: Traced) -> Any:
        return x.sum(self.axes, keepdim=True) if self.axes else x

    def mean(self, x: Traced) -> Any:
        return self.total(x) / self.count


def _of_sum(grad: Traced, x_sizes: Sizes, dim: Operand, tape: Tape) -> Any:
    return _Over(tape, x_sizes, dim).kept(grad).expand(x_sizes)


def _of_mean(grad: Traced, x_sizes: Sizes, dim: Operand, tape: Tape) -> Any:
    return _of_sum(grad, x_sizes, dim, tape) / _Over(tape, x_sizes, dim).count


def _among_ties(grad: Traced, x: Traced, result: Traced, dim: Operand, tape: Tape) -> Any:
    over = _Over(tape, x.shape, dim)
    ties = over.kept(result).eq(x)
    return over.kept(grad) / over.total(ties) * ties


def _among_all_ties(grad: Traced, x: Traced, result: Traced) -> Any:
    ties = x.eq(result) | (x.isnan() & result.isnan())
    return unless(ties.logical_not(), (grad / ties.sum()).expand(x.shape))


def _at_position(grad: Traced, x_sizes: Sizes, second: Traced, dim: Operand, tape: Tape) -> Any:
    over = _Over(tape, x_sizes, dim)
    places = grad.positions(over.axes[0], over.count, len(x_sizes))
    return over.kept(grad).where(places.eq(over.kept(second)), 0.0)


derive(reductions.total, x=_of_sum)
derive(reductions.mean, x=_of_mean)
derive(OPERATIONS["amax"], OPERATIONS["amin"], x=_among_ties)
for _extreme in OPERATIONS["max"], OPERATIONS["min"]:
    derive(_extreme, when=lambda dim, other: dim is None and other is None, x=_among_all_ties)
    derive(_extreme, when=lambda x, dim: type(dim) is int and bool(x.sizes), x=_at_position)


def _of_variance(
    grad: Traced, x: Traced, dim: Operand, unbiased: bool, correction: Operand, tape: Tape
) -> Any:
    over = _Over(tape, x.shape, dim)
    lost = int(dim if type(dim) is bool else unbiased if correction is None else correction)
    return over.kept(grad) * 2 / (over.count - lost) * (x - over.mean(x))


def _of_deviation(
    grad: Traced,
    x: Traced,
    result: Traced,
    dim: Operand,
    unbiased: bool,
    correction: Operand,
    tape: Tape,
) -> Any:
    scaled = unless(result.eq(0), grad / (result * 2))
    return _of_variance(scaled, x, dim, unbiased, correction, tape)


def _has_freedom(correction: Operand, is_lowered: bool) -> bool:
    """Too few elements for the correction are not lowered."""
    return is_lowered and (correction is None or type(correction) in (int, float))


derive(OPERATIONS["var"], when=_has_freedom, x=_of_variance)
derive(OPERATIONS["std"], when=_has_freedom, x=_of_deviation)


def _of_norm(
    grad: Traced, x: Traced, result: Traced, ord: Operand, dim: Operand, tape: Tape
) -> Any:
    over = _Over(tape, x.shape, dim)
    if ord == 1:
        return x.sgn() * over.kept(grad)
    length = over.kept(result)
    return over.kept(grad) * unless(length.eq(0), x / length)


def _of_logsumexp(grad: Traced, x: Traced, result: Traced, dim: Operand, tape: Tape) -> Any:
    over = _Over(tape, x.shape, dim)
    return over.kept(grad) * (x - over.kept(result)).exp()


derive(
    *(reductions.vector_norm, reductions.norm),
    when=lambda ord, dtype: ord in (None, 1, 2) and dtype is None,
    x=_of_norm,
)
derive(reductions.logsumexp, x=_of_logsumexp)
derive(
    norms.softmax,
    widens=True,
    x=lambda grad, result, dim: (grad - (grad * result).sum(dim, keepdim=True)) * result,
)
derive(
    norms.log_softmax,
    widens=True,
    x=lambda grad, result, dim: grad - result.exp() * grad.sum(dim, keepdim=True),
)


def _through_norm(
    over: _Over, grad: Traced, x: Traced, eps: Operand, *, centres: bool
) -> tuple[Traced, Traced]:
    """The input's gradient, and the input at unit size. Its moments are computed again."""
    if centres:
        x = x - over.mean(x)
    scale = (over.mean(x * x) + eps).rsqrt()
    unit = x * scale
    across = grad - unit * over.mean(grad * unit)
    return (across - over.mean(grad) if centres else across) * scale, unit


def _declare_norm(operation: Any, *, centres: bool, **options: Any) -> None:
    def rule(
        grad: Traced, x: Traced, normalized_shape: Operand, weight: Any, eps: Operand, tape: Tape
    ) -> dict[str, Traced]:
        over = _Over(tape, x.shape, list(range(-len(spread((normalized_shape,))), 0)))
        weighted = grad if weight is None else grad * weight
        through, unit = _through_norm(over, weighted, x, eps, centres=centres)
        return {"x": through, "weight": grad * unit}

    derive(operation, widens=True, x=rule, weight=rule, **options)


_declare_norm(norms.layer_norm, centres=True, bias=same)
_declare_norm(
    norms.rms_norm,
    centres=False,
    when=lambda x, eps: eps is not None and x.dtype not in HALVES,
    # For the weight's gradient alone, eager saves only the input at unit size.
    copies=lambda x: () if x.requires_grad else ("x", "weight"),
)


def _per_channel(grad: Traced) -> Any:
    return grad.sum([0, *range(2, grad.rank)])


def _of_groups(
    grad: Traced, x: Traced, num_groups: Operand, weight: Any, eps: Operand, tape: Tape
) -> dict[str, Traced]:
    batch, channels, *rest = x.shape
    sizes = (batch, num_groups, channels // num_groups, *rest)
    over = _Over(tape, sizes, list(range(2, len(sizes))))
    weighted = grad if weight is None else grad * weight.reshape([-1] + [1] * len(rest))
    through, unit = _through_norm(
        over, weighted.reshape(sizes), x.reshape(sizes), eps, centres=True
    )
    return {"x": through.reshape(x.shape), "weight": _per_channel(grad * unit.reshape(x.shape))}


derive(
    norms.group_norm,
    when=lambda x: x.strides == contiguous_strides(x.sizes),
    widens=True,
    x=_of_groups,
    weight=_of_groups,
    bias=_per_channel,
)


def _squared_error(
    grad: Traced, x: Traced, target: Traced, reduction: Operand, tape: Tape
) -> Traced:
    slope = (x - target) * 2 * grad
    return slope / numel(slope.shape) if tape.known(reduction) == losses.MEAN else slope


derive(
    OPERATIONS["mse_loss"],
    when=lambda is_lowered: is_lowered,
    x=_squared_error,
    target=lambda grad, x, target, reduction, tape: _squared_error(
        grad, target, x, reduction, tape
    ),
)


def _at_classes(
    grad: Traced,
    x_sizes: Sizes,
    target: Traced,
    weight: Any,
    reduction: Operand,
    ignore_index: Operand,
    tape: Tape,
) -> Any:
    counts = target.ne(ignore_index)
    shares = counts.cast(grad.dtype)
    if weight is not None:
        shares = weight[target.where(counts, 0)].where(counts, 0.0)
    if tape.known(reduction) == losses.MEAN:
        grad = grad / shares.sum()
    is_class = grad.positions(1, x_sizes[1], len(x_sizes)).eq(target.unsqueeze(1))
    return (-grad * shares).unsqueeze(1).where(is_class & counts.unsqueeze(1), 0.0)


def _is_gathered(target: Tensor) -> bool:
    """Eager makes a target contiguous in order to view it at another rank."""
    return len(target.sizes) > 1 and target.strides != contiguous_strides(target.sizes)


derive(
    losses.negative_log_likelihood,
    when=lambda is_lowered: is_lowered,
    copies=lambda target: ("target",) if _is_gathered(target) else (),
    x=_at_classes,
)
