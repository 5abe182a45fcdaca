"""The few operations of CPython that Python has no name for.

Intrinsics and twins are written on these. Each works when it is really called, and a machine that
does not run on real values gives each a meaning of its own.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

# A module with this name among its globals stands in for CPython's C code: its frames are not
# shown to the program, and its globals never change.
HIDDEN_FRAMES = True


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
# The class of what `lazy import` binds a name to until the name is first used, where there is one.
LAZY_IMPORT: type | None = getattr(types, "LazyImportType", None)

_mro = type.__dict__["__mro__"].__get__
_namespace = type.__dict__["__dict__"].__get__
_flags = type.__dict__["__flags__"].__get__


def lookup(cls: type, name: str) -> Any:
    """A class's attribute as it is stored, or MISSING."""
    # A native class may lack its order until one of its attributes is first asked for.
    for base in _mro(cls) or cls.__mro__ or ():
        if name in (namespace := _namespace(base)):
            return namespace[name]
    return MISSING


def special(instance: object, name: str) -> Any:
    """A method found on the type alone, as operators find theirs, or MISSING."""
    found = lookup(type(instance), name)
    bind = lookup(type(found), "__get__")
    return found if bind is MISSING else bind(found, instance, type(instance))


def is_subtype(cls: type, base: type) -> bool:
    """Real inheritance, whatever a metaclass says."""
    return type.__subclasscheck__(base, cls)


def has_flag(cls: type, flag: int) -> bool:
    return bool(_flags(cls) & flag)


def type_name(cls: type) -> str:
    """The name in CPython's error messages, which for some native types has the module too."""
    immutable, heap = has_flag(cls, 1 << 8), has_flag(cls, 1 << 9)
    if (heap and not immutable) or cls.__module__ == "builtins":
        return cls.__name__
    return f"{cls.__module__}.{cls.__name__}"


def natively(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call the function itself, and not its twin."""
    return function(*args, **keywords)


def reraise(error: BaseException) -> NoReturn:
    """Let an exception go on, with the context that it has."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


class _Unraisable:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __del__(self) -> None:
        raise self.error


def report_unraisable(error: BaseException) -> None:
    """Pass an exception that has nowhere to go to `sys.unraisablehook`."""
    _Unraisable(error)


def is_suspended(coroutine: Any) -> bool:
    return bool(coroutine.cr_suspended)


class _Iterable:
    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> Any:
        return self.iterator

    __aiter__ = __iter__


def generator_over(expression: Callable[[Any], Any], iterator: Any) -> Any:
    """Call a generator expression's function, whose preamble has already given `iterator`."""
    return expression(_Iterable(iterator))


def is_interpreted() -> bool:
    """Whether the caller is being recorded."""
    return False


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2]))


def build_keyed_dict(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values))


def build_string(*parts: str) -> str:
    return "".join(parts)


def make_function(code: CodeType, namespace: dict[str, Any]) -> FunctionType:
    """A function whose cells are placeholders until `with_attribute` gives it its closure."""
    return FunctionType(code, namespace, closure=tuple(CellType() for _ in code.co_freevars))


def with_attribute(function: FunctionType, name: str, value: Any) -> FunctionType:
    """Finish a new function. The closure, if there is one, comes first."""
    if name == "__closure__":
        return FunctionType(function.__code__, function.__globals__, closure=value)
    if name == "__annotations__":
        value = build_dict(*value)
    setattr(function, name, value)
    return function
