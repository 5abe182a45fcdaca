"""The table of twins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

TWINS: dict[object, Callable[..., Any]] = {}


def twin_of(*natives: object) -> Callable[[F], F]:
    """Declare what native callables do. A call that does not fit the twin's signature is native."""

    def register(twin: F) -> F:
        TWINS.update(dict.fromkeys(natives, twin))
        return twin

    return register


class Detour(NamedTuple):
    """`function` takes a native and its arguments, and does what the native would.

    It is used when an argument, or an item at most `depth` containers down, has one of `methods`
    written in Python.
    """

    function: Callable[..., Any] | None
    methods: tuple[str, ...]
    depth: int


DETOURS: dict[object, Detour] = {}


def detour(methods: tuple[str, ...], *natives: object, depth: int = 0) -> Callable[[F], F]:
    def register(function: F) -> F:
        DETOURS.update(dict.fromkeys(natives, Detour(function, methods, depth)))
        return function

    return register


class StandIn:
    """An object that takes the place of a native one, such as an iterator, inside segments.

    To the program its type is `stands_for`. It stays unbuilt across cuts; if it escapes, it is
    replaced by what `native` returns.
    """

    __slots__ = ()
    stands_for: Any

    def native(self) -> Any:
        raise NotImplementedError
