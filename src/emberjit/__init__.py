"""A tracing JIT for PyTorch programs: `jit(f)` behaves exactly like `f`, and is faster."""

import importlib
from typing import TYPE_CHECKING

# Each name is imported at its first use, so that a program pays only for what it uses.
_NAMES = {
    "layers": ("Layer", "StatelessScope"),
    "maps": ("DynamicEmbedding", "TensorMap"),
    "report": ("explain", "stats"),
    "runtime.api": ("disable", "jit", "reset", "seal"),
    "saving._checkpoint": ("Checkpoint",),
    "saving._loading": ("load",),
    "saving._saving": ("save",),
}
_PACKAGES = ("maps", "saving")

if TYPE_CHECKING:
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
        home = next((home for home, names in _NAMES.items() if name in names), None)
        if home is None and name not in _PACKAGES:
            raise AttributeError(f"module 'emberjit' has no attribute {name!r}")
        try:
            module = importlib.import_module(f"emberjit.{home or name}")
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f"emberjit.{name} needs torch, which is not installed"
            raise ModuleNotFoundError(message, name="torch") from None
        if home is None:
            return module
        globals().update({one: getattr(module, one) for one in _NAMES[home]})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_PACKAGES})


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
