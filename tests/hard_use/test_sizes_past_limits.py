"""Very long loops, lists and recursions: right, named, and not recorded again on later calls."""

import os
import random
import sys

import pytest
import torch

from emberjit import explain, jit, stats
from emberjit.recorder.reasons import LIMITS, Fallback

X = torch.ones(4)
IN_FULL = bool(os.environ.get("ENDURANCE"))


def arithmetic(x, trips):
    total = 0
    for trip in range(trips):
        total += trip * trip % 7
    return x + total


def after_a_cut(x, trips):
    print(end="")
    trip = 0
    while trip < 1_000_000:
        trip += 1
    return x + trip


def generated(x, trips):
    return x + sum(trip % 3 for trip in range(trips))


def with_native_calls(x, trips):
    chance = random.Random(0)
    return x + sum([chance.random() for _ in range(trips)])


def settles(function, args, reason):
    """Once it has given up, a call records nothing, and is no more than a few segments."""
    jitted, expected = jit(function), function(*args)
    for _ in range(5):
        before = stats(jitted).recordings
        assert torch.equal(jitted(*args), expected)
    assert stats(jitted).recordings == before and reason.value in str(explain(jitted))
    calls = []
    sys.setprofile(lambda frame, *_: calls.append("emberjit" in frame.f_globals["__name__"]))
    try:
        jitted(*(min(arg, 30_000) if type(arg) is int else arg for arg in args))
    finally:
        sys.setprofile(None)
    assert sum(calls) < 20_000


@pytest.mark.parametrize("function", [arithmetic, after_a_cut, generated, with_native_calls])
def test_a_million_trips_without_tensors(function):
    settles(
        function,
        (X, 1_000_000 if IN_FULL or function is arithmetic else 100_000),
        Fallback.NO_TENSORS,
    )


def test_a_long_loop_with_tensors_is_a_loop_of_segments(monkeypatch):
    def decay(x):
        for _ in range(20_000):
            x = x * 0.999 + 1
        return x

    monkeypatch.setattr(LIMITS, "calls_per_segment", 300)
    jitted = jit(decay, strict=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(X), decay(X))
    assert stats(jitted).replayed and stats(jitted).segments < 6


def summed(tensors):
    total = 0
    for tensor in tensors:
        total = total + tensor
    return total


def test_a_list_of_100_000_tensors(monkeypatch):
    tensors = list(torch.arange(100_000.0).remainder(3).unbind())
    joined = jit(lambda tensors: torch.stack(tensors).sum() * 2, strict=True)
    for _ in range(2):
        assert joined(tensors) == 199_998
    assert stats(joined).replayed == 1
    monkeypatch.setattr(LIMITS, "inputs_per_segment", 1000)
    settles(summed, (tensors,), Fallback.INPUTS)


def descend(x, levels):
    return x if levels == 0 else descend(x + 1, levels - 1) * 1


def test_deep_recursion():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20_000)
    try:
        settles(lambda x: descend(x, 5000), (X,), Fallback.DEPTH)
    finally:
        sys.setrecursionlimit(limit)
    jitted = jit(descend)
    for _ in range(3):
        with pytest.raises(RecursionError):
            jitted(X, -1)
    assert torch.equal(jitted(X, 3), X + 3)


@pytest.mark.skipif(not IN_FULL, reason="needs 7 GB of memory: `make test-endurance` runs it")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    def program(x):
        y = x * 2 + 1
        return y[-2:].clone(), y.view(-1, 8).amax(0), y.amin()

    jitted = jit(program, strict=True)
    for size in (1 << 20, 1 << 21):
        jitted(torch.zeros(size, dtype=torch.int8))
    x = torch.zeros(2**31 + 2**20, dtype=torch.int8)
    x[-1], x[2**31 + 8] = 20, -7
    last, columns, least = jitted(x)
    assert (last.tolist(), columns.tolist(), least) == ([1, 41], [1] * 7 + [41], -13)
    assert stats(jitted).replayed == 1 and stats(jitted).kernels
