"""Asking about values. Every answer that could differ on another call leaves a guard behind."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from emberjit.bytecode import Program
from emberjit.bytecode.primitives import MISSING
from emberjit.interpreter.frames import Frame
from emberjit.interpreter.machine import Machine
from emberjit.ir.assumptions import Condition, same_value
from emberjit.ir.nodes import Location, Node, Operand, Slot
from emberjit.ir.predicates import has_type
from emberjit.ir.sizes import Expression, symbolic
from emberjit.recorder.history import History, Lessons, origin_key
from emberjit.recorder.reasons import LIMITS, Cut, CutBefore, Fallback
from emberjit.recorder.trace import Trace
from emberjit.recorder.values import ATOMS, INTERNED, SCALARS, SINGLETONS, Shadow, Value, as_operand


class NativeCall(NamedTuple):
    """The call at which a segment is cut. `outcome` is there if the recorder has made it."""

    function: Value
    args: Sequence[Value]
    keywords: Mapping[str, Value]
    outcome: tuple[Any, BaseException | None] | None = None


_location = functools.lru_cache(maxsize=1024)(Location)  # most guards share theirs


def location_in(frames: list[Frame[Value]], outside: str | None = None) -> Location | None:
    """The innermost line of the user's, `outside` that folder if there is such a line."""
    for frame in reversed(frames):
        if not (frame.hidden or (outside and frame.program.file.startswith(outside))):
            return _location(frame.program.file, frame.current.line, frame.program.name)
    return location_in(frames) if outside else None


def _is_late(operand: Operand) -> bool:
    return isinstance(operand, Node | Expression) and operand.late


