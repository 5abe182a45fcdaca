"""A report as text."""

from __future__ import annotations

import linecache
from collections.abc import Iterator

from emberjit.ir.nodes import Location
from emberjit.report.facts import Facts, SegmentFacts, count

_LINES_PER_KERNEL = 4


def headline(facts: Facts) -> str:
    counts = facts.counts
    missed = f", {counts.misses:,} missed since it was sealed" if counts.misses else ""
    return (
        f"{facts.name}: {count(counts.calls, 'call')}, {counts.replayed:,} replayed{missed}; "
        f"{count(counts.segments, 'segment')}, {count(counts.kernels, 'kernel')}, "
        f"{count(counts.cuts, 'cut')}, {count(counts.fallbacks, 'fallback')}; "
        f"{counts.compile_seconds:.2f} s recording and compiling"
    )


def size_of(segment: SegmentFacts) -> str:
    state = "" if segment.is_compiled else "; not needed again yet, so not compiled"
    return f"{count(segment.guards, 'guard')}, {count(segment.calls, 'tensor call')}{state}"


def as_text(facts: Facts) -> str:
    lines = [headline(facts)]
    for segment in facts.segments:
        lines += ["", *_segment(segment)]
    return "\n".join([*lines, *fallback_lines(facts)])


def fallback_lines(facts: Facts) -> Iterator[str]:
    for fallback in facts.fallbacks:
        yield from ("", f"fallback to plain Python: {fallback.text}")
        yield from _source(fallback.location, "  ")
        yield f"  {fallback.advice}"


def _segment(segment: SegmentFacts) -> Iterator[str]:
    yield f"segment {segment.number} from {segment.start or 'the call'}: {size_of(segment)}"
    if segment.cause is not None:
        yield f"  recorded because {segment.cause}"
    for kernel in segment.kernels:
        share = "" if kernel.share is None else f", {kernel.share:.0%} of the kernels' time"
        yield f"  kernel {kernel.name}, run {count(kernel.launches, 'time')}{share}"
        for location in kernel.lines[:_LINES_PER_KERNEL]:
            yield from _source(location, "    ")
        if len(kernel.lines) > _LINES_PER_KERNEL:
            yield f"    and {count(len(kernel.lines) - _LINES_PER_KERNEL, 'more line')}"
    for remark, place in segment.remarks:
        yield f"  {remark}"
        yield from _source(place, "    ")
    yield f"  {'cut: ' * segment.is_cut}{segment.end}"
    yield from _source(segment.cut, "    ")


def _source(location: Location | None, indent: str) -> Iterator[str]:
    if location is not None:
        text = linecache.getline(location.file, location.line).strip()
        yield f"{indent}{location}{f': {text}' if text else ''}"
