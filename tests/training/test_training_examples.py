"""The training examples, on a tiny model. `make test-examples` runs them on the pretrained one."""

import fine_tune
import pytest
import torch
import train_with_trainer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=8)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(fine_tune.MODEL).save_pretrained(folder)
    return str(folder)


def test_a_jitted_step_follows_eager(folder, capsys):
    counts = fine_tune.main(["--model", folder, "--steps", "5"])
    assert "Every loss is within" in capsys.readouterr().out
    assert counts.replayed >= 2 and counts.kernels


def test_trainer_saves_the_trained_weights(folder, tmp_path):
    train_with_trainer.main([str(tmp_path), "--model", folder, "--steps", "2"])
    before, after = map(AutoModelForCausalLM.from_pretrained, (folder, tmp_path))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
