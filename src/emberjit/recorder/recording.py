"""One recording: from a site and its state to a segment, and to that segment's outcome.

The recorder has really made the tensor calls but has left the heap alone. So the call in progress
goes on by evaluating the new segment's own effects and exit, as every replay will.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from emberjit.bytecode import Program, program_of
from emberjit.interpreter import plain, stubs
from emberjit.interpreter.frames import EMPTY, Frame
from emberjit.interpreter.twins import protocols
from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Location, Node, Operand, nodes_in
from emberjit.ir.segments import Exit, ExitKind, Segment, Snapshot
from emberjit.ir.tensors import Tensor
from emberjit.recorder import natives, snapshots  # noqa: F401  (importing fills the tables)
from emberjit.recorder.aliasing import guard_distinctness
from emberjit.recorder.escapes import Builder
from emberjit.recorder.history import History, Lessons, Witness
from emberjit.recorder.mappings import new_dict
from emberjit.recorder.reasons import Fallback, GiveUp
from emberjit.recorder.recorder import Recorder
from emberjit.recorder.restless import result_hint
from emberjit.recorder.sequences import new_tuple
from emberjit.recorder.trace import prune, use
from emberjit.recorder.tracer import NativeCall
from emberjit.recorder.values import NONE, Value


class Recorded(NamedTuple):
    """`value` is the exit's, `changing` the origins of its run-time numbers, and `outcome` the
    result and the exception of its native call, if that has been made."""

    segment: Segment
    start: Location | None
    value: Any
    changing: Sequence[Hashable]
    outcome: tuple[Any, BaseException | None] | None
    fallback: Fallback | None


class Abandoned(NamedTuple):
    """Frames of real values, for the plain machine, which starts by raising `error` if any."""

    frames: list[Frame[Any]]
    reason: Fallback | None
    location: Location | None
    program: Program | None
    error: BaseException | None = None
    detail: Exception | str | None = None


def record(
    snapshot: Snapshot, state: Sequence[Any], history: History, lessons: Lessons
) -> Recorded | Abandoned:
    recorder = Recorder(history, lessons)
    try:
        return _record(recorder, snapshot, state)
    finally:
        # The recorder is in cycles, which would keep the program's objects until a collection.
        vars(recorder).clear()


def _record(recorder: Recorder, snapshot: Snapshot, state: Sequence[Any]) -> Recorded | Abandoned:
    error = snapshots.restore(recorder, snapshot, state)
    recorder.start = recorder.location()
    try:
        if error is not EMPTY:
            recorder.unwind(error, again=False, linked=True)
        del error
        recorder.run()
        if recorder.gives_up is not None:
            raise GiveUp(recorder.gives_up)
        builder, segment, changing = _finish(recorder)
    except GiveUp as stop:
        return _abandon(recorder, stop.reason)
    except Exception as fault:
        return _abandon(recorder, Fallback.FAULT)._replace(detail=fault)
    except BaseException as interrupt:
        return _abandon(recorder, None)._replace(error=interrupt)
    call, value = recorder.native_call, _evaluate(builder, segment.exit.value)
    outcome = call and call.outcome
    return Recorded(segment, recorder.start, value, changing, outcome, recorder.fallback)


def plain_frames(snapshot: Snapshot, state: Sequence[Any]) -> Abandoned:
    """A site's frames as they stand, without recording anything."""
    recorder = Recorder(History(), Lessons())
    error = snapshots.restore(recorder, snapshot, state)
    return _abandon(recorder, None)._replace(error=None if error is EMPTY else error.real)


def _commit(recorder: Recorder, builder: Builder) -> None:
    effects = recorder.effects
    if recorder.tensors is not None:
        effects = recorder.tensors.with_switches(effects)
    witness = recorder.lessons.witness
    for function, values in effects:
        operands = list(map(builder.operand, values))
        if witness is not None:
            builder.step(witness.before_effect, function, *operands)
        builder.step(function, *operands)


