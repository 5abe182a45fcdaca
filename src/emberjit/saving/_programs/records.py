"""Stand-ins for the classes of a program's structured results. No code is generated for them."""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable
from types import ModuleType
from typing import Any, ClassVar, Self

import torch

from emberjit.saving._programs.data import Record

HIDDEN_FRAMES = True


class _Fields:
    __slots__ = ()
    _record: ClassVar[Record]

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._record.fields}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{self._record.name}({shown})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (*dataclasses.astuple(self._record), *self._asdict().values())

    @classmethod
    def _in_order(cls, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        fields = cls._record.fields
        if len(values) + len(named) != len(fields):
            raise TypeError(f"{cls._record.name} has the fields {', '.join(fields)}")
        return (*values, *[named[name] for name in fields[len(values) :]])


class _NamedTuple(_Fields, tuple[Any, ...]):
    __slots__ = ()

    def __new__(cls, /, *values: Any, **named: Any) -> Self:
        return tuple.__new__(cls, cls._in_order(values, named))

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:
        return cls(*values)

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)


class _Dataclass(_Fields):
    def __init__(self, /, *values: Any, **named: Any) -> None:
        for name, value in zip(self._record.fields, self._in_order(values, named)):
            setattr(self, name, value)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)


class _Mapping(_Fields, OrderedDict[Any, Any]):
    """Like transformers' outputs: a field that is None is no key, and an integer is a position."""

    def __init__(self, /, *values: Any, **named: Any) -> None:
        for name, value in zip(self._record.fields, self._in_order(values, named)):
            object.__setattr__(self, name, value)
            if value is not None:
                OrderedDict.__setitem__(self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return OrderedDict.__getitem__(self, key) if isinstance(key, str) else self.to_tuple()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        OrderedDict.__setitem__(self, key, value)
        object.__setattr__(self, key, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(OrderedDict.values(self))


def _item(index: int) -> property:
    return property(lambda self: self[index])


@functools.lru_cache(maxsize=1024)
def class_of(record: Record) -> type:
    namespace: dict[str, Any] = {"_record": record, "__doc__": "A saved program's record."}
    if record.kind == "dataclass":
        return dataclasses.make_dataclass(
            record.name,
            record.fields,
            bases=(_Dataclass,),
            namespace=namespace,
            init=False,
            repr=False,
            eq=False,
        )
    if record.kind == "mapping":
        return type(record.name, (_Mapping,), namespace)
    items = {name: _item(index) for index, name in enumerate(record.fields)}
    namespace |= {"__slots__": (), "_fields": record.fields, "__match_args__": record.fields}
    return type(record.name, (_NamedTuple,), items | namespace)


def _rebuild(name: str, kind: Any, fields: tuple[str, ...], *values: Any) -> Any:
    return class_of(Record(name, kind, fields))(*values)


def make(cls: Any, /, *values: Any) -> Any:
    if not issubclass(cls, _Fields):
        raise TypeError("make needs a record")
    return cls(*values)


def field_of(record: Any, name: str, /) -> Any:
    """A field of a structured argument or result. No other attribute can be reached."""
    if isinstance(record, tuple):
        fields = getattr(type(record), "__match_args__", ())
    elif callable(record) or isinstance(record, (torch.Tensor, ModuleType)):
        fields = ()
    else:
        fields = getattr(type(record), "__dataclass_fields__", None) or vars(record)
    if name not in fields:
        raise AttributeError(f"a {type(record).__name__} has no field {name!r}")
    return getattr(record, name)
