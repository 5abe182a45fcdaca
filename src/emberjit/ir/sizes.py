"""Integers that change from call to call, as polynomials in a normal form.

A `Size` is an int or an `Expression`. `==` on sizes is structural: true means equal on every
call, false means not known to be. To decide anything else, ask `Assumptions`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    """The value of an integer node; `low` is a bound that the segment's guards ensure."""

    node: Any
    hint: int
    low: int | None = None
    order: tuple[int, ...] = field(default_factory=lambda: (next(_serials),))


@dataclass(frozen=True)
class Quotient:
    """`top // bottom`, where the division is not known to be exact."""

    top: Size
    bottom: Size

    @property
    def hint(self) -> int:
        return hint(self.top) // hint(self.bottom)

    @property
    def low(self) -> int | None:
        top, bottom = lower_bound(self.top), lower_bound(self.bottom)
        if top is None or bottom is None or bottom < 1:
            return None
        if isinstance(self.bottom, int):
            return top // bottom
        return 0 if top >= 0 else None

    @property
    def order(self) -> tuple[int, ...]:
        return (-1, *_order(self.top), -2, *_order(self.bottom))


Monomial: TypeAlias = tuple[Symbol | Quotient, ...]


class Expression:
    """A sum of products of symbols and quotients. It is never a plain constant."""

    __slots__ = ("_hash", "hint", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = tuple(sorted(terms.items(), key=lambda term: [a.order for a in term[0]]))
        self.hint: int = sum(k * math.prod(a.hint for a in atoms) for atoms, k in self.terms)
        self._hash = hash(self.terms)

    def symbols(self) -> Iterator[Symbol]:
        for atoms, _ in self.terms:
            for atom in atoms:
                if isinstance(atom, Symbol):
                    yield atom
                else:
                    for part in (atom.top, atom.bottom):
                        if isinstance(part, Expression):
                            yield from part.symbols()

    @property
    def late(self) -> bool:
        return any(symbol.node.late for symbol in self.symbols())

    def spell(self, name: Callable[[Any], str]) -> str:
        """Python source, given the name of each symbol's node."""

        def part(size: Size) -> str:
            return size.spell(name) if isinstance(size, Expression) else f"({size})"

        def factor(atom: Symbol | Quotient) -> str:
            if isinstance(atom, Symbol):
                return name(atom.node)
            return f"({part(atom.top)} // {part(atom.bottom)})"

        products = [
            " * ".join([str(k)] * (k != 1 or not atoms) + [factor(atom) for atom in atoms])
            for atoms, k in reversed(self.terms)
        ]
        text = " + ".join(products).replace("+ -", "- ")
        return text if text.isidentifier() else f"({text})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> NoReturn:
        raise TypeError("a size that changes between calls has no truth value")

    def __repr__(self) -> str:
        names: dict[Any, str] = {symbol.node: f"s{symbol.order[0]}" for symbol in self.symbols()}
        return self.spell(names.__getitem__)

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, k in terms_of(other):
            terms[atoms] = terms.get(atoms, 0) + k
        return _normal(terms)

    def __mul__(self, other: Size) -> Size:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        terms: dict[Monomial, int] = {}
        for (left, j), (right, k) in itertools.product(self.terms, terms_of(other)):
            atoms = tuple(sorted(left + right, key=lambda atom: atom.order))
            terms[atoms] = terms.get(atoms, 0) + j * k
        return _normal(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Expression


def symbolic(node: Any, value: int, low: int | None = None) -> Expression:
    """A new symbol for an integer node that was `value` in the recording."""
    return Expression({(Symbol(node, value, low),): 1})


def hint(size: Size) -> int:
    return size.hint if isinstance(size, Expression) else size


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expression) else (((), size),)


def substituted(size: Size, value_of: Callable[[Symbol], Size]) -> Size:
    """The size with something else in the place of each symbol."""
    if not isinstance(size, Expression):
        return size
    total: Size = 0
    for atoms, k in size.terms:
        term: Size = k
        for atom in atoms:
            if isinstance(atom, Symbol):
                term = term * value_of(atom)
            else:
                term = term * (
                    substituted(atom.top, value_of) // substituted(atom.bottom, value_of)
                )
        total = total + term
    return total


def lower_bound(size: Size) -> int | None:
    """A bound that holds on every call, if one is evident."""
    total = 0
    for atoms, k in terms_of(size):
        lows = [low for atom in atoms if (low := atom.low) is not None and low >= 0]
        if atoms and (k < 0 or len(lows) < len(atoms)):
            return None
        total += k * math.prod(lows)
    return total


def exact_quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom` if that is a polynomial."""
    if bottom == 0:
        return None
    divisor, scale = max(terms_of(bottom), key=_degree)
    result: Size = 0
    while top != 0:
        atoms, k = max(terms_of(top), key=_degree)
        rest = list(atoms)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if k % scale:
            return None
        part = _normal({tuple(rest): k // scale})
        result, top = result + part, top - part * bottom
    return result


def _degree(term: tuple[Monomial, int]) -> tuple[int, list[tuple[int, ...]]]:
    return len(term[0]), [atom.order for atom in reversed(term[0])]


def _floor_divide(top: Size, bottom: Size) -> Size:
    """The caller ensures that `bottom` is never zero."""
    if (exact := exact_quotient(top, bottom)) is not None:
        return exact
    whole: Size = 0
    if isinstance(bottom, int):
        whole = _normal({atoms: k // bottom for atoms, k in terms_of(top) if k % bottom == 0})
        top = top - whole * bottom
        if isinstance(top, int):
            return whole + top // bottom
        # Strided layers divide again and again; (a // b + c) // d is (a + b * c) // (b * d).
        rest = [(atoms, k) for atoms, k in top.terms if atoms]
        if len(rest) == 1 and len(rest[0][0]) == rest[0][1] == 1 and bottom > 0:
            inner = rest[0][0][0]
            if isinstance(inner, Quotient) and isinstance(inner.bottom, int) and inner.bottom > 0:
                added = dict(top.terms).get((), 0) * inner.bottom
                return whole + (inner.top + added) // (inner.bottom * bottom)
    return whole + Expression({(Quotient(top, bottom),): 1})


def _normal(terms: dict[Monomial, int]) -> Size:
    terms = {atoms: k for atoms, k in terms.items() if k}
    return Expression(terms) if any(terms) else terms.get((), 0)


def _order(size: Size) -> list[int]:
    return [n for atoms, k in terms_of(size) for n in (k, *(i for a in atoms for i in a.order))]
