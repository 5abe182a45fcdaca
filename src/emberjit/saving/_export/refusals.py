"""Saying what cannot be saved, and at which of the user's lines."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Sequence
from types import MethodWrapperType

from emberjit.interpreter.frames import is_hidden
from emberjit.ir.nodes import Location
from emberjit.ir.segments import Exit


class Refusal(Exception):
    """`reason` follows the `subject`: "calls print". `stack` has the innermost line first."""

    def __init__(self, reason: str, stack: Sequence[Location | None] = ()) -> None:
        super().__init__(reason)
        self.reason, self.subject = reason, "the program"
        self.stack = [line for line in stack if line is not None]

    def at(self, *stack: Location | None) -> Refusal:
        """With a place, unless it has one."""
        return self if self.stack else Refusal(self.reason, stack)

    def within(self, subject: str) -> Refusal:
        self.subject = subject
        return self

    def __str__(self) -> str:
        place = f"at {place_in(self.stack)}, " if self.stack else ""
        return f"{place}{self.subject} {self.reason}"


def place_in(stack: Sequence[Location]) -> str:
    """The innermost line, and if that is a library's also the user's line that led to it."""
    libraries = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
    )
    own = next((line for line in stack if not line.file.startswith(libraries)), stack[0])
    return str(own) if own is stack[0] else f"{stack[0]} (reached from {own})"


def stack_at(exit: Exit) -> list[Location]:
    """The lines of the frames that are running where a segment ends, innermost first."""
    lines = [] if exit.location is None else [exit.location]
    if exit.snapshot is not None:
        places = [exit.snapshot.frames[number].place for number in reversed(exit.snapshot.active)]
        for place in [place for place in places if not is_hidden(place.globals)][1:]:
            program = place.program
            line = program.spans[max(place.position - 1, 0)].line
            lines.append(Location(program.file, line, program.name))
    return lines


def stored_line(location: Location | None) -> str:
    """A file that is handed on should not show its maker's folders."""
    return "" if location is None else str(location._replace(file=os.path.basename(location.file)))


def name_of_callable(function: object) -> str:
    name = getattr(function, "__qualname__", None)
    if type(function) is MethodWrapperType and function.__name__ == "__set__":
        return f"the setter of {name_of_callable(function.__self__)}"
    return f"`{name}`" if type(name) is str else f"a {type(function).__qualname__}"


def unstorable(function: object) -> str:
    return f"calls {name_of_callable(function)}, which a saved program cannot do"
