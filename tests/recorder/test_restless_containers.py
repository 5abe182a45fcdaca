"""Containers that grow or shrink on every call, and loops whose counts change, settle."""

import types

import pytest
import torch
from checking import assert_same

import emberjit


def run_both(make, calls=12):
    """`make` gives a function with state of its own, which is called with 0, 1, 2 and so on."""
    eager, jitted = make(), emberjit.jit(make(), strict=True)
    for step in range(calls):
        before = emberjit.stats(jitted).replayed
        assert_same(eager(step), jitted(step))
    assert emberjit.stats(jitted).replayed > before, emberjit.explain(jitted)


@pytest.mark.parametrize(
    "use",
    [
        lambda history, step: torch.tensor(history),
        lambda history, step: sum(history[-3:]),
        lambda history, step: max(history),
        lambda history, step: (history[0], history[step], history[-1], history[step - 1]),
        lambda history, step: (list(history), [*history, 1], 3.0 in history, sorted(history)),
        lambda history, step: (history.insert(0, 1.0), history.pop()),
        lambda history, step: (lambda *items: len(items))(*history[:2]),
    ],
)
def test_list_that_grows(use):
    def make():
        history = []

        def function(step):
            history.append(step * 0.5)
            return use(history, step)

        return function

    run_both(make)


def test_tuple_dict_and_set_that_grow():
    def make():
        state = types.SimpleNamespace(items=(), table={}, seen=set())

        def function(step):
            state.items += (step,)
            state.table[f"step {step}"] = step
            state.seen.add(step)
            return len(state.items), dict(state.table), sorted(state.seen)

        return function

    run_both(make, calls=16)


def test_index_that_moves_on():
    def make():
        ring = [None] * 20

        def function(step):
            ring[step] = step * 2
            return ring[step - 1], [0.5, 1.5, *range(20)][step], [0] * step

        return function

    run_both(make)


def test_while_loop_with_a_changing_count():
    def function(count):
        total = 0.0
        while count > 0:
            total, count = total * 0.5 + 1, count - 1
        return total

    run_both(lambda: function, calls=10)


def test_constant_key_among_many_changing_ones():
    def function(first):
        return {first + offset: offset for offset in range(17)}.get(30)

    jitted = emberjit.jit(function, strict=True)
    assert [jitted(first) for first in (0, 1, 2, 3, 20)] == [None] * 4 + [10]
