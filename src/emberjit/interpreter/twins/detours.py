"""Natives that are best called as they are, unless an argument brings Python code with it.

A detour takes the native and the call's arguments. It runs that code where it can be inlined, and
leaves the rest of the work, and every complaint about the arguments, to the native.
"""

from __future__ import annotations

import collections
import io
import itertools
import math
import operator
import os
from types import FunctionType, GeneratorType
from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.primitives import MISSING, is_subtype, lookup, natively, special
from emberjit.interpreter.twins.iterators import Iterator
from emberjit.interpreter.twins.table import detour

HIDDEN_FRAMES = True
ITERATION = ("__iter__",)
_ROUNDINGS = {math.floor: "__floor__", math.ceil: "__ceil__", math.trunc: "__trunc__"}
_ON_FLOATS = "sqrt exp log log2 log10 log1p sin cos tan tanh pow fabs isnan isinf isfinite isclose"
_FACTORY = vars(collections.defaultdict)["default_factory"]
_SET_METHODS = "union intersection difference symmetric_difference issubset"


def has_own(value: Any, name: str) -> bool:
    return type(lookup(type(value), name)) is FunctionType


def _listed(value: Any) -> Any:
    cls = type(value)
    is_lazy = cls is GeneratorType or is_subtype(cls, Iterator) or has_own(value, "__iter__")
    # Unlike `list`, a comprehension does not ask for the length.
    return [item for item in value] if is_lazy else value


@detour(ITERATION, frozenset, collections.deque, math.fsum, collections.OrderedDict.fromkeys)
@detour(ITERATION, itertools.permutations, itertools.combinations_with_replacement)
def drain_first(native: Any, iterable: Any, /, *others: Any, **keywords: Any) -> Any:
    return natively(native, _listed(iterable), *others, **keywords)


@detour(ITERATION, bytes.join, set.difference_update, set.intersection_update)
@detour(ITERATION, *[getattr(cls, n) for cls in (set, frozenset) for n in _SET_METHODS.split()])
def drain_others(native: Any, owner: Any, /, *iterables: Any) -> Any:
    return natively(native, owner, *[_listed(iterable) for iterable in iterables])


@detour(ITERATION, list.__setitem__)
def assign_items(native: Any, items: Any, index: Any, value: Any, /) -> Any:
    return natively(native, items, index, _listed(value) if type(index) is slice else value)


@detour(ITERATION, collections.deque.extend, collections.deque.extendleft)
def extend_deque(native: Any, items: Any, iterable: Any, /) -> None:
    add = collections.deque.append if native.__name__ == "extend" else collections.deque.appendleft
    for item in list(iterable) if iterable is items else iterable:
        add(items, item)


@detour(ITERATION, vars(collections)["_count_elements"])
def count_elements(native: Any, counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@detour(("__contains__", "__getitem__", "__setitem__"), collections.OrderedDict.setdefault)
def set_default(native: Any, mapping: Any, /, key: Any, default: Any = None) -> Any:
    if type(mapping) is collections.OrderedDict:
        return natively(native, mapping, key, default)
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@detour(("__init__", "__getitem__", "__setitem__"), collections.OrderedDict.copy)
def copy_ordered(native: Any, mapping: Any, /) -> Any:
    made = type(mapping)()
    for key in collections.OrderedDict.__iter__(mapping):
        made[key] = mapping[key]
    return made


@detour(("__init__",), collections.defaultdict.copy)
def copy_with_default(native: Any, mapping: Any, /) -> Any:
    return type(mapping)(_FACTORY.__get__(mapping), mapping)


@detour(ITERATION, io.TextIOWrapper.writelines)
def write_lines(native: Any, file: Any, lines: Any, /) -> None:
    if file.closed:
        natively(native, file, ())
    for line in lines:
        file.write(line)


@detour(("__bytes__", "__iter__"), bytes)
def to_bytes(native: Any, value: Any, /) -> Any:
    method = special(value, "__bytes__")
    if method is not MISSING:
        return natively(refusals.wrong_result, bytes, type(value), "__bytes__", method())
    is_buffer = isinstance(value, (str, bytearray)) or hasattr(value, "__index__")
    return natively(bytes, value if is_buffer else _listed(value))


def _checking(native: Any, name: str) -> None:
    """A native that calls one method, and then looks at what that returns."""

    @detour((name,), native)
    def convert(native: Any, value: Any, /) -> Any:
        if isinstance(value, (str, bytes)) and native is not dir:
            return natively(native, value)
        return natively(refusals.wrong_result, native, type(value), name, special(value, name)())


_checking(complex, "__complex__")
_checking(dir, "__dir__")
_checking(os.fspath, "__fspath__")


@detour(("__round__",), round)
def rounded(native: Any, number: Any, ndigits: Any = None) -> Any:
    if not has_own(number, "__round__"):
        return natively(round, number, ndigits)
    method = special(number, "__round__")
    return method() if ndigits is None else method(ndigits)


@detour(tuple(_ROUNDINGS.values()), *_ROUNDINGS)
def to_integer(native: Any, number: Any, /) -> Any:
    name = _ROUNDINGS[native]
    return special(number, name)() if has_own(number, name) else natively(native, number)


@detour(("__float__",), *[getattr(math, name) for name in _ON_FLOATS.split()])
def on_floats(native: Any, /, *args: Any, **keywords: Any) -> Any:
    numbers = [
        float(arg) if has_own(arg, "__float__") and not isinstance(arg, (int, float)) else arg
        for arg in args
    ]
    return natively(native, *numbers, **keywords)


def _as_index(value: Any) -> Any:
    if type(value) is slice:
        return slice(_as_index(value.start), _as_index(value.stop), _as_index(value.step))
    is_own = has_own(value, "__index__") and not isinstance(value, int)
    return operator.index(value) if is_own else value


@detour(("__index__",), range, bin, hex, oct, chr)
def on_indices(native: Any, /, *args: Any) -> Any:
    return natively(native, *[_as_index(arg) for arg in args])


@detour(("__index__",), *[cls.__getitem__ for cls in (list, tuple, str, bytes, range)], depth=1)
@detour(("__index__",), list.pop, list.__delitem__)
def at_index(native: Any, sequence: Any, index: Any, /) -> Any:
    return natively(native, sequence, _as_index(index))


@detour(("__index__",), operator.mul)
def repeat_sequence(native: Any, left: Any, right: Any, /) -> Any:
    if type(left) in (list, tuple, str) and special(right, "__rmul__") is MISSING:
        return natively(native, left, _as_index(right))
    return natively(native, left, right)


@detour(("__pow__", "__rpow__"), pow)
def power(native: Any, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    if not has_own(base, "__pow__") or has_own(exp, "__rpow__"):
        return natively(pow, base, exp, mod)
    result = special(base, "__pow__")(exp, mod)
    if result is NotImplemented:
        names = ", ".join([f"'{type(part).__name__}'" for part in (base, exp, mod)])
        raise TypeError(f"unsupported operand type(s) for ** or pow(): {names}")
    return result
