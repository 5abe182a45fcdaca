"""Keeps a table the same on all ranks of `torch.distributed`.

Every call that can change a table is a *meeting* of all ranks, at which each applies everybody's
ids in the order of ranks. They meet in a gloo group of their own, so one that is missing or in
another call is an error, and is never paired with one of the program's collectives.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from emberjit.ir import torch_private
from emberjit.maps._embedding.index import Index
from emberjit.maps._embedding.steps import Step

_RULE = (
    "Under torch.distributed every rank must make the same calls on the same DynamicEmbedding in"
    " the same order: lookups in training mode, insert and erase. Lookups in eval mode are local"
)
_serials = itertools.count()
_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()
# By the default group. torch holds both until they are destroyed.
_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class Action(enum.IntEnum):
    LOOKUP = 0
    INSERT = 1
    ERASE = 2
    BACKWARD = 3
    DDP = 4


class Shared(Protocol):
    """What meetings need of a table."""

    index: Index
    step: Step
    seed: int


class _Greeting(NamedTuple):
    action: int
    serial: int
    has_agreed: int
    is_tracked: int
    first_stamp: int


def own_group() -> Any:
    """The group that tables meet in, or None if there is nobody to meet."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    world = dist.group.WORLD
    if world not in _groups:
        with _explaining():
            group = dist.new_group(backend="gloo", timeout=torch_private.timeout_of(world))
        _groups[world] = weakref.ref(group)
    return _groups[world]()


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"another rank did not come to this call. {_RULE}") from error


def exchange(group: Any, numbers: Sequence[int]) -> list[list[int]]:
    """Each rank's numbers."""
    own = torch.tensor(numbers, device="cpu")
    parts = [torch.empty_like(own) for _ in range(group.size())]
    with _explaining():
        dist.all_gather(parts, own, group)
    return [part.tolist() for part in parts]


class Meeting:
    """`is_tracked` if any rank will have a gradient."""

    def __init__(self, group: Any, table: Shared, weight: torch.Tensor, is_tracked: bool) -> None:
        self.group, self.is_alone, self.is_tracked = group, group is None, is_tracked
        self.agreed_stamp: int | None = None
        self._table, self._weight = table, weight

    def first_stamp(self) -> int:
        """Where the current step starts, on the rank where it is longest."""
        return self.agreed_stamp or self._table.step.first_stamp(self._weight)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, one after another."""
        if self.is_alone:
            return tensor
        lengths = [length for (length,) in exchange(self.group, [len(tensor)])]
        if not any(lengths):
            return tensor
        own = torch.zeros((max(lengths), *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")
        own[: len(tensor)] = tensor
        parts = [torch.empty_like(own) for _ in lengths]
        dist.all_gather(parts, own, self.group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths)])

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, whose shape all know."""
        if not self.is_alone:
            tensor = tensor.clone()
            with _explaining():
                dist.broadcast(tensor, 0, self.group)
        return tensor


class Replica:
    """One rank's side. `has_agreed` until the table changes in any way but a finished meeting."""

    def __init__(self) -> None:
        self.has_agreed = False
        self._serial = next(_serials)
        # The serial numbers that this table has on each rank.
        self._serials: list[int] = []
        self._group: weakref.ref[Any] | None = None

    @contextlib.contextmanager
    def meeting(
        self, table: Shared, weight: torch.Tensor, action: Action, is_tracked: bool = False
    ) -> Iterator[Meeting]:
        meeting = Meeting(own_group(), table, weight, is_tracked)
        if not meeting.is_alone:
            self._greet(meeting, table, weight, action)
        self.has_agreed = False
        yield meeting
        self.has_agreed = not meeting.is_alone

    def _greet(self, meeting: Meeting, table: Shared, weight: torch.Tensor, action: Action) -> None:
        group = meeting.group
        if self._group is None or self._group() is not group:
            self._group, self._serials, self.has_agreed = weakref.ref(group), [], False
        stamp = 0 if table.index.max_size is None else meeting.first_stamp()
        own = _Greeting(action, self._serial, self.has_agreed, meeting.is_tracked, stamp)
        greetings = [_Greeting(*numbers) for numbers in exchange(group, own)]
        if any(greeting.action != action for greeting in greetings):
            calls = ", ".join(Action(greeting.action).name.lower() for greeting in greetings)
            raise RuntimeError(f"the ranks are in different calls: {calls}. {_RULE}")
        is_same_table = self._recognise([greeting.serial for greeting in greetings])
        meeting.is_tracked = any(greeting.is_tracked for greeting in greetings)
        meeting.agreed_stamp = min(greeting.first_stamp for greeting in greetings)
        if not is_same_table:
            raise RuntimeError(f"the ranks are calling different tables. {_RULE}")
        if action is not Action.DDP and not all(greeting.has_agreed for greeting in greetings):
            _agree(group, table, weight)
            meeting.agreed_stamp = table.step.clock

    def _recognise(self, serials: list[int]) -> bool:
        """Tables are the same if they always meet each other, and were made in the same order."""
        if self._serials:
            return serials == self._serials
        for other in _replicas:
            if other._serials and other._group == self._group:
                orders = {(mine > its) - (mine < its) for mine, its in zip(serials, other._serials)}
                if len(orders) > 1:
                    return False
        self._serials = serials
        _replicas.add(self)
        return True


def _agree(group: Any, table: Shared, weight: torch.Tensor) -> None:
    """Compare the whole of the ranks' indices, and go on with one seed and one clock."""
    index = table.index
    settings = index.max_size, index.padding_id, weight.shape, weight.dtype
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=7)
    stored = index.dump()
    for key in ("ids", "rows", "free"):
        digest.update(stored[key].numpy().data)
    own = int.from_bytes(digest.digest()), len(index), table.seed, table.step.clock
    digests, sizes, seeds, clocks = zip(*exchange(group, own))
    if len(set(digests)) > 1:
        raise RuntimeError(
            f"the ranks' copies of this DynamicEmbedding, with {list(sizes)} ids, differ in their"
            " settings or in which id has which row. Load the same state_dict on all of them"
        )
    table.step.end()
    table.seed, table.step.clock = seeds[0], max(clocks)
