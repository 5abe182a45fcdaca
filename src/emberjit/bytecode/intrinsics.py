"""What CPython's larger instructions mean, in Python."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import CoroutineType, GeneratorType, ModuleType
from typing import Any

from emberjit.bytecode.primitives import (
    MISSING,
    has_flag,
    is_subtype,
    lookup,
    reraise,
    special,
    type_name,
)

HIDDEN_FRAMES = True
EXCEPTION_FLAG = 1 << 30
SIZED_IN_MESSAGES = (list, tuple, dict) if sys.version_info >= (3, 14) else ()


class Yielded:
    """What an asynchronous generator yields, as opposed to what it passes on from an await."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def is_iterable(value: Any) -> bool:
    cls = type(value)
    return lookup(cls, "__iter__") is not MISSING or lookup(cls, "__getitem__") is not MISSING


def _unpacker(value: Any) -> Any:
    if not is_iterable(value):
        raise TypeError(f"cannot unpack non-iterable {type_name(type(value))} object")
    return iter(value)


def unpack(value: Any, count: int) -> tuple[Any, ...]:
    iterator, items = _unpacker(value), []
    for found in range(count):
        item = next(iterator, MISSING)
        if item is MISSING:
            raise ValueError(f"not enough values to unpack (expected {count}, got {found})")
        items.append(item)
    if next(iterator, MISSING) is not MISSING:
        got = f", got {len(value)}" if type(value) in SIZED_IN_MESSAGES else ""
        raise ValueError(f"too many values to unpack (expected {count}{got})")
    return tuple(items)


def unpack_starred(value: Any, before: int, after: int) -> tuple[Any, ...]:
    items = list(_unpacker(value))
    end = len(items) - after
    if end < before:
        expected = f"expected at least {before + after}, got {len(items)}"
        raise ValueError(f"not enough values to unpack ({expected})")
    return (*items[:before], items[before:end], *items[end:])


def extend_unpacked(target: list[Any], value: Any) -> None:
    if not is_iterable(value):
        raise TypeError(f"Value after * must be an iterable, not {type_name(type(value))}")
    target.extend(value)


def update_unpacked(target: dict[Any, Any], value: Any) -> None:
    if not hasattr(value, "keys"):
        raise TypeError(f"'{type_name(type(value))}' object is not a mapping")
    target.update(value)


def _describe(function: Any) -> str:
    name = getattr(function, "__qualname__", None)
    if name is None:
        return str(function)
    module = getattr(function, "__module__", None)
    return f"{name}()" if module in (None, "builtins") else f"{module}.{name}()"


def merge_keywords(target: dict[Any, Any], value: Any, function: Any) -> None:
    if not hasattr(value, "keys"):
        kind = type_name(type(value))
        raise TypeError(f"{_describe(function)} argument after ** must be a mapping, not {kind}")
    added: dict[Any, Any] = {}
    added.update(value)
    for key in added:
        if key in target:
            repeated = f"multiple values for keyword argument '{key}'"
            raise TypeError(f"{_describe(function)} got {repeated}")
    target.update(added)


def positional_arguments(value: Any, function: Any) -> tuple[Any, ...]:
    if not is_iterable(value):
        kind = type_name(type(value))
        raise TypeError(f"{_describe(function)} argument after * must be an iterable, not {kind}")
    return tuple(value)


def delete_global(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise NameError(f"name '{name}' is not defined", name=name)
    del namespace[name]


def import_from(module: ModuleType, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is not MISSING:
        return found
    package = getattr(module, "__name__", "<unknown module name>")
    found = sys.modules.get(f"{package}.{name}", MISSING)
    if found is not MISSING:
        return found
    path = getattr(module, "__file__", None)
    message = f"cannot import name {name!r} from {package!r} ({path or 'unknown location'})"
    raise ImportError(message, name=package, path=path)


def is_exception_class(value: Any) -> bool:
    return is_subtype(type(value), type) and has_flag(value, EXCEPTION_FLAG)


def _instantiate(value: Any, complaint: str) -> Any:
    if is_exception_class(value):
        instance = value()
        if not is_exception_class(type(instance)):
            raise TypeError(
                f"calling {value!r} should have returned an instance of BaseException, "
                f"not {type(instance)!r}"
            )
        return instance
    if not is_exception_class(type(value)):
        raise TypeError(complaint)
    return value


def exception_to_raise(value: Any, cause: Any = MISSING) -> Any:
    error = _instantiate(value, "exceptions must derive from BaseException")
    if cause is not MISSING:
        if cause is not None:
            cause = _instantiate(cause, "exception causes must derive from BaseException")
        object.__setattr__(error, "__cause__", cause)
    return error


def exception_matches(error: BaseException, wanted: Any) -> bool:
    matches = False
    for cls in wanted if is_subtype(type(wanted), tuple) else (wanted,):
        if not is_exception_class(cls):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        matches = matches or is_subtype(type(error), cls)
    return matches


def manager_methods(manager: Any, asynchronous: bool) -> tuple[Any, Any]:
    names = ("__aenter__", "__aexit__") if asynchronous else ("__enter__", "__exit__")
    enter = special(manager, names[0])
    leave = MISSING if enter is MISSING else special(manager, names[1])
    if leave is MISSING:
        protocol = "asynchronous context manager" if asynchronous else "context manager"
        missed = "" if enter is MISSING else f" (missed {names[1]} method)"
        kind = type_name(type(manager))
        raise TypeError(f"'{kind}' object does not support the {protocol} protocol{missed}")
    return enter, leave


def exit_with(leave: Callable[..., Any], error: BaseException) -> Any:
    return leave(type(error), error, error.__traceback__)


def delegate_of(value: Any) -> Any:
    return value if type(value) is CoroutineType else iter(value)


def _is_coroutine(value: Any) -> bool:
    if type(value) is GeneratorType:
        return bool(value.gi_code.co_flags & inspect.CO_ITERABLE_COROUTINE)
    return type(value) is CoroutineType


def awaitable_of(value: Any) -> Any:
    if _is_coroutine(value):
        return value
    method = special(value, "__await__")
    if method is MISSING:
        raise TypeError(f"object {type_name(type(value))} can't be used in 'await' expression")
    iterator = method()
    if _is_coroutine(iterator):
        raise TypeError("__await__() returned a coroutine")
    if lookup(type(iterator), "__next__") is MISSING:
        raise TypeError(f"__await__() returned non-iterator of type '{type_name(type(iterator))}'")
    return iterator


def next_awaitable(iterator: Any) -> Any:
    return awaitable_of(anext(iterator))


def send_to(receiver: Any, value: Any) -> tuple[bool, Any]:
    """Whether the receiver has finished, and its result or what it yields."""
    try:
        if value is None and type(receiver) is not CoroutineType:
            return False, next(receiver)
        return False, receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


def throw_to(receiver: Any, error: BaseException) -> tuple[bool, Any]:
    if is_subtype(type(error), GeneratorExit):
        close = getattr(receiver, "close", None)
        if close is not None:
            close()
        reraise(error)
    throw = getattr(receiver, "throw", None)
    if throw is None:
        reraise(error)
    try:
        return False, throw(error)
    except StopIteration as stop:
        return True, stop.value
