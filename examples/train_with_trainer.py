"""Trains a jitted distilgpt2 with transformers' `Trainer`, and saves an ordinary checkpoint.

    python examples/train_with_trainer.py OUTPUT_DIRECTORY [--steps 8] [--text FILE] [--model NAME]

It needs transformers and accelerate, and downloads the model (350 MB) on its first run.
"""

import argparse
import sys
from pathlib import Path

from fine_tune import MODEL, ROWS, TEXT, passages
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import emberjit


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args(arguments)

    model = emberjit.jit(AutoModelForCausalLM.from_pretrained(options.model))
    rows = [{"input_ids": row, "labels": row} for row in passages(options.model, options.text)]
    settings = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=ROWS,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    print(emberjit.stats(model))
    print(f"AutoModelForCausalLM.from_pretrained({options.output!r}) loads it, without emberjit.")


if __name__ == "__main__":
    main(sys.argv[1:])
