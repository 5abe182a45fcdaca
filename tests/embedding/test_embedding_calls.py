"""Each method of DynamicEmbedding, with good input and bad."""

import copy
import doctest
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from embedding_reference import INT64, ids
from torch import nn

from emberjit import DynamicEmbedding
from emberjit.maps._embedding import module, weights


@pytest.fixture(params=["kernels", "torch"])
def rows_by(request, monkeypatch):
    """Rows on another device are read and written by torch's calls."""
    if request.param == "torch":
        monkeypatch.setattr(weights, "kernels_of", lambda weight: None)


def test_docstring_examples():
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for test in finder.find(DynamicEmbedding, module=False, globs=vars(module)):
        if "DynamicEmbedding(" in test.docstring:
            runner.run(test)
    assert runner.tries > 10 and not runner.failures


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (5,), (2, 3, 2)])
def test_ids_of_any_shape(shape, rows_by):
    table, given = DynamicEmbedding(3), torch.randint(INT64.min, INT64.max, shape)
    assert torch.equal(table.eval()(given), torch.zeros(*shape, 3)) and len(table) == 0 and table
    rows = table.train()(given)
    assert rows.shape == (*shape, 3) and rows.is_contiguous() and len(table) == given.numel()
    assert torch.equal(table.contains(given), torch.ones(shape, dtype=torch.bool))
    rows.mul_(2).sum().backward()
    assert torch.equal(table.weight.grad, torch.full((len(table), 3), 2.0))


def test_ids_of_any_layout_and_value(rows_by):
    table = DynamicEmbedding(3)
    given = ids(INT64.min, INT64.max, 0, -1, -2, 1 << 32)
    rows = table(given)
    assert torch.equal(table.keys(), given) and len(rows.unique(dim=0)) == len(given)
    assert torch.equal(table(given.view(2, 3).t()), rows.view(2, 3, 3).transpose(0, 1))
    assert torch.equal(table(given[3].expand(4)), rows[3].expand(4, 3))
    assert torch.equal(table(given[2:5].int()), rows[2:5])


def test_the_last_of_several_inserts_wins(rows_by):
    table = DynamicEmbedding(3).eval()
    table.insert(ids(4, 9, 4), torch.arange(9).view(3, 3))
    table.insert(ids(9, 4, 1), table.weight[[0, 1, 1]])
    table.insert(ids(1, 4, 9), table.weight)
    assert table(ids(1, 4, 9, 0))[:, 0].tolist() == [3, 6, 3, 0]


def test_rows_may_be_the_tables_own_from_before_it_grew(rows_by):
    table = DynamicEmbedding(1)
    table.insert(ids(1, 2), torch.tensor([[1.0], [2.0]]))
    table.insert(ids(2, 3), table.weight)
    assert table(ids(1, 2, 3)).tolist() == [[1], [1], [2]]


@pytest.mark.parametrize("dtype, dim", [(torch.float32, 133), (torch.bfloat16, 1)], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "scaled", "learned scales"])
def test_bags_are_embedding_bags(mode, dtype, dim, rows_by):
    table = DynamicEmbedding(dim, padding_id=0, dtype=dtype)
    table.insert(torch.arange(1, 9), torch.randn(8, dim))
    # Id 9 is unseen, and so counts as a row of zeros.
    weight = F.pad(table.weight.detach(), (0, 0, 1, 1)).float().requires_grad_()
    given, offsets = ids(1, 2, 0, 2, 0, 0, 9, 3, 8, 7), ids(0, 0, 4, 6, 10)
    scales = theirs = None
    if "scale" in mode:
        scales = torch.rand(10, dtype=dtype, requires_grad=mode != "scaled")
        mode, theirs = "sum", scales.detach().float().requires_grad_()
    options = {"mode": mode, "per_sample_weights": theirs, "padding_idx": 0}
    expected = F.embedding_bag(given, weight, offsets, **options)
    found = table.eval().bag(given, offsets, mode, scales)
    with torch.no_grad():
        torch.testing.assert_close(table.bag(given, offsets, mode, scales), found)
    tolerance = {} if dtype == torch.float32 else {"atol": 0.05, "rtol": 0.05}
    torch.testing.assert_close(found.float(), expected, **tolerance)
    factors = torch.randn(5, dim)
    ((found + expected) * factors).sum().backward()
    torch.testing.assert_close(table.weight.grad.float(), weight.grad[1:9], **tolerance)
    if scales is not None and scales.requires_grad:
        torch.testing.assert_close(scales.grad.float(), theirs.grad, **tolerance)


def test_each_row_of_a_matrix_is_a_bag():
    table, given = DynamicEmbedding(3), torch.arange(6).view(3, 2)
    torch.testing.assert_close(table.bag(given), table(given).mean(1))
    assert torch.equal(table.bag(given[:, :0], mode="max"), torch.zeros(3, 3))
    assert table.bag(ids(), ids()).shape == (0, 3)


def test_second_derivatives():
    table = DynamicEmbedding(3, dtype=torch.float64)
    table(ids(5, 6, 7))

    def compute(weight):
        rows = torch.func.functional_call(table, {"weight": weight}, ids(7, 5, 7))
        return rows.sin()

    assert torch.autograd.gradgradcheck(compute, table.weight.detach().requires_grad_())


