"""Sums, extrema, moments and norms over axes, and the operations that scan or sort along one."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor
from emberjit.ops import arithmetic
from emberjit.ops.declarations import New, Use, operation, require
from emberjit.ops.layouts import numel
from emberjit.ops.values import HALVES, Value, exp, iota, is_nan, log, read, sqrt, where, widened


class Reduction:
    """The axes that a call reduces."""

    def __init__(self, use: Use, x: Tensor, dim: Operand, keepdim: bool) -> None:
        rank = len(x.sizes)
        require(dim not in ((), []))  # operations disagree on what no axes mean
        self.axes = tuple(range(rank)) if dim is None else use.axes(dim, rank)[:rank]
        self.x = x
        self.keepdim = keepdim
        self.dtype = use.result.dtype

    @property
    def count(self) -> Size:
        return numel([self.x.sizes[axis] for axis in self.axes])

    def of(self, formula: Callable[[Value], Value] | None, dtype: torch.dtype | None = None) -> New:
        """A result, from a formula on the input that leaves the reduced axes with size 1."""
        axes, sizes = self.axes, self.x.sizes
        kept = [axis for axis in range(len(sizes)) if self.keepdim or axis not in axes]
        reduced = tuple([1 if axis in axes else sizes[axis] for axis in kept])
        if formula is None or 0 in sizes:
            return New(reduced)
        return New(reduced, lambda: formula(read(self.x)).to(dtype or self.dtype).arrange(kept))

    def total(self, x: Value) -> Value:
        return x.reduce("or" if x.dtype is torch.bool else "add", self.axes)

    def mean(self, x: Value) -> Value:
        return self.total(x) / self.count

    def extreme(self, operation: str, x: Value) -> Value:
        if x.dtype is torch.bool:
            operation = "or" if operation == "maximum" else "and"
        return x.widen().reduce(operation, self.axes)

    def first_position(self, operation: str, x: Value) -> Value:
        """Where the extreme first occurs; a NaN counts as one."""
        x = x.widen()
        found = x.equals(self.extreme(operation, x))
        require(self.axes)
        position = iota(x.sizes, self.axes[0])
        for axis in self.axes[1:]:
            position = position * x.sizes[axis] + iota(x.sizes, axis)
        chosen = where(found | is_nan(x) if x.is_float else found, position, self.count)
        return chosen.reduce("minimum", self.axes)


@operation("sum")
def total(
    use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False, *, dtype: Operand = None
) -> New:
    over = Reduction(use, x, dim, keepdim)
    return over.of(lambda v: _from_zero(over, v.to(over.dtype).widen()))


def _from_zero(over: Reduction, x: Value) -> Value:
    """Eager's sums start at a positive zero, also those of a single element."""
    return x + 0.0 if x.is_float and over.count == 1 else over.total(x)


@operation("nansum")
def nansum(
    use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False, *, dtype: Operand = None
) -> New:
    over = Reduction(use, x, dim, keepdim)

    def formula(v: Value) -> Value:
        require(over.dtype.is_floating_point)
        v = v.to(over.dtype).widen()
        return _from_zero(over, where(is_nan(v), 0, v))

    return over.of(formula)


@operation("mean")
def mean(
    use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False, *, dtype: Operand = None
) -> New:
    over = Reduction(use, x, dim, keepdim)
    wide = torch.float32 if over.dtype in HALVES else over.dtype
    return over.of(lambda v: _from_zero(over, v.to(wide)) / over.count)


@operation("prod")
def product(
    use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False, *, dtype: Operand = None
) -> New:
    over = Reduction(use, x, dim, keepdim)
    if over.dtype in (*HALVES, torch.bool):  # eager rounds each partial product
        return over.of(None)
    return over.of(lambda v: v.to(over.dtype).reduce("mul", over.axes))


@operation("count_nonzero")
def count_nonzero(use: Use, x: Tensor, dim: Operand = None) -> New:
    over = Reduction(use, x, dim, False)
    return over.of(lambda v: over.total(v.to(torch.bool).to(torch.int64)))


@operation("any", "_is_any_true")
def any_true(use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False) -> New:
    over = Reduction(use, x, dim, keepdim)
    return over.of(lambda v: v.to(torch.bool).reduce("or", over.axes))


@operation("all", "_is_all_true")
def all_true(use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False) -> New:
    over = Reduction(use, x, dim, keepdim)
    return over.of(lambda v: v.to(torch.bool).reduce("and", over.axes))


def _declare_extrema(name: str, reduction: str, binary: Callable[..., New]) -> None:
    @operation(f"a{name}")
    def values(use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False) -> New:
        over = Reduction(use, x, dim, keepdim)
        return over.of(lambda v: over.extreme(reduction, v))

    @operation(f"arg{name}")
    def positions(use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False) -> New:
        over = Reduction(use, x, dim, keepdim)
        return over.of(lambda v: over.first_position(reduction, v), torch.int64)

    @operation(name)
    def either(
        use: Use, x: Tensor, dim: Operand = None, keepdim: bool = False, *, other: Operand = None
    ) -> New | list[New]:
        if type(dim) is Tensor or other is not None:
            return binary(use, x, dim if other is None else other)
        extremes = values.single(use, x, dim, keepdim)
        return extremes if dim is None else [extremes, positions.single(use, x, dim, keepdim)]


