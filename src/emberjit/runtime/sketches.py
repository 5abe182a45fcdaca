"""What a call's arguments looked like, without their data, so that `save` can record it again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.bytecode.primitives import MISSING, lookup
from emberjit.ir.arrays import TORCH_DTYPES
from emberjit.ir.torch_private import DisableOverrides
from emberjit.recorder.values import ATOMS

_MOST_PARTS = 2000
_DEEPEST = 12
_LONGEST_TEXT = 1000
# Stands for what is no data, or is past those limits.
OTHER: Any = object()


@dataclasses.dataclass(frozen=True)
class Blank:
    """A tensor, or with no `device` an array. Those with the same `number` are one object."""

    number: int
    shape: tuple[int, ...]
    dtype: Any
    device: torch.device | None = None
    requires_grad: bool = False


@dataclasses.dataclass(frozen=True)
class Nest:
    """A container or a dataclass. A sequence has no `keys`."""

    cls: type
    keys: tuple[Any, ...] | None
    parts: tuple[Any, ...]


class Sketch(NamedTuple):
    """`callee` is the address of what was called, and `grad` the caller's mode."""

    callee: int
    args: Nest
    keywords: Nest
    grad: bool


def sketch_call(callee: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> Sketch:
    """It runs none of the program's code."""
    sketcher = _Sketcher()
    with DisableOverrides():
        positional = Nest(tuple, None, sketcher.parts(args, 0))
        named = Nest(dict, tuple(keywords), sketcher.parts(keywords.values(), 0))
    return Sketch(id(callee), positional, named, torch.is_grad_enabled())


class _Sketcher:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._count = itertools.count()

    def parts(self, values: Any, depth: int) -> tuple[Any, ...]:
        return tuple(self._each(values, depth))

    def _each(self, values: Any, depth: int) -> Iterator[Any]:
        for value in values:
            if next(self._count) > _MOST_PARTS or depth > _DEEPEST:
                yield OTHER
                return
            yield self._sketch(value, depth + 1)

    def _sketch(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in ATOMS or cls in TORCH_DTYPES:
            return OTHER if cls in (str, bytes) and len(value) > _LONGEST_TEXT else value
        if cls is np.ndarray or cls is torch.Tensor or cls is torch.nn.Parameter:
            number = self._numbers.setdefault(id(value), len(self._numbers))
            if cls is np.ndarray:
                return Blank(number, value.shape, value.dtype)
            if value.layout is not torch.strided or value.is_nested:
                return OTHER
            return Blank(number, (*value.shape,), value.dtype, value.device, value.requires_grad)
        if cls is list or cls is tuple or cls is torch.Size:
            return Nest(cls, None, self.parts(value, depth))
        if issubclass(cls, tuple) and lookup(cls, "_fields") is not MISSING:
            return Nest(cls, None, self.parts(tuple.__iter__(value), depth))
        if _is_plain_dataclass(cls):
            value = object.__getattribute__(value, "__dict__")
        if type(value) is dict and len(value) < _MOST_PARTS and ATOMS.issuperset(map(type, value)):
            return Nest(cls, tuple(value), self.parts(value.values(), depth))
        return OTHER


def _is_plain_dataclass(cls: type) -> bool:
    return (
        lookup(cls, "__dataclass_fields__") is not MISSING
        and lookup(cls, "__new__") is object.__new__
        and type(lookup(cls, "__dict__")) is type(vars(_Sketcher)["__dict__"])
    )
