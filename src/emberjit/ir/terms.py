"""What operations are lowered to: pure expressions over whole tensors.

Operands broadcast as in torch. Nothing is promoted or rounded implicitly: a lowering spells out
eager's arithmetic, so float16 and bfloat16 appear only in `Read`, `Cast`, data movement and the
factors of products.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Tensor

if TYPE_CHECKING:
    import torch

# The operations of `Map`. Operands share the result's dtype, except that comparisons give bool
# and that `where` takes a bool first. Integers wrap, `maximum` and `minimum` propagate NaN,
# `round` goes to even, `quot` and `rem` truncate (`rem` on floats is C's fmod), and shifts
# saturate as torch's do. An integer `quot` or `rem` by zero is a failed check.
ARITHMETIC = ("add", "sub", "mul", "div", "quot", "rem", "neg", "abs", "maximum", "minimum", "fma")
BITWISE = ("and", "or", "xor", "not", "shift_left", "shift_right")
COMPARISONS = ("eq", "ne", "lt", "le")
EXACT = ("sqrt", "floor", "ceil", "trunc", "round", "copysign", "where")
APPROXIMATE = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "atan2")
REDUCTIONS = ("add", "mul", "maximum", "minimum", "and", "or")


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    dtype: torch.dtype
    sizes: tuple[Size, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Read(Term):
    """A tensor's elements just before the call. It may be a view that the lowering made up."""

    tensor: Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Number(Term):
    """A Python number, a size or a run-time scalar node, converted to the dtype as by C."""

    value: Operand


@dataclass(frozen=True, eq=False, slots=True)
class Iota(Term):
    """Each element's int64 position along an axis."""

    axis: int


@dataclass(frozen=True, eq=False, slots=True)
class Map(Term):
    operation: str
    operands: tuple[Term, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Cast(Term):
    operand: Term


@dataclass(frozen=True, eq=False, slots=True)
class Reduce(Term):
    """The reduced axes stay, with size 1. They are not empty."""

    operation: str
    operand: Term
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Arrange(Term):
    """Axis `i` is the operand's axis `axes[i]`, or a broadcast one for None.

    An axis of the operand that is not named has size 1.
    """

    operand: Term
    axes: tuple[int | None, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Gather(Term):
    """`operand[indices]`, with one int64 term for each of its axes, broadcast to the sizes.

    An index outside `0 <= index < size` is a failed check, unless it is an `Iota` or `trusted`.
    """

    operand: Term
    indices: tuple[Term, ...]
    trusted: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Concatenate(Term):
    operands: tuple[Term, ...]
    axis: int


@dataclass(frozen=True, eq=False, slots=True)
class Contraction(Term):
    """Sums of products, which have a kernel of their own.

    They are float32, and their factors share a dtype that may also be float16 or bfloat16.
    """

    left: Term
    right: Term


@dataclass(frozen=True, eq=False, slots=True)
class Product(Contraction):
    """The addend, if any, plus the sum of `left * right` over the axes that follow the result's.

    Each factor has all the axes, and broadcasts only along the result's. Of those at most five have
    a size other than 1, and along at least one a factor broadcasts. A sum has several terms.
    """

    addend: Term | None


@dataclass(frozen=True, eq=False, slots=True)
class Convolution(Contraction):
    """As `conv2d`, of the images `right` with the weights `left`.

    The weights are contiguous, as is a tensor that is assigned this term.
    """

    steps: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int


@dataclass(frozen=True, eq=False, slots=True)
class Attention(Contraction):
    """As torch's fused `scaled_dot_product_attention`, of the queries `left` and the keys `right`.

    All operands have the result's rank, which is at most five, and broadcast along its batch axes.
    Neighbours along the last axis are adjacent, except in the mask.
    """

    values: Term
    mask: Term | None
    scale: Operand
    is_causal: bool


class Lowering(NamedTuple):
    """A call as assignments: each tensor (a new result, or a view that is written) gets a term.

    A call that only makes views, or returns its argument, assigns nothing. The call is a failed
    check if any element of `failure` is true. An element that is not finite in a tensor that it
    `carries` leaves one in its result, which makes its `failure` true if it has one.
    """

    assignments: tuple[tuple[Tensor, Term], ...]
    failure: Term | None = None
    carries: tuple[Tensor, ...] = ()
