"""For the tests that need a GPU, real or simulated."""

import contextlib
import copy
import sys

import pytest
import torch
from checking import assert_same

import emberjit

IS_SIMULATED = "simulated" in sys.modules

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="looks inside the simulated GPUs")


def randn(*sizes, device="cuda", **options):
    return torch.randn(*sizes, device=device, **options)


def observed(function, args, seed):
    torch.manual_seed(seed)
    result = function(*args)
    return {"result": result, "args": args, "next": torch.rand(1, device="cuda")}


def agree(function, make, calls=4, *, jitted=None, fused=True):
    """Compare with eager on the arguments that `make` gives for each call's number."""
    jitted = jitted or emberjit.jit(function, strict=True)
    for call in range(calls):
        before, args = emberjit.stats(jitted).replayed, make(call)
        expected = observed(function, copy.deepcopy(args), call)
        assert_same(expected, observed(jitted, args, call))
    assert emberjit.stats(jitted).replayed > before, report(jitted)
    assert not fused or is_fused(jitted), report(jitted)
    return jitted


def report(jitted):
    return str(emberjit.explain(jitted))


def is_fused(jitted):
    """Whether it has kernels on a GPU, and all have passed their check against eager."""
    text = report(jitted)
    return emberjit.stats(jitted).kernels and "on the GPU" in text and "torch's own" not in text


@contextlib.contextmanager
def never_waiting():
    if IS_SIMULATED:
        with logged() as log:
            yield
        assert "wait" not in [entry.kind for entry in log]
    else:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def logged():
    """What the simulated GPUs are asked to do."""
    log, found = sys.modules["simulated"].queues.log, []
    log.clear()
    yield found
    found += log


@contextlib.contextmanager
def tf32():
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before
