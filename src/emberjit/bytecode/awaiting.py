"""What `await`, `async for` and `yield from` mean, in Python."""

from __future__ import annotations

import inspect
import sys
from types import CoroutineType, GeneratorType
from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.primitives import (
    MISSING,
    is_subtype,
    is_suspended,
    lookup,
    natively,
    report_unraisable,
    reraise,
    special,
    type_name,
)

HIDDEN_FRAMES = True
THROWN_STOP_IS_A_RESULT = sys.version_info >= (3, 12)


class Yielded:
    """What an asynchronous generator yields, as opposed to what it passes on from an await."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def delegate_of(value: Any, can_await: bool) -> Any:
    if type(value) is not CoroutineType:
        return iter(value)
    if not can_await:
        raise TypeError("cannot 'yield from' a coroutine object in a non-coroutine generator")
    return value


def _is_coroutine(value: Any) -> bool:
    if type(value) is GeneratorType:
        return bool(value.gi_code.co_flags & inspect.CO_ITERABLE_COROUTINE)
    return type(value) is CoroutineType


def _iterator_to_await(value: Any, role: int) -> Any:
    if _is_coroutine(value):
        return value
    method = special(value, "__await__")
    if method is MISSING:
        natively(refusals.no_awaitable, value, role)
    iterator = method()
    if _is_coroutine(iterator) or lookup(type(iterator), "__next__") is MISSING:
        natively(refusals.wrong_result, refusals.no_awaitable, type(value), "__await__", iterator)
    return iterator


def awaitable_of(value: Any, role: int) -> Any:
    if type(value) is CoroutineType and is_suspended(value):
        raise RuntimeError("coroutine is being awaited already")
    return _iterator_to_await(value, role)


def async_iterator_of(iterable: Any) -> Any:
    method = special(iterable, "__aiter__")
    if method is MISSING:
        kind = type_name(type(iterable))
        raise TypeError(f"'async for' requires an object with __aiter__ method, got {kind}")
    iterator = method()
    if lookup(type(iterator), "__anext__") is MISSING:
        raise TypeError(
            "'async for' received an object from __aiter__ that does not implement __anext__: "
            + type_name(type(iterator))
        )
    return iterator


def next_awaitable(iterator: Any) -> Any:
    step = anext(iterator)
    try:
        return _iterator_to_await(step, refusals.EXPRESSION)
    except BaseException as error:
        kind = type_name(type(step))
        raise TypeError(f"'async for' received an invalid object from __anext__: {kind}") from error


def send_to(receiver: Any, value: Any) -> tuple[bool, Any]:
    """Whether the receiver has finished, and its result or what it yields."""
    try:
        if value is None and lookup(type(receiver), "__next__") is not MISSING:
            return False, next(receiver)
        return False, receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


def throw_to(receiver: Any, error: Any) -> tuple[bool, Any]:
    if is_subtype(type(error), GeneratorExit):
        try:
            close = getattr(receiver, "close", None)
        except BaseException as failure:
            close = natively(report_unraisable, failure)
        if close is not None:
            close()
        reraise(error)
    throw = getattr(receiver, "throw", None)
    if throw is None:
        if THROWN_STOP_IS_A_RESULT and is_subtype(type(error), StopIteration):
            return True, error.value
        reraise(error)
    try:
        return False, throw(error)
    except StopIteration as stop:
        return True, stop.value
