"""Python's protocol for reading attributes.

A lookup ends in a value, in nothing, or in a `Deferred` call of a getter, which becomes the
instruction's one call.
"""

from __future__ import annotations

import functools
import operator
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from emberjit.bytecode import primitives
from emberjit.bytecode.primitives import MISSING
from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.machine import Raised
from emberjit.interpreter.twins import StandIn, protocols
from emberjit.recorder import classes, fields
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import constant_entries, entries_of
from emberjit.recorder.plain_data import as_builtin
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import items_of, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value, new_object

_CLASS = vars(object)["__class__"]
_CLASS_DICT = vars(type)["__dict__"]
_TUPLE_GETTER = type(vars(NamedTuple("Pair", [("left", int)]))["left"])
_BOUND_LIKE_FUNCTIONS = (types.FunctionType, type(functools.cache(len)))
# Whether a class method asks the descriptor that it wraps to bind the class.
_CHAINS = sys.version_info < (3, 13)
_BOUND_NATIVES = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}


class Deferred(NamedTuple):
    function: Value
    args: Sequence[Value]


Found = Value | Deferred


def visible_class(tracer: Tracer, value: Value) -> type:
    """What `type` says of a value."""
    cls = tracer.type_of(value)
    return getattr(cls, "stands_for") if value.unbuilt and issubclass(cls, StandIn) else cls  # noqa: B009


def name_of(tracer: Tracer, name: Value) -> str:
    if name.cls is not str:
        name = as_builtin(tracer, name)
        if name.cls is not str:
            raise Unmodelled
    text: str = tracer.fix(name)
    return text


def finish(tracer: Tracer, found: Found) -> Value:
    if type(found) is Deferred:
        return tracer.call(found.function, found.args, {})
    assert isinstance(found, Value)
    return found


def bind(tracer: Tracer, attribute: Value, instance: Value | None, owner: type) -> Found:
    """What a class's attribute is when reached through an instance, or through the class."""
    kind = tracer.type_of(attribute)
    if kind in _BOUND_LIKE_FUNCTIONS:
        if instance is None:
            return attribute
        return new_object(types.MethodType, __func__=attribute, __self__=instance)
    if kind in _BOUND_NATIVES:
        if instance is None:
            return attribute
        if not issubclass(instance.cls, tracer.fix(attribute).__objclass__):
            raise Unmodelled
        if instance.cls is types.GetSetDescriptorType:
            return Value(attribute.real.__get__(tracer.fix(instance)))
        return new_object(_BOUND_NATIVES[kind], __func__=attribute, __self__=instance)
    if kind in fields.DESCRIPTORS:
        if instance is None:
            return attribute
        return _native_attribute(tracer, tracer.fix(attribute), instance)
    if kind is staticmethod:
        return fields.get(tracer, attribute, "__func__")
    if kind is classmethod:
        function = fields.get(tracer, attribute, "__func__")
        if _CHAINS and lookup(tracer, tracer.type_of(function), "__get__") is not EMPTY:
            return bind(tracer, function, Value(owner), owner)
        if lookup(tracer, tracer.type_of(function), "__call__") is EMPTY:
            raise Unmodelled
        return new_object(types.MethodType, __func__=function, __self__=Value(owner))
    if kind is types.ClassMethodDescriptorType:
        return Value(tracer.fix(attribute).__get__(None, owner))
    if kind is _TUPLE_GETTER and instance is not None:
        position = tracer.fix(attribute).__reduce__()[1][0]
        return items_of(tracer, instance).item(tracer, Value(position))
    getter = lookup(tracer, kind, "__get__")
    if getter is EMPTY:
        return attribute
    if getter.real is property.__get__:
        tracer.fix(getter)
        if instance is None:
            return attribute
        function = fields.get(tracer, attribute, "fget", property)
        if not tracer.is_object(function, None):
            return Deferred(function, [instance])
    return Deferred(getter, [attribute, NONE if instance is None else instance, Value(owner)])


