"""`itertools`, and the getters of `operator`.

Most tools are written as generators. One that escapes before its first item becomes the real tool;
after that it goes on as an iterator with the same items.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Generator
from typing import Any

from emberjit.bytecode.primitives import MISSING, natively
from emberjit.interpreter.twins.iterators import Iterator
from emberjit.interpreter.twins.table import twin_of

HIDDEN_FRAMES = True
Items = Generator[Any, None, None]


class Tool(Iterator):
    """`produce` gives the generator, from the arguments that `stands_for` would take."""

    __slots__ = ("arguments", "named", "running")
    produce: Callable[..., Items]

    def __init__(self, *arguments: Any, **named: Any) -> None:
        self.arguments, self.named = arguments, named
        self.running: Items | None = None

    def advance(self) -> Any:
        if self.running is None:
            self.running = type(self).produce(*self.arguments, **self.named)
            self.arguments, self.named = (), {}
        return next(self.running, MISSING)

    def native(self) -> Any:
        if self.running is None:
            return self.stands_for(*self.arguments, **self.named)
        return self.running


def tool(native: Any) -> Callable[[Callable[..., Items]], type[Tool]]:
    def declare(produce: Callable[..., Items]) -> type[Tool]:
        parts = {"__slots__": (), "__module__": __name__, "stands_for": native, "produce": produce}
        return type(native.__name__, (Tool,), parts)

    return declare


@tool(itertools.accumulate)
def accumulating(items: Any, function: Any, *, initial: Any) -> Items:
    total = MISSING if initial is None else initial
    if total is not MISSING:
        yield total
    for item in items:
        if total is MISSING:
            total = item
        else:
            total = total + item if function is None else function(total, item)
        yield total


@twin_of(itertools.accumulate)
def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    return accumulating(iter(iterable), func, initial=initial)


@tool(itertools.pairwise)
def pairing(items: Any) -> Items:
    previous = next(items, MISSING)
    if previous is not MISSING:
        for item in items:
            yield previous, item
            previous = item


@twin_of(itertools.pairwise)
def pairwise(iterable: Any, /) -> Any:
    return pairing(iter(iterable))


@tool(itertools.islice)
def slicing(items: Any, start: int, stop: int | None, step: int) -> Items:
    position, wanted = 0, start
    while position < start or stop is None or position < stop:
        item = next(items, MISSING)
        if item is MISSING:
            return
        if position == wanted and (stop is None or position < stop):
            wanted += step
            yield item
        position += 1


@twin_of(itertools.islice)
def islice(iterable: Any, first: Any, /, *others: Any) -> Any:
    bounds = (first, *others)
    usual = [bound is None or (type(bound) is int and 0 <= bound < 1 << 31) for bound in bounds]
    if len(bounds) > 3 or not all(usual) or bounds[2:] == (0,):
        return natively(itertools.islice, iterable, *bounds)
    start, stop, step = (*bounds, None)[:3] if others else (0, first, 1)
    return slicing(iter(iterable), start or 0, stop, step or 1)


@tool(itertools.zip_longest)
def zipping(*iterators: Any, fillvalue: Any) -> Items:
    live, count = list(iterators), len(iterators)
    while count:
        row = []
        for position in range(len(live)):
            item = MISSING if live[position] is None else next(live[position], MISSING)
            if item is MISSING and live[position] is not None:
                live[position], count = None, count - 1
                if not count:
                    return
            row.append(fillvalue if item is MISSING else item)
        yield tuple(row)


@twin_of(itertools.zip_longest)
def zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    return zipping(*[iter(iterable) for iterable in iterables], fillvalue=fillvalue)


@tool(itertools.product)
def multiplying(*pools: tuple[Any, ...]) -> Items:
    if not pools:
        yield ()
    else:
        for head in multiplying.produce(*pools[:-1]):
            for item in pools[-1]:
                yield (*head, item)


@twin_of(itertools.product)
def product(*iterables: Any, repeat: Any = 1) -> Any:
    if type(repeat) is not int or repeat < 1:
        return natively(itertools.product, *iterables, repeat=repeat)
    return multiplying(*[tuple(iterable) for iterable in iterables] * repeat)


@tool(itertools.combinations)
def combining(pool: tuple[Any, ...], count: int) -> Items:
    if not count:
        yield ()
    else:
        for position in range(len(pool) - count + 1):
            for rest in combining.produce(pool[position + 1 :], count - 1):
                yield (pool[position], *rest)


@twin_of(itertools.combinations)
def combinations(iterable: Any, r: Any) -> Any:
    if type(r) is not int or r < 0:
        return natively(itertools.combinations, iterable, r)
    return combining(tuple(iterable), r)


@tool(itertools.compress)
def selecting(items: Any, selectors: Any) -> Items:
    for item, selected in zip(items, selectors):
        if selected:
            yield item


@twin_of(itertools.compress)
def compress(data: Any, selectors: Any) -> Any:
    return selecting(iter(data), iter(selectors))


@tool(itertools.cycle)
def cycling(items: Any) -> Items:
    saved = []
    for item in items:
        saved.append(item)
        yield item
    while saved:
        for item in saved:
            yield item


@twin_of(itertools.cycle)
def cycle(iterable: Any, /) -> Any:
    return cycling(iter(iterable))


def _calling(native: Any) -> Callable[[Callable[..., Items]], None]:
    """A tool of a function and an iterable."""

    def declare(produce: Callable[..., Items]) -> None:
        cls = tool(native)(produce)
        twin_of(native)(lambda function, iterable, /: cls(function, iter(iterable)))

    return declare


@_calling(itertools.starmap)
def star_mapping(function: Any, items: Any) -> Items:
    for item in items:
        yield function(*tuple(item))


@_calling(itertools.takewhile)
def taking(test: Any, items: Any) -> Items:
    for item in items:
        if not test(item):
            return
        yield item


@_calling(itertools.dropwhile)
def dropping(test: Any, items: Any) -> Items:
    started = False
    for item in items:
        started = started or not test(item)
        if started:
            yield item


@_calling(itertools.filterfalse)
def rejecting(test: Any, items: Any) -> Items:
    for item in items:
        if not (item if test is None else test(item)):
            yield item


class Count(Iterator):
    __slots__ = ("following", "step")
    stands_for = itertools.count

    def __init__(self, start: int, step: int) -> None:
        self.following, self.step = start, step

    def advance(self) -> Any:
        self.following += self.step
        return self.following - self.step

    def native(self) -> Any:
        return itertools.count(self.following, self.step)


@twin_of(itertools.count)
def count(start: Any = 0, step: Any = 1) -> Any:
    if type(start) is int and type(step) is int:
        return Count(start, step)
    return natively(itertools.count, start, step)


class Repeat(Iterator):
    __slots__ = ("item", "remaining")
    stands_for = itertools.repeat

    def __init__(self, item: Any, times: int | None) -> None:
        self.item, self.remaining = item, times

    def advance(self) -> Any:
        if self.remaining is not None:
            if self.remaining <= 0:
                return MISSING
            self.remaining -= 1
        return self.item

    def native(self) -> Any:
        if self.remaining is None:
            return itertools.repeat(self.item)
        return itertools.repeat(self.item, self.remaining)


@twin_of(itertools.repeat)
def repeat(object: Any, times: Any = MISSING) -> Any:
    return Repeat(object, None if times is MISSING else operator.index(times))


class _Lookahead:
    """What `groupby` shares with its groups: the item that was read last, and its key."""

    __slots__ = ("group", "item", "item_key", "items", "key")

    def __init__(self, items: Any, key: Any) -> None:
        self.items, self.key = items, key
        self.item = self.item_key = MISSING
        self.group = 0

    def read(self) -> bool:
        item = next(self.items, MISSING)
        if item is not MISSING:
            self.item, self.item_key = item, item if self.key is None else self.key(item)
        return item is not MISSING

    def has_key(self, key: Any) -> bool:
        return bool(key is self.item_key or key == self.item_key)


def _group(source: _Lookahead, number: int, key: Any) -> Items:
    while source.group == number and (source.item is not MISSING or source.read()):
        if not source.has_key(key):
            return
        item, source.item = source.item, MISSING
        yield item


@tool(itertools.groupby)
def grouping(items: Any, key: Any) -> Items:
    source, current = _Lookahead(items, key), MISSING
    while True:
        source.group += 1
        while source.item is MISSING or (current is not MISSING and source.has_key(current)):
            if not source.read():
                return
        current = source.item_key
        yield current, _group(source, source.group, current)


@twin_of(itertools.groupby)
def groupby(iterable: Any, key: Any = None) -> Any:
    return grouping(iter(iterable), key)


def getter_arguments(getter: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What an `itemgetter`, an `attrgetter` or a `methodcaller` was made from."""
    make, arguments = getter.__reduce__()
    return (*getattr(make, "args", ()), *arguments), getattr(make, "keywords", {})


def _attribute_path(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


@twin_of(operator.itemgetter.__call__, operator.attrgetter.__call__)
def get_parts(getter: Any, owner: Any, /) -> Any:
    fetch: Any = operator.getitem if type(getter) is operator.itemgetter else _attribute_path
    parts = [fetch(owner, key) for key in getter_arguments(getter)[0]]
    return parts[0] if len(parts) == 1 else tuple(parts)


@twin_of(operator.methodcaller.__call__)
def call_method(caller: Any, owner: Any, /) -> Any:
    (name, *arguments), named = getter_arguments(caller)
    return getattr(owner, name)(*arguments, **named)
