"""Rows in the order of their last use: a circular doubly linked list.

Node `row + 1` is two int32 links and an int64 *stamp*, and node 0 closes the circle, so zeros are
an empty list. A stamp says which lookup last used the row for a gradient, and is zero off the list.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from emberjit.backends.cpu.registers import Register
from emberjit.backends.cpu.tables.routines import AHEAD, Array, Code, Place, routine

WORDS = 2
"""The width of an int64 tensor of nodes."""
FIRST_STAMP = 1

_OLDER, _NEWER = 0, 4


def touch(nodes: torch.Tensor, rows: torch.Tensor, stamp: int = FIRST_STAMP) -> None:
    """Make each row in turn the newest, with at least this stamp. Negative rows are passed over."""
    _touch(nodes, rows, stamp, over=len(rows))


def forget(nodes: torch.Tensor, rows: torch.Tensor) -> None:
    _forget(nodes, rows, over=len(rows))


def oldest(nodes: torch.Tensor, count: int, before: int, spared: torch.Tensor) -> torch.Tensor:
    """Up to `count` rows, oldest first, of those not `spared` whose stamps are below `before`."""
    rows = nodes.new_empty(count)
    return rows[: _oldest(nodes, before, spared, rows, over=1)]


def _link(nodes: Array, node: Register, direction: int) -> Place:
    return Place(nodes.at(node).address + direction, torch.int32)


def _follow(nodes: Array, node: Register, direction: int) -> Register:
    found = _link(nodes, node, direction).get().convert("zext", torch.int64)
    return found.replace(~nodes.holds(found), 0)


def _join(nodes: Array, older: Register, newer: Register) -> None:
    _link(nodes, older, _NEWER).set(newer.convert("trunc", torch.int32))
    _link(nodes, newer, _OLDER).set(older.convert("trunc", torch.int32))


@contextmanager
def _node_at(code: Code, nodes: Array, rows: Array, position: Register) -> Iterator[Register]:
    """Run the body if there is a row at this position."""
    nodes.at(rows.ahead_of(position) + 1).prefetch()
    row = rows[position]
    with code.when(row.compare("ult", nodes.length - 1)):
        yield row + 1


@contextmanager
def _unlinking(code: Code, nodes: Array, rows: Array) -> Iterator[Register]:
    """Take each row out of the list, and give its node."""
    with code.each() as i:
        soon = rows.ahead_of(i, AHEAD // 2) + 1
        soon = soon.replace(~nodes.holds(soon), 0)
        for direction in (_OLDER, _NEWER):
            nodes.at(_follow(nodes, soon, direction)).prefetch()
        with _node_at(code, nodes, rows, i) as node:
            with code.when(nodes.at(node, 1).get().compare("ne", 0)):
                _join(nodes, _follow(nodes, node, _OLDER), _follow(nodes, node, _NEWER))
            yield node


@routine
def _touch(code: Code, nodes: Array, rows: Array, stamp: Register) -> None:
    with _unlinking(code, nodes, rows) as node:
        ends = code.number(0)
        _join(nodes, _follow(nodes, ends, _OLDER), node)
        _join(nodes, node, ends)
        nodes.at(node, 1).set(nodes.at(node, 1).get().intrinsic("smax", stamp))


@routine
def _forget(code: Code, nodes: Array, rows: Array) -> None:
    with _unlinking(code, nodes, rows) as node:
        nodes.at(node, 1).set(0)


@routine
def _oldest(code: Code, nodes: Array, before: Register, spared: Array, rows: Array) -> None:
    """For the length of the walk, the spared rows have negative stamps."""

    def mark_spared(sign: int) -> None:
        with code.loop(0, spared.length) as i, _node_at(code, nodes, spared, i) as node:
            stamp = nodes.at(node, 1)
            stamp.set(stamp.get().intrinsic("smax", -stamp.get()) * sign)

    mark_spared(-1)
    count, current = code.variable(0), code.variable(0)
    with code.block() as stop_if, code.loop(0, nodes.length):
        current.set(node := _follow(nodes, current.get(), _NEWER))
        stop_if(node.compare("eq", 0) | ~rows.holds(count.get()))
        with code.when(nodes.at(node, 1).get().compare("ult", before)):
            rows[count.get()] = node - 1
            count.set(count.get() + 1)
    mark_spared(1)
    code.report(count.get())