def _native_attribute(tracer: Tracer, descriptor: Any, instance: Value) -> Found:
    if not primitives.is_subtype(instance.cls, descriptor.__objclass__):
        raise Unmodelled
    if descriptor is _CLASS:
        return Value(visible_class(tracer, instance))
    if descriptor is _CLASS_DICT:
        namespace = Value(classes.namespace_of(tracer.fix(instance)))
        return new_object(types.MappingProxyType, mapping=namespace)
    if descriptor.__name__ == "__dict__" and instance.cls is types.ModuleType:
        return Value(vars(tracer.fix(instance)))
    # The members of a native named tuple are its items.
    members = vars(descriptor.__objclass__)
    if (
        instance.unbuilt
        and issubclass(instance.cls, tuple)
        and members.get("n_unnamed_fields") == 0
    ):
        position = members["__match_args__"].index(descriptor.__name__)
        return items_of(tracer, instance).item(tracer, Value(position))
    if fields.is_readable(descriptor):
        if issubclass(instance.cls, type):
            tracer.fix(instance)
        return fields.read(tracer, instance, descriptor)
    return Deferred(Value(descriptor.__get__), [instance])


def instance_dict(tracer: Tracer, owner: Value, *, to_write: bool = False) -> Value | None:
    shadow = owner.shadow
    if shadow is not None and (found := shadow.fields.get("__dict__")) is not None:
        return found
    cls = owner.cls
    if not _dict_offset(cls):
        return None
    if issubclass(cls, types.ModuleType):
        return Value(_module_dict(tracer.fix(owner)))
    if not to_write and (owner.unbuilt or owner.late):
        return None
    descriptor = primitives.lookup(cls, "__dict__")
    if type(descriptor) not in fields.DESCRIPTORS:
        raise Unmodelled
    return fields.read(tracer, owner, descriptor)


_dict_offset = vars(type)["__dictoffset__"].__get__
_module_dict = vars(types.ModuleType)["__dict__"].__get__


def is_data_descriptor(tracer: Tracer, attribute: Value) -> bool:
    kind = tracer.type_of(attribute)
    return kind is not types.FunctionType and (
        lookup(tracer, kind, "__set__") is not EMPTY
        or lookup(tracer, kind, "__delete__") is not EMPTY
    )


def _overrides_instances(tracer: Tracer, attribute: Value) -> bool:
    return (
        attribute is not EMPTY
        and is_data_descriptor(tracer, attribute)
        and lookup(tracer, attribute.cls, "__get__") is not EMPTY
    )


def _of_instance(tracer: Tracer, owner: Value, name: str, namespace: Value | None = None) -> Found:
    cls = owner.cls
    attribute = lookup(tracer, cls, name)
    if attribute is EMPTY or not _overrides_instances(tracer, attribute):
        namespace = namespace or instance_dict(tracer, owner)
        if namespace is not None:
            own = entries_of(tracer, namespace).named(tracer, name)
            if own is not EMPTY:
                return own
    return EMPTY if attribute is EMPTY else bind(tracer, attribute, owner, cls)


def _of_class(tracer: Tracer, owner: Value, name: str) -> Found:
    meta, cls = owner.cls, tracer.fix(owner)
    inherited = lookup(tracer, meta, name)
    if not _overrides_instances(tracer, inherited):
        own = lookup(tracer, cls, name)
        if own is not EMPTY:
            return bind(tracer, own, None, cls)
    return EMPTY if inherited is EMPTY else bind(tracer, inherited, owner, meta)


def _of_module(tracer: Tracer, owner: Value, name: str) -> Found:
    found = _of_instance(tracer, owner, name)
    if type(found) is Value and tracer.is_lazy_import(found):
        raise Unmodelled
    if found is not EMPTY:
        return found
    namespace = Value(_module_dict(tracer.fix(owner)))
    fallback = entries_of(tracer, namespace).get(tracer, Value("__getattr__"))
    return EMPTY if fallback is EMPTY else Deferred(fallback, [Value(name)])


