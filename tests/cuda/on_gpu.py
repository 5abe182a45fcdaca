"""The tensor suites on a GPU: conformance cases, an OpInfo sample and both program generators.

    PYTHONPATH=tests:tests/cuda python -m on_gpu [--graphs] [--simulated] [--part 0.1] [-k graphs]

Each is compared with eager on the same device. A run that fails its first check against eager
counts as wrong, although its results are then right. With --graphs every run that can be captured
is, however small. An assertion on the device ends a process, so the work is done in a child, which
is started again after the item that lost it.
"""

import argparse
import functools
import importlib
import os
import random
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1]
CASE_FILES = "aliasing", "arithmetic", "autograd", "shapes", "tensors"
GRAPHS, PROGRAM_BATCHES = 1000, 100
MARK = "@@"


class Unfit(Exception):
    """Eager itself cannot run this on the GPU."""


def conformance_items():
    import torch
    from harness import CASES, difference
    from run import observe

    import emberjit

    def check(case):
        with torch.device("cuda"):
            try:
                expected = observe(case, lambda function: function)
                torch.cuda.synchronize()
            except Exception as error:
                raise Unfit from error
            found = difference(expected, observe(case, emberjit.jit), exact=False)
        assert found is None, found

    for name in CASE_FILES:
        importlib.import_module(name)
    return {f"case {name}": functools.partial(check, case) for name, case in CASES.items()}


def opinfo_items():
    from suites import opinfo
    from suites.tensor_comparison import Tally

    def check(name, info):
        opinfo.run_operation(name, info, 2, 0, tally := Tally())
        assert not tally.wrong, tally.wrong[0]

    return {f"opinfo {n}": functools.partial(check, n, i) for n, i in opinfo.operations().items()}


def compare_on_gpu(function, jitted, args, **options):
    """What raises on the CPU may assert on a GPU."""
    from suites.tensor_comparison import compare, duplicate

    try:
        function(*duplicate(args))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return
    compare(function, jitted, duplicate(args, "cuda"), **options)


def graphs_items():
    from random_graphs import Program, _runs

    import emberjit

    def check(seed):
        program = Program(seed)
        function = program.function(program.source)
        jitted = emberjit.jit(function, strict=True)
        for inputs in map(program.inputs, (0, 1, 6) if seed % 3 == 0 else (0,)):
            if _runs(function, inputs):
                compare_on_gpu(function, jitted, inputs)

    return {f"graph {seed}": functools.partial(check, seed) for seed in range(GRAPHS)}


def programs_items():
    import torch
    from suites import tensor_programs
    from suites.tensor_comparison import with_backward

    import emberjit

    def check(program, tally):
        source, scope = tensor_programs.source_of(program), {"torch": torch}
        source = source.replace(".size(-1))\n", ".size(-1), device=x0.device)\n")
        exec(source.replace("tensor([0])", "tensor([0], device=x0.device)"), scope)
        jitted = emberjit.jit(scope["program"], strict=True)
        for call in program.calls:
            args = tensor_programs.arguments(program, *call)
            try:
                compare_on_gpu(scope["program"], jitted, args, through=with_backward)
            except Exception as error:
                error.add_note(f"{source}\ninputs {program.inputs}, at {call}")
                raise

    run = functools.partial(tensor_programs.run_programs, 20, shrink=False, check=check)
    return {f"programs {seed}": functools.partial(run, seed) for seed in range(PROGRAM_BATCHES)}


SUITES = {
    "cases": conformance_items,
    "opinfo": opinfo_items,
    "graphs": graphs_items,
    "programs": programs_items,
}


def work(options):
    if options.simulated:
        importlib.import_module("simulated")
    import torch
    from suites.tensor_comparison import Setting

    from emberjit.runtime.cuda import planning, replays, runs

    sys.path += [str(TESTS / name) for name in ("conformance", "conformance/cases")]
    sys.path += [str(TESTS / name) for name in ("compiler", "backends")]
    warnings.simplefilter("ignore")
    Setting.device, Setting.replays, failures = "cuda", 2, []
    runs.warn_once = replays.warn_once = failures.append
    if options.graphs:
        os.environ["EMBERJIT_CUDA_GRAPHS"], Setting.replays = "1", 7
        planning.FEWEST_LAUNCHES = replays.FEWEST_LAUNCHES = 1
        replays.Replayer._repays = lambda *_: True
    items = []
    for suite in options.k.split(","):
        found = list(SUITES[suite]().items())
        items += random.Random(options.seed).sample(found, max(1, int(len(found) * options.part)))
    for name, check in items[options.start :]:
        verdict = "passed"
        try:
            check()
            torch.cuda.synchronize()
            assert not failures, failures[0]
        except Unfit:
            verdict = "skipped"
        except Exception as error:
            verdict = "failed"
            print(f"{name}: {''.join(traceback.format_exception_only(error))[:1500]}")
        failures.clear()
        replays.Replayer.is_broken = False
        print(MARK + verdict, flush=True)
        torch.cuda.synchronize()
    print(MARK, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default=",".join(SUITES), help="suites, separated by commas")
    parser.add_argument("--graphs", action="store_true", help="with CUDA graphs")
    parser.add_argument("--simulated", action="store_true", help="on GPUs in host memory")
    parser.add_argument("--part", type=float, default=1, help="the share of each suite to run")
    parser.add_argument("--seed", type=int, default=0, help="which items make up that share")
    parser.add_argument("--start", type=int, help=argparse.SUPPRESS)
    options, counts = parser.parse_args(), Counter()
    if options.start is not None:
        return work(options)
    while "" not in counts:
        start = counts.total()
        command = [sys.executable, "-m", "on_gpu", *sys.argv[1:], f"--start={start}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                if line.startswith(MARK):
                    counts[line.removeprefix(MARK).strip()] += 1
                else:
                    print(line, end="", flush=True)
        if counts.total() == start:
            return f"the process died at item {start}"
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return int(bool(counts["failed"]) or not counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
