"""All that a DynamicEmbedding is besides its weight, and every change to the two.

A change first does what can fail (finding rows to evict, running the initializer, allocating), so
one that raises has changed nothing.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from emberjit.backends.cpu.tables import buckets, recency
from emberjit.maps._embedding import growth, weights
from emberjit.maps._embedding.index import KEYS as INDEX_KEYS
from emberjit.maps._embedding.index import Index
from emberjit.maps._embedding.replicas import Action, Replica
from emberjit.maps._embedding.steps import Step, Ticket
from emberjit.maps._embedding.stretching import zeros
from emberjit.saving._changes import changing_state

Initializer = Callable[[torch.Tensor], object]

KEYS = (*INDEX_KEYS, "seed")
OWNER = "_emberjit_table"
"""The attribute by which a weight leads to its table."""
SEEDS = 1 << 62


class Table:
    """`seed` starts the random stream of the next batch of new rows.

    They do not draw from torch's own stream: what came after a lookup (dropout, say) would then
    depend on whether its ids were new, and differ when a checkpoint computes it again.
    """

    def __init__(self, max_size: int | None, padding_id: int | None, seed: int) -> None:
        with changing_state():
            self.index = Index(max_size, padding_id)
        self.seed, self.loads = seed, 0
        self.step, self.replica = Step(), Replica()
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled weight leaves its table behind, for something that `weights_only` admits."""
        return OrderedDict, ()

    def use(
        self, weight: torch.Tensor, ids: torch.Tensor, initializer: Initializer | None
    ) -> tuple[torch.Tensor, Ticket | None]:
        """The rows of a lookup in training, with a ticket if they are part of the step."""
        is_bounded = self.index.max_size is not None
        is_tracked = is_bounded and weight.requires_grad and torch.is_grad_enabled()

        def initial_rows(count: int) -> torch.Tensor:
            return meeting.from_first(self._initial_rows(weight, count, initializer))

        with self.replica.meeting(self, weight, Action.LOOKUP, is_tracked) as meeting:
            # Other ranks need to hear of known ids only to keep the order of eviction.
            told = ids if is_bounded or meeting.is_alone else ids[self.find(ids) == buckets.ABSENT]
            rows = self._admit(weight, meeting.gather(told), meeting.first_stamp, initial_rows)
            ticket = self.step.issue() if meeting.is_tracked else None
            self.index.touch(rows, ticket.stamp if ticket else recency.FIRST_STAMP)
        return rows if meeting.is_alone else self.find(ids), ticket

    def find(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows are where the ids are."""
        if ids.is_cpu:
            return self.index.find(ids)[0]
        if (kernels := weights.gpu_kernels(ids)) is None:
            return self.find(ids.cpu()).to(ids.device)
        return self.index.find_on_gpu(kernels, ids)

    def insert(self, weight: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> None:
        with changing_state(), self.replica.meeting(self, weight, Action.INSERT) as meeting:
            _require_own(weight)
            values = values.detach().to(weight.device, weight.dtype)
            values = meeting.gather(values)
            rows = self._admit(weight, meeting.gather(ids), meeting.first_stamp, None)
            weights.write(weight, rows, values)
            self.index.touch(rows)

    def erase(self, weight: torch.Tensor, ids: torch.Tensor) -> None:
        with changing_state(), self.replica.meeting(self, weight, Action.ERASE) as meeting:
            _require_own(weight, changes_ids=True)
            rows = self._release(weight, meeting.gather(ids))
            weight.index_fill_(0, rows.to(weight.device), 0)

    def _admit(
        self,
        weight: torch.Tensor,
        ids: torch.Tensor,
        first_stamp: Callable[[], int],
        initial_rows: Callable[[int], torch.Tensor] | None,
    ) -> torch.Tensor:
        """The row of each id, for which those that have none get one."""
        index = self.index
        rows, absent = index.find(ids)
        if not absent:
            return rows
        _require_own(weight, changes_ids=True)
        with changing_state():
            new = buckets.absent_once(ids, rows, absent)
            evicted = self._choose_evicted(len(new), first_stamp, rows)
            before = index.length, index.generation
            values = None if initial_rows is None else initial_rows(len(new))
            if self.index is not index or before != (index.length, index.generation):
                raise RuntimeError("a DynamicEmbedding's initializer must not change its table")
            growth.lengthen(weight, index.make_room(len(new) - len(evicted)))
            if evicted.numel():
                self._release(weight, evicted)
            given = index.add(new)
            index.touch(given)
            if values is not None:
                weights.write(weight, given, values)
                self.seed = (self.seed + 1) % SEEDS
        return given if len(new) == len(ids) else self.find(ids)

    def _choose_evicted(
        self, count: int, first_stamp: Callable[[], int], spared: torch.Tensor
    ) -> torch.Tensor:
        index = self.index
        if index.max_size is None or (excess := len(index) + count - index.max_size) <= 0:
            return spared[:0]
        evicted = index.oldest(min(excess, len(index)), first_stamp(), spared)
        if len(evicted) < excess:
            raise RuntimeError(
                f"this step uses {len(index) - len(evicted) + count:,} ids of a DynamicEmbedding"
                f" whose max_size is {index.max_size:,}. A step lasts until the optimizer steps, or"
                " until its results and the weight's gradient are dropped"
            )
        return evicted

    def _release(self, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        index, generation = self.index, self.index.generation
        rows, gradient = index.remove(ids), weight.grad
        if len(rows) and gradient is not None:
            if gradient.is_sparse:
                weight.grad = weights.filtered(
                    gradient, lambda some: index.are_unchanged(some, generation)
                )
            else:
                gradient.index_fill_(0, rows.to(gradient.device), 0)
        return rows

    def _initial_rows(
        self, weight: torch.Tensor, count: int, initializer: Initializer | None
    ) -> torch.Tensor:
        shape = count, weight.shape[1]
        if initializer is None:
            generator = torch.Generator().manual_seed(self.seed)
            return torch.randn(shape, generator=generator, dtype=weight.dtype, device="cpu")
        blank = torch.zeros(shape, dtype=weight.dtype, device="cpu")
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(self.seed)
            result = initializer(blank)
        if result is None:
            result = blank
        if not isinstance(result, torch.Tensor) or result.shape != shape or result.is_sparse:
            raise ValueError(
                f"the initializer must fill its argument, or return a tensor of that shape,"
                f" {shape}, but returned {_described(result)}"
            )
        return result.to("cpu", weight.dtype).contiguous()

    def dump(self, keys: Collection[str] = KEYS) -> dict[str, torch.Tensor]:
        return self.index.dump(keys) | {"seed": torch.tensor(self.seed, device="cpu")}

    def restore(self, stored: Mapping[str, Any], length: int) -> None:
        """Take over a `dump`, for a weight that has its rows already."""
        with changing_state():
            self.index, self.seed = self._checked(stored, length)

    def load(self, weight: torch.Tensor, stored: Mapping[str, Any], rows: object) -> None:
        """Take over a `dump` and the rows of its weight, or raise ValueError."""
        if not isinstance(rows, torch.Tensor) or rows.shape[1:] != weight.shape[1:]:
            raise ValueError(
                f"'weight' must have rows of {weight.shape[1]} numbers, but is {_described(rows)}"
            )
        with changing_state():
            checked = self._checked(stored, len(rows))
            contents = zeros(tuple(rows.shape), weight.dtype, weight.device).copy_(rows)
            weight.set_(contents)  # type: ignore[call-overload]
            weight.grad = None
            self.index, self.seed = checked
            self.loads += 1
            self.step.end()
            self.replica.has_agreed = False

    def _checked(self, stored: Mapping[str, Any], length: int) -> tuple[Index, int]:
        seed = stored["seed"]
        if not isinstance(seed, torch.Tensor) or seed.dtype != torch.int64 or seed.numel() != 1:
            raise ValueError("'seed' is not one int64")
        return self.index.restored(stored, length), int(seed) % SEEDS


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _require_own(weight: torch.Tensor, *, changes_ids: bool = False) -> None:
    if not isinstance(weight, torch.nn.Parameter):
        raise RuntimeError(
            "a DynamicEmbedding cannot change while its weight is not its own parameter, as under"
            " `functional_call`, `DataParallel` or a parametrization"
        )
    if changes_ids and weight.is_cpu and weight.untyped_storage().is_shared():
        raise RuntimeError(
            "a DynamicEmbedding in shared memory cannot gain or lose ids, since other processes"
            " would not learn of it. `copy.deepcopy` gives a table of its own"
        )
