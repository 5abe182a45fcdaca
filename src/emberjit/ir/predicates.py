"""Small functions that guards are made of, beside those of `operator`."""

from __future__ import annotations

from typing import Any


def has_type(value: object, cls: type) -> bool:
    return type(value) is cls


def lacks(container: Any, key: object) -> bool:
    return key not in container


def are_distinct(*objects: object) -> bool:
    return len(set(map(id, objects))) == len(objects)


def are_apart(written: tuple[object, ...], others: tuple[object, ...]) -> bool:
    """Whether each written object is none of the others, written or not."""
    identities = set(map(id, written))
    return len(identities) == len(written) and identities.isdisjoint(map(id, others))
