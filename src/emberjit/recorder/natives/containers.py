"""Lists, tuples, dicts and sets: what stores and fetches. What iterates or compares is a twin."""

from __future__ import annotations

import gc
import operator
from collections import OrderedDict
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from emberjit.bytecode import intrinsics, primitives
from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.machine import Raised
from emberjit.interpreter.twins import containers, functions
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import call_special
from emberjit.recorder.calls import inline
from emberjit.recorder.mappings import entries_of, new_dict, new_mapping, store
from emberjit.recorder.plain_data import TUPLES, as_builtin, bounds_of, compute
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.restless import is_restless
from emberjit.recorder.sequences import all_items, items_of, new_list, new_tuple
from emberjit.recorder.table import PURE, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, NONE, Value, boolean, new_object

PURE.update((containers.sorted_positions, functions.sum_of_numbers, primitives.build_string))
PURE.update(
    getattr(cls, name)
    for cls in (set, frozenset)
    for name in (
        *("union", "intersection", "difference", "symmetric_difference"),
        *("issubset", "issuperset", "isdisjoint", "copy"),
    )
)
PURE.update((frozenset, slice.indices, range.__getitem__, range.__len__, range.__contains__))
PURE.update((vars(range)["__bool__"], range.index, range.count))


def is_plain_sequence(tracer: Tracer, value: Value) -> bool:
    """Whether iterating over a value gives the items that it stores."""
    cls = value.cls
    if cls is list or cls is tuple:
        return True
    return issubclass(cls, list | tuple) and classes.inherits(
        tracer, tracer.type_of(value), "__iter__", list.__iter__, tuple.__iter__
    )


@models(primitives.build_tuple)
def build_tuple(tracer: Tracer, *items: Value) -> Value:
    return new_tuple(items)


@models(primitives.build_list)
def build_list(tracer: Tracer, *items: Value) -> Value:
    return new_list(items)


@models(tuple)
def to_tuple(tracer: Tracer, source: Value) -> Value | None:
    if source.cls is tuple:
        tracer.type_of(source)
        return source
    return new_tuple(all_items(tracer, source)) if is_plain_sequence(tracer, source) else None


@models(intrinsics.positional_arguments)
def positional_arguments(tracer: Tracer, source: Value, function: Value) -> Value:
    if source.cls is list and function.cls is not type(len):
        return new_tuple(items_of(tracer, source).all(tracer, always=True))
    return to_tuple(tracer, source) or _as_written(
        tracer, intrinsics.positional_arguments, source, function
    )


def _as_written(tracer: Tracer, intrinsic: Callable[..., Any], *args: Value) -> Value:
    return inline(tracer, Value(intrinsic), args, {})


@models(list)
def to_list(tracer: Tracer, source: Value) -> Value | None:
    return new_list(all_items(tracer, source)) if is_plain_sequence(tracer, source) else None


@models(intrinsics.unpack)
def unpack(tracer: Tracer, source: Value, count: Value) -> Value:
    if is_plain_sequence(tracer, source) and len(items := all_items(tracer, source)) == count.real:
        return new_tuple(items)
    return _as_written(tracer, intrinsics.unpack, source, count)


@models(list.__len__, tuple.__len__)
def sequence_length(tracer: Tracer, sequence: Value) -> Value:
    return items_of(tracer, sequence).length(tracer)


def fixed_index(tracer: Tracer, index: Value) -> Any:
    """An int, or a slice of ints, that stays the same."""
    if tracer.type_of(index) is slice:
        return slice(*(fixed_index(tracer, part) for part in bounds_of(tracer, index)))
    index = as_builtin(tracer, index)
    if index.cls not in (int, bool) and index.real is not None:
        raise Unmodelled
    if is_restless(tracer, index):
        raise Unmodelled
    return tracer.fix(index)


