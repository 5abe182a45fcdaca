"""Runs code in a process that can import neither these tests nor transformers."""

import subprocess
import sys
import textwrap

PRELUDE = """
import sys
sys.modules["transformers"] = None
import emberjit, torch
from emberjit.saving import trace_save_restore_function_map
"""


def run_elsewhere(folder, code):
    command = [sys.executable, "-I", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
