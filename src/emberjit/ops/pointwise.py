"""Declaring elementwise operations: broadcasting, type promotion, and where eager rounds.

A formula's annotations say how it takes each argument. A `Value` is a tensor or a number that
takes part in promotion, and a `Mask` is a boolean tensor that does not. A `Scalar` is a number
that is only converted, and anything else is a constant option.
Operands arrive rounded to the common dtype and then widened, and the result is rounded again.
A formula may also ask for the `common` dtype, and whether it is `on_gpu`, where some of eager's
kernels round in other places.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.ops.declarations import New, Operation, Use, operation, require
from emberjit.ops.values import HALVES, Unsupported, Value, number, read, widened

Mask: TypeAlias = Value


class Promotion(enum.Enum):
    COMMON = enum.auto()
    TO_FLOAT = enum.auto()  # integers become the default dtype
    FIRST = enum.auto()  # everything is converted to the dtype of `x`


COMMON, TO_FLOAT, FIRST = Promotion.COMMON, Promotion.TO_FLOAT, Promotion.FIRST
_CONTEXT = ("common", "on_gpu", "reciprocal")
_promote = functools.cache(torch.promote_types)


def common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """torch's promotion, in which tensors outrank those of rank 0, and those outrank numbers."""
    classes: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if type(operand) is Tensor:
            rank, dtype = 0 if operand.sizes else 1, operand.dtype
        else:
            rank, dtype = 2, _dtype_of_number(hint_of(operand))
        known = classes[rank]
        classes[rank] = dtype if known is None or known is dtype else _promote(known, dtype)
    result, *lower = (dtype for dtype in classes if dtype is not None)
    for dtype in lower:
        if _category(dtype) > _category(result):
            result = _promote(result, dtype)
    return result


def _dtype_of_number(value: object) -> torch.dtype:
    if type(value) is float:
        return torch.get_default_dtype()
    if type(value) is int and -(2**63) <= value < 2**63:
        return torch.int64
    require(type(value) is bool)
    return torch.bool


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def operand_value(operand: Operand, dtype: torch.dtype) -> Value:
    """A tensor or a number, converted to a dtype."""
    if type(operand) is Tensor:
        return read(operand).to(dtype)
    return number(operand, dtype)


