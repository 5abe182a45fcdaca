"""A seeded sample of CPython's own tests. `make test-cpython` runs them all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks")
def test_sample_of_cpythons_tests_passes():
    command = [sys.executable, Path(__file__).with_name("cpython.py"), "--quick", "-v"]
    run = subprocess.run(command, capture_output=True, text=True)
    if "has its `test` package installed" in run.stderr and not os.environ.get("CI"):
        pytest.skip(run.stderr)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
