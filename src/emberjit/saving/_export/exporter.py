"""Jitted functions over one state, as the functions of a stored program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from emberjit.ir.nodes import Location
from emberjit.runtime import entries
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.entries import compiled_of
from emberjit.runtime.recordings import Recordings
from emberjit.saving._export import notes
from emberjit.saving._export.choices import Choices
from emberjit.saving._export.entries import Signature
from emberjit.saving._export.linking import Again, Linker, Node, following
from emberjit.saving._export.refusals import Refusal, stored_line
from emberjit.saving._export.rehearsal import Rehearsal, Target, Unstorable
from emberjit.saving._export.samples import Sample, made_up, try_other_sizes, without_prefix
from emberjit.saving._export.state import Names
from emberjit.saving._programs import data


def target_of(compiled: Any) -> Target:
    dispatcher_of(compiled)
    owner = compiled.__self__ if inspect.ismethod(compiled) else None
    if (found := compiled_of(compiled)) is not None:
        cls = type(found.original)
        return Target(cls.__call__, (found.original,), (cls.forward,))
    function = compiled if owner is None else compiled.__func__
    if (found := compiled_of(owner)) is not None and dispatcher_of(compiled) is found.dispatcher:
        return Target(getattr(type(found.original), compiled.__name__), (found.original,))
    is_ours = getattr(function, "__globals__", None) is vars(entries)
    if not (is_ours or isinstance(function, entries.JittedObject)):
        raise TypeError(f"{function.__qualname__} wraps a jitted function: jit it as a whole")
    return Target(function.__wrapped__, () if owner is None else (owner,))


def root_of(target: Target) -> object:
    """The object whose attributes are the state, if the function belongs to one."""
    callee = target.callee
    while isinstance(callee, functools.partial):
        callee = callee.func
    root = target.prefix[0] if target.prefix else getattr(callee, "__self__", callee)
    found = compiled_of(root)
    return root if found is None else found.original


class _Rehearsed(NamedTuple):
    """`obstacle` is why one of the user's calls could not be made again."""

    choices: Choices
    signature: Signature
    obstacle: Refusal | None


def _rehearse(target: Target, original: Recordings, examples: Sequence[Sample]) -> _Rehearsed:
    rehearsal = Rehearsal(target, original)
    for example in examples:
        rehearsal.record_example(example)
    # Whether each kind of call works, by its sketch. An example's data is better than made-up data.
    works: dict[str, bool] = {}
    obstacle: Refusal | None = None

    def explore(sample: Sample) -> bool:
        nonlocal obstacle
        key = repr(sample.sketch())
        if key not in works:
            try:
                works[key] = rehearsal.explore(sample)
            except Unstorable as refusal:
                works[key], obstacle = False, obstacle or refusal
        return works[key]

    samples, redone = list(examples), set()
    for example in examples:
        explore(example)
    for call, sketch in original.sketches.items():
        sample = target.made(sketch) and made_up(without_prefix(sketch, len(target.prefix)))
        if sample and explore(sample):
            samples.append(sample)
            redone.add(call)
    refused = obstacle
    for sample in samples:
        try_other_sizes(sample, explore, shrink=rehearsal.relies_on_sizes())
    sketches = [*rehearsal.sketches.values(), *filter(target.made, original.sketches.values())]
    return _Rehearsed(Choices(rehearsal, original, redone), Signature(target, sketches), refused)


class Exporter:
    """Add functions, and then take their `bundle`. What cannot be saved raises `Refusal`."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._paths: list[tuple[object, str]] = []
        self._functions: dict[str, _Rehearsed] = {}
        # The line of each branch that no call took, and what was never so.
        self.untaken: list[tuple[Location | None, str]] = []

    def add(self, name: str, compiled: Any, examples: Sequence[Sample] = ()) -> None:
        self._functions[name] = _rehearse(target_of(compiled), dispatcher_of(compiled), examples)

    def reach(self, value: object, path: str) -> None:
        """Name an object's state by this path, unless it has one."""
        self._paths.append((value, path))

    def _link(self, names: Names) -> dict[str, list[Node]]:
        """What one function changes is state to all, so each finding starts them over."""
        for value, path in self._paths:
            names.reached_at(value, path)
        linkers = {
            name: Linker(names, one.choices, one.signature) for name, one in self._functions.items()
        }
        while True:
            with contextlib.suppress(Again):
                return {name: linker.link() for name, linker in linkers.items()}

    def bundle(self, name: str, saveables: Sequence[data.Saveable] = ()) -> data.Bundle:
        names = Names(self._root)  # only now, since an example may have built the root
        linked = self._link(names)
        for function, nodes in linked.items():
            if not any(type(draft.exit) is data.Return for node in nodes for draft in node.drafts):
                raise self._functions[function].obstacle or Refusal(
                    "has no recording that fits its present state: call it first, or pass examples"
                )
        drafts = [draft for nodes in linked.values() for node in nodes for draft in node.drafts]
        written = {state for draft in drafts for state in draft.code.writes()}
        read = {state for draft in drafts for state in draft.code.reads(draft.exit, ())}
        unread = {state for state in written - read if not names.is_listed(state)}
        used = (written - unread).union(*(one.code.reads(one.exit, unread) for one in drafts))
        state, values = names.entries(used)
        functions = {
            function: _finish(nodes, self._functions[function].signature, unread)
            for function, nodes in linked.items()
        }
        forward = linked.get("forward")
        self.untaken = notes.untaken_branches(forward) if forward else []
        program = data.Program(
            name,
            functions,
            state,
            tuple(saveables),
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
