"""`KeyboardInterrupt`, raised at each of many places in emberjit's own code."""

import contextlib
import gc
import inspect
import random
import signal
import sys

import pytest
import torch
from torch import nn

from emberjit import jit, stats
from emberjit.recorder.tensors.modes import autocast_nesting

PLACES = 40


@contextlib.contextmanager
def interrupting(number):
    """CPython looks for signals when a function starts and when a native call has returned."""
    seen = [0]

    def watch(frame, event, _):
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        is_ours = frame.f_globals.get("__name__", "").startswith("emberjit")
        if is_ours and (starts or event == "c_return"):
            seen[0] += 1
            if seen[0] == number:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        autocast_nesting(),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        gc.isenabled(),
        sys.exception(),
    )


MODEL = nn.Sequential(nn.Linear(8, 16), nn.GELU())


def program(x, log):
    try:
        log.append("entered")
        with torch.no_grad():
            y = MODEL(x) * 2 + 1
            if y.sum() > 0:
                with torch.autocast("cpu"):
                    z = (y @ y.T).float().sin() + 1
                    print(end="")
        return z.tanh() * MODEL(x).sum()
    finally:
        log.append("left")


@pytest.mark.parametrize("earlier_calls", [0, 1, 2], ids=["recording", "compiling", "replaying"])
def test_the_function_stays_usable_and_modes_are_put_back(earlier_calls):
    x, before = torch.rand(4, 8), modes()
    expected = program(x, [])

    def prepared():
        jitted = jit(program, strict=True)
        for _ in range(earlier_calls):
            jitted(x, [])
        return jitted

    for _ in range(2):  # the first time imports, and fills caches
        warm = prepared()
        with interrupting(0) as seen:
            warm(x, [])
    places = range(1, seen[0] * 99 // 100)
    for number in places if earlier_calls == 2 else random.Random(0).sample(places, PLACES):
        jitted = warm if earlier_calls == 2 else prepared()
        with pytest.raises(KeyboardInterrupt) as caught, interrupting(number):
            jitted(x, [])
        assert modes() == before, caught.traceback[-3:]
        torch.testing.assert_close(jitted(x, []), expected)
    torch.testing.assert_close(jitted(x, []), expected)
    assert stats(jitted).replayed and not stats(jitted).fallbacks


def test_a_real_signal_runs_the_programs_handlers():
    def endless(x, log, delay):
        try:
            with torch.no_grad():
                log.append("entered")
                signal.setitimer(signal.ITIMER_VIRTUAL, delay)
                while x.sum() > 0:
                    x = (x @ x).softmax(0)
        finally:
            log.append("left")

    jitted, before = jit(endless, strict=True), modes()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for delay in (0.3, 0.011, 0.017, 0.023):
            with pytest.raises(KeyboardInterrupt):
                jitted(torch.ones(30, 30), log := [], delay)
            assert (modes(), log) == (before, ["entered", "left"])
    finally:
        signal.signal(signal.SIGVTALRM, previous)
