"""`load`. What it needs is imported when it is first called."""

from __future__ import annotations

import torch

from emberjit.recorder.table import opaque
from emberjit.saving._atomic import PathLike


@opaque
def load(path: PathLike, *, device: torch.device | str | int | None = None) -> torch.nn.Module:
    """The program that `emberjit.save` wrote, as a module. It needs none of the original's code.

    Without `device` it is where it was saved, or on the CPU if the machine has no such device.

    >>> import emberjit, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     double = emberjit.jit(lambda x: x * 2)
    ...     emberjit.save(double, f"{folder}/double.safetensors", examples=[(torch.ones(2),)])
    ...     loaded = emberjit.load(f"{folder}/double.safetensors")
    >>> loaded(torch.ones(3))
    tensor([2., 2., 2.])
    """
    from emberjit.saving._programs.files import read_program
    from emberjit.saving._programs.module import LoadedModule

    target = None if device is None else torch.device(device)
    with torch.inference_mode(False):
        module = LoadedModule(read_program(path, target))
        return module if target is None else module.to(target)
