"""The table's kernels, on large batches, on threads, and on contents that no table would have."""

import pytest
import torch
from embedding_reference import INT64, ids
from targets import FOREIGN_TARGETS

from emberjit import DynamicEmbedding
from emberjit.backends.cpu.loader import compile_object
from emberjit.backends.cpu.tables import buckets, recency, routines, rows


def churn(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.manual_seed(0)
        table, seen = DynamicEmbedding(3, max_size=70_000), []
        with torch.no_grad():
            for _ in range(4):
                given = torch.randint(120_000, (3, 30_000)) << 32
                seen += table(given[0]), table.bag(given[0].view(-1, 6))
                table.insert(given[1], values := torch.randn(30_000, 3))
                last = dict(zip(given[1].tolist(), range(30_000)))
                assert torch.equal(table.eval()(ids(*last)), values[list(last.values())])
                table.train().erase(given[2, :5000])
                assert not table.contains(given[2, :5000]).any()
        return seen, table.state_dict()
    finally:
        torch.set_num_threads(before)


def test_results_do_not_depend_on_threads():
    torch.testing.assert_close(churn(1), churn(3), rtol=0, atol=0)


@pytest.mark.parametrize("width, offset", [(32, 0), (32, 1), (20, 0)])
def test_rows_are_streamed_only_as_whole_lines(width, offset, monkeypatch):
    monkeypatch.setattr(rows, "_UNCACHED_BYTES", 0)
    whole, numbers = torch.zeros(offset + 101 * width), torch.arange(5000) % 102 - 1
    matrix, values = whole[offset:-width].view(100, width), torch.randn(5000, width)
    rows.scatter(matrix, numbers, values)
    last = dict(zip(numbers.tolist(), range(5000)))
    assert torch.equal(matrix, values[[last[row] for row in range(100)]])
    assert not whole[-width:].any()


def passes(table):
    """How many buckets all ids together have found full."""
    return int(table._table.index._buckets.view(torch.int32)[:, -1].sum())


@pytest.mark.parametrize("stride", [1, 1 << 32, 1 << 48, (1 << 32) + 1, -0x61C8864680B583EB])
def test_patterned_ids_spread_like_random_ones(stride):
    table = DynamicEmbedding(3)
    table.insert(torch.arange(30_000) * stride, torch.zeros(30_000, 3))
    assert len(table) == 30_000 and passes(table) < 0.2 * len(table)


def test_erasing_leaves_no_trace():
    table = DynamicEmbedding(3)
    for start in range(0, 200_000, 5000):
        table.erase(torch.arange(start - 20_000, start - 15_000))
        table.insert(torch.arange(start, start + 5000), torch.zeros(5000, 3))
    assert len(table.weight) == 20_000 and passes(table) < 0.4 * len(table)
    table.erase(table.keys())
    assert passes(table) == 0


def fenced(*shape, dtype=torch.int64):
    """Garbage between margins, and a test that the margins are as they were."""
    whole = torch.randint(-3, 12, (shape[0] + 128, *shape[1:]))
    wild = torch.randint(INT64.min, INT64.max, whole.shape)
    whole = torch.where(torch.rand(whole.shape) < 0.3, wild, whole).to(dtype)
    margins = whole[:64].clone(), whole[-64:].clone()
    return whole[64:-64], lambda: all(map(torch.equal, margins, (whole[:64], whole[-64:])))


def test_garbage_keeps_kernels_within_their_buffers():
    torch.manual_seed(0)
    for _ in range(30):
        (table, nodes, matrix), checks = zip(
            fenced(3, buckets.WORDS), fenced(8, recency.WORDS), fenced(8, 3, dtype=torch.float32)
        )
        given, numbers, bounds = (fenced(40)[0] for _ in range(3))
        buckets.place(table, given, numbers)
        buckets.move(fenced(5, buckets.WORDS)[0], table)
        buckets.find(table, given, None), buckets.remove(table, given)
        assert len(buckets.absent_once(given, -torch.ones_like(given), 2)) == 2
        recency.touch(nodes, numbers), recency.forget(nodes, given)
        assert all(0 <= row < 7 for row in recency.oldest(nodes, 20, 5, numbers))
        rows.scatter(matrix, numbers, torch.ones(40, 3))
        assert not rows.gather(matrix, numbers, (40,))[(numbers < 0) | (numbers >= 8)].any()
        rows.pool(matrix, numbers, bounds, "sum", torch.ones(5))
        assert all(check() for check in checks)


def test_a_freed_storage_is_refused():
    given = torch.arange(100)
    given.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError):
        DynamicEmbedding(3)(given)


@pytest.mark.parametrize("target", FOREIGN_TARGETS[::2], ids=str)
def test_kernels_compile_for_other_machines(target):
    one, table, half = (torch.int64, 1), (torch.int64, buckets.WORDS), (torch.float16, 67)
    for routine, kinds, constants in [
        (buckets._find, [table, None, one, one, None], {"pads": True}),
        (buckets._place, [table, None, one, one], {}),
        (rows._scatter, [table, one, table], {"streams": True}),
        (rows._pool, [half, one, one, half], {"mode": "max"}),
    ]:
        assert isinstance(routine, routines.Routine)
        assert compile_object(routine.text(kinds, constants, target), target)
