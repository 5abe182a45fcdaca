"""What a report says, as plain data that keeps nothing of the program alive."""

from __future__ import annotations

from dataclasses import dataclass

from emberjit.ir.nodes import Guard, Location
from emberjit.ir.segments import ExitKind
from emberjit.ir.tensors import Call
from emberjit.recorder.reasons import Fallback
from emberjit.report.statistics import Stats, stats
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.sites import Replay

ADVICE = {
    Fallback.SEGMENTS: "Keep what changes out of the way: pass it as a tensor, give it fewer "
    "values, or use it in a function under @emberjit.disable.",
    Fallback.SITES: "Jit the parts that do the tensor work, and not the code that drives them.",
    Fallback.NO_TENSORS: "Nothing here can be made faster. Put @emberjit.disable on the function "
    "with the loop, which spares its first call the recording.",
    Fallback.INPUTS: "Stack the tensors, and work on them all at once.",
    Fallback.DEPTH: "Write the recursion as a loop, or jit only what each level calls.",
    Fallback.INTERNALS: "Move the code that looks at frames into a function of its own. Only that "
    "one then runs as plain Python.",
    Fallback.DEBUGGER: "Take the breakpoint out when you are done with it.",
    Fallback.RUNNING_GENERATOR: "Do not hand a generator to other code from inside its own body.",
    Fallback.FAULT: "Your program is not at fault, and its results are eager's. Please report "
    "this, with the traceback that strict=True gives.",
}


@dataclass(frozen=True)
class KernelFacts:
    """`share` is of the time in all of the function's kernels, where that is measured."""

    name: str
    launches: int
    share: float | None
    lines: tuple[Location, ...]


@dataclass(frozen=True)
class SegmentFacts:
    """One without a `start` begins the call. `lines` have its tensor calls.

    `end` is "returns", "raises", or the reason for its cut. `remarks` say how its work on GPUs is
    launched.
    """

    number: int
    start: Location | None
    guards: int
    calls: int
    is_compiled: bool
    cause: str | None
    lines: tuple[Location, ...]
    kernels: tuple[KernelFacts, ...]
    is_cut: bool
    end: str
    cut: Location | None
    remarks: tuple[tuple[str, Location | None], ...]


@dataclass(frozen=True)
class FallbackFacts:
    text: str
    advice: str
    location: Location | None


@dataclass(frozen=True)
class Facts:
    name: str
    counts: Stats
    segments: tuple[SegmentFacts, ...]
    fallbacks: tuple[FallbackFacts, ...]


def facts_of(jitted: object) -> Facts:
    dispatcher = dispatcher_of(jitted)
    replays = tuple(dispatcher.replays)
    ticks = sum(kernel.ticks for replay in replays for kernel in tuple(replay.kernels))
    first = dispatcher.entry.replays if dispatcher.entry else ()
    return Facts(
        dispatcher.name,
        stats(jitted),
        tuple(_segment(n, replay, ticks, replay in first) for n, replay in enumerate(replays, 1)),
        tuple(
            FallbackFacts(text, ADVICE[reason], location)
            for (reason, location), text in tuple(dispatcher.fallbacks.items())
        ),
    )


def _segment(number: int, replay: Replay, ticks: int, is_first: bool) -> SegmentFacts:
    exit = replay.segment.exit
    calls = [step for step in replay.segment.graph if isinstance(step, Call)]
    ending = {ExitKind.RETURN: "returns", ExitKind.RAISE: "raises"}.get(exit.kind)
    return SegmentFacts(
        number,
        None if is_first else replay.location,
        sum(isinstance(step, Guard) for step in replay.segment.guards),
        len(calls),
        replay.run is not None,
        replay.cause,
        tuple({call.location: None for call in calls if call.location}),
        tuple(
            KernelFacts(
                kernel.name,
                kernel.launches,
                min(kernel.ticks / ticks, 1) if ticks and kernel.ticks else None,
                tuple(kernel.locations),
            )
            for kernel in tuple(replay.kernels)
        ),
        ending is None,
        ending or exit.reason,
        None if ending else exit.location,
        tuple({(str(call.remark), call.location): None for call in tuple(replay.remarked)}),
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
