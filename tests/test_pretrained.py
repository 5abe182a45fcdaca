"""Real pretrained models through `jit(model, strict=True)`, with transformers unchanged."""

import sys
from contextlib import contextmanager
from pathlib import Path

import embed_sentences
import generate_text
import pytest
import torch
from embed_sentences import SENTENCES, embed
from generate_text import PROMPTS, generate

import emberjit

NEW_TOKENS = 8


@contextmanager
def model_frames(under):
    """Collects the functions of transformers' modelling files and of torch.nn that start under a
    call of the module. `generate` and the pooling around those calls are plain Python."""
    entry, started, entered = type(under).__call__.__code__, set(), []

    def profile(frame, event, argument):
        if event == "call":
            if frame.f_code is entry:
                entered.append(frame)
            file = frame.f_code.co_filename.replace("\\", "/")
            if "/torch/nn/" in file or ("/transformers/" in file and "/modeling_" in file):
                caller = frame
                while caller and caller.f_code is not entry:
                    caller = caller.f_back
                if caller:
                    started.add((Path(file).name, frame.f_code.co_qualname))

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield started
    finally:
        sys.setprofile(before)
    assert entered, "the module was never called"


@contextmanager
def only_replays(jitted):
    before = emberjit.stats(jitted)
    yield
    after = emberjit.stats(jitted)
    assert after.recordings == before.recordings, str(emberjit.explain(jitted))
    assert after.replayed - before.replayed == after.calls - before.calls > 0
    assert after.kernels > 0


@pytest.fixture(scope="module")
def gpt2():
    """The model, its jitted twin after a few prompts, and the tokenizer."""
    model, tokenizer = generate_text.load()
    jitted = emberjit.jit(model, strict=True)
    for prompt in PROMPTS[:4]:
        generate(jitted, tokenizer, prompt, NEW_TOKENS)
    return model, jitted, tokenizer


@pytest.fixture(scope="module")
def minilm():
    """The same, after a few sentences and a few padded batches."""
    model, tokenizer = embed_sentences.load()
    jitted = emberjit.jit(model, strict=True)
    for i in range(4):
        embed(jitted, tokenizer, [SENTENCES[i]])
    for i in range(4):
        embed(jitted, tokenizer, SENTENCES[i : 2 * i + 2])
    return model, jitted, tokenizer


def test_greedy_tokens_equal_eagers_at_new_lengths_without_recording(gpt2):
    model, jitted, tokenizer = gpt2
    seen = {len(tokenizer.encode(prompt)) for prompt in PROMPTS[:4]}
    for prompt in PROMPTS[4:6]:
        assert len(tokenizer.encode(prompt)) not in seen
        with only_replays(jitted):
            tokens = generate(jitted, tokenizer, prompt, 3 * NEW_TOKENS)
        assert tokens == generate(model, tokenizer, prompt, 3 * NEW_TOKENS)


def test_embeddings_agree_at_new_lengths_without_recording(minilm):
    model, jitted, tokenizer = minilm
    for batch in [[sentence] for sentence in SENTENCES[4:]] + [SENTENCES[7:], SENTENCES]:
        with only_replays(jitted):
            found = embed(jitted, tokenizer, batch)
        torch.testing.assert_close(found, embed(model, tokenizer, batch), rtol=0, atol=1e-4)


def test_generation_runs_none_of_the_models_python(gpt2):
    model, jitted, tokenizer = gpt2
    with model_frames(under=model) as started:
        generate(model, tokenizer, PROMPTS[5], 2)
    assert ("modeling_gpt2.py", "GPT2Block.forward") in started
    with only_replays(jitted), model_frames(under=jitted) as started:
        generate(jitted, tokenizer, PROMPTS[5], NEW_TOKENS)
    assert started == set()


def test_embedding_runs_none_of_the_models_python(minilm):
    model, jitted, tokenizer = minilm
    with model_frames(under=model) as started:
        embed(model, tokenizer, SENTENCES[5:6])
    assert ("linear.py", "Linear.forward") in started
    with only_replays(jitted), model_frames(under=jitted) as started:
        embed(jitted, tokenizer, SENTENCES[5:6])
    assert started == set()


def test_the_examples_agree_with_eager_from_their_first_call(capsys):
    generate_text.main(PROMPTS[:3])
    assert "Every token equals eager's" in capsys.readouterr().out
    embed_sentences.main(SENTENCES)
    assert "Every embedding agrees with eager's" in capsys.readouterr().out
