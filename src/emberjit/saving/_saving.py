"""`save`. What it needs is imported when it is first called."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from emberjit.recorder.table import opaque
from emberjit.saving._atomic import PathLike


@opaque
def save(
    compiled: Callable[..., Any],
    path: PathLike,
    *,
    examples: Iterable[tuple[Any, ...] | Mapping[str, Any]] = (),
) -> None:
    """Write a jitted function or module, with its state, as one file that `load` can run.

    The file has every path that its calls have taken so far, and those that the `examples` take.
    Each example is a tuple of arguments or a dict of keywords. A branch that was never taken gives
    a warning, and what cannot be saved raises a `ValueError` that names the line.

    >>> import emberjit, tempfile, torch
    >>> fold = emberjit.jit(lambda x: x if x.sum() > 0 else -x)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/fold.safetensors"
    ...     emberjit.save(fold, path, examples=[(torch.ones(2),), (-torch.ones(2),)])
    ...     emberjit.load(path)(torch.tensor([1.0, -2.0, -3.0]))
    tensor([-1.,  2.,  3.])
    """
    from emberjit.saving._export.bundles import export
    from emberjit.saving._programs.files import write_program

    bundle, untaken = export(compiled, examples)
    write_program(path, bundle)
    for place, text in untaken:
        warnings.warn(
            f"the saved {bundle.program.name} lacks a branch: at {place}, {text}. A call that"
            " takes it will raise an error; pass an example that does.",
            stacklevel=2,
        )
