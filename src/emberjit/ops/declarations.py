"""How an operation is declared.

A declaration is a *rule*: a function that takes a `Use` and the call's operands, as torch's own
signature has them, and says what the call returns. It assumes everything that its answer rests
on, and everything without which the call would raise; where elements decide that, it sets
`use.fallible`. It raises `Unsupported` for a form that it does not know. The first tensor is
always named `x`, and `out=` and the in-place spelling are handled for it.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression, Size
from emberjit.ir.tensors import Tensor
from emberjit.ops.values import Sizes, Unsupported, Value

Formula: TypeAlias = Callable[[], Value]


class New(NamedTuple):
    """A result in memory of its own. A size of None depends on the data.

    `formula` gives its elements; it is called only if the call can be lowered. With `filled_as`,
    the formula has those sizes instead, and fills the result viewed at them.
    """

    sizes: Sequence[Size | None]
    formula: Formula | None = None
    filled_as: Sizes | None = None


class View(NamedTuple):
    """A result in its source's memory; `shift` counts from the source's first element."""

    source: Tensor
    sizes: Sizes
    strides: Sizes
    shift: Size = 0

    def tensor(self) -> Tensor:
        """This view as a tensor that only a lowering knows of."""
        source = self.source
        return Tensor(
            source.dtype,
            source.device,
            self.sizes,
            self.strides,
            memory=source.memory,
            offset=source.offset + self.shift,
            plain=source.plain,
        )


class Store(NamedTuple):
    """The call returns None, and writes the formula into a part of an argument."""

    target: View
    formula: Formula


Outcome: TypeAlias = New | View
Rule: TypeAlias = Callable[..., Outcome | Store | list[New] | list[View] | list[Outcome]]


def whole(x: Tensor) -> View:
    """The argument itself, or an alias of it."""
    return View(x, x.sizes, x.strides)


class Use:
    """One call of an operation, while its rule runs.

    `result` is the real result, or the first of them. `copies` says that it has new memory.
    """

    __slots__ = ("assume", "copies", "fallible", "is_method", "result")

    def __init__(self, assume: Assumptions, result: Any, copies: bool, is_method: bool) -> None:
        self.assume = assume
        self.result: torch.Tensor = result
        self.copies = copies
        self.is_method = is_method
        self.fallible = False

    def constant(self, operand: Operand) -> Any:
        """The value of a scalar operand, which must not change from call to call."""
        if isinstance(operand, Tensor):
            raise Unsupported
        return self.assume.fix(operand) if isinstance(operand, Node | Expression) else operand

    def constants(self, operand: Operand, count: int) -> tuple[int, ...]:
        """An option that has one integer for each of `count` axes, or one for them all."""
        items = operand if isinstance(operand, tuple | list) else (operand,)
        values = tuple(self.constant(integer(item)) for item in items)
        require(len(values) in (1, count))
        return values * count if len(values) == 1 else values

    def axis(self, dim: Operand, rank: int) -> int:
        """A dimension counted from the front. A tensor of rank 0 has one for this purpose."""
        axis: int = dim if type(dim) is int else self.constant(integer(dim))
        return axis % max(rank, 1)

    def axes(self, dims: Operand, rank: int) -> tuple[int, ...]:
        items = dims if isinstance(dims, tuple | list) else (dims,)
        return tuple([self.axis(dim, rank) for dim in items])

    def size(self, operand: Operand) -> Size:
        """A requested size in normal form; a negative one is a marker, and so a constant."""
        return operand if type(operand) is int else self.assume.extent(integer(operand))

    def sizes(self, operands: Sequence[Operand]) -> Sizes:
        """Requested sizes, given as one sequence or one by one."""
        return tuple([self.size(operand) for operand in spread(operands)])

    def same(self, left: Size, right: Size) -> Size:
        """The simpler of two sizes that the operation needs to be equal."""
        if left == right:
            return left
        require(self.assume.equal(left, right))
        return right if type(right) is int else left

    def at_most(self, left: Size, right: Size) -> None:
        require(not self.assume.less(right, left))

    def broadcast(self, *shapes: Sizes) -> Sizes:
        result = shapes[0]
        for shape in shapes[1:]:
            if not shape or shape == result:
                continue
            missing = len(shape) - len(result)
            pairs = zip((1,) * missing + result, (1,) * -missing + shape)
            result = tuple([b if a == 1 else a if b == 1 else self.same(a, b) for a, b in pairs])
        return result

    def expands(self, shape: Sizes, target: Sizes) -> None:
        """Assume that one shape broadcasts to another."""
        require(len(shape) <= len(target))
        for size, wanted in zip(reversed(shape), reversed(target)):
            if size != 1:
                self.same(size, wanted)

    def scalar(self, operand: Operand, dtype: torch.dtype) -> Operand:
        """A number that eager converts to the dtype, which raises if it overflows."""
        if isinstance(operand, Tensor) or type(hint_of(operand)) not in (bool, int, float):
            raise Unsupported
        if type(operand) is Expression or (
            isinstance(operand, Node) and dtype is not torch.float64
        ):
            require(self.assume.holds(converts, operand, *_limits(dtype)))
        return operand


def converts(value: float, low: float, high: float, is_float: bool) -> bool:
    """Whether torch takes a number for a type with these limits."""
    if isinstance(value, int):
        return low <= value <= high and -(2**63) <= value < 2**63
    return low <= value <= high or (is_float and not math.isfinite(value))


def _limits(dtype: torch.dtype) -> tuple[float, float, bool]:
    if dtype is torch.bool:
        return -math.inf, math.inf, True
    if dtype.is_floating_point or dtype.is_complex:
        return torch.finfo(dtype).min, torch.finfo(dtype).max, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, False


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def integer(operand: Operand) -> Size:
    if type(operand) is int or type(operand) is Expression:
        return operand
    raise Unsupported


def spread(operands: Sequence[Operand]) -> Sequence[Operand]:
    """The items of a parameter that takes `f(a, b)` as well as `f((a, b))`."""
    if len(operands) == 1 and isinstance(operands[0], tuple | list):
        return operands[0]
    return operands


_KEYWORD_ALIASES = {"input": "x", "self": "x", "axis": "dim", "keepdims": "keepdim"}


def _renamed(keywords: Mapping[str, Operand]) -> dict[str, Operand]:
    return {_KEYWORD_ALIASES.get(k, k): v for k, v in keywords.items() if k != "out"}


class Operation:
    """All that is declared about one operation.

    Each element of an `elementwise` operation's result depends only on the operands' elements at
    its own position, so it may be written over one of them.
    """

    def __init__(self, rule: Rule, elementwise: bool) -> None:
        self.rule = rule
        self.elementwise = elementwise
        self._forms: dict[tuple[Any, ...], bool] = {}

    def single(self, use: Use, /, *args: Operand, **keywords: Operand) -> New:
        """Apply a rule that gives one new result, from another rule."""
        return cast(New, self.apply(use, args, keywords))

    def outcome(self, use: Use, /, *args: Operand, **keywords: Operand) -> Outcome:
        return cast(Outcome, self.apply(use, args, keywords))

    def apply(self, use: Use, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> Any:
        keywords = keywords and _renamed(keywords)
        form = (len(args), *keywords)
        if form not in self._forms:
            self._forms[form] = self.bind(args, keywords) is not None
        require(self._forms[form])
        return self.rule(use, *args, **keywords)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.rule)

    def bind(
        self, args: Sequence[Operand], keywords: Mapping[str, Operand]
    ) -> dict[str, Operand] | None:
        """The operands by the rule's names for them, defaults included; None if they do not fit."""
        try:
            bound = self._signature.bind(None, *args, **_renamed(keywords))
        except TypeError:
            return None
        bound.apply_defaults()
        return bound.arguments


OPERATIONS: dict[str, Operation] = {}


def operation(*names: str, elementwise: bool = False) -> Callable[[Rule], Operation]:
    """Declare the rule of the functions and methods with these names."""

    def declare(rule: Rule) -> Operation:
        declared = Operation(rule, elementwise)
        for name in names:
            if OPERATIONS.setdefault(name, declared) is not declared:
                raise ValueError(f"the operation {name} is declared twice")
        return declared

    return declare
