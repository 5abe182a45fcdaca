"""What CPython's larger instructions mean, in Python."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.primitives import (
    MISSING,
    has_flag,
    is_subtype,
    lookup,
    natively,
    special,
    type_name,
)

HIDDEN_FRAMES = True
EXCEPTION_FLAG = 1 << 30
SIZED_IN_MESSAGES = (list, tuple, dict) if sys.version_info >= (3, 14) else ()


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
        natively(refusals.no_keywords, value, function)
    added: dict[Any, Any] = {}
    added.update(value)
    for key in added:
        if key in target:
            repeated = f"multiple values for keyword argument '{key}'"
            raise TypeError(f"{_describe(function)} got {repeated}")
    target.update(added)


def positional_arguments(value: Any, function: Any) -> tuple[Any, ...]:
    if not is_iterable(value):
        natively(refusals.no_arguments, value, function)
    return tuple(value)


def delete_global(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise NameError(f"name '{name}' is not defined", name=name)
    del namespace[name]


def import_from(module: ModuleType, name: str) -> Any:
    found = getattr(module, name, MISSING)
    if found is not MISSING:
        return found
    package = getattr(module, "__name__", None)
    found = sys.modules.get(f"{package}.{name}", MISSING)
    if found is MISSING:
        natively(refusals.no_export, module, name)
    return found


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


def manager_method(manager: Any, name: str) -> Any:
    method = special(manager, name)
    if method is MISSING:
        natively(refusals.no_manager, manager, name in ("__aenter__", "__aexit__"))
    return method


def manager_methods(manager: Any, asynchronous: bool) -> tuple[Any, Any]:
    if asynchronous:
        return manager_method(manager, "__aenter__"), manager_method(manager, "__aexit__")
    return manager_method(manager, "__enter__"), manager_method(manager, "__exit__")


def exit_with(leave: Callable[..., Any], error: BaseException) -> Any:
    return leave(type(error), error, error.__traceback__)


def interleaved(template: Any, strings: tuple[str, ...], interpolations: tuple[Any, ...]) -> Any:
    return template(*[part for pair in zip(strings, interpolations) for part in pair], strings[-1])
