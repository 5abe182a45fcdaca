"""Asynchronous generators, on top of plain ones."""

from __future__ import annotations

import sys
from collections import abc
from types import AsyncGeneratorType
from typing import Any

from emberjit.bytecode.awaiting import Yielded
from emberjit.bytecode.primitives import MISSING
from emberjit.interpreter.twins.generators import thrown_exception, warn_of_signature
from emberjit.interpreter.twins.table import StandIn

HIDDEN_FRAMES = True
# Before 3.13 a step that is closed leaves its generator as it is.
CLOSE_THROWS = sys.version_info >= (3, 13)


def has_hooks() -> bool:
    """Whether an event loop wants to be told of new generators, which must then be real."""
    return any(sys.get_asyncgen_hooks())


class Progress:
    """What the steps of one generator share."""

    __slots__ = ("closed", "running")

    def __init__(self) -> None:
        self.closed = self.running = False


class AsyncGenerator(StandIn):
    """`body` is a generator that yields `Yielded` items, and whatever its awaits yield."""

    __slots__ = ("body", "progress")
    stands_for = AsyncGeneratorType
    body: Any
    progress: Progress

    def __aiter__(self) -> Any:
        return self

    def __anext__(self) -> Step:
        return Step(self.body, self.progress, "asend", None)

    def asend(self, value: Any, /) -> Step:
        return Step(self.body, self.progress, "asend", value)

    def athrow(self, kind: Any, /, *details: Any) -> Any:
        """Wrong arguments are refused only when the step runs."""
        if details:
            warn_of_signature("athrow")
            error = thrown_exception(kind, *details)
            kind = None if error is MISSING else error
        return Step(self.body, self.progress, "athrow", kind)

    def aclose(self) -> Step:
        return Step(self.body, self.progress, "aclose", GeneratorExit())

    def native(self) -> Any:
        if type(self.body) is AsyncGeneratorType:
            return self.body
        real = _go_on(self.body, self.progress)
        real.__name__, real.__qualname__ = self.body.__name__, self.body.__qualname__  # type: ignore[attr-defined]
        try:
            real.asend(None).send(None)
        except StopIteration:
            return real
        raise AssertionError("the first step of `_go_on` awaits nothing")


async def _go_on(body: Any, progress: Progress) -> abc.AsyncGenerator[Any, Any]:
    item = None
    while True:
        try:
            step = Step(body, progress, "asend", (yield item))
        except BaseException as error:
            step = Step(body, progress, "athrow", error)
        try:
            item = await step
        except StopAsyncIteration:
            return


def _step_class() -> type:
    step: Any = _go_on(None, Progress()).asend(None)
    step.close()
    return type(step)


class Step(StandIn):
    """The awaitable that runs an asynchronous generator to its next item.

    `method` names what made it, and `argument` is the value to send or the exception to throw.
    """

    __slots__ = ("argument", "body", "ended", "method", "progress", "real", "started")
    stands_for = _step_class()

    def __init__(self, body: Any, progress: Progress, method: str, argument: Any) -> None:
        self.body, self.progress, self.method, self.argument = body, progress, method, argument
        self.started = self.ended = False
        self.real: Any = None

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any, /) -> Any:
        if self._real() is not None:
            return self.real.send(value)
        self._refuse_reuse()
        if self.started:
            return self._run(self.body.send, value)
        self._refuse_overlap()
        if self.method == "asend":
            return self._run(self.body.send, self.argument if value is None else value)
        if self.progress.closed:
            self.ended = True
            raise StopIteration
        if value is not None:
            raise RuntimeError("can't send non-None value to a just-started coroutine")
        return self._run(self.body.throw, self.argument)

    def throw(self, kind: Any, /, *details: Any) -> Any:
        if self._real() is not None:
            return self.real.throw(kind, *details)
        self._refuse_reuse()
        if CLOSE_THROWS and not self.started:
            self._refuse_overlap()
        return self._run(self.body.throw, kind, *details)

    def close(self) -> None:
        if self._real() is not None:
            self.real.close()
        elif CLOSE_THROWS and not self.ended:
            try:
                self.throw(GeneratorExit)
            except (GeneratorExit, StopIteration, StopAsyncIteration):
                return
            raise RuntimeError("coroutine ignored GeneratorExit")
        self.ended = True

    def _refuse_reuse(self) -> None:
        if self.ended:
            names = "__anext__()/asend()" if self.method == "asend" else "aclose()/athrow()"
            raise RuntimeError(f"cannot reuse already awaited {names}")

    def _refuse_overlap(self) -> None:
        if self.progress.running:
            self.ended = True
            prefix = "anext" if self.method == "asend" else self.method
            raise RuntimeError(f"{prefix}(): asynchronous generator is already running")

    def _run(self, method: Any, *args: Any) -> Any:
        progress, closing = self.progress, self.method == "aclose"
        self.started = progress.running = True
        try:
            item = method(*args)
        except StopIteration:
            item = MISSING
        except BaseException as error:
            self.ended, progress.running, progress.closed = True, False, True
            if not closing or not isinstance(error, GeneratorExit):
                raise
            item = MISSING
        if item is not MISSING and type(item) is not Yielded:
            return item
        self.ended, progress.running = True, False
        if item is MISSING:
            progress.closed = True
            raise StopIteration if closing else StopAsyncIteration
        if closing:
            raise RuntimeError("async generator ignored GeneratorExit")
        raise StopIteration if item.value is None else StopIteration(item.value)

    def _real(self) -> Any:
        """CPython's own step, if the generator has escaped before it started and so is real."""
        if self.real is None and type(self.body) is AsyncGeneratorType:
            args = () if self.method == "aclose" else (self.argument,)
            self.real = getattr(self.body, self.method)(*args)
        return self.real

    def native(self) -> Any:
        return self._real() or self
