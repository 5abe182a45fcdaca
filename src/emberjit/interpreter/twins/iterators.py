"""Python's iterators, with their state in sight.

Each has `advance`, which gives the next item or MISSING, so that a loop raises no exception.
"""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from typing import Any

from emberjit.bytecode.primitives import MISSING, lookup, natively, special
from emberjit.interpreter.twins.table import StandIn, twin_of

HIDDEN_FRAMES = True


class Iterator(StandIn):
    __slots__ = ()

    def advance(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        item = self.advance()
        if item is MISSING:
            raise StopIteration
        return item


def advance_or_default(iterator: Iterator, default: Any) -> Any:
    item = iterator.advance()
    return default if item is MISSING else item


class SequenceIterator(Iterator):
    """Over a list, a tuple, a range or a string. Once it has ended, its position is None."""

    __slots__ = ("position", "sequence")
    stands_for: Any = type(iter([]))
    sequence: Any
    position: int | None

    def advance(self) -> Any:
        base = sequence_base(type(self.sequence))
        if self.position is None or self.position >= base.__len__(self.sequence):
            self.position = None
            return MISSING
        self.position += 1
        return base.__getitem__(self.sequence, self.position - 1)

    def native(self) -> Any:
        base = sequence_base(type(self.sequence))
        iterator = base.__iter__(self.sequence)
        iterator.__setstate__(
            base.__len__(self.sequence) if self.position is None else self.position
        )
        if self.position is None:
            next(iterator, None)
        return iterator


def sequence_base(cls: type) -> Any:
    return next(base for base in (list, tuple, range, str, bytes) if issubclass(cls, base))


class KeyIterator(Iterator):
    """Over a dict or a set, whose keys were `listed` at the start. `part` is what it gives."""

    __slots__ = ("listed", "mapping", "part", "position")
    stands_for: Any = type(iter({}))
    start: Any = iter
    mapping: Any
    listed: tuple[Any, ...]
    part: str
    position: int | None

    def advance(self) -> Any:
        if self.position is None:
            return MISSING
        mapping = self.mapping
        is_dict = isinstance(mapping, dict)
        if (dict.__len__(mapping) if is_dict else len(mapping)) != len(self.listed):
            if isinstance(mapping, OrderedDict):
                if self.position == len(self.listed):  # it knows that it has given its last item
                    self.position = None
                    return MISSING
                raise RuntimeError("OrderedDict mutated during iteration")
            raise RuntimeError(
                f"{'dictionary' if is_dict else 'Set'} changed size during iteration"
            )
        if self.position == len(self.listed):
            self.position = None
            return MISSING
        key = self.listed[self.position]
        self.position += 1
        if self.part == "keys":
            return key
        value = dict.get(mapping, key, MISSING)
        if value is MISSING:
            raise RuntimeError("dictionary keys changed during iteration")
        return value if self.part == "values" else (key, value)

    def native(self) -> Any:
        mapping = self.mapping
        iterator = self.start(view_of(mapping, self.part) if isinstance(mapping, dict) else mapping)
        skipped = len(self.listed) + 1 if self.position is None else self.position
        next(itertools.islice(iterator, skipped, skipped), None)
        return iterator


class ReversedKeys(KeyIterator):
    __slots__ = ()
    stands_for: Any = type(reversed({}))
    start: Any = reversed


def view_of(mapping: dict[Any, Any], part: str) -> Any:
    return getattr(OrderedDict if isinstance(mapping, OrderedDict) else dict, part)(mapping)


class View(StandIn):
    """What a dict's `keys`, `values` and `items` return. Other uses than these are native."""

    __slots__ = ("mapping",)
    part: str

    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.mapping = mapping

    def __len__(self) -> int:
        return dict.__len__(self.mapping)

    def native(self) -> Any:
        return view_of(self.mapping, self.part)

    def __iter__(self) -> Any:
        return iter(self.native())


class Keys(View):
    __slots__ = ()
    stands_for: Any = type({}.keys())
    part = "keys"

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self.mapping, key)


class Values(View):
    __slots__ = ()
    stands_for: Any = type({}.values())
    part = "values"


class Items(View):
    __slots__ = ()
    stands_for: Any = type({}.items())
    part = "items"

    def __contains__(self, pair: Any) -> bool:
        if not isinstance(pair, tuple) or tuple.__len__(pair) != 2:
            return False
        key, wanted = tuple.__iter__(pair)
        value = dict.get(self.mapping, key, MISSING)
        return value is not MISSING and bool(value is wanted or value == wanted)


class IndexIterator(Iterator):
    """Over an object that has only `__getitem__`."""

    __slots__ = ("position", "sequence")
    stands_for = type(iter(type("Indexed", (), {"__getitem__": None})()))

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence
        self.position: int | None = 0

    def advance(self) -> Any:
        if self.position is not None:
            try:
                item = self.sequence[self.position]
            except (IndexError, StopIteration):
                self.position = None
            else:
                self.position += 1
                return item
        return MISSING

    def native(self) -> Any:
        if self.position is None:
            return iter(())
        iterator: Any = iter(self.sequence)
        iterator.__setstate__(self.position)
        return iterator


