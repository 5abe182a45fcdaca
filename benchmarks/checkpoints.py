"""Saves and restores a large checkpoint, beside plain safetensors with the same syncs.

The state is a transformer's weights and AdamW's moments. Restores are timed with the file in the
page cache, and (on Linux) with it dropped from there, as it is after a restart.

    python benchmarks/checkpoints.py [--gigabytes 1] [--repeats 5] [--folder DIR]
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import emberjit

IS_LINUX = sys.platform == "linux"


def training_state(size):
    layers = []
    while 3 * sum(one.nbytes for layer in layers for one in layer.parameters()) < size:
        layers.append(nn.TransformerEncoderLayer(768, 12, 3072))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        weight.grad = weight.detach()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


class Plain:
    """The least that safetensors must do: it has no checksums, and checks nothing beforehand."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def moments(self):
        state = self.optimizer.state_dict()["state"]
        return {f"{n}/{key}": one for n, held in state.items() for key, one in held.items()}

    def save(self, path):
        safetensors.torch.save_file(self.model.state_dict() | self.moments(), path)
        sync(path)
        if os.name != "nt":
            sync(path.parent, os.O_RDONLY)

    def restore(self, path):
        loaded = safetensors.torch.load_file(path)
        for key, moment in self.moments().items():
            moment.copy_(loaded.pop(key))
        self.model.load_state_dict(loaded)


def sync(path, mode=os.O_RDWR):
    descriptor = os.open(path, mode)
    os.fsync(descriptor)
    os.close(descriptor)


def drop_from_cache(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(action, path):
    """Seconds, and the most memory that was resident beyond what was before."""
    if IS_LINUX:
        Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS") if IS_LINUX else 0
    start = time.perf_counter()
    action(path)
    seconds = time.perf_counter() - start
    return seconds, resident("VmHWM") - before if IS_LINUX else float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    model, optimizer = training_state(arguments.gigabytes * 1e9)
    rivals = Plain(model, optimizer), emberjit.Checkpoint({"model": model, "optimizer": optimizer})
    size = sum(one.nbytes for one in [*model.parameters(), *rivals[0].moments().values()])
    tasks = {"save": ("save", None), "restore, cached": ("restore", None)}
    if IS_LINUX:
        tasks["restore, from disk"] = "restore", drop_from_cache
    print(f"{size / 1e9:.2f} GB, {torch.get_num_threads()} threads; median (range) of seconds")
    print("| | safetensors | emberjit | ratio | peak memory over the state's, of each |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        paths = [Path(folder, name) for name in ("plain", "ours")]
        for rival, path in zip(rivals, paths):
            rival.save(path)
            rival.restore(path)
        for label, (method, prepare) in tasks.items():
            results = [], []
            for repeat in range(arguments.repeats):
                for n in (0, 1) if repeat % 2 else (1, 0):
                    if prepare:
                        prepare(paths[n])
                    results[n].append(measure(getattr(rivals[n], method), paths[n]))
            report(label, results, size)


def report(label, results, size):
    times = [[seconds for seconds, _ in one] for one in results]
    medians = list(map(statistics.median, times))
    cells = [
        f"{median:.3f} ({min(one):.3f} to {max(one):.3f})" for median, one in zip(medians, times)
    ]
    peaks = ", ".join(f"{1 + max(extra for _, extra in one) / size:.2f}" for one in results)
    print(f"| {label} | {' | '.join(cells)} | {medians[1] / medians[0]:.2f} | {peaks} |")


if __name__ == "__main__":
    main()
