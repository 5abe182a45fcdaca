"""Lines of C, and arithmetic on the integers in them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from emberjit.ir.loops import Extent

Integer: TypeAlias = int | str
"""A constant, or an expression that needs no parentheses."""

NARROW = 1 << 31  # numbers that provably stay below this are 32 bits wide


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def add(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    @contextlib.contextmanager
    def block(self, opening: str, *, always: bool = False) -> Iterator[None]:
        """With no opening, the lines stay in the enclosing block, unless they `always` get one."""
        if not (opening or always):
            yield
            return
        self.add(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")


def integer(extent: Extent) -> Integer:
    return extent if isinstance(extent, int) else f"a.{extent}"


def product(factors: Iterable[Integer]) -> Integer:
    constant, names = 1, []
    for factor in factors:
        if isinstance(factor, int):
            constant *= factor
        else:
            names.append(factor)
    if not names:
        return constant
    names += [str(constant)] * (constant != 1)
    return names[0] if len(names) == 1 else f"({' * '.join(names)})"


def ceiling(top: Integer, bottom: Integer) -> Integer:
    if isinstance(top, int) and isinstance(bottom, int):
        return -(-top // bottom)
    return top if bottom == 1 else f"(({top} + {bottom} - 1) / {bottom})"
