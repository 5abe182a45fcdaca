"""What the instructions of `match` and `except*` mean, in Python."""

from __future__ import annotations

from typing import Any

from emberjit.bytecode import refusals
from emberjit.bytecode.intrinsics import exception_matches
from emberjit.bytecode.primitives import MISSING, has_flag, is_subtype, natively, type_name

HIDDEN_FRAMES = True
SEQUENCE_FLAG, MAPPING_FLAG, MATCHES_ITSELF_FLAG = 1 << 5, 1 << 6, 1 << 22


def is_sequence(subject: Any) -> bool:
    return has_flag(type(subject), SEQUENCE_FLAG)


def is_mapping(subject: Any) -> bool:
    return has_flag(type(subject), MAPPING_FLAG)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    found = {}
    for key in keys:
        if key in found:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        found[key] = value = subject.get(key, MISSING)
        if value is MISSING:
            return None
    return tuple(found.values())


def match_class(
    subject: Any, cls: Any, positional: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    if not is_subtype(type(cls), type):
        natively(refusals.no_class, cls)
    if not isinstance(subject, cls):
        return None
    itself: tuple[Any, ...] = ()
    names = getattr(cls, "__match_args__", MISSING) if positional else ()
    if names is MISSING:
        names, itself = (), (subject,) if has_flag(cls, MATCHES_ITSELF_FLAG) else ()
    elif type(names) is not tuple:
        got = type_name(type(names))
        raise TypeError(f"{type_name(cls)}.__match_args__ must be a tuple (got {got})")
    allowed = len(itself) + len(names)
    if allowed < positional:
        patterns = f"{allowed} positional sub-pattern{'' if allowed == 1 else 's'}"
        raise TypeError(f"{type_name(cls)}() accepts {patterns} ({positional} given)")
    found = {}
    for name in names[:positional] + keywords:
        if type(name) is not str:
            got = type_name(type(name))
            raise TypeError(f"__match_args__ elements must be strings (got {got})")
        if name in found:
            raise TypeError(f"{type_name(cls)}() got multiple sub-patterns for attribute {name!r}")
        found[name] = value = getattr(subject, name, MISSING)
        if value is MISSING:
            return None
    return itself + tuple(found.values())


def split_group(error: Any, wanted: Any) -> tuple[Any, Any]:
    """The part of an exception that an `except*` clause takes, and the rest."""
    matches = exception_matches(error, wanted)
    for cls in wanted if is_subtype(type(wanted), tuple) else (wanted,):
        if is_subtype(cls, BaseExceptionGroup):
            raise TypeError(
                "catching ExceptionGroups with except* is not allowed. Use except instead."
            )
    is_group = is_subtype(type(error), BaseExceptionGroup)
    if matches:
        return error if is_group else BaseExceptionGroup("", (error,)), None
    if is_group:
        match, rest = error.split(wanted)
        if match is not None:
            return match, rest
    return None, error


def _leaves(error: Any) -> list[Any]:
    if is_subtype(type(error), BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _is_part_of(error: Any, original: Any) -> bool:
    """Whether a clause let its share go on, as opposed to raising something new."""
    return (
        is_subtype(type(error), BaseExceptionGroup)
        and error.__cause__ is original.__cause__
        and error.__context__ is original.__context__
        and _raised_at(error) == _raised_at(original)
    )


def _raised_at(error: Any) -> list[int]:
    lines, entry = [], error.__traceback__
    while entry is not None:
        lines.append(entry.tb_lineno)
        entry = entry.tb_next
    return lines


def regroup(original: Any, outcomes: list[Any]) -> Any:
    """What a `try` raises after its `except*` clauses, or None."""
    outcomes = [error for error in outcomes if error is not None]
    if not outcomes or not is_subtype(type(original), BaseExceptionGroup):
        return outcomes[0] if outcomes else None
    raised = []
    kept: set[int] = set()
    for error in outcomes:
        if _is_part_of(error, original):
            kept.update(map(id, _leaves(error)))
        else:
            raised.append(error)
    if kept:
        raised.append(BaseExceptionGroup.subgroup(original, lambda error: id(error) in kept))
    return raised[0] if len(raised) == 1 else BaseExceptionGroup("", raised)
