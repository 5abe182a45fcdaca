"""What `jit` accepts, and what it keeps of it."""

import doctest
import functools
import importlib
import inspect
import os
import pickle
import subprocess
import sys
import traceback

import pytest
import torch

import emberjit
from emberjit import jit, stats

X = torch.linspace(-1, 1, 40)


@jit
def documented(x: torch.Tensor, /, scale: float = 2.0, *, shift=0) -> torch.Tensor:
    """Scale and shift."""
    return x * scale + shift


class Scaler:
    factor = 3

    def __call__(self, x):
        return x * self.factor + 1

    def method(self, x):
        return x * self.factor - 1

    @jit(strict=True)
    def decorated(self, x):
        return x * self.factor

    @jit
    @staticmethod
    def static(x):
        return x + 1

    @classmethod
    @jit
    def of_class(cls, x):
        return x * cls.factor


@pytest.mark.parametrize(
    "target",
    [
        lambda x: x.sin() * 2,
        Scaler(),
        Scaler().method,
        functools.partial(torch.clamp, min=0.0),
        functools.partial(lambda a, x: a - x, 2),
        torch.tanh,
        torch.Tensor.exp,
    ],
)
def test_every_kind_of_callable(check, target):
    check(target, X, recordings=1, cuts=0)


def test_methods_are_bound_as_usual():
    scaler = Scaler()
    for _ in range(3):
        assert torch.equal(scaler.decorated(X), X * 3)
        assert torch.equal(scaler.static(X), X + 1)
        assert torch.equal(Scaler.of_class(X), X * 3)
    assert [stats(f).replayed for f in (scaler.decorated, scaler.static, Scaler.of_class)] == [
        2
    ] * 3


def test_name_docstring_and_signature_are_kept():
    assert (documented.__name__, documented.__doc__) == ("documented", "Scale and shift.")
    assert inspect.signature(documented) == inspect.signature(documented.__wrapped__)
    assert inspect.signature(jit(Scaler())) == inspect.signature(Scaler())
    assert pickle.loads(pickle.dumps(documented)) is documented


def test_coroutine_functions_still_look_and_act_the_part():
    async def work(x):
        return x + 1

    jitted = jit(work)
    assert inspect.iscoroutinefunction(jitted)
    with pytest.raises(StopIteration) as stop:
        jitted(X).send(None)
    assert torch.equal(stop.value.value, X + 1)


def test_inner_jitted_function_is_inlined(check):
    inner = jit(lambda x: x.cos() + 1)
    outer = jit(lambda x: inner(x * 2) * 3)
    for _ in range(3):
        torch.testing.assert_close(outer(X), ((X * 2).cos() + 1) * 3)
    assert (stats(outer).segments, stats(outer).kernels, stats(inner).calls) == (1, 1, 0)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: jit(3), "can be called, not 3"),
        (lambda: jit(None), "not None"),
        (lambda: jit(torch.nn.ReLU), "not its class"),
        (lambda: jit(len, fullgraph=True), "fullgraph"),
        (lambda: jit(dynamic=True), "dynamic"),
        (lambda: jit(len, strict="yes"), "True or False"),
        (lambda: stats(len), "len is not jitted"),
        (lambda: emberjit.explain(torch.nn.ReLU()), "ReLU is not jitted"),
        (lambda: emberjit.disable(3), "can be called"),
    ],
)
def test_misuse_is_refused_at_once(attempt, words):
    with pytest.raises(TypeError, match=words):
        attempt()


def test_users_exception_arrives_unchanged_with_its_lines():
    error = KeyError("mine")

    def inner(x):
        if x.sum() < 100:
            raise error

    def outer(x):
        inner(x + 1)

    def lines(function):
        error.__traceback__ = None
        with pytest.raises(KeyError) as caught:
            function(X)
        assert caught.value is error
        entries = traceback.extract_tb(error.__traceback__)
        return [(entry.name, entry.lineno) for entry in entries if entry.filename == __file__]

    jitted = jit(outer, strict=True)
    assert [lines(jitted) for _ in range(3)] == [lines(outer)] * 3
    assert stats(jitted).replayed == 2


def test_disable_as_a_block_and_as_a_decorator():
    ran = []
    inner = jit(lambda x: x + 1)

    @emberjit.disable
    def plain(x):
        ran.append(sys._getframe().f_code is plain.__wrapped__.__code__)
        return inner(x)

    @jit(strict=True)
    def outer(x):
        with emberjit.disable():
            x = inner(x * 2)
        return plain(x) * 2

    around = jit(lambda x: plain(x * 2) - 1, strict=True)
    for _ in range(3):
        assert torch.equal(outer(X), (X * 2 + 1 + 1) * 2)
        assert torch.equal(around(X), X * 2 + 1 - 1)
    assert ran == [True] * 6
    assert (stats(inner).recordings, stats(around).replayed, stats(around).cuts) == (0, 2, 1)
    assert torch.equal(emberjit.disable()(inner)(X), X + 1)
    inner(X)
    assert stats(inner).recordings == 1


def test_environment_variable_disables_everything():
    program = (
        "import emberjit, torch; f = emberjit.jit(lambda x: x + 1)\n"
        "m, x = emberjit.jit(torch.nn.ReLU()), torch.ones(1)\n"
        "print(f(x).item(), m(x).item(), [emberjit.stats(g).recordings for g in (f, m)])"
    )
    environment = os.environ | {"EMBERJIT_DISABLE": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "2.0 1.0 [0, 0]\n"


def test_the_slow_parts_of_torch_are_never_imported():
    program = (
        "import sys, emberjit, torch\n"
        "m = emberjit.jit(torch.nn.LayerNorm(4).requires_grad_(False))\n"
        "[m(torch.ones(n, 4)) for n in (2, 3, 4)]; assert emberjit.stats(m).replayed\n"
        "print([n for n in ('torch._dynamo', 'torch._inductor', 'sympy') if n in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_reset_forgets_recordings(check):
    jitted = check(lambda x: x * 2 + 1, X)
    emberjit.reset()
    assert (stats(jitted).segments, stats(jitted).calls) == (0, 0)
    assert torch.equal(jitted(X), X * 2 + 1)
    assert stats(jitted).recordings == 1


@pytest.mark.parametrize("name", ["runtime.api", "report.statistics", "report.explanation"])
def test_examples_in_docstrings(name):
    results = doctest.testmod(importlib.import_module(f"emberjit.{name}"))
    assert results.attempted and not results.failed


def test_a_stored_pickle_opens():
    stored = b"cemberjit.runtime.api\n_jit_again\n(cbuiltins\nabs\nI01\ntR."
    jitted = pickle.loads(stored)
    assert [jitted(-3) for _ in range(2)] == [3, 3] and stats(jitted).replayed == 1
