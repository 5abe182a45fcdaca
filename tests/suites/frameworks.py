"""Jitted models inside other people's frameworks, and a jitted function in a notebook."""

import copy

import lightning
import nbclient
import nbformat
import pytest
import sentence_transformers
import torch
import transformers
from torch import nn

from emberjit import jit, stats

TEXTS = [
    "The kiln cracked overnight.",
    "What a fine glaze this one has, and so even all round!",
    "No.",
    "We fire again on Monday, if the clay has dried by then.",
]


def ran_compiled(jitted):
    counts = stats(jitted)
    return counts.replayed and counts.kernels and not counts.fallbacks


def test_a_classification_pipeline():
    plain = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    model = jit(plain.model, strict=True)
    fast = transformers.pipeline("text-classification", model, tokenizer=plain.tokenizer)
    for batch_size in (1, 2, 2):
        for ours, eager in zip(fast(TEXTS, batch_size=batch_size), plain(TEXTS), strict=True):
            assert ours == {"label": eager["label"], "score": pytest.approx(eager["score"], 1e-4)}
    assert ran_compiled(model)


def test_a_generation_pipeline():
    pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    expected = pipeline(TEXTS, max_new_tokens=8, do_sample=False)
    pipeline.model = jit(pipeline.model, strict=True)
    assert pipeline(TEXTS, max_new_tokens=8, do_sample=False) == expected
    assert ran_compiled(pipeline.model)


def test_an_encoder_decoder_with_its_encoder():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    batches = [
        tokenizer(f"translate English to German: {text}", return_tensors="pt") for text in TEXTS
    ]
    expected = [model.generate(**batch, max_new_tokens=6) for batch in batches]
    model.encoder = jit(model.encoder, strict=True)
    fast = jit(model, strict=True)
    for batch, tokens in zip(batches, expected):
        assert torch.equal(fast.generate(**batch, max_new_tokens=6), tokens)
    assert ran_compiled(fast) and ran_compiled(model.encoder)


def test_sentence_transformers():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    fast = jit(model, strict=True)
    for texts in (TEXTS, TEXTS[:3], TEXTS[1:], TEXTS[2:], TEXTS, TEXTS[0]):
        torch.testing.assert_close(fast.encode(texts), model.encode(texts), atol=1e-5, rtol=0)
    assert ran_compiled(fast)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(16, 256), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(256), nn.Linear(256, 1)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, number):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, number):
        self.log("error", (self(batch[0]) - batch[1]).abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


@pytest.mark.parametrize("part", ["whole", "net"])
def test_lightning(part, tmp_path):
    def fitted(model):
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(500, 16), torch.randn(500, 1))
        loader = torch.utils.data.DataLoader(data, 96, shuffle=True)
        trainer = lightning.Trainer(
            max_epochs=3, default_root_dir=tmp_path, logger=False, enable_progress_bar=False
        )
        trainer.fit(model, loader, loader)
        saved = Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        return model.state_dict(), saved.state_dict(), trainer.callback_metrics

    plain = Regression()
    model = copy.deepcopy(plain)
    if part == "whole":
        model = jitted = jit(model, strict=True)
    else:
        model.net = jitted = jit(model.net, strict=True)
    torch.testing.assert_close(fitted(model), fitted(plain), atol=1e-4, rtol=1e-4)
    assert ran_compiled(jitted)


CELLS = [
    "import emberjit, torch\nSCALE = 2",
    "@emberjit.jit(strict=True)\ndef f(x):\n    return (x * SCALE).relu() + 1  # <b>mine</b>",
    "[f(torch.ones(2)).tolist() for _ in range(3)]",
    "SCALE = 3",
    "f(torch.ones(2)).tolist(), emberjit.stats(f).replayed",
    "emberjit.explain(f)",
]


def test_a_notebook():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.execute(notebook)
    first, second, report = (cell.outputs[-1].data for cell in notebook.cells if cell.outputs)
    assert first["text/plain"] == str([[3.0, 3.0]] * 3)
    assert second["text/plain"] == "([4.0, 4.0], 2)"
    assert "&lt;b&gt;mine" in report["text/html"] and "<b>mine" not in report["text/html"]
