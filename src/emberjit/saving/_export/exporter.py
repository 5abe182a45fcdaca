"""Jitted functions over one state, as the functions of a stored program."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from typing import Any

import torch

from emberjit.ir.nodes import Location
from emberjit.saving._export import notes
from emberjit.saving._export.entries import Signature
from emberjit.saving._export.functions import Rehearsed
from emberjit.saving._export.linking import Again, Linker, Node, following
from emberjit.saving._export.refusals import Refusal, stored_line
from emberjit.saving._export.rehearsal import Rehearsal
from emberjit.saving._export.state import Names
from emberjit.saving._programs import data

_MOST_FINDINGS = 200


@dataclasses.dataclass
class _Function:
    """`subject` is what a refusal calls it."""

    rehearsed: Rehearsed
    subject: str

    def link(self, linker: Linker) -> list[Node]:
        try:
            nodes = linker.link()
            if not any(type(draft.exit) is data.Return for node in nodes for draft in node.drafts):
                raise self.rehearsed.obstacle or Refusal(
                    "has no recording that fits its present state: call it first, or pass examples"
                )
        except Refusal as refusal:
            raise refusal.within(self.subject) from refusal.__cause__
        return nodes

    def loosen(self, nodes: list[Node]) -> bool:
        """Record anew if it took a number for a constant that some path changes."""
        origins = self.rehearsed.rehearsal.unheeded(notes.pinned_variables(nodes))
        if origins:
            self.rehearsed = self.rehearsed.again(origins)
        return bool(origins)


class Exporter:
    """Add functions, and then take their `bundle`. What cannot be saved raises `Refusal`."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._paths: list[tuple[object, str]] = []
        self._functions: dict[str, _Function] = {}
        self._linked: tuple[Names, dict[str, list[Node]]] | None = None
        self.saveables: list[data.Saveable] = []
        # The line of each branch that no call took, and what was never so.
        self.untaken: list[tuple[Location | None, str]] = []

    def add(self, name: str, function: Rehearsed, subject: str = "the program") -> None:
        self._functions[name], self._linked = _Function(function, subject), None

    def final(self, name: str) -> tuple[Rehearsal, list[Node]]:
        """What a function is in the end made of, and its blocks."""
        nodes = self._link()[1][name]
        return self._functions[name].rehearsed.rehearsal, nodes

    def reach(self, value: object, path: str) -> None:
        """Name an object's state by this path, unless it has one."""
        self._paths.append((value, path))

    def owners(self) -> list[tuple[str, object]]:
        """The objects with saveables that the functions so far reach, each after its path."""
        return self._link()[0].with_saveables()

    def _link(self) -> tuple[Names, dict[str, list[Node]]]:
        while self._linked is None:
            names, linked = self._link_once()
            if not any([one.loosen(linked[name]) for name, one in self._functions.items()]):
                self._linked = names, linked
        return self._linked

    def _link_once(self) -> tuple[Names, dict[str, list[Node]]]:
        """What one function changes is state to all, so each finding starts them over."""
        names = Names(self._root)  # only now, since an example may have built the root
        for value, path in self._paths:
            names.reached_at(value, path)
        linkers = {
            name: (one, Linker(names, one.rehearsed.choices, one.rehearsed.signature))
            for name, one in self._functions.items()
        }
        for _ in range(_MOST_FINDINGS):
            with contextlib.suppress(Again):
                return names, {name: one.link(linker) for name, (one, linker) in linkers.items()}
        raise Refusal(
            f"changes other state on each of over {_MOST_FINDINGS} paths, or changes an object"
            " that native code makes anew on each call"
        )

    def bundle(self, name: str) -> data.Bundle:
        names, linked = self._link()
        drafts = [draft for nodes in linked.values() for node in nodes for draft in node.drafts]
        written = {state for draft in drafts for state in draft.code.writes()}
        read = {state for draft in drafts for state in draft.code.reads(draft.exit, ())}
        unread = {state for state in written - read if not names.is_listed(state)}
        used = (written - unread).union(*(one.code.reads(one.exit, unread) for one in drafts))
        state, values = names.entries(used)
        functions = {
            function: _finish(nodes, self._functions[function].rehearsed.signature, unread)
            for function, nodes in linked.items()
        }
        forward = linked.get("forward")
        self.untaken = notes.untaken_branches(forward) if forward else []
        program = data.Program(
            name,
            functions,
            state,
            tuple(self.saveables),
            device=_device_of(values, functions),
            training=any(draft.reads_training for draft in drafts),
            untaken_branches=tuple(data.Note(text, stored_line(at)) for at, text in self.untaken),
            fixed_sizes=tuple(notes.fixed_sizes(forward)) if forward else (),
        )
        return data.Bundle(program, values)


def _finish(nodes: list[Node], signature: Signature, unread: set[str]) -> data.Function:
    numbers = {node: number for number, node in enumerate(nodes)}
    blocks = []
    for node in nodes:
        alternatives = []
        for draft in node.drafts:
            exit, target = draft.exit, following(draft)
            if target is not None:
                exit = dataclasses.replace(exit, block=numbers[target])
            alternatives.append(draft.code.finish(node.parameters, exit, unread))
        blocks.append(data.Block(len(node.parameters), tuple(alternatives)))
    return data.Function(tuple(blocks), signature.positional, signature.defaults)


def _device_of(values: dict[str, Any], functions: dict[str, data.Function]) -> str:
    """Where most of the state is, or without any where the arguments are expected."""
    devices = Counter(one.device for one in values.values() if isinstance(one, torch.Tensor))
    devices = devices or Counter(
        leaf
        for function in functions.values()
        for alternative in function.blocks[0].alternatives
        for test in alternative.tests
        for leaf in data.leaves_of(data.operands_of(test))
        if type(leaf) is torch.device
    )
    return str(devices.most_common(1)[0][0]) if devices else "cpu"
