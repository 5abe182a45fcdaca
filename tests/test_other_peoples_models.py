"""A seeded sample of `make test-architectures`, and of `make test-libraries` what needs no more."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITES = Path(__file__).with_name("suites")


@pytest.mark.parametrize(
    "command",
    [
        "architectures.py --sample 2 --seed 0",
        "architectures.py --gradients -k decoder.GPT2,encoder.Bert",
        "libraries.py -k generate_left,custom",
    ],
)
def test_sample_agrees_with_eager_and_replays(command):
    suite, *arguments = command.split()
    run = subprocess.run(
        [sys.executable, SUITES / suite, *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
