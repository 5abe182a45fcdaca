"""What the recorder decides without a twin, or without comparing keys, is what Python decides."""

import pytest
import torch

from emberjit import jit, stats


class Thing:
    pass


def agree(function, *calls, cuts=0):
    jitted = jit(function, strict=True)
    for make_args in calls:
        for _ in range(3):
            before = stats(jitted).replayed
            assert jitted(*make_args()) == function(*make_args())
        assert stats(jitted).replayed > before
    assert cuts in (None, stats(jitted).cuts)


def test_many_ids_as_keys_need_no_cut_and_notice_a_repeated_object():
    def number(things, other):
        table = {}
        for thing in things:
            table.setdefault(id(thing), len(table))
        return [table[id(thing)] for thing in things], id(other) in table

    things = [Thing() for _ in range(40)]
    repeated = [*things[:39], things[3]]
    cases = (things, Thing()), (repeated, Thing()), (things, things[7]), (things, Thing())
    agree(number, *(lambda case=case: case for case in cases))


def test_an_id_is_found_under_the_same_plain_number():
    def find(thing, number):
        return number in {id(thing): 1}, id(thing) in {number: 1}

    things = [Thing() for _ in range(3)]
    agree(find, *(lambda t=t, n=n: (t, id(n)) for t in things[:2] for n in things))


def test_a_cleared_set_forgets_its_members_also_under_another_name():
    def refill(members, other):
        members.clear()
        members.add(3)
        return 1 in members, list(members), 1 in other, members

    agree(refill, lambda: ({1, 2}, {1}), lambda: [{1, 2}] * 2)


def test_zip_and_enumerate_over_one_iterator_and_a_growing_list():
    def pairs(items):
        shared, seen = iter(items), []
        for number, item in enumerate(items, 5):
            if item == 1:
                items.append(9)
            seen.append((number, item))
        return list(zip(shared, shared)), list(zip(items, "ab")), list(zip(items, (7,))), seen

    agree(pairs, lambda: ([1, 2, 3],))


def test_hasattr_follows_instances_slots_and_getters():
    class Partial:
        __slots__ = ("__dict__", "slot")
        broken = property(lambda self: self.absent)

    def ask(thing):
        return [hasattr(thing, name) for name in ("slot", "broken", "absent")]

    full = Partial()
    full.slot = full.absent = 1
    agree(ask, lambda: (Partial(),), lambda: (full,))


def test_an_init_that_returns_something_is_refused():
    class Returning:
        def __init__(self, result):
            return result or None

    jitted = jit(lambda result: type(Returning(result)), strict=True)
    for _ in range(3):
        assert jitted(0) is Returning
        with pytest.raises(TypeError, match="should return None"):
            jitted(1)


def test_a_cut_or_an_error_inside_init_and_setattr(check):
    class Checked:
        def __init__(self, x):
            self.x = x
            if x.sum() < 0:
                raise ValueError("negative")

        def __setattr__(self, name, value):
            object.__setattr__(self, name, value * 2 if value.sum() > 0 else value)
            return "ignored"

    def make(x):
        try:
            return [1, Checked(x).x, 2]
        except ValueError as error:
            return str(error)

    check(make, torch.ones(2))
    check(make, -torch.ones(2))
