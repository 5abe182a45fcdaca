"""`explain`."""

from __future__ import annotations

import linecache
from collections.abc import Iterator

from emberjit.ir.nodes import Guard, Location
from emberjit.ir.segments import ExitKind
from emberjit.ir.tensors import Call
from emberjit.recorder.table import opaque
from emberjit.report.statistics import stats
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.sites import Replay

_LINES_PER_KERNEL = 4


class Explanation:
    """A report on a jitted function. Print it."""

    def __init__(self, lines: list[str]) -> None:
        self._text = "\n".join(lines)

    def __repr__(self) -> str:
        return self._text


@opaque
def explain(jitted: object) -> Explanation:
    """Segments, kernels, cuts and fallbacks, and why each new recording was needed.

    >>> import emberjit, torch
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> _ = double(torch.ones(4)), double(torch.ones(5))
    >>> "had shape [4], and now [5]" in str(emberjit.explain(double))
    True
    """
    dispatcher, counts = dispatcher_of(jitted), stats(jitted)
    lines = [
        f"{dispatcher.name}: {_count(counts.calls, 'call')}, {counts.replayed} replayed; "
        f"{_count(counts.segments, 'segment')}, {_count(counts.kernels, 'kernel')}, "
        f"{_count(counts.cuts, 'cut')}, {_count(counts.fallbacks, 'fallback')}; "
        f"{counts.compile_seconds:.2f} s recording and compiling"
    ]
    for number, replay in enumerate(tuple(dispatcher.replays), 1):
        lines += ["", *_segment(number, replay)]
    for (_, location), text in tuple(dispatcher.fallbacks.items()):
        lines += ["", f"fallback to plain Python: {text}", *_source(location, "  ")]
    return Explanation(lines)


def _segment(number: int, replay: Replay) -> Iterator[str]:
    segment, exit = replay.segment, replay.segment.exit
    guards = sum(isinstance(step, Guard) for step in segment.guards)
    calls = sum(isinstance(step, Call) for step in segment.graph)
    state = "" if replay.run else "; not needed again yet, so not compiled"
    start = f" from {replay.location}" if replay.location else ""
    size = f"{_count(guards, 'guard')}, {_count(calls, 'tensor call')}"
    yield f"segment {number}{start}: {size}{state}"
    if replay.cause is not None:
        yield f"  recorded because {replay.cause}"
    for kernel in replay.kernels:
        yield f"  kernel {kernel.name}, run {_count(kernel.launches, 'time')}"
        for location in kernel.locations[:_LINES_PER_KERNEL]:
            yield from _source(location, "    ")
        if len(kernel.locations) > _LINES_PER_KERNEL:
            yield f"    and {_count(len(kernel.locations) - _LINES_PER_KERNEL, 'more line')}"
    if exit.kind in (ExitKind.RETURN, ExitKind.RAISE):
        yield "  returns" if exit.kind is ExitKind.RETURN else "  raises"
    else:
        yield f"  cut: {exit.reason}"
        yield from _source(exit.location, "    ")


def _source(location: Location | None, indent: str) -> Iterator[str]:
    if location is not None:
        text = linecache.getline(location.file, location.line).strip()
        yield f"{indent}{location}{f': {text}' if text else ''}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
