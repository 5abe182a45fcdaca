"""How a NumPy function is declared.

A rule takes an `ArrayUse` and the call's operands, as NumPy's own signature has them, and gives a
`New` or a `View`. A formula assumes all that the call needs in order not to raise, floating-point
errors aside. A call without a formula replays as it is, and counts as able to fail. No rule
accepts a form in which NumPy writes to an argument, or warns other than through its error state.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from emberjit.ir.arrays import Array, DType, torch_dtype
from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression, hint
from emberjit.ir.tensors import Tensor
from emberjit.ops import layouts
from emberjit.ops.declarations import New, Use, View, converts, require
from emberjit.ops.values import (
    HALVES,
    LOWERED_DTYPES,
    Sizes,
    Unsupported,
    Value,
    number,
    read,
)

Rule: TypeAlias = Callable[..., New | View]
R = TypeVar("R", bound=Rule)


class Element(NamedTuple):
    """A NumPy scalar. Unlike a Python number, it takes part in promotion with its own dtype."""

    dtype: DType
    value: Operand


class ArrayUse(Use):
    """One call of a NumPy function, while its rule runs. `array` is the real result,
    and `arrays` has the real operands.

    A formula sets `flags` if the call can raise a floating-point flag, which then leaves an element
    of the result that is not finite; or else `failure`, for where it does. `carries` are the
    operands whose elements that are not finite all make the result so.
    """

    __slots__ = ("array", "arrays", "carries", "failure", "flags", "function")

    def __init__(
        self,
        assume: Assumptions,
        function: Any,
        arrays: Mapping[Tensor, Array],
        array: Any,
        copies: bool,
    ) -> None:
        super().__init__(assume, None, copies, is_method=False)
        self.function = function
        self.arrays = arrays
        self.array = array
        self.flags = False
        self.failure: Value | None = None
        self.carries: list[Operand] = []

    @property
    def dtype(self) -> torch.dtype:
        return lowered(self.array.dtype)

    def constant(self, operand: Operand) -> Any:
        if type(operand) is Element:
            require(not isinstance(operand.value, Node))
            return operand.value
        require(type(operand) not in (tuple, list))
        return super().constant(operand)

    def size(self, operand: Operand) -> Any:
        return super().size(self.constant(operand) if type(operand) is Element else operand)

    def shape(self, *operands: Operand) -> Sizes:
        """Requested sizes, given as one sequence or one by one."""
        is_one = len(operands) == 1 and type(operands[0]) in (tuple, list)
        return tuple(map(self.size, operands[0] if is_one else operands))

    def axis(self, dim: Operand, rank: int) -> int:
        return super().axis(self.constant(dim), rank)

    def axes(self, dims: Operand, rank: int) -> tuple[int, ...]:
        items = dims if type(dims) in (tuple, list) else (dims,)
        return tuple(self.axis(dim, rank) for dim in items)

    def elements(self, operand: Operand, dtype: torch.dtype) -> Value:
        """An array or a number, in a dtype to which NumPy converts it without an error."""
        if type(operand) is Tensor:
            require(is_lowered(operand.dtype) and not narrows(operand.dtype, dtype))
            return read(operand).to(dtype)
        if type(operand) is Element:
            own = lowered(operand.dtype)
            require(not narrows(own, dtype))
            require(own is not torch.bool or not isinstance(operand.value, Node))
            return number(operand.value, own).to(dtype)
        kind = type(hint_of(operand))
        if kind is bool:
            return number(self.constant(operand), dtype)
        require(kind is float or kind is int)
        if dtype.is_floating_point:
            if kind is int or dtype is not torch.float64:
                limit = torch.finfo(dtype).max
                require(self.assume.holds(converts, operand, -limit, limit, True))
            if isinstance(operand, Node | Expression):
                return number(operand, torch.float64).to(dtype)
            return number(float(operand), dtype)
        require(kind is int and dtype is not torch.bool)
        limits = torch.iinfo(dtype)
        require(self.assume.holds(converts, operand, limits.min, limits.max, False))
        return number(operand, dtype)

    def pin(self, x: Tensor) -> None:
        """Assume all that NumPy looks at when it picks a layout, or decides whether to copy."""
        strides = tuple(-stride if hint(stride) < 0 else stride for stride in x.strides)
        layouts.pin_layout(self.assume, View(x, x.sizes, strides).tensor())


def is_lowered(dtype: torch.dtype | None) -> bool:
    return dtype in LOWERED_DTYPES and dtype not in HALVES


def lowered(dtype: DType) -> torch.dtype:
    found = torch_dtype(dtype)
    if found is None or not is_lowered(found):
        raise Unsupported
    return found


def narrows(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a conversion can raise a floating-point flag."""
    if target is torch.bool or source is target:
        return False
    return target in HALVES or (source.is_floating_point and target is not torch.float64)


def array(operand: Operand) -> Tensor:
    if type(operand) is not Tensor:
        raise Unsupported
    return operand


def sizes_of(operand: Operand) -> Sizes:
    """Of an array or a number."""
    if type(operand) is Tensor:
        return operand.sizes
    require(type(operand) is Element or type(hint_of(operand)) in (bool, int, float))
    return ()


RULES: dict[object, Rule] = {}


def declares(*names: str | object) -> Callable[[R], R]:
    """Declare the rule of these callables; `sum` names `np.sum`, and `.sum` the method."""

    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(map(_named, names), rule))
        return rule

    return register


def _named(name: str | object) -> object:
    if not isinstance(name, str):
        return name
    if not name.startswith("."):
        return getattr(np, name)
    member = vars(np.ndarray)[name[1:]]
    return member if callable(member) else member.__get__


def accepts(rule: Rule, args: Sequence[object], keywords: Mapping[str, object]) -> bool:
    return _accepts(rule, len(args), tuple(keywords))


@functools.lru_cache(maxsize=1024)
def _accepts(rule: Rule, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(rule).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
