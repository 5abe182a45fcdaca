"""Instructions as closures, in which all that depends only on the instruction is worked out once.

Each does what its function in `interpreter.instructions` would, which the rest are left to.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from emberjit.bytecode import Fixed, Instruction, Program
from emberjit.bytecode.primitives import LAZY_IMPORT
from emberjit.interpreter.frames import Frame
from emberjit.interpreter.instructions import INSTRUCTIONS
from emberjit.interpreter.machine import Raised
from emberjit.recorder.calls import call_unmodelled
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import MODELS
from emberjit.recorder.values import EMPTY, Value

if TYPE_CHECKING:
    from emberjit.recorder.recorder import Recorder

Prepared: TypeAlias = Callable[["Recorder", Frame[Value]], None]
_PUSHES = ("LOAD", "CONSTANT", "EMPTY")
_FUNCTIONS = (types.BuiltinFunctionType, types.FunctionType)


def prepare(program: Program, position: int) -> Prepared:
    name, arguments, _, _ = program.instructions[position]
    if name in _PUSHES:
        end = position + 1
        while program.instructions[end].name in _PUSHES:
            end += 1
        prepared = _pushing(program.instructions[position:end])
    elif name == "LOAD_GLOBAL":
        prepared = _loading_global(*arguments)
    elif name == "CALL" and not arguments[1]:
        prepared = _calling(arguments[0])
    elif name == "APPLY" and has_model(arguments[0]):
        prepared = _applying(*arguments)
        following = program.instructions[position + 1]
        if arguments[:2] == (operator.truth, (1,)) and following.name == "BRANCH":
            prepared = _branching(prepared, arguments[2], *following.arguments)
    else:
        prepared = _general(INSTRUCTIONS[name], arguments)
    program.prepared[position] = prepared
    return prepared


def has_model(function: object) -> bool:
    return type(function) in _FUNCTIONS and function in MODELS


def _general(run: Callable[..., None], arguments: tuple[Any, ...]) -> Prepared:
    if len(arguments) == 1:
        (only,) = arguments
        return lambda recorder, frame: run(recorder, frame, only)
    return (lambda recorder, frame: run(recorder, frame, *arguments)) if arguments else run


def _pushing(instructions: list[Instruction]) -> Prepared:
    """Several at once, since none of them can end a segment. Recordings share their constants."""
    sources: list[Any] = [
        arguments[0] if name == "LOAD" else Value(*arguments) if arguments else EMPTY
        for name, arguments, _, _ in instructions
    ]
    further = len(sources) - 1

    def push(recorder: Recorder, frame: Frame[Value]) -> None:
        stack, variables = frame.stack, frame.variables
        for source in sources:
            if type(source) is not int:
                stack.append(source)
            elif (value := variables[source]) is not EMPTY:
                stack.append(value)
            else:
                frame.position += sources.index(source)
                INSTRUCTIONS["LOAD"](recorder, frame, source)
        if further:
            frame.position += further
            recorder.instructions += further

    return push


def _loading_global(name: str) -> Prepared:
    def load(recorder: Recorder, frame: Frame[Value]) -> None:
        value = recorder.load_global(frame, name)
        if value is EMPTY or value.cls is LAZY_IMPORT:
            INSTRUCTIONS["LOAD_GLOBAL"](recorder, frame, name)
        else:
            frame.stack.append(value)

    return load


def _calling(count: int) -> Prepared:
    start = -count - 2

    def call(recorder: Recorder, frame: Frame[Value]) -> None:
        stack = frame.stack
        args = stack[start:]
        function = args.pop(0)
        if function is EMPTY:
            function = args.pop(0)
        elif args[0] is EMPTY:
            del args[0]
        try:
            result = recorder.call(function, args, {})
        except Raised:
            del stack[start:]
            raise
        del stack[start:]
        if result is not EMPTY:
            stack.append(result)

    return call


def _applying(function: Any, operands: tuple[int | Fixed, ...], drop: int) -> Prepared:
    sources = [-at if isinstance(at, int) else Value(at.value) for at in operands]
    entry = MODELS[function]
    model: Callable[..., Value | None] = entry.model
    if not entry.fewest <= len(sources) <= entry.most:
        return _general(INSTRUCTIONS["APPLY"], (function, operands, drop))

    def apply(recorder: Recorder, frame: Frame[Value]) -> None:
        stack = frame.stack
        args: list[Any] = []
        for source in sources:
            args.append(stack[source] if type(source) is int else source)
        try:
            try:
                result = model(recorder, *args)
                if result is None:
                    result = call_unmodelled(recorder, function, args, {})
            except Unmodelled:
                result = recorder.leave_to_native(Value(function), args, {})
        except Raised:
            del stack[len(stack) - drop :]
            raise
        if drop:
            del stack[-drop:]
        if result is not EMPTY:
            stack.append(result)

    return apply


def _branching(truth: Prepared, drop: int, target: int, when: bool) -> Prepared:
    """A test of truth, and for a constant bool the branch after it too."""

    def branch(recorder: Recorder, frame: Frame[Value]) -> None:
        value = frame.stack[-1]
        if value.cls is not bool or not value.fixed:
            return truth(recorder, frame)
        if drop:
            frame.stack.pop()
        frame.position += 1
        recorder.instructions += 1
        if value.real is when:
            recorder.jump(frame, target)

    return branch
