"""Built-in functions that iterate or call."""

from __future__ import annotations

import builtins
import functools
import math
import sys
from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.intrinsics import is_iterable
from emberjit.bytecode.primitives import MISSING, natively, special
from emberjit.interpreter.twins.table import twin_of

HIDDEN_FRAMES = True
SUM_IS_COMPENSATED = sys.version_info >= (3, 12)
# From Python 3.14 on, it marks the places that a partial leaves for its caller to fill.
PLACEHOLDER = getattr(functools, "Placeholder", MISSING)


@twin_of(any)
def any_true(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@twin_of(all)
def all_true(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def sum_of_numbers(numbers: list[Any], start: Any) -> Any:
    """Called as it is, since Python rounds a sum of floats in its own way."""
    return sum(numbers, start)


@twin_of(sum)
def total(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes, bytearray)):
        return natively(sum, iterable, start)
    numbers: list[Any] | None = [] if SUM_IS_COMPENSATED and type(start) in (int, float) else None
    for item in iterable:
        if numbers is not None:
            if type(item) in (int, float, bool):
                numbers.append(item)
                continue
            start, numbers = sum_of_numbers(numbers, start), None
        start = start + item
    return start if numbers is None else sum_of_numbers(numbers, start)


@twin_of(math.prod)
def product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extreme(native: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    if not args or (len(args) > 1 and default is not MISSING):
        return natively(native, *args, default=default)
    listed = key is None and len(args) == 1 and type(args[0]) in (list, tuple)
    if listed and len(args[0]) > 1 and all([type(item) in (int, float) for item in args[0]]):
        return native(*args[0])
    best = best_key = MISSING
    for item in args[0] if len(args) == 1 else args:
        item_key = item if key is None else key(item)
        if best is MISSING or (item_key > best_key if native is max else item_key < best_key):
            best, best_key = item, item_key
    if best is MISSING:
        return natively(native, ()) if default is MISSING else default
    return best


@twin_of(max)
def greatest(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extreme(max, args, key, default)


@twin_of(min)
def least(*args: Any, key: Any = None, default: Any = MISSING) -> Any:
    return _extreme(min, args, key, default)


@twin_of(functools.reduce)
def reduce(function: Any, iterable: Any, value: Any = MISSING, /) -> Any:
    if not is_iterable(iterable):
        return natively(functools.reduce, function, iterable)
    for item in iterable:
        value = item if value is MISSING else function(value, item)
    return natively(functools.reduce, function, ()) if value is MISSING else value


@twin_of(functools.partial.__call__)
def call_partial(self: Any, /, *args: Any, **keywords: Any) -> Any:
    bound, used = self.args, 0
    if PLACEHOLDER is not MISSING:
        bound = []
        for arg in self.args:
            if arg is not PLACEHOLDER:
                bound.append(arg)
            elif used < len(args):
                bound.append(args[used])
                used += 1
            else:
                return natively(functools.partial.__call__, self, *args, **keywords)
    return self.func(*bound, *args[used:], **{**self.keywords, **keywords})


@twin_of(aiter)
def async_iterator(iterable: Any, /) -> Any:
    method = special(iterable, "__aiter__")
    if method is MISSING:
        return natively(aiter, iterable)
    iterator = method()
    if special(iterator, "__anext__") is MISSING:
        natively(refusals.wrong_result, aiter, type(iterable), "__aiter__", iterator)
    return iterator


@twin_of(anext)
def async_next(iterator: Any, /) -> Any:
    method = special(iterator, "__anext__")
    return natively(anext, iterator) if method is MISSING else method()


@twin_of(builtins.__import__)
def import_module(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """A module that has been imported is only looked up."""
    full = name
    if level:
        package = globals.get("__package__") if type(globals) is dict else None
        parts = package.rsplit(".", level - 1) if type(package) is str and package else []
        full = f"{parts[0]}.{name}".rstrip(".") if len(parts) == level and fromlist else ""
    module = sys.modules.get(full)
    if module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", 0):
        if not fromlist:
            return sys.modules[name.partition(".")[0]]
        if all([item != "*" and hasattr(module, item) for item in fromlist]):
            return module
    return natively(builtins.__import__, name, globals, locals, fromlist, level)
