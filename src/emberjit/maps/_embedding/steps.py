"""The current step, whose rows are never evicted.

It starts at the oldest lookup that is waiting for its backward, or whose gradient is waiting in the
weight, and ends when an optimizer steps. So a loop that updates by hand has steps too.
"""

from __future__ import annotations

import weakref

import torch

from emberjit.backends.cpu.tables.recency import FIRST_STAMP
from emberjit.ir import torch_private


class Ticket:
    """A lookup's graph holds this, so the step forgets a lookup whose graph is dropped."""

    __slots__ = ("__weakref__", "stamp")

    def __init__(self, stamp: int) -> None:
        self.stamp = stamp


class Step:
    def __init__(self) -> None:
        self.clock = FIRST_STAMP + 1
        """The stamp of the next lookup."""
        self._waiting: weakref.WeakSet[Ticket] = weakref.WeakSet()
        self._accumulated_from: int | None = None
        self._backward = -1

    def issue(self) -> Ticket:
        ticket = Ticket(self.clock)
        self._waiting.add(ticket)
        self.clock += 1
        return ticket

    def redeem(self, ticket: Ticket, weight: torch.Tensor) -> None:
        """A lookup's gradient is on its way to the weight."""
        if ticket not in self._waiting:
            return
        self._waiting.remove(ticket)
        backward = torch_private.current_backward()
        if backward != self._backward:
            self._backward = backward
            self._notice_clearing(weight)
        self._accumulated_from = min(ticket.stamp, self._accumulated_from or ticket.stamp)

    def first_stamp(self, weight: torch.Tensor) -> int:
        # During a backward, as when a checkpoint recomputes, gradients may not have arrived yet.
        if torch_private.current_backward() == -1:
            self._notice_clearing(weight)
        stamps = [ticket.stamp for ticket in self._waiting]
        return min([self._accumulated_from or self.clock, *stamps])

    def end(self) -> None:
        self._waiting.clear()
        self._accumulated_from = None

    def _notice_clearing(self, weight: torch.Tensor) -> None:
        if self._accumulated_from is None:
            return
        gradient = weight.grad if weight.is_leaf else None
        if gradient is not None and gradient.is_sparse:
            gradient = torch_private.sparse_parts(gradient)[1]
        if gradient is None or not gradient.any():
            self._accumulated_from = None
