"""A log of changes to the heap, so that they can be undone."""

from __future__ import annotations

import dataclasses
import gc
import operator
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.bytecode.primitives import lookup
from emberjit.ir.assumptions import same_value
from emberjit.recorder import fields
from emberjit.recorder.tensors import transactions
from emberjit.recorder.values import ATOMS

ABSENT: Any = object()
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_KEYED = frozenset(("getitem", "__getitem__", "get", "contains", "__contains__", "lacks"))
_READERS = frozenset(("__getitem__", "__len__", "__contains__", "__add__", "get", "copy", "index"))


def _base_of(container: object) -> Any:
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


@dataclasses.dataclass(eq=False)
class Cell:
    """A place that holds something. It is read and set without running the program's code."""

    owner: Any
    key: Any = None

    @property
    def address(self) -> Hashable:
        return id(self.owner), self.key

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self, value: Any) -> bool:
        return _is_same(self.get(), value)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) in ATOMS and same_value(one, other))


class Entry(Cell):
    def get(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            _base_of(self.owner).__setitem__(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            _base_of(self.owner).__delitem__(self.owner, self.key)


class Field(Cell):
    """The key is a descriptor."""

    def get(self) -> Any:
        try:
            return self.key.__get__(self.owner)
        except (AttributeError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            self.key.__set__(self.owner, value)
        elif self.get() is not ABSENT:
            self.key.__delete__(self.owner)


class ClassAttribute(Cell):
    @property
    def address(self) -> Hashable:
        """Guards read it as an entry of the dict behind the class's proxy."""
        return id(gc.get_referents(vars(self.owner))[0]), self.key

    def get(self) -> Any:
        return vars(self.owner).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.owner, self.key, value)
        elif self.get() is not ABSENT:
            type.__delattr__(self.owner, self.key)


class Contents(Cell):
    """All of a container, as a flat list: a dict's keys alternate with its values."""

    @property
    def address(self) -> Hashable:
        return id(self.owner)

    def get(self) -> list[Any]:
        base = _base_of(self.owner)
        if issubclass(base, dict):
            return [part for pair in base.items(self.owner) for part in pair]
        return list(base.__iter__(self.owner))

    def set(self, value: list[Any]) -> None:
        base = _base_of(self.owner)
        base.clear(self.owner)
        if issubclass(base, dict):
            for key, item in zip(value[::2], value[1::2]):
                base.__setitem__(self.owner, key, item)
        else:
            (set.update if base is set else base.extend)(self.owner, value)

    def holds(self, value: list[Any]) -> bool:
        now = self.get()
        return len(now) == len(value) and all(map(_is_same, now, value))


class Elements(Contents):
    """Of a tensor or an array, or the state of a generator."""

    def get(self) -> Any:
        if isinstance(self.owner, torch.Tensor):
            saved = transactions.save(_unexpanded(self.owner))
            return saved, self.owner.requires_grad, self.owner.detach()
        return self.owner.copy() if isinstance(self.owner, np.ndarray) else self.owner.get_state()

    def set(self, value: Any) -> None:
        if isinstance(self.owner, torch.Tensor):
            with torch.inference_mode(self.owner.is_inference()):
                if not self.owner.is_set_to(value[2]) or self.owner.dtype != value[2].dtype:
                    self.owner.data = value[2]
                transactions.restore(_unexpanded(self.owner), value[0])
            if self.owner.requires_grad and not value[1] and self.owner._base is None:
                self.owner.detach_()
        elif isinstance(self.owner, np.ndarray):
            np.copyto(self.owner, value)
        else:
            self.owner.set_state(value)


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """`zero_` can write to a tensor whose elements repeat, but `copy_` cannot."""
    if 0 not in tensor.stride():
        return tensor
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def cell_changed_by(function: Any, args: tuple[Any, ...]) -> Cell | None:
    """None if the function is no way to change an object's field or a container."""
    name = getattr(function, "__name__", "")
    if type(function) is types.MethodWrapperType:
        is_write = name in ("__set__", "__delete__") and type(function.__self__) in _FIELDS
        return Field(args[0], function.__self__) if is_write else None
    if function is type.__setattr__ or function is type.__delattr__:
        return ClassAttribute(*args[:2])
    if function is operator.setitem or function is operator.delitem:
        name = f"__{name}__"
    elif getattr(function, "__objclass__", None) not in _CONTAINERS or name in _READERS:
        return None
    if not issubclass(type(args[0]), _CONTAINERS):
        return None
    is_entry = name == "__setitem__" and issubclass(type(args[0]), dict)
    return Entry(*args[:2]) if is_entry else Contents(args[0])


def cell_read_by(function: Any, args: tuple[Any, ...]) -> Cell | None:
    """None if the function reads no single field or entry."""
    if type(function) is types.MethodWrapperType and type(function.__self__) in _FIELDS:
        return Field(args[0], function.__self__)
    if function is getattr:
        descriptor = lookup(type(args[0]), args[1])
        return Field(args[0], descriptor) if type(descriptor) in _FIELDS else None
    if function is fields.is_empty:
        return Field(args[1], args[0])
    is_keyed = getattr(function, "__name__", "") in _KEYED
    return Entry(*args[:2]) if is_keyed and issubclass(type(args[0]), dict) else None


class Change(NamedTuple):
    cell: Cell
    before: Any


class Journal:
    """A recording's witness. Unless it `repeats`, it keeps only the first change of a cell."""

    def __init__(self, *, repeats: bool) -> None:
        self.changes: list[Change] = []
        self.repeats = repeats
        self._noted: set[Hashable] = set()
        # The native call that is about to be made: a function, `args` and `keywords`.
        self.call: Any = None
        self._is_open = True

    def close(self) -> None:
        """Keep nothing more."""
        self._is_open = False

    def note(self, cell: Cell) -> None:
        if self._is_open and (self.repeats or cell.address not in self._noted):
            self._noted.add(cell.address)
            self.changes.append(Change(cell, cell.get()))

    def before_effect(self, function: Any, /, *args: Any) -> None:
        if (cell := cell_changed_by(function, args)) is not None:
            self.note(cell)

    def before_write(self, target: Any) -> None:
        self.note(Elements(target))

    def before_call(self, function: Any, /, *args: Any, **keywords: Any) -> None:
        if self._is_open:
            self.call = function, args, keywords

    def undo(self, kept: int = 0) -> None:
        while len(self.changes) > kept:
            cell, before = self.changes.pop()
            cell.set(before)
        self._noted.clear()

    def undo_recurring(self, first: int) -> None:
        """Of two calls, undo the second, and as much of the first as the second did again.

        What only a first call does is the making of state, which stays. It has `first` changes.
        """
        again = Counter(change.cell.address for change in self.changes[first:])
        self.undo(first)
        while self.changes:
            cell, before = self.changes.pop()
            if again[cell.address] and before is not ABSENT:
                again[cell.address] -= 1
                cell.set(before)

    def differences(self) -> Iterator[Change]:
        """The fields and containers that no longer hold what they first did."""
        earliest = {change.cell.address: change for change in reversed(self.changes)}
        for cell, before in reversed(earliest.values()):
            if type(cell) is not Elements and not cell.holds(before):
                yield Change(cell, before)
