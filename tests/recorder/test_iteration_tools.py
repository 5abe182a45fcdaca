"""The twins of `itertools` and of `operator`'s getters."""

import collections
import itertools
import operator

import pytest

from emberjit import jit, stats

ITEMS = [3, 1, 1, 4, 0, 5, 9]


@pytest.mark.parametrize(
    "make",
    [
        lambda s: itertools.accumulate(s),
        lambda s: itertools.accumulate(s, lambda a, b: a * 2 - b, initial=7),
        lambda s: itertools.pairwise(s),
        lambda s: itertools.islice(s, 3),
        lambda s: itertools.islice(s, 4, 2),
        lambda s: itertools.islice(s, 1, 5, 3),
        lambda s: itertools.islice(s, 2, None),
        lambda s: itertools.zip_longest("ab", s, fillvalue=-1),
        lambda s: itertools.product(s, "ab", repeat=2),
        lambda s: itertools.combinations(s, 3),
        lambda s: itertools.cycle(s),
        lambda s: itertools.starmap(pow, itertools.pairwise(s)),
        lambda s: itertools.takewhile(lambda n: n, s),
        lambda s: itertools.dropwhile(lambda n: n, s),
        lambda s: itertools.filterfalse(None, s),
        lambda s: zip(itertools.count(5, -2), itertools.repeat("x", 3), s),
        lambda s: ((key, list(run)) for key, run in itertools.groupby(s, lambda n: n % 2)),
        lambda s: (key for key, _ in itertools.groupby(s)),
        lambda s: itertools.chain.from_iterable([n] * 2 for n in s),
    ],
)
def test_a_tool_gives_and_consumes_what_the_native_one_does(check, make):
    def program(items):
        source = iter(items)
        return [item for _, item in zip(range(10), make(source))], list(source)

    check(program, ITEMS, cuts=0)


def test_a_tool_that_escapes_goes_on():
    @jit(strict=True)
    def program(items):
        fresh, started = itertools.accumulate(items), itertools.accumulate(items)
        return fresh, next(started), started

    for _ in range(2):
        fresh, first, started = program(ITEMS)
    assert stats(program).replayed == 1
    assert type(fresh) is itertools.accumulate
    assert [first, *started] == list(fresh) == list(itertools.accumulate(ITEMS))


def test_getters_run_the_programs_code_inline(check):
    getters = operator.itemgetter(0, -1), operator.attrgetter("__class__.__name__")
    caller = operator.methodcaller("count", 1)
    check(lambda items: [getter(items) for getter in (*getters, caller)], ITEMS, cuts=0)


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
@pytest.mark.parametrize("keys", ["a", "ab"])
def test_a_dict_that_shrinks_under_a_loop(check, cls, keys):
    check(lambda table: [table.pop(key) for key in table], cls.fromkeys(keys, 1))


def test_iterators_and_whole_slices_are_what_they_are_in_python(check):
    def program(items):
        pair, table = tuple(items[:2]), collections.OrderedDict(a=1)
        sources = items, pair, "ab", range(2), table, table.items(), reversed(items)
        return [type(iter(source)).__name__ for source in sources], pair[:] is pair

    check(program, ITEMS)