class _Formula:
    """The rule that a formula stands for."""

    def __init__(
        self,
        formula: Callable[..., Value],
        promotes: Promotion,
        unrounded: bool,
        halves: bool,
        check: Callable[..., None] | None,
        host_numbers: tuple[str, ...],
    ) -> None:
        self.formula = formula
        self.promotes = promotes
        self.unrounded = unrounded
        self.halves = halves
        self.check = check
        self.host_numbers = host_numbers
        self.kinds = {
            name: annotation.removesuffix(" | None")
            for name, annotation in formula.__annotations__.items()
            if name != "return"
        }

    @property
    def __signature__(self) -> inspect.Signature:
        own = inspect.signature(self.formula).parameters.values()
        use = inspect.Parameter("use", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([use, *(p for p in own if p.name not in _CONTEXT)])

    def __call__(self, use: Use, /, *args: Operand, **keywords: Operand) -> New:
        kinds = self.kinds
        given = {k: v for k, v in (*zip(kinds, args), *keywords.items()) if v is not None}
        operands = [value for name, value in given.items() if kinds[name] == "Value"]
        first = given.get("x")
        if self.promotes is FIRST and type(first) is Tensor:
            dtype = first.dtype
        else:
            dtype = common_dtype(operands)
        if self.promotes is TO_FLOAT and _category(dtype) < 2:
            dtype = torch.get_default_dtype()
        shapes, is_float = [], dtype.is_floating_point
        for name, value in given.items():
            kind = kinds[name]
            if type(value) is Tensor:
                require(kind == "Value" or (kind == "Mask" and value.dtype is torch.bool))
                shapes.append(value.sizes)
            elif kind in ("Value", "Scalar"):
                # The two sides of a binary operation become tensors, which overflow silently.
                use.scalar(value, torch.float64 if name in ("x", "other") and is_float else dtype)
            else:
                given[name] = use.constant(value)
        require(shapes)
        if self.check is not None:
            self.check(use, dtype, **given)
        return New(use.broadcast(*shapes), lambda: self._lower(given, dtype))

    def _lower(self, given: dict[str, Operand], dtype: torch.dtype) -> Value:
        on_gpu = any(type(one) is Tensor and one.device.type == "cuda" for one in given.values())
        require(self.halves or dtype not in HALVES or (on_gpu and self.host_numbers))
        wide = widened(dtype)
        context = {"common": dtype, "on_gpu": on_gpu}
        inputs: dict[str, Any] = {name: context[name] for name in context if name in self.kinds}
        divides = on_gpu and "reciprocal" in self.kinds and dtype.is_floating_point
        if divides and _is_on_host(given["other"]):
            inputs["reciprocal"] = _reciprocal(given["other"], wide)
        for name, value in given.items():
            kind = self.kinds[name]
            if kind == "Value":
                if on_gpu:
                    exact = name in self.host_numbers and _is_on_host(value)
                else:
                    is_narrow = self.unrounded and wide is not dtype
                    exact = is_narrow and name == "other" and _is_one(value)
                inputs[name] = operand_value(value, wide if exact else dtype).to(wide)
            elif kind == "Mask":
                inputs[name] = read(value)
            else:
                inputs[name] = (
                    number(value, wide) if isinstance(value, Node | Expression) else value
                )
        result = self.formula(**inputs)
        return result.to(dtype) if result.dtype is wide else result


def _is_on_host(operand: Operand) -> bool:
    return type(operand) is not Tensor or operand.device.type == "cpu"


def _reciprocal(operand: Operand, dtype: torch.dtype) -> Value:
    """Where it is not a normal number, what eager does depends on its version."""
    if type(operand) in (bool, int, float):
        require(operand and torch.finfo(dtype).tiny <= abs(1 / operand) <= torch.finfo(dtype).max)
        return number(1 / operand, dtype)
    return (1 / operand_value(operand, torch.float64)).to(dtype)


def _is_one(operand: Operand) -> bool:
    """Whether eager's kernels see a single number in an operand."""
    if type(operand) is not Tensor or all(size == 1 for size in operand.sizes):
        return True
    if all(size == 1 or stride == 0 for size, stride in zip(operand.sizes, operand.strides)):
        require(operand.dtype in HALVES)  # otherwise it depends on how eager converts it
    return False


def pointwise(
    *names: str,
    promotes: Promotion = COMMON,
    unrounded: bool = False,
    halves: bool = True,
    check: Callable[..., None] | None = None,
    host_numbers: tuple[str, ...] = (),
) -> Callable[[Callable[..., Value]], Operation]:
    """Declare an elementwise operation by its formula.

    With `unrounded`, a single number as `other` is not rounded to float16 or bfloat16 first.
    Without `halves`, those types are not lowered, as eager rounds in the middle of the formula.
    `check` gets the use, the common dtype and the operands, and assumes what the call needs in
    order not to raise.

    On a GPU it is the `host_numbers` that are not rounded, if they are numbers or on the CPU, and
    such a formula is rounded only at its end. Eager divides by such an `other` by multiplying with
    its `reciprocal`, which a formula with that parameter then gets.
    """

    def declare(formula: Callable[..., Value]) -> Operation:
        rule = _Formula(formula, promotes, unrounded, halves, check, host_numbers)
        return operation(*names, elementwise=True)(rule)

    return declare


@operation(elementwise=True)
def undeclared_pointwise(use: Use, /, *args: Operand, **keywords: Operand) -> New:
    """The sizes of any operation that torch tags as pointwise."""
    shapes = [value.sizes for value in (*args, *keywords.values()) if type(value) is Tensor]
    if not shapes:
        raise Unsupported
    use.fallible = True
    return New(use.broadcast(*shapes))