class Reversed(Iterator):
    __slots__ = ("position", "sequence")
    stands_for = reversed

    def __init__(self, sequence: Any) -> None:
        self.sequence, self.position = sequence, len(sequence) - 1

    def advance(self) -> Any:
        sequence, position = self.sequence, self.position
        self.sequence, self.position = (), -1
        if position < 0:
            return MISSING
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return MISSING
        self.sequence, self.position = sequence, position - 1
        return item

    def __length_hint__(self) -> int:
        return self.position + 1 if 0 <= self.position < len(self.sequence) else 0

    def native(self) -> Any:
        """A real one would ask the program's own sequence for its length again."""
        if type(self.sequence) not in (list, tuple, str):
            return self
        iterator: Any = reversed(self.sequence)
        iterator.__setstate__(self.position)
        return iterator


@twin_of(reversed)
def reverse(sequence: Any, /) -> Any:
    cls = type(sequence)
    if cls is range:
        return iter(sequence[::-1])
    method = lookup(cls, "__reversed__")
    if cls in (list, tuple, str) or (
        method is MISSING
        and lookup(cls, "__len__") is not MISSING
        and lookup(cls, "__getitem__") is not MISSING
    ):
        return Reversed(sequence)
    if method is MISSING or method is None:
        return natively(reversed, sequence)
    return special(sequence, "__reversed__")()


@twin_of(enumerate)
class Enumerate(Iterator):
    __slots__ = ("count", "iterator")
    stands_for = enumerate

    def __init__(self, iterable: Any, start: Any = 0) -> None:
        self.count = operator.index(start)
        self.iterator = iter(iterable)

    def advance(self) -> Any:
        item = next(self.iterator, MISSING)
        if item is MISSING:
            return item
        self.count += 1
        return self.count - 1, item

    def native(self) -> Any:
        return enumerate(self.iterator, self.count)


@twin_of(zip)
class Zip(Iterator):
    __slots__ = ("iterators", "strict")
    stands_for = zip

    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.iterators = tuple([iter(iterable) for iterable in iterables])
        self.strict = strict

    def advance(self) -> Any:
        items: list[Any] = []
        for iterator in self.iterators:
            item = next(iterator, MISSING)
            if item is MISSING:
                if self.strict:
                    self._check_lengths(len(items))
                return item
            items.append(item)
        return tuple(items) if items else MISSING

    def _check_lengths(self, ended: int) -> None:
        def complaint(position: int, comparison: str) -> ValueError:
            others = "argument 1" if position == 1 else f"arguments 1-{position}"
            return ValueError(f"zip() argument {position + 1} is {comparison} than {others}")

        if ended:
            raise complaint(ended, "shorter")
        for position in range(1, len(self.iterators)):
            if next(self.iterators[position], MISSING) is not MISSING:
                raise complaint(position, "longer")

    def native(self) -> Any:
        return zip(*self.iterators, strict=self.strict)


class Map(Iterator):
    __slots__ = ("function", "iterators")
    stands_for = map

    def __init__(self, function: Any, iterators: tuple[Any, ...]) -> None:
        self.function, self.iterators = function, iterators

    def advance(self) -> Any:
        items: list[Any] = []
        for iterator in self.iterators:
            item = next(iterator, MISSING)
            if item is MISSING:
                return item
            items.append(item)
        try:
            return self.function(*items)
        except StopIteration:
            return MISSING

    def native(self) -> Any:
        return map(self.function, *self.iterators)


@twin_of(map)
def mapped(function: Any, first: Any, /, *others: Any) -> Map:
    return Map(function, tuple([iter(iterable) for iterable in (first, *others)]))


@twin_of(filter)
class Filter(Iterator):
    __slots__ = ("iterator", "test")
    stands_for = filter

    def __init__(self, test: Any, iterable: Any, /) -> None:
        self.test, self.iterator = test, iter(iterable)

    def advance(self) -> Any:
        while True:
            item = next(self.iterator, MISSING)
            try:
                if item is MISSING or (item if self.test is None else self.test(item)):
                    return item
            except StopIteration:
                return MISSING

    def native(self) -> Any:
        return filter(self.test, self.iterator)


@twin_of(iter)
class Calling(Iterator):
    """`iter(function, sentinel)`. Once it has ended, its function is None."""

    __slots__ = ("function", "sentinel")
    stands_for = type(iter(int, 0))

    def __init__(self, function: Any, sentinel: Any, /) -> None:
        if not callable(function):
            natively(iter, function, sentinel)
        self.function, self.sentinel = function, sentinel

    def advance(self) -> Any:
        if self.function is not None:
            try:
                item = self.function()
            except StopIteration:
                item = self.sentinel
            if self.function is not None and not (item is self.sentinel or self.sentinel == item):
                return item
            self.function = None
        return MISSING

    def native(self) -> Any:
        return iter(()) if self.function is None else iter(self.function, self.sentinel)


class Chain(Iterator):
    __slots__ = ("current", "iterables")
    stands_for = itertools.chain

    def __init__(self, iterables: Any) -> None:
        self.iterables = iter(iterables)
        self.current = iter(())

    def advance(self) -> Any:
        while True:
            item = next(self.current, MISSING)
            if item is not MISSING:
                return item
            iterable = next(self.iterables, MISSING)
            if iterable is MISSING:
                return iterable
            self.current = iter(iterable)

    def native(self) -> Any:
        return itertools.chain.from_iterable(itertools.chain([self.current], self.iterables))


@twin_of(itertools.chain)
def chain(*iterables: Any) -> Chain:
    return Chain(iterables)


@twin_of(itertools.chain.from_iterable)
def chain_from(iterables: Any, /) -> Chain:
    return Chain(iterables)
