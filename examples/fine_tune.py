"""Fine-tunes the pretrained distilgpt2 on a small text with a jitted step, beside an eager one.

    python examples/fine_tune.py [--steps 8] [--text FILE] [--model NAME]
    torchrun --standalone --nproc-per-node 2 examples/fine_tune.py

It needs transformers, and downloads the model (350 MB) on its first run.
"""

import argparse
import sys
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import emberjit

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).with_name("kiln_notes.txt")
ROWS, LENGTH = 2, 32
TOLERANCE = 1e-3


def passages(model_name, text):
    """The text's tokens, in rows of `LENGTH`."""
    tokens = AutoTokenizer.from_pretrained(model_name).encode(text.read_text("utf-8"))
    if len(tokens) < LENGTH:
        sys.exit(f"{text} has {len(tokens)} tokens, and at least {LENGTH} are needed")
    return torch.tensor(tokens).unfold(0, LENGTH, LENGTH)


def make_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)

    def step(tokens):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def train(model_name, rows, steps, wrap):
    """The model, its step, and each step's loss and time. Each rank draws its own batches."""
    model = AutoModelForCausalLM.from_pretrained(model_name).train()
    step = wrap(make_step(DistributedDataParallel(model) if dist.is_initialized() else model))
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    log = []
    for _ in range(steps):
        start = perf_counter()
        log.append((step(rows[torch.randint(len(rows), (ROWS,))]), perf_counter() - start))
    return model, step, log


def replicas_agree(model):
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    first = mine.clone()
    dist.broadcast(first, 0)
    return torch.equal(mine, first)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args(arguments)
    task = options.model, passages(options.model, options.text), options.steps

    expected = train(*task, lambda step: step)[-1]
    model, step, found = train(*task, emberjit.jit(strict=True))

    lines = ["step  eager loss    time  jitted loss    time"]
    for number, ((wanted, slow), (loss, fast)) in enumerate(zip(expected, found), 1):
        if not abs(loss - wanted) <= TOLERANCE:
            sys.exit(f"The loss of step {number} is {loss:.5f}, and eager's is {wanted:.5f}")
        lines.append(f"{number:4}{wanted:12.5f}{slow:6.2f} s{loss:13.5f}{fast:6.2f} s")
    lines.append(f"\nEvery loss is within {TOLERANCE:g} of eager's.")
    if dist.is_initialized():
        if not replicas_agree(model):
            sys.exit("This rank's parameters differ from those of rank 0")
        lines.append(f"The {dist.get_world_size()} replicas have the same bits.")
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(*lines, emberjit.stats(step), sep="\n")
    return emberjit.stats(step)


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    main(sys.argv[1:])
    if dist.is_initialized():
        dist.destroy_process_group()
