"""Asking what an object is: `type`, `isinstance`, and the classes that annotations combine."""

from __future__ import annotations

import abc
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from emberjit.bytecode import primitives
from emberjit.bytecode.primitives import MISSING
from emberjit.interpreter.twins import iterators, protocols
from emberjit.ir.sizes import symbolic
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import name_of, visible_class
from emberjit.recorder.calls import has_flag
from emberjit.recorder.classes import lookup
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.restless import is_restless
from emberjit.recorder.sequences import all_items, new_list, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, FALSE, TRUE, Value, boolean

# Each of these stands for several native types, and only the real object can say which.
_OF_SEVERAL_TYPES = (
    iterators.SequenceIterator,
    iterators.KeyIterator,
    iterators.Reversed,
    iterators.View,
)
_CALLABLE_ALIAS = type(Callable[[], None])
_OBJECT_CLASS = vars(object)["__class__"]


@models(type)
def class_of(tracer: Tracer, value: Value) -> Value:
    cls = tracer.type_of(value)
    if value.unbuilt and issubclass(cls, _OF_SEVERAL_TYPES) and not tracer.frames[-1].hidden:
        raise Unmodelled
    return Value(cls if tracer.frames[-1].hidden else visible_class(tracer, value))


@models(id)
def identity(tracer: Tracer, value: Value) -> Value:
    address = id(value.real)
    if value.unbuilt or value.late or (value.fixed and value.node and value.cls in ATOMS):
        raise Unmodelled
    if value.fixed:
        return Value(address)
    if value.cls in ATOMS:
        return Value(address, tracer.trace.step(id, (value.node,), hint=address), typed=True)
    shadow = tracer.shadow(value)
    assert shadow.source is not None
    if shadow.source.fixed:
        return Value(address)
    # One symbol for each object: different ones are taken for different addresses.
    if shadow.address is None:
        step = tracer.trace.step(id, (shadow.source.node,), hint=address)
        shadow.address = symbolic(step, address, None)
        tracer.addresses[shadow.address] = shadow
    return tracer.size(shadow.address)


@models(type.__subclasses__)
def subclasses(tracer: Tracer, cls: Value) -> Value:
    found = tracer.load(type.__subclasses__(cls.real), type.__subclasses__, tracer.fix(cls))
    return new_list(all_items(tracer, found))


@models(type.mro)
def method_order(tracer: Tracer, cls: Value) -> Value:
    """It works the order out anew, which gives the stored one unless a metaclass chose that."""
    if not classes.inherits(tracer, cls.cls, "mro", type.mro):
        raise Unmodelled
    return new_list(map(Value, classes.bases_of(tracer, tracer.fix(cls))))


def _annotation(tracer: Tracer, value: Value) -> Any:
    """A class, None, a type variable, or a union, an alias or a tuple of them, as a constant."""
    if value.cls is tuple:
        return tuple(_annotation(tracer, item) for item in all_items(tracer, value))
    is_variable = value.cls is TypeVar and not value.unbuilt and not is_restless(tracer, value)
    if not is_variable and (value.unbuilt or not issubclass(value.cls, _ANNOTATIONS)):
        raise Unmodelled
    return tracer.fix(value)


_ANNOTATIONS = (type, types.NoneType, types.EllipsisType, types.UnionType, types.GenericAlias)


def _is_annotation_maker(native: Any) -> bool:
    if type(native) is types.WrapperDescriptorType:
        return native.__name__ in ("__or__", "__ror__") and native.__objclass__ in _ANNOTATIONS
    is_bound_to_class = isinstance(getattr(native, "__self__", None), type)
    return is_bound_to_class and native.__name__ == "__class_getitem__"


@models(types.GenericAlias.__new__)
def new_alias(tracer: Tracer, cls: Value, origin: Value, args: Value) -> Value:
    """For `Callable[...]`. Another subclass's instances might be changed, and cannot be shared."""
    if cls.real is not _CALLABLE_ALIAS:
        raise Unmodelled
    return _make_annotation(tracer, types.GenericAlias.__new__, [cls, origin, args], {})


