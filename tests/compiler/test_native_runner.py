"""A batch of kernels as one native call, in one parallel region, on one arena."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from planning import CheckFailed, agree
from targets import FOREIGN_TARGETS
from torch import randn

from emberjit.backends.cpu.cache import module_text
from emberjit.backends.cpu.loader import assembly
from emberjit.ir.tensors import Call


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def shuffles(x, ids):
    """Each kernel reads what other threads have just written. The check comes last."""
    for _ in range(4):
        x = (x.flip(0) * 3).softmax(1) + x
    return x[ids + x[0, 0].isnan()]


def batch():
    x, ids = randn(301, 257), torch.tensor([3, 300])
    compiled = agree(shuffles, x, ids)
    assert len(compiled.batches) == 1 and compiled.launches > 4
    return compiled, x, ids


def loops_shared_out(compiled):
    (step,) = compiled.batches
    return step.args[1].owners[0][0]


def test_a_region_gives_the_bits_of_one_thread(threads):
    compiled, x, ids = batch()
    threads(1)
    expected = compiled(x, ids)
    for count in 2, 3, 7:
        threads(count)
        for _ in range(5):
            assert loops_shared_out(compiled) > 1
            assert torch.equal(compiled(x, ids), expected)


def test_a_failed_check_ends_the_region(threads):
    threads(3)
    compiled, x, ids = batch()
    with pytest.raises(CheckFailed):
        compiled(x, ids + 1)
    compiled.check(x, ids)


def test_callers_have_a_team_each(threads):
    threads(2)
    compiled, x, ids = batch()
    inputs = [x + k for k in range(12)]
    expected = [compiled(one, ids) for one in inputs]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda one: compiled(one, ids), inputs), expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_no_region(threads):
    threads(2)
    compiled, x, ids = batch()
    expected = compiled(x, ids).tolist()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(20)
            status = int(compiled(x, ids).tolist() != expected)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_kernels_count_their_time():
    compiled, x, ids = batch()
    before = [kernel.ticks for kernel in compiled.plan.kernels]
    compiled(x, ids)
    assert sum(kernel.ticks for kernel in compiled.plan.kernels) > sum(before) > 0


@pytest.mark.parametrize("target", [one for one in FOREIGN_TARGETS if one.is_arm], ids=str)
def test_arm_reads_the_counter_that_programs_may(target):
    assert "CNTVCT_EL0" in assembly(module_text([], target, with_runner=True), target)


def test_temporaries_of_varying_size_are_in_the_arena():
    def mix(x, y):
        for _ in range(3):
            x = x.flip(0).softmax(1) + y.flip(0).softmax(0).amax()
            y = y.flip(0).softmax(1)
        return x

    compiled = agree(mix, randn(5, 7), randn(11, 3), symbolic=True)
    assert sum(isinstance(step, Call) for step in compiled.plan.steps) == 1
    for first, second in ((2, 3), (40, 51)), ((67, 33), (4, 2)):
        compiled.check(randn(first), randn(second))


def test_a_call_that_nothing_waits_for_does_not_end_a_batch():
    def grow(table, ids):
        rows = table[ids] * 2
        cache, spare = torch.tensor([]), torch.empty(3)
        return torch.cat([cache, rows]).exp(), spare.shape, spare[:0]

    compiled = agree(grow, randn(5, 4), torch.tensor([1, 4]))
    assert len(compiled.batches) == 1 and "tensor" not in compiled.torch_calls
