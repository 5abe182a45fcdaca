"""The entries of dicts and sets."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from emberjit.bytecode.primitives import MISSING, lookup
from emberjit.ir.nodes import Slot
from emberjit.ir.predicates import has_type, lacks
from emberjit.recorder.keys import Changing, is_constant_key, key_of, spell_key
from emberjit.recorder.reasons import LIMITS, Unmodelled
from emberjit.recorder.restless import has_restless_length
from emberjit.recorder.sequences import all_items
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, NONE, Value, new_object


class Entries:
    """`known` maps keys to (key, value) pairs in order; it is None while only some were read.

    Until then, `read` has what the container held on entry, `changed` the latest writes, and `log`
    all of them, from which the order follows. EMPTY stands for an absent entry. A set's values
    are None, and its `mirror` is a real set with the same history, while that can be had.
    """

    __slots__ = (
        "base",
        "changed",
        "cleared",
        "inspected",
        "known",
        "log",
        "mirror",
        "moves",
        "read",
        "source",
        "unsteady",
    )

    def __init__(self, base: type, source: Value | None = None) -> None:
        self.base = base
        self.source = source
        self.known: dict[Any, tuple[Value, Value]] | None = None if source else {}
        self.read: dict[Any, Value] = {}
        self.changed: dict[Any, Value] = {}
        self.log: list[tuple[Any, Value, Value]] = []
        self.mirror: set[Any] | None = set() if source is None and self.is_set else None
        # The calls that have made the mirror, which a set of the same order is built with.
        self.moves: list[tuple[Callable[..., Any], Any]] | None = []
        # Whether anything depends on all the keys, and whether a key is a run-time value.
        self.inspected = False
        self.unsteady = False
        self.cleared = False

    @property
    def is_set(self) -> bool:
        return self.base is set or self.base is frozenset

    @property
    def is_as_on_entry(self) -> bool:
        return self.source is not None and not self.changed and not self.cleared

    def parts(self) -> list[Value]:
        return [part for pair in (self.known or {}).values() for part in pair]

    def get(self, tracer: Tracer, key: Value) -> Value:
        filed = key_of(tracer, key)
        if self.unsteady or type(filed) is Changing:
            if self.is_as_on_entry:
                self.inspected = True
                return self._on_entry(tracer, filed)
            filed = self._find(tracer, filed)
        return self._get(tracer, filed)

    def named(self, tracer: Tracer, name: str) -> Value:
        if self.unsteady:
            return self.get(tracer, Value(name))
        if self.known is None and not self.changed:
            return self.read.get(name) or self._on_entry(tracer, name)
        return self._get(tracer, name)

    def _get(self, tracer: Tracer, filed: Any) -> Value:
        if self.known is not None:
            pair = self.known.get(filed)
            return EMPTY if pair is None else pair[1]
        if filed in self.changed:
            return self.changed[filed]
        return self._on_entry(tracer, filed)

    def put(self, tracer: Tracer, key: Value, value: Value) -> None:
        """Set an entry, or delete it for EMPTY."""
        filed = key_of(tracer, key)
        if self.unsteady or type(filed) is Changing:
            filed = self._find(tracer, filed)
            self.unsteady = self.inspected = True
        if self.source is not None:
            self.changed[filed] = value
        if self.known is None:
            self.log.append((filed, key, value))
        else:
            _apply(self.known, filed, key, value)
        if self.mirror is not None:
            if not is_constant_key(filed):
                self.mirror = None
            else:
                self.move(set.discard if value is EMPTY else set.add, filed)

    def clear(self) -> None:
        self.known, self.changed, self.log, self.moves = {}, {}, [], []
        self.mirror = set() if self.is_set else None
        self.cleared, self.unsteady = True, False

    def move(self, method: Callable[..., Any], argument: Any) -> None:
        method(self.mirror, argument)
        if self.moves is not None:
            self.moves.append((method, argument))

    def _find(self, tracer: Tracer, filed: Any) -> Any:
        """The key in use that equals this one, where either may be a run-time value."""
        present = self.changed if self.known is None else self.known
        if filed in present:
            return filed
        changing = type(filed) is Changing
        rivals = [key for key in present if _may_equal(key, filed)]
        if not changing and not isinstance(filed, int | float | complex | str | bytes):
            return filed
        if len(rivals) > LIMITS.compared_keys:
            raise Unmodelled
        operand, real = spell_key(filed)
        for rival in rivals:
            other, other_real = spell_key(rival)
            same = real == other_real
            if tracer.decide(Value(same, tracer.trace.step(operator.eq, (operand, other)))):
                return rival
        return filed

    def _on_entry(self, tracer: Tracer, filed: Any) -> Value:
        value = self.read.get(filed)
        if value is None:
            value = self.read[filed] = self._load(tracer, filed)
        return value

    def _load(self, tracer: Tracer, filed: Any) -> Value:
        source = self.source
        assert source is not None
        operand, real = (filed, filed) if type(filed) is str else spell_key(filed)
        if real is MISSING:
            return EMPTY
        container, exact = source.operand, source.cls is self.base
        contains = operator.contains if exact else lookup(self.base, "__contains__")
        try:
            present = contains(source.real, real)
        except Exception:
            # Another key has the same hash, and its `__eq__` has failed.
            raise Unmodelled from None
        if source.fixed and self.base is frozenset and type(filed) is not Changing:
            if is_constant_key(filed):
                return NONE if present else EMPTY
        elif present and exact and not self.is_set:
            return tracer.load(
                source.real[real], operator.getitem, container, operand, required=True
            )
        if type(filed) is Changing and filed.operand.late:
            tracer.decide(Value(present, filed.operand))
        if present:
            tracer.trace.guard(contains, container, operand)
            if self.is_set:
                return NONE
            return tracer.load(dict.get(source.real, real), dict.get, container, operand)
        if exact:
            tracer.trace.guard(lacks, container, operand)
        else:
            tracer.trace.guard(operator.not_, tracer.trace.step(contains, (container, operand)))
        return EMPTY

    def length(self, tracer: Tracer) -> Value:
        if self.known is not None:
            return Value(len(self.known))
        length = self._entry_length(tracer)
        grown = sum(
            (value is not EMPTY) - (self._on_entry(tracer, filed) is not EMPTY)
            for filed, value in self.changed.items()
        )
        return tracer.size(tracer.scalar(length) + grown)

    def _entry_length(self, tracer: Tracer) -> Value:
        source = self.source
        assert source is not None
        self.inspected = True
        measure = len if source.cls is self.base else lookup(self.base, "__len__")
        return tracer.load(measure(source.real), measure, source.operand)

    def is_empty(self, tracer: Tracer) -> Value | None:
        """Decided at once, for an exact container that is as it was on entry."""
        source = self.source
        if source is None or self.known is not None or self.changed or source.cls is not self.base:
            return None
        self.inspected = True
        tracer.trace.guard(operator.truth if source.real else operator.not_, source.operand)
        if not source.real:
            self.known = {}
        return Value(not source.real)

    def is_restless(self, tracer: Tracer) -> bool:
        """A dict that is in a slot is not counted: it may be the keywords of a call."""
        source = self.source
        if self.known is not None or source is None or source.fixed:
            return False
        length = lookup(self.base, "__len__")(source.real)
        counted = self.is_set or type(source.node) is not Slot
        return has_restless_length(tracer, source, length, counted=counted)

    def all(self, tracer: Tracer) -> dict[Any, tuple[Value, Value]]:
        if self.known is None:
            known = self._all_on_entry(tracer)
            if self.unsteady and self.log:
                raise Unmodelled
            for filed, key, value in self.log:
                _apply(known, filed, key, value)
            self.known = known
        return self.known

    def _all_on_entry(self, tracer: Tracer) -> dict[Any, tuple[Value, Value]]:
        source = self.source
        assert source is not None
        self.inspected = True
        listing: Any = tuple if source.cls is self.base else LISTINGS[self.base]
        if lookup(self.base, "__len__")(source.real) > LIMITS.container_items:
            raise Unmodelled
        reals = listing(source.real)
        if source.fixed and self.base is frozenset:
            keys = list(map(Value, reals))
        elif not reals and source.cls is self.base:
            tracer.trace.guard(operator.not_, source.operand)
            keys = []
        else:
            listed = tracer.load(reals, listing, source.operand)
            if all(type(real) is str for real in reals):
                tracer.trace.guard(operator.eq, listed.node, Value(reals).operand)
                # An instance of a subclass, such as an enum's member, may equal a string.
                for index in range(len(reals)):
                    found = tracer.trace.step(operator.getitem, (listed.node, index))
                    tracer.trace.guard(has_type, found, str)
                keys = list(map(Value, reals))
            else:
                listed.typed = True
                keys = all_items(tracer, listed)
        known = {}
        for key in keys:
            filed = key_of(tracer, key)
            self.unsteady |= type(filed) is Changing
            value = NONE if self.is_set else self.read.get(filed)
            if value is None:
                real = dict.get(source.real, key.real)
                value = tracer.load(real, dict.get, source.operand, key.operand)
            known[filed] = key, value
        return known

    def keys(self, tracer: Tracer) -> list[Value]:
        known = self.all(tracer)
        if not self.is_set or self.is_as_on_entry or len(known) < 2:
            return [key for key, _ in known.values()]
        if self.mirror is None:
            raise Unmodelled
        return [known[filed][0] for filed in self.mirror]


def _may_equal(key: Any, other: Any) -> bool:
    """For two different keys."""
    if type(key) is Changing:
        return not (key.address and type(other) is Changing and other.address)
    return type(other) is Changing and isinstance(key, int | float | str | bytes)


def _apply(known: dict[Any, tuple[Value, Value]], filed: Any, key: Value, value: Value) -> None:
    if value is EMPTY:
        known.pop(filed, None)
    else:
        known[filed] = known[filed][0] if filed in known else key, value


def _listing(base: Any) -> Callable[[Any], tuple[Any, ...]]:
    def keys(container: Any) -> tuple[Any, ...]:
        return tuple(base.__iter__(container))

    return keys


LISTINGS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    base: _listing(base) for base in (OrderedDict, dict, set, frozenset)
}


def base_of(cls: type) -> type | None:
    for base in LISTINGS:
        if issubclass(cls, base):
            return base
    return None


def entries_of(tracer: Tracer, value: Value) -> Entries:
    shadow = value.shadow or tracer.shadow(value)
    content = shadow.content
    if type(content) is not Entries:
        base = base_of(value.cls)
        if base is None:
            raise Unmodelled
        content = shadow.content = Entries(base, shadow.source)
    return content


def constant_entries(tracer: Tracer, namespace: dict[str, Any]) -> Entries:
    """Of one particular dict, such as a module's or a class's."""
    entries: Entries | None = tracer.namespaces.get(id(namespace))
    if entries is None:
        entries = tracer.namespaces[id(namespace)] = entries_of(tracer, Value(namespace))
    return entries


def _replaces_finalized(entries: Entries, key: Value) -> bool:
    """Whether a write may set off a `__del__`, whose changes the rest of the segment must see."""
    if entries.source is None or entries.is_set or key.cls is not str:
        return False
    pending = entries.changed.get(key.real)
    if pending is EMPTY:
        return False
    cls = type(dict.get(entries.source.real, key.real)) if pending is None else pending.cls
    return lookup(cls, "__del__") is not MISSING


def store(tracer: Tracer, mapping: Value, key: Value, value: Value) -> None:
    """Set an entry, or for EMPTY delete one that is there, with the effect that goes with it."""
    entries = entries_of(tracer, mapping)
    if _replaces_finalized(entries, key):
        raise Unmodelled
    entries.put(tracer, key, value)
    if entries.source is None:
        return
    shadow = tracer.shadow(mapping)
    if entries.is_set:
        tracer.effect(shadow, set.discard if value is EMPTY else set.add, key)
    elif value is EMPTY:
        tracer.effect(shadow, lookup(entries.base, "__delitem__"), key)
    else:
        tracer.effect(shadow, lookup(entries.base, "__setitem__"), key, value)


def new_mapping(cls: type = dict) -> Value:
    base = base_of(cls)
    assert base is not None
    return new_object(cls, Entries(base))


def new_dict(named: Mapping[str, Value] | Iterable[tuple[str, Value]]) -> Value:
    entries = Entries(dict)
    entries.known = {name: (Value(name), value) for name, value in dict(named).items()}
    return new_object(dict, entries)
