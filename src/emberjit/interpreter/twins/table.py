"""The table of twins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

TWINS: dict[object, Callable[..., Any]] = {}


def twin_of(*natives: object) -> Callable[[F], F]:
    """Declare what native callables do. A call that does not fit the twin's signature is native."""

    def register(twin: F) -> F:
        TWINS.update(dict.fromkeys(natives, twin))
        return twin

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
