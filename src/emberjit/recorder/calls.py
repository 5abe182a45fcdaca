"""Calls: Python functions are inlined, and natives are looked up in the tables."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emberjit.bytecode import Program, UnknownBytecodeError, primitives, program_of
from emberjit.interpreter.frames import Frame, Status, bind, is_hidden
from emberjit.interpreter.twins import TWINS, async_generators, generators, protocols
from emberjit.ir.nodes import Location, Slot, Step
from emberjit.recorder import classes, fields
from emberjit.recorder.attributes import call_special
from emberjit.recorder.mappings import entries_of, new_dict
from emberjit.recorder.plain_data import as_builtin, compute
from emberjit.recorder.reasons import LIMITS, Fallback, GiveUp, Unmodelled
from emberjit.recorder.sequences import all_items, items_of, new_tuple
from emberjit.recorder.table import (
    DEBUGGERS,
    FAMILIES,
    INTERNALS,
    MODELS,
    PURE,
    UNWRAPPED,
    General,
    is_opaque,
)
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, SCALARS, Value, new_object

Args = Sequence[Value]
Keywords = Mapping[str, Value]

_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_HASHABLE_CALLABLES = (*_DESCRIPTORS, *_BOUND, types.FunctionType)
_PURE_CLASSES = {*SCALARS, bool, types.NoneType}
# Twins are entered past the limit on depth, unless they recurse with none of the program's code.
_HIDDEN_DEPTH = 100
_CANNOT_BE_MADE = 1 << 7
_families: dict[object, General | None] = {}


def dispatch(tracer: Tracer, function: Value, args: Args, keywords: Keywords) -> Value:
    cls = function.cls
    if cls is types.FunctionType:
        if (real := function.real) in MODELS or real in PURE or real in TWINS:
            return call_native(tracer, tracer.fix(function), args, keywords)
        return inline(tracer, function, args, keywords)
    if cls is types.BuiltinFunctionType and function.fixed and function.real in MODELS:
        return call_native(tracer, function.real, args, keywords)
    if cls is types.MethodType or (cls in _BOUND and function.unbuilt):
        target = fields.get(tracer, function, "__func__")
        return tracer.call(target, [fields.get(tracer, function, "__self__"), *args], keywords)
    if cls in _DESCRIPTORS:
        tracer.type_of(function)
        if not args or not issubclass(tracer.type_of(args[0]), function.real.__objclass__):
            raise Unmodelled
        return call_native(tracer, tracer.fix(function), args, keywords)
    if cls in _BOUND:
        return _call_builtin(tracer, function, args, keywords)
    tracer.type_of(function)
    if issubclass(cls, type) and classes.inherits(tracer, cls, "__call__", vars(type)["__call__"]):
        return instantiate(tracer, function, args, keywords)
    method = classes.lookup(tracer, cls, "__call__")
    if method is EMPTY or (method.cls in _DESCRIPTORS and not is_known(method.real)):
        raise Unmodelled
    if tracer.type_of(method) is types.FunctionType or method.cls in _DESCRIPTORS:
        return tracer.call(method, [function, *args], keywords)
    return call_special(tracer, function, "__call__", *args, **keywords)


def is_known(native: object) -> bool:
    return type(native) in _HASHABLE_CALLABLES and (
        native in MODELS
        or native in TWINS
        or native in PURE
        or (type(native) in _DESCRIPTORS and getattr(native, "__objclass__", 0) in _PURE_CLASSES)
        or bool(_family_of(native))
    )


def _family_of(native: object) -> General | None:
    # Only what belongs to a class or a module is remembered, so that no instance is kept alive.
    if native not in _families:
        family = next((model for test, model in FAMILIES if test(native)), None)
        if type(native) not in _DESCRIPTORS and family is None:
            return None
        _families[native] = family
    return _families[native]


def _call_builtin(tracer: Tracer, function: Value, args: Args, keywords: Keywords) -> Value:
    real = function.real
    if real in MODELS or is_known(real):
        if function.fixed:
            pass
        elif real.__self__ is None or isinstance(real.__self__, types.ModuleType):
            tracer.fix(function)
        else:
            # A method bound to a class or a descriptor is a new object at each access.
            tracer.trace.guard(operator.eq, function.node, real)
        return call_native(tracer, real, args, keywords)
    tracer.type_of(function)
    for base in type(real.__self__).__mro__:
        descriptor: Any = vars(base).get(real.__name__)
        if type(descriptor) in _DESCRIPTORS and is_known(descriptor):
            if descriptor.__get__(real.__self__) != real:
                continue
            instance = fields.get(tracer, function, "__self__")
            tracer.type_of(instance)
            if not function.fixed:
                rebound = tracer.trace.step(descriptor.__get__, (instance.operand,))
                tracer.trace.guard(operator.eq, function.node, rebound)
            return tracer.call(Value(descriptor), [instance, *args], keywords)
    raise Unmodelled


def call_native(tracer: Tracer, native: Any, args: Args, keywords: Keywords) -> Value:
    """By the first that takes the call: a model, purity, a twin, or a family's model."""
    entry = MODELS.get(native)
    if entry is not None and entry.accepts(args, keywords):
        result = entry.model(tracer, *args, **keywords) if keywords else entry.model(tracer, *args)
        if result is not None:
            return result
    return call_unmodelled(tracer, native, args, keywords)


