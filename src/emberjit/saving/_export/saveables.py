"""Recording how an object saves and restores its attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from emberjit.runtime.api import dispatcher_of, jit
from emberjit.runtime.recordings import Recordings
from emberjit.saving._export import notes
from emberjit.saving._export.exporter import Exporter
from emberjit.saving._export.functions import Rehearsed, rehearse
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.rehearsal import Rehearsal, Target
from emberjit.saving._export.samples import Sample, emptied
from emberjit.saving._pairs import Attribute, SavedTensor, Wanted
from emberjit.saving._programs import data
from emberjit.saving._programs.objects import kind_of_object
from emberjit.saving._programs.pairs import Pair, StoredFactory
from emberjit.saving._saveables import factories_of


class _Traced(NamedTuple):
    save: Rehearsed
    restore: Rehearsed


def _subject(attribute: Attribute) -> str:
    return f"the saveable `{attribute.label}`"


@contextlib.contextmanager
def _naming(attribute: Attribute) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.within(_subject(attribute)) from refusal.__cause__


def _rehearse(method: Any, attribute: Attribute, *calls: tuple[Any, ...]) -> Rehearsed:
    """Only the first call has to work."""
    example, *hopes = (Sample(args, {}, torch.is_grad_enabled()) for args in calls)
    target = Target(method, (attribute,), varying=(str,))
    return rehearse(target, Recordings(attribute.label, None, strict=False), [example], hopes)


def _trace(attribute: Attribute) -> _Traced | None:
    """None if it has nothing to save."""
    with _naming(attribute):
        save = _rehearse(Attribute.save, attribute, (attribute.name,))
        if not (saved := save.rehearsal.result):
            return None
        attribute.wanted = tuple(_wanted(attribute, one) for one in saved)
        tensors = tuple(
            None if one.tensor is None else one.tensor.detach().clone() for one in saved
        )
        return _Traced(save, _rehearse(Attribute.restore, attribute, tensors, emptied(tensors)))


def _wanted(attribute: Attribute, saved: SavedTensor) -> Wanted:
    tensor = saved.tensor
    if tensor is None:
        return Wanted(saved.name, None, None, None)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"the spec {saved.name!r} of {attribute.label} gave a {type(tensor).__name__}, and not"
            " a tensor"
        )
    shape = tuple(tensor.shape) if saved.slice_spec else None
    return Wanted(saved.name, tensor.dtype, tensor.dim(), shape)


def _add(exporter: Exporter, path: str, attribute: Attribute) -> data.Saveable | None:
    if (traced := _trace(attribute)) is None:
        return None
    name = f"{path}.{attribute.name}".lstrip(".")
    saveable = data.Saveable(path, attribute.name, f"{name}:save", f"{name}:restore")
    exporter.reach(attribute.owner, path)
    for function, rehearsed in zip((saveable.save, saveable.restore), traced):
        exporter.add(function, rehearsed, _subject(attribute))
    exporter.saveables.append(saveable)
    return saveable


def _require_general(exporter: Exporter, saveable: data.Saveable, attribute: Attribute) -> None:
    """A pair that works only for what it was traced on would fail when it is needed."""
    save, restore = exporter.final(saveable.save)[1], exporter.final(saveable.restore)[1]
    with _naming(attribute):
        if not notes.is_free("checkpoint_key", save):
            raise Refusal("uses the checkpoint key in a way that works for only one key")
        for location in notes.pinned_data(save) | notes.pinned_data(restore):
            raise Refusal(
                "needs the values of its state as constants, as the keys of a dict are. Keep them"
                " in tensors, or in a TensorMap",
                [location],
            )


def add_saveables(exporter: Exporter) -> None:
    """Those of every object that the program reaches. A table or a map keeps its own class."""
    met: set[int] = set()
    added = []
    while owners := [pair for pair in exporter.owners() if id(pair[1]) not in met]:
        for path, owner in owners:
            met.add(id(owner))
            for name in () if kind_of_object(owner) else factories_of(owner):
                attribute = Attribute(owner, name, None, with_tensors=True)
                if saveable := _add(exporter, path, attribute):
                    added.append((saveable, attribute))
    for saveable, attribute in added:
        _require_general(exporter, saveable, attribute)


def traced_pairs(owner: object, factories: Mapping[str, Any] | None) -> dict[str, Pair]:
    pairs = {}
    for name, factory in (factories_of(owner) if factories is None else factories).items():
        if type(factory) is StoredFactory:
            pairs[name] = factory.pair
            continue
        given = None if factories is None else factory
        attribute, exporter = Attribute(owner, name, given, with_tensors=False), Exporter(None)
        try:
            if saveable := _add(exporter, "owner", attribute):
                _require_general(exporter, saveable, attribute)
                rehearsals = (exporter.final(one)[0] for one in (saveable.save, saveable.restore))
                pairs[name] = Pair(*(_jitted(attribute, one) for one in rehearsals))
        except Refusal as refusal:
            raise ValueError(f"cannot trace {attribute.label}: {refusal}") from refusal.__cause__
    return pairs


def _jitted(attribute: Attribute, rehearsal: Rehearsal) -> Any:
    """It starts with the segments that have been recorded."""
    jitted = jit(rehearsal.target.callee)
    rehearsal.hand_over(dispatcher_of(jitted))
    return jitted.__get__(attribute)
