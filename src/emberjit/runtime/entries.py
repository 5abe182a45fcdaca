"""The functions that users call in place of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from emberjit.bytecode.primitives import is_interpreted
from emberjit.runtime.dispatch import DISABLED, Dispatcher

# A jitted function inside another is inlined, and leaves no frame for the program to see.
HIDDEN_FRAMES = True


def function_entry(
    target: Callable[..., Any], dispatcher: Dispatcher, is_bypassed: Callable[[], bool]
) -> Callable[..., Any]:
    call, is_disabled = dispatcher.call, DISABLED.get

    def jitted(*args: Any, **keywords: Any) -> Any:
        if is_interpreted() or is_bypassed() or is_disabled():
            return target(*args, **keywords)
        return call((target, args, keywords))

    return jitted


class JittedObject:
    """What stands for a bound method, a partial or another callable object.

    A function would bind as a method, and a deep copy of it would go on calling the original.
    """

    __wrapped__: Any

    def __init__(self, entry: Callable[..., Any], again: Callable[..., Any], strict: bool) -> None:
        self._entry, self._again, self._strict = entry, again, strict

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._entry(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, (self.__wrapped__, self._strict)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


def coroutine_entry(entry: Callable[..., Any]) -> Callable[..., Any]:
    """Frameworks ask whether a function is a coroutine function before they call it."""

    async def jitted(*args: Any, **keywords: Any) -> Any:
        return await entry(*args, **keywords)

    return jitted


def method_entry(
    cls: type,
    name: str,
    compiled: dict[int, tuple[Any, Dispatcher]],
    is_bypassed: Callable[[], bool],
) -> Callable[..., Any]:
    """`cls`'s method, for a subclass. Instances listed in `compiled` run it on their originals."""

    def jitted(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_interpreted() or is_bypassed() or DISABLED.get() or id(self) not in compiled:
            return getattr(cls, name)(self, *args, **keywords)
        original, dispatcher = compiled[id(self)]
        return dispatcher.call((getattr(type(original), name), (original, *args), keywords))

    return jitted
