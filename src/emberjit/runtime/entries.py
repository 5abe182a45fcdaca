"""The functions that users call in place of their own."""

from __future__ import annotations

import weakref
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

    def __init__(
        self, entry: Callable[..., Any], again: Callable[..., Any], options: tuple[bool, ...]
    ) -> None:
        self._entry, self._again, self._options = entry, again, options

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._entry(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, (self.__wrapped__, *self._options)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


def coroutine_entry(entry: Callable[..., Any]) -> Callable[..., Any]:
    """Frameworks ask whether a function is a coroutine function before they call it."""

    async def jitted(*args: Any, **keywords: Any) -> Any:
        return await entry(*args, **keywords)

    return jitted


class Compiled:
    """What a jitted module stands for. It is not among its attributes, which are shared.

    One that `rehearses` runs the first call of each entry as plain Python.
    """

    __slots__ = ("__weakref__", "_rehearsed", "dispatcher", "original")

    def __init__(self, original: Any, dispatcher: Dispatcher, *, rehearses: bool) -> None:
        self.original, self.dispatcher = original, dispatcher
        self._rehearsed: dict[str, int] | None = {} if rehearses else None

    def runner(self, name: str, function: object) -> Callable[[Any], Any]:
        """What takes a callable, `args` and `keywords`, for this call of an entry."""
        if self._rehearsed is None or self._rehearsed.get(name) == id(function):
            return self.dispatcher.call
        self._rehearsed[name] = id(function)
        self.dispatcher.calls += 1
        return _call_plainly


def _call_plainly(call: Any) -> Any:
    return call[0](*call[1], **call[2])


_compiled: dict[int, weakref.ref[Compiled]] = {}


def register(jitted: object, compiled: Compiled, *, keep: bool) -> None:
    """Unless asked to `keep` it, this leaves `compiled` to be kept alive by the jitted module."""
    _compiled[id(jitted)] = weakref.ref(compiled)
    weakref.finalize(jitted, _forget, id(jitted), compiled if keep else None).atexit = False


def _forget(identity: int, kept: Compiled | None) -> None:
    del _compiled[identity]


def compiled_of(module: object) -> Compiled | None:
    reference = _compiled.get(id(module))
    return None if reference is None else reference()


def method_entry(cls: type, name: str, is_bypassed: Callable[[], bool]) -> Callable[..., Any]:
    """`cls`'s method, for a subclass. A jitted instance runs it compiled, on its original."""

    def jitted(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_interpreted() or is_bypassed() or DISABLED.get() or not (found := compiled_of(self)):
            return getattr(cls, name)(self, *args, **keywords)
        function = getattr(type(found.original), name)
        return found.runner(name, function)((function, (found.original, *args), keywords))

    return jitted


def original_method(cls: type, name: str) -> Callable[..., Any]:
    """`cls`'s method, for a subclass. A jitted instance runs it plainly, on its original."""

    def method(self: Any, /, *args: Any, **keywords: Any) -> Any:
        found = compiled_of(self)
        return getattr(cls, name)(found.original if found else self, *args, **keywords)

    return method


def stored_function_entry(name: str, is_bypassed: Callable[[], bool]) -> property:
    """An attribute of the shared `__dict__`, whose function a jitted instance gives compiled."""

    def get(self: Any) -> Any:
        if name not in vars(self):
            raise AttributeError(name)
        function = vars(self)[name]
        if is_interpreted() or not callable(function) or not (found := compiled_of(self)):
            return function

        def jitted(*args: Any, **keywords: Any) -> Any:
            if is_interpreted() or is_bypassed() or DISABLED.get():
                return function(*args, **keywords)
            return found.runner(name, function)((function, args, keywords))

        return jitted

    def put(self: Any, function: Any) -> None:
        vars(self)[name] = function

    return property(get, put, lambda self: vars(self).pop(name))
