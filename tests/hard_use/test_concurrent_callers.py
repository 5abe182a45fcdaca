"""Threads, processes, coroutines and calls from inside a call."""

import asyncio
import contextlib
import contextvars
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from emberjit import jit, stats

MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


@pytest.fixture
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_with_their_own_shapes_and_modes(quick_switches):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 600), nn.GELU(), nn.LayerNorm(600), nn.Linear(600, 8))

    def program(x, log):
        y = model(x)
        with torch.no_grad():
            scale = y.abs().mean()
        if x.sum() > 0:
            log.append(len(x))
        return (y / scale).softmax(-1)

    jitted, start = jit(program, strict=True), threading.Barrier(8)

    def work(number):
        generator = torch.Generator().manual_seed(number)
        start.wait()
        for call in range(12):
            x = torch.randn(30 + number + call % 2, 32, generator=generator)
            with MODES[number % 3]():
                outcomes = []
                for function in (jitted, program):
                    y = function(x, log := [])
                    grads = y.requires_grad and torch.autograd.grad(y[0, 0], model[0].weight)
                    flags = y.requires_grad, y.is_inference(), torch.is_grad_enabled()
                    outcomes.append((y, grads, log, flags))
            torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert stats(jitted).replayed > 60


def test_a_call_that_waits_for_another_threads_recording():
    @jit(strict=True)
    def relay(x, pool):
        y = x.sin() + 1
        return y if pool is None else pool.submit(relay, y.double(), None).result(60) * 2

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            found = relay(torch.ones(3), pool)
    torch.testing.assert_close(found, ((torch.ones(3).sin() + 1).double().sin() + 1) * 2)


def test_calls_from_native_code_inside_a_call():
    """Each level holds temporaries of the same segment while the next one runs."""

    def make(wrap):
        @wrap
        def program(x, levels):
            y = (x * 2).softmax(-1).cumsum(-1).log_softmax(0)
            inner = contextvars.Context().run(program, x + 1, levels - 1) if levels else 0
            return (y + inner).softmax(0)

        return program

    jitted, x = make(jit(strict=True)), torch.randn(20, 30)
    for _ in range(3):
        torch.testing.assert_close(jitted(x, 4), make(lambda f: f)(x, 4))
    assert stats(jitted).replayed >= 5


def test_recursion():
    def make(wrap):
        @wrap
        def halve(x):
            return x.sum() if len(x) == 1 else halve(x[::2].sin()) - halve(x[1::2] * 2)

        return halve

    jitted, x = make(jit(strict=True)), torch.randn(16)
    for _ in range(3):
        torch.testing.assert_close(jitted(x), make(lambda f: f)(x))
    assert stats(jitted).replayed == 2


@jit(strict=True)
def augment(x):
    return (x.sin() * 2 + 1).tanh()


def in_child(x):
    before = stats(augment).replayed
    results = [augment(x) for _ in range(3)]
    return results[-1].flatten()[:50].tolist(), stats(augment).replayed - before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_started_after_compiling(method):
    x = torch.randn(600, 600)
    for _ in range(3):
        expected = augment(x)
    with multiprocessing.get_context(method).Pool(1) as pool:
        found, replayed = pool.apply_async(in_child, (x,)).get(300)
    torch.testing.assert_close(torch.tensor(found), expected.flatten()[:50])
    assert replayed == {"fork": 3, "spawn": 2}[method]


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return augment(torch.full((index % 2 + 300, 300), index / 8))[0], stats(augment).replayed


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*worker processes")
def test_data_loader_workers():
    before = stats(augment).replayed
    loader = torch.utils.data.DataLoader(Augmented(), 4, num_workers=2, timeout=300)
    rows, replayed = map(torch.cat, zip(*loader))
    torch.testing.assert_close(rows[:, 0], augment.__wrapped__(torch.arange(8) / 8))
    assert replayed.max() > before


def test_async_callers():
    @jit(strict=True)
    async def serve(x):
        await asyncio.sleep(0)
        return augment(x) + await asyncio.to_thread(augment, x * 2)

    async def main():
        return await asyncio.gather(*map(serve, inputs))

    inputs, before = [torch.randn(size, 4) for size in range(2, 12)], stats(augment).replayed
    plain = augment.__wrapped__
    torch.testing.assert_close(asyncio.run(main()), [plain(x) + plain(x * 2) for x in inputs])
    assert stats(augment).replayed > before + 10