def _of_super(tracer: Tracer, owner: Value, name: str) -> Found:
    instance = fields.get(tracer, owner, "__self__", super)
    after, cls = (
        tracer.fix(fields.get(tracer, owner, field, super))
        for field in ("__thisclass__", "__self_class__")
    )
    if cls is not None and name != "__class__":
        bases = classes.bases_of(tracer, cls)
        found = classes.lookup_among(tracer, bases[bases.index(after) + 1 :], name)
        if found is not EMPTY:
            through_class = issubclass(tracer.type_of(instance), type) and instance.real is cls
            return bind(tracer, found, None if through_class else instance, cls)
    return _of_instance(tracer, owner, name)


def _of_method(tracer: Tracer, owner: Value, name: str) -> Found:
    if lookup(tracer, types.MethodType, name) is not EMPTY and name != "__doc__":
        return _of_instance(tracer, owner, name)
    return Deferred(Value(getattr), [fields.get(tracer, owner, "__func__"), Value(name)])


def _of_annotation(tracer: Tracer, owner: Value, name: str) -> Found:
    """`list[int]` and `int | None` hand most other names on to a class."""
    if name != "__args__" and (name != "__origin__" or owner.cls is not types.GenericAlias):
        raise Unmodelled
    return _of_instance(tracer, owner, name)


def thread_dict(tracer: Tracer, owner: Value) -> Value:
    """A thread's first look at it runs `__init__`, which a guard must not do."""
    if owner.unbuilt or not classes.inherits(tracer, owner.cls, "__init__", object.__init__):
        raise Unmodelled
    get = threading.local.__getattribute__
    return tracer.load(get(owner.real, "__dict__"), get, owner.operand, "__dict__")


def _of_thread(tracer: Tracer, owner: Value, name: str) -> Found:
    namespace = thread_dict(tracer, owner)
    return namespace if name == "__dict__" else _of_instance(tracer, owner, name, namespace)


_NATIVE_LOOKUPS = {
    classes.slot_of(cls, classes.GETATTR_SLOT): find
    for cls, find in [
        (types.GenericAlias, _of_annotation),
        (types.UnionType, _of_annotation),
        (object, _of_instance),
        (type, _of_class),
        (types.ModuleType, _of_module),
        (super, _of_super),
        (types.MethodType, _of_method),
        (threading.local, _of_thread),
    ]
}


@functools.lru_cache(maxsize=256)
def native_lookup(wrapper: Any) -> Any:
    return _NATIVE_LOOKUPS.get(classes.slot_of(wrapper.__objclass__, classes.GETATTR_SLOT))


@models(getattr)
def get_attribute(tracer: Tracer, owner: Value, name: Value, default: Value = EMPTY) -> Value:
    text = name.real if name.fixed and name.cls is str else name_of(tracer, name)
    cls = owner.cls if owner.typed else tracer.type_of(owner)
    if cls is types.ModuleType and not text.startswith("__"):
        own = constant_entries(tracer, _module_dict(tracer.fix(owner))).named(tracer, text)
        if own is not EMPTY and not tracer.is_lazy_import(own):
            return own
    getter = lookup(tracer, cls, "__getattribute__")
    if getter.cls is types.WrapperDescriptorType:
        find = native_lookup(tracer.fix(getter))
        if find is None:
            raise Unmodelled
        if owner.unbuilt and _is_hidden_part(tracer, cls, text):
            if default is EMPTY or hasattr(visible_class(tracer, owner), text):
                raise Unmodelled
            return default
        found = find(tracer, owner, text)
        if type(found) is Value:
            return found
    else:
        found = Deferred(Value(protocols.call_special), [owner, Value("__getattribute__"), name])
        if tracer.type_of(getter) is types.FunctionType:
            found = Deferred(getter, [owner, name])
    fallback = lookup(tracer, cls, "__getattr__")
    if fallback is EMPTY:
        if found is EMPTY:
            if default is EMPTY:
                raise missing_attribute(tracer, find, owner, name)
            return default
        if default is EMPTY:
            return finish(tracer, found)
    elif found is EMPTY and default is EMPTY and tracer.type_of(fallback) is types.FunctionType:
        return tracer.call(fallback, [owner, name], {})
    function, args = (Value(MISSING), []) if found is EMPTY else found
    optional = [Value(MISSING) if value is EMPTY else value for value in (fallback, default)]
    return tracer.apply(
        protocols.attribute_or_else,
        [function, new_tuple(args), optional[0], owner, name, optional[1]],
    )


