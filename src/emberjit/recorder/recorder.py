"""The machine that records: it interprets from a site until the segment ends."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from emberjit.bytecode import program_of
from emberjit.bytecode.primitives import LAZY_IMPORT, MISSING, reraise
from emberjit.interpreter import plain, stubs
from emberjit.interpreter.frames import Frame, Status
from emberjit.interpreter.machine import Raised
from emberjit.interpreter.twins import generators, protocols
from emberjit.recorder import fields
from emberjit.recorder.calls import call_native, dispatch
from emberjit.recorder.classes import is_subtype
from emberjit.recorder.detours import take_detour
from emberjit.recorder.history import History, Lessons
from emberjit.recorder.mappings import Entries, constant_entries, new_dict
from emberjit.recorder.natives.exceptions import exception_fields
from emberjit.recorder.natives.objects import keywords_in
from emberjit.recorder.prepared import has_model, prepare
from emberjit.recorder.reasons import LIMITS, Cut, CutBefore, Fallback, Unmodelled
from emberjit.recorder.sequences import items_of, new_tuple
from emberjit.recorder.tracer import NativeCall, Tracer
from emberjit.recorder.values import EMPTY, NONE, Value, new_object

_CELL = vars(types.CellType)["cell_contents"]
# Twins stand for C code, so they use the built-ins as they were before any program ran.
_BUILTINS = dict(vars(sys.modules["builtins"]))


class Recorder(Tracer):
    def __init__(self, history: History, lessons: Lessons) -> None:
        super().__init__(history, lessons)
        self.cut: Cut | None = None
        self.gives_up: Fallback | None = None
        self._callers_exception = sys.exception()
        # The globals and the built-ins, by the `id` of the globals.
        self._scopes: dict[int, tuple[Entries, Entries]] = {}

    def run(self) -> None:
        """Stop when the frames have ended, or with `cut` or `native_call` set."""
        frames, dropped = self.frames, self.dropped
        while frames and self.native_call is None and self.cut is None:
            frame = frames[-1]
            position = frame.position
            # A snapshot has no place for dropped generators, so they are entered first.
            if self.released and not dropped:
                self.cut = Cut.FINALIZER
                return
            stack = frame.stack[:]
            try:
                if dropped:
                    self._close_dropped()
                    continue
                instruction = frame.program.prepared[position] or prepare(frame.program, position)
                frame.position = position + 1
                self.instructions += 1
                instruction(self, frame)
                continue
            except Raised as raised:
                error, again = raised.value, raised.again
            except CutBefore as cut:
                frame.position, self.cut = position, cut.reason
                return
            except BaseException as stop:
                frame.position = position
                if not isinstance(stop, Exception):
                    self._take_back(frame, stack)
                raise
            finally:
                del stack
            self.unwind(error, again=again)
            del error

    def _take_back(self, frame: Frame[Value], stack: list[Value]) -> None:
        """An interrupt strikes in mid-instruction, and the plain machine may go on a little."""
        frames = self.frames
        if frame in frames:
            del frames[frames.index(frame) + 1 :]
            frame.stack[:] = stack
        elif frames and frame.default is EMPTY and not frame.program.resumable:
            caller = frames[-1].stack
            if not caller or caller[-1] is not stack[-1]:
                caller.append(stack[-1])

    def unwind(self, error: Value, *, again: bool, linked: bool = False) -> None:
        super().unwind(error, again=again, linked=linked)
        if self.dropped and not self.frames:
            self.postpone_ending()

    def postpone_ending(self) -> None:
        """Give a call that has ended a frame that returns its result, or raises its exception."""
        raised = self.error is not EMPTY
        function, last = (reraise, self.error) if raised else (protocols.itself, self.result)
        arguments = [Value(function), new_tuple([last]), new_dict({})]
        self.frames.append(Frame(program_of(protocols.enter.__code__), vars(protocols), arguments))
        self.error = self.result = EMPTY

    def _close_dropped(self) -> None:
        frame = self.dropped.pop(0)
        flags = frame.program.flags
        if frame.status is Status.CREATED:
            message = Value(f"coroutine '{frame.program.qualname}' was never awaited")
            self.apply(generators.warn_unawaited, [message])
            self.frames[-1].default = Value(MISSING)
        elif not flags & inspect.CO_ASYNC_GENERATOR:
            cls = types.CoroutineType if flags & inspect.CO_COROUTINE else types.GeneratorType
            self.apply(generators.finalize, [new_object(cls, frame)])
            self.frames[-1].default = Value(MISSING)

    def jump(self, frame: Frame[Value], target: int) -> None:
        back_edge, frame.position = target < frame.position, target
        if not back_edge:
            return
        if self.instructions - self.idle_since > LIMITS.instructions_without_tensors:
            self.cut = Cut.LENGTH
            self.gives_up = Fallback.NO_TENSORS
            return
        inputs = 0 if self.tensors is None else len(self.tensors.inputs)
        if inputs > LIMITS.inputs_per_segment and not self.lessons.strict:
            self.cut, self.gives_up = Cut.LENGTH, Fallback.INPUTS
            return
        calls = len(self.trace.graph) - LIMITS.further_calls_per_input * inputs
        is_long = (
            calls > LIMITS.calls_per_segment or self.instructions > LIMITS.instructions_per_segment
        )
        if is_long or self.lessons.loop_heads:
            position = tuple((each.program, each.position) for each in self.frames)
            if is_long and not frame.hidden:
                self.lessons.loop_heads.add(position)
            if position in self.lessons.loop_heads:
                self.cut = Cut.LENGTH

    def call(self, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        try:
            return dispatch(self, function, args, keywords)
        except Unmodelled:
            return self.leave_to_native(function, args, keywords)

    def leave_to_native(
        self, function: Value, args: Sequence[Value], keywords: Mapping[str, Value]
    ) -> Value:
        if not take_detour(self, function, args, keywords):
            self.native_call = NativeCall(function, args, keywords)
        return EMPTY

    def apply(self, function: Any, args: Sequence[Value]) -> Value:
        """Most instructions come here with a function that has a model, which needs no lookup."""
        if not has_model(function):
            return self.call(Value(function), args, {})
        try:
            return call_native(self, function, args, {})
        except Unmodelled:
            return self.leave_to_native(Value(function), args, {})

    def call_unpacked(self, function: Value, args: Value, keywords: Value) -> Value:
        try:
            # A native function takes any number of arguments at a cut, and loses nothing by it.
            always = function.cls is not types.BuiltinFunctionType
            positional = items_of(self, args).all(self, always=always)
            named = keywords_in(self, keywords)
        except Unmodelled:
            self.native_call = NativeCall(Value(protocols.enter), [function, args, keywords], {})
            return EMPTY
        return self.call(function, list(positional), named)

    def is_lazy_import(self, value: Value) -> bool:
        return value.cls is LAZY_IMPORT and self.type_of(value) is LAZY_IMPORT

    def is_instance(self, value: Value, cls: type) -> bool:
        return is_subtype(self, self.type_of(value), cls)

    def items(self, value: Value) -> Sequence[Value]:
        return items_of(self, value).all(self, always=True)

    def load_global(self, frame: Frame[Value], name: str) -> Value:
        if frame.hidden:
            return Value(frame.globals[name] if name in frame.globals else _BUILTINS[name])
        scopes = self._scopes.get(id(frame.globals))
        if scopes is None:
            scopes = constant_entries(self, frame.globals), constant_entries(self, frame.builtins)
            self._scopes[id(frame.globals)] = scopes
        value = scopes[0].named(self, name)
        return scopes[1].named(self, name) if value is EMPTY else value

    def new_cell(self, content: Value) -> Value:
        return new_object(types.CellType, cell_contents=content)

    def read_cell(self, cell: Value) -> Value:
        content = cell.shadow and cell.shadow.fields.get("cell_contents")
        return content or fields.read(self, cell, _CELL)

    def write_cell(self, cell: Value, content: Value) -> None:
        fields.write(self, cell, _CELL, content)

    def new_exception(self, cls: type[BaseException], *args: Value, **given: Value) -> Value:
        parts = exception_fields(cls, args) | given
        parts["__suppress_context__"] = Value("__cause__" in given)
        return new_object(cls, **parts)

    def callers_exception(self) -> Value:
        error = self.load(self._callers_exception, sys.exception)
        return EMPTY if self.is_object(error, None) else error

    def link_context(self, error: Value, context: Value) -> None:
        if self.identical(error, context):
            return
        link, seen = context, set()
        while not self.is_object(link, None) and self.shadow(link) not in seen:
            seen.add(self.shadow(link))
            following = fields.get(self, link, "__context__", BaseException)
            if self.identical(following, error):
                fields.put(self, link, "__context__", following := NONE, BaseException)
            link = following
        shadow = self.shadow(error)
        shadow.fields["__context__"] = context
        self.effect(shadow, plain.link_context, context)

    def extend_traceback(self, error: Value, frame: Frame[Value]) -> None:
        entry = new_object(
            types.TracebackType,
            stub=Value(stubs.stub_for(frame)),
            tb_next=fields.get(self, error, "__traceback__", BaseException),
            tb_lineno=Value(frame.current.line),
        )
        fields.put(self, error, "__traceback__", entry, BaseException)
