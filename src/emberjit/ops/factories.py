"""Operations that make a tensor from sizes and numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Outcome, Use, integer, operation, require
from emberjit.ops.values import Sizes, Value, concatenate, iota, number
from emberjit.ops.views import convert

_OPTIONS = frozenset(
    ("dtype", "device", "layout", "requires_grad", "pin_memory", "memory_format", "generator")
)
_LONGEST_LOWERED_LITERAL = 8


def _made(use: Use, sizes: Sizes, value: Operand, options: Mapping[str, Operand]) -> New:
    """A tensor that is filled with a number, unless that is None."""
    require(options.keys() <= _OPTIONS)
    use.constant(options.get("device"))
    if value is None:
        return New(sizes)
    dtype = use.result.dtype
    use.scalar(value, dtype)
    return New(sizes, lambda: number(value, dtype))


def _declare_filled(name: str, value: int | None) -> None:
    @operation(name)
    def from_sizes(use: Use, /, *sizes: Operand, size: Operand = None, **options: Operand) -> New:
        return _made(use, use.sizes(sizes or (size,)), value, options)

    @operation(f"new_{name}")
    def method(use: Use, x: Tensor, /, *sizes: Operand, **options: Operand) -> New:
        return from_sizes.single(use, *sizes, **options)

    @operation(f"{name}_like")
    def like(use: Use, x: Tensor, **options: Operand) -> New:
        return _made(use, x.sizes, value, options)


_declare_filled("zeros", 0)
_declare_filled("ones", 1)
_declare_filled("empty", None)
_declare_filled("rand", None)
_declare_filled("randn", None)


@operation("full")
def full(use: Use, size: Operand, fill_value: Operand, **options: Operand) -> New:
    return _made(use, use.sizes((size,)), fill_value, options)


@operation("new_full")
def new_full(use: Use, x: Tensor, size: Operand, fill_value: Operand, **options: Operand) -> New:
    return _made(use, use.sizes((size,)), fill_value, options)


@operation("full_like")
def full_like(use: Use, x: Tensor, fill_value: Operand, **options: Operand) -> New:
    return _made(use, x.sizes, fill_value, options)


@operation("scalar_tensor")
def scalar_tensor(use: Use, s: Operand, **options: Operand) -> New:
    return _made(use, (), s, options)


@operation("tensor", "as_tensor", "asarray")
def literal(use: Use, data: Operand, **options: Operand) -> Outcome:
    if type(data) is Tensor:
        use.fallible = use.copies  # `torch.tensor` warns of such a copy
        return New(data.sizes) if use.copies else convert.outcome(use, data, **options)
    dtype = use.result.dtype
    if not isinstance(data, tuple | list):
        return _made(use, (), _element(use, data, dtype), options)
    items = _elements(data)
    made = _made(use, tuple(use.result.shape), None, options)
    if any(type(item) is Tensor for item in items):
        use.fallible = True
        return made
    for item in items:
        _element(use, item, dtype)

    def formula() -> Value:
        require(len(made.sizes) == 1 and len(items) <= _LONGEST_LOWERED_LITERAL)
        return concatenate([number(item, dtype).expand((1,)) for item in items], 0, (len(items),))

    return made._replace(formula=formula)


def _elements(data: Sequence[Operand]) -> list[Operand]:
    nested = (_elements(item) if isinstance(item, tuple | list) else [item] for item in data)
    return [element for elements in nested for element in elements]


def _element(use: Use, value: Operand, dtype: torch.dtype) -> Operand:
    """An integer becomes a float by way of a double here, so a large one is rounded twice."""
    require(type(value) is not int or not dtype.is_floating_point or abs(value) < 2**53)
    return use.scalar(value, dtype)


@operation("new_tensor")
def new_tensor(use: Use, x: Tensor, data: Operand, **options: Operand) -> Outcome:
    return literal.outcome(use, data, **options)


@operation("arange")
def arange(
    use: Use, start: Operand = None, end: Operand = None, step: Operand = 1, **options: Operand
) -> New:
    if end is None:
        start, end = None, start
    first, last = integer(0 if start is None else start), integer(end)
    stride, dtype = integer(step), use.result.dtype
    rises = use.assume.less(0, stride)
    span, pace = (last - first, stride) if rises else (first - last, -stride)
    use.at_most(1, pace)
    use.at_most(0, span)
    for bound in first, last:
        use.scalar(bound, dtype)
    sizes = (use.size((span + (pace - 1)) // pace),)

    def formula() -> Value:
        require(dtype in (torch.int64, torch.int32, torch.float32, torch.float64))
        for bound in (first, last) if dtype is not torch.int64 else ():
            # Beyond this, eager's vector loop rounds its partial sums.
            use.at_most(bound, 2**24)
            use.at_most(-(2**24), bound)
        counted = iota(sizes, 0) if stride == 1 else iota(sizes, 0) * stride
        return (counted if first == 0 else counted + first).to(dtype)

    return _made(use, sizes, None, options)._replace(formula=formula)


@operation("eye")
def eye(use: Use, n: Operand, m: Operand = None, **options: Operand) -> New:
    sizes, dtype = use.sizes((n, n if m is None else m)), use.result.dtype
    made = _made(use, sizes, None, options)
    return made._replace(formula=lambda: iota(sizes, 0).equals(iota(sizes, 1)).to(dtype))


@operation("linspace")
def linspace(use: Use, start: Operand, end: Operand, steps: Operand, **options: Operand) -> New:
    use.fallible = True
    return _made(use, (use.size(steps),), None, options)


@operation("randperm")
def randperm(use: Use, n: Operand, **options: Operand) -> New:
    use.fallible = True
    return _made(use, (use.size(n),), None, options)


@operation("randint")
def randint(use: Use, /, *args: Operand, size: Operand = None, **options: Operand) -> New:
    use.fallible = True
    options = {name: value for name, value in options.items() if name not in ("low", "high")}
    return _made(use, use.sizes((args[-1] if size is None else size,)), None, options)