def call_unmodelled(tracer: Tracer, native: Any, args: Args, keywords: Keywords) -> Value:
    twin = TWINS.get(native)
    if native in PURE or getattr(native, "__objclass__", None) in _PURE_CLASSES:
        try:
            return compute(tracer, native, _unwrapped(tracer, native, args), keywords)
        except Unmodelled:
            if twin is None and _family_of(native) is None:
                raise
    if isinstance(twin, type):
        if not _fits(vars(twin)["__init__"], [Value(None), *args], keywords):
            raise Unmodelled
        return _initialize(tracer, new_object(twin), args, keywords)
    if twin is not None:
        return inline(tracer, Value(twin), args, keywords)
    family = _family_of(native)
    result = None if family is None else family(tracer, native, args, keywords)
    if result is None:
        raise Unmodelled
    return result


def _unwrapped(tracer: Tracer, native: Any, args: Args) -> Args:
    """A built-in's method sees an instance of a subclass as the built-in that it is."""
    formats = type(native) in _DESCRIPTORS and native.__name__ == "__format__"
    if formats and args[0].cls not in SCALARS and args[-1].cls is str and not tracer.fix(args[-1]):
        # With no specification it calls `str`, which the subclass may define.
        return args
    if type(native) in _DESCRIPTORS and native.__name__ not in ("__reduce__", "__sizeof__"):
        return [as_builtin(tracer, args[0]), *args[1:]]
    return args


def _fits(function: types.FunctionType, args: Args, keywords: Keywords) -> bool:
    binding = bind(program_of(function.__code__), args, keywords)
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    return binding is not None and all(arg is not EMPTY for arg in binding.named[:required])


def enter_for_effect(
    tracer: Tracer, function: Value, args: Args, keywords: Keywords, *, only_none: bool = False
) -> bool:
    """Enter an ordinary Python function so that its result is dropped, which needs no twin.

    False if it is not one, or if it may return something and `only_none` is set.
    """
    real = None if function is EMPTY else function.real
    if type(real) is not types.FunctionType or real in MODELS or real in PURE or real in TWINS:
        return False
    try:
        program = program_of(real.__code__)
        is_wrapper = (real.__globals__.get("__name__"), program.qualname) in UNWRAPPED
        if is_wrapper or program.resumable or (only_none and not program.returns_none):
            return False
        inline(tracer, function, args, keywords)
    except (Unmodelled, UnknownBytecodeError):
        return False
    tracer.frames[-1].default = Value(primitives.MISSING)
    return True


def _initialize(tracer: Tracer, instance: Value, args: Args, keywords: Keywords) -> Value:
    method = classes.lookup(tracer, instance.cls, "__init__")
    if enter_for_effect(tracer, method, [instance, *args], keywords, only_none=True):
        return instance
    return tracer.apply(protocols.initialize, [instance, new_tuple(args), new_dict(keywords)])


