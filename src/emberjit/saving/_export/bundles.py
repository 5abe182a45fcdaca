"""All that `save` does short of writing the file."""

from __future__ import annotations

from typing import Any

from emberjit.ir.nodes import Location
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.entries import compiled_of
from emberjit.runtime.recordings import Recordings
from emberjit.saving._export.exporter import Exporter
from emberjit.saving._export.functions import rehearse, root_of, target_of
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.rehearsal import Target
from emberjit.saving._export.samples import samples_from
from emberjit.saving._export.saveables import add_saveables
from emberjit.saving._programs.data import Bundle
from emberjit.saving._programs.module import LoadedModule


def export(compiled: Any, examples: Any) -> tuple[Bundle, list[tuple[Location | None, str]]]:
    """The bundle, and the branches that it lacks."""
    samples = samples_from(examples)
    found = compiled_of(compiled)
    if isinstance(loaded := compiled if found is None else found.original, LoadedModule):
        return loaded._bundle(), []
    target, recordings = target_of(compiled), dispatcher_of(compiled)
    name, exporter = recordings.name, Exporter(root_of(target))
    try:
        exporter.add("forward", rehearse(target, recordings, samples))
        add_saveables(exporter)
        return exporter.bundle(name), exporter.untaken
    except Refusal as refusal:
        raise ValueError(f"cannot save {name}: {refusal}") from refusal.__cause__


def bundle_of(function: Any, role: str, example: tuple[Any, ...]) -> Bundle:
    """Of a function that is not jitted. All its branches must be known: nobody can add any."""
    exporter, unrecorded = Exporter(None), Recordings(role, None, strict=False)
    try:
        exporter.add("forward", rehearse(Target(function, ()), unrecorded, samples_from([example])))
        bundle = exporter.bundle(role)
        if exporter.untaken:
            raise Refusal("branches on data", exporter.untaken[0][:1])
    except Refusal as refusal:
        raise ValueError(f"cannot save {role}: {refusal.within('it')}") from refusal.__cause__
    return bundle
