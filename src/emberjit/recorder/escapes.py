"""Building the objects that outlive a segment, as steps.

An object is built from its parts, which are built first. A mutable one that is met again on the
way (a cycle), or too deep, is made empty at once and filled afterwards.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from emberjit.bytecode import primitives
from emberjit.interpreter import plain, stubs
from emberjit.interpreter.frames import EMPTY, Frame, Status
from emberjit.interpreter.twins import StandIn
from emberjit.ir.nodes import Constant, Node, Operand, Step
from emberjit.ir.segments import Place
from emberjit.recorder.mappings import Entries
from emberjit.recorder.natives.deques import DequeIterator, Queue
from emberjit.recorder.natives.library import token_for
from emberjit.recorder.natives.objects import native_constructor
from emberjit.recorder.reasons import Fallback, GiveUp
from emberjit.recorder.sequences import Items
from emberjit.recorder.values import FALSE, Shadow, Value, parts_of

_MAX_DEPTH = 40

# Immutable native objects: how each is made, and from which of its fields.
_CONSTRUCTORS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    slice: (slice, ("start", "stop", "step")),
    range: (range, ("start", "stop", "step")),
    super: (super, ("__thisclass__", "__self__")),
    types.MethodType: (types.MethodType, ("__func__", "__self__")),
    types.MappingProxyType: (types.MappingProxyType, ("mapping",)),
    types.TracebackType: (stubs.traceback_entry, ("stub", "tb_next")),
}


class Builder:
    """`reals` gives what each node that the steps use is in the recording."""

    def __init__(self, active: list[Frame[Value]], *, giving_up: bool = False) -> None:
        self.steps: list[Step] = []
        self.reals: dict[Node, Any] = {}
        self.built: dict[Shadow, Operand] = {}
        self._frames: dict[int, Step] = {}
        self._active = active
        self._giving_up = giving_up
        self._open: set[Shadow] = set()
        self._unfilled: list[Callable[[], None]] = []

    def operand(self, value: Value) -> Operand:
        operand = self._operand(value)
        self._drain()
        return operand

    def frame(self, frame: Frame[Value]) -> Operand:
        """A frame of real values, for the plain machine."""
        operand = self._frame(frame)
        self._drain()
        return operand

    def step(self, function: Callable[..., Any], *args: Operand, **keywords: Operand) -> Step:
        self.steps.append(step := Step(function, args, keywords, required=True))
        return step

    def _drain(self) -> None:
        while self._unfilled:
            self._unfilled.pop()()

    def _operand(self, value: Value) -> Operand:
        if value is EMPTY:
            return EMPTY
        if not value.unbuilt:
            if isinstance(value.node, Node):
                if value.fixed and type(value.real) in (bool, types.NoneType, type):
                    return value.real
                self.reals[value.node] = value.real
            return value.operand if value.node is None else value.node
        shadow = value.shadow
        assert shadow is not None
        if shadow not in self.built:
            self._build(shadow)
        return self.built[shadow]

    def _all(self, values: Any) -> list[Operand]:
        return [self._operand(value) for value in values]

    def _build(self, shadow: Shadow) -> None:
        if len(self._open) > _MAX_DEPTH and self._nests(shadow):
            self._build_from_within(shadow)
            return
        first = shadow not in self._open
        if (not first or len(self._open) > _MAX_DEPTH) and self._is_mutable(shadow):
            self.built[shadow] = self._empty(shadow)
            if first:
                self._unfilled.append(lambda: self._fill(shadow))
            return
        self._open.add(shadow)
        if self._is_mutable(shadow):
            self._build_mutable(shadow)
        else:
            self._build_whole(shadow)
        if first:
            self._open.discard(shadow)

    def _build_from_within(self, outermost: Shadow) -> None:
        """Without recursion, since tuples, methods and iterators may nest to any depth."""
        pending = [outermost]
        while pending:
            shadow = pending[-1]
            inner = [
                part.shadow
                for part in parts_of(shadow)
                if part is not EMPTY and part.unbuilt and part.shadow is not None
                if part.shadow not in self.built and self._nests(part.shadow)
            ]
            pending += inner
            if not inner and pending.pop() not in self.built:
                self._build_whole(shadow)

    def _nests(self, shadow: Shadow) -> bool:
        """Whether its parts are built before it. A cycle always has an object of another kind."""
        if isinstance(shadow.content, Frame):
            return shadow.content.status is Status.CREATED
        return shadow.cls is not types.FunctionType and not self._is_mutable(shadow)

    def _is_mutable(self, shadow: Shadow) -> bool:
        cls = shadow.cls
        return not (
            cls in _CONSTRUCTORS
            or cls in _SPECIAL
            or issubclass(cls, tuple | StandIn)
            or isinstance(shadow.content, Frame)
        )

    def _build_mutable(self, shadow: Shadow) -> None:
        content = shadow.content
        parts = [] if content is None else self._all(content.parts())
        namespace = self._own_dict(shadow)
        for value in shadow.fields.values():
            self._all(
                namespace.content.parts() if namespace and value.shadow is namespace else [value]
            )
        if shadow in self.built:
            self._fill(shadow)
        elif shadow.cls is list:
            self.built[shadow] = self.step(primitives.build_list, *parts)
        elif shadow.cls is dict:
            self.built[shadow] = self.step(primitives.build_dict, *parts)
        else:
            self.built[shadow] = self._empty(shadow)
            self._fill(shadow)

    def _own_dict(self, shadow: Shadow) -> Shadow | None:
        """An instance's `__dict__`, if CPython can make it: its own are smaller and faster."""
        value = shadow.fields.get("__dict__")
        if value is None or not value.unbuilt or value.cls is not dict:
            return None
        return None if value.shadow in self.built or value.shadow in self._open else value.shadow

    def _empty(self, shadow: Shadow) -> Step:
        cls = shadow.cls
        if cls is types.CellType:
            return self.step(types.CellType)
        return self.step(native_constructor(cls), cls)

    def _fill(self, shadow: Shadow) -> None:
        made, content = self.built[shadow], shadow.content
        if isinstance(content, Items):
            self.step(list.extend, made, self._all(content.parts()))
        elif isinstance(content, Queue):
            self.step(deque.__init__, made, self._all(content.parts()), content.items.maxlen)
        elif isinstance(content, Entries):
            parts = self._all(content.parts())
            if content.mirror is not None and content.moves is not None:
                self.step(_make_moves, made, Constant(tuple(content.moves)))
            elif content.mirror is not None:
                self.step(set.update, made, set(content.mirror))
            elif content.is_set:
                self.step(set.update, made, parts[::2])
            elif content.base is OrderedDict:
                for key, value in zip(parts[::2], parts[1::2]):
                    self.step(OrderedDict.__setitem__, made, key, value)
            else:
                self.step(dict.update, made, list(zip(parts[::2], parts[1::2])))
        self._set_fields(shadow, made)

    def _set_fields(self, shadow: Shadow, made: Operand, *done: str) -> None:
        # Setting a cause also suppresses the context, so that flag goes last.
        for key in sorted(shadow.fields, key=lambda key: key == "__suppress_context__"):
            value = shadow.fields[key]
            if value is not EMPTY and key not in done:
                descriptor = _native_descriptor(shadow.cls, key) if type(key) is str else key
                if key == "__dict__" and (namespace := self._own_dict(shadow)):
                    self.built[namespace] = self.step(descriptor.__get__, made)
                    self._fill(namespace)
                else:
                    self.step(descriptor.__set__, made, self._operand(value))

    def _build_whole(self, shadow: Shadow) -> None:
        """Its parts may lead back to it through something mutable, and build it first."""
        cls, content = shadow.cls, shadow.content
        if isinstance(content, Frame):
            self._build_generator(shadow, content)
            return
        make, names = _CONSTRUCTORS.get(cls) or _SPECIAL.get(cls) or (None, ())
        parts = self._all(shadow.fields.get(name, FALSE) for name in names)
        if make is None:
            parts = self._all(shadow.fields.values() if content is None else content.parts())
        if shadow in self.built:
            return
        if cls is types.MethodType and issubclass(shadow.fields["__self__"].cls, StandIn):
            name = shadow.fields["__func__"].real.__name__
            self.built[shadow] = self.step(getattr, parts[1], name)
        elif make is not None:
            self.built[shadow] = self.step(make, *parts)
            if cls is types.FunctionType and len(self._open) > _MAX_DEPTH:
                self._unfilled.append(lambda: self._set_changed_fields(shadow, names))
            elif cls in (types.FunctionType, functools.partial):
                self._set_changed_fields(shadow, names)
        elif cls is tuple:
            self.built[shadow] = self.step(primitives.build_tuple, *parts)
        elif issubclass(cls, tuple):
            self.built[shadow] = self.step(native_constructor(cls), cls, tuple(parts))
            self._set_fields(shadow, self.built[shadow])
        else:
            self._build_stand_in(shadow)

    def _set_changed_fields(self, shadow: Shadow, given: tuple[str, ...]) -> None:
        unchanged = list(given)
        if shadow.cls is types.FunctionType:
            fresh = primitives.make_function(*(shadow.fields[name].real for name in given[:2]))
            for name, value in shadow.fields.items():
                content = value.shadow and value.shadow.content
                is_empty = value.unbuilt and isinstance(content, Entries) and not content.known
                if (is_empty and value.shadow not in self.built) or (
                    value.fixed and value.real is getattr(fresh, name)
                ):
                    unchanged.append(name)
        self._set_fields(shadow, self.built[shadow], *unchanged)

    def _build_stand_in(self, shadow: Shadow) -> None:
        made = self.step(object.__new__, shadow.cls)
        self._set_fields(shadow, made)
        in_use = any(
            frame.hidden
            and frame.program.variables[:1] == ("self",)
            and getattr(frame.variables[0], "shadow", 0) is shadow
            for frame in self._active
        )
        self.built[shadow] = made if in_use else self.step(getattr(shadow.cls, "native"), made)  # noqa: B009

    def _build_generator(self, shadow: Shadow, frame: Frame[Value]) -> None:
        if frame.status is Status.RUNNING and not self._giving_up:
            raise GiveUp(Fallback.RUNNING_GENERATOR)
        if frame.status is not Status.CREATED:
            self.built[shadow] = self.step(plain.real_generator, self._frame(frame))
            return
        program = frame.program
        count, named = program.positional, program.positional + program.keyword_only
        stars = [bool(program.flags & f) for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)]
        function, *parts = self._all(
            [shadow.fields["function"], *frame.variables[: named + sum(stars)]]
        )
        if shadow not in self.built and program.preamble is not None:
            self.built[shadow] = self.step(primitives.generator_over, function, *parts)
        elif shadow not in self.built:
            keywords = dict(zip(program.variables[count:named], parts[count:named]))
            extra = parts[named] if stars[0] else ()
            extra_keywords = parts[-1] if stars[1] else None
            self.built[shadow] = self.step(
                start_generator, function, tuple(parts[:count]), extra, extra_keywords, **keywords
            )

    def _frame(self, frame: Frame[Value]) -> Step:
        if id(frame) not in self._frames:
            made = self._frames[id(frame)] = self.step(frame_at, place_of(frame))

            def fill() -> None:
                parts = self._all(frame.variables), self._all(frame.stack)
                self.step(fill_frame, made, *parts, *self._all([frame.handled, frame.default]))

            self._unfilled.append(fill)
        return self._frames[id(frame)]


