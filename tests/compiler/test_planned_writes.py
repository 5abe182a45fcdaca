"""Writes in place, aliasing, version counters, and checks that fail."""

import threading

import pytest
import torch
import torch.nn.functional as F
from planning import CheckFailed, Compiled, agree
from torch import randn


def test_chain_of_writes_to_a_strided_input_is_one_kernel():
    strided = randn(8, 40)[1::2, 3::3]
    agree(lambda x: x.mul_(0.5).add_(1).clamp_(max=1.9), strided, launches=1, exact=True)


def test_reads_keep_their_place_among_writes():
    def edit(x):
        mirrored, centred = x.flip(0), x - x.amax()
        x.copy_(mirrored)
        shifted = x.roll(1)
        x.zero_().add_(shifted * 2)
        return centred, mirrored + x

    agree(edit, randn(40), exact=True)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.copy_((x + x.t() * 2) / 3),
        lambda x: x[1:].copy_(x[:-1] * 2),
        lambda x: x.sub_(x[0] * 1),
        lambda x: x.sub_(x.amax(0) * 2),
        lambda x: x.copy_(torch.cat([x[3:], x[:3]]) + 1),
    ],
)
def test_write_that_depends_on_other_elements_of_its_target(edit):
    agree(edit, randn(19, 19), exact=True)


def test_value_is_computed_before_torch_overwrites_its_source():
    def edit(x):
        before = x * 2 + 1
        x.cumsum_(0)
        return before - x

    agree(edit, randn(12))


def test_write_through_a_view_reaches_its_siblings():
    def edit(x):
        y = x * 2
        column, flat = y[:, 1], y.view(-1)
        early = column + 1
        flat[::5].fill_(9)
        y.t()[1:3].sub_(x[:, 0])
        y.diagonal().neg_()
        return early, column + 1, flat

    agree(edit, randn(4, 6), exact=True)


def test_escaping_views_share_their_base():
    def split(x):
        y = x.exp() + 1
        return y.chunk(3, dim=1), y.t()

    chunks, transposed = agree(split, randn(4, 6))(randn(4, 6))
    assert chunks[1]._base is transposed._base is not None


def test_equal_expressions_stay_separate_tensors():
    def build(x):
        a, b = x.sin() + 1, x.sin() + 1
        return a.mul_(2), b, (x + 0).clone(), a

    agree(build, randn(40))


def test_changing_a_tensor_that_autograd_saved_is_noticed():
    def spoil(x, weight):
        hidden = x * 2 + 1
        loss = (hidden * weight).sum()
        hidden.mul_(3).add_(1)
        return loss

    args = randn(5), randn(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        agree(spoil, *args)(*args).backward()


def test_writes_in_inference_mode():
    with torch.inference_mode():
        x = torch.ones(9)
        result = Compiled(lambda x: x.mul_(2) + 1, x)(x)
    assert result.is_inference() and x.tolist() == [2] * 9


@pytest.mark.parametrize("bad", [-1, 7, 1 << 40, -(1 << 62)])
@pytest.mark.parametrize("where", [0, 8, 10])
def test_index_out_of_range_fails_before_any_write(bad, where):
    def look_up(ids, table, count):
        rows = F.embedding(ids, table) * 2
        count.add_(1).mul_(2)
        return rows[:1] + 1

    ids, table, count = torch.randint(7, (11,)), randn(7, 5), torch.zeros(11)
    compiled = agree(look_up, ids, table, count)
    ids[where] = bad
    with pytest.raises(CheckFailed):
        compiled(ids, table, count)
    assert not count.any() and count._version == 0


def test_unused_division_by_zero_still_fails():
    def divide(a, b):
        (a + 1) // b
        return a * 2 + 1

    a, b = torch.arange(21), torch.ones(21, dtype=torch.int64)
    compiled = agree(divide, a, b)
    b[20] = 0
    with pytest.raises(CheckFailed):
        compiled(a, b)


def test_write_does_not_overtake_a_call_that_fails():
    def factor(x, matrix):
        doubled = x * 2 + 1
        lower = torch.linalg.cholesky(matrix)
        x.copy_(doubled)
        return lower

    x = torch.ones(6)
    compiled = agree(factor, x, torch.eye(3))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(x, -torch.eye(3))
    assert x.tolist() == [1] * 6


def test_random_calls_keep_their_order():
    def noisy(x):
        first = torch.rand_like(x * 2 + 1)
        return torch.randn(9) * 2 + first * x

    x = randn(9)
    compiled = Compiled(noisy, x)
    torch.manual_seed(0)
    actual = compiled(x)
    torch.manual_seed(0)
    assert compiled.launches and torch.equal(actual, noisy(x))


def test_threads_do_not_share_temporaries():
    def centre(x):
        y = x * x + x
        return y - y.amax(0) + (x @ x).amin()

    inputs = [torch.randint(9, (200, 200)).float() for _ in range(4)]
    compiled, agreed = agree(centre, inputs[0]), []

    def work(x):
        expected = centre(x)
        agreed.extend(torch.equal(compiled(x), expected) for _ in range(20))

    workers = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert agreed == [True] * 80
