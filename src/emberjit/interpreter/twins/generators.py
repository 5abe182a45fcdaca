"""The methods of generators and coroutines, and asynchronous generators on top of them."""

from __future__ import annotations

import sys
import warnings
from collections import abc
from types import AsyncGeneratorType, CoroutineType, GeneratorType, TracebackType
from typing import Any

from emberjit.bytecode.awaiting import Yielded
from emberjit.bytecode.intrinsics import is_exception_class
from emberjit.bytecode.primitives import MISSING, is_subtype, natively, report_unraisable
from emberjit.interpreter.twins.table import StandIn, twin_of

HIDDEN_FRAMES = True
CLOSE_RETURNS = sys.version_info >= (3, 13)


def _exception(kind: Any, value: Any, traceback: Any) -> Any:
    """What `throw` makes of its arguments, or MISSING if they are wrong."""
    if traceback is not None and type(traceback) is not TracebackType:
        return MISSING
    if is_exception_class(kind):
        if not is_subtype(type(value), kind):
            value = kind(*(() if value is None else value if type(value) is tuple else (value,)))
    elif is_exception_class(type(kind)) and value is None:
        value = kind
    else:
        return MISSING
    if not is_exception_class(type(value)):
        return MISSING
    if traceback is not None:
        value.__traceback__ = traceback
    return value


@twin_of(GeneratorType.throw, CoroutineType.throw)
def throw(generator: Any, kind: Any, value: Any = None, traceback: Any = None, /) -> Any:
    error = _exception(kind, value, traceback)
    if error is MISSING:
        return natively(type(generator).throw, generator, kind, value, traceback)
    return generator.throw(error)


@twin_of(GeneratorType.close, CoroutineType.close)
def close(generator: Any, /) -> Any:
    try:
        generator.throw(GeneratorExit())
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if CLOSE_RETURNS else None
    raise RuntimeError(f"{type(generator).__name__} ignored GeneratorExit")


def finalize(generator: Any) -> None:
    """Close a generator that nothing refers to. What that raises can only be reported."""
    try:
        generator.close()
    except BaseException as error:
        natively(report_unraisable, error)


def warn_unawaited(message: str) -> None:
    try:
        natively(warnings.warn, message, RuntimeWarning)
    except BaseException as error:
        natively(report_unraisable, error)


class AsyncGenerator(StandIn):
    """`body` is a generator that yields `Yielded` items, and whatever its awaits yield."""

    __slots__ = ("body",)
    stands_for = AsyncGeneratorType
    body: Any

    def __aiter__(self) -> Any:
        return self

    def __anext__(self) -> AsyncStep:
        return AsyncStep(self.body, None, MISSING, False)

    def asend(self, value: Any) -> AsyncStep:
        return AsyncStep(self.body, value, MISSING, False)

    def athrow(self, kind: Any, value: Any = None, traceback: Any = None) -> AsyncStep:
        return AsyncStep(self.body, None, _exception(kind, value, traceback), False)

    def aclose(self) -> AsyncStep:
        return AsyncStep(self.body, None, GeneratorExit(), True)

    def native(self) -> Any:
        if type(self.body) is AsyncGeneratorType:
            return self.body
        real = _go_on(self.body)
        try:
            real.asend(None).send(None)
        except StopIteration:
            return real
        raise AssertionError("the first step of `_go_on` awaits nothing")


async def _go_on(body: Any) -> abc.AsyncGenerator[Any, Any]:
    item = None
    while True:
        try:
            step = AsyncStep(body, (yield item), MISSING, False)
        except BaseException as error:
            step = AsyncStep(body, None, error, False)
        try:
            item = await step
        except StopAsyncIteration:
            return


def _step_class() -> type:
    step: Any = _go_on(None).aclose()
    step.close()
    return type(step)


class AsyncStep(StandIn):
    """The awaitable that runs an asynchronous generator to its next item."""

    __slots__ = ("body", "closing", "error", "started", "value")
    stands_for = _step_class()

    def __init__(self, body: Any, value: Any, error: Any, closing: bool) -> None:
        self.body, self.value, self.error, self.closing = body, value, error, closing
        self.started = False

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        if self.started or value is not None:
            return self._run(self.body.send, value)
        if self.error is MISSING:
            return self._run(self.body.send, self.value)
        return self._run(self.body.throw, self.error)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Any:
        return self._run(self.body.throw, _exception(kind, value, traceback))

    def close(self) -> None:
        self.started = True

    def _run(self, method: Any, argument: Any) -> Any:
        self.started = True
        try:
            item = method(argument)
        except StopIteration:
            item = MISSING
        except GeneratorExit:
            if not self.closing:
                raise
            item = MISSING
        if item is MISSING:
            raise StopIteration if self.closing else StopAsyncIteration
        if type(item) is not Yielded:
            return item
        if self.closing:
            raise RuntimeError("async generator ignored GeneratorExit")
        raise StopIteration(item.value)

    def native(self) -> Any:
        if type(self.body) is not AsyncGeneratorType:
            return self
        if self.closing:
            return self.body.aclose()
        return (
            self.body.asend(self.value) if self.error is MISSING else self.body.athrow(self.error)
        )
