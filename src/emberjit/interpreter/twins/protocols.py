"""The parts of Python's object protocols that go on after a call has returned."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.primitives import (
    MISSING,
    generator_over,
    is_subtype,
    lookup,
    natively,
    special,
    type_name,
)
from emberjit.interpreter.twins.table import twin_of

HIDDEN_FRAMES = True


def enter(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The frame at the bottom of every jitted call."""
    return function(*args, **keywords)


def itself(value: Any) -> Any:
    return value


def attribute_or_else(
    getter: Any, args: tuple[Any, ...], fallback: Any, owner: Any, name: str, default: Any
) -> Any:
    """Try a getter, then `__getattr__` if there is one, then the default if there is one."""
    try:
        if getter is not MISSING:
            try:
                return getter(*args)
            except AttributeError:
                if fallback is MISSING:
                    raise
        if type(fallback) is FunctionType:
            return fallback(owner, name)
        return special(owner, "__getattr__")(name)
    except AttributeError as error:
        if default is MISSING:
            if error.name is None and error.obj is None:
                error.name, error.obj = name, owner
            raise
    return default


class _Absent:
    __slots__ = ()


ABSENT = _Absent()


@twin_of(hasattr)
def has_attribute(owner: Any, name: str, /) -> bool:
    return getattr(owner, name, ABSENT) is not ABSENT


def cache_unshared(original: Any, attribute: Any, instance: Any, owner: Any) -> Any:
    """`cached_property.__get__` without its lock. The original words the errors."""
    name, cache = attribute.attrname, getattr(instance, "__dict__", None)
    if name is None or type(cache) is not dict:
        return natively(original, attribute, instance, owner)
    if name not in cache:
        cache[name] = attribute.func(instance)
    return cache[name]


def call_special(owner: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
    return special(owner, name)(*args, **keywords)


def discard(function: Callable[..., Any], /, *args: Any) -> None:
    function(*args)


def start_expression(function: Any, preamble: Callable[[Any], Any], iterable: Any) -> Any:
    return generator_over(function, preamble(iterable))


def construct(cls: Any, /, *args: Any, **keywords: Any) -> Any:
    instance = cls.__new__(cls, *args, **keywords)
    if is_subtype(type(instance), cls):
        return initialize(instance, args, keywords)
    return instance


def initialize(instance: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    result = special(instance, "__init__")(*args, **keywords)
    if result is not None:
        raise TypeError(f"__init__() should return None, not '{type_name(type(result))}'")
    return instance


def operate(symbol: str, left: Any, right: Any, *attempts: tuple[Any, str, Any]) -> Any:
    """The first result of (owner, method, other) attempts that is not NotImplemented."""
    for owner, name, other in attempts:
        result = special(owner, name)(other)
        if result is not NotImplemented:
            return result
    if symbol == "==":
        return left is right
    if symbol == "!=":
        return left is not right
    names = f"'{type_name(type(left))}' and '{type_name(type(right))}'"
    if symbol in ("<", "<=", ">", ">="):
        raise TypeError(f"'{symbol}' not supported between instances of {names}")
    if symbol == "+" and type(left) in (list, tuple, str):
        kind, other = type_name(type(left)), type_name(type(right))
        raise TypeError(f'can only concatenate {kind} (not "{other}") to {kind}')
    raise TypeError(f"unsupported operand type(s) for {symbol}: {names}")


@twin_of(object.__ne__)
def not_equal(left: Any, right: Any, /) -> Any:
    equal = special(left, "__eq__")(right)
    return equal if equal is NotImplemented else not equal


def truth_by_method(value: Any) -> Any:
    result = special(value, "__bool__")()
    if type(result) is not bool:
        natively(refusals.wrong_result, bool, type(value), "__bool__", result)
    return result


def truth_by_length(value: Any) -> bool:
    return len(value) > 0


@twin_of(operator.not_)
def negation(value: Any, /) -> bool:
    return not operator.truth(value)


def length(value: Any) -> int:
    result = operator.index(special(value, "__len__")())
    if result < 0:
        raise ValueError("__len__() should return >= 0")
    return result


def converted(value: Any, name: str, wanted: type, /, *args: Any) -> Any:
    """The result of `__str__`, `__int__` and the like."""
    result = special(value, name)(*args)
    if type(result) is wanted or (wanted is str and is_subtype(type(result), str)):
        return result
    return natively(refusals.wrong_result, _CONVERTERS[name], type(value), name, result, *args)


_CONVERTERS: dict[str, Callable[..., Any]] = {
    "__int__": int,
    "__index__": operator.index,
    "__float__": float,
    "__str__": str,
    "__repr__": repr,
    "__format__": format,
}


def hashed(value: Any) -> int:
    result = special(value, "__hash__")()
    if not is_subtype(type(result), int):
        raise TypeError("__hash__ method should return an integer")
    result = operator.index(result)
    return result if -(2**63) <= result < 2**63 and result != -1 else hash(result)


@twin_of(object.__str__)
def default_text(value: Any, /) -> str:
    return repr(value)


@twin_of(object.__format__)
def default_format(value: Any, specification: str, /) -> str:
    return natively(object.__format__, value, specification) if specification else str(value)


def contains_by_method(container: Any, item: Any) -> bool:
    return operator.truth(special(container, "__contains__")(item))


def contains_by_iteration(container: Any, wanted: Any) -> bool:
    for item in container:  # noqa: SIM110
        if item is wanted or item == wanted:
            return True
    return False


def iterator_of(value: Any) -> Any:
    iterator = special(value, "__iter__")()
    if lookup(type(iterator), "__next__") is MISSING:
        natively(refusals.wrong_result, iter, type(value), "__iter__", iterator)
    return iterator


def next_or_default(iterator: Any, default: Any) -> Any:
    try:
        return special(iterator, "__next__")()
    except StopIteration:
        return default


def next_or_stop(iterator: Any) -> Any:
    item = next(iterator, MISSING)
    if item is MISSING:
        raise StopIteration
    return item


def any_of(test: Callable[[Any, Any], bool], value: Any, classes: tuple[Any, ...]) -> bool:
    for cls in classes:  # noqa: SIM110
        if test(value, cls):
            return True
    return False


def checked_by_metaclass(cls: Any, name: str, value: Any) -> bool:
    return operator.truth(special(cls, name)(value))


def is_instance_by_claim(value: Any, cls: type) -> bool:
    """For an object that may pass itself off as another class's through `__class__`."""
    claimed = getattr(value, "__class__", None)
    return claimed is not type(value) and isinstance(claimed, type) and issubclass(claimed, cls)


def subscript_class(cls: Any, key: Any) -> Any:
    return cls.__class_getitem__(key)
