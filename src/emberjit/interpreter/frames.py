"""A function's activation, and how a call's arguments fill it."""

from __future__ import annotations

import builtins
import enum
import inspect
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from emberjit.bytecode import Instruction, Program

V = TypeVar("V")


class _Empty:
    def __repr__(self) -> str:
        return "EMPTY"


# No value: an unbound variable, CPython's NULL, or the result of a call that has not returned.
EMPTY: Any = _Empty()


class Status(enum.Enum):
    CREATED = enum.auto()
    SUSPENDED = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()


_CREATED, _RUNNING = Status.CREATED, Status.RUNNING  # quicker to read than an enum's members


class Frame(Generic[V]):
    """`position` is that of the next instruction, and `handled` the exception being handled.

    A generator that `next(generator, default)` resumed returns that `default` when it finishes.
    A function with a `default` has interrupted the frame below it, and returns nothing to it.
    """

    __slots__ = (
        "default",
        "globals",
        "handled",
        "hidden",
        "position",
        "program",
        "stack",
        "status",
        "variables",
    )

    def __init__(self, program: Program, namespace: dict[str, Any], variables: list[V]) -> None:
        self.program = program
        self.globals = namespace
        self.hidden = "HIDDEN_FRAMES" in namespace and is_hidden(namespace)
        self.variables = variables
        self.stack: list[V] = []
        self.position = 0
        self.handled: V = EMPTY
        self.default: V = EMPTY
        self.status = _CREATED if program.resumable else _RUNNING

    @property
    def current(self) -> Instruction:
        """The instruction that is running, or at which the frame waits."""
        return self.program.instructions[self.position - 1 if self.position else 0]

    @property
    def builtins(self) -> dict[str, Any]:
        found = self.globals.get("__builtins__", builtins)
        return vars(found) if isinstance(found, ModuleType) else found


def is_hidden(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that stands in for C code."""
    return "HIDDEN_FRAMES" in namespace and namespace["__name__"].startswith("emberjit.")


class Binding(NamedTuple, Generic[V]):
    """The named parameters in order, EMPTY where a default is needed, and what is left over."""

    named: list[V]
    extra: Sequence[V]
    extra_keywords: dict[str, V]


def bind(program: Program, args: Sequence[V], keywords: Mapping[str, V]) -> Binding[V] | None:
    """Match arguments to parameters, or give None where the call is a TypeError."""
    count = program.positional
    if len(args) == count and not keywords and not program.keyword_only:
        return Binding(list(args), (), {})
    extra = args[count:]
    if extra and not program.flags & inspect.CO_VARARGS:
        return None
    named = list(args[:count])
    total = count + program.keyword_only
    named += [EMPTY] * (total - len(named))
    extra_keywords = {}
    if keywords:
        names = program.variables[program.positional_only : total]
        for name, value in keywords.items():
            if name in names:
                index = program.positional_only + names.index(name)
                if named[index] is not EMPTY:
                    return None
                named[index] = value
            elif program.flags & inspect.CO_VARKEYWORDS:
                extra_keywords[name] = value
            else:
                return None
    return Binding(named, extra, extra_keywords)