class Tracer(Machine[Value]):
    """It is part of no cycle, so that the objects it holds die as soon as the recording ends."""

    def __init__(self, history: History, lessons: Lessons) -> None:
        super().__init__([])
        self.history = history
        self.lessons = lessons
        self.trace = Trace(functools.partial(location_in, self.frames))
        self.effects: list[tuple[Callable[..., Any], Sequence[Value]]] = []
        self.shadows: dict[int, Shadow] = {}
        self.class_attributes: dict[tuple[int, str], Value] = {}
        # What may be inlined, by the `id` of its code and of its globals.
        self.inlined: dict[tuple[int, int], Program] = {}
        # The entries of constant dicts, by their `id`.
        self.namespaces: dict[int, Any] = {}
        # The objects whose `id` each of these is.
        self.addresses: dict[Node | Expression, Shadow] = {}
        # The first line of the user's that the segment runs.
        self.start: Location | None = None
        self.native_call: NativeCall | None = None
        # The limit because of which that call is native, if any.
        self.fallback: Fallback | None = None
        # Generators that the program has let go of in the middle of a `try`.
        self.dropped: list[Frame[Value]] = []
        # Not empty once the frames have let go of an object that has a finalizer.
        self.released: list[None] = []
        # What the tensor side keeps, once a tensor has been seen.
        self.tensors: Any = None
        # How many instructions have run, and how many had at the last tensor operation.
        self.instructions = self.idle_since = 0
        self._tests: Counter[Hashable] = Counter()
        self._outcomes: dict[Hashable, bool] = {}
        # What `restless` has found, for the next site to know from its first recording.
        self.restless: list[Hashable] = []

    def constant(self, value: object) -> Value:
        return Value(value)

    def location(self, outside: str | None = None) -> Location | None:
        return location_in(self.frames, outside)

    def load(
        self, real: Any, function: Callable[..., Any], *args: Operand, required: bool = False
    ) -> Value:
        """A value read from the heap as it was on entry; `required` if the read can fail."""
        hint = real if type(real) in ATOMS else None
        # A late object is taken for one that the graph made, so tensor data may not choose one.
        may_be_chosen = len(args) > 1 and type(args[1]) is not str and type(real) not in ATOMS
        if may_be_chosen and _is_late(args[1]) and not _is_late(args[0]):
            raise CutBefore(Cut.DATA)
        return Value(
            real, self.trace.step(function, args, hint=hint, required=required), loaded=True
        )

    def type_of(self, value: Value) -> type:
        if not value.typed:
            if value.real is None:
                self.fix(value)
            else:
                self.trace.guard(has_type, value.node, value.cls)
                value.typed = True
        return value.cls

    def fix(self, value: Value) -> Any:
        """The object itself, which from now on must be the same: an atom by value."""
        if value.fixed:
            return value.real
        real, cls = value.real, value.cls
        if value.late and real is not None:
            raise CutBefore(Cut.DATA)
        if cls not in ATOMS or cls in SINGLETONS:
            self.trace.guard(operator.is_, value.node, as_operand(real))
        elif cls is complex or (cls is float and (not real or real != real)):
            self.trace.guard(same_value, value.node, real)
        else:
            self.type_of(value)
            self.trace.guard(operator.eq, value.node, real)
        value.fixed = value.typed = True
        value.loaded = False
        return real

    def scalar(self, value: Value) -> Operand:
        """An atom as an operand: a constant, unless this site has seen it change."""
        if value.fixed:
            return value.real
        cls = value.cls
        if value.loaded and not value.late:
            if cls not in SCALARS or not self.history.observe(origin_key(value.node), value.real):
                return self.fix(value)
        elif cls not in SCALARS and cls is not bool:
            return self.fix(value)
        self.type_of(value)
        value.loaded = False
        if cls is int and isinstance(value.node, Node):
            is_length = getattr(value.node, "function", None) is len
            value.node = symbolic(value.node, value.real, 0 if is_length else None)
        return value.node

    def size(self, size: int | Expression) -> Value:
        return Value(size) if isinstance(size, int) else Value(size.hint, size, typed=True)

    def assume(self, conditions: Sequence[Condition]) -> None:
        for function, args, outcome in conditions:
            if outcome:
                self.trace.guard(function, *args)
            else:
                self.trace.guard(operator.not_, self.trace.step(function, args))

    def truth(self, value: Value) -> bool:
        if value.fixed or value.loaded:
            return bool(self.fix(value))
        place = tuple((f.program, f.position, id(f.globals)) for f in self.frames)
        return self.decide(value, place)

    def decide(self, value: Value, loop: Hashable = None, trips: int | None = None) -> bool:
        """Which bool a value is. One that `loop` has asked too often ends the segment."""
        if value.fixed:
            return bool(value.real)
        if value.late:
            raise CutBefore(Cut.DATA)
        if loop is not None and not self.trace.has_guard(operator.is_, value.node, value.real):
            self._tests[loop] += 1
            if trips is None:
                trips = self._trips_allowed(loop, bool(value.real))
            if self._tests[loop] > trips:
                raise CutBefore(Cut.LOOP)
        return bool(self.fix(value))

    def _trips_allowed(self, test: Hashable, outcome: bool) -> int:
        """A test is a loop's if it is passed often, or has turned after different counts."""
        count = self._tests[test]
        has_turned = self._outcomes.setdefault(test, outcome) is not outcome
        if count > LIMITS.unrolled_tests or (
            has_turned and self.history.count_values(("trips", test), count) > 1
        ):
            self.lessons.loop_tests.add(test)
        self._outcomes[test] = outcome
        return 1 if test in self.lessons.loop_tests else LIMITS.unrolled_tests

    def is_object(self, value: Value, constant: object) -> bool:
        if value.fixed or value.unbuilt:
            return value.real is constant
        if value.typed and value.cls is not type(constant):
            return False
        if value.real is constant:
            self.fix(value)
            return True
        # The heap never holds our own marker, though a native call may return it.
        if constant is not MISSING or isinstance(value.node, Slot):
            self.trace.guard(operator.is_not, value.node, as_operand(constant))
        return False

    def identical(self, left: Value, right: Value) -> bool:
        if left is right or (left.shadow is not None and left.shadow is right.shadow):
            return True
        if left.unbuilt or right.unbuilt:
            return False
        if left.typed and right.typed and left.cls is not right.cls:
            return False
        same = left.real is right.real
        for one, other in ((left, right), (right, left)):
            if one.node is None or (one.fixed and one.cls not in SCALARS):
                if other.cls not in SCALARS or other.node is None:
                    return self.is_object(other, one.real)
            elif one.late and one.cls not in ATOMS and one.cls not in INTERNED:
                return same
        if left.late or right.late:
            raise CutBefore(Cut.DATA)
        nodes = [side.operand if side.node is None else side.node for side in (left, right)]
        self.trace.guard(operator.is_ if same else operator.is_not, *nodes)
        return same

    def shadow(self, value: Value) -> Shadow:
        """The one shadow of an object, however it was reached."""
        shadow = value.shadow
        if shadow is None:
            shadow = self.shadows.get(id(value.real))
            if shadow is None or shadow.source is None:
                self.type_of(value)
                source = Value(value.real, None if value.fixed else value.node, typed=True)
                shadow = self.shadows[id(value.real)] = Shadow(value.cls, source)
            elif not (value.fixed and shadow.source.fixed):
                if value.node is not shadow.source.node:
                    self.trace.guard(operator.is_, value.operand, shadow.source.operand)
                value.typed = True
            if value.node is not None:
                value.shadow = shadow
        return shadow

    def effect(self, shadow: Shadow, function: Callable[..., Any], *args: Value) -> None:
        """Note a change to an object. One that the segment made is simply built as it ends up."""
        if shadow.source is not None:
            shadow.written = True
            self.effects.append((function, (shadow.source, *args)))