def _native_descriptor(cls: type, name: str) -> Any:
    """A subclass may hide a native field behind an attribute of its own."""
    found = (vars(base).get(name) for base in cls.__mro__)
    return next(
        descriptor
        for descriptor in found
        if type(descriptor) in (types.MemberDescriptorType, types.GetSetDescriptorType)
    )


def place_of(frame: Frame[Any]) -> Place:
    return Place(frame.program, frame.position, frame.status, id(frame.globals), frame.globals)


def frame_at(place: Place) -> Frame[Any]:
    frame: Frame[Any] = Frame(place.program, place.globals, [])
    frame.position, frame.status = place.position, place.status
    return frame


def fill_frame(frame: Frame[Any], variables: Any, stack: Any, handled: Any, default: Any) -> None:
    frame.variables, frame.stack, frame.handled, frame.default = variables, stack, handled, default


def start_generator(
    function: Any, args: Any, extra: Any, extra_keywords: Any, /, **keywords: Any
) -> Any:
    return function(*args, *extra, **keywords, **(extra_keywords or {}))


def _make_moves(members: set[Any], moves: Any) -> None:
    for method, argument in moves:
        method(members, argument)


def _function(code: types.CodeType, namespace: dict[str, Any], closure: Any) -> Any:
    return types.FunctionType(code, namespace, closure=closure)


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    made: Any = functools.partial(function)
    made.__setstate__((function, args, keywords, None))
    return made


def bound(descriptor: Any, instance: object) -> Any:
    return descriptor.__get__(instance, type(instance))


_SPECIAL: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    types.FunctionType: (_function, ("__code__", "__globals__", "__closure__")),
    functools.partial: (_partial, ("func", "args", "keywords")),
    types.BuiltinMethodType: (bound, ("__func__", "__self__")),
    types.MethodWrapperType: (bound, ("__func__", "__self__")),
    DequeIterator: (DequeIterator, ("deque", "position")),
    contextvars.Token: (token_for, ("variable", "value", "used")),
}