@models(list.__getitem__, tuple.__getitem__)
def sequence_item(tracer: Tracer, sequence: Value, index: Value) -> Value:
    if index.cls is int:
        stored = items_of(tracer, sequence)
        if stored.known is not None and is_restless(tracer, index):
            if not all(item.fixed and item.cls in ATOMS for item in stored.known):
                raise Unmodelled
            return compute(tracer, operator.getitem, [new_tuple(stored.known), index])
        return stored.item(tracer, index)
    if index.cls is not slice:
        if classes.lookup(tracer, tracer.type_of(index), "__index__") is EMPTY:
            raise Unmodelled
        return tracer.apply(containers.item_at_index, [sequence, index])
    window = fixed_index(tracer, index)
    if window.step == 0:
        raise Unmodelled
    items = all_items(tracer, sequence)[window]
    if issubclass(sequence.cls, list):
        return new_list(items)
    return new_tuple(items, sequence.cls if sequence.cls in TUPLES else tuple)


@models(list.__contains__, tuple.__contains__)
def sequence_contains(tracer: Tracer, sequence: Value, wanted: Value) -> Value | None:
    if wanted.cls not in ATOMS:
        return None
    items = all_items(tracer, sequence)
    if wanted.cls is not float and all(i.cls in ATOMS for i in items):
        return compute(tracer, operator.contains, [new_tuple(items), wanted], total=True)
    return None


@models(list.append)
def append(tracer: Tracer, target: Value, item: Value) -> Value:
    items_of(tracer, target).extend([item])
    tracer.effect(tracer.shadow(target), list.append, item)
    return NONE


@models(list.extend)
def extend(tracer: Tracer, target: Value, source: Value) -> Value | None:
    if source.cls is not list and source.cls is not tuple and source.cls not in TUPLES:
        return None
    added = list(all_items(tracer, source))
    items_of(tracer, target).extend(added)
    tracer.effect(tracer.shadow(target), list.extend, new_tuple(added))
    return NONE


@models(intrinsics.extend_unpacked)
def extend_unpacked(tracer: Tracer, target: Value, source: Value) -> Value:
    return extend(tracer, target, source) or _as_written(
        tracer, intrinsics.extend_unpacked, target, source
    )


def _edit(method: Any, *counts: int, indexed: bool = True, stored: bool = False) -> None:
    """A method that moves items about: it does to the shadow's list what it does to a real one."""

    @models(method)
    def edit(tracer: Tracer, target: Value, *args: Value) -> Value:
        if len(args) not in counts:
            raise Unmodelled
        given: list[Any] = list(args)
        if indexed and args:
            given[0] = fixed_index(tracer, args[0])
        if stored and isinstance(given[0], slice):
            if args[1].cls is not list and args[1].cls is not tuple:
                raise Unmodelled
            given[1] = list(all_items(tracer, args[1]))
            args = (args[0], new_tuple(given[1]))
        items = all_items(tracer, target)
        try:
            result = method(items, *given)
        except (IndexError, ValueError, TypeError, OverflowError):
            raise Unmodelled from None
        tracer.effect(tracer.shadow(target), method, *args)
        return result or NONE


_edit(list.__setitem__, 2, stored=True)
_edit(list.__delitem__, 1)
_edit(list.insert, 2)
_edit(list.pop, 0, 1)
_edit(list.reverse, 0)


@models(list.clear)
def clear_list(tracer: Tracer, target: Value) -> Value:
    items_of(tracer, target).known = []
    tracer.effect(tracer.shadow(target), list.clear)
    return NONE


@models(slice)
def make_slice(tracer: Tracer, first: Value, stop: Value = EMPTY, step: Value = NONE) -> Value:
    start, stop = (NONE, first) if stop is EMPTY else (first, stop)
    return new_object(slice, start=start, stop=stop, step=step)


