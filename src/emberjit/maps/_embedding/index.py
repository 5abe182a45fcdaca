"""Which row each id has, which rows are free, and in what order they were used. All on the CPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import torch

from emberjit.backends.cpu.tables import buckets, recency
from emberjit.maps._embedding.mirrors import Mirror
from emberjit.maps._embedding.stretching import stretch, zeros

if TYPE_CHECKING:
    from emberjit.backends.cuda.tables import Kernels

KEYS = ("ids", "rows", "free", "renewed")

# Ids to a bucket, at most, and how many times as many buckets there are after that is passed.
_LOAD, _GROWTH = 0.65 * buckets.SLOTS, 1.5
_LARGEST_COUNT = 1 << 62
# What an entry of the log of renewals is taken to cost besides its rows, in rows.
_ENTRY_COST = 64


def _integers(*shape: int) -> torch.Tensor:
    return zeros(shape, torch.int64, "cpu")


class Index:
    """Ids take the rows that were freed last, and then new ones, in the order of their arrival.

    A row is *renewed* when it loses its id, and again when it gets the next. Each batch of renewals
    starts a `generation`, so whatever was kept about a row (a gradient, an optimizer's state) can
    tell whether it still applies.
    """

    def __init__(self, max_size: int | None, padding_id: int | None) -> None:
        self.max_size, self.padding_id = max_size, padding_id
        self.length = 0
        """How many rows there are, free ones included."""
        self.generation = 0
        self._buckets = _integers(1, buckets.WORDS)
        # By row. These may be longer than `length`.
        self._ids, self._renewed = _integers(0), _integers(0)
        self._nodes = _integers(1, recency.WORDS)
        self._free, self._free_count = _integers(0), 0
        # The rows of the latest generations, which spares optimizers a search of all rows.
        self._log: deque[torch.Tensor] = deque()
        self._log_cost = 0
        self._mirror: Mirror | None = None

    def __len__(self) -> int:
        return self.length - self._free_count

    def find(self, ids: torch.Tensor) -> tuple[torch.Tensor, int]:
        return buckets.find(self._buckets, ids, self.padding_id)

    def find_on_gpu(self, kernels: Kernels, ids: torch.Tensor) -> torch.Tensor:
        if self._mirror is None or self._mirror.kernels is not kernels:
            self._mirror = Mirror(kernels)
        return self._mirror.find(self._buckets, ids, self.padding_id)

    def keys(self) -> torch.Tensor:
        return self._ids[self._taken()]

    def _taken(self) -> torch.Tensor:
        is_taken = self._ids.new_ones(self.length, dtype=torch.bool)
        return is_taken.index_fill_(0, self._free[: self._free_count], False).nonzero().view(-1)

    def touch(self, rows: torch.Tensor, stamp: int = recency.FIRST_STAMP) -> None:
        if self.max_size is not None:
            recency.touch(self._nodes, rows, stamp)

    def oldest(self, count: int, before: int, spared: torch.Tensor) -> torch.Tensor:
        """The ids of `recency.oldest`."""
        return self._ids[recency.oldest(self._nodes, count, before, spared)]

    def make_room(self, count: int) -> int:
        """Allocate all that `count` more ids need, and say how many rows there will be."""
        size = len(self) + count
        length = max(self.length, size)
        if length > buckets.MOST_ROWS:
            raise RuntimeError(f"a table has at most {buckets.MOST_ROWS:,} rows, not {length:,}")
        if size > len(self._buckets) * _LOAD:
            room = max(size, min(len(self) * _GROWTH, self.max_size or _LARGEST_COUNT))
            larger = _integers(int(room / _LOAD) + 1, buckets.WORDS)
            buckets.move(self._buckets, larger)
            self._buckets, self._mirror = larger, None
        if length > len(self._ids):
            spare = length + length // 32
            stretch(self._renewed, spare)
            stretch(self._free, spare)
            if self.max_size is not None:
                stretch(self._nodes, spare + 1)
            stretch(self._ids, spare)
        return length

    def add(self, ids: torch.Tensor) -> torch.Tensor:
        """Give rows to ids that are distinct and absent, and for which there is room."""
        reused = min(len(ids), self._free_count)
        length = self.length + len(ids) - reused
        rows = torch.arange(self.length - reused, length, device="cpu")
        if reused:
            self._free_count -= reused
            rows[:reused] = self._free[self._free_count : self._free_count + reused]
            self._ids[rows[:reused]] = ids[:reused]
            self._renew(rows[:reused])
        self._ids[self.length : length] = ids[reused:]
        self.length = length
        buckets.place(self._buckets, ids, rows)
        if self._mirror is not None:
            self._mirror.note(ids, rows, are_added=True)
        return rows

    def remove(self, ids: torch.Tensor) -> torch.Tensor:
        """Free the rows of those ids that have one, and give them."""
        rows = buckets.remove(self._buckets, ids)
        if len(rows):
            if self._mirror is not None:
                self._mirror.note(self._ids[rows], rows, are_added=False)
            if self.max_size is not None:
                recency.forget(self._nodes, rows)
            self._free[self._free_count : self._free_count + len(rows)] = rows
            self._free_count += len(rows)
            self._renew(rows)
        return rows

    def _renew(self, rows: torch.Tensor) -> None:
        self.generation += 1
        self._renewed.index_fill_(0, rows, self.generation)
        self._log.append(rows.clone())
        self._log_cost += len(rows) + _ENTRY_COST
        while self._log_cost > self.length // 8 + 16 * _ENTRY_COST:
            self._log_cost -= len(self._log.popleft()) + _ENTRY_COST

    def renewed_since(self, generation: int) -> torch.Tensor:
        """The rows that later generations renewed, some perhaps twice."""
        missed = self.generation - generation
        if not 0 < missed <= len(self._log):
            return (self._renewed[: self.length] > generation).nonzero().view(-1)
        return torch.cat([self._log[-age] for age in range(1, missed + 1)])

    def are_unchanged(self, rows: torch.Tensor, generation: int) -> torch.Tensor:
        return (self._renewed[rows.cpu()] <= generation).to(rows.device)

    def dump(self, keys: Collection[str] = KEYS) -> dict[str, torch.Tensor]:
        """Copies, under stored `KEYS`. With a `max_size`, the next to be evicted come first."""
        if "ids" not in keys and "rows" not in keys:
            rows = _integers(0)
        elif self.max_size is None:
            rows = self._taken()
        else:
            rows = recency.oldest(self._nodes, len(self), _LARGEST_COUNT, _integers(0))
        free, renewed = self._free[: self._free_count], self._renewed[: self.length]
        parts = zip(KEYS, (self._ids[rows], rows, free, renewed))
        return {key: part.clone() for key, part in parts if key in keys}

    def restored(self, stored: Mapping[str, torch.Tensor], length: int) -> Index:
        """A new index with these settings, from a `dump` of `length` rows that is not trusted."""
        ids, rows, free, renewed = (_stored_integers(stored, key) for key in KEYS)
        if len(ids) != len(rows) or len(rows) + len(free) != length or len(renewed) != length:
            sizes = ", ".join(f"{len(stored[key]):,} in {key!r}" for key in KEYS)
            raise ValueError(f"the sizes do not fit a weight of {length:,} rows: {sizes}")
        if self.max_size is not None and len(ids) > self.max_size:
            raise ValueError(f"it has {len(ids):,} ids, and max_size is {self.max_size:,}")
        every = torch.cat([rows, free])
        if not _are_below(every, length) or not every.bincount(minlength=length).all():
            raise ValueError("'rows' and 'free' do not name each row of the weight once")
        if not _are_below(renewed, _LARGEST_COUNT):
            raise ValueError("'renewed' is out of range")
        index = Index(self.max_size, self.padding_id)
        index.make_room(length)
        buckets.place(index._buckets, ids, rows)
        # An id that is there twice cannot be found in both of its rows.
        if not torch.equal(index.find(ids)[0], rows):
            raise ValueError("'ids' has an id twice, or has the padding_id")
        index.length, index._free_count = length, len(free)
        index._ids[rows], index._free[: len(free)] = ids, free
        changed = renewed.nonzero().view(-1)
        index._renewed[changed] = renewed[changed]
        index.generation = int(renewed.max()) if length else 0
        index.touch(rows)
        return index


def _stored_integers(stored: Mapping[str, torch.Tensor], key: str) -> torch.Tensor:
    value = stored[key]
    if not isinstance(value, torch.Tensor) or value.dtype != torch.int64 or value.dim() != 1:
        raise ValueError(f"{key!r} is not a one-dimensional int64 tensor")
    return value.cpu().resolve_neg().contiguous()


def _are_below(numbers: torch.Tensor, limit: int) -> bool:
    return bool(((numbers >= 0) & (numbers < limit)).all())
