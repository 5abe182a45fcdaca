"""The instruction set.

The stack has CPython's depth between CPython's instructions, so its exception tables apply. An
empty stack entry stands for CPython's NULL, and for an unbound variable.

    CONSTANT value, EMPTY, GLOBALS         push
    LOAD i, STORE i, DELETE i, TAKE i      variables; TAKE pushes one, bound or not, and clears it
    MAKE_CELL i, LOAD_CELL i, STORE_CELL i, DELETE_CELL i
    LOAD_GLOBAL name
    POP, COPY n, SWAP n
    SPREAD n                               replace a tuple by its items, the first on top
    JUMP target
    BRANCH target, when                    pop a bool
    BRANCH_IS target, when, constant       pop a value and compare it by identity
    APPLY function, operands, drop         call a fixed function; pop `drop`; push the result
    CALL count, keywords                   below the arguments: a callable, and self or empty
    CALL_UNPACKED                          a callable and an empty entry, a tuple, a dict
    CALLEE n                               copy the callable from the pair at depths n and n + 1
    RETURN, YIELD, RAISE, RERAISE, HANDLED, PUSH_HANDLED, POP_HANDLED, SET_HANDLED

An instruction makes at most one call, as its last act. That is what lets a recording stop
between any two of them. The rest of Python is `APPLY` of built-ins and of `intrinsics`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
JUMPS = frozenset({"JUMP", "BRANCH", "BRANCH_IS"})


class UnknownBytecodeError(Exception):
    """A code object has an instruction that is not decoded, so it can only be called natively."""


class Fixed(NamedTuple):
    """A constant operand of `APPLY`. Other operands are places on the stack, 1 for the top."""

    value: Any


class Handler(NamedTuple):
    """Where an exception goes. The stack is cut to `depth`, or kept if that is None."""

    target: int
    depth: int | None
    pushes_position: bool


class Instruction(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    line: int
    handler: Handler | None


class Span(NamedTuple):
    """The source text of an instruction. Columns count from 1, and 0 stands for none."""

    line: int
    end_line: int
    column: int
    end_column: int


def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that code mentions, with that of the functions inside it."""
    inner = (_names_in(constant) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(code.co_names).union(*inner)


class Program:
    """A decoded function body. It does not keep its code object alive.

    `preamble` is what the call itself applies to a generator expression's only argument.
    """

    def __init__(
        self,
        code: CodeType,
        instructions: list[Instruction],
        spans: list[Span],
        preamble: Callable[[Any], Any] | None = None,
    ) -> None:
        self.instructions = instructions
        # What the recorder has made of each instruction that it has reached.
        self.prepared: list[Any] = [None] * len(instructions)
        self.spans = spans
        self.preamble = preamble
        self.name = code.co_name
        self.qualname = code.co_qualname
        self.file = code.co_filename
        self.first_line = code.co_firstlineno
        self.flags = code.co_flags
        self.resumable = bool(code.co_flags & RESUMABLE)
        self.positional = code.co_argcount
        self.positional_only = code.co_posonlyargcount
        self.keyword_only = code.co_kwonlyargcount
        cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
        self.variables = code.co_varnames + cells + code.co_freevars
        self.free = len(code.co_freevars)
        self.names = _names_in(code)
        self.cells = frozenset(code.co_cellvars + code.co_freevars)

    @functools.cached_property
    def returns_none(self) -> bool:
        """Whether that is evident from the instructions alone."""
        listed = self.instructions
        targets = {each.arguments[0] for each in listed if each.name in JUMPS}
        return all(
            at not in targets
            and listed[at - 1].name == "CONSTANT"
            and listed[at - 1].arguments[0] is None
            for at, each in enumerate(listed)
            if each.name == "RETURN"
        )

    def __repr__(self) -> str:
        return f"<program {self.qualname}>"
