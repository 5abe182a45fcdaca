"""The peak memory of the `model` programs, eager and jitted, each in a fresh process. Linux only.

    python benchmarks/inference_memory.py [gpt2,vit]

It is the peak of resident memory from when the model is built: through importing emberjit,
recording, compiling with an empty cache, and replaying. The allocator has its default settings.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from training_memory import resident
from workloads import WORKLOADS

CALLS = 12


def measure(name, jitted):
    def jit(target):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of building the model
        if not jitted:
            return target
        import emberjit

        return emberjit.jit(target)

    step = WORKLOADS[name](jit, "cpu")
    for number in range(CALLS):
        step(number)
    return resident("VmHWM")


def in_fresh_process(name, way):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, name, way]
        env = os.environ | {"EMBERJIT_CACHE": cache}
        run = subprocess.run(command, env=env, capture_output=True, check=True)
    return float(run.stdout.splitlines()[-1])


def main():
    if len(sys.argv) > 2:
        return print(measure(sys.argv[1], sys.argv[2] == "emberjit"))
    models = [name for name, build in WORKLOADS.items() if build.group == "model"]
    print(f"{'MB':15}{'eager':>9}{'emberjit':>9}{'more':>9}")
    for name in sys.argv[1].split(",") if sys.argv[1:] else models:
        eager, ours = (in_fresh_process(name, way) for way in ("eager", "emberjit"))
        print(f"{name:15}{eager:9.0f}{ours:9.0f}{ours - eager:9.0f}", flush=True)


if __name__ == "__main__":
    main()
