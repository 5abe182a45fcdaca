"""Truth, length, items and conversions: the built-ins that call one special method."""

from __future__ import annotations

import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.twins import protocols
from emberjit.recorder.attributes import call_special
from emberjit.recorder.calls import call_native, is_known
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import base_of, entries_of
from emberjit.recorder.natives.numbers import arithmetic, negated
from emberjit.recorder.natives.operators import is_builtin
from emberjit.recorder.plain_data import as_builtin, compute
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import items_of
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, FALSE, TRUE, Value, boolean


def _unary(function: Callable[..., Any], method: str) -> None:
    @models(function)
    def operate(tracer: Tracer, value: Value) -> Value:
        if value.cls not in ATOMS:
            return call_special(tracer, value, method)
        if function is operator.neg:
            return negated(tracer, value)
        if function is operator.invert and value.cls is bool and sys.version_info >= (3, 12):
            raise Unmodelled  # it warns
        return compute(tracer, function, [value])


for _function in (operator.neg, operator.pos, operator.invert, operator.abs, abs):
    _unary(_function, f"__{_function.__name__}__")


@models(operator.truth, bool)
def truth(tracer: Tracer, value: Value = FALSE) -> Value:
    if value.cls is bool:
        tracer.type_of(value)
        return value
    if value.cls is int:
        return arithmetic(tracer, operator.ne, value, Value(0))
    if value.real is NotImplemented:
        raise Unmodelled  # it warns, or raises
    if value.cls in ATOMS:
        return compute(tracer, bool, [value], total=True)
    cls = tracer.type_of(value)
    method = lookup(tracer, cls, "__bool__")
    if method is not EMPTY:
        if method.cls in (types.WrapperDescriptorType, types.MethodDescriptorType):
            return tracer.call(method, [value], {})
        return tracer.apply(protocols.truth_by_method, [value])
    if lookup(tracer, cls, "__len__") is EMPTY:
        return TRUE
    if cls is list or cls is tuple:
        items = items_of(tracer, value)
        if items.known is None and items.appended:
            return TRUE
        return truth(tracer, items.length(tracer))
    if base_of(cls) is cls:
        entries = entries_of(tracer, value)
        empty = entries.is_empty(tracer)
        return truth(tracer, entries.length(tracer)) if empty is None else boolean(not empty.real)
    return tracer.apply(protocols.truth_by_length, [value])


@models(operator.not_)
def negation(tracer: Tracer, value: Value) -> Value | None:
    if value.cls not in ATOMS or value.real is NotImplemented:
        return None
    return compute(tracer, operator.not_, [value], total=True)


@models(len)
def length(tracer: Tracer, value: Value) -> Value:
    method = lookup(tracer, tracer.type_of(value), "__len__")
    if method is EMPTY and value.cls is types.GeneratorType:
        # Code that tries `len` first would otherwise hand the generator over to CPython.
        raise tracer.failure(TypeError, "object of type 'generator' has no len()")
    if method is EMPTY or method.cls is types.WrapperDescriptorType:
        return call_special(tracer, value, "__len__")
    return tracer.apply(protocols.length, [value])


def _subscript(tracer: Tracer, container: Value, name: str, *args: Value) -> Value:
    """A deque's methods and the operators word errors differently, so the operator is cut."""
    if tracer.type_of(container) is deque:
        return call_native(tracer, vars(deque)[name], [container, *args], {})
    return call_special(tracer, container, name, *args)


def _named_entry(tracer: Tracer, container: Value, key: Value) -> Value | None:
    """The commonest lookup of all, which needs no special method. None for any other."""
    if container.cls is dict and key.cls is str and key.fixed:
        return entries_of(tracer, container).named(tracer, key.real)
    return None


@models(operator.getitem)
def get_item(tracer: Tracer, container: Value, key: Value) -> Value:
    cls = tracer.type_of(container)
    if (found := _named_entry(tracer, container, key)) and found is not EMPTY:
        return found
    if issubclass(cls, type) and lookup(tracer, cls, "__getitem__") is EMPTY:
        if lookup(tracer, tracer.fix(container), "__class_getitem__") is EMPTY:
            raise Unmodelled
        return tracer.apply(protocols.subscript_class, [container, key])
    return _subscript(tracer, container, "__getitem__", key)


@models(operator.setitem)
def set_item(tracer: Tracer, container: Value, key: Value, value: Value) -> Value:
    return _subscript(tracer, container, "__setitem__", key, value)


@models(operator.delitem)
def delete_item(tracer: Tracer, container: Value, key: Value) -> Value:
    return _subscript(tracer, container, "__delitem__", key)


@models(operator.contains)
def contains(tracer: Tracer, container: Value, item: Value) -> Value:
    cls = tracer.type_of(container)
    if found := _named_entry(tracer, container, item):
        return boolean(found is not EMPTY)
    method = lookup(tracer, cls, "__contains__")
    if method is EMPTY:
        if all(lookup(tracer, cls, name) is EMPTY for name in ("__iter__", "__getitem__")):
            raise Unmodelled
        return tracer.apply(protocols.contains_by_iteration, [container, item])
    if method.cls is types.FunctionType:
        return tracer.apply(protocols.contains_by_method, [container, item])
    return call_special(tracer, container, "__contains__", item)


def _conversion(function: Callable[..., Any], wanted: type, *methods: str) -> None:
    @models(function)
    def convert(tracer: Tracer, *args: Value, **keywords: Value) -> Value:
        if len(args) == 1 and not keywords and function is not repr and args[0].cls is wanted:
            tracer.type_of(args[0])
            return args[0]
        if args and args[0].cls not in ATOMS and len(args) == 1 + (function is format):
            cls = tracer.type_of(args[0])
            if function is operator.index and issubclass(cls, int) and not args[0].unbuilt:
                return as_builtin(tracer, args[0])
            name = next((n for n in methods if lookup(tracer, cls, n) is not EMPTY), None)
            method = EMPTY if name is None else lookup(tracer, cls, name)
            if method is not EMPTY and (method.cls is types.FunctionType or is_known(method.real)):
                return tracer.apply(
                    protocols.converted, [args[0], Value(name), Value(wanted), *args[1:]]
                )
        text = wanted is str and len(args) == 1 and args[0].cls in (float, bool)
        return compute(tracer, function, args, keywords, total=text)


_conversion(int, int, "__int__", "__index__")
_conversion(float, float, "__float__")
_conversion(operator.index, int, "__index__")
_conversion(str, str, "__str__")
_conversion(repr, str, "__repr__")
_conversion(format, str, "__format__")


@models(type.__repr__)
def class_text(tracer: Tracer, cls: Value) -> Value:
    return tracer.load(type.__repr__(cls.real), type.__repr__, tracer.fix(cls))


@models(hash)
def hashed(tracer: Tracer, value: Value) -> Value:
    if value.cls not in ATOMS:
        method = lookup(tracer, tracer.type_of(value), "__hash__")
        if method.cls is types.FunctionType:
            return tracer.apply(protocols.hashed, [value])
        if is_builtin(method):
            tracer.fix(method)
            value = as_builtin(tracer, value)
    return compute(tracer, hash, [value])


@models(operator.call)
def call(tracer: Tracer, function: Value, /, *args: Value, **keywords: Value) -> Value:
    return tracer.call(function, args, keywords)


@models(callable)
def is_callable(tracer: Tracer, value: Value) -> Value:
    return boolean(lookup(tracer, tracer.type_of(value), "__call__") is not EMPTY)
