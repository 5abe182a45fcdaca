"""Kills a training run at random moments, resumes it, and compares its end with an unbroken run's.

PYTHONPATH=tests/saving python -m killed_runs [KILLS] [MODE ...]
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from saved_objects import Dense
from torch import nn

import emberjit

MODES = "eager", "background", "jitted"


def run(path, mode, steps, progress=None):
    """All its randomness matters: of the data, the noise, dropout and the table's new rows."""
    torch.manual_seed(0)
    table = emberjit.DynamicEmbedding(8, max_size=40)
    model = nn.Sequential(table, nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1), Dense())
    model(torch.arange(2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=steps)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0, "losses": []}
    state["random"] = [torch.default_generator, np.random.default_rng(0), random.Random(0)]
    checkpoint = emberjit.Checkpoint(state)
    if path.exists():
        checkpoint.restore(path)

    def step(ids, targets):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(ids), targets)).backward()
        optimizer.step()
        return loss.item()

    if mode == "jitted":
        step = emberjit.jit(step, strict=True)
    for count in range(1, steps - state["step"] + 1):
        ids = torch.from_numpy(state["random"][1].integers(60, size=8))
        state["losses"].append(step(ids, torch.randn(8, 2) + state["random"][2].gauss()))
        schedule.step()
        state["step"] += 1
        checkpoint.save(path, background=mode == "background")
        # By then a jitted step is compiled.
        if progress is not None and count in (4, 5):
            progress.send(time.perf_counter())
    assert mode != "jitted" or progress is not None or emberjit.stats(step).replayed
    return checkpoint


def compare(folder, mode, kills, chance):
    steps, context = 12 * kills + 4, multiprocessing.get_context("fork")
    unbroken, broken = folder / "unbroken", folder / "runs" / "broken"
    run(unbroken, mode, steps).restore(unbroken)
    killed = inside_a_save = 0
    while True:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=run, args=(broken, mode, steps, theirs))
        process.start()
        theirs.close()
        if killed < kills:
            try:
                period = -ours.recv() + ours.recv()
            except EOFError:
                pass
            else:
                time.sleep(chance.uniform(0, min(2 * period, 0.05)))
                process.kill()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -9
        killed += 1
        litter = [one for one in broken.parent.iterdir() if one != broken]
        assert len(litter) <= 2, litter
        inside_a_save += bool(litter)
    assert killed and list(broken.parent.iterdir()) == [broken]
    expected, actual = map(safetensors.torch.load_file, (unbroken, broken))
    if mode == "jitted":
        for entries in expected, actual:
            del entries["emberjit.document"], entries["emberjit.checksums"]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    else:
        # The checksums cover the header, whose labels the library writes in any order.
        del expected["emberjit.checksums"], actual["emberjit.checksums"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    print(f"{mode}: {killed} kills, {inside_a_save} inside a save, {steps} steps: the same end")


if __name__ == "__main__":
    # A forked child has none of OpenMP's threads.
    torch.set_num_threads(1)
    for name in sys.argv[2:] or MODES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), name, int(sys.argv[1]) if sys.argv[1:] else 40, random.Random(0))
