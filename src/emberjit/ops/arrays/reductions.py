"""Reductions and products of arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor
from emberjit.ops.arrays.declarations import ArrayUse, array, declares
from emberjit.ops.declarations import New, require
from emberjit.ops.layouts import numel
from emberjit.ops.values import Value, iota, is_nan, number, sqrt, where

Axes = tuple[int, ...]


def _reduction(
    use: ArrayUse, x: Tensor, axis: Operand, keepdims: Operand, compute: Callable[[Axes], Value]
) -> New:
    rank = len(array(x).sizes)
    require(rank)
    axes = tuple(range(rank)) if axis is None else use.axes(axis, rank)
    keeps = use.constant(keepdims)
    kept = [k for k in range(rank) if keeps or k not in axes]
    sizes = tuple(1 if k in axes else x.sizes[k] for k in kept)
    return New(sizes, lambda: compute(axes).arrange(kept))


def _declare_accumulation(name: str, operation: str, on_bools: str) -> None:
    @declares(name, f".{name}")
    def accumulate(
        use: ArrayUse,
        x: Tensor,
        /,
        axis: Operand = None,
        dtype: Operand = None,
        *,
        keepdims: Operand = False,
    ) -> New:
        def compute(axes: Axes) -> Value:
            use.flags, use.carries = True, [x]
            terms = use.elements(x, use.dtype)
            total = terms.reduce(on_bools if use.dtype is torch.bool else operation, axes)
            # A sum starts from zero, so that of a lone negative zero is positive.
            return total + 0 if total is terms and total.is_float and name == "sum" else total

        use.constant(dtype)
        return _reduction(use, x, axis, keepdims, compute)


_declare_accumulation("sum", "add", "or")
_declare_accumulation("prod", "mul", "and")


def _declare_choice(names: tuple[str, ...], operation: str, on_bools: str) -> None:
    @declares(*names, f".{names[0]}")
    def choose(
        use: ArrayUse, x: Tensor, /, axis: Operand = None, *, keepdims: Operand = False
    ) -> New:
        def compute(axes: Axes) -> Value:
            chosen = on_bools if use.dtype is torch.bool else operation
            return use.elements(x, use.dtype).reduce(chosen, axes)

        return _reduction(use, x, axis, keepdims, compute)


_declare_choice(("max", "amax"), "maximum", "or")
_declare_choice(("min", "amin"), "minimum", "and")
_declare_choice(("any",), "or", "or")
_declare_choice(("all",), "and", "and")


def _declare_position(name: str, operation: str) -> None:
    @declares(name, f".{name}")
    def position(
        use: ArrayUse, x: Tensor, /, axis: Operand = None, *, keepdims: Operand = False
    ) -> New:
        def compute(axes: Axes) -> Value:
            """The first position of the extreme, which is NaN if any element is."""
            items = use.elements(x, torch.uint8 if x.dtype is torch.bool else x.dtype)
            found = items.equals(items.reduce(operation, axes))
            if items.is_float:
                found = found | is_nan(items)
            index = number(0, torch.int64)
            for k in axes:
                index = iota(x.sizes, k) if k == axes[0] else index * x.sizes[k] + iota(x.sizes, k)
            return where(found, index, torch.iinfo(torch.int64).max).reduce("minimum", axes)

        return _reduction(use, x, axis, keepdims, compute)


_declare_position("argmax", "maximum")
_declare_position("argmin", "minimum")


def _average(items: Value, axes: Axes, less: Operand = 0) -> Value:
    """NumPy divides in float64."""
    total = items.reduce("add", axes)
    count: Size = numel([items.sizes[k] for k in axes]) - less
    return ((total + 0 if total is items else total).to(torch.float64) / count).to(items.dtype)


@declares("mean", ".mean")
def mean(use: ArrayUse, x: Tensor, /, axis: Operand = None, *, keepdims: Operand = False) -> New:
    def compute(axes: Axes) -> Value:
        use.flags, use.carries = True, [x]
        return _average(use.elements(x, use.dtype), axes)

    return _reduction(use, x, axis, keepdims, compute)


def _declare_spread(name: str, finish: Callable[[Value], Value]) -> None:
    @declares(name, f".{name}")
    def spread(
        use: ArrayUse,
        x: Tensor,
        /,
        axis: Operand = None,
        *,
        ddof: Operand = 0,
        keepdims: Operand = False,
    ) -> New:
        def compute(axes: Axes) -> Value:
            use.flags, use.carries = True, [x]
            items = use.elements(x, use.dtype)
            centred = items - _average(items, axes)
            return finish(_average(centred * centred, axes, ddof))

        return _reduction(use, x, axis, keepdims, compute)


_declare_spread("var", lambda variance: variance)
_declare_spread("std", sqrt)


@declares("cumsum", ".cumsum", "cumprod", ".cumprod", "argsort", ".argsort", "sort")
def along_an_axis(use: ArrayUse, x: Tensor, /, axis: Operand = None) -> New:
    use.constant(axis)
    sizes = array(x).sizes
    return New(sizes if use.array.ndim == len(sizes) else (numel(sizes),))


@declares(operator.matmul, "matmul")
def matrix_product(use: ArrayUse, x: Tensor, y: Tensor, /) -> New:
    left, right = array(x).sizes, array(y).sizes
    use.same(left[-1], right[max(-2, -len(right))])
    columns = right[-1:] if len(right) > 1 else ()
    return New((*use.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


@declares("dot", ".dot")
def dot(use: ArrayUse, x: Tensor, y: Tensor, /) -> New:
    require(len(array(x).sizes) in (1, 2) and len(array(y).sizes) in (1, 2))
    return matrix_product(use, x, y)
