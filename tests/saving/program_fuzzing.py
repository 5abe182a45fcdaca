"""Damages saved programs at random. Each is refused by name, or else loads.

One that loads may raise when it is called, but compiled it does what it does plainly.

    PYTHONPATH=tests/saving python -m program_fuzzing [COUNT] [SEED]
"""

import collections
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
from checkpoint_fuzzing import damage_bytes, damage_document, damage_entry, places, with_document
from torch import nn

import emberjit
from emberjit.saving._programs import files, operations

Output = collections.namedtuple("Output", "scores count")
SIZES = [-2, -1, 0, 1, 2, 3, 4, 5, 100]


class Ranker(nn.Module):
    """It has a branch on data, a record, and state of most kinds."""

    def __init__(self):
        super().__init__()
        self.table = emberjit.DynamicEmbedding(4)
        self.places = nn.Embedding(8, 4)
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(()))
        self.generator, self.calls = torch.Generator().manual_seed(1), 0

    def forward(self, ids):
        self.calls += 1
        x = self.table(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.linear(x).tanh() + torch.rand(4, generator=self.generator)
        x = x.softmax(-1)[:, 1:].sum(1)
        self.total += x.detach().mean()
        return Output(x if ids.sum() > 0 else -x.transpose(0, 1), self.calls)


def rewire(text, chance):
    """Changes that leave the program well formed more often than not."""
    document = json.loads(text)
    steps = [holder for holder, key in places(document) if key == "call" and "args" in holder]
    step = chance.choice([one for one in steps if "." in one["call"]])
    numbers = [(holder, key) for holder, key in places(step) if type(holder[key]) is int]
    if numbers and chance.random() < 0.5:
        holder, key = chance.choice(numbers)
        holder[key] = chance.randrange(holder[key] + 1) if key == "ref" else chance.choice(SIZES)
    else:
        step["call"] = chance.choice(sorted(operations._functions()))
    return document


def calls_of(loaded):
    torch.manual_seed(0)
    outcomes = []
    for sign in 1, 1, 1, -1:
        try:
            outcomes.append(loaded(sign * torch.arange(6).view(2, 3)))
        except Exception as error:
            outcomes.append(type(error))
    return outcomes


def run(path, compiles):
    """Whether any call gave a result."""
    plain = emberjit.load(path)
    for runner in plain._code.runners.values():
        runner.compiled, runner.is_new = runner.plain, False
    expected = calls_of(plain)
    gives_results = not all(isinstance(one, type) for one in expected)
    if compiles and gives_results:
        for one, other in zip(calls_of(emberjit.load(path)), expected):
            if isinstance(other, type):
                assert one is other, (one, other)
            elif isinstance(getattr(other, "scores", None), torch.Tensor):
                torch.testing.assert_close(one.scores, other.scores, equal_nan=True)
    return gives_results


def fuzz(folder, count, seed=0, compiled_every=20):
    good, path, chance = folder / "good", folder / "damaged", random.Random(seed)
    torch.manual_seed(0)
    ids = torch.arange(6).view(2, 3)
    emberjit.save(emberjit.jit(Ranker()), good, examples=[(ids,), (-ids,)])
    data, entries = good.read_bytes(), safetensors.torch.load_file(good)
    text, outcomes = entries["emberjit.document"].numpy().tobytes(), collections.Counter()
    for n in range(count):
        if n % 8 == 0:
            path.write_bytes(damage_bytes(data, chance))
        elif n % 8 == 4:
            with_document(damage_entry(entries, chance), json.loads(text), path, "program 1")
        else:
            document = (rewire if n % 4 == 1 else damage_document)(text, chance)
            with_document(entries, document, path, "program 1")
        try:
            files.summarize(path)
            loaded = emberjit.load(path)
        except ValueError as error:
            assert str(path) in str(error), (n, error)
            outcomes["refused"] += 1
            continue
        assert n % 8, f"damage {n} went unseen"
        functions = loaded._code.program.functions.values()
        may_loop = any(
            getattr(one.exit, "block", number + 1) <= number
            for function in functions
            for number, block in enumerate(function.blocks)
            for one in block.alternatives
        )
        if may_loop:
            outcomes["loaded"] += 1
        else:
            outcomes["ran" if run(path, n % compiled_every == 1) else "raised"] += 1
    return outcomes


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        print(dict(fuzz(Path(scratch), *given, *(10_000, 1)[len(given) :], compiled_every=4)))
