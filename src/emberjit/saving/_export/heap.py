"""The heap while segments are evaluated. Effects really happen, to be undone after each path."""

from __future__ import annotations

import contextvars
import functools
import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from emberjit.recorder.values import ATOMS
from emberjit.saving._export.journal import ABSENT, Change, Contents, Entry, Journal
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.state import Names
from emberjit.saving._export.values import Bound, Fields, Range, Runtime, Spread

# Native classes whose instances are nothing but the objects that they refer to.
_TRANSPARENT = (
    *(object, tuple, list, dict, OrderedDict, defaultdict, set, frozenset, deque, slice, super),
    *(types.FunctionType, types.CellType, types.MethodType, types.SimpleNamespace),
    *(types.MappingProxyType, types.MethodWrapperType, types.BuiltinMethodType, functools.partial),
)
# Immutable ones that guards make anew on each visit.
_BY_VALUE = (tuple, frozenset, slice, types.MethodType, types.MethodWrapperType)
_BY_VALUE += (types.BuiltinMethodType, Bound, Fields, Range, Spread)  # type: ignore[assignment]
_HEAP_TYPE = 1 << 9


class Outline(NamedTuple):
    """All that later segments could find out from a site's slots, and from the heap's changes.

    `vague` is that without numbers and the items of lists. `parameters` are the run-time values.
    """

    exact: Hashable
    vague: Hashable
    parameters: list[Runtime]


class Heap:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.journal = Journal(repeats=True)
        self._made: dict[int, object] = {}
        # Objects that an outline knows by address must not die.
        self._kept: list[object] = []
        self._given_away: dict[int, bool] = self.made({})
        # For each block of `inference_mode`: the grad mode inside it, and that around it.
        self.inference: dict[int, tuple[bool, bool]] = {}
        # What context variables are set to, and what each token puts back.
        self.context: dict[Any, Any] = self.made({})
        self._previous: dict[int, Any] = {}

    def made(self, value: Any) -> Any:
        """Note that the program has built this object."""
        if type(value) not in ATOMS:
            self._made[id(value)] = value
        return value

    def is_made(self, value: object) -> bool:
        return id(value) in self._made

    def _put(self, mapping: dict[Any, Any], key: object, value: object) -> None:
        self.journal.note(cell := Entry(mapping, key))
        cell.set(value)

    def replace_contents(self, container: list[Any], items: list[Any]) -> None:
        self.journal.note(cell := Contents(container))
        cell.set(items)

    def learn(self, value: Runtime, **facts: Any) -> None:
        """They hold on the path that is being followed."""
        for name, fact in facts.items():
            self._put(self.made(vars(value)), name, fact)

    def give_away(self, value: object) -> None:
        """The stored program has a copy from now on, so this object must not be used again."""
        self._put(self._given_away, id(value), True)

    def has_variables(self, container: object) -> bool:
        return id(container) in self.names.owners

    def variable_at(self, mapping: object, key: object) -> str | None:
        return self.names.variables.get((id(mapping), key))

    def set_variable(self, variable: contextvars.ContextVar[Any], value: Any, used: bool) -> Any:
        token = self.made(contextvars.Context().run(variable.set, None))
        self._previous[id(token)] = self.context.get(variable, ABSENT)
        if not used:
            self._put(self.context, variable, value)
        return token

    def reset_variable(self, variable: contextvars.ContextVar[Any], token: object) -> None:
        self._put(self.context, variable, self._previous[id(token)])

    def differences(self) -> Iterator[Change]:
        """Of what was there before the call."""
        return (one for one in self.journal.differences() if not self.is_made(one.cell.owner))

    def was_written(self, address: Hashable) -> bool:
        return any(change.cell.address == address for change in self.journal.changes)

    def outline(self, slots: Sequence[Any]) -> Outline:
        changed = [
            (cell.address, self.made(cell.get()) if isinstance(cell, Contents) else cell.get())
            for cell, _ in self.differences()
        ]
        exact: list[Any] = [address for address, _ in changed]
        vague = list(exact)
        numbers: dict[int, int] = {}
        parameters = []
        # Each value, and whether it is in a list. The slots come first, and in their order.
        pending: list[tuple[Any, bool]] = [
            (one, False) for one in (*slots, self.context, *(now for _, now in changed))
        ]
        pending.reverse()
        while pending:
            value, is_listed = pending.pop()
            cls, parts = type(value), []
            token: Any
            if cls in ATOMS or cls is range:
                token = cls, repr(value)
            elif id(value) in numbers and not issubclass(cls, _BY_VALUE):
                token = numbers[id(value)]
            elif id(value) in self._given_away:
                raise Refusal("goes on using a dict that it has stored in its state")
            elif cls is Runtime:
                numbers[id(value)] = len(numbers)
                parameters.append(value)
                token = value.kind, value.argument and value.label, value.data, value.counter
                parts = Contents(value.attributes).get()
                token = *token, len(parts)
            elif (found := self._parts_of(value)) is None:
                self._kept.append(value)
                token = id(value), cls
            else:
                if not issubclass(cls, _BY_VALUE):
                    numbers[id(value)] = len(numbers)
                    self._kept.append(value)
                parts, token = found, (cls, len(found))
            exact.append(token)
            if not is_listed:  # an object's number depends on the lists before it
                vague.append(cls if cls in (int, float, list) or type(token) is int else token)
            pending += [(part, is_listed or cls is list) for part in reversed(parts)]
        return Outline(tuple(exact), tuple(vague), parameters)

    def _parts_of(self, value: Any) -> list[Any] | None:
        """None for an object that counts by its identity."""
        cls = type(value)
        if cls in (Bound, Fields, Range, Spread):
            return list(vars(value).values())
        if cls is contextvars.Token and id(value) in self._previous:
            return [value.var, self._previous[id(value)]]
        if not self.is_made(value) and not issubclass(cls, _BY_VALUE):
            return None
        native = next(b for b in cls.__mro__ if b in _TRANSPARENT or not b.__flags__ & _HEAP_TYPE)
        if native not in _TRANSPARENT:
            return None
        if native in (types.MethodWrapperType, types.BuiltinMethodType):
            return [value.__name__, value.__self__]
        parts = []
        if issubclass(cls, dict | list | deque | set):
            parts = Contents(value).get()
        elif issubclass(cls, tuple):
            parts = list(tuple.__iter__(value))
        elif native is not object:
            return gc.get_referents(value)
        return parts + _attributes_of(value)


def _attributes_of(value: object) -> list[Any]:
    parts = []
    for base in type(value).__mro__:
        for name, field in vars(base).items():
            if name == "__dict__" or type(field) is types.MemberDescriptorType:
                try:
                    held = field.__get__(value)
                except AttributeError:
                    held = ABSENT
                parts += Contents(held).get() if name == "__dict__" else [held]
    return parts
