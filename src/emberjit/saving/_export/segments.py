"""One segment as one alternative, for what its site's slots are known to hold."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from emberjit.ir.modes import current_modes, set_modes
from emberjit.ir.nodes import Location
from emberjit.ir.segments import ExitKind, Segment
from emberjit.ir.tensors import Modes
from emberjit.ir.torch_private import InferenceMode
from emberjit.saving._export.choices import Choice
from emberjit.saving._export.code import Code, Misfit
from emberjit.saving._export.effects import Effects
from emberjit.saving._export.evaluation import Evaluation
from emberjit.saving._export.graphs import Context, write_graph, write_native
from emberjit.saving._export.natives import NativeCall, inference_step, operation_of
from emberjit.saving._export.refusals import Refusal, stack_at, stored_line
from emberjit.saving._export.reliance import Needs
from emberjit.saving._export.state import is_state
from emberjit.saving._export.steps import Steps
from emberjit.saving._export.values import IGNORED, Runtime
from emberjit.saving._programs import data
from emberjit.saving._programs.operations import ERRORS

# Native calls that a long or changing container causes, and that only pick from it.
_PICKING = frozenset(("getitem", "len", "tuple", "list"))


@dataclasses.dataclass(eq=False)
class Draft:
    """An alternative whose values have no numbers yet. If it goes on, `exit` is still to be set."""

    code: Code
    branches: list[tuple[Location | None, bool | str]]
    reads_training: bool
    exit: Any = None
    slots: tuple[Any, ...] = ()
    context: Context | None = None


@contextlib.contextmanager
def _under(modes: Modes) -> Iterator[None]:
    before = current_modes()
    try:
        set_modes(modes)
        yield
    finally:
        set_modes(before)


def translate(
    at: Evaluation, choice: Choice, context: Context, *, closed: bool, writes: bool
) -> Draft:
    """Raises `Misfit` if the segment's guards cannot hold, and `Refusal` if it cannot be stored."""
    segment = choice.segment
    modes = segment.modes or context.modes
    if modes.autocast != context.modes.autocast:
        raise Misfit
    if context.scopes > 0 and modes.grad != context.modes.grad:
        raise Misfit
    needs = Needs(segment, is_written_later=writes and choice.following is not None)
    steps, effects = Steps(at, needs, segment.guards), Effects(at, closed=closed)
    try:
        with _under(modes):
            _write_guards(at, steps, segment)
            if choice.catches:
                raise Refusal("catches an exception from a native call")
            write_graph(at, steps, segment, context.scopes)
            at.code.line = stored_line(segment.exit.location)
            for effect in segment.effects:
                effects.perform(effect)
            after = Context(current_modes(), context.scopes + segment.reliance.grad_scopes)
        draft = Draft(at.code, steps.branches, steps.reads_training, context=after)
        _write_exit(at, effects, segment, draft)
    except Refusal as refusal:
        raise refusal.at(*stack_at(segment.exit)).at(_last_line(segment)) from refusal.__cause__
    return draft


def _last_line(segment: Segment) -> Location | None:
    steps = reversed((*segment.guards, *segment.graph))
    return next((step.location for step in steps if step.location is not None), None)


def _write_guards(at: Evaluation, steps: Steps, segment: Segment) -> None:
    """What cannot be stored is no obstacle if a later guard rules the segment out."""
    first: Refusal | None = None
    for guard in segment.guards:
        at.code.line = stored_line(guard.location)
        try:
            steps.perform(guard)
        except Refusal as refusal:
            at.values[guard] = IGNORED
            first = first or refusal.at(guard.location)
    if first is not None:
        raise first


def _write_exit(at: Evaluation, effects: Effects, segment: Segment, draft: Draft) -> None:
    exit = segment.exit
    if exit.kind is ExitKind.RETURN:
        if at.heap.context:
            raise Refusal("leaves a context variable set")
        draft.exit = data.Return(at.lifter.operand(at.value(exit.value)))
    elif exit.kind is ExitKind.RAISE:
        error = at.value(exit.value)
        known = (base.__name__ for base in type(error).__mro__ if base in ERRORS.values())
        args = at.lifter.operand(BaseException.args.__get__(error))  # type: ignore[attr-defined]
        draft.exit = data.Raise(next(known, "RuntimeError"), args, stored_line(_last_line(segment)))
    elif exit.kind is ExitKind.CONTINUE:
        draft.slots = effects.value(exit.value)
    else:
        slots = effects.value(exit.value[0])
        draft.slots = (*slots, _native_result(at, effects, at.value(exit.value[1]), draft))


def _native_result(at: Evaluation, effects: Effects, call: NativeCall, draft: Draft) -> Any:
    assert draft.context is not None
    if (opened := inference_step(call)) is not None:
        return _inference_mode(at, call, opened, draft)
    name, first = operation_of(call.function), (*call.args, None)[0]
    is_container = type(first) is not Runtime and not is_state(first)
    if name in ("append", "setitem", "delitem") and is_container and effects.change(call):
        return None
    if name in _PICKING and is_container and at.lifter.runtime_list(first) is None:
        args = tuple(map(at.code.settled, call.args))
        if not any(type(arg) is Runtime for arg in args) and not at.heap.has_variables(first):
            return _picked(at, call._replace(args=args))
    return write_native(at, call, draft.context)


def _picked(at: Evaluation, call: NativeCall) -> Any:
    try:
        result = call.function(*call.args)
    except Exception:
        raise Misfit from None
    is_part = len(call.args) > 1 and type(call.args[1]) is not slice
    if is_part and type(result) is not Runtime:
        at.heap.names.reached(result, *call.args)
    return result if is_part else at.heap.made(result)


def _inference_mode(at: Evaluation, call: NativeCall, opened: int, draft: Draft) -> Any:
    """It is stored as `no_grad`, whose results are the same."""
    assert draft.context is not None
    modes, scopes = draft.context
    if not opened:
        made = at.heap.made(call.function(*call.args))
        if call.function is InferenceMode:
            at.heap.inference[id(made)] = not call.args[0], modes.grad
        return made
    inside, around = at.heap.inference[id(call.args[0])]
    grad = inside if opened > 0 else around
    draft.context = Context(modes._replace(grad=grad), scopes + opened)
    return None