@models(range)
def make_range(tracer: Tracer, first: Value, stop: Value = EMPTY, step: Value = EMPTY) -> Value:
    start, stop = (Value(0), first) if stop is EMPTY else (first, stop)
    start, stop = as_builtin(tracer, start), as_builtin(tracer, stop)
    stride = 1 if step is EMPTY else fixed_index(tracer, step)
    if start.cls is not int or stop.cls is not int or type(stride) is not int or not stride:
        raise Unmodelled
    bounds = tracer.scalar(start), tracer.scalar(stop)
    if all(type(bound) is int for bound in bounds):
        return Value(range(*bounds, stride))
    return new_object(range, start=start, stop=stop, step=Value(stride))


def _filled(tracer: Tracer, cls: type, pairs: Any) -> Value:
    made = new_mapping(cls)
    entries = entries_of(tracer, made)
    for key, value in pairs:
        entries.put(tracer, key, value)
    return made


@models(primitives.build_dict)
def build_dict(tracer: Tracer, *items: Value) -> Value:
    return _filled(tracer, dict, zip(items[::2], items[1::2]))


@models(primitives.build_keyed_dict)
def build_keyed_dict(tracer: Tracer, keys: Value, *values: Value) -> Value:
    return _filled(tracer, dict, zip(all_items(tracer, keys), values))


@models(primitives.build_set)
def build_set(tracer: Tracer, *items: Value) -> Value:
    return _filled(tracer, set, ((item, NONE) for item in items))


@models(dict.copy, OrderedDict.copy)
def copy_dict(tracer: Tracer, source: Value) -> Value:
    if source.cls not in (dict, OrderedDict) or entries_of(tracer, source).is_restless(tracer):
        raise Unmodelled
    return _filled(tracer, source.cls, entries_of(tracer, source).all(tracer).values())


def _key_error(tracer: Tracer, key: Value) -> Raised:
    return Raised(tracer.new_exception(KeyError, key))


@models(dict.__getitem__)
def dict_item(tracer: Tracer, mapping: Value, key: Value) -> Value:
    value = entries_of(tracer, mapping).get(tracer, key)
    if value is not EMPTY:
        return value
    if classes.lookup(tracer, mapping.cls, "__missing__") is EMPTY:
        raise _key_error(tracer, key)
    return call_special(tracer, mapping, "__missing__", key)


@models(dict.get)
def dict_get(tracer: Tracer, mapping: Value, key: Value, default: Value = NONE) -> Value:
    value = entries_of(tracer, mapping).get(tracer, key)
    return default if value is EMPTY else value


@models(dict.__contains__, set.__contains__, frozenset.__contains__)
def has_key(tracer: Tracer, mapping: Value, key: Value) -> Value:
    return boolean(entries_of(tracer, mapping).get(tracer, key) is not EMPTY)


@models(dict.__len__, set.__len__, frozenset.__len__)
def mapping_length(tracer: Tracer, mapping: Value) -> Value:
    return entries_of(tracer, mapping).length(tracer)


def _changing(base: Any) -> None:
    """An OrderedDict keeps a list of its own, which the methods of `dict` would pass by."""

    def check(tracer: Tracer, mapping: Value, *, exact: bool = False) -> None:
        if entries_of(tracer, mapping).base is not base or (
            exact and base is OrderedDict and mapping.cls is not base
        ):
            raise Unmodelled

    @models(base.__setitem__)
    def set_entry(tracer: Tracer, mapping: Value, key: Value, value: Value) -> Value:
        check(tracer, mapping)
        store(tracer, mapping, key, value)
        return NONE

    @models(base.__delitem__)
    def delete_entry(tracer: Tracer, mapping: Value, key: Value) -> Value:
        check(tracer, mapping)
        take(tracer, mapping, key, EMPTY)
        return NONE

    @models(base.pop)
    def pop(tracer: Tracer, mapping: Value, key: Value, default: Value = EMPTY) -> Value:
        check(tracer, mapping, exact=True)
        return take(tracer, mapping, key, default)

    @models(base.setdefault)
    def set_default(tracer: Tracer, mapping: Value, key: Value, default: Value = NONE) -> Value:
        check(tracer, mapping, exact=True)
        value = entries_of(tracer, mapping).get(tracer, key)
        if value is EMPTY:
            store(tracer, mapping, key, value := default)
        return value