def missing_attribute(tracer: Tracer, find: Any, owner: Value, name: Value) -> Exception:
    """The error for an attribute that is not there. The rarer wordings are left to CPython."""
    kind = primitives.type_name(owner.cls)
    is_usual = find is _of_instance and len(kind.encode()) <= 50
    if not is_usual or lookup(tracer, owner.cls, name.real) is not EMPTY:
        return Unmodelled()
    if not classes.is_constant_class(owner.cls):
        tracer.fix(tracer.load(kind, primitives.type_name, owner.cls))
    message = Value(f"'{kind}' object has no attribute '{name.real}'")
    return Raised(tracer.new_exception(AttributeError, message, name=name, obj=owner))


def _is_hidden_part(tracer: Tracer, cls: type, name: str) -> bool:
    """Whether a stand-in must become the real thing to answer for an attribute."""
    if not issubclass(cls, StandIn) or name == "__class__":
        return False
    found = primitives.lookup(cls, name)
    if tracer.frames[-1].hidden and found is not MISSING:
        return False
    return type(found) is not types.FunctionType or not hasattr(getattr(cls, "stands_for"), name)  # noqa: B009


@models(*(vars(kind)["__get__"] for kind in (types.FunctionType, *_BOUND_NATIVES)))
def bind_explicitly(tracer: Tracer, method: Value, instance: Value, owner: Value = NONE) -> Value:
    if tracer.is_object(instance, None):
        raise Unmodelled
    return finish(tracer, bind(tracer, method, instance, tracer.type_of(instance)))


@models(primitives.special)
def special(tracer: Tracer, instance: Value, name: Value) -> Value:
    cls = tracer.type_of(instance)
    found = lookup(tracer, cls, name_of(tracer, name))
    return Value(MISSING) if found is EMPTY else finish(tracer, bind(tracer, found, instance, cls))


def call_special(tracer: Tracer, owner: Value, name: str, *args: Value, **named: Value) -> Value:
    """Call a method that is found on the type alone."""
    method = lookup(tracer, tracer.type_of(owner), name)
    if method is EMPTY or tracer.is_object(method, None):
        raise Unmodelled
    if tracer.type_of(method) is types.FunctionType or method.cls in _BOUND_NATIVES:
        return tracer.call(method, [owner, *args], named)
    return tracer.call(Value(protocols.call_special), [owner, Value(name), *args], named)


@models(vars)
def variables_of(tracer: Tracer, owner: Value = EMPTY) -> Value:
    if owner is EMPTY:
        return tracer.apply(locals, [])
    if not _dict_offset(tracer.type_of(owner)):
        raise Unmodelled
    return tracer.apply(getattr, [owner, Value("__dict__")])


@models(super)
def make_super(tracer: Tracer, after: Value = EMPTY, instance: Value = EMPTY) -> Value:
    if after is EMPTY:
        return tracer.apply(super, tracer.super_arguments(tracer.frames[-1]))
    if instance is EMPTY or not issubclass(after.cls, type):
        raise Unmodelled
    start, cls = tracer.fix(after), tracer.type_of(instance)
    if issubclass(cls, type) and classes.is_subtype(tracer, tracer.fix(instance), start):
        cls = instance.real
    elif not classes.is_subtype(tracer, cls, start):
        raise Unmodelled
    return new_object(super, __thisclass__=after, __self__=instance, __self_class__=Value(cls))


@models(operator.is_)
def same_object(tracer: Tracer, left: Value, right: Value) -> Value:
    return Value(tracer.identical(left, right))


@models(operator.is_not)
def other_object(tracer: Tracer, left: Value, right: Value) -> Value:
    return Value(not tracer.identical(left, right))
