"""Sites, and the recorded segments that they keep."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from emberjit.ir.nodes import Location, Node, Step, nodes_in
from emberjit.ir.segments import Segment, Snapshot
from emberjit.ir.tensors import Call, Tensor
from emberjit.recorder.history import History
from emberjit.runtime import rendering
from emberjit.runtime.workshops import Workshop


class Site:
    """A position in the program. A `closed` one records no more: a miss runs as plain Python."""

    __slots__ = ("closed", "history", "replays", "snapshot")

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.replays: tuple[Replay, ...] = ()
        self.history = History()
        self.closed = False

    def add(self, replay: Replay, *, last: bool) -> None:
        """A later recording of the same path is the more general, so it is tried first."""
        exit = replay.segment.exit
        same = (
            number
            for number, other in enumerate(self.replays)
            if not last and other.kind is exit.kind and other.segment.exit.snapshot == exit.snapshot
        )
        place = next(same, len(self.replays))
        self.replays = (*self.replays[:place], replay, *self.replays[place:])


class Replay:
    """A segment with its code, each half of which is made when it is first needed.

    `check` takes a site's state and gives the arguments of `run`, or the number of the guard that
    failed. `following` is the next site, and `raising` the one for a native call that raises.
    That call `falls_back` if it is made because of a limit. `call` numbers the call that recorded.
    """

    __slots__ = (
        "call",
        "cause",
        "check",
        "falls_back",
        "following",
        "inputs",
        "kernels",
        "kind",
        "location",
        "misses",
        "raising",
        "remarked",
        "run",
        "segment",
    )

    def __init__(self, segment: Segment, location: Location | None, cause: str | None) -> None:
        self.segment = segment
        self.kind = segment.exit.kind
        self.location = location
        self.cause = cause
        self.call = 0
        self.check: Any = None
        self.misses = 0
        self.run: Any = None
        self.kernels: Sequence[Any] = ()
        self.remarked: Sequence[Call] = ()
        self.inputs: list[Node] = []
        self.following: Any = None
        self.falls_back = False
        self.raising: Site | None = None

    def render_guards(self) -> None:
        segment = self.segment
        steps = [*segment.backups, *segment.graph, *segment.effects]
        inputs = dict.fromkeys(rendering.inputs_of(steps, segment.exit.value))
        # Kernels take sizes, which the calls themselves may never mention.
        for call in segment.graph:
            for node in nodes_in(
                (*call.args, *call.keywords.values(), getattr(call, "results", ()))
            ):
                if isinstance(node, Tensor):
                    sizes = nodes_in((node.sizes, node.strides, node.offset))
                    inputs.update((size, None) for size in sizes if not size.late)
        self.inputs = list(inputs)
        if segment.modes is None:  # a program without tensors needs no LLVM
            self.check = rendering.render_guards(segment.guards, self.inputs)
        else:
            from emberjit.runtime.guards import assemble_guards

            self.check = assemble_guards(segment.guards, self.inputs)

    def render_body(self, workshop: Workshop) -> None:
        """A backward is compiled when it first runs, in the same workshop."""
        segment = self.segment
        steps: Sequence[Step | Call] = segment.graph
        calls = [step for step in steps if isinstance(step, Call)]
        if workshop.planner is not None and calls:
            with (segment.shield or contextlib.nullcontext)():
                segment = workshop.checked(segment, self.inputs)
                if any(call.tracked for call in calls):
                    from emberjit.runtime import autograd  # it imports the compiler

                    segment = autograd.with_nodes(segment, workshop)
                steps = workshop.plan(segment.graph, rendering.outputs_of(segment))
        self.kernels, self.remarked = workshop.kernels, workshop.remarked
        self.run = rendering.render_body(segment, steps, self.inputs)
