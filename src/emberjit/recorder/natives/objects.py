"""Making objects, functions and exceptions, and asking what an object is."""

from __future__ import annotations

import abc
import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from emberjit.bytecode import primitives
from emberjit.bytecode.primitives import MISSING
from emberjit.interpreter.machine import Raised
from emberjit.interpreter.twins import containers, protocols
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import name_of, visible_class
from emberjit.recorder.calls import allocate, has_flag, instantiate
from emberjit.recorder.classes import lookup
from emberjit.recorder.mappings import Entries, base_of, entries_of, new_dict
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import Items, all_items, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tracer import NativeCall, Tracer
from emberjit.recorder.values import EMPTY, FALSE, NONE, TRUE, Value, boolean, new_object

_OBJECT_CLASS = vars(object)["__class__"]
_EXCEPTION_NEW = classes.slot_of(BaseException, classes.NEW_SLOT)
_EXCEPTION_INIT = classes.slot_of(BaseException, classes.INIT_SLOT)
# Exceptions whose `__init__`, given no keyword, only stores these fields besides `args`.
_EXCEPTION_FIELDS = {StopIteration: ["value"], NameError: ["name"], AttributeError: ["name", "obj"]}


def native_constructor(cls: type) -> Any:
    """The `__new__` that allocates a class's instances."""
    found = (vars(base).get("__new__") for base in type.__getattribute__(cls, "__mro__"))
    return next(new for new in found if type(new) is types.BuiltinFunctionType)


def _class_for(tracer: Tracer, constructor: Any, cls: Value) -> type:
    if not issubclass(cls.cls, type) or native_constructor(cls.real) is not constructor:
        raise Unmodelled
    found: type = tracer.fix(cls)
    return found


@models(object.__new__)
def new_instance(tracer: Tracer, callee: Value, /, *args: Value, **keywords: Value) -> Value:
    cls = _class_for(tracer, object.__new__, callee)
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
        cls = _class_for(tracer, base.__new__, callee)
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
    cls = _class_for(tracer, tuple.__new__, callee)
    if items.cls is not tuple:
        return tracer.apply(containers.new_from_items, [Value(tuple.__new__), items, callee])
    return allocate(tracer, cls, Items(list(all_items(tracer, items))))


def exception_fields(cls: type, args: Sequence[Value]) -> dict[str, Value]:
    made = {"args": new_tuple(args), "__suppress_context__": FALSE}
    made |= dict.fromkeys(("__cause__", "__context__", "__traceback__"), NONE)
    for base, names in _EXCEPTION_FIELDS.items():
        if issubclass(cls, base):
            made |= dict.fromkeys(names, args[0] if args and base is StopIteration else NONE)
    return made


def _is_exception_new(native: Any) -> bool:
    owner = getattr(native, "__self__", None)
    return (
        isinstance(owner, type)
        and native.__name__ == "__new__"
        and classes.slot_of(owner, classes.NEW_SLOT) == _EXCEPTION_NEW
    )


def _new_exception(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if not args:
        raise Unmodelled
    made = allocate(tracer, _class_for(tracer, native, args[0]))
    tracer.shadow(made).fields.update(exception_fields(made.cls, []), args=new_tuple(args[1:]))
    return made


def _is_exception_init(native: Any) -> bool:
    if type(native) is not types.WrapperDescriptorType or native.__name__ != "__init__":
        return False
    owner = native.__objclass__
    return issubclass(owner, tuple(_EXCEPTION_FIELDS)) or (
        classes.slot_of(owner, classes.INIT_SLOT) == _EXCEPTION_INIT
    )


def _initialize_exception(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if keywords or not args[0].unbuilt:
        raise Unmodelled
    stored = exception_fields(native.__objclass__, args[1:])
    tracer.shadow(args[0]).fields.update({n: v for n, v in stored.items() if "__" not in n})
    return NONE


FAMILIES.append((_is_exception_new, _new_exception))
FAMILIES.append((_is_exception_init, _initialize_exception))


@models(BaseException.__str__)
def exception_text(tracer: Tracer, error: Value) -> Value:
    args = fields.get(tracer, error, "args", BaseException)
    items = all_items(tracer, args)
    return tracer.apply(str, items if len(items) < 2 else [args])


@models(BaseException.with_traceback)
def with_traceback(tracer: Tracer, error: Value, traceback: Value) -> Value:
    fields.put(tracer, error, "__traceback__", traceback, BaseException)
    return error


@models(primitives.reraise)
def reraise(tracer: Tracer, error: Value) -> Value:
    raise Raised(error, again=True)


@models(sys.exception)
def current_exception(tracer: Tracer) -> Value:
    error = tracer.handled()
    return NONE if error is EMPTY else error


@models(sys.exc_info)
def current_exception_parts(tracer: Tracer) -> Value:
    error = tracer.handled()
    if error is EMPTY:
        return new_tuple([NONE] * 3)
    traceback = fields.get(tracer, error, "__traceback__", BaseException)
    return new_tuple([Value(tracer.type_of(error)), error, traceback])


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
    """A partial of a partial is flattened, which the native constructor does."""
    cls = tracer.type_of(function)
    if issubclass(cls, functools.partial) or lookup(tracer, cls, "__call__") is EMPTY:
        raise Unmodelled
    parts = {"func": function, "args": new_tuple(args), "keywords": new_dict(keywords)}
    return new_object(functools.partial, **parts)


@models(vars(type)["__call__"])
def call_class(tracer: Tracer, cls: Value, /, *args: Value, **keywords: Value) -> Value:
    return instantiate(tracer, cls, args, keywords)


@models(type)
def class_of(tracer: Tracer, value: Value) -> Value:
    return Value(
        tracer.type_of(value) if tracer.frames[-1].hidden else visible_class(tracer, value)
    )


@models(id)
def identity(tracer: Tracer, value: Value) -> Value:
    if value.unbuilt or value.late or (value.fixed and value.node is not None):
        raise Unmodelled
    if value.fixed:
        return Value(id(value.real))
    return Value(
        id(value.real), tracer.trace.step(id, (value.node,), hint=id(value.real)), typed=True
    )


def _annotation(tracer: Tracer, value: Value) -> Any:
    """A class, None, or a union, an alias or a tuple of them, as a constant."""
    if value.cls is tuple:
        return tuple(_annotation(tracer, item) for item in all_items(tracer, value))
    if value.unbuilt or not issubclass(value.cls, _ANNOTATIONS):
        raise Unmodelled
    return tracer.fix(value)


_ANNOTATIONS = (type, types.NoneType, types.EllipsisType, types.UnionType, types.GenericAlias)


def _is_annotation_maker(native: Any) -> bool:
    if type(native) is types.WrapperDescriptorType:
        return native.__name__ in ("__or__", "__ror__") and native.__objclass__ in _ANNOTATIONS
    is_bound_to_class = isinstance(getattr(native, "__self__", None), type)
    return is_bound_to_class and native.__name__ == "__class_getitem__"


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
        return boolean(tracer.fix(tracer.load(issubclass(cls, base), issubclass, cls, base)))
    return None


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
