"""A program's state: which objects and cells on the heap it is, and what each is called."""

from __future__ import annotations

import itertools
import re
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from emberjit.bytecode.primitives import MISSING, lookup
from emberjit.recorder.values import ATOMS
from emberjit.saving._export.journal import ABSENT, Cell, Change, Contents, Entry, Field
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.values import Runtime, Shape, Spread
from emberjit.saving._programs.data import State
from emberjit.saving._programs.objects import kind_of_object
from emberjit.saving._programs.validation import is_constant

# What a variable holds while its attribute or entry does not exist.
UNSET = ...
# Steps on a path that nobody writes.
_UNSPOKEN = frozenset(
    (
        *("__dict__", "_modules", "_parameters", "_buffers", "__self__", "__func__"),
        *("cell_contents", "__globals__", "__wrapped__", "__defaults__", "__kwdefaults__"),
    )
)
_MAX_DEPTH = 12


def is_state(value: object) -> bool:
    """Whether it is an object that a program keeps as it is, under a name."""
    cls = type(value)
    return cls in (torch.Tensor, nn.Parameter, np.ndarray, torch.Generator) or (
        cls not in ATOMS and kind_of_object(value) is not None
    )


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a variable can hold it."""
    if type(value) in (tuple, list, dict, torch.Size, Shape):
        parts = [*value, *value.values()] if type(value) is dict else value
        return depth < _MAX_DEPTH and all(is_plain(part, depth + 1) for part in parts)
    return type(value) in (Runtime, Spread) or is_state(value) or is_constant(value)


def _joined(path: str, part: object) -> str:
    if type(part) not in (str, int) or part in _UNSPOKEN:
        return path
    return f"{path}.{re.sub(r'[^0-9A-Za-z_]', '_', str(part))[:60] or '_'}".lstrip(".")


def _modules_in(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    yield from module.named_modules(prefix=path, remove_duplicate=False)


class Names:
    """`root` is the object whose attributes have no prefix. If it is a module, the loaded one has
    its whole `state_dict` and nothing else there."""

    def __init__(self, root: object) -> None:
        self._root: Any = root
        self._paths: dict[int, tuple[str, object]] = {id(root): ("", root)}
        # The entries of the state_dicts of the modules met, by name, and their names by object.
        self._listed: dict[str, Any] = {}
        self._names: dict[int, list[str]] = {}
        self._prefixes: list[str] = []
        self._others: dict[str, Any] = {}
        self._given: dict[int, str] = {}
        # Cells that the program changes: with the name of their state, or None if it can have none.
        self.variables: dict[Hashable, str | None] = {}
        # What has such a cell, and the dicts in which one comes or goes.
        self.owners: set[int] = set()
        self.unsteady: set[int] = set()
        self._variable_names: set[str] = set()
        self.changed_lists: set[int] = set()
        if isinstance(root, nn.Module):
            self._list(root, "")

    def path_of(self, value: object) -> str:
        return self._paths.get(id(value), ("", None))[0]

    def reached(self, value: Any, owner: object, key: object) -> None:
        """Note that a guard has read an object from another. The first path to it is its name."""
        if type(value) in ATOMS or id(value) in self._paths:
            return
        path = _joined(self.path_of(owner), key)
        self._paths[id(value)] = path, value
        if key == "__closure__" and type(owner) is types.FunctionType:
            for name, cell in zip(owner.__code__.co_freevars, value):
                self._paths.setdefault(id(cell), (name, cell))
        elif issubclass(type(value), nn.Module):
            self._list(value, self._free(path or "module"))

    def reached_at(self, value: object, path: str) -> None:
        self._paths.setdefault(id(value), (path, value))

    def with_saveables(self) -> list[tuple[str, object]]:
        """Of the objects that have been reached, and of those in a module that has been."""
        for path, module in list(self._paths.values()):
            if issubclass(type(module), nn.Module):
                for key, value in vars(module).items():
                    if lookup(type(value), "saveable_factories") is not MISSING:
                        self.reached_at(value, _joined(path, key))
        return [
            (path if path or value is self._root else self._free("object"), value)
            for path, value in self._paths.values()
            if lookup(type(value), "saveable_factories") is not MISSING
            or (issubclass(type(value), nn.Module) and "saveable_factories" in vars(value))
        ]

    def _list(self, module: nn.Module, path: str) -> None:
        self._prefixes.append(f"{path}.".lstrip("."))
        objects = {}
        for name, inner in _modules_in(module, path):
            if inner is module or id(inner) not in self._paths:
                self._paths[id(inner)] = name, inner
            if kind_of_object(inner) is not None:
                objects[name or "table"] = inner
            for key, value in vars(inner).items():
                if is_state(value) and kind_of_object(value) is not None:
                    objects[_joined(name, key)] = value
        inside = tuple(
            f"{name}.".lstrip(".") for name, one in _modules_in(module, path) if is_state(one)
        )
        stored = module.state_dict(prefix=self._prefixes[-1], keep_vars=True)
        tensors = {
            name: value
            for name, value in stored.items()
            if isinstance(value, torch.Tensor) and not name.startswith(inside)
        }
        for name, value in (tensors | objects).items():
            self._listed[name] = value
            self._names.setdefault(id(value), []).append(name)

    def _free(self, path: str) -> str:
        """A name like this one that no other state has, or has as its owner's."""
        parts = [part + "_" * hasattr(nn.Module, part) for part in path.split(".")]
        taken = self._listed.keys() | self._others.keys()
        for count in range(1, len(parts)):
            if ".".join(parts[:count]) in taken:
                parts[count - 1] += "_"
        wanted = ".".join(parts)
        names = (f"{wanted}_{number}" if number > 1 else wanted for number in itertools.count(1))
        return next(
            name
            for name in names
            if name not in taken and not any(other.startswith(f"{name}.") for other in taken)
        )

    def name_of(self, value: object) -> str:
        """Of an object that the program reaches other than through a variable."""
        name = self._given.get(id(value))
        if name is None or name in self._variable_names:
            listed = (n for n in self._names.get(id(value), ()) if n not in self._variable_names)
            name = next(listed, None)
            if name is None:
                name = self._free(self.path_of(value) or "constant")
                self._others[name] = value
            self._given[id(value)] = name
        return name

    def admit(self, change: Change) -> bool:
        """Take note of what a call has left changed. True if segments must now be read anew."""
        cell, before = change
        if isinstance(cell, Contents):
            if type(cell.owner) is not list or not (is_plain(before) and is_plain(cell.owner)):
                shown = self.path_of(cell.owner)
                raise Refusal(
                    f"changes {f'`{shown}`, ' if shown else ''}a {type(cell.owner).__name__}"
                    " whose contents cannot be saved as state"
                )
            self.changed_lists.add(id(cell.owner))
            return True
        if cell.address in self.variables:
            return False
        name, now = None, cell.get()
        if (before is ABSENT or is_plain(before)) and (now is ABSENT or is_plain(now)):
            name = self.label(cell)
            is_its_own = (self._listed | self._others).get(name, ABSENT) is before
            if before is ABSENT or not is_its_own or name in self._variable_names:
                name = self._free(name or "variable")
                self._others[name] = UNSET if before is ABSENT else before
            self._variable_names.add(name)
        self.variables[cell.address] = name
        self.owners.add(id(cell.owner))
        if isinstance(cell, Entry) and before is ABSENT:
            self.unsteady.add(id(cell.owner))
        return True

    def label(self, cell: Cell) -> str:
        key = cell.key.__name__ if isinstance(cell, Field) else cell.key
        return _joined(self.path_of(cell.owner), key)

    def may_be_unset(self, name: str) -> bool:
        return self._others.get(name) is UNSET

    def is_listed(self, name: str) -> bool:
        return name in self._listed

    def entries(self, used: Collection[str]) -> tuple[tuple[State, ...], dict[str, Any]]:
        """The state that a program has if it uses these names, and the values to write."""
        is_whole = isinstance(self._root, nn.Module)
        needed = {id(value) for name, value in self._listed.items() if name in used}
        own = (
            {id(one) for one in self._root.state_dict(keep_vars=True).values()} if is_whole else ()
        )
        entries: list[State] = []
        values: dict[str, Any] = {}
        firsts: dict[int, str] = {}
        for name, value in (self._listed | self._others).items():
            is_kept = name in self._listed and (
                id(value) in needed or id(value) in own or (is_whole and kind_of_object(value))
            )
            if name in used or is_kept:
                first = name if is_constant(value) else firsts.setdefault(id(value), name)
                entries.append(
                    State(name, self._kind(name, value), None if first == name else first)
                )
                if first == name:
                    values[name] = value
        return tuple(entries), values

    def _kind(self, name: str, value: object) -> str:
        if isinstance(value, nn.Module) and (kind := kind_of_object(value)) is not None:
            return kind
        is_loose = name not in self._variable_names and not name.startswith(tuple(self._prefixes))
        if not isinstance(value, torch.Tensor) or not (name in self._listed or is_loose):
            return "value"
        return "parameter" if isinstance(value, nn.Parameter) else "buffer"
