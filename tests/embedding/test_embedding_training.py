"""DynamicEmbedding with autograd and torch's optimizers."""

import copy
import functools

import pytest
import torch
from embedding_reference import DIM, Counting, Reference, assert_same_rows, contents, ids
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from emberjit import DynamicEmbedding

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def pair(**options):
    table = DynamicEmbedding(DIM, initializer=Counting(), dtype=torch.float64, **options)
    return table, Reference(**options)


def train(tables, optimizer, steps=range(6)):
    """The forward is in a closure, so the tables grow inside the optimizer's step."""
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            batches = ids(0, step + 1), ids(2 * step + 20, step)
            loss = sum((table(given) - 1).square().sum() for table in tables for given in batches)
            loss.backward()
            return loss

        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
        for table in tables:
            getattr(table, "in_step", set()).clear()


OPTIMIZERS = {
    name: getattr(optim, name)
    for name in ("Adadelta", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
} | {
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "foreach Adagrad": functools.partial(optim.Adagrad, foreach=True, initial_accumulator_value=2),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_with_several_tables(name):
    ours, references = zip(pair(max_size=5), pair())
    for tables in (ours, references):
        train(tables, OPTIMIZERS[name](nn.ModuleList(tables).parameters()))
    for table, reference in zip(ours, references):
        assert_same_rows(table, reference)


def test_lbfgs_keeps_its_history():
    ours, references = zip(pair(), pair())
    for tables in (ours, references):
        train(tables, optim.LBFGS(nn.ModuleList(tables).parameters(), lr=0.3, max_iter=3))
    for table, reference in zip(ours, references):
        assert_same_rows(table, reference)


def test_adafactor_grows_only_its_rows():
    table = DynamicEmbedding(DIM)
    optimizer = optim.Adafactor(table.parameters())
    for count in (1, DIM, 7):
        optimizer.zero_grad()
        table(torch.arange(count)).sum().backward()
        optimizer.step()
    state = optimizer.state[table.weight]
    assert (state["row_var"].shape, state["col_var"].shape) == ((7, 1), (1, DIM))


def test_two_optimizers_of_one_table():
    both = pair(max_size=5, sparse=True)
    for table in both:
        first, second = optim.SparseAdam(table.parameters()), optim.Adagrad(table.parameters())
        for step in range(40):
            # The second comes back after more renewals than the table keeps a log of.
            train([table], second if step in (0, 1, 38, 39) else first, [step])
    assert_same_rows(*both)


def test_an_optimizer_that_is_ahead_of_its_table_starts_afresh():
    table = DynamicEmbedding(DIM, initializer=nn.init.zeros_, sparse=True)
    early = table.state_dict()
    for optimizer in (optim.Adagrad(table.parameters()), optim.SGD(table.parameters(), 0.01, 0.9)):
        train([table], optimizer)
        table.load_state_dict(early)
        table(ids(1)).sum().backward()
        optimizer.step()
        torch.testing.assert_close(table.weight.detach(), torch.full((1, DIM), -0.01))


@pytest.mark.parametrize("sparse", [False, True])
def test_growth_between_forward_and_backward(sparse):
    table = DynamicEmbedding(DIM, sparse=sparse)
    first = table(ids(1))
    second = table(ids(1, 2))
    table.insert(torch.arange(3, 3000), torch.ones(2997, DIM))
    (first.sum() + second.sum()).backward(retain_graph=True)
    third = table(ids(-1))
    (first.sum() + third.sum()).backward()
    gradient = table.weight.grad
    assert gradient.is_sparse == sparse and gradient.shape == table.weight.shape
    assert gradient.to_dense()[[0, 1, -1], 0].tolist() == [3, 1, 1] and gradient.sum() == 5 * DIM


def test_a_penalty_on_the_weight_and_clipping():
    both = pair()
    for table in both:
        (weight,) = table.parameters()
        optimizer = optim.SGD([weight], lr=0.1)
        for step in range(3):
            loss = table(ids(step)).sum() * table(ids(step + 5)).sum() + weight.square().sum()
            loss.backward()
            nn.utils.clip_grad_norm_([weight], 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_same_rows(*both)


def test_sparse_gradients_share_no_memory():
    first, second = (DynamicEmbedding(DIM, sparse=True) for _ in range(2))
    (first(ids(1)) + second(ids(1))).backward(torch.ones(1, DIM))
    first.weight.grad._values().zero_()
    assert second.weight.grad.to_dense().sum() == DIM


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_partial_pass_reaches_the_uses_before_growth(sparse, is_direct):
    table, scale = DynamicEmbedding(DIM, sparse=sparse), torch.tensor(2.0, requires_grad=True)
    table(ids(1))
    first = table.weight if is_direct else table(ids(1))
    loss = (first.sum() + table(ids(2, 1)).sum() + table(ids(3)).sum()) * scale
    table(ids(4))
    inputs = [table.weight, scale, table.weight]
    found, _, again = torch.autograd.grad(loss, inputs, create_graph=True)
    loss.backward(inputs=[table.weight], retain_graph=True)
    for gradient in (found, again, table.weight.grad):
        assert gradient.is_sparse == (sparse and not is_direct)
        assert gradient.to_dense()[:, 0].tolist() == [4, 2, 2, 0]
    assert scale.grad is None and torch.autograd.grad(found.to_dense().sum(), scale)[0] == 4 * DIM
    assert torch.autograd.grad(scale * 2, table.weight, allow_unused=True) == (None,)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("sparse", [False, True])
def test_growth_keeps_the_history_of_a_gradient(sparse):
    table, scale = DynamicEmbedding(DIM, sparse=sparse), torch.tensor(2.0, requires_grad=True)
    ((table(ids(1)).sum() + table(ids(2)).sum()) * scale).backward(create_graph=True)
    table(ids(3))
    assert torch.autograd.grad(table.weight.grad.to_dense().sum(), scale)[0] == 2 * DIM


def test_autocast_sees_a_changed_weight():
    table = DynamicEmbedding(DIM, max_size=2)
    with torch.autocast("cpu"):
        for number in range(3):
            table.insert(ids(number), torch.full((1, DIM), number))
            scores = nn.functional.linear(torch.ones(DIM), table.weight)
            assert scores.tolist() == (table.keys() * DIM).tolist()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_erased_rows_gradient_does_not_reach_the_next_id(sparse, has_arrived):
    table = DynamicEmbedding(DIM, initializer=nn.init.zeros_, sparse=sparse)
    loss = table(ids(1, 2)).sum()
    if has_arrived:
        loss.backward()
    table.erase(ids(1))
    table(ids(3))
    if not has_arrived:
        loss.backward()
    optim.SGD(table.parameters(), lr=1).step()
    assert len(table.weight) == 2 and table(ids(2, 3))[:, 0].tolist() == [-1, 0]


def test_loading_between_forward_and_backward_is_refused():
    table = DynamicEmbedding(DIM)
    loss = table(ids(1)).sum()
    table.load_state_dict(table.state_dict())
    with pytest.raises(RuntimeError, match="loaded between"):
        loss.backward()


def test_the_steps_rows_stay_while_others_come_and_go():
    table = DynamicEmbedding(DIM, max_size=3)
    loss = table(ids(1, 2)).sum()
    for ending in (loss.backward, optim.SGD(table.parameters()).step):
        with torch.no_grad():
            table(ids(3)), table(ids(4))
        assert list(contents(table)) == [1, 2, 4]
        with pytest.raises(RuntimeError, match="this step uses 4 ids"):
            table(ids(5, 6))
        ending()
    table(ids(5, 6))
    assert list(contents(table)) == [4, 5, 6]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("clears", ["after", "after, in place", "before backward"])
def test_steps_made_by_hand(sparse, clears):
    table = DynamicEmbedding(DIM, max_size=4 if clears == "before backward" else 2, sparse=sparse)
    for step in range(5):
        loss = table(ids(2 * step, 2 * step + 1)).sum()
        if clears == "before backward":
            table.zero_grad()
        loss.backward()
        table.weight.data.sub_(table.weight.grad)
        if clears != "before backward":
            table.zero_grad(set_to_none=clears == "after")
    assert list(contents(table))[-2:] == [8, 9]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(reentrant):
    plain = nn.Sequential(DynamicEmbedding(DIM, max_size=50), nn.Dropout())
    checkpointed, scale = copy.deepcopy(plain), torch.ones(1, requires_grad=True)
    torch.manual_seed(0)
    plain(torch.arange(20)).sum().backward()
    torch.manual_seed(0)
    rows = checkpoint(lambda x: checkpointed(torch.arange(20)) * x, scale, use_reentrant=reentrant)
    rows.sum().backward()
    assert torch.equal(checkpointed[0].weight.grad, plain[0].weight.grad)


def test_growth_leaves_a_large_table_and_its_state_in_place():
    """A step must cost nothing in proportion to the table, so it must not copy it."""
    table = DynamicEmbedding(DIM, sparse=True)
    table(torch.arange(-10_000, 0))
    optimizer = optim.SparseAdam(table.parameters())
    train([table], optimizer, range(2))
    tensors = table.weight, optimizer.state[table.weight]["exp_avg"]
    addresses = [tensor.data_ptr() for tensor in tensors]
    train([table], optimizer, range(2, 6))
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert all(len(tensor) == len(table) for tensor in tensors)
