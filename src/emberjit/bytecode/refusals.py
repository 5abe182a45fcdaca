"""Errors in CPython's own words, which change with every version.

Each function here is really called, and makes CPython refuse a statement as it would have refused
the program's. None runs the program's code again: an impostor returns what a method has returned.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from emberjit.bytecode.primitives import type_name

HIDDEN_FRAMES = True
# What is awaited, as numbered by the argument of GET_AWAITABLE.
EXPRESSION, ENTRY, EXIT = range(3)


def _impostor(cls: type, **results: Any) -> Any:
    """An object whose class has the names of `cls`, and methods that return `results`."""
    namespace: dict[str, Any] = {
        name: lambda *_, result=result: result for name, result in results.items()
    }
    namespace |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(type_name(cls), (), namespace)()


def wrong_result(native: Callable[..., Any], cls: type, name: str, result: Any, *args: Any) -> Any:
    """What `native` does when the special method that it calls returns `result`."""
    return native(_impostor(cls, **{name: result}), *args)


def _start(coroutine: Coroutine[Any, Any, None]) -> None:
    coroutine.send(None)


async def _await(value: Any) -> None:
    await value


async def _enter(manager: Any) -> None:
    async with manager:
        pass


def no_manager(value: Any, asynchronous: bool) -> None:
    if asynchronous:
        _start(_enter(value))
    with value:
        pass


def no_awaitable(value: Any, role: int = EXPRESSION) -> None:
    if role == EXPRESSION:
        _start(_await(value))
    entered = value if role == ENTRY else _impostor(object, __await__=iter(()))
    _start(_enter(_impostor(object, __aenter__=entered, __aexit__=value)))


def no_arguments(value: Any, function: Callable[..., Any]) -> None:
    function(*value)


def no_keywords(value: Any, function: Callable[..., Any]) -> None:
    function(**value)


def no_class(cls: Any) -> None:
    match None:
        case cls():
            pass


def no_export(module: Any, name: str) -> None:
    exec(f"from module import {name}", {"__builtins__": {"__import__": lambda *_: module}})
