"""Profilers, logs, warnings, debuggers and coverage tools, around a jitted function."""

import io
import logging
import pdb
import subprocess
import sys
import warnings

import pytest
import torch
from checking import assert_same
from torch import nn

from emberjit import explain, jit, stats

X = torch.linspace(-1, 1, 40)


def test_kernels_have_names_in_torchs_profiler():
    model = nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 900), nn.GELU(), nn.LayerNorm(900))
    jitted, ids = jit(model, strict=True), torch.arange(9).repeat(3)
    for _ in range(2):
        jitted(ids).square().sum().backward()
    before = stats(jitted)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = jitted(ids)
        found.square().sum().backward()
    torch.testing.assert_close(found, model(ids), rtol=1e-4, atol=1e-4)
    names = " ".join(event.name for event in profile.events() if "emberjit::" in event.name)
    assert "gelu" in names and "layer_norm" in names
    assert stats(jitted).compile_seconds == before.compile_seconds


def test_a_check_still_fails_under_the_profiler():
    jitted = jit(lambda x, index: (x[index] * 2).softmax(0).cumsum(0))
    for _ in range(2):
        jitted(X, torch.tensor([1, 2]))
    with torch.profiler.profile(), pytest.raises(IndexError):
        jitted(X, torch.tensor([1, 99]))


def test_recordings_and_fallbacks_are_logged(caplog):
    caplog.set_level(logging.DEBUG, "emberjit")
    jitted = jit(lambda x: x.sin() + 1)
    jitted(X), jitted(X), jitted(X.double())
    jit(lambda x: sys.getrefcount(x))(X)
    records = [one for one in caplog.records if one.name == "emberjit"]
    levels, texts = zip(*((record.levelname, record.getMessage()) for record in records))
    assert levels == ("DEBUG", "DEBUG", "INFO", "INFO")
    for words, text in zip(("recorded a", "1 kernels", "now torch.float64", "plain Python"), texts):
        assert words in text and __file__ in text


def test_a_function_that_keeps_recording_warns_once():
    jitted = jit(lambda x: x.sum() + 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rank in range(1, 40):
            assert jitted(torch.ones([1] * rank)) == 2
    (warning,) = caught
    assert "keeps recording" in str(warning.message) and "x had shape" in str(warning.message)


@pytest.mark.parametrize("strict", [False, True])
def test_a_breakpoint_steps_through_real_frames(monkeypatch, strict):
    def debugged(x):
        y = x + 1
        breakpoint()
        z = y * 2
        return z

    def start():
        commands = io.StringIO("next\nnext\np 'seen', z.shape, len(y)\ncontinue\n")
        debugger = pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False)
        debugger.set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", start)
    tracer = sys.gettrace()
    for jitted in (jit(debugged, strict=strict), jit(lambda x: debugged(x.abs()), strict=strict)):
        for _ in range(3):
            shown = io.StringIO()
            try:
                found = jitted(X.abs())
            finally:
                sys.settrace(tracer)
            assert_same((X.abs() + 1) * 2, found)
            assert "('seen', torch.Size([40]), 40)" in shown.getvalue()
    assert "a native call of" in str(explain(jitted))


WATCHED = """
import coverage, emberjit, torch

@emberjit.jit(strict=True)
def branch(x):
    if x.sum() > 0:
        return x + 1
    return x - 1

for _ in range(2):
    branch(torch.ones(2))
measured = coverage.Coverage(data_file=None, include=__file__)
with measured.collect():
    branch(torch.ones(2))
branch(torch.ones(2))
print(sorted({*measured.get_data().lines(__file__)} & {6, 7, 8}), emberjit.stats(branch).replayed)
"""


def test_coverage_sees_the_lines_and_compiled_code_returns_after_it(tmp_path):
    script = tmp_path / "watched.py"
    script.write_text(WATCHED)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout == "[6, 7] 2\n"
