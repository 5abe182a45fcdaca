"""The items of lists and tuples."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from emberjit.ir.nodes import Operand, hint_of
from emberjit.recorder.reasons import LIMITS, Unmodelled
from emberjit.recorder.restless import has_restless_length
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value, new_object


class Items:
    """`known` is None while only single items were read: a log that grows needs no guard.

    Until then, `appended` has what the segment added at the end.
    """

    __slots__ = ("appended", "base", "inspected", "known", "read", "source")

    def __init__(self, known: list[Value] | None, source: Value | None = None) -> None:
        self.known = known
        self.source = source
        if source is not None:
            self.base: type = list if issubclass(source.cls, list) else tuple
            self.appended: list[Value] = []
            self.read: dict[int, Value] = {}
            self.inspected = False

    def parts(self) -> list[Value]:
        return self.known or []

    def length(self, tracer: Tracer) -> Value:
        if self.known is not None:
            return Value(len(self.known))
        return tracer.size(tracer.scalar(self._entry_length(tracer)) + len(self.appended))

    def is_restless(self, tracer: Tracer, *, counted: bool = True) -> bool:
        source = self.source
        if self.known is not None or source is None or source.late:
            return False
        if source.fixed and self.base is tuple:
            return False
        length = vars(self.base)["__len__"](source.real)
        return has_restless_length(tracer, source, length, counted=counted)

    def all(self, tracer: Tracer, *, always: bool = False) -> list[Value]:
        """`always` is for where a native call would run the program's own code."""
        if self.known is None:
            if not always and self.is_restless(tracer, counted=self.base is list):
                raise Unmodelled
            length = self._entry_length(tracer)
            if length.real > LIMITS.container_items:
                raise Unmodelled
            if length.late:
                tracer.trace.guard(operator.eq, length.node, length.real)
            else:
                tracer.fix(length)
            known = [self._entry_item(tracer, i, required=False) for i in range(length.real)]
            self.known = known + self.appended
        return self.known

    def item(self, tracer: Tracer, index: Value) -> Value:
        """The item at an int; an index out of range is left to the native call."""
        position = tracer.scalar(index)
        if self.known is None and not self.appended:
            return self._entry_item(tracer, position, required=True)
        if self.source is not None and self.base is tuple and type(position) is not int:
            return self._entry_item(tracer, position, required=True)
        known = self.known
        if known is None:
            known = self.appended
            if _is_negative(tracer, position):
                entry = offset = position + len(known)
            else:
                entry, offset = position, position - tracer.scalar(self._entry_length(tracer))
            if _is_negative(tracer, offset):
                return self._entry_item(tracer, entry, required=True)
            index = tracer.size(offset)
        position = tracer.fix(index)
        if not -len(known) <= position < len(known):
            raise Unmodelled
        return known[position]

    def extend(self, values: Iterable[Value]) -> None:
        (self.appended if self.known is None else self.known).extend(values)

    def _entry_length(self, tracer: Tracer) -> Value:
        source = self.source
        assert source is not None
        self.inspected = True
        measure = len if source.cls is self.base else vars(self.base)["__len__"]
        if source.fixed and self.base is tuple:
            return Value(measure(source.real))
        return tracer.load(measure(source.real), measure, source.operand)

    def _entry_item(self, tracer: Tracer, position: Operand, *, required: bool) -> Value:
        source = self.source
        assert source is not None
        self.inspected = True
        constant = type(position) is int
        if constant and position in self.read:
            return self.read[position]
        fetch = operator.getitem if source.cls is self.base else vars(self.base)["__getitem__"]
        try:
            real = fetch(source.real, hint_of(position))
        except IndexError:
            raise Unmodelled from None
        if constant and source.fixed and self.base is tuple:
            value = Value(real)
        else:
            value = tracer.load(real, fetch, source.operand, position, required=required)
        if constant:
            self.read[position] = value
        return value


def _is_negative(tracer: Tracer, size: Operand) -> bool:
    if type(size) is int:
        return size < 0
    return tracer.decide(Value(size.hint < 0, tracer.trace.step(operator.lt, (size, 0))))


def items_of(tracer: Tracer, value: Value) -> Items:
    if not issubclass(value.cls, (list, tuple)):
        raise Unmodelled
    shadow = value.shadow or tracer.shadow(value)
    if shadow.content is None:
        shadow.content = Items(None, shadow.source)
    content: Items = shadow.content
    return content


def all_items(tracer: Tracer, value: Value) -> list[Value]:
    return items_of(tracer, value).all(tracer)


def new_tuple(items: Iterable[Value], cls: type = tuple) -> Value:
    return new_object(cls, Items(list(items)))


def new_list(items: Iterable[Value]) -> Value:
    return new_object(list, Items(list(items)))
