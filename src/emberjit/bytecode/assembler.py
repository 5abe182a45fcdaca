"""What a version's translations are written with."""

from __future__ import annotations

import dis
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any, TypeAlias

from emberjit.bytecode.program import JUMPS, RESUMABLE, Fixed, Handler, Instruction, Program, Span

Translation: TypeAlias = Callable[["Assembler", dis.Instruction], None]


class Translations(dict[str, Translation]):
    """CPython's instruction names, each with what it becomes."""

    def of(self, *names: str) -> Callable[[Translation], Translation]:
        def register(translation: Translation) -> Translation:
            self.update(dict.fromkeys(names, translation))
            return translation

        return register


class Assembler:
    """Collects instructions. Jumps name labels; each of CPython's offsets is one."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.span = Span(code.co_firstlineno, code.co_firstlineno, 0, 0)
        self.handler: tuple[Hashable, int | None, bool] | None = None
        self.keywords: tuple[str, ...] = ()
        # What precedes the making of a generator runs at the call, not at the first `next`.
        self.in_preamble = bool(code.co_flags & RESUMABLE)
        self.preamble: Callable[[Any], Any] | None = None
        self._dropped: set[Hashable] = set()
        self._labels: dict[Hashable, int] = {}
        self._emitted: list[tuple[str, tuple[Any, ...], Span, Any]] = []

    def place(self, label: Hashable) -> None:
        self._labels[label] = len(self._emitted)

    def emit(self, name: str, *arguments: Any) -> None:
        self._emitted.append((name, arguments, self.span, self.handler))

    def retract(self, name: str) -> tuple[Any, ...] | None:
        """Take back the last instruction and give its arguments, if it has this name."""
        return self._emitted.pop()[1] if self._emitted[-1][0] == name else None

    def drop_handler(self, label: Hashable) -> None:
        """Exceptions that would go to this label leave the frame instead."""
        self._dropped.add(label)

    def apply(self, function: Callable[..., Any], *operands: int | Fixed, drop: int) -> None:
        self.emit("APPLY", function, operands, drop)

    def consume(self, function: Callable[..., Any], count: int) -> None:
        """Replace the top `count` values by the result of calling `function` on them."""
        self.apply(function, *range(count, 0, -1), drop=count)

    def perform(self, function: Callable[..., Any], *operands: int | Fixed, drop: int) -> None:
        self.apply(function, *operands, drop=drop)
        self.emit("POP")

    def finish(self) -> Program:
        labels = self._labels
        instructions = [
            Instruction(
                name,
                (labels[arguments[0]], *arguments[1:]) if name in JUMPS else arguments,
                span.line,
                None
                if handler is None or handler[0] in self._dropped
                else Handler(labels[handler[0]], handler[1], handler[2]),
            )
            for name, arguments, span, handler in self._emitted
        ]
        return Program(self.code, instructions, [each[2] for each in self._emitted], self.preamble)
