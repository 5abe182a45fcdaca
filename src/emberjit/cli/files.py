"""`emberjit inspect`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from emberjit.report.facts import count
from emberjit.saving import _sources
from emberjit.saving._container import Reader
from emberjit.saving._programs import files
from emberjit.saving._summaries import summarise


def describe_file(path: Path) -> list[str]:
    """A file's own text reaches the terminal with its control characters spelt out."""
    if _is_program(path):
        lines: Iterable[str] = _program(files.summarize(path))
    else:
        lines = str(summarise(path)).split("\n")
    return [line if line.isprintable() else repr(line)[1:-1] for line in lines]


def _is_program(path: Path) -> bool:
    if path.is_dir():
        return False
    with Reader(path, {_sources.KIND: _sources.VERSION, files.KIND: files.VERSION}) as file:
        return file.kind == files.KIND


def _program(summary: dict[str, Any]) -> Iterator[str]:
    mode = "training" if summary["training"] else "inference"
    yield (
        f"program {summary['name']}, format version {summary['version']}, "
        f"recorded for {mode} on {summary['device']}"
    )
    for name, function in summary["functions"].items():
        operations = function["operations"]
        steps = count(sum(operations.values()), "step")
        yield f"{name}: {count(function['blocks'], 'block')}, {steps}"
        listed = ", ".join(f"{operation}({number})" for operation, number in operations.items())
        yield from _section("  operations", textwrap.wrap(listed, 90))
        for conditions in function["accepts"]:
            yield from _section("  one kind of call expects", conditions)
    for title in ("untaken_branches", "fixed_sizes"):
        notes = (f"{text} ({line})" if line else text for text, line in summary[title])
        yield from _section(title.replace("_", " "), notes)
    yield from _section("saveables", summary["saveables"])
    tensors = summary["tensors"]
    state = (
        f"{name}  {f'{tensors[name][0]} {list(tensors[name][1])}' if name in tensors else kind}"
        for name, kind in summary["state"].items()
    )
    yield from _section("state", state)


def _section(title: str, lines: Iterable[str]) -> list[str]:
    indent = " " * (len(title) - len(title.lstrip()) + 2)
    body = [indent + line for line in lines if line]
    return [f"{title}:", *body] if body else []
