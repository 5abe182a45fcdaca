"""Dicts and sets: what stores and fetches. What iterates or compares is a twin."""

from __future__ import annotations

import gc
import itertools
from collections import OrderedDict
from collections.abc import Iterable
from types import FunctionType, MappingProxyType
from typing import Any

from emberjit.bytecode import intrinsics, primitives
from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.machine import Raised
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import call_special
from emberjit.recorder.mappings import entries_of, new_dict, new_mapping, store
from emberjit.recorder.natives.containers import as_written
from emberjit.recorder.plain_data import few_entries
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, NONE, Value, boolean, new_object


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
    return _filled(tracer, source.cls, few_entries(tracer, source))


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


def _any_has(items: Iterable[object], method: str) -> bool:
    """Whether one of the first few has it in Python. A cut is never wrong, so there is no guard."""
    found = (primitives.lookup(type(item), method) for item in itertools.islice(items, 16))
    return any(type(function) is FunctionType for function in found)


def _refuse_stored_hashes(source: Value) -> None:
    """CPython takes the keys of a dict or a set with their hashes, and past any `__iter__`."""
    if source.cls in (dict, set, frozenset):
        if not source.unbuilt and _any_has(source.real, "__hash__"):
            raise Unmodelled
    elif issubclass(source.cls, set | frozenset):
        raise Unmodelled


@models(dict.fromkeys)
def from_keys(tracer: Tracer, source: Value, value: Value = NONE) -> None:
    _refuse_stored_hashes(source)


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

    @models(base.clear)
    def clear(tracer: Tracer, mapping: Value) -> Value:
        check(tracer, mapping)
        if not mapping.unbuilt and _any_has(dict.values(mapping.real), "__del__"):
            raise Unmodelled
        entries_of(tracer, mapping).clear()
        tracer.effect(tracer.shadow(mapping), base.clear)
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
        return as_written(tracer, intrinsics.merge_keywords, target, source, function)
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


@models(set.clear)
def clear_members(tracer: Tracer, members: Value) -> Value:
    entries_of(tracer, members).clear()
    tracer.effect(tracer.shadow(members), set.clear)
    return NONE


@models(set.update)
def update_members(tracer: Tracer, members: Value, source: Value) -> Value | None:
    """A set grows its table at once for another set, which decides its order."""
    _refuse_stored_hashes(source)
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
