"""Objects that a stored program can hold without their being plain data. `maps` declares them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

HIDDEN_FRAMES = True


class Kind(NamedTuple):
    """`dump` gives plain data and tensors, by name. `build` checks those, or raises ValueError."""

    cls: type
    dump: Callable[[Any], dict[str, Any]]
    build: Callable[[dict[str, Any]], Any]


KINDS: dict[str, Kind] = {}
# Further operations by their stored names, and what runs in place of those that are methods.
OPERATIONS: dict[str, Callable[..., Any]] = {}
CHECKED: dict[str, Callable[..., Any]] = {}


def declare(name: str, kind: Kind, methods: str, **functions: Callable[..., Any]) -> None:
    """The `functions` take an instance first, as the methods do."""
    KINDS[name] = kind
    functions |= {method: getattr(kind.cls, method) for method in methods.split()}
    for method, function in functions.items():
        OPERATIONS[f"{name}.{method}"] = function
        CHECKED[f"{name}.{method}"] = _on_instances(kind.cls, function)


def _on_instances(cls: type, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(owner: object, /, *args: Any, **keywords: Any) -> Any:
        if not isinstance(owner, cls):
            raise TypeError(f"expected a {cls.__name__}, and found a {type(owner).__name__}")
        return method(owner, *args, **keywords)

    return call


def kind_of_object(value: object) -> str | None:
    for name, kind in KINDS.items():
        if isinstance(value, kind.cls):
            return name
    return None
