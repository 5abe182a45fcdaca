"""Natives that libraries reach on every call, which must not cut a segment."""

import collections
import contextvars
import functools
import threading

import pytest
import torch
from checking import assert_same

import emberjit


def cached_history(jit, **settings):
    """Calls that hit, miss and evict, and all that can be seen of the cache after each."""
    computed = []

    @functools.lru_cache(**settings)
    def scale(number, *, shift=0):
        computed.append(number)
        return len(computed) + number + shift

    step = jit(lambda x, n: x * scale(n) + scale(1, shift=2) + scale(2.0))
    seen = []
    for n in [1, 1, 1, 2, 2, 3, 4, 1, 3, 3, 2, True, 1, 5, 5, None, 5, 5]:
        if n is None:
            scale.cache_clear()
        else:
            seen.append((step(torch.ones(2), n), scale.cache_info(), list(computed)))
    return seen, step


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [0, 3, 4, None])
def test_lru_cache_keeps_its_counts_and_order(maxsize, typed):
    expected, _ = cached_history(lambda function: function, maxsize=maxsize, typed=typed)
    actual, step = cached_history(emberjit.jit(strict=True), maxsize=maxsize, typed=typed)
    assert_same(expected, actual)
    assert emberjit.stats(step).replayed


def test_lru_cache_hit_is_no_cut(check):
    class Table:
        @functools.cache  # noqa: B019
        def positions(self, shape, dtype):
            return torch.arange(shape[0], dtype=dtype)

    table = Table()
    table.positions((3,), torch.float32)
    check(lambda x: x + table.positions(x.shape, x.dtype), torch.ones(3), recordings=1, cuts=0)
    assert Table.positions.cache_info().hits == 4


def test_context_variable_is_reset_after_a_cut(check):
    variable = contextvars.ContextVar("variable", default="unset")

    def step(x):
        token = variable.set("inside")
        try:
            x = x + 1 if x.sum() > 0 else x
            inside = variable.get()
        finally:
            variable.reset(token)
        return x, inside, variable.get(), type(token).__name__

    check(step, torch.ones(2), cuts=1, watch=variable.get)


def test_tokens_are_reset_in_any_order_but_only_once(check):
    variable = contextvars.ContextVar("variable", default=0)

    def step(x):
        outermost, outer = variable.set(1), variable.set(2)
        seen = [bool(x.sum() > 0) and variable.get()]
        inner = variable.set(3)
        for token in (outer, inner, outer, outermost):
            try:
                variable.reset(token)
            except RuntimeError:
                seen.append("used")
            seen.append(variable.get())
        return seen

    check(step, torch.ones(2), watch=variable.get)


def test_thread_local_is_no_cut_and_each_thread_has_its_own():
    class State(threading.local):
        depth = 0

    state, seen = State(), []

    @emberjit.jit(strict=True)
    def step(x):
        state.depth += 1
        return x * state.depth + getattr(state, "offset", 0), "offset" in state.__dict__

    def run():
        seen.extend(step(torch.ones(()))[0].item() for _ in range(3))

    run()
    state.offset = 10
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    run()
    assert seen == [1, 2, 3, 1, 2, 3, 14, 15, 16]
    assert emberjit.stats(step).replayed and not emberjit.stats(step).cuts


def window_history(jit, maxlen, program):
    window = collections.deque(maxlen=maxlen)
    step, seen = jit(program), []
    for call in range(40):
        try:
            seen.append((step(window, torch.full((2,), float(call))), list(window)))
        except (IndexError, RuntimeError, ZeroDivisionError) as error:
            seen.append(error)
    return seen, step


def average(window, x):
    window.append(x * 2)
    return sum(window) / len(window), window[-1], window.maxlen


def previous_then_append(window, x):
    oldest = window[0] if window else None
    window.append(x)
    window.append(x + 1)
    return oldest, window[-2]


def append_while_iterating(window, x):
    window.append(x)
    for item in window:
        window.append(item + 1)


def cut_while_iterating(window, x):
    window.append(x)
    return [item for item in window if item.sum() > 4]


@pytest.mark.parametrize("maxlen", [0, 1, 3, None])
@pytest.mark.parametrize(
    "program", [average, previous_then_append, append_while_iterating, cut_while_iterating]
)
def test_deque_as_a_sliding_window(program, maxlen):
    expected, _ = window_history(lambda function: function, maxlen, program)
    actual, step = window_history(emberjit.jit(strict=True), maxlen, program)
    assert_same(expected, actual)
    assert emberjit.stats(step).replayed > 20


def test_full_deque_is_no_cut(check):
    check(average, collections.deque([torch.ones(2), torch.zeros(2)], 2), torch.ones(2), cuts=0)
