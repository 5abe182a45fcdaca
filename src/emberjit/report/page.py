"""A report as HTML, with no script and nothing to fetch.

The page is built as a tree of elements, so all of the program's text is escaped when it is written.
"""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import PurePath
from xml.etree.ElementTree import Element, tostring

from emberjit.ir.nodes import Location
from emberjit.report.facts import Facts, KernelFacts, SegmentFacts, count
from emberjit.report.listings import Line, Listing, listings_of
from emberjit.report.text import size_of

_COLOURS = 6
_OPEN_LINES = 3
_BADGES = 6


def as_page(facts: Facts) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", name="color-scheme", content="light dark"),
        _tag("title", f"{facts.name} · emberjit"),
    )
    page = _tag("html", head, _tag("body", _report(facts)), lang="en")
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def as_fragment(facts: Facts) -> str:
    """For a notebook, whose own styles it leaves alone."""
    return tostring(_report(facts), encoding="unicode", method="html")


def _tag(tag: str, /, *children: Element | str, kind: str = "", **attributes: str) -> Element:
    element = Element(tag, attributes | ({"class": kind} if kind else {}))
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def _report(facts: Facts) -> Element:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    parts = [_tag("style", style), _tag("h1", facts.name), _counts(facts)]
    if not facts.segments and not facts.fallbacks:
        parts.append(_tag("p", "Nothing is recorded yet. Call the function, then explain it."))
    fallbacks = [(_place(one.location), one.text, one.advice) for one in facts.fallbacks]
    parts += _table("Fallbacks to plain Python", ("Where", "Why", "What to change"), fallbacks)
    if listings := listings_of(facts):
        parts += [_tag("h2", "Source"), *map(_listing, listings)]
    kernels = [(segment, kernel) for segment in facts.segments for kernel in segment.kernels]
    kernels.sort(key=lambda pair: -(pair[1].share or 0))
    columns = "Kernel", "Segment", "Launches", "Share of the kernels' time", "Lines"
    parts += _table("Kernels", columns, itertools.starmap(_kernel, kernels))
    remarks = (
        (_badge(segment.number), _place(place), remark)
        for segment in facts.segments
        for remark, place in segment.remarks
    )
    parts += _table("On the GPU", ("Segment", "From", "How it is launched"), remarks)
    rows = map(_segment, facts.segments)
    parts += _table("Recordings", ("Segment", "From", "Recorded because", "Ends"), rows)
    return _tag("div", *parts, kind="emberjit")


def _counts(facts: Facts) -> Element:
    counts = facts.counts
    figures = {
        "calls": counts.calls,
        "replayed": counts.replayed,
        **({"missed since sealed": counts.misses} if counts.misses else {}),
        "segments": counts.segments,
        "kernels": counts.kernels,
        "cuts": counts.cuts,
        "fallbacks": counts.fallbacks,
    }
    texts = {label: f"{number:,}" for label, number in figures.items()}
    texts["recording and compiling"] = f"{counts.compile_seconds:.2f} s"
    items = (_tag("div", _tag("b", text), label) for label, text in texts.items())
    return _tag("div", *items, kind="counts")


def _table(
    title: str, columns: Iterable[str], rows: Iterable[Iterable[Element | str]]
) -> list[Element]:
    body = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    head = _tag("tr", *(_tag("th", column) for column in columns))
    table = _tag("table", _tag("thead", head), _tag("tbody", *body))
    return [_tag("h2", title), _tag("div", table, kind="wide")] if body else []


def _badge(number: int) -> Element:
    return _tag("span", str(number), kind=f"badge c{number % _COLOURS}", title=f"segment {number}")


def _place(location: Location | None) -> Element:
    if location is None:
        return _tag("div")
    short = f"{PurePath(location.file).name}:{location.line}"
    text = linecache.getline(location.file, location.line).strip()
    return _tag("div", _tag("small", short, title=str(location)), " ", _tag("code", text))


def _listing(listing: Listing) -> Element:
    rows: list[Element] = []
    for number, line in listing.lines.items():
        if rows and number - 1 not in listing.lines:
            rows.append(_tag("tr", _tag("td", colspan="3"), kind="gap"))
        rows += _line(number, line)
    notes = sum(len(line.cuts) + len(line.fallbacks) for line in listing.lines.values())
    noted = _tag("small", f" {count(notes, 'note')}" * bool(notes))
    summary = _tag("summary", PurePath(listing.file).name, noted, title=listing.file)
    table = _tag("div", _tag("table", *rows, kind="source"), kind="wide")
    return _tag("details", summary, table, **({} if listing.is_installed else {"open": ""}))


def _line(number: int, line: Line) -> Iterator[Element]:
    badges: list[Element | str] = list(map(_badge, itertools.islice(line.segments, _BADGES)))
    badges += ["…"] * (len(line.segments) > _BADGES)
    kind = "fallback" if line.fallbacks else "cut" if line.cuts else "fused" * bool(line.segments)
    cells = _tag("td", *badges), _tag("td", str(number)), _tag("td", _tag("code", line.text))
    yield _tag("tr", *cells, kind=kind)
    for word, reasons in (("cut", line.cuts), ("fallback", line.fallbacks)):
        for reason in reasons:
            note = _tag("td", _tag("b", word), f" {reason}")
            yield _tag("tr", _tag("td"), _tag("td"), note, kind=f"note {word}")


def _kernel(segment: SegmentFacts, kernel: KernelFacts) -> tuple[Element | str, ...]:
    share: Element | str = "not measured"
    if kernel.share is not None:
        bar = _tag("span", kind="bar", style=f"width: {8 * kernel.share:.2f}em")
        share = _tag("span", bar, f" {kernel.share:.1%}", kind="share")
    lines = list(map(_place, kernel.lines))
    if rest := lines[_OPEN_LINES:]:
        more = _tag("summary", count(len(rest), "more line"))
        lines[_OPEN_LINES:] = [_tag("details", more, *rest)]
    name = _tag("code", kernel.name)
    return name, _badge(segment.number), str(kernel.launches), share, _tag("div", *lines)


def _segment(segment: SegmentFacts) -> tuple[Element | str, ...]:
    place = _place(segment.start) if segment.start else _tag("div", "the call")
    start = _tag("div", place, _tag("small", size_of(segment)))
    end = _tag("div", f"{'cut: ' * segment.is_cut}{segment.end}", _place(segment.cut))
    return _badge(segment.number), start, segment.cause or "it was first reached", end
