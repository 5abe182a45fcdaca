"""The peak memory of a training step, eager and jitted, each in a fresh process. Linux only.

    python benchmarks/training_memory.py [train_gpt2]

    step     how far a step raises resident memory: activations, temporaries, and our arena
    process  the peak of the whole process during a step, with LLVM and the recordings in it

glibc is told to give large blocks back at once, so that resident memory follows the tensors.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

SETTLING_CALLS = 6


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, jitted):
    from workloads import WORKLOADS

    import emberjit
    from emberjit.backends.cpu import leases

    step = WORKLOADS[name](emberjit.jit if jitted else lambda function: function, "cpu")
    for number in range(SETTLING_CALLS):
        step(number)
    leases._idle.clear()  # so that the arena counts towards the step
    resting = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    for number in range(2):
        step(number)
    return {"step": resident("VmHWM") - resting, "process": resident("VmHWM")}


def main():
    name = sys.argv[1] if len(sys.argv) > 1 else "train_gpt2"
    if len(sys.argv) > 2:
        return print(json.dumps(measure(name, sys.argv[2] == "emberjit")))
    print(f"{name:12}{'step (MB)':>12}{'process (MB)':>14}")
    for way in "eager", "emberjit":
        run = subprocess.run(
            [sys.executable, __file__, name, way],
            env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384"},
            capture_output=True,
            check=True,
        )
        found = json.loads(run.stdout.splitlines()[-1])
        print(f"{way:12}{found['step']:12.1f}{found['process']:14.1f}")


if __name__ == "__main__":
    main()
