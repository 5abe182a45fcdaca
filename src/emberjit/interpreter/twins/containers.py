"""The methods of lists, tuples, dicts and sets that iterate or compare."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from emberjit.bytecode.intrinsics import is_iterable
from emberjit.bytecode.primitives import MISSING, is_subtype, lookup, natively
from emberjit.interpreter.twins import iterators
from emberjit.interpreter.twins.table import StandIn, twin_of

HIDDEN_FRAMES = True
_NAMESPACE = vars(SimpleNamespace)["__dict__"]


@twin_of(list)
def new_list(iterable: Any = (), /) -> list[Any]:
    items: list[Any] = []
    items.extend(iterable)
    return items


@twin_of(list.__init__)
def initialize_list(self: list[Any], iterable: Any = (), /) -> None:
    list.clear(self)
    list.extend(self, iterable)


@twin_of(list.extend)
def extend(self: list[Any], iterable: Any, /) -> None:
    cls = type(iterable)
    is_sized = type(lookup(cls, "__len__")) is FunctionType and not is_subtype(cls, StandIn)
    if not is_sized:
        for item in iterable:
            list.append(self, item)
        return
    iterator = iter(iterable)
    # CPython asks how much room to make, which the program's `__len__` may notice.
    try:  # noqa: SIM105
        len(iterable)
    except TypeError:
        pass
    while True:
        item = next(iterator, MISSING)
        if item is MISSING:
            return
        list.append(self, item)


def extended(self: list[Any], iterable: Any) -> list[Any]:
    list.extend(self, iterable)
    return self


@twin_of(tuple)
def new_tuple(iterable: Any = (), /) -> tuple[Any, ...]:
    return tuple(list(iterable))


def new_from_items(create: Callable[..., Any], iterable: Any, *first: Any) -> Any:
    return create(*first, tuple(iterable))


def _raw(sequence: Any) -> Any:
    base: Any = list if is_subtype(type(sequence), list) else tuple
    return base.__iter__(sequence)


@twin_of(list.__contains__, tuple.__contains__)
def contains(self: Any, wanted: Any, /) -> bool:
    for item in _raw(self):  # noqa: SIM110
        if item is wanted or item == wanted:
            return True
    return False


def _position(self: Any, wanted: Any) -> int:
    for position, item in enumerate(_raw(self)):
        if item is wanted or item == wanted:
            return position
    return -1


@twin_of(list.index, tuple.index)
def index(self: Any, wanted: Any, /) -> int:
    position = _position(self, wanted)
    if position < 0:
        natively(([] if is_subtype(type(self), list) else ()).index, wanted)
    return position


@twin_of(list.remove)
def remove(self: list[Any], wanted: Any, /) -> None:
    position = _position(self, wanted)
    if position < 0:
        raise ValueError("list.remove(x): x not in list")
    list.__delitem__(self, position)


@twin_of(list.count, tuple.count)
def count(self: Any, wanted: Any, /) -> int:
    return len([item for item in _raw(self) if item is wanted or item == wanted])


def compare_sequences(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    equality = operation is operator.eq or operation is operator.ne
    length: Any = list.__len__ if is_subtype(type(left), list) else tuple.__len__
    if not equality or length(left) == length(right) or length is tuple.__len__:
        for position, (one, other) in enumerate(zip(_raw(left), _raw(right))):
            if not (one is other or one == other):
                # The comparison may have shortened either list.
                if position >= length(left) or position >= length(right):
                    break
                return operation is operator.ne if equality else operation(one, other)
    return operation(length(left), length(right))


def sorted_positions(keys: list[Any], reverse: bool) -> list[int]:
    """Called as it is: a pure step on plain keys, a native call on others."""
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


@twin_of(sorted)
def sort_copy(iterable: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    return [items[position] for position in sorted_positions(keys, reverse)]


@twin_of(list.sort)
def sort(self: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    items = list.copy(self)
    list.clear(self)
    try:
        items = sorted(items, key=key, reverse=reverse)
    finally:
        is_modified = list.__len__(self) > 0
        list.__setitem__(self, slice(None), items)
    if is_modified:
        raise ValueError("list modified during sort")


def _fill(assign: Callable[..., Any], self: Any, source: Any, named: dict[str, Any]) -> None:
    if source is MISSING:
        pass
    elif is_subtype(type(source), dict) and lookup(type(source), "__iter__") is dict.__iter__:
        for key, value in dict.items(source):
            assign(self, key, value)
    elif hasattr(source, "keys"):
        for key in list(source.keys()):
            assign(self, key, source[key])
    else:
        for position, element in enumerate(source):
            pair = tuple(element) if is_iterable(element) else element
            if type(pair) is not tuple or len(pair) != 2:
                base = OrderedDict if assign is operator.setitem else dict
                natively(base, [(None, None)] * position + [pair])
            assign(self, pair[0], pair[1])
    for key, value in named.items():
        assign(self, key, value)


@twin_of(dict.update, dict.__init__)
def update(self: Any, source: Any = MISSING, /, **named: Any) -> None:
    _fill(dict.__setitem__, self, source, named)


@twin_of(OrderedDict.update, OrderedDict.__init__)
def update_ordered(self: Any, source: Any = MISSING, /, **named: Any) -> None:
    _fill(operator.setitem, self, source, named)


@twin_of(dict)
def new_dict(source: Any = MISSING, /, **named: Any) -> dict[Any, Any]:
    if source is MISSING:
        return named
    made: dict[Any, Any] = {}
    made.update(source, **named)
    return made


def merged(left: dict[Any, Any], right: Any) -> dict[Any, Any]:
    return {**left, **right}


def updated(left: dict[Any, Any], right: Any) -> dict[Any, Any]:
    dict.update(left, right)
    return left


@twin_of(dict.fromkeys)
def from_keys(keys: Any, value: Any = None, /) -> dict[Any, Any]:
    return {key: value for key in keys}


@twin_of(defaultdict.__init__)
def initialize_default(self: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    self.default_factory = factory
    dict.update(self, *args, **named)


@twin_of(defaultdict.__missing__)
def make_default(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    self[key] = value = self.default_factory()
    return value


@twin_of(SimpleNamespace.__init__)
def initialize_namespace(self: Any, /, **named: Any) -> None:
    _NAMESPACE.__get__(self).update(named)


@twin_of(dict.keys, OrderedDict.keys)
def keys(self: Any, /) -> Any:
    return iterators.Keys(self)


@twin_of(dict.values, OrderedDict.values)
def values(self: Any, /) -> Any:
    return iterators.Values(self)


@twin_of(dict.items, OrderedDict.items)
def items(self: Any, /) -> Any:
    return iterators.Items(self)


@twin_of(set.update)
def update_set(self: set[Any], /, *iterables: Any) -> None:
    for iterable in iterables:
        for item in iterable:
            set.add(self, item)


def united(left: set[Any], right: Any) -> set[Any]:
    set.update(left, right)
    return left


@twin_of(set)
def new_set(iterable: Any = (), /) -> set[Any]:
    return {*iterable}


@twin_of(str.join)
def join(self: str, iterable: Any, /) -> Any:
    if type(iterable) is list or not is_iterable(iterable):
        return natively(str.join, self, iterable)
    return str.join(self, list(iter(iterable)))


def item_at_index(sequence: Any, index: Any) -> Any:
    base: Any = list if is_subtype(type(sequence), list) else tuple
    return base.__getitem__(sequence, operator.index(index))


@twin_of(list.copy)
def copy_list(self: list[Any], /) -> list[Any]:
    return list.__getitem__(self, slice(None))
