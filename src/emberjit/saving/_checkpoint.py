"""The public class. The rest of the package is imported when one is first used."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, overload

from emberjit.recorder.table import OPAQUE

if TYPE_CHECKING:
    from concurrent.futures import Future

OPAQUE.add(__name__)


class Checkpoint:
    """The state of a run, which is saved atomically, without pickle, and restored in place.

    `objects` maps names to modules, optimizers and anything else with a `state_dict`, to random
    generators, tensors, maps, objects with saveables, plain values, and containers of all those. It
    is read anew at each save, so a step number is kept up to date by assigning to it.

    >>> import emberjit, tempfile, torch
    >>> state = {"weight": torch.ones(2), "step": 7}
    >>> checkpoint = emberjit.Checkpoint(state)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/run.safetensors")
    ...     state["weight"] += 1
    ...     state["step"] += 1
    ...     checkpoint.restore(f"{folder}/run.safetensors")
    {'weight': tensor([1., 1.]), 'step': 7}
    """

    __module__ = "emberjit"

    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError(
                "a Checkpoint takes a mapping from names to objects, as in {'model': model}, "
                f"not a {type(objects).__name__}"
            )
        for name in objects:
            if not isinstance(name, str):
                raise TypeError(f"the names in a Checkpoint are strings, and {name!r} is not")
        self._objects = objects if isinstance(objects, MutableMapping) else dict(objects)

    @overload
    def save(self, path: str | os.PathLike[str], *, background: Literal[False] = False) -> None: ...
    @overload
    def save(self, path: str | os.PathLike[str], *, background: Literal[True]) -> Future[None]: ...
    @overload
    def save(self, path: str | os.PathLike[str], *, background: bool) -> Future[None] | None: ...

    def save(
        self, path: str | os.PathLike[str], *, background: bool = False
    ) -> Future[None] | None:
        """Write a file, or under `torch.distributed`, where every rank must call this, a folder.

        With `background` the state is copied, and a thread writes the copy. The future that is
        returned has any error. The next save or restore waits for it, and so does Python's exit.
        """
        from emberjit.saving import _transfers

        return _transfers.save(path, self._objects, background)

    def restore(
        self, path: str | os.PathLike[str], *, partial: bool = False
    ) -> MutableMapping[str, Any]:
        """Restore the objects in place, and return the mapping, which then has the saved values.

        If the file is damaged, or any key is missing, unexpected or mismatched, nothing changes and
        a ValueError lists them all. With `partial` such keys are skipped.
        """
        from emberjit.saving import _transfers

        _transfers.restore(path, self._objects, partial)
        return self._objects