_declare_extrema("max", "maximum", arithmetic.larger.single)
_declare_extrema("min", "minimum", arithmetic.smaller.single)


def _declare_spread(name: str, finish: Callable[[Value], Value], with_mean: bool) -> None:
    @operation(name)
    def spread(
        use: Use,
        x: Tensor,
        dim: Operand = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Operand = None,
    ) -> list[New]:
        if type(dim) is bool:
            dim, unbiased = None, dim
        over = Reduction(use, x, dim, keepdim)
        lost = int(unbiased) if correction is None else use.constant(correction)
        require(math.isfinite(lost) and lost == int(lost))
        if not use.assume.less(int(lost), over.count):
            use.fallible = True  # it warns
            return [over.of(None)] * (1 + with_mean)

        # On the CPU, eager accumulates in float64, where squares of large values do not overflow.
        wide = widened(over.dtype) if x.device.type == "cuda" else torch.float64

        def deviation(v: Value) -> Value:
            v = v.to(wide)
            centred = v - over.mean(v)
            return finish(over.total(centred * centred) / (over.count - int(lost)))

        centre = over.of(lambda v: over.mean(v.to(wide)))
        return [over.of(deviation), centre][: 1 + with_mean]


_declare_spread("var", lambda variance: variance, with_mean=False)
_declare_spread("std", sqrt, with_mean=False)
_declare_spread("var_mean", lambda variance: variance, with_mean=True)
_declare_spread("std_mean", sqrt, with_mean=True)


@operation("linalg_vector_norm")
def vector_norm(
    use: Use,
    x: Tensor,
    ord: Operand = 2,
    dim: Operand = None,
    keepdim: bool = False,
    *,
    dtype: Operand = None,
) -> New:
    over, order = Reduction(use, x, dim, keepdim), use.constant(ord)

    def formula(v: Value) -> Value:
        v = v.to(over.dtype).widen()
        if order == 0:
            return over.total(v.differs(0).to(v.dtype))
        if order == 1 or over.count == 1:
            return over.total(abs(v))
        if order == 2:
            return sqrt(over.total(v * v))
        require(order in (math.inf, -math.inf))
        return over.extreme("maximum" if order > 0 else "minimum", abs(v))

    return over.of(formula)


@operation("linalg_norm")
def norm(
    use: Use,
    x: Tensor,
    ord: Operand = None,
    dim: Operand = None,
    keepdim: bool = False,
    *,
    dtype: Operand = None,
) -> New:
    require(ord is None or len(Reduction(use, x, dim, keepdim).axes) == 1)
    return vector_norm.single(use, x, 2 if ord is None else ord, dim, keepdim)


@operation("logsumexp", "special_logsumexp")
def logsumexp(use: Use, x: Tensor, dim: Operand, keepdim: bool = False) -> New:
    over = Reduction(use, x, dim, keepdim)

    def formula(v: Value) -> Value:
        require(over.dtype not in HALVES)  # eager rounds after each step
        v = v.to(over.dtype)
        peak = over.extreme("maximum", v)
        peak = where(abs(peak).equals(math.inf), 0, peak)
        return log(over.total(exp(v - peak))) + peak

    return over.of(formula)


_NONE, _MEAN = 0, 1


def _declare_loss(name: str, loss: Callable[[Value], Value]) -> None:
    @operation(name)
    def elementwise_loss(use: Use, x: Tensor, target: Tensor, reduction: Operand = _MEAN) -> New:
        sizes, kind = use.broadcast(x.sizes, target.sizes), use.constant(reduction)

        def formula() -> Value:
            require(x.dtype is target.dtype and 0 not in sizes)
            require(x.dtype in (torch.float32, torch.float64))
            losses = loss(read(x) - read(target))
            if kind == _NONE:
                return losses
            summed = losses.reduce("add", range(len(sizes))).arrange(())
            return summed / numel(sizes) if kind == _MEAN else summed

        return New(sizes if kind == _NONE else (), formula)


_declare_loss("mse_loss", lambda difference: difference * difference)
_declare_loss("l1_loss", abs)


@operation("cumsum", "cumprod", "logcumsumexp")
def scan(use: Use, x: Tensor, dim: Operand, *, dtype: Operand = None) -> New:
    use.axis(dim, len(x.sizes))
    return New(x.sizes)


@operation("cummax", "cummin")
def scan_with_positions(use: Use, x: Tensor, dim: Operand) -> list[New]:
    return [scan.single(use, x, dim)] * 2


@operation("argsort")
def argsort(
    use: Use, x: Tensor, dim: Operand = -1, descending: bool = False, *, stable: Operand = None
) -> New:
    return scan.single(use, x, dim)


@operation("sort")
def sort(
    use: Use, x: Tensor, dim: Operand = -1, descending: bool = False, *, stable: Operand = None
) -> list[New]:
    return [scan.single(use, x, dim)] * 2


@operation("topk")
def topk(
    use: Use, x: Tensor, k: Operand, dim: Operand = -1, largest: bool = True, sorted: bool = True
) -> list[New]:
    require(x.sizes)
    axis, count = use.axis(dim, len(x.sizes)), use.size(k)
    use.at_most(count, x.sizes[axis])
    return [New((*x.sizes[:axis], count, *x.sizes[axis + 1 :]))] * 2
