"""Limits and our own faults: eager's result with a named reason, or an error under `strict`."""

import sys
import warnings

import pytest
import torch

from emberjit import compiler, explain, jit, stats
from emberjit.recorder import recorder, recording
from emberjit.recorder.reasons import LIMITS
from emberjit.runtime import guards

X = torch.linspace(-1, 1, 40)


def spin(count):
    total = 0
    for number in range(count):
        total += number % 7
    return total


def spinning(x):
    with torch.no_grad():
        return x.sin() * spin(500)


def descend(x, depth):
    return x if not depth else descend(x + 1, depth - 1)


def test_long_python_runs_plainly_from_then_on(monkeypatch):
    monkeypatch.setattr(LIMITS, "instructions_without_tensors", 300)
    jitted = jit(spinning)
    for _ in range(4):
        torch.testing.assert_close(jitted(X), spinning(X))
    counts = stats(jitted)
    assert (counts.fallbacks, counts.replayed, counts.recordings) == (1, 0, 3)
    assert "no tensor operation" in str(explain(jitted)) and "for number in" in str(explain(jitted))


def test_strict_names_the_line_and_restores_modes(monkeypatch):
    monkeypatch.setattr(LIMITS, "instructions_without_tensors", 300)
    jitted = jit(spinning, strict=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"test_fallbacks\.py:\d+ in spin.*no tensor"):
            jitted(X)
        assert torch.is_grad_enabled()


def test_the_program_cannot_swallow_strict(monkeypatch):
    monkeypatch.setattr(LIMITS, "instructions_without_tensors", 300)

    @jit(strict=True)
    def forgiving():
        try:
            return spin(500)
        except Exception:
            return None

    with pytest.raises(RuntimeError, match="no tensor"):
        forgiving()


@pytest.mark.parametrize("after_a_cut", [False, True])
def test_a_site_that_never_settles(monkeypatch, after_a_cut):
    monkeypatch.setattr(LIMITS, "segments_per_site", 3)

    def apply(x, kind):
        if after_a_cut and x.sum() > 99:
            return None
        return x + kind().amount

    jitted, strict = jit(apply), jit(apply, strict=True)
    kinds = [type("Kind", (), {"amount": n}) for n in range(6)]
    for kind in kinds * 2:
        assert torch.equal(jitted(X, kind), X + kind.amount)
    assert (stats(jitted).fallbacks, stats(jitted).replayed) == (1, 3)
    with pytest.raises(RuntimeError, match=r"test_fallbacks\.py.*too many different recordings"):
        for kind in kinds:
            strict(X, kind)


def test_deep_recursion(monkeypatch):
    monkeypatch.setattr(LIMITS, "inlined_frames", 10)
    jitted = jit(descend)
    for _ in range(3):
        torch.testing.assert_close(jitted(X, 30), X + 30)
    assert (stats(jitted).fallbacks, stats(jitted).replayed) == (1, 0)
    with pytest.raises(RuntimeError, match="too deeply"):
        jit(descend, strict=True)(X, 30)


def test_a_long_loop_becomes_a_loop_of_segments(monkeypatch, check):
    monkeypatch.setattr(LIMITS, "calls_per_segment", 20)

    def iterate(x):
        for step in range(300):
            x = (x + step).tanh()
        return x

    assert stats(check(iterate, X)).segments <= 5


def broken(*args, **keywords):
    raise ZeroDivisionError("planted")


FAULTS = [
    (compiler, "plan"),
    (guards, "assemble_guards"),
    (recording, "guard_distinctness"),
    (recorder.Recorder, "truth"),
]


def logged(x, log):
    log.append(x.mul_(2).sum())
    return x.sin() + 1 if log else x


@pytest.mark.parametrize("place", FAULTS, ids=lambda place: place[1])
def test_our_fault_warns_once_and_gives_eagers_result(monkeypatch, place):
    monkeypatch.setattr(*place, broken)
    jitted = jit(logged)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            x, log = X.clone(), []
            torch.testing.assert_close(jitted(x, log), (X * 2).sin() + 1)
            assert torch.equal(x, X * 2) and len(log) == 1
    assert ["planted" in str(warning.message) for warning in caught] == [True]
    assert stats(jitted).fallbacks == 1


@pytest.mark.parametrize("place", FAULTS, ids=lambda place: place[1])
def test_our_fault_raises_under_strict(monkeypatch, place):
    monkeypatch.setattr(*place, broken)
    jitted = jit(logged, strict=True)
    with pytest.raises(RuntimeError, match="a fault in emberjit") as caught:
        for _ in range(2):
            jitted(X.clone(), [])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_function_that_looks_at_its_frame():
    def counting(x):
        return x + len(sys._getframe().f_locals)

    jitted = jit(counting)
    assert all(torch.equal(jitted(X), counting(X)) for _ in range(3))
    assert (stats(jitted).fallbacks, stats(jitted).replayed) == (1, 0)
    with pytest.raises(RuntimeError, match=r"test_fallbacks\.py:\d+ in counting.*looks at frames"):
        jit(counting, strict=True)(X)
