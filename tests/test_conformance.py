"""Runs the conformance cases, each eagerly and jitted in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CONFORMANCE = Path(__file__).parent / "conformance"
GROUPS = sorted(file.stem for file in (CONFORMANCE / "cases").glob("*.py"))
# The runner forks twice for each case. Without this start, every child imports the compiler again,
# and its first collection of garbage copies all of torch's pages.
START = """
import gc, sys
import emberjit.compiler, emberjit.report, emberjit.runtime.guards, llvmlite.binding, torch._dynamo
import run
gc.freeze()
sys.exit(run.main())
"""

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks")


@pytest.fixture(scope="module")
def complaints():
    """The runner's line for each case that is not ok, once it is known that all of them ran."""
    command = [sys.executable, "-c", START, "emberjit"]
    run = subprocess.run(command, cwd=CONFORMANCE, capture_output=True, text=True)
    totals = re.search(r"^(\d+) of ([1-9]\d*) ok, \d+ uncompiled, \d+ wrong$", run.stdout, re.M)
    assert totals, f"the runner did not finish:\n{run.stdout[-2000:]}\n{run.stderr[-4000:]}"
    lines = re.findall(r"^(?:wrong|uncompiled) +\w+\.\w+: .*$", run.stdout, re.M)
    assert len(lines) == int(totals[2]) - int(totals[1]), run.stdout
    return lines


@pytest.mark.parametrize("group", GROUPS)
def test_no_case_is_wrong(complaints, group):
    wrong = [line for line in complaints if re.match(rf"wrong +{group}\.", line)]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("group", GROUPS)
def test_every_case_runs_as_compiled_code(complaints, group):
    lacking = [line for line in complaints if re.match(rf"\w+ +{group}\.", line)]
    assert not lacking, "\n".join(lacking)
