"""Lists, tuples, slices and ranges: what stores and fetches. What iterates is a twin."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from emberjit.bytecode import intrinsics, primitives
from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.twins import containers, functions
from emberjit.recorder import classes
from emberjit.recorder.calls import inline
from emberjit.recorder.plain_data import TUPLES, as_builtin, bounds_of, compute, refuse_long
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.restless import is_restless
from emberjit.recorder.sequences import all_items, items_of, new_list, new_tuple
from emberjit.recorder.table import PURE, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, NONE, Value, new_object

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
    return to_tuple(tracer, source) or as_written(
        tracer, intrinsics.positional_arguments, source, function
    )


def as_written(tracer: Tracer, intrinsic: Callable[..., Any], *args: Value) -> Value:
    return inline(tracer, Value(intrinsic), args, {})


@models(list)
def to_list(tracer: Tracer, source: Value) -> Value | None:
    return new_list(all_items(tracer, source)) if is_plain_sequence(tracer, source) else None


@models(sorted)
def sort_long(tracer: Tracer, source: Value, *, key: Value = NONE, reverse: Value = NONE) -> None:
    if key.real is None or key.cls is type(len):
        refuse_long(source)


@models(intrinsics.unpack)
def unpack(tracer: Tracer, source: Value, count: Value) -> Value:
    if is_plain_sequence(tracer, source) and len(items := all_items(tracer, source)) == count.real:
        return new_tuple(items)
    return as_written(tracer, intrinsics.unpack, source, count)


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
    is_whole = window.step in (None, 1) and len(items) == len(all_items(tracer, sequence))
    if sequence.cls is tuple and is_whole:
        return sequence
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
    return extend(tracer, target, source) or as_written(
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
