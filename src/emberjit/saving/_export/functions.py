"""What a jitted callable runs, and the rehearsal of all its calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from emberjit.runtime import entries
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.entries import compiled_of
from emberjit.runtime.recordings import Recordings
from emberjit.saving._export.choices import Choices
from emberjit.saving._export.entries import Signature
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.rehearsal import Origins, Rehearsal, Target, Unstorable
from emberjit.saving._export.samples import (
    Sample,
    made_up,
    separated,
    try_other_sizes,
    without_prefix,
)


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


class Rehearsed(NamedTuple):
    """`obstacle` is why one of the user's calls could not be made again.

    `again` gives another rehearsal, in which further origins are run-time values.
    """

    rehearsal: Rehearsal
    choices: Choices
    signature: Signature
    obstacle: Refusal | None
    again: Callable[[Origins], Rehearsed]


def rehearse(
    target: Target,
    original: Recordings,
    examples: Sequence[Sample],
    hopes: Sequence[Sample] = (),
    changing: Origins | None = None,
) -> Rehearsed:
    """The `hopes` are further samples, which the function may reject."""
    known = changing or set()
    rehearsal = Rehearsal(target, original, known)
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
    samples += [one for one in map(separated, samples) if one and explore(one)]
    for sample in hopes:
        explore(sample)
    for sample in samples:
        try_other_sizes(sample, explore, shrink=rehearsal.relies_on_sizes())
    sketches = [*rehearsal.sketches.values(), *filter(target.made, original.sketches.values())]
    choices = Choices(rehearsal, original, redone)

    def again(further: Origins) -> Rehearsed:
        return rehearse(target, original, examples, hopes, known | further)

    return Rehearsed(rehearsal, choices, Signature(target, sketches), refused, again)
