"""Natives that call the program's own Python have it inlined."""

import bisect
import collections
import copy
import functools
import heapq
import io
import itertools
import math
import random
import sys

import pytest


class Number:
    def __init__(self, value):
        self.value = value

    def __lt__(self, other):
        return self.value // 2 < other.value // 2

    def __eq__(self, other):
        return self.value == other.value

    def __repr__(self):
        return f"Number({self.value})é"

    def __index__(self):
        return self.value

    def __float__(self):
        return self.value + 0.5

    def __round__(self, digits=None):
        return self.value, digits

    def __floor__(self):
        return "floor"

    def __rdivmod__(self, other):
        return other, self.value

    def __pow__(self, other, modulus=None):
        return other, modulus

    def __getstate__(self):
        return {"value": self.value + 1}


def numbers(*values):
    return [Number(value) for value in values]


def stream():
    yield from (3, 1, 2, 1)


def written_lines():
    file = io.StringIO()
    file.writelines(f"{item}\n" for item in stream())
    return file.getvalue()


def drained_heap():
    heap = numbers(5, 0, 9, 4)
    heapq.heapify(heap)
    heapq.heappush(heap, Number(2))
    return [heapq.heappop(heap) for _ in range(5)]


TEMPLATE = "{} {name!r:>12} {rest[0].value:03}"
PROGRAMS = [
    lambda: sorted(numbers(5, 3, 0, 1, 4, 2, 9)),
    lambda: sorted(numbers(0, 1, 5, 4, 2, 3), reverse=True),
    lambda: sorted("abCd", key=functools.cmp_to_key(lambda a, b: ord(b) - ord(a))),
    drained_heap,
    written_lines,
    lambda: [0] * Number(2),
    lambda: bisect.bisect_left([1, 2, 2, 3], 4, key=lambda item: item * 2),
    lambda: heapq.nlargest(2, stream(), key=lambda item: -item),
    lambda: (repr([Number(1), (Number(2),), {"a": Number(3)}]), ascii(Number(1))),
    lambda: TEMPLATE.format(Number(1), name=Number(2), rest=numbers(3)),
    lambda: "%12s %d%%" % (Number(1), 2),  # noqa: UP031
    lambda: (round(Number(1)), round(Number(1), 2), math.floor(Number(1)), math.sqrt(Number(1))),
    lambda: (divmod(7, Number(2)), pow(Number(1), 2, 3), hex(Number(9)), [*range(Number(2))]),
    lambda: {"a": Number(1)} == {"a": Number(1)},
    lambda: (copy.copy(Number(1)), copy.deepcopy([Number(1)])),
    lambda: (frozenset(stream()), collections.deque(stream(), 2), collections.Counter(stream())),
    lambda: ({0}.union(stream()), math.fsum(stream()), bytes(stream())),
    lambda: list(itertools.compress(stream(), [1, 0, 1])),
    lambda: list(iter(functools.partial(next, stream()), 2)),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_none_of_the_programs_python_runs_natively(check, program):
    jitted, called = check(program, calls=6), []

    def watch(frame, event, argument):
        # Stubs have the program's file, but not its variables.
        if frame.f_code.co_filename == __file__ and frame.f_code.co_varnames != ("call",):
            called.extend([frame.f_code.co_name] * (event == "call"))

    sys.setprofile(watch)
    try:
        jitted()
    finally:
        sys.setprofile(None)
    assert not called


def test_list_that_its_item_shows_again(check):
    class Child:
        def __repr__(self):
            return f"Child of {self.siblings}"

    def function():
        child = Child()
        child.siblings = [child]
        return repr(child.siblings)

    check(function)


def test_random_choice_from_the_programs_sequence(check):
    class Deck:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index * 2

    check(lambda: random.Random(3).choice(Deck()))
