"""Each form of a `_foreach_` operation that is recorded as its loop gives what torch's does."""

import pytest
import torch
from checking import assert_same, observe

from emberjit import jit, stats
from emberjit.recorder.tensors.foreach import _FORMS, _ONLY_BY_KEYWORD


def tensors():
    edges = torch.tensor([0.0, -0.0, 1.5, -2.5, float("inf"), float("nan")])
    return [edges[torch.randperm(6)], torch.rand(2, 3, dtype=torch.float64), torch.rand(())]


MAKERS = {"T": tensors, "N": lambda: [0.5, 2, -1.5], "n": lambda: 2, "t": lambda: torch.rand(())}


def agree(function, make):
    jitted = jit(function, strict=True)
    for seed in range(2):
        seen = []
        for candidate in function, jitted:
            torch.manual_seed(seed)
            args = make()
            seen.append(
                (observe(candidate, args, lambda: None).tree, [x._version for x in args[0]])
            )
        assert_same(*seen)
    return jitted


@pytest.mark.parametrize("name", [name for name in _FORMS if len(_FORMS[name]) > 1] + ["zero"])
def test_every_form(name):
    natives = [getattr(torch, f"_foreach_{name}{suffix}", None) for suffix in ("", "_")]
    for form in map(str.split, _FORMS[name]):

        def apply(first, *others, form=form):
            named = {form[-1][2:]: others[-1]} if form and form[-1] in _ONLY_BY_KEYWORD else {}
            others = others[: len(others) - len(named)]
            return [native(first, *others, **named) for native in natives if native]

        jitted = agree(apply, lambda form=form: [tensors(), *(MAKERS[p[0]]() for p in form)])
        assert (stats(jitted).replayed, stats(jitted).cuts) == (1, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda xs: torch._foreach_add_(xs, xs[:2]),
        lambda xs: torch._foreach_mul_(xs, [1.0]),
        lambda xs: torch._foreach_addcmul(xs, xs, xs, torch.tensor(2.0)),
        lambda xs: torch._foreach_neg_([]),
        lambda xs: torch._foreach_add_(xs, xs[::-1]),
        lambda xs: torch._foreach_add(xs, xs, 2),
        lambda xs: torch._foreach_mul_(xs[::-1], xs[2]),
        lambda xs: torch._foreach_mul(xs, xs[1][0, 0]),
        lambda xs: torch._foreach_div_([x.long() for x in xs], 2),
    ],
)
def test_errors_and_unusual_forms(function):
    agree(function, lambda: [tensors()])
