"""Embeds sentences of many lengths with the pretrained MiniLM, eagerly and jitted, and compares.

    python examples/embed_sentences.py ["A sentence" ...]

It needs transformers, and downloads the model (90 MB) on its first run.
"""

import sys
from time import perf_counter

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import emberjit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4
SENTENCES = [
    "The cat sleeps.",
    "A kitten is taking a nap on the sofa.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive for the third time in a year.",
    "Good morning",
    "Simmer the onions until they are soft, add the tomatoes, and leave the sauce for an hour.",
    "Our train was late, so we missed the last ferry.",
    "A tracing compiler records what a program does on its first run and turns that record into"
    " machine code, which stays valid for as long as its assumptions hold.",
    "She plays the cello in a small orchestra that rehearses on Tuesdays.",
    "Snow is expected in the hills tonight.",
]


def load():
    return AutoModel.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def embed(model, tokenizer, sentences):
    """One unit vector for each sentence: the mean over its tokens, without the padding."""
    inputs = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    mask = inputs["attention_mask"].unsqueeze(-1)
    return F.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))


def main(sentences):
    model, tokenizer = load()
    jitted = emberjit.jit(model, strict=True)
    print("tokens      eager     jitted  difference  recordings")
    for sentence in sentences:
        start = perf_counter()
        expected = embed(model, tokenizer, [sentence])
        middle = perf_counter()
        found = embed(jitted, tokenizer, [sentence])
        end = perf_counter()
        difference = (found - expected).abs().max().item()
        if not difference <= TOLERANCE:
            sys.exit(f"The embedding of {sentence!r} differs from eager's by {difference:.1e}")
        print(
            f"{len(tokenizer.encode(sentence, truncation=True)):6}"
            f"{(middle - start) * 1e3:8.1f} ms{(end - middle) * 1e3:8.1f} ms"
            f"{difference:12.1e}{emberjit.stats(jitted).recordings:12}"
        )
    print(f"\nEvery embedding agrees with eager's to {TOLERANCE:g}.\n{emberjit.stats(jitted)}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
