"""What is dropped is freed, and long use adds nothing. `make test-endurance` runs it in full."""

import collections
import gc
import os
import weakref

import psutil
import pytest
import torch
from torch import nn

from emberjit import jit, stats
from emberjit.backends.cpu import cache
from emberjit.backends.cpu.target import host_target
from emberjit.runtime.api import dispatcher_of

IN_FULL = bool(os.environ.get("ENDURANCE"))


def growth(work, count):
    """Objects and resident bytes that `count` rounds add, after a fifth as many have warmed up."""

    def used():
        gc.collect()
        return len(gc.get_objects()), psutil.Process().memory_info().rss

    for number in range(count // 5):
        work(number)
    before = used()
    for number in range(count // 5, count + count // 5):
        work(number)
    objects, resident = (late - early for late, early in zip(used(), before))
    print(f"{count:,} rounds: {objects} objects, {resident / 2**20:.1f} MiB")
    return objects, resident


def branching(x, step):
    y = (x * step).softmax(-1) + 1
    return y.sum(0) if y.max() > 0 else y


def test_over_many_calls():
    jitted, x, count = (
        jit(branching, strict=True),
        torch.rand(4, 8),
        1_000_000 if IN_FULL else 30_000,
    )
    objects, resident = growth(lambda number: jitted(x, number), count)
    assert objects < 100 and resident < 4 << 20 and stats(jitted).replayed > count


def test_over_many_shapes():
    jitted, count = jit(branching, strict=True), 10_000
    objects, resident = growth(lambda n: jitted(torch.ones(2 + n % 110, 2 + n // 110), 2), count)
    assert objects < 100 and resident < 8 << 20 and stats(jitted).replayed > count


def test_over_many_functions(monkeypatch):
    spare = collections.deque(maxlen=cache.SPARE if IN_FULL else 4)
    monkeypatch.setattr(cache.cache_for(host_target()), "_latest", spare)

    def work(number):
        jitted = jit(lambda x: (x * number).sin() + 1, strict=True)
        for _ in range(2):
            jitted(torch.ones(5 + number))
        assert stats(jitted).kernels

    objects, resident = growth(work, 1000 if IN_FULL else 50)
    assert objects < 100 and resident < 8 << 20


@pytest.mark.parametrize("trains", [False, True])
def test_deleting_a_model_frees_its_tensors_and_code(trains):
    model = jit(nn.Sequential(nn.Linear(8, 900), nn.GELU(), nn.LayerNorm(900)), strict=True)
    gc.disable()
    try:
        with torch.set_grad_enabled(trains):
            for _ in range(3):
                x = torch.rand(37, 8)
                y = model(x)
                if trains:
                    y.sum().backward()
                passing = weakref.ref(x), weakref.ref(y)
                del x, y
                assert [one() for one in passing] == [None, None]
        weights = list(map(weakref.ref, model.parameters()))
        (replay,) = dispatcher_of(model).replays
        code = [weakref.ref(one) for one in (dispatcher_of(model), replay.run, *replay.kernels)]
        del model, replay
        assert not any(one() is not None for one in weights)
    finally:
        gc.enable()
    gc.collect()
    assert len(code) > 2 and not any(one() for one in code)
