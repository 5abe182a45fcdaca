"""How warm-up grows with a model's depth, each in a fresh process with an empty cache.

    python benchmarks/depth.py [--layers 4] [--only inference,training]

Warm-up is the CPU time that the first eight calls of a narrow GPT-2 take beyond eager's, on one
thread, the import included. Ten times the layers should take at most twelve times as long.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from time import process_time

CALLS, FACTOR, ALLOWED = 8, 10, 12


def inference(jit, model, ids):
    import torch

    compiled = jit(model.eval())
    return torch.no_grad()(lambda: compiled(input_ids=ids).logits)


def training(jit, model, ids):
    from workloads import trainer

    step = trainer(jit, model, lambda x: model(input_ids=x, labels=x).loss)
    return lambda: step(ids)


PROGRAMS = {"inference": inference, "training": training}


def measure(program, layers):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    import emberjit

    def first_calls(jit, depth):
        torch.manual_seed(0)
        unused = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        unused |= {"bos_token_id": None, "eos_token_id": None}
        config = GPT2Config(n_layer=depth, n_embd=64, n_head=4, vocab_size=256, **unused)
        model, ids = GPT2LMHeadModel(config), torch.randint(256, (2, 16))
        start = process_time()
        step = PROGRAMS[program](jit, model, ids)
        results = [step() for _ in range(CALLS)]
        return process_time() - start, results

    torch.set_num_threads(1)
    first_calls(lambda target: target, 1)  # pays for the libraries' start-up
    eager, expected = first_calls(lambda target: target, layers)
    ours, actual = first_calls(lambda target: emberjit.jit(target, strict=True), layers)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
    return ours - eager


def in_fresh_process(program, layers):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--child", program, "--layers", str(layers)]
        return float(subprocess.check_output(command, env=os.environ | {"EMBERJIT_CACHE": cache}))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=4, help="of the shallower model")
    parser.add_argument("--only", default=",".join(PROGRAMS), help="separated by commas")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(measure(options.child, options.layers))
        return 0
    programs, depths, worst = options.only.split(","), (options.layers, FACTOR * options.layers), 0
    if not PROGRAMS.keys() >= set(programs):
        parser.error(f"the programs are {' and '.join(PROGRAMS)}, not {options.only}")
    for program in programs:
        shallow, deep = (in_fresh_process(program, layers) for layers in depths)
        worst = max(worst, deep / shallow)
        print(
            f"{program:10} {depths[0]} layers {shallow:.2f} s, {depths[1]} layers {deep:.2f} s:"
            f" {deep / shallow:.1f} times",
            flush=True,
        )
    return int(worst > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
