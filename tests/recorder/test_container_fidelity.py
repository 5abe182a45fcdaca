"""Views, sets and keys behave as CPython's own do."""

import collections
import enum
import types
import weakref

import pytest
from checking import agree

import emberjit


def test_views_compare_reverse_and_print(check):
    def function(one, other):
        compared = one.keys() == other.keys(), one.items() != other.items(), one.keys() == {"a"}
        return compared, list(reversed(one.items())), str(one.keys()), f"{one.values()}"

    check(function, {"a": 1}, {"a": 1})


def test_set_keeps_its_order_across_a_cut(check):
    def function():
        members = {8, 0, 16, 3}
        members.add(24)
        members.discard(0)
        print(end="")
        return list(members)

    check(function)


def test_key_that_only_equals_a_string():
    colour = enum.StrEnum("Colour", ["red"]).red
    first_key = emberjit.jit(lambda table: next(iter(table)), strict=True)
    assert [type(first_key({key: 0})) for key in ("red", "red", colour)][-1] is type(colour)


def test_class_of_keys_gains_equality():
    class Key:
        pass

    count = emberjit.jit(lambda one, other: len({one: 1, other: 2}), strict=True)
    assert [count(Key(), Key()) for _ in range(2)] == [2, 2]
    Key.__eq__, Key.__hash__ = lambda *_: True, lambda _: 0
    assert count(Key(), Key()) == 1


def test_finalizer_of_a_replaced_attribute_runs_at_once(check):
    class Resource:
        def __init__(self, log):
            self.log = log

        def __del__(self):
            self.log.append("closed")

    def function(owner, log):
        owner.resource = Resource(log)
        owner.resource = None
        return len(log)

    check(function, types.SimpleNamespace(), [])


def test_list_asks_for_the_length_and_deque_does_not(check):
    class Logged:
        def __init__(self):
            self.log = []

        def __iter__(self):
            self.log.append("iter")
            return iter("ab")

        def __len__(self):
            self.log.append("len")
            return 2

    def function():
        source = Logged()
        return list(source), [*source], collections.deque(source), "".join(source), source.log

    check(function)


def test_weak_callback_runs_when_the_variable_is_deleted(check):
    class Target:
        pass

    def function(log):
        target = Target()
        weakref.finalize(target, log.append, "gone")
        del target
        log.append("after")

    check(function, [])


@pytest.mark.parametrize("keys", [[], ["b"], ["a"], ["a", "b"]])
def test_listed_dict_turns_out_to_be_the_written_one(keys):
    def function(written, listed):
        written["c"] = written["a"] + 1
        return list(listed)

    def make(is_shared):
        listed = dict.fromkeys(keys, 1)
        return listed if is_shared else {"a": 1}, listed

    assert agree(function, make, [False, False, True, True]).replayed >= 1
