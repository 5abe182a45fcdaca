"""Programs that are loaded where their classes do not exist, or that an earlier release saved."""

import collections
from pathlib import Path

import embed_sentences
import pytest
import torch
from elsewhere import run_elsewhere
from saved_objects import Partitioned
from torch import nn

import emberjit

Scored = collections.namedtuple("Scored", "scores calls")


@torch.no_grad()
def test_pretrained_minilm_without_transformers(tmp_path):
    model, tokenizer = embed_sentences.load()

    def batch(sentences):
        return dict(tokenizer(sentences, padding=True, return_tensors="pt"))

    sentences = embed_sentences.SENTENCES
    examples = [batch(sentences[:2]), batch([sentences[2]] * 3)]
    emberjit.save(emberjit.jit(model), tmp_path / "minilm", examples=examples)
    calls = [batch(sentences[3:8]), batch([sentences[5]] * 4), batch(sentences[7:8])]
    assert [bool(one["attention_mask"].all()) for one in calls] == [False, True, True]
    torch.save([(one, dict(model(**one))) for one in calls], tmp_path / "calls")
    run_elsewhere(
        tmp_path,
        """
        model = emberjit.load("minilm")
        with torch.no_grad():
            for inputs, expected in torch.load("calls") * 3:
                found = model(**inputs)
                torch.testing.assert_close(dict(found), expected, rtol=0, atol=1e-4)
                assert found.last_hidden_state is found[0]
        assert emberjit.stats(model).replayed >= 3 and emberjit.stats(model).kernels
        """,
    )


class Recommender(nn.Module):
    """A growing table, a saveable in slices, a map, a counter, a branch and a loop."""

    def __init__(self):
        super().__init__()
        self.table = emberjit.DynamicEmbedding(4, initializer=spread)
        self.mixing = Partitioned([(0, 2, 0, 4), (2, 4, 0, 4)])
        self.scale = nn.Parameter(torch.linspace(0.5, 1.0, 6))
        self.seen, self.calls = emberjit.TensorMap(), 0

    def forward(self, ids):
        self.calls += 1
        scores = self.table(ids) @ torch.cat(list(self.mixing.blocks.values())).T * self.scale
        self.seen = self.seen.insert(ids.sum(), scores.detach())
        while scores.abs().max() > 8:
            scores = scores / 2
        return Scored(scores if ids[0] % 2 else scores.tanh(), self.calls + self.seen.size())


def spread(rows):
    return rows.copy_(torch.linspace(-1, 2, 4))


def save_recommender(path):
    model = Recommender()
    model(torch.tensor([3, 40]))
    examples = [(torch.tensor([1, 2, 3]),), (torch.tensor([4, 9]),)]
    emberjit.save(emberjit.jit(model), path, examples=examples)
    return model


def test_a_table_and_a_saveable_without_their_classes(tmp_path):
    model = save_recommender(tmp_path / "first")
    calls = [torch.arange(n, 3 * n) for n in (5, 20, 2, 7, 8)]
    torch.save([(ids, tuple(model(ids))) for ids in calls], tmp_path / "calls")
    run_elsewhere(
        tmp_path,
        """
        def run(model, calls):
            for ids, expected in calls:
                torch.testing.assert_close(tuple(model(ids)), expected)

        calls, model = torch.load("calls"), emberjit.load("first")
        run(model, calls[:2])
        checkpoint = emberjit.Checkpoint({"model": model})
        checkpoint.save("checkpoint")
        run(model, calls[2:])
        assert emberjit.stats(model).replayed
        save, restore = trace_save_restore_function_map(model.mixing)["variable"]
        assert [one.slice_spec for one in save("key")] == ["6 4 0,2:0,4", "6 4 2,4:0,4"]
        restore(torch.zeros(2, 4), torch.zeros(4, 4))
        assert not model(torch.tensor([1, 500])).scores.any()
        checkpoint.restore("checkpoint")
        model.calls = 3  # like the original, it has this in no checkpoint
        emberjit.save(model, "second")
        run(emberjit.load("second"), calls[2:])
        """,
    )
    original = Recommender()
    emberjit.Checkpoint({"model": original}).restore(tmp_path / "checkpoint")
    original.calls, again = 3, emberjit.load(tmp_path / "second")
    for ids in calls:
        torch.testing.assert_close(tuple(again(ids)), tuple(original(ids)))


@pytest.mark.parametrize("version", [1])
def test_the_stored_file_of_each_version(version):
    """`save_recommender` wrote it. It must never be written again."""
    loaded = emberjit.load(Path(__file__).with_name(f"program_{version}.safetensors"))
    model = Recommender()
    model(torch.tensor([3, 40]))
    for n in (3, 4, 1, 9, 6, 5):
        found, expected = loaded(torch.arange(n, 2 * n)), model(torch.arange(n, 2 * n))
        torch.testing.assert_close(found._asdict(), expected._asdict())
    assert emberjit.stats(loaded).replayed
    states = (dict(one.state_dict()) | {"table.seed": 0} for one in (loaded, model))
    torch.testing.assert_close(*states)
