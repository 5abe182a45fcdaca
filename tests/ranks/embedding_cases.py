"""What two ranks do with a DynamicEmbedding. Each function runs on both."""

import copy

import pytest
import torch
import torch.distributed as dist
from rank_pair import assert_replicated
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import emberjit
from emberjit import DynamicEmbedding


class Model(nn.Module):
    """Rank 1 never uses the last table."""

    def __init__(self, new_table, has_head):
        super().__init__()
        self.tables = nn.ModuleList([new_table(), new_table()])
        self.head = nn.Linear(3, 3) if has_head else nn.Identity()

    def forward(self, given, rank):
        rows = self.tables[0](given[0]) * self.tables[0](given[1])
        other = self.tables[1](given[0])
        return self.head(rows + other if rank == 0 else rows).sin().sum()


def fixed_table(sparse):
    return nn.Embedding(200, 3, sparse=sparse, _weight=torch.full((200, 3), 0.5))


def batch(step, rank):
    """The ranks have different numbers of ids, of which some are the same."""
    generator = torch.Generator().manual_seed(2 * step + rank)
    return torch.randint(8 * (step + 1), (2, 3 + rank), generator=generator)


def data_parallel(sparse, has_head, place):
    """Against fixed tables that get both ranks' batches in one process."""
    rank, options = dist.get_rank(), {"initializer": lambda rows: rows + 0.5, "sparse": sparse}
    torch.manual_seed(rank)
    model = Model(lambda: DynamicEmbedding(3, **options), has_head)
    wrapped = DistributedDataParallel(model)
    reference = Model(lambda: fixed_table(sparse), has_head)
    reference.head.load_state_dict(model.head.state_dict())
    optimizers = [
        torch.optim.Adagrad(one.parameters(), 0.1, initial_accumulator_value=0.1)
        for one in (wrapped, reference)
    ]
    wrapped = emberjit.jit(wrapped, strict=True) if place == "around" else wrapped

    def train(first, second):
        with wrapped.no_sync():
            wrapped(first, rank).backward()
        wrapped(second, rank).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    train = emberjit.jit(train, strict=True) if place == "step" else train
    for step in range(0, 10, 2):
        train(batch(step, rank), batch(step + 1, rank))
        for other in range(2):
            sum(reference(batch(step + k, other), other) / 2 for k in range(2)).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
    for table, fixed in zip(model.tables, reference.tables):
        torch.testing.assert_close(table.weight, fixed.weight[table.keys()])
        assert table.contains((fixed.weight != 0.5).any(1).nonzero()).all()
    assert_replicated(model.state_dict().values())
    assert place is None or emberjit.stats(train if place == "step" else wrapped).replayed


def averaging_by_hand():
    """With evictions, erases and inserts, and with different seeds."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    table = DynamicEmbedding(3, max_size=16)
    optimizer = torch.optim.Adam(table.parameters())
    for step in range(8):
        given = batch(step, rank)
        table(given).square().sum().backward()
        dist.all_reduce(table.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        assert table.contains(batch(step, 1 - rank)).all()
        table.erase(given[0, :rank])
        table.insert(torch.tensor([-1, -2 - rank]), torch.full((2, 3), rank))
        if rank == step % 2:
            assert table.eval()(torch.tensor([-1, -2, -3, -4]))[:, 0].tolist() == [1, 0, 1, 0]
            table.train().load_state_dict(copy.deepcopy(table.state_dict()))
        assert_replicated(table.state_dict().values())
    assert len(table.weight) == 16


def preloaded(*numbers):
    table, count = DynamicEmbedding(3), len(numbers)
    stored = {"weight": torch.rand(count, 3), "ids": torch.tensor(numbers)}
    stored |= {"rows": torch.arange(count), "renewed": torch.zeros(count, dtype=torch.int64)}
    table.load_state_dict(table.state_dict() | stored)
    return table


def wrapping_copies_the_first_rank():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    wrapped = DistributedDataParallel(preloaded(*range(5, 7 + rank)))
    assert wrapped.module.keys().tolist() == [5, 6] and len(list(wrapped.parameters())) == 1
    with_head = DistributedDataParallel(nn.Sequential(DynamicEmbedding(3), nn.Linear(3, 1)))
    for one in wrapped, copy.deepcopy(with_head):
        one(torch.tensor([rank])).sum().backward()
        weight = next(one.parameters())
        assert weight.grad[-2:].all()
        assert_replicated([weight, weight.grad])


def refusals():
    rank = dist.get_rank()
    given = torch.tensor([rank])
    first, second = DynamicEmbedding(3), DynamicEmbedding(3)
    with pytest.raises(RuntimeError, match="different calls: lookup, erase"):
        (first, first.erase)[rank](given)
    first(given), second(given)
    with pytest.raises(RuntimeError, match="different tables"):
        (first, second)[rank](given)
    first, second = DynamicEmbedding(3), DynamicEmbedding(3)
    (first, second)[rank](given)
    with pytest.raises(RuntimeError, match="different tables"):
        (second, first)[rank](given)
    for table in preloaded(rank, 1 - rank), DynamicEmbedding(3, max_size=5 + rank):
        with pytest.raises(RuntimeError, match="differ in their settings or in which id"):
            table(given)
    with pytest.raises(RuntimeError, match="uses 2 ids"):
        DynamicEmbedding(3, max_size=1)(given)

    def model():
        return nn.Sequential(DynamicEmbedding(3), nn.Linear(3, 3))

    alone = [dist.new_group([one]) for one in range(2)][rank]
    with pytest.raises(RuntimeError, match="a part of the ranks"):
        DistributedDataParallel(model(), process_group=alone)
    with pytest.raises(RuntimeError, match="without their modules"):
        DistributedDataParallel(nn.ParameterList(model().parameters()))
    wrapped = DistributedDataParallel(model())
    with pytest.raises(RuntimeError, match="join"), wrapped.join():
        wrapped(given)
    wrapped = DistributedDataParallel(nn.Sequential(nn.Identity(), nn.Linear(3, 3)))
    wrapped.module[0] = DynamicEmbedding(3)
    with pytest.raises(RuntimeError, match="before the table was put"):
        wrapped(given)
    sharded = fully_shard(model(), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    with pytest.raises(RuntimeError, match="FSDP"):
        sharded(given)