def take(tracer: Tracer, mapping: Value, key: Value, default: Value) -> Value:
    value = entries_of(tracer, mapping).get(tracer, key)
    if value is not EMPTY:
        store(tracer, mapping, key, EMPTY)
        return value
    if default is EMPTY:
        raise _key_error(tracer, key)
    return default


_changing(dict)
_changing(OrderedDict)


def _steady_pairs(tracer: Tracer, target: Value, source: Value) -> list[tuple[Value, Value]] | None:
    """A dict's entries, if storing them in another cannot be interrupted half-way."""
    if source.cls is not dict or entries_of(tracer, target).base is not dict:
        return None
    pairs = list(entries_of(tracer, source).all(tracer).values())
    return None if any(entries_of(tracer, side).unsteady for side in (target, source)) else pairs


@models(dict.update)
def update(tracer: Tracer, target: Value, source: Value) -> Value | None:
    if source.cls is dict and entries_of(tracer, source).is_restless(tracer):
        raise Unmodelled
    pairs = _steady_pairs(tracer, target, source)
    if pairs is None:
        return None
    for key, value in pairs:
        store(tracer, target, key, value)
    return NONE


@models(intrinsics.merge_keywords)
def merge_keywords(tracer: Tracer, target: Value, source: Value, function: Value) -> Value:
    pairs = _steady_pairs(tracer, target, source)
    entries = entries_of(tracer, target)
    if pairs is None or any(entries.get(tracer, key) is not EMPTY for key, _ in pairs):
        return _as_written(tracer, intrinsics.merge_keywords, target, source, function)
    for key, value in pairs:
        store(tracer, target, key, value)
    return NONE


@models(set.add)
def add_member(tracer: Tracer, members: Value, item: Value) -> Value:
    store(tracer, members, item, NONE)
    return NONE


@models(set.discard)
def discard_member(tracer: Tracer, members: Value, item: Value) -> Value:
    store(tracer, members, item, EMPTY)
    return NONE


@models(set.remove)
def remove_member(tracer: Tracer, members: Value, item: Value) -> Value:
    return take(tracer, members, item, EMPTY)


@models(set.update)
def update_members(tracer: Tracer, members: Value, source: Value) -> Value | None:
    """A set grows its table at once for another set, which decides its order."""
    entries = entries_of(tracer, members)
    if entries.mirror is None or source.cls not in (set, frozenset):
        return None
    theirs = source.real if source.fixed else entries_of(tracer, source).mirror
    if theirs is None or not all(type(item) in ATOMS for item in theirs):
        return None
    entries.move(set.update, theirs)
    if type(theirs) is not frozenset:
        entries.moves = None
    for item in list(theirs):
        entries.put(tracer, Value(item), NONE)
    return NONE


@models(locals)
def local_variables(tracer: Tracer) -> Value:
    return new_dict(tracer.variables(tracer.frames[-1]))


@models(globals)
def global_variables(tracer: Tracer) -> Value:
    return Value(tracer.frames[-1].globals)


@models(MappingProxyType)
def make_proxy(tracer: Tracer, mapping: Value) -> Value:
    if not issubclass(tracer.type_of(mapping), dict):
        raise Unmodelled
    return new_object(MappingProxyType, mapping=mapping)


def _through_proxy(name: str) -> None:
    @models(getattr(MappingProxyType, name))
    def forward(tracer: Tracer, proxy: Value, *args: Value) -> Value:
        if proxy.unbuilt:
            mapping = fields.get(tracer, proxy, "mapping")
        else:
            mapping = tracer.load(proxied(proxy.real), proxied, proxy.operand)
        return call_special(tracer, mapping, name, *args)


def proxied(proxy: MappingProxyType[Any, Any]) -> Any:
    return gc.get_referents(proxy)[0]


for _name in (
    "__getitem__",
    "__contains__",
    "__len__",
    "__iter__",
    "get",
    "keys",
    "values",
    "items",
):
    _through_proxy(_name)
