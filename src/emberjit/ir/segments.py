"""Segments, their exits, and the snapshots by which an exit names the next site."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

from emberjit.bytecode import Program
from emberjit.interpreter.frames import Status
from emberjit.ir.nodes import Location, Operand, Step
from emberjit.ir.tensors import Call, Modes, Tensor

# A slot's number, the complement of an unbuilt object's number, or None for nothing.
Reference: TypeAlias = int | None


@dataclass(frozen=True)
class Place:
    """Where a frame stands. Globals count by identity."""

    program: Program
    position: int
    status: Status
    globals_id: int
    globals: dict[str, Any] = field(compare=False, repr=False)


class FrameShape(NamedTuple):
    place: Place
    variables: tuple[Reference, ...]
    stack: tuple[Reference, ...]
    handled: Reference
    default: Reference


class ObjectShape(NamedTuple):
    """An iterator or a generator that is still ours, or an object that holds one."""

    cls: type
    fields: tuple[tuple[Any, Reference], ...]
    items: tuple[Reference, ...] | None
    entries: tuple[tuple[str, Reference], ...] | None
    frame: int | None


class Snapshot(NamedTuple):
    """The stack at a site, over its slots. `active` lists the running frames, outermost first.

    If `raising`, the last slot is an exception that the innermost frame has yet to handle.
    """

    frames: tuple[FrameShape, ...]
    active: tuple[int, ...]
    objects: tuple[ObjectShape, ...]
    raising: bool = False

    def after_native_call(self, slot: int, *, raised: bool) -> Snapshot:
        if raised:
            return self._replace(raising=True)
        frames, top = list(self.frames), self.active[-1]
        frames[top] = frames[top]._replace(stack=(*frames[top].stack, slot))
        return self._replace(frames=tuple(frames))


class ExitKind(enum.Enum):
    RETURN = enum.auto()
    RAISE = enum.auto()
    CONTINUE = enum.auto()
    NATIVE_CALL = enum.auto()


@dataclass(eq=False)
class Exit:
    """How a segment ends.

    `value` is what is returned or raised, or the next site's slots. For a native call it is the
    slots, the call with its arguments bound, the handled exception, and the variables to show.
    """

    kind: ExitKind
    value: Operand
    snapshot: Snapshot | None = None
    stubs: tuple[FunctionType, ...] = ()
    reason: str = ""
    location: Location | None = None


class InlinedFunction(NamedTuple):
    """A custom autograd function that needed no node, so only its `forward` is in the graph."""

    name: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


@dataclass(eq=False)
class Reliance:
    """What the program's own code did, which a saved program must tell from what kernels need."""

    # The tensors whose "sizes", "strides" or "requires_grad" it asked for.
    asked: set[tuple[Tensor, str]] = field(default_factory=set)
    # The blocks of `no_grad` and its like that it has entered, less those that it has left.
    grad_scopes: int = 0
    functions: list[InlinedFunction] = field(default_factory=list)
    # The graph in its own order. Checks pass writes only for inputs that share no memory.
    graph: list[Step | Call] = field(default_factory=list)


@dataclass(eq=False)
class Segment:
    """A straight piece of execution, in the order in which it replays.

    `guards` read the heap and may refuse the call. `graph` has the tensor calls, and the checks
    that depend on them; if one fails, `rollback` puts back what `backups` saved. `effects` build
    the objects that escape and change those that were there. `modes` hold on entry.
    """

    guards: list[Step]
    graph: list[Step | Call]
    effects: list[Step]
    exit: Exit
    modes: Modes | None = None
    # Whether the graph changes an input or a generator.
    writes: bool = False
    # Whether the effects leave torch in other modes.
    switches_modes: bool = False
    # Entered around the graph, where `__torch_function__` would otherwise see its calls again.
    shield: Callable[[], AbstractContextManager[Any]] | None = None
    # Whether there is a process group, and the calls that must then give eager's very bits.
    has_peers: bool = False
    exact: list[Call] = field(default_factory=list)
    backups: list[Step] = field(default_factory=list)
    rollback: list[Step] = field(default_factory=list)
    reliance: Reliance = field(default_factory=Reliance)


def is_check(step: Step | Call) -> bool:
    """Whether a step of a graph can fail on values."""
    return step.fallible if isinstance(step, Call) else step.required and step.late
