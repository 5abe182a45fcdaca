"""Generates text with the pretrained distilgpt2, eagerly and jitted, and compares the tokens.

    python examples/generate_text.py ["A prompt" ...]

It needs transformers, and downloads the model (350 MB) on its first run.
"""

import sys
from time import perf_counter

from transformers import AutoModelForCausalLM, AutoTokenizer

import emberjit

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The lighthouse keeper",
    "A compiler is a program that",
    "When the rain finally stopped, the village",
    "Once upon a time, in a kingdom by the sea, there lived",
    "Tomorrow morning",
    "The first thing to know about baking bread at home, according to my grandmother, is",
    "Scientists have found that",
]


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)


def generate(model, tokenizer, prompt, new_tokens=20):
    """The prompt's tokens and those that greedy decoding adds."""
    inputs = tokenizer(prompt, return_tensors="pt")
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return model.generate(**inputs, max_new_tokens=new_tokens, **options)[0].tolist()


def main(prompts):
    model, tokenizer = load()
    jitted = emberjit.jit(model, strict=True)
    for prompt in prompts:
        start = perf_counter()
        expected = generate(model, tokenizer, prompt)
        middle = perf_counter()
        tokens = generate(jitted, tokenizer, prompt)
        end = perf_counter()
        if tokens != expected:
            sys.exit(f"The tokens for {prompt!r} differ:\n  eager  {expected}\n  jitted {tokens}")
        print(repr(tokenizer.decode(tokens)))
        print(
            f"    eager {middle - start:.2f} s, jitted {end - middle:.2f} s,"
            f" {emberjit.stats(jitted).recordings} recordings so far"
        )
    print(f"\nEvery token equals eager's.\n{emberjit.stats(jitted)}")


if __name__ == "__main__":
    main(sys.argv[1:] or PROMPTS)