def _abandon(recorder: Recorder, reason: Fallback | None) -> Abandoned:
    builder = Builder(recorder.frames, giving_up=True)
    _commit(recorder, builder)
    call = recorder.native_call
    if call is not None and call.outcome is None:
        # The plain machine makes the call, under stubs and outside the recording.
        parts = [call.function, new_tuple(call.args), new_dict(call.keywords)]
        recorder.frames.append(Frame(program_of(protocols.enter.__code__), vars(protocols), parts))
    if not recorder.frames:
        recorder.postpone_ending()
    frames = _evaluate(builder, list(map(builder.frame, recorder.frames)))
    error = None
    if call is not None and call.outcome is not None:
        result, error = call.outcome
        if error is None:
            frames[-1].stack.append(result)
    shown = [frame.program for frame in recorder.frames if not frame.hidden]
    return Abandoned(
        frames, reason, recorder.location() or recorder.start, shown[-1] if shown else None, error
    )


def _bind(builder: Builder, call: NativeCall, witness: Witness | None) -> Operand:
    keywords = {name: builder.operand(value) for name, value in call.keywords.items()}
    function, args = builder.operand(call.function), list(map(builder.operand, call.args))
    if witness is not None:
        builder.step(witness.before_call, function, *args, **keywords)
    return builder.step(stubs.bind, operator.call, function, *args, **keywords)


def _finish(recorder: Recorder) -> tuple[Builder, Segment, Sequence[Hashable]]:
    builder, frames, call = Builder(recorder.frames), recorder.frames, recorder.native_call
    changing: Sequence[Hashable] = ()
    _commit(recorder, builder)
    if not frames:
        raised = recorder.error is not EMPTY
        value = builder.operand(recorder.error if raised else recorder.result)
        exit = Exit(ExitKind.RAISE if raised else ExitKind.RETURN, value)
    elif call is None:
        assert recorder.cut is not None
        snapshot, slots, changing = snapshots.take(frames, builder)
        exit = Exit(ExitKind.CONTINUE, tuple(slots), snapshot, reason=recorder.cut.value)
    else:
        shown = [frame for frame in reversed(frames) if not frame.hidden]
        bound = _bind(builder, call, recorder.lessons.witness)
        handled = recorder.handled(by_caller=False)
        handled = builder.operand(NONE if handled is EMPTY else handled)
        variables = None
        if any(call.function.real is reader for reader in plain.FRAME_READERS):
            recorder.fix(call.function)
            variables = [builder.operand(new_dict(recorder.variables(frame))) for frame in shown]
        snapshot, slots, changing = snapshots.take(frames, builder)
        if recorder.restless:
            changing = [*changing, *recorder.restless, result_hint(len(slots))]
        exit = Exit(
            ExitKind.NATIVE_CALL,
            (tuple(slots), bound, handled, variables),
            snapshot,
            tuple(map(stubs.stub_for, shown)),
            f"a native call of {_name_of(call)}",
        )
    exit.location = recorder.location()
    return builder, _assemble(recorder, builder, exit), changing


def _assemble(recorder: Recorder, builder: Builder, exit: Exit) -> Segment:
    guard_distinctness(recorder)
    segment = Segment([], [], builder.steps, exit)
    if recorder.tensors is not None:
        recorder.tensors.finish(recorder, segment)
    used: set[Node] = set()
    use([exit.value], used)
    for steps in (segment.effects, segment.rollback, segment.backups):
        prune(steps, used)
    segment.graph = prune(recorder.trace.graph, used)
    for call in segment.graph:
        use_sizes(call, used)
    segment.guards = prune(recorder.trace.guards, used)
    return segment


def use_sizes(call: Any, used: set[Node]) -> None:
    """A kernel may need the sizes of any tensor that a call takes."""
    for node in nodes_in((*call.args, *call.keywords.values())):
        if isinstance(node, Tensor):
            use((node.sizes, node.strides), used)


def _name_of(call: NativeCall) -> str:
    function: Value = call.function
    if function.real is protocols.enter:
        function = call.args[0]
    real = function.real
    if function.unbuilt or not issubclass(type(real), _NAMED):
        return f"a {function.cls.__qualname__}"
    owner = getattr(real, "__objclass__", None) or getattr(real, "__self__", None)
    if isinstance(owner, types.GetSetDescriptorType):
        return owner.__qualname__
    return str(real.__qualname__)


_NAMED = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)


def _evaluate(builder: Builder, result: Operand) -> Any:
    evaluator = Evaluator(builder.reals)
    try:
        for step in builder.steps:
            evaluator.perform(step)
        return evaluator.value(result)
    finally:
        builder.reals.clear()
