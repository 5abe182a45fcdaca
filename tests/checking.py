"""The one way to test a program: eagerly, recording and replaying, with the same observations."""

import copy

import torch
from conformance.harness import difference, snapshot

import emberjit


def observe(function, args, watch):
    torch.manual_seed(0)
    try:
        result = function(*args)
    except Exception as error:
        result = error
    return snapshot({"result": result, "args": args, "watched": watch(), "next": torch.rand(1)})


def assert_same(expected, actual):
    assert difference(snapshot(expected).tree, snapshot(actual).tree, exact=False) is None


def agree(function, make, calls):
    """Compare on the arguments that `make` gives for each of the calls, and return the counts."""
    jitted = emberjit.jit(function, strict=True)
    for call in calls:
        assert_same(*(observe(f, make(call), lambda: None) for f in (function, jitted)))
    return emberjit.stats(jitted)


def check(function, *args, calls=3, recordings=None, cuts=None, watch=lambda: None):
    """Call on copies of the arguments, and return the jitted function, whose last call replayed."""
    jitted = emberjit.jit(function, strict=True)
    expected = observe(function, copy.deepcopy(args), watch)
    for _ in range(calls):
        before = emberjit.stats(jitted).replayed
        assert_same(expected, observe(jitted, copy.deepcopy(args), watch))
    counts = emberjit.stats(jitted)
    assert counts.replayed > before, emberjit.explain(jitted)
    assert recordings in (None, counts.recordings), emberjit.explain(jitted)
    assert cuts in (None, counts.cuts), emberjit.explain(jitted)
    return jitted
