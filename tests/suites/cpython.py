"""Runs the test methods of CPython's own `test` package under the jit, without torch.

    python tests/suites/cpython.py [3.13] [--quick] [--modules generators with] [-k Close] [-v]

A test counts if it passes plainly as many times in a row as the jit runs it. The run fails on any
fault of ours, and if fewer than 99% of the tests that count pass under the jit.
"""

import argparse
import itertools
import json
import operator
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pythons

MODULES = """
    grammar generators genexps yield_from coroutines asyncgen exceptions raise baseexception
    exception_variations except_star exception_group with contextlib descr class super property
    subclassinit metaclass abc isinstance dynamicclassattribute funcattrs decorators scope
    keywordonlyarg positional_only_arg named_expressions patma fstring iter listcomps dictcomps
    setcomps unpack augassign binop richcmp compare contains index bool enumerate slice dict
    dictviews defaultdict list tuple set dataclasses enum collections functools type_params
    type_aliases
""".split()  # noqa: SIM905
QUICK_SHARE = 0.03
REQUIRED_SHARE = 0.99
SLOW_SECONDS = 3
WORKER = Path(__file__).with_name("cpython_worker.py")


def reports(python, package, options):
    """The worker's report on each test: its module, name, verdict, mode and details."""
    command, environment = pythons.without_torch(python)
    command += [WORKER, package, str(options.share), str(options.seed), options.k]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as noise:
        with subprocess.Popen(
            [*command, *(f"test_{module}" for module in options.modules)],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=noise,
        ) as worker:
            yield from map(json.loads, worker.stdout)
        if worker.returncode:
            noise.seek(0)
            raise RuntimeError(f"the worker died:\n{noise.read()[-2000:]}")


def summary(counts):
    counted = counts["passed"] + counts["failed"] + counts["fault"]
    return (
        f"{counts['passed']} of {counted} pass ({counts['passed'] / max(counted, 1):.1%}): "
        f"{counts['replayed']} replayed, {counts['interpreted']} interpreted, "
        f"{counts['fell back']} fell back; {counts['fault']} faults; {counts['seconds']:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    current = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("version", nargs="?", default=current, choices=pythons.VERSIONS)
    parser.add_argument("--share", type=float, default=1, help="of the tests, as a seeded sample")
    parser.add_argument("--quick", action="store_const", dest="share", const=QUICK_SHARE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modules", nargs="+", default=MODULES, help="names without `test_`")
    parser.add_argument("-k", default="", help="only the tests whose names match this pattern")
    parser.add_argument("-v", action="store_true", help="show tracebacks, and each module's counts")
    options = parser.parse_args()
    try:
        python, package = pythons.find(options.version), pythons.test_package(options.version)
    except pythons.MissingPythonError as missing:
        return str(missing)
    totals, modules = Counter(), 0
    everything = reports(python, package, options)
    for module, tests in itertools.groupby(everything, operator.itemgetter("module")):
        counts = Counter()
        for report in tests:
            counts.update([report["verdict"], report["mode"]])
            counts["seconds"] += report.get("seconds", 0)
            if report["verdict"] in ("failed", "fault", "unavailable"):
                lines = report["details"].strip().splitlines()
                shown = "\n    ".join(["", *lines[-8:]]) if options.v else f" {lines[-1][:150]}"
                print(f"{report['verdict']} {report['name']}:{shown}", flush=True)
            elif options.v and report["seconds"] > SLOW_SECONDS:
                print(f"slow {report['name']}: {report['seconds']:.0f} s, {report['mode']}")
        modules += bool(counts["passed"])
        totals += counts
        if options.v and counts["passed"]:
            print(f"{module}: {summary(counts)}", flush=True)
    print(f"Python {options.version}, {modules} modules: {summary(totals)}")
    # A sample is too small for a share: one known failure may fall into it.
    allowed = max((totals["passed"] + totals["failed"]) * (1 - REQUIRED_SHARE), options.share < 1)
    return int(not totals["passed"] or totals["fault"] > 0 or totals["failed"] > allowed)


if __name__ == "__main__":
    sys.exit(main())
