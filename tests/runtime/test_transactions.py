"""A failed check leaves no trace, and the error is eager's own."""

import os
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from checking import agree, assert_same

from emberjit import jit, stats

TABLE = torch.arange(60.0).view(20, 3)


@pytest.mark.parametrize("bad", [20, -21, 2**40, -(2**62)])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda index: F.embedding(index, TABLE) * 2 + 1,
        lambda index: TABLE[index].tanh() + 1,
        lambda index: (TABLE * 2).index_select(0, index) + 1,
        lambda index: TABLE.gather(0, index[:, None]).exp() + 1,
    ],
)
def test_index_out_of_range(lookup, bad):
    counts = agree(lookup, lambda n: (torch.tensor([1, 5, n] * 7),), [0, 3, 19, bad, 4, bad, 7])
    assert counts.kernels and counts.replayed >= 4


@pytest.mark.parametrize("size", [8, 100_000])
def test_writes_and_draws_before_a_failure_happen_once(size):
    def apply(total, index, log):
        total.add_(torch.rand(size))
        log.append("before")
        picked = TABLE[index]
        total.mul_(2)
        log.append("after")
        return picked

    def make(n):
        return torch.ones(size), torch.tensor([n]), []

    assert agree(apply, make, [0, 1, 2, 99, 3, 99, 4]).replayed >= 4


def test_a_rollback_restores_version_counters():
    @jit(strict=True)
    def apply(total, index):
        total.add_(1)
        return TABLE[index]

    for n in (0, 1, 2):
        apply(torch.ones(4), torch.tensor([n]))
    total = torch.ones(4)
    with pytest.raises(IndexError):
        apply(total, torch.tensor([99]))
    assert total._version == 1 and total.tolist() == [2.0] * 4


def test_arithmetic_on_data_fails_as_in_python():
    def apply(x, log):
        log.append(1 / x.sum().item())
        return x * log[-1]

    assert (
        agree(apply, lambda n: (torch.full((4,), n), []), [1.0, 2.0, 3.0, 0.0, 4.0]).replayed >= 3
    )


def test_threads_with_different_shapes_and_modes():
    weight = torch.randn(8, 8, requires_grad=True)

    def apply(x):
        y = (x @ weight).tanh()
        return y.softmax(-1) if y.sum() > 0 else y * 2

    jitted, failures = jit(apply, strict=True), []

    def work(number):
        try:
            with torch.set_grad_enabled(bool(number % 2)):
                for call in range(20):
                    x = torch.full((number + call % 3 + 2, 8), call - 9.5)
                    assert_same(apply(x), jitted(x))
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures and stats(jitted).replayed > 80


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_kernels_run_in_a_forked_child():
    jitted, x = jit(lambda x: (x * 2 + 1).relu(), strict=True), torch.ones(1 << 20)
    for _ in range(3):
        jitted(x)
    child = os.fork()
    if not child:
        os._exit(int(jitted(x)[-1].item() != 3 or stats(jitted).replayed != 3))
    assert os.waitpid(child, 0)[1] == 0
