"""The stack of frames: calls, returns, generators and the unwinding of exceptions.

A `Machine` knows nothing of what a value is. A subclass supplies that: the plain machine uses the
objects themselves, and the recorder objects with their origins.
"""

from __future__ import annotations

import abc
import inspect
from collections.abc import Mapping, Sequence
from types import CellType
from typing import Any, Generic

from emberjit.bytecode import Program
from emberjit.interpreter.frames import EMPTY, Frame, Status, V


class Raised(Exception):
    """The program raises `value`. One that is `again` keeps its context and its traceback."""

    def __init__(self, value: Any, *, again: bool = False) -> None:
        self.value = value
        self.again = again


class Machine(abc.ABC, Generic[V]):
    def __init__(self, frames: list[Frame[V]]) -> None:
        self.frames = frames
        self.result: V = EMPTY
        self.error: V = EMPTY

    @abc.abstractmethod
    def constant(self, value: object) -> V: ...

    @abc.abstractmethod
    def call(self, function: V, args: Sequence[V], keywords: Mapping[str, V]) -> V:
        """The result, or EMPTY if it comes later, from a frame that the call has pushed."""

    @abc.abstractmethod
    def call_unpacked(self, function: V, args: V, keywords: V) -> V: ...

    @abc.abstractmethod
    def truth(self, value: V) -> bool:
        """Which bool a value is."""

    @abc.abstractmethod
    def is_object(self, value: V, constant: object) -> bool: ...

    @abc.abstractmethod
    def is_instance(self, value: V, cls: type) -> bool: ...

    @abc.abstractmethod
    def is_lazy_import(self, value: V) -> bool: ...

    @abc.abstractmethod
    def items(self, value: V) -> Sequence[V]:
        """What a tuple holds."""

    @abc.abstractmethod
    def load_global(self, frame: Frame[V], name: str) -> V:
        """A global or a built-in, or EMPTY."""

    @abc.abstractmethod
    def new_cell(self, content: V) -> V: ...

    @abc.abstractmethod
    def read_cell(self, cell: V) -> V: ...

    @abc.abstractmethod
    def write_cell(self, cell: V, content: V) -> None: ...

    @abc.abstractmethod
    def new_exception(self, cls: type[BaseException], *args: V, **fields: V) -> V: ...

    @abc.abstractmethod
    def callers_exception(self) -> V:
        """What was being handled when the machine was entered, or EMPTY."""

    @abc.abstractmethod
    def link_context(self, error: V, context: V) -> None: ...

    @abc.abstractmethod
    def extend_traceback(self, error: V, frame: Frame[V]) -> None: ...

    def apply(self, function: Any, args: Sequence[V]) -> V:
        return self.call(self.constant(function), args, {})

    def jump(self, frame: Frame[V], target: int) -> None:
        frame.position = target

    def failure(self, cls: type[BaseException], message: str, **fields: object) -> Raised:
        values = {name: self.constant(value) for name, value in fields.items()}
        return Raised(self.new_exception(cls, self.constant(message), **values))

    def handled(self, *, by_caller: bool = True) -> V:
        for frame in reversed(self.frames):
            if frame.handled is not EMPTY:
                return frame.handled
        return self.callers_exception() if by_caller else EMPTY

    def variables(self, frame: Frame[V]) -> dict[str, V]:
        """What `locals()` shows."""
        found: dict[str, V] = {}
        for index, name in enumerate(frame.program.variables):
            if (value := self._variable(frame, index)) is not EMPTY:
                found.setdefault(name, value)
        return found

    def _variable(self, frame: Frame[V], index: int) -> V:
        value, program = frame.variables[index], frame.program
        if value is EMPTY or program.variables[index] not in program.cells:
            return value
        # An inlined comprehension's variable may have the name, and the place, of a cell.
        return self.read_cell(value) if self.is_instance(value, CellType) else value

    def super_arguments(self, frame: Frame[V]) -> list[V]:
        names = frame.program.variables
        if not frame.program.positional:
            raise self.failure(RuntimeError, "super(): no arguments")
        instance = self._variable(frame, 0)
        if instance is EMPTY:
            raise self.failure(RuntimeError, "super(): arg[0] deleted")
        first_free = len(names) - frame.program.free
        if "__class__" not in names[first_free:]:
            raise self.failure(RuntimeError, "super(): __class__ cell not found")
        cls = self.read_cell(frame.variables[names.index("__class__", first_free)])
        if cls is EMPTY:
            raise self.failure(RuntimeError, "super(): empty __class__ cell")
        return [cls, instance]

    def resume(self, frame: Frame[V], sent: V, *, error: V = EMPTY, default: V = EMPTY) -> V:
        """Run a generator's frame with a value sent or an exception thrown in; like `call`."""
        kind = kind_of(frame.program)
        if frame.status is Status.RUNNING:
            raise self.failure(ValueError, f"{kind} already executing")
        if frame.status is Status.FINISHED:
            if kind == "coroutine":
                raise self.failure(RuntimeError, "cannot reuse already awaited coroutine")
            if error is not EMPTY:
                raise Raised(error, again=True)
            if default is not EMPTY:
                return default
            raise Raised(self.new_exception(StopIteration))
        if error is EMPTY:
            if frame.status is Status.SUSPENDED:
                frame.stack.append(sent)
            elif not self.is_object(sent, None):
                raise self.failure(TypeError, f"can't send non-None value to a just-started {kind}")
        frame.status, frame.default = Status.RUNNING, default
        self.frames.append(frame)
        if error is not EMPTY:
            if frame.handled is not EMPTY:
                self.link_context(error, frame.handled)
            self.trace_through(error, frame)
            raise Raised(error, again=True)
        return EMPTY

    def deliver(self, value: V) -> None:
        """Hand a value to the frame that waits for it."""
        if self.frames:
            self.frames[-1].stack.append(value)
        else:
            self.result = value

    def leave(self, frame: Frame[V], value: V) -> None:
        if not frame.program.resumable:
            self.frames.pop()
            if frame.default is EMPTY:
                self.deliver(value)
            return
        default = frame.default
        args = [] if default is not EMPTY or self.is_object(value, None) else [value]
        self.finish(frame)
        if default is EMPTY:
            raise Raised(self.new_exception(StopIteration, *args))
        self.deliver(default)

    def finish(self, frame: Frame[V]) -> None:
        self.frames.pop()
        frame.status, frame.handled, frame.default = Status.FINISHED, EMPTY, EMPTY
        frame.variables, frame.stack = [], []

    def trace_through(self, error: V, frame: Frame[V]) -> None:
        if not frame.hidden:
            self.extend_traceback(error, frame)

    def unwind(self, error: V, *, again: bool, linked: bool = False) -> None:
        """Go to the nearest handler, or end with `self.error`. `linked`: its context is set."""
        if not again:
            if not linked and (context := self.handled()) is not EMPTY:
                self.link_context(error, context)
            if self.frames:
                self.trace_through(error, self.frames[-1])
        while self.frames:
            frame = self.frames[-1]
            handler = frame.current.handler if frame.position else None
            if handler is not None:
                if handler.depth is not None:
                    del frame.stack[handler.depth :]
                frame.stack += [EMPTY, error] if handler.pushes_position else [error]
                frame.position = handler.target
                return
            self.finish(frame)
            if frame.program.resumable:
                error = self._leaving_generator(frame.program, error)
            if self.frames:
                self.trace_through(error, self.frames[-1])
        self.error = error

    def _leaving_generator(self, program: Program, error: V) -> V:
        stops: list[type[BaseException]] = [StopIteration]
        if program.flags & inspect.CO_ASYNC_GENERATOR:
            stops.append(StopAsyncIteration)
        for stop in stops:
            if self.is_instance(error, stop):
                message = self.constant(f"{kind_of(program)} raised {stop.__name__}")
                fields = {"__cause__": error, "__context__": error}
                return self.new_exception(RuntimeError, message, **fields)
        return error


def kind_of(program: Program) -> str:
    if program.flags & inspect.CO_ASYNC_GENERATOR:
        return "async generator"
    return "coroutine" if program.flags & inspect.CO_COROUTINE else "generator"
