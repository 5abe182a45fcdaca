"""What happens on a GPU when something is missing or goes wrong."""

import os
import subprocess
import sys

import pytest
import torch
from checking import assert_same
from devices import (
    IS_SIMULATED,
    agree,
    is_fused,
    logged,
    needs_gpu,
    needs_simulation,
    randn,
    report,
)

import emberjit
from emberjit.backends.cuda import availability, driver, launcher, nvrtc
from emberjit.ir.loops import Scalar
from emberjit.runtime.cuda import runs

pytestmark = needs_gpu
simulated = sys.modules.get("simulated")


@pytest.fixture(autouse=True)
def asked_anew():
    caches = availability._is_usable, availability.warn_once, nvrtc.unavailable
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def swish(x):
    return x * x.sigmoid() + 1


def without_bindings(patch):
    patch.setitem(sys.modules, "cuda.bindings", None)


def without_nvrtc(patch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    patch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (without_bindings, r'pip install "emberjit\[cuda\]"'),
        (without_nvrtc, "pip install .*nvidia-cuda-nvrtc"),
        (lambda patch: patch.setattr(driver, "api", object), "no attribute 'cuDriverGetVersion'"),
        (lambda patch: patch.setattr(driver, "version", lambda: 11080), "for CUDA 11.8; update"),
        (lambda patch: patch.setattr(driver.gpu(0), "capability", (3, 5)), "capability 3.5"),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "ROCm"),
    ],
)
def test_unfused_after_one_warning(spoil, advice, monkeypatch):
    def program(x, host):
        return swish(x), torch._foreach_mul([x, x], 2), swish(host)

    spoil(monkeypatch)
    with pytest.warns(RuntimeWarning, match=advice) as warned:
        for _ in range(2):
            jitted = agree(program, lambda call: [randn(5), torch.randn(5)], fused=False)
    assert len(warned) == 1 and emberjit.stats(jitted).kernels == 1


def test_a_wrong_kernel_is_caught_and_nothing_of_it_stays(monkeypatch):
    def program(x, total, scale):
        total += x * scale + torch.rand_like(x)
        return swish(total)

    def off_by_one(argument, right=launcher._as_sum):
        is_float = isinstance(argument, Scalar) and argument.is_float
        return right(Scalar(argument.value.hint + 1, True) if is_float else argument)

    monkeypatch.setattr(launcher, "_as_sum", off_by_one)
    with pytest.warns(RuntimeWarning, match="unfused, with eager's results: compiled code differs"):
        jitted = agree(program, lambda call: [randn(9), randn(9), 0.5 * call], 6, fused=False)
    assert "are torch's own" in report(jitted)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "error", "reason"),
    [
        (nvrtc, "compile_kernels", nvrtc.CompileError("no builtins"), "no builtins"),
        (driver.Gpu, "load", RuntimeError("unsupported toolchain"), "unsupported toolchain"),
        (launcher, "_native_loop", RuntimeError("no cuLaunchKernel"), "no cuLaunchKernel"),
        (runs.Verifier, "compare", RuntimeError("it waits"), "it waits"),
        (runs.Verifier, "expect", torch.OutOfMemoryError(), "memory is short"),
        (runs.Verifier, "compare", ValueError(), "cannot be checked"),
    ],
)
def test_whatever_fails_leaves_torchs_calls(owner, name, error, reason, monkeypatch):
    def program(x, total):
        return total.add_(x.cos() * len(reason))

    agree(swish, lambda call: [randn(5)])
    monkeypatch.setattr(owner, name, raising(error))
    jitted = emberjit.jit(program)
    with pytest.warns(RuntimeWarning, match=f"with eager's results.*{reason}") as warned:
        agree(program, lambda call: [randn(9), randn(9)], 6, jitted=jitted, fused=False)
    assert len(warned) == 1 and not is_fused(jitted)


def test_rounding_that_a_later_call_amplifies_is_no_fault():
    jitted = emberjit.jit(lambda x: (x - x.mean()).sum().mul(x).add(1e-30).sign(), strict=True)
    for _ in range(3):
        jitted(randn(3000))
    assert is_fused(jitted), report(jitted)


def test_running_out_of_memory():
    def program(x, count):
        return swish(x.expand(count, -1)).clone()

    jitted = agree(program, lambda call: [randn(64), 2 + call])
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        jitted(randn(64), 1 << 40)
    agree(program, lambda call: [randn(64), 2 + call], jitted=jitted)


def test_integer_division_by_zero_is_no_assertion():
    def program(a, b):
        return (a // b + 1) * 2

    jitted = agree(program, lambda call: [_ones() * 7, _ones() * 2])
    assert "kernel check" not in report(jitted)
    if not IS_SIMULATED:  # where the CPU's kernel would raise
        assert_same(program(_ones(), _ones() * 0), jitted(_ones(), _ones() * 0))


def _ones():
    return torch.ones(5, dtype=torch.int64, device="cuda")


_BAD_INDEX = """
import emberjit, torch
lookup = emberjit.jit(lambda table, rows: table[rows] * 2 + 1)
table, rows = torch.ones(4, 8, device="cuda"), torch.arange(3, device="cuda")
for _ in range(3):
    lookup(table, rows)
lookup(table, rows + (1 << 40))
torch.cuda.synchronize()
"""


def test_a_bad_index_asserts_on_the_device():
    """The assertion spoils the GPU for its whole process. The shim sees any stray access."""
    if IS_SIMULATED:
        with pytest.raises(torch.AcceleratorError, match="device-side assert triggered"):
            exec(_BAD_INDEX, {})
        simulated.queues.Device.error = 0
    else:
        done = subprocess.run([sys.executable, "-c", _BAD_INDEX], capture_output=True, text=True)
        assert "device-side assert triggered" in done.stderr


@needs_simulation
def test_a_forked_child_never_reaches_the_driver():
    jitted, x = agree(swish, lambda call: [randn(5)]), randn(5)
    if not (child := os.fork()):
        try:
            with logged() as log:
                jitted(x)
            os._exit(int([entry.kind for entry in log] != ["sigmoid", "mul", "add"]))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_kernels_have_their_names_in_the_profiler():
    jitted, x = agree(swish, lambda call: [randn(5)]), randn(5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [jitted(x) for _ in range(2)]
    assert_same(swish(x), results[1])
    assert "emberjit::sigmoid_mul_add" in [event.name for event in profile.events()]
