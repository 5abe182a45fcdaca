"""Saving torch's own layers and distributions, whose Python does more than call operations."""

import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import emberjit

pytestmark = pytest.mark.filterwarnings("ignore:the saved .* lacks a branch")


def attend(x):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)


def sequences(length):
    return torch.randn(2, length, 4)


CASES = {
    "LSTM": (nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), sequences),
    "GRU": (nn.GRU(4, 3), sequences),
    "RNN": (nn.RNN(4, 3), sequences),
    "EmbeddingBag": (nn.EmbeddingBag(9, 3), lambda length: torch.randint(9, (2, length))),
    "attention with gradients": (attend, lambda length: sequences(length).requires_grad_()),
    "Categorical": (lambda x: distributions.Categorical(logits=x).sample(), sequences),
    "Beta": (lambda x: distributions.Beta(x.exp(), x.exp() + 1).mean, sequences),
    "MultivariateNormal": (
        lambda x: distributions.MultivariateNormal(x, torch.eye(4)).log_prob(2 * x),
        sequences,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_example_serves_every_length(name, tmp_path):
    eager, make = CASES[name]
    emberjit.save(emberjit.jit(eager), tmp_path / "file", examples=[(make(5),)])
    loaded = emberjit.load(tmp_path / "file")
    for x in map(make, (1, 4, 1100, 7, 7, 7)):
        torch.manual_seed(0)
        expected = eager(x)
        torch.manual_seed(0)
        torch.testing.assert_close(loaded(x), expected, rtol=1e-4, atol=1e-4)
    assert emberjit.stats(loaded).replayed


def test_an_object_that_is_new_to_every_reading_does_not_hang(tmp_path):
    class Notes(types.SimpleNamespace):
        pass

    def program(x):
        notes = Notes()
        if x.sum() > 0:
            notes.sign = 1
        return x * notes.sign

    with pytest.raises(ValueError, match="makes anew on each call"):
        emberjit.save(emberjit.jit(program), tmp_path / "file", examples=[(torch.ones(2),)])


AFTER_DYNAMO = """
import sys, emberjit, torch

torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
layers, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), torch.ones(2)
jitted = emberjit.jit(lambda x: layers[:1](x))
emberjit.save(jitted, sys.argv[1], examples=[(x,)])
for program in [emberjit.load(sys.argv[1]), jitted] * 3:
    torch.testing.assert_close(program(x), layers[0](x))
assert emberjit.stats(jitted).replayed and not emberjit.stats(jitted).cuts
"""


def test_making_a_module_after_torch_compile_has_patched_their_class(tmp_path):
    subprocess.run([sys.executable, "-c", AFTER_DYNAMO, tmp_path / "file"], check=True)


def test_a_path_that_names_a_folder_makes_no_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="names a folder"):
        emberjit.Checkpoint({"step": 1}).save(f"{tmp_path}/runs/")
    with pytest.raises(IsADirectoryError, match="names a folder"):
        emberjit.save(emberjit.jit(nn.Tanh()), f"{tmp_path}/runs/", examples=[(torch.ones(2),)])
    assert not list(tmp_path.iterdir())
