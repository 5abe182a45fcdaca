"""From the values of an evaluation to operands: constants, state, containers and records."""

from __future__ import annotations

import dataclasses
import enum
import keyword
import re
import types
from typing import Any

import torch

from emberjit.recorder.values import ATOMS
from emberjit.saving._export.code import Code
from emberjit.saving._export.heap import Heap
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.state import is_plain, is_state
from emberjit.saving._export.values import IGNORED, Range, Runtime, Shape, Spread, type_of
from emberjit.saving._programs.data import Record
from emberjit.saving._programs.host import kind_of
from emberjit.saving._programs.validation import is_constant

_MAX_DEPTH = 32
# A longer container from the heap is state, which is not made anew on each call.
_MOST_ITEMS = 64
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_LEGACY_TYPE = type(torch.FloatTensor)


class Lifter:
    def __init__(self, code: Code, heap: Heap) -> None:
        self.code, self.heap = code, heap
        self._depth = 0

    def runtime_list(self, value: Any) -> Runtime | None:
        """What stands for a list whose items are known only at run time."""
        if type(value) is not list:
            return None
        if id(value) in self.heap.names.changed_lists:
            return self.code.read(self.heap.names.name_of(value), kind="list", changes=True)
        return value[0].items if value and type(value[0]) is Spread else None

    def release(self, value: Any) -> Any:
        """An operand for a value that the stored program may change, or keep, from now on."""
        if type(value) is tuple:
            return tuple(map(self.release, value))
        if self.heap.is_made(value) and self.runtime_list(value) is None:
            if type(value) is list:
                made = self.code.call("list", [list(map(self.release, value))], kind="list")
                self.heap.replace_contents(value, [Spread(made)])
            elif type(value) is dict:
                self.heap.give_away(value)
        return self.operand(value)

    def operand(self, value: Any) -> Any:
        if type(value) is Runtime or is_constant(value):
            return value
        if is_state(value):
            return self.code.read(self.heap.names.name_of(value), kind=kind_of(value))
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise Refusal("gives a value that holds itself, or is nested too deeply")
            return self._structure(value)
        finally:
            self._depth -= 1

    def _structure(self, value: Any) -> Any:
        cls, code, heap = type(value), self.code, self.heap
        if (items := self.runtime_list(value)) is not None:
            return items
        is_long = (
            cls in (tuple, list, dict)
            and len(value) > _MOST_ITEMS
            and not heap.has_variables(value)
        )
        if is_long and heap.names.path_of(value) and not heap.is_made(value) and is_plain(value):
            return code.read(heap.names.name_of(value), kind=kind_of(value))
        if cls is tuple or cls is list:
            return cls(map(self.operand, value))
        if cls is slice:
            return slice(*self.operand((value.start, value.stop, value.step)))
        if cls is Range:
            return code.pure("range", *self.operand((value.start, value.stop, value.step)))
        if cls is Shape or cls is torch.Size:
            return code.pure("torch.Size", self.operand(tuple(value)), kind="tuple")
        if cls is _LEGACY_TYPE:
            return f"{value.__module__}.{value.__name__}"
        if id(value) in heap.names.unsteady:
            raise Refusal(f"adds entries to `{heap.names.path_of(value)}`, and needs all of it")
        if issubclass(cls, dict) and not dataclasses.is_dataclass(cls):
            pairs = [
                self.operand(part) for key in list(value) for part in (key, self._at(value, key))
            ]
            return code.call("dict", pairs, kind="dict")
        record, fields = self._record(value)
        return code.call("make", [record, *map(self.operand, fields)])

    def _at(self, mapping: dict[Any, Any], key: Any) -> Any:
        name = self.heap.variable_at(mapping, key)
        return (
            dict.__getitem__(mapping, key) if name is None else self.code.read(name, changes=True)
        )

    def _record(self, value: Any) -> tuple[Record, list[Any]]:
        cls: Any = type(value)
        name = re.sub(r"\W", "_", cls.__name__).lstrip("_") or "Record"
        if issubclass(cls, tuple) and hasattr(cls, "__match_args__"):
            return Record(name, "namedtuple", cls.__match_args__), list(tuple.__iter__(value))
        if not self.heap.is_made(value) or not (
            dataclasses.is_dataclass(cls) or _is_plain_class(cls)
        ):
            what = (
                "a setting of the process" if value is IGNORED else f"a {type_of(value).__name__}"
            )
            raise Refusal(f"needs {what} at run time, which a saved program cannot hold")
        fields = _fields_of(value)
        if not issubclass(cls, dict):
            return Record(name, "dataclass", tuple(fields)), list(fields.values())
        fields = {field.name: fields.get(field.name) for field in dataclasses.fields(cls)}
        fields |= dict.items(value)
        return Record(name, "mapping", tuple(fields)), list(fields.values())


def _is_plain_class(cls: Any) -> bool:
    """Whether its attributes are all that an instance is."""
    is_special = issubclass(cls, enum.Enum | torch.nn.Module) or cls in ATOMS
    return not is_special and (cls.__new__ is object.__new__ or cls is types.SimpleNamespace)


def _fields_of(value: object) -> dict[str, Any]:
    """A record has no methods, so attributes that are classes or functions are left out too."""
    fields = {}
    for base in reversed(type(value).__mro__):
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType and hasattr(value, name):
                fields[name] = slot.__get__(value)
    fields |= getattr(value, "__dict__", {})
    return {
        name: one
        for name, one in fields.items()
        if name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")
        if is_constant(one) or not issubclass(type(one), _CODE)
    }
