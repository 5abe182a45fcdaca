"""The parts of the program's source that a report has something to say about."""

from __future__ import annotations

import ast
import linecache
import site
import sysconfig
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from emberjit.ir.nodes import Location
from emberjit.report.facts import Facts

# A longer function is shown only around its marked lines.
_WHOLE_FUNCTION = 60
_CONTEXT = 2


@dataclass
class Line:
    """`segments` compute on it. `cuts` and `fallbacks` are the reasons for those that it has."""

    text: str = ""
    segments: dict[int, None] = field(default_factory=dict)
    cuts: dict[str, None] = field(default_factory=dict)
    fallbacks: dict[str, None] = field(default_factory=dict)


@dataclass
class Listing:
    file: str
    is_installed: bool
    lines: dict[int, Line]


def listings_of(facts: Facts) -> list[Listing]:
    """The user's own files come first."""
    files: defaultdict[str, defaultdict[int, Line]] = defaultdict(lambda: defaultdict(Line))

    def at(location: Location | None) -> Line:
        return files[location.file][location.line] if location else Line()

    for segment in facts.segments:
        at(segment.start)
        for location in segment.lines:
            at(location).segments[segment.number] = None
        at(segment.cut).cuts[segment.end] = None
        for kernel in segment.kernels:
            for location in kernel.lines:
                at(location).segments[segment.number] = None
    for fallback in facts.fallbacks:
        at(fallback.location).fallbacks[fallback.text] = None
    listings = [_listing(file, marked) for file, marked in files.items()]
    return sorted(listings, key=lambda listing: listing.is_installed)


def _listing(file: str, marked: defaultdict[int, Line]) -> Listing:
    source = linecache.getlines(file)
    functions = _functions(source)
    for number in list(marked):
        around = range(number - _CONTEXT, number + _CONTEXT + 1)
        for near in min((one for one in functions if number in one), key=len, default=around):
            if 1 <= near <= len(source):
                marked[near].text = source[near - 1].rstrip()
    installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    is_installed = any(map(Path(file).is_relative_to, installed))
    return Listing(file, is_installed, dict(sorted(marked.items())))


def _functions(source: list[str]) -> list[range]:
    try:
        tree = ast.parse("".join(source))
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that has been edited
        return []
    spans = (
        range(min(one.lineno for one in (node, *node.decorator_list)), (node.end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    )
    return [span for span in spans if len(span) <= _WHOLE_FUNCTION]
