"""Saving, loading, copying and converting a DynamicEmbedding, and the memory that it grows in."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from embedding_reference import DIM, INT64, contents, ids
from torch import nn, optim

from emberjit import DynamicEmbedding
from emberjit.maps._embedding import stretching

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

# Stored formats, which every later version must load.
PICKLE = Path(__file__).with_name("dynamic_embedding_0_1.pt")
STORED = {
    "weight": torch.tensor([[1.0, 2.0], [0.0, 0.0], [5.0, 6.0]]),
    "ids": ids(INT64.min, 7),
    "rows": ids(2, 0),
    "free": ids(1),
    "renewed": ids(0, 1, 0),
    "seed": torch.tensor(12),
}
STORED_STATE = {"table_generation": 0, "table_rows": 2, "momentum_buffer": torch.ones(2, 2)}


def from_stored():
    table = DynamicEmbedding(2, max_size=3, padding_id=-1, initializer=nn.init.ones_)
    table.load_state_dict(STORED)
    return table


@pytest.mark.parametrize("load", [from_stored, lambda: torch.load(PICKLE, weights_only=False)])
def test_stored_formats(load):
    table = load()
    torch.testing.assert_close(dict(table.state_dict()), STORED)
    optimizer = optim.SGD(table.parameters(), lr=1, momentum=0.5)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: copy.deepcopy(STORED_STATE)}})
    table(ids(8, -1)).sum().backward()
    optimizer.step()
    table(ids(9))
    found = {one: row.tolist() for one, row in contents(table).items()}
    assert found == {7: [0.5, 1.5], 8: [0, 0], 9: [1, 1]}


def test_pickles_name_nothing_private():
    table = from_stored()
    assert b"emberjit.maps" not in pickle.dumps((table, optim.Adagrad(table.parameters())))


def test_a_weight_can_be_saved_by_itself():
    file = io.BytesIO()
    torch.save(from_stored().weight, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True), STORED["weight"])


def advance(model, optimizer, steps):
    for step in steps:
        given = torch.randint(60, (10,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(given).square().sum().backward()
        optimizer.step()
        model[0].erase(given[:3] + step)


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam", "AdamW"])
@pytest.mark.parametrize("order", [1, -1])
def test_training_resumes_bit_for_bit(name, order):
    def start():
        model = nn.Sequential(DynamicEmbedding(DIM, max_size=24, sparse=name != "AdamW"))
        return model, getattr(optim, name)(model.parameters(), lr=0.1)

    first, second, file = start(), start(), io.BytesIO()
    advance(*first, range(10))
    torch.save([one.state_dict() for one in first], file)
    advance(*second, range(50, 53))
    file.seek(0)
    for one, stored in list(zip(second, torch.load(file)))[::order]:
        one.load_state_dict(stored)
    outcomes = []
    for model, optimizer in (first, second):
        advance(model, optimizer, range(10, 20))
        outcomes.append([model.state_dict(), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


CORRUPT = {
    "an id twice": {"ids": ids(7, 7)},
    "the padding_id": {"ids": ids(7, -1)},
    "each row of the weight once": {"rows": ids(0, 0)},
    "do not name each row": {"rows": ids(0, INT64.max)},
    "'rows' and 'free'": {"free": ids(-1)},
    "0 in 'free'": {"free": ids()},
    "2 in 'renewed'": {"renewed": ids(0, 0)},
    "'renewed' is out of range": {"renewed": ids(0, INT64.max, 0)},
    "'ids' is not": {"ids": torch.ones(2)},
    "'rows' is not": {"rows": [2, 0]},
    "'seed'": {"seed": ids(1, 2)},
    "rows of 2 numbers": {"weight": torch.ones(3, 5)},
    "a weight of 2 rows": {"weight": torch.ones(2, 2)},
    "max_size is 2": {"ids": ids(1, 2, 3), "rows": ids(0, 1, 2), "free": ids()},
    "whole or not at all": {"ids": None},
}


@pytest.mark.parametrize("message", CORRUPT)
def test_a_corrupt_state_dict_changes_nothing(message):
    table = DynamicEmbedding(2, max_size=2, padding_id=-1)
    table(ids(3))
    before = copy.deepcopy(table.state_dict())
    stored = {key: one for key, one in (STORED | CORRUPT[message]).items() if one is not None}
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(stored, strict=False)
    torch.testing.assert_close(table.state_dict(), before)


def test_missing_and_unexpected_keys():
    model = nn.Sequential(from_stored())
    missing, unexpected = model.load_state_dict({"0.other": ids()}, strict=False)
    assert missing == [f"0.{key}" for key in STORED] and unexpected == ["0.other"]
    assert len(model[0]) == 2


def test_assigning_into_a_table_without_memory():
    table = DynamicEmbedding(2, device="meta", dtype=torch.float64)
    table.load_state_dict(STORED, assign=True)
    assert table(ids(7, 8))[0].tolist() == [1, 2] and table.weight.dtype == torch.float32
    assert not STORED["weight"][1].any()


def test_copies():
    table = from_stored()
    shallow, deep = copy.copy(table), copy.deepcopy(table)
    table(ids(1, 2, 3)), deep(ids(4))
    assert sorted(shallow.keys().tolist()) == [1, 2, 3]
    assert deep.keys().tolist() == [7, 4, INT64.min]
    assert repr(deep) == "DynamicEmbedding(2, max_size=3, padding_id=-1)"


def test_converting_between_steps_of_growth():
    table = DynamicEmbedding(DIM)
    optimizer, rows = optim.SGD(table.parameters(), lr=1), table(ids(1)).detach()
    table.double()(ids(2, 1)).sum().backward()
    optimizer.step()
    assert torch.equal(table(ids(1)), rows.double() - 1)


def test_in_shared_memory_only_the_rows_change():
    table = from_stored().share_memory()
    table(ids(7)).sum().backward()
    optim.SGD(table.parameters(), lr=1).step()
    assert table.weight.is_shared() and table(ids(7)).tolist() == [[0, 1]]
    for change in (table, table.erase):
        with pytest.raises(RuntimeError, match="shared memory"):
            change(ids(8))
    assert copy.deepcopy(table)(ids(8)).tolist() == [[1, 1]]


@pytest.mark.parametrize("maps", {False, stretching._MAPS_MEMORY})
@pytest.mark.parametrize("is_viewed", [False, True])
def test_stretching(maps, is_viewed, monkeypatch):
    monkeypatch.setattr(stretching, "_MAPS_MEMORY", maps)
    tensor, views = torch.empty(0, 2, dtype=torch.int64), []
    for length in (1, 2, 300, 301, 5000, 200_000, 400_000):
        old = len(tensor)
        stretching.stretch(tensor, length)
        assert not tensor[old:].any() and tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor[old:, 1] = torch.arange(old, length)
        views += [tensor.detach()] * is_viewed
    assert all(torch.equal(one[:, 1], torch.arange(len(one))) for one in (tensor, *views))


def test_two_tensors_never_stretch_over_the_same_memory():
    first = stretching.zeros((2, 1), torch.int64, "cpu")
    second = first.detach()
    stretching.stretch(first, 3), stretching.stretch(second, 3)
    first[2] = 1
    assert not second.any()
