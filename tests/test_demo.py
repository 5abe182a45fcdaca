import pytest
import torch

import emberjit
from emberjit import demo


def test_the_demo_reports_both_programs(capsys):
    demo.main()
    report = capsys.readouterr().out
    for expected in "transformer", "GELU and RMS norm", "speed-up", "warm-up", "agree with eager":
        assert expected in report


def test_a_disagreement_stops_the_demo(monkeypatch):
    monkeypatch.setattr(emberjit, "jit", lambda program, strict: lambda x: program(x) + 0.01)
    with pytest.raises(AssertionError, match="not close"):
        demo.compare(demo.gelu_then_norm, [torch.ones(2, 8)])
