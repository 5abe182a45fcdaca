"""What a DynamicEmbedding must equal: an `nn.Embedding` whose rows are never reused, and a dict."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

DIM = 3
INT64 = torch.iinfo(torch.int64)


def ids(*numbers):
    return torch.tensor(numbers, dtype=torch.int64)


class Counting:
    """An initializer whose n-th row depends only on n."""

    def __init__(self):
        self.count = 0

    def __call__(self, rows):
        numbers = torch.arange(self.count, self.count + rows.numel(), dtype=torch.float64)
        rows.copy_(numbers.sin().view_as(rows))
        self.count += rows.numel()


class Reference(nn.Module):
    """Row 0 is for the padding, and row 1 for unseen ids. `rows` is in the order of use."""

    def __init__(self, *, max_size=None, sparse=False, padding_id=None, room=400):
        super().__init__()
        zeros = torch.zeros(room, DIM, dtype=torch.float64)
        self.embedding = nn.Embedding(room, DIM, padding_idx=0, sparse=sparse, _weight=zeros)
        self.max_size, self.padding_id, self.initializer = max_size, padding_id, Counting()
        self.rows, self.in_step, self._unused = {}, set(), itertools.count(2)

    def _admit(self, given, initializer):
        given = [one for one in given.flatten().tolist() if one != self.padding_id]
        new = [one for one in dict.fromkeys(given) if one not in self.rows]
        excess = max(0, len(self.rows) + len(new) - self.max_size) if self.max_size else 0
        evictable = [one for one in self.rows if one not in self.in_step and one not in given]
        if excess > len(evictable):
            raise OverflowError
        self.erase(ids(*evictable[:excess]))
        for one in new:
            self.rows[one] = next(self._unused)
            initializer(self.embedding.weight.data[self.rows[one]])
        for one in given:
            self.rows[one] = self.rows.pop(one)
        return given

    def _positions(self, given):
        if self.training:
            used = self._admit(given, self.initializer)
            self.in_step.update(used if torch.is_grad_enabled() else ())
        self.embedding.weight.data[1] = 0
        rows = {self.padding_id: 0, **self.rows}
        return ids(*(rows.get(one, 1) for one in given.flatten().tolist())).view(given.shape)

    def forward(self, given):
        return self.embedding(self._positions(given))

    def bag(self, given, offsets=None, mode="mean", per_sample_weights=None):
        positions, weight = self._positions(given), self.embedding.weight
        options = {"mode": mode, "per_sample_weights": per_sample_weights, "padding_idx": 0}
        return F.embedding_bag(positions, weight, offsets, sparse=self.embedding.sparse, **options)

    def insert(self, given, rows):
        for one, row in zip(self._admit(given, nn.init.zeros_), rows):
            self.embedding.weight.data[self.rows[one]] = row

    def erase(self, given):
        for one in given.tolist():
            self.rows.pop(one, None)
            self.in_step.discard(one)


def contents(table):
    """Each id's row, without using it."""
    if isinstance(table, Reference):
        return {one: table.embedding.weight.data[row] for one, row in table.rows.items()}
    stored = table.state_dict()
    return dict(zip(stored["ids"].tolist(), stored["weight"][stored["rows"]]))


def assert_same_rows(table, reference):
    found, expected = contents(table), contents(reference)
    torch.testing.assert_close(found, expected)
    assert len(table) == len(expected)
    assert table.max_size is None or list(found) == list(expected)