def _make_annotation(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    try:
        return Value(native(*(_annotation(tracer, arg) for arg in args), **keywords))
    except TypeError:
        raise Unmodelled from None


FAMILIES.append((_is_annotation_maker, _make_annotation))


def _classes_in(tracer: Tracer, wanted: Value) -> Value | None:
    """The tuple that stands for several classes, if this is one or a union."""
    if issubclass(tracer.type_of(wanted), tuple):
        return wanted
    return fields.get(tracer, wanted, "__args__") if wanted.cls is types.UnionType else None


def _derives(tracer: Tracer, cls: type, wanted: Value, method: str) -> Value | None:
    """Whether `cls` is a subclass of a class whose metaclass checks in one of the usual ways."""
    if not issubclass(wanted.cls, type):
        return None
    if classes.inherits(tracer, wanted.cls, method, vars(type)[method]):
        return boolean(classes.is_subtype(tracer, cls, tracer.fix(wanted)))
    if all(classes.inherits(tracer, wanted.cls, n, vars(abc.ABCMeta)[n]) for n in _ABC_METHODS):
        base = tracer.fix(wanted)
        return boolean(tracer.fix(tracer.load(_is_registered(cls, base), issubclass, cls, base)))
    return None


def _is_registered(cls: type, base: type) -> bool:
    """The program's own hook must not run here, where the segment's effects have not happened."""
    hook = primitives.lookup(base, "__subclasshook__")
    if type(hook) is not types.ClassMethodDescriptorType:
        module = getattr(hook, "__module__", None) or ""
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise Unmodelled
    try:
        return issubclass(cls, base)
    except Exception:
        raise Unmodelled from None


_ABC_METHODS = ("__instancecheck__", "__subclasscheck__")


@models(isinstance)
def is_instance(tracer: Tracer, value: Value, wanted: Value) -> Value:
    several = _classes_in(tracer, wanted)
    cls = visible_class(tracer, value)
    undecided: list[tuple[Value, Value | None]] = []
    for one in [wanted] if several is None else all_items(tracer, several):
        tracer.type_of(one)
        found = TRUE if one.real is cls and tracer.fix(one) is cls else None
        found = found or _derives(tracer, cls, one, "__instancecheck__")
        if found is TRUE and not undecided:
            return TRUE
        if found is not FALSE or not _tells_its_class(tracer, cls):
            undecided.append((one, found))
    if not undecided:
        return FALSE
    if several is not None:
        rest = new_tuple(one for one, _ in undecided)
        return tracer.apply(protocols.any_of, [Value(isinstance), value, rest])
    if undecided[0][1] is FALSE:
        return tracer.apply(protocols.is_instance_by_claim, [value, wanted])
    return _ask_metaclass(tracer, wanted, "__instancecheck__", value)


def _tells_its_class(tracer: Tracer, cls: type) -> bool:
    getter = lookup(tracer, cls, "__getattribute__")
    if getter.cls is not types.WrapperDescriptorType or cls in weakref.ProxyTypes:
        return False
    tracer.fix(getter)
    return classes.inherits(tracer, cls, "__class__", _OBJECT_CLASS)


def _ask_metaclass(tracer: Tracer, wanted: Value, method: str, value: Value) -> Value:
    found = lookup(tracer, wanted.cls, method)
    if found is EMPTY or found.cls is not types.FunctionType:
        raise Unmodelled
    return tracer.apply(protocols.checked_by_metaclass, [wanted, Value(method), value])


@models(issubclass)
def is_subclass(tracer: Tracer, cls: Value, wanted: Value) -> Value:
    several = _classes_in(tracer, wanted)
    if several is not None:
        return tracer.apply(protocols.any_of, [Value(issubclass), cls, several])
    if issubclass(tracer.type_of(cls), type):
        found = _derives(tracer, tracer.fix(cls), wanted, "__subclasscheck__")
        if found is not None:
            return found
    return _ask_metaclass(tracer, wanted, "__subclasscheck__", cls)


@models(vars(type)["__instancecheck__"])
def is_instance_by_type(tracer: Tracer, wanted: Value, value: Value) -> Value:
    cls = visible_class(tracer, value)
    found = classes.is_subtype(tracer, cls, tracer.fix(wanted))
    if found or _tells_its_class(tracer, cls):
        return boolean(found)
    return tracer.apply(protocols.is_instance_by_claim, [value, wanted])


@models(primitives.is_subtype)
def is_subtype(tracer: Tracer, cls: Value, base: Value) -> Value:
    return boolean(classes.is_subtype(tracer, tracer.fix(cls), tracer.fix(base)))


@models(primitives.lookup)
def class_attribute(tracer: Tracer, cls: Value, name: Value) -> Value:
    found = lookup(tracer, tracer.fix(cls), name_of(tracer, name))
    return Value(MISSING) if found is EMPTY else found


@models(primitives.has_flag)
def class_flag(tracer: Tracer, cls: Value, flag: Value) -> Value:
    return boolean(has_flag(tracer, tracer.fix(cls), tracer.fix(flag)))


@models(primitives.type_name)
def type_name(tracer: Tracer, cls: Value) -> Value:
    real = tracer.fix(cls)
    real = getattr(real, "stands_for", real) if classes.is_ours(real) else real
    return tracer.load(primitives.type_name(real), primitives.type_name, real)
