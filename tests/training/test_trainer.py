"""transformers' Trainer on a jitted model."""

import subprocess
import sys

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import emberjit

LOAD_WITHOUT_EMBERJIT = """
import sys
sys.modules["emberjit"] = None
import torch
from transformers import AutoModelForCausalLM
folder = sys.argv[1]
model = AutoModelForCausalLM.from_pretrained(folder)
assert model.config.architectures == ["GPT2LMHeadModel"]
torch.testing.assert_close(model.state_dict(), torch.load(f"{folder}/../expected.pt"))
for name in ("optimizer.pt", "scheduler.pt", "training_args.bin", "rng_state.pth"):
    torch.load(f"{folder}/{name}", weights_only=False)
"""


def tiny_model():
    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **shape))


def dataset():
    """Rows ignore different numbers of labels, so accumulation needs `num_items_in_batch`."""
    rows = torch.randint(50, (24, 8), generator=torch.Generator().manual_seed(0))
    return [
        {
            "input_ids": row,
            "labels": row.masked_fill(torch.arange(8) < number % 5, -100),
            "source": "a column that forward does not take",
        }
        for number, row in enumerate(rows)
    ]


def train(model, folder, resume=None, **options):
    settings = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, settings, train_dataset=dataset(), eval_dataset=dataset())
    trainer.train(resume_from_checkpoint=resume)
    names = "loss", "grad_norm", "eval_loss"
    return [float(row[name]) for row in trainer.state.log_history for name in names if name in row]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_follows_eager(tmp_path, checkpointing):
    expected = train(tiny_model(), tmp_path / "eager", activation_checkpointing=checkpointing)
    model = emberjit.jit(tiny_model(), strict=True)
    found = train(model, tmp_path / "jitted", activation_checkpointing=checkpointing)
    assert len(expected) == 10 and found == pytest.approx(expected, rel=1e-4)
    counts = emberjit.stats(model)
    assert counts.calls == 14 and counts.replayed >= 10, emberjit.explain(model)


def test_checkpoints_resume_and_load_without_emberjit(tmp_path):
    model = emberjit.jit(tiny_model(), strict=True)
    expected = train(model, tmp_path)
    resumed = emberjit.jit(tiny_model(), strict=True)
    found = train(resumed, tmp_path / "resumed", resume=str(tmp_path / "checkpoint-2"))
    assert found == pytest.approx(expected, rel=1e-4)
    torch.save(model.state_dict(), tmp_path / "expected.pt")
    command = [sys.executable, "-c", LOAD_WITHOUT_EMBERJIT, tmp_path / "checkpoint-4"]
    subprocess.run(command, check=True)
