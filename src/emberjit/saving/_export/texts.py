"""Making strings of run-time values, with the few operations that a stored program has for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from emberjit.bytecode.primitives import build_string
from emberjit.interpreter.twins.texts import fields_of
from emberjit.saving._export.code import Code
from emberjit.saving._export.values import Runtime


def write_text(code: Code, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """None if the call is no such making."""
    pieces: Sequence[Any] | None = None
    if function is build_string:
        pieces = args
    elif function is str.join and type(args[1]) in (tuple, list):
        pieces = [part for item in args[1] for part in (args[0], item)][1:]
    elif function is str.format and type(args[0]) is str:
        pieces = _filled(code, args[0], args[1:], keywords)
    if pieces is None or not all(type(piece) in (str, Runtime) for piece in pieces):
        return None
    add = functools.partial(code.pure, "add", kind="str")
    return functools.reduce(add, [piece for piece in pieces if piece != ""] or [""])


def _filled(code: Code, template: str, args: Sequence[Any], named: dict[str, Any]) -> Any:
    fields = fields_of(template)
    if fields is None or any(path or how not in (None, "s") for _, _, path, how, _ in fields):
        return None
    pieces: list[Any] = []
    for text, first, _, how, specification in fields:
        pieces.append(text)
        if first is not None:
            value = args[first] if type(first) is int else named[first]
            if type(value) not in (str, int, float, bool, Runtime):
                return None
            shown = code.pure("str", value) if how else value
            pieces.append(code.pure("format", shown, specification, kind="str"))
    return pieces
