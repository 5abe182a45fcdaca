"""From a file to the first result: `emberjit.load` beside `torch.export.load`, on MiniLM.

Each is timed in fresh processes that have imported torch, with the file in the page cache. The
time includes the imports that loading needs. It needs transformers, to make the files.

    python benchmarks/loading.py [--repeats 5]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel

import emberjit

TIMING = """
import sys, time, torch
ids = torch.randint(30000, (3, 20))
start = time.perf_counter()
{load}
with torch.no_grad():
    model(ids)
print(time.perf_counter() - start)
"""
LOADS = {
    "minilm.pt2": "model = torch.export.load(sys.argv[1]).module()",
    "minilm.safetensors": "import emberjit; model = emberjit.load(sys.argv[1])",
}


class Encoder(torch.nn.Module):
    """It returns a tensor: for a class of transformers', `torch.export.load` would need that."""

    def __init__(self):
        super().__init__()
        self.model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids):
        return self.model(input_ids=ids).last_hidden_state


def seconds_for(path):
    command = [sys.executable, "-c", TIMING.format(load=LOADS[path.name]), path]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    model, example = Encoder().eval(), (torch.randint(30000, (2, 16)),)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in LOADS]
        torch.export.save(torch.export.export(model, example, dynamic_shapes=sizes), paths[0])
        emberjit.save(emberjit.jit(model), paths[1], examples=[example])
        rounds = [[seconds_for(path) for path in paths] for _ in range(repeats)]
    theirs, ours = map(statistics.median, zip(*rounds))
    print(
        f"torch.export.load {theirs:.2f} s, emberjit.load {ours:.2f} s: {theirs / ours:.1f} times"
    )


if __name__ == "__main__":
    main()
