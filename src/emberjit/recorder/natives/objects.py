"""Making objects and functions."""

from __future__ import annotations

import functools
import sys
import types
from collections import OrderedDict, defaultdict
from typing import Any

from emberjit.bytecode import primitives
from emberjit.interpreter.twins import containers
from emberjit.interpreter.twins.functions import PLACEHOLDER
from emberjit.recorder import classes, fields
from emberjit.recorder.calls import allocate, instantiate
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import Entries, base_of, entries_of, new_dict
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import Items, all_items, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import NativeCall, Tracer
from emberjit.recorder.values import EMPTY, NONE, TRUE, Value, new_object


def native_constructor(cls: type) -> Any:
    """The `__new__` that allocates a class's instances."""
    found = (vars(base).get("__new__") for base in type.__getattribute__(cls, "__mro__"))
    return next(new for new in found if type(new) is types.BuiltinFunctionType)


def class_for(tracer: Tracer, constructor: Any, cls: Value) -> type:
    if not issubclass(cls.cls, type) or native_constructor(cls.real) is not constructor:
        raise Unmodelled
    found: type = tracer.fix(cls)
    return found


@models(object.__new__)
def new_instance(tracer: Tracer, callee: Value, /, *args: Value, **keywords: Value) -> Value:
    cls = class_for(tracer, object.__new__, callee)
    if (args or keywords) and (
        not classes.inherits(tracer, cls, "__new__", object.__new__)
        or classes.inherits(tracer, cls, "__init__", object.__init__)
    ):
        raise Unmodelled
    return allocate(tracer, cls)


@models(object.__init__)
def initialize_nothing(tracer: Tracer, instance: Value, /, *args: Value, **named: Value) -> Value:
    if (args or named) and (
        classes.inherits(tracer, instance.cls, "__new__", object.__new__)
        or not classes.inherits(tracer, instance.cls, "__init__", object.__init__)
    ):
        raise Unmodelled
    return NONE


def _container(base: Any) -> None:
    @models(base.__new__)
    def new_container(tracer: Tracer, callee: Value, /, *args: Value, **keywords: Value) -> Value:
        cls = class_for(tracer, base.__new__, callee)
        if base is list:
            return allocate(tracer, cls, Items([]))
        native = next(found for found in cls.__mro__ if classes.is_constant_class(found))
        if native not in (dict, OrderedDict, defaultdict):
            raise Unmodelled
        made = allocate(tracer, cls, Entries(base_of(cls) or dict))
        if native is defaultdict:
            fields.put(tracer, made, "default_factory", NONE, defaultdict)
        return made


_container(list)
_container(dict)


@models(tuple.__new__)
def new_tuple_of(tracer: Tracer, callee: Value, items: Value) -> Value:
    cls = class_for(tracer, tuple.__new__, callee)
    if items.cls is not tuple:
        return tracer.apply(containers.new_from_items, [Value(tuple.__new__), items, callee])
    return allocate(tracer, cls, Items(list(all_items(tracer, items))))


@models(primitives.make_function)
def make_function(tracer: Tracer, code: Value, namespace: Value) -> Value:
    real = primitives.make_function(tracer.fix(code), tracer.fix(namespace))
    names = ("__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__")
    made = {name: Value(getattr(real, name)) for name in (*names, "__module__")}
    made |= {"__code__": code, "__globals__": namespace, "__closure__": NONE}
    if sys.version_info >= (3, 12):
        made["__type_params__"] = Value(())
    made |= {"__annotate__": NONE} if fields.LAZY_ANNOTATIONS else {"__annotations__": new_dict({})}
    return new_object(types.FunctionType, **made)


@models(primitives.with_attribute)
def with_attribute(tracer: Tracer, function: Value, name: Value, value: Value) -> Value:
    if not function.unbuilt:
        raise Unmodelled
    if name.real == "__annotations__":
        pairs = all_items(tracer, value)
        value = new_dict(zip(map(tracer.fix, pairs[::2]), pairs[1::2]))
    tracer.shadow(function).fields[name.real] = value
    return function


@models(types.MethodType)
def make_method(tracer: Tracer, function: Value, instance: Value) -> Value:
    if tracer.type_of(function) is not types.FunctionType or tracer.is_object(instance, None):
        raise Unmodelled
    return new_object(types.MethodType, __func__=function, __self__=instance)


@models(functools.partial)
def make_partial(tracer: Tracer, function: Value, /, *args: Value, **keywords: Value) -> Value:
    """A partial of a partial is flattened, unless that has attributes of its own."""
    given = () if PLACEHOLDER is primitives.MISSING else (*args, *keywords.values())
    if any(tracer.is_object(arg, PLACEHOLDER) for arg in given):
        raise Unmodelled
    if function.unbuilt and function.cls is functools.partial:
        inner = tracer.shadow(function).fields
        if "__dict__" not in inner:
            function, args = inner["func"], (*all_items(tracer, inner["args"]), *args)
            keywords = keywords_in(tracer, inner["keywords"]) | keywords
    cls = tracer.type_of(function)
    if issubclass(cls, functools.partial) or lookup(tracer, cls, "__call__") is EMPTY:
        raise Unmodelled
    parts = {"func": function, "args": new_tuple(args), "keywords": new_dict(keywords)}
    return new_object(functools.partial, **parts)


@models(vars(type)["__call__"])
def call_class(tracer: Tracer, cls: Value, /, *args: Value, **keywords: Value) -> Value:
    return instantiate(tracer, cls, args, keywords)


@models(primitives.natively)
def natively(tracer: Tracer, function: Value, /, *args: Value, **keywords: Value) -> Value:
    tracer.native_call = NativeCall(function, args, keywords)
    return EMPTY


@models(primitives.is_interpreted)
def is_interpreted(tracer: Tracer) -> Value:
    return TRUE


def keywords_in(tracer: Tracer, mapping: Value) -> dict[str, Value]:
    pairs = entries_of(tracer, mapping).all(tracer).values()
    if any(key.cls is not str for key, _ in pairs):
        raise Unmodelled
    return {tracer.fix(key): value for key, value in pairs}