def instantiate(tracer: Tracer, callee: Value, args: Args, keywords: Keywords) -> Value:
    """What `type.__call__` does."""
    cls = callee.real
    if classes.is_constant_class(cls) and (cls in MODELS or cls in TWINS or cls in PURE):
        return call_native(tracer, tracer.fix(callee), args, keywords)
    if primitives.has_flag(cls, _CANNOT_BE_MADE):
        raise Unmodelled
    create, initialize = (primitives.lookup(cls, name) for name in ("__new__", "__init__"))
    is_native = type(initialize) is not types.FunctionType
    if is_native and type(create) is types.BuiltinFunctionType and not is_known(create):
        raise Unmodelled
    tracer.fix(callee)
    if type(initialize) is types.FunctionType and classes.inherits(
        tracer, cls, "__new__", object.__new__
    ):
        return _initialize(tracer, allocate(tracer, cls), args, keywords)
    return tracer.call(Value(protocols.construct), [callee, *args], keywords)


def allocate(tracer: Tracer, cls: type, content: Any = None) -> Value:
    """A new instance with nothing in it. One that has a finalizer must really exist."""
    if classes.lookup(tracer, cls, "__del__") is not EMPTY:
        raise Unmodelled
    if has_flag(tracer, cls, inspect.TPFLAGS_IS_ABSTRACT):
        raise Unmodelled
    return new_object(cls, content)


def has_flag(tracer: Tracer, cls: type, flag: int) -> bool:
    found = primitives.has_flag(cls, flag)
    # Only abstract base classes change flags: their own, and those of classes they register.
    if not classes.is_constant_class(cls) and (type(cls) is not type or flag < 1 << 7):
        tracer.fix(tracer.load(found, primitives.has_flag, cls, flag))
    return found


def inline(
    tracer: Tracer,
    function: Value,
    args: Args,
    keywords: Keywords,
    *,
    prepared: bool = False,
    opened: bool = False,
) -> Value:
    """Enter a Python function, even an opaque one if `opened`. A TypeError is made natively."""
    is_twin = function.fixed and is_hidden(function.real.__globals__)
    part = _twins_part if is_twin else fields.get
    if is_twin:
        code, namespace = function.real.__code__, function.real.__globals__
    else:
        code = tracer.fix(part(tracer, function, "__code__"))
        namespace = tracer.fix(part(tracer, function, "__globals__"))
    program = tracer.inlined.get((id(code), id(namespace)))
    if program is None:
        wrapped = UNWRAPPED.get((namespace.get("__name__"), code.co_qualname))
        if wrapped in code.co_freevars:
            cells = items_of(tracer, part(tracer, function, "__closure__"))
            cell = cells.item(tracer, Value(code.co_freevars.index(wrapped)))
            return tracer.call(tracer.read_cell(cell), args, keywords)
        program = _admit(tracer, code, namespace, opened=opened)
    binding = bind(program, args, keywords)
    if binding is None:
        raise Unmodelled
    hidden = is_twin or is_hidden(namespace)
    is_deep = len(tracer.frames) > LIMITS.inlined_frames
    if is_deep and len(tracer.frames) > LIMITS.inlined_frames + _HIDDEN_DEPTH:
        raise GiveUp(Fallback.DEPTH)
    if (is_deep := is_deep and not hidden) or program in tracer.lessons.abandoned:
        tracer.fallback = Fallback.DEPTH if is_deep else Fallback.NO_TENSORS
        raise GiveUp(tracer.fallback) if tracer.lessons.strict else Unmodelled
    variables = binding.named
    if not hidden:
        _name_arguments(program, variables)
    if program.flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        is_watched = async_generators.has_hooks
        if program.flags & inspect.CO_COROUTINE:
            is_watched = generators.has_origin_tracking
        if tracer.fix(tracer.load(is_watched(), is_watched)):
            raise Unmodelled
    if program.preamble is not None and not prepared:
        return tracer.apply(protocols.start_expression, [function, Value(program.preamble), *args])
    if EMPTY in variables:
        _fill_defaults(tracer, program, variables, functools.partial(part, tracer, function))
    if program.flags & inspect.CO_VARARGS:
        variables.append(new_tuple(binding.extra))
    if program.flags & inspect.CO_VARKEYWORDS:
        variables.append(new_dict(binding.extra_keywords))
    variables += [EMPTY] * (len(program.variables) - len(variables) - program.free)
    if program.free:
        closure = part(tracer, function, "__closure__")
        closure.typed = True
        cells = items_of(tracer, closure)
        for index in range(program.free):
            variables.append(cell := cells.item(tracer, Value(index)))
            cell.typed = True
    frame = Frame(program, namespace, variables)
    if not program.resumable:
        tracer.frames.append(frame)
        tracer.start = tracer.start or tracer.location()
        return EMPTY
    return _new_generator(tracer, frame, function)


