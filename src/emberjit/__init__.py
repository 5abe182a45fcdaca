"""A tracing JIT for PyTorch programs: `jit(f)` behaves exactly like `f`, and is faster."""

import importlib.util
from typing import TYPE_CHECKING

# The interpreter and the recorder are also tested on versions of Python that have no torch.
if TYPE_CHECKING or importlib.util.find_spec("torch") is not None:
    from emberjit import maps as maps
    from emberjit import saving as saving
    from emberjit.layers import Layer, StatelessScope
    from emberjit.maps import DynamicEmbedding, TensorMap
    from emberjit.report import explain, stats
    from emberjit.runtime.api import disable, jit, reset, seal
    from emberjit.saving._checkpoint import Checkpoint
    from emberjit.saving._loading import load
    from emberjit.saving._saving import save
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ModuleNotFoundError(
                f"emberjit.{name} needs torch, which is not installed", name="torch"
            )
        raise AttributeError(f"module 'emberjit' has no attribute {name!r}")


__all__ = [
    "Checkpoint",
    "DynamicEmbedding",
    "Layer",
    "StatelessScope",
    "TensorMap",
    "disable",
    "explain",
    "jit",
    "load",
    "reset",
    "save",
    "seal",
    "stats",
]
