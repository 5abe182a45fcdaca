"""What can be proved about sizes without a new guard. A false answer means "not known"."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from emberjit.ir.sizes import Expression, Size, exact_quotient, hint, terms_of

# The layers of a model ask the same few questions again and again.
_quotient = functools.cache(exact_quotient)
_times = functools.cache(Expression.__mul__)


def forget() -> None:
    """Drop the remembered answers, which hold a graph's nodes."""
    for function in _quotient, _times, _nonnegative:
        function.cache_clear()


def nonnegative(size: Size) -> bool:
    return size >= 0 if isinstance(size, int) else size.hint >= 0 and _nonnegative(size)


@functools.cache
def _nonnegative(size: Expression) -> bool:
    # With each atom written as its lower bound plus an excess, no coefficient may be negative.
    shifted: Size = 0
    for atoms, coefficient in size.terms:
        term: Size = coefficient
        for atom in atoms:
            if atom.low is None:
                return False
            term = term * (Expression({(atom,): 1}) + atom.low)
        shifted = shifted + term
    return all(coefficient >= 0 for _, coefficient in terms_of(shifted))


def at_most(left: Size, right: Size) -> bool:
    return nonnegative(right - left)


def quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom` if the division is always exact."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom if bottom and top % bottom == 0 else None
    return _quotient(top, bottom)


def divide(top: Size, bottom: Size) -> tuple[Size, Size]:
    """`whole` and `rest` with `top == whole * bottom + rest`, the rest as small as is evident."""
    if isinstance(top, int) and isinstance(bottom, int):
        return divmod(top, bottom) if bottom else (0, top)
    whole: Size = 0
    for atoms, coefficient in terms_of(top):
        if atoms:
            part = quotient(Expression({atoms: coefficient}), bottom)
            whole = whole if part is None else whole + part
        elif isinstance(bottom, int) and bottom:
            whole = whole + coefficient // bottom
    rest = top - whole * bottom
    if hint(bottom) > 0 and hint(rest) < 0:
        return whole - 1, rest + bottom
    return whole, rest


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size if isinstance(total, int) else _times(total, size)
    return total


def count(sizes: Iterable[Size]) -> int:
    """The number of elements in the recording: a guide to speed, never to correctness."""
    total = 1
    for size in sizes:
        total *= size if isinstance(size, int) else size.hint
    return total


def reach(
    extents: Iterable[Size], strides: Iterable[Size], offset: Size
) -> tuple[Size, Size] | None:
    """The least and the greatest value of an affine index, if its strides' signs are known."""
    low = high = offset
    for extent, stride in zip(extents, strides):
        if stride == 0:
            continue
        if nonnegative(stride):
            high = high + stride * (extent - 1)
        elif nonnegative(-stride):
            low = low + stride * (extent - 1)
        else:
            return None
    return low, high


def apart(extents: Iterable[Size], strides: Iterable[Size], width: Size = 1) -> bool:
    """Whether runs of `width` elements, one at each position of a strided grid, never overlap."""
    for extent, stride in sorted(zip(extents, strides), key=lambda axis: hint(axis[1])):
        if extent != 1:
            if not at_most(width, stride):
                return False
            width = width + stride * (extent - 1)
    return True
