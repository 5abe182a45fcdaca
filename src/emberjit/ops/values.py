"""Terms with operators, so that a lowering reads like the formula that it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from emberjit.ir import terms
from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Expression, Size
from emberjit.ir.tensors import Tensor

Sizes: TypeAlias = tuple[Size, ...]

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
LOWERED_DTYPES = frozenset((torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64))
_FUSES = torch.backends.cpu.get_cpu_capability() not in ("DEFAULT", "NO AVX")


class Unsupported(Exception):
    """A rule or a formula does not cover this call, which then replays as it is."""


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Scalar], Value]:
    if reflected:
        return lambda self, other: apply(name, other, self)
    return lambda self, other: apply(name, self, other)


class Value:
    """A term under construction. A Python number beside it takes its dtype."""

    __slots__ = ("dtype", "sizes", "term")

    def __init__(self, term: terms.Term) -> None:
        self.term = term
        self.dtype = term.dtype
        self.sizes = term.sizes

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value")

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def constant(self) -> float | None:
        """The Python number that this is, if it is one."""
        term = self.term
        while type(term) is terms.Cast:
            term = term.operand
        is_constant = type(term) is terms.Number and type(term.value) in (bool, int, float)
        return term.value if is_constant else None  # type: ignore[attr-defined]

    def to(self, dtype: torch.dtype) -> Value:
        """Convert as eager does, which takes two steps between some types."""
        source = self.dtype
        if dtype is source:
            return self
        if torch.float32 not in (source, dtype) and (source in HALVES or dtype in HALVES):
            return self.to(torch.float32).to(dtype)
        if dtype is torch.bool:
            return self.differs(0)
        if self.is_float and dtype in (torch.uint8, torch.int8, torch.int16):
            return self.to(torch.int64 if dtype is torch.uint8 else torch.int32).to(dtype)
        return Value(terms.Cast(dtype, self.sizes, self.term))

    def widen(self) -> Value:
        """In the type in which eager computes with it."""
        return self.to(widened(self.dtype))

    def reduce(self, operation: str, axes: Sequence[int]) -> Value:
        """Reduce over the axes, which stay with size 1."""
        reduced = tuple(sorted(axis for axis in axes if self.sizes[axis] != 1))
        if not reduced:
            return self
        sizes = tuple([1 if axis in reduced else size for axis, size in enumerate(self.sizes)])
        return Value(terms.Reduce(self.dtype, sizes, operation, self.term, reduced))

    def arrange(self, axes: Sequence[int | None]) -> Value:
        """Permute the axes; None adds one of size 1, and those left out must have size 1."""
        if list(axes) == list(range(len(self.sizes))):
            return self
        sizes = tuple([1 if axis is None else self.sizes[axis] for axis in axes])
        return Value(terms.Arrange(self.dtype, sizes, self.term, tuple(axes)))

    def placed(self, first: int, rank: int) -> Value:
        """With its axes starting at `first`, among `rank` axes."""
        count = len(self.sizes)
        return self.arrange([a - first if 0 <= a - first < count else None for a in range(rank)])

    def expand(self, sizes: Sizes) -> Value:
        if self.sizes == sizes:
            return self
        extra = len(sizes) - len(self.sizes)
        axes = [None] * extra + [None if n == 1 else axis for axis, n in enumerate(self.sizes)]
        return Value(terms.Arrange(self.dtype, sizes, self.term, tuple(axes)))

    def gather(self, indices: Sequence[Value], sizes: Sizes, *, trusted: bool = False) -> Value:
        positions = tuple([index.term for index in indices])
        return Value(terms.Gather(self.dtype, sizes, self.term, positions, trusted))


# A constant stays a Python number for as long as it can, so that a formula can look at it.
Scalar: TypeAlias = Value | float | Expression


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def read(tensor: Tensor) -> Value:
    return Value(terms.Read(tensor.dtype, tensor.sizes, tensor))


def number(value: Operand, dtype: torch.dtype) -> Value:
    """A constant, a size or a run-time scalar."""
    if dtype in HALVES:
        return number(value, torch.float32).to(dtype)
    if dtype is torch.bool:
        if type(value) in (bool, int, float):
            return Value(terms.Number(dtype, (), bool(value)))
        return number(value, torch.float64).differs(0)
    if type(value) in (bool, int, float) and dtype in INTEGERS:
        if not math.isfinite(value):
            raise Unsupported
        bits = 8 * dtype.itemsize
        low = -(1 << bits - 1) if dtype.is_signed else 0
        value = (int(value) - low) % (1 << bits) + low
    return Value(terms.Number(dtype, (), int(value) if type(value) is bool else value))


def iota(sizes: Sizes, axis: int) -> Value:
    """The positions along one axis, which broadcast along the others."""
    own = tuple([size if other == axis else 1 for other, size in enumerate(sizes)])
    return Value(terms.Iota(torch.int64, own, axis))


def concatenate(parts: Sequence[Value], axis: int, sizes: Sizes) -> Value:
    if len(parts) == 1:
        return parts[0]
    return Value(terms.Concatenate(parts[0].dtype, sizes, tuple([p.term for p in parts]), axis))


def apply(operation: str, *operands: Scalar) -> Value:
    """One of the operations of `terms.Map`. Some operand is a `Value`."""
    dtype = next(operand.dtype for operand in operands if type(operand) is Value)
    inputs = tuple([_term(operand, dtype) for operand in operands])
    if dtype in HALVES or any(term.dtype is not dtype for term in inputs):
        raise TypeError(f"{operation} cannot compute in {[term.dtype for term in inputs]}")
    result = torch.bool if operation in terms.COMPARISONS else dtype
    return Value(terms.Map(result, _broadcast(inputs), operation, inputs))


def where(condition: Value, chosen: Scalar, other: Scalar) -> Value:
    dtype = next(operand.dtype for operand in (chosen, other) if type(operand) is Value)
    if dtype in HALVES:
        wide = [v.widen() if type(v) is Value else v for v in (chosen, other)]
        return where(condition, *wide).to(dtype)
    inputs = condition.term, _term(chosen, dtype), _term(other, dtype)
    return Value(terms.Map(dtype, _broadcast(inputs), "where", inputs))


def _term(operand: Scalar, dtype: torch.dtype) -> terms.Term:
    return operand.term if type(operand) is Value else number(operand, dtype).term


def _broadcast(inputs: Sequence[terms.Term]) -> Sizes:
    """The rule has assumed that the sizes agree, even where they are spelled differently."""
    result = inputs[0].sizes
    for term in inputs[1:]:
        sizes = term.sizes
        if sizes and sizes != result:
            missing = len(sizes) - len(result)
            pairs = zip((1,) * missing + result, (1,) * -missing + sizes)
            result = tuple([b if a == 1 or (type(b) is int and b != 1) else a for a, b in pairs])
    return result


def _function(name: str) -> Callable[..., Value]:
    return lambda *operands: apply(name, *operands)


exp, expm1, log, log1p = map(_function, ("exp", "expm1", "log", "log1p"))
tanh, erf, sin, cos, atan2 = map(_function, ("tanh", "erf", "sin", "cos", "atan2"))
sqrt, floor, trunc, copysign = map(_function, ("sqrt", "floor", "trunc", "copysign"))
maximum, minimum, fma = map(_function, ("maximum", "minimum", "fma"))


def multiply_add(a: Scalar, b: Scalar, c: Scalar) -> Value:
    """`a * b + c` where eager's kernels use a fused instruction, if their build has one."""
    is_float = any(type(operand) is Value and operand.is_float for operand in (a, b, c))
    return fma(a, b, c) if is_float and _FUSES else apply("add", apply("mul", a, b), c)


def is_nan(x: Value) -> Value:
    return x.differs(x)
