"""All that `save` does short of writing the file."""

from __future__ import annotations

from typing import Any

from emberjit.ir.nodes import Location
from emberjit.runtime.api import dispatcher_of
from emberjit.runtime.entries import compiled_of
from emberjit.saving._export.exporter import Exporter, root_of, target_of
from emberjit.saving._export.refusals import Refusal
from emberjit.saving._export.samples import samples_from
from emberjit.saving._programs.data import Bundle
from emberjit.saving._programs.module import LoadedModule


def export(compiled: Any, examples: Any) -> tuple[Bundle, list[tuple[Location | None, str]]]:
    """The bundle, and the branches that it lacks."""
    samples = samples_from(examples)
    found = compiled_of(compiled)
    if isinstance(loaded := compiled if found is None else found.original, LoadedModule):
        return loaded._bundle(), []
    name, exporter = dispatcher_of(compiled).name, Exporter(root_of(target_of(compiled)))
    try:
        exporter.add("forward", compiled, samples)
        return exporter.bundle(name), exporter.untaken
    except Refusal as refusal:
        raise ValueError(f"cannot save {name}: {refusal}") from refusal.__cause__


def bundle_of(compiled: Any, examples: Any = ()) -> Bundle:
    return export(compiled, examples)[0]
