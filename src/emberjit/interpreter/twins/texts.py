"""Detours for text that shows objects whose `__repr__`, `__str__` or `__format__` is Python."""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import gc
import operator
import re
from types import FunctionType, ModuleType
from typing import Any

from emberjit.bytecode.primitives import natively
from emberjit.interpreter.twins.table import detour

HIDDEN_FRAMES = True
SHOWING = ("__repr__", "__str__", "__format__")
_CONVERSIONS = {"r": repr, "s": str, "a": ascii}
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}
# Through these nearly everything can be reached.
_SHARED = (type, FunctionType, ModuleType)
_PERCENT = re.compile(r"(%[-#0 +]*\d*(?:\.\d*)?)(.?)", re.DOTALL)


def _shown(value: Any, enclosing: tuple[Any, ...]) -> str:
    brackets = _BRACKETS.get(type(value))
    if brackets is None:
        return repr(value)
    if any([value is outer for outer in enclosing]):
        return f"{brackets[0]}...{brackets[1]}"
    enclosing = (*enclosing, value)
    if type(value) is dict:
        parts = [f"{_shown(k, enclosing)}: {_shown(v, enclosing)}" for k, v in value.items()]
    else:
        parts = [_shown(item, enclosing) for item in value]
    comma = "," if type(value) is tuple and len(parts) == 1 else ""
    return f"{brackets[0]}{', '.join(parts)}{comma}{brackets[1]}"


@detour(("__repr__",), repr, depth=3)
def show_container(native: Any, value: Any, /) -> Any:
    # An item's own `__repr__` may show the container again, which only CPython would notice.
    if type(value) not in _BRACKETS or natively(_is_in_a_cycle, value):
        return natively(repr, value)
    return _shown(value, ())


def _is_in_a_cycle(container: Any) -> bool:
    pending = gc.get_referents(container)
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if value is container or len(seen) > 10_000:
            return True
        if id(value) not in seen and not issubclass(type(value), _SHARED):
            seen.add(id(value))
            pending += gc.get_referents(value)
    return False


@detour(("__repr__",), ascii)
def show_in_ascii(native: Any, value: Any, /) -> str:
    return repr(value).encode("ascii", "backslashreplace").decode("ascii")


def fields_of(template: str) -> list[tuple[Any, ...]] | None:
    """Called as it is. Each field's text before, argument, path, conversion and specification.

    None for a template that is wrong, or that has fields inside a specification.
    """
    fields: list[tuple[Any, ...]] = []
    automatic, manual = 0, False
    try:
        for text, name, specification, conversion in _string.formatter_parser(template):
            first, path = (None, ()) if name is None else _string.formatter_field_name_split(name)
            manual |= type(first) is int
            if first == "":
                first, automatic = automatic, automatic + 1
            if "{" in (specification or "") or conversion not in (None, *_CONVERSIONS):
                return None
            fields.append((text, first, tuple(path), conversion, specification))
    except ValueError:
        return None
    return None if manual and automatic else fields


def _filled(fields: list[tuple[Any, ...]], args: tuple[Any, ...], named: Any) -> str:
    pieces = []
    for text, first, path, conversion, specification in fields:
        pieces.append(text)
        if first is not None:
            value = args[first] if type(first) is int else named[first]
            for is_attribute, key in path:
                value = getattr(value, key) if is_attribute else value[key]
            if conversion is not None:
                value = _CONVERSIONS[conversion](value)
            pieces.append(format(value, specification))
    return "".join(pieces)


def _fits(fields: list[tuple[Any, ...]] | None, count: int) -> bool:
    return fields is not None and all([type(f[1]) is not int or f[1] < count for f in fields])


@detour(SHOWING, str.format, depth=3)
def format_fields(native: Any, template: str, /, *args: Any, **named: Any) -> Any:
    fields = fields_of(template)
    if fields is None or not _fits(fields, len(args)):
        return natively(native, template, *args, **named)
    return _filled(fields, args, named)


@detour((*SHOWING, "__getitem__", "__missing__"), str.format_map, depth=3)
def format_from_mapping(native: Any, template: str, mapping: Any, /) -> Any:
    fields = fields_of(template)
    if fields is None or not _fits(fields, 0):
        return natively(native, template, mapping)
    return _filled(fields, (), mapping)


def percent_pieces(template: str) -> list[str]:
    """Called as it is. Text, a field's flags and its letter in turn, with text at the end."""
    return _PERCENT.split(template)


@detour(SHOWING, operator.mod, depth=3)
def format_with_percent(native: Any, template: Any, values: Any, /) -> Any:
    if type(template) is not str or (type(values) is not tuple and isinstance(values, tuple)):
        return natively(native, template, values)
    pieces, given = percent_pieces(template), list(values) if type(values) is tuple else [values]
    places = [at for at in range(2, len(pieces), 3) if pieces[at] != "%"]
    if len(places) != len(given) or any([pieces[at] in "(*" for at in places]):
        return natively(native, template, values)
    for number, at in enumerate(places):
        if pieces[at] in _CONVERSIONS:
            pieces[at], given[number] = "s", _CONVERSIONS[pieces[at]](given[number])
    return natively(native, "".join(pieces), tuple(given))