BAD_CALLS = {
    "ids must be a tensor": lambda table: table([1]),
    "ids must be int64": lambda table: table(torch.ones(1)),
    "dense tensor": lambda table: table.erase(ids(1).to_sparse()),
    r"rows must have shape \(1, 3\)": lambda table: table.insert(ids(8), torch.ones(3)),
    "rows must be real": lambda table: table.insert(ids(8), torch.ones(1, 3) * 1j),
    "padding_id, 0": lambda table: table.insert(ids(8, 0), torch.ones(2, 3)),
    "mode must be": lambda table: table.bag(ids(8), ids(0), "min"),
    "need offsets": lambda table: table.bag(ids(8)),
    "offsets must be None": lambda table: table.bag(ids(8).view(1, 1), ids(0)),
    "one or two dimensions": lambda table: table.bag(torch.tensor(8), ids(0)),
    "start at 0": lambda table: table.bag(ids(8, 9), ids(1)),
    "never fall": lambda table: table.bag(ids(8, 9), ids(0, INT64.max, INT64.min, 1)),
    "number of ids, 2": lambda table: table.bag(ids(8, 9), ids(0, 3)),
    "needs mode 'sum'": lambda table: table.bag(ids(8), ids(0), "max", torch.ones(1)),
    "shape of ids": lambda table: table.bag(ids(8), ids(0), "sum", torch.ones(2)),
    "must be torch.float32": lambda table: table.bag(ids(8), ids(0), "sum", ids(1)),
    "uses 4 ids .* max_size is 3": lambda table: table(ids(1, 7, 8, 9)),
    "torch.func": lambda table: torch.vmap(table)(ids(8, 9)),
    "not its own parameter": lambda table: torch.func.functional_call(
        table, {"weight": torch.ones(2, 3)}, ids(8)
    ),
    r"given the shape \(1, 3\)": lambda table: torch.func.functional_call(
        table, {"weight": torch.ones(1, 3)}, ids(2)
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_changes_nothing(message):
    table = DynamicEmbedding(3, max_size=3, padding_id=0)
    table(ids(1, 2))
    before = copy.deepcopy(table.state_dict())
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        BAD_CALLS[message](table)
    torch.testing.assert_close(table.state_dict(), before)


@pytest.mark.parametrize(
    "options",
    [{"dim": 0}, {"dim": 2.0}, {"max_size": 0}, {"padding_id": 1 << 63}, {"initializer": 1}],
    ids=str,
)
def test_bad_settings(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DynamicEmbedding(**{"dim": 3, **options})


@pytest.mark.parametrize(
    "initializer, message",
    [
        (lambda rows: rows[0], "return a tensor of that shape"),
        (lambda rows: 1 / 0, "division"),
    ],
)
def test_a_failing_initializer_evicts_nothing(initializer, message):
    table = DynamicEmbedding(3, max_size=1, initializer=initializer)
    table.insert(ids(1), torch.ones(1, 3))
    with pytest.raises((ValueError, ZeroDivisionError), match=message):
        table(ids(2))
    assert table.keys().tolist() == [1] and table(ids(1)).tolist() == [[1, 1, 1]]


def test_an_initializer_cannot_change_its_table():
    table = DynamicEmbedding(3, initializer=lambda rows: table.insert(ids(1), rows))
    with pytest.raises(RuntimeError, match="must not change its table"):
        table(ids(1))
    assert table.keys().tolist() == [1]


def test_an_interrupt_waits_until_the_table_is_whole(monkeypatch):
    def interrupted(weight, rows, values, write=weights.write):
        signal.raise_signal(signal.SIGINT)
        write(weight, rows, values)

    table = DynamicEmbedding(3, max_size=5, initializer=nn.init.ones_)
    monkeypatch.setattr(weights, "write", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            table(ids(1))
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert table.state_dict()["ids"].tolist() == [1] and table(ids(1)).all()


@pytest.mark.parametrize("initializer", [None, nn.init.uniform_, torch.randn_like])
def test_new_rows_come_from_a_stream_of_the_tables_own(initializer):
    torch.manual_seed(1)
    first, other = (DynamicEmbedding(3, initializer=initializer) for _ in range(2))
    torch.manual_seed(1)
    second = DynamicEmbedding(3, initializer=initializer)
    state = torch.get_rng_state()
    rows = [torch.cat([table(ids(1)), table(ids(2))]) for table in (first, second, other)]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(rows[0], rows[1]) and len(torch.cat(rows).unique()) == 12


def test_rows_made_in_inference_mode_can_be_trained():
    with torch.inference_mode():
        table = DynamicEmbedding(3, max_size=2)
        table(ids(1, 2)), table(ids(3)), table.erase(ids(2))
    table(ids(3, 4)).sum().backward()
    torch.optim.SGD(table.parameters()).step()
    assert table.weight.grad.sum() == 6


def test_another_device_keeps_its_index_on_the_cpu():
    with torch.device("meta"):
        table = DynamicEmbedding(3, max_size=2)
        given = torch.arange(3, device="cpu")
        table(given[:2])
        assert table(given[2:]).is_meta and table.contains(given).tolist() == [False, True, True]


def test_tables_cannot_share_a_weight():
    first, second = DynamicEmbedding(3), DynamicEmbedding(3)
    second.weight = first.weight
    with pytest.raises(RuntimeError, match="share the table"):
        second(ids(1))


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused():
    table = DynamicEmbedding(3)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda given: table(given), ids(1))


def test_python_threads_take_turns():
    table = DynamicEmbedding(3)
    batches = [torch.arange(start, start + 3000) for start in range(0, 40_000, 2000)]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(table, batches))
    assert len(table) == 41_000 and torch.equal(torch.cat(rows), table(torch.cat(batches)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_table_of_its_own():
    table, given = DynamicEmbedding(3), torch.arange(20_000)
    table.insert(given, torch.ones(20_000, 3))
    child = os.fork()
    if not child:
        try:
            torch.set_num_threads(1)
            table.erase(given[1:])
            os._exit(int(table.contains(given).sum()))
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert table(given).all()