def _twins_part(tracer: Tracer, function: Value, name: str) -> Value:
    return Value(getattr(function.real, name))


def _admit(tracer: Tracer, code: types.CodeType, namespace: Any, *, opened: bool) -> Program:
    """The program of code that may be inlined, which a recording decides once."""
    hidden = is_hidden(namespace)
    if not hidden and (
        (not opened and is_opaque(namespace.get("__name__"), code.co_qualname))
        or not code.co_flags & inspect.CO_OPTIMIZED
    ):
        raise Unmodelled
    try:
        program = program_of(code)
    except UnknownBytecodeError:
        raise Unmodelled from None
    is_debugged = not DEBUGGERS.isdisjoint(program.names)
    if (is_debugged or not INTERNALS.isdisjoint(program.names)) and not hidden:
        if tracer.location() is not None:
            raise Unmodelled
        # This is the jitted function itself, so nothing of the call would be compiled.
        tracer.start = Location(program.file, code.co_firstlineno, program.name)
        raise GiveUp(Fallback.DEBUGGER if is_debugged else Fallback.INTERNALS)
    if not opened:
        tracer.inlined[id(code), id(namespace)] = program
    return program


def _name_arguments(program: Program, arguments: list[Value]) -> None:
    for value in arguments:
        step = None if value is EMPTY else value.node
        if type(step) is Step and step.name is None and step.args and type(step.args[0]) is Slot:
            step.name = program.variables[arguments.index(value)]


def _fill_defaults(
    tracer: Tracer, program: Program, variables: list[Value], part: Callable[[str], Value]
) -> None:
    for index, value in enumerate(variables):
        if value is not EMPTY:
            continue
        positional = index < program.positional
        defaults = part("__defaults__" if positional else "__kwdefaults__")
        if defaults.real is None:
            raise Unmodelled
        if positional:
            given = all_items(tracer, defaults)
            if program.positional - index <= len(given):
                value = given[index - program.positional]
        elif defaults.fixed:
            real = defaults.real.get(program.variables[index], EMPTY)
            value = EMPTY if real is EMPTY else Value(real)
        else:
            value = entries_of(tracer, defaults).get(tracer, Value(program.variables[index]))
        if value is EMPTY:
            raise Unmodelled
        variables[index] = value


def _new_generator(tracer: Tracer, frame: Frame[Value], function: Value) -> Value:
    flags = frame.program.flags
    generator = generator_for(
        tracer, types.CoroutineType if flags & inspect.CO_COROUTINE else types.GeneratorType, frame
    )
    assert generator.shadow is not None
    code = (
        Value(function.real.__code__)
        if function.fixed
        else fields.get(tracer, function, "__code__")
    )
    generator.shadow.fields.update(function=function, gi_code=code, cr_code=code)
    if flags & inspect.CO_ASYNC_GENERATOR:
        progress = new_object(async_generators.Progress, closed=Value(False), running=Value(False))
        return new_object(async_generators.AsyncGenerator, body=generator, progress=progress)
    return generator


def generator_for(tracer: Tracer, cls: type, frame: Frame[Value]) -> Value:
    """The value of a generator. When the program drops it, so do we, and it is closed in time."""
    generator = new_object(cls, frame)
    weakref.finalize(generator, _note_dropped, tracer.dropped, frame).atexit = False
    return generator


def _note_dropped(dropped: list[Frame[Value]], frame: Frame[Value]) -> None:
    is_unawaited = frame.status is Status.CREATED and frame.program.flags & inspect.CO_COROUTINE
    if is_unawaited or (frame.status is Status.SUSPENDED and frame.current.handler is not None):
        dropped.append(frame)
