"""What stands for a value while segments are evaluated.

Whatever is known when the program is saved is simply the real object, and that includes the objects
that the program builds. The classes here stand for the rest.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import torch

from emberjit.saving._export.refusals import Refusal


@dataclasses.dataclass(eq=False)
class Runtime:
    """A value that only a call of the loaded program has.

    `kind` is what the operation of that name would give, if known. `label` names it in messages.
    An `argument` is part of the call's arguments, `data` came from tensors' elements or from
    state, a `counter` was known until its loop was closed, and a `measure` came from sizes or
    types. `attributes` is a tensor's `__dict__`, and `extents` has what is known of each of its
    sizes: 0, 1, or 2 for more.
    """

    kind: str | None = None
    label: str = ""
    argument: bool = False
    data: bool = False
    counter: bool = False
    measure: bool = False
    is_shape: bool = False
    extents: tuple[int | None, ...] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> NoReturn:
        raise Refusal("looks at a run-time value in a way that cannot be stored")


class _Ignored:
    def __repr__(self) -> str:
        return "IGNORED"


# Stands for what only kernels rely on, or only the process that recorded. Guards on it hold.
IGNORED: Any = _Ignored()


@dataclasses.dataclass(frozen=True)
class Spread:
    """The only item of a list that grows in a loop: the real list is this run-time one."""

    items: Runtime


@dataclasses.dataclass(frozen=True)
class Fields:
    """The `__dict__` of a run-time record."""

    record: Runtime


# Native objects cannot hold run-time values, so these stand for those that would.


@dataclasses.dataclass(frozen=True)
class Bound:
    descriptor: Any
    instance: Runtime


@dataclasses.dataclass(frozen=True)
class Range:
    start: Any
    stop: Any
    step: Any


class Shape(tuple[Any, ...]):
    __slots__ = ()


def type_of(value: object) -> type:
    if type(value) is Bound:
        is_wrapper = type(value.descriptor) is type(object.__init__)
        return type(object().__init__ if is_wrapper else len)  # type: ignore[misc]
    return _STANDS_FOR.get(type(value), type(value))


_STANDS_FOR: dict[type, type] = {Range: range, Shape: torch.Size, Fields: dict}


def has_runtime(value: object) -> bool:
    """In plain sequences, at any depth."""
    if type(value) in (tuple, list, Shape):
        return any(map(has_runtime, value))  # type: ignore[call-overload]
    if type(value) is slice:
        return has_runtime((value.start, value.stop, value.step))
    return type(value) in (Runtime, Spread, Range)
