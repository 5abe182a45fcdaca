"""Setting and deleting attributes, and native types' accessors when called by name."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from emberjit.bytecode.primitives import is_subtype
from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.twins import StandIn, protocols
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import (
    finish,
    instance_dict,
    is_data_descriptor,
    missing_attribute,
    name_of,
    native_lookup,
    thread_dict,
)
from emberjit.recorder.calls import enter_for_effect
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import base_of, entries_of, store
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value

_GENERIC_SETATTR = classes.slot_of(object, classes.SETATTR_SLOT)


def _set_on_instance(
    tracer: Tracer, owner: Value, name: str, value: Value, namespace: Value | None = None
) -> Value:
    attribute = lookup(tracer, owner.cls, name)
    if attribute is not EMPTY and is_data_descriptor(tracer, attribute):
        return _set_through(tracer, attribute, owner, value)
    namespace = namespace or instance_dict(tracer, owner, to_write=True)
    if namespace is None or base_of(tracer.type_of(namespace)) is not dict:
        raise Unmodelled
    if value is EMPTY and entries_of(tracer, namespace).get(tracer, Value(name)) is EMPTY:
        raise Unmodelled
    store(tracer, namespace, Value(name), value)
    return NONE


def _set_through(tracer: Tracer, attribute: Value, owner: Value, value: Value) -> Value:
    given, method = ([], "__delete__") if value is EMPTY else ([value], "__set__")
    if attribute.cls in fields.DESCRIPTORS:
        descriptor = tracer.fix(attribute)
        if not is_subtype(owner.cls, descriptor.__objclass__):
            raise Unmodelled
        if not fields.is_readable(descriptor):
            return tracer.apply(getattr(descriptor, method), [owner, *given])
        fields.write(tracer, owner, descriptor, value)
        return NONE
    if classes.inherits(tracer, attribute.cls, method, getattr(property, method)):
        function = fields.get(tracer, attribute, "fdel" if value is EMPTY else "fset", property)
        if tracer.is_object(function, None):
            raise Unmodelled
        return tracer.apply(protocols.discard, [function, owner, *given])
    if lookup(tracer, attribute.cls, method) is EMPTY:
        raise Unmodelled
    call = [Value(protocols.call_special), attribute, Value(method), owner, *given]
    return tracer.apply(protocols.discard, call)


def _set_on_class(tracer: Tracer, owner: Value, name: str, value: Value) -> Value:
    attribute, cls = lookup(tracer, owner.cls, name), tracer.fix(owner)
    if attribute is not EMPTY and is_data_descriptor(tracer, attribute):
        return _set_through(tracer, attribute, owner, value)
    namespace = Value(classes.namespace_of(cls))
    entries = entries_of(tracer, namespace)
    # Special names also change the class's native slots.
    if name.startswith("__") or classes.is_constant_class(cls):
        raise Unmodelled
    if value is EMPTY and entries.get(tracer, Value(name)) is EMPTY:
        raise Unmodelled
    entries.put(tracer, Value(name), value)
    tracer.class_attributes.clear()
    tracer.shadow(namespace).written = True
    if value is EMPTY:
        tracer.effects.append((type.__delattr__, (owner, Value(name))))
    else:
        tracer.effects.append((type.__setattr__, (owner, Value(name), value)))
    return NONE


def _set_on_thread(tracer: Tracer, owner: Value, name: str, value: Value) -> Value:
    if name == "__dict__":
        raise Unmodelled
    return _set_on_instance(tracer, owner, name, value, thread_dict(tracer, owner))


_NATIVE_STORES: dict[int, Callable[[Tracer, Value, str, Value], Value]] = {
    classes.slot_of(threading.local, classes.SETATTR_SLOT): _set_on_thread,
    _GENERIC_SETATTR: _set_on_instance,
    classes.slot_of(type, classes.SETATTR_SLOT): _set_on_class,
}


def _change(tracer: Tracer, method: str, owner: Value, name: Value, *given: Value) -> Value:
    name_of(tracer, name)
    if issubclass(owner.cls, StandIn) and not tracer.frames[-1].hidden:
        raise Unmodelled
    setter = lookup(tracer, tracer.type_of(owner), method)
    if setter.cls is types.WrapperDescriptorType:
        return tracer.call(setter, [owner, name, *given], {})
    if enter_for_effect(tracer, setter, [owner, name, *given], {}):
        return NONE
    call = [Value(protocols.call_special), owner, Value(method), name, *given]
    return tracer.apply(protocols.discard, call)


@models(setattr)
def set_attribute(tracer: Tracer, owner: Value, name: Value, value: Value) -> Value:
    return _change(tracer, "__setattr__", owner, name, value)


@models(delattr)
def delete_attribute(tracer: Tracer, owner: Value, name: Value) -> Value:
    return _change(tracer, "__delattr__", owner, name)


_ARITIES = {"__getattribute__": 2, "__setattr__": 3, "__delattr__": 2}


def _is_accessor(function: Any) -> bool:
    return type(function) is types.WrapperDescriptorType and function.__name__ in _ARITIES


def _access(tracer: Tracer, wrapper: Any, args: Sequence[Value], keywords: Any) -> Value:
    """`object.__getattribute__`, `type.__setattr__` and the like."""
    if keywords or len(args) != _ARITIES[wrapper.__name__]:
        raise Unmodelled
    owner, name = args[0], name_of(tracer, args[1])
    if not issubclass(tracer.type_of(owner), wrapper.__objclass__):
        raise Unmodelled
    if wrapper.__name__ == "__getattribute__":
        find = native_lookup(wrapper)
        found = EMPTY if find is None else find(tracer, owner, name)
        if found is EMPTY:
            raise missing_attribute(tracer, find, owner, Value(name))
        return finish(tracer, found)
    change = _NATIVE_STORES.get(classes.slot_of(wrapper.__objclass__, classes.SETATTR_SLOT))
    if change is None or (change is _set_on_instance and issubclass(owner.cls, type)):
        raise Unmodelled
    return change(tracer, owner, name, args[2] if len(args) == 3 else EMPTY)


FAMILIES.append((_is_accessor, _access))
