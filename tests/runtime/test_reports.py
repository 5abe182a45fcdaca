"""`stats` and `explain`."""

import dataclasses
import types

import pytest
import torch

from emberjit import explain, jit, stats

X = torch.linspace(-1, 1, 40)


def test_stats_is_a_snapshot_of_the_counts():
    @jit
    def apply(x):
        y = x.sin() * 2 + 1
        print(end="")
        return y.cos() - y

    apply(X)
    first = stats(apply)
    apply(X), apply(X)
    counts = dataclasses.asdict(stats(apply))
    assert counts.pop("compile_seconds") > first.compile_seconds > 0
    expected = {"calls": 3, "replayed": 2, "misses": 0, "recordings": 2, "segments": 2}
    assert counts == expected | {"cuts": 1, "fallbacks": 0, "kernels": 2}
    assert (first.calls, first.kernels) == (1, 0)


def test_explain_shows_kernels_and_cuts_with_their_lines():
    @jit
    def apply(x):
        y = x.sin() * 2 + 1
        if y.sum() > 0:
            print(end="")
        return y

    apply(X), apply(X)
    text = str(explain(apply))
    for words in ("kernel sin_mul", "y = x.sin() * 2 + 1", "computed from tensor data"):
        assert words in text
    assert "if y.sum() > 0:" in text and "a native call of print" in text and __file__ in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda o: setattr(o, "scale", 3), "options.scale == 2 no longer holds: it is now 3"),
        (lambda o: setattr(o, "scale", 2.5), "it is now float"),
        (lambda o: setattr(o, "bias", X.double()), "dtype torch.float32, and now torch.float64"),
        (lambda o: setattr(o, "bias", X[:1]), "options.bias had shape [40], and now [1]"),
        (lambda o: setattr(o, "extra", 1), "'extra' not in options.__dict__"),
        (lambda o: torch.set_grad_enabled(False), "grad mode"),
    ],
)
def test_explain_names_the_guard_behind_a_new_recording(change, words):
    options = types.SimpleNamespace(scale=2, bias=X + 1)
    apply = jit(lambda x, options: x * options.scale + options.bias + hasattr(options, "extra"))
    with torch.enable_grad():
        apply(X, options)
        change(options)
        apply(X, options)
    assert words in str(explain(apply))
