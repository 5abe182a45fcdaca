"""Models of Python's own natives. Importing a module fills the tables."""

from emberjit.recorder.natives import (
    caches,
    containers,
    deques,
    iteration,
    library,
    numbers,
    objects,
    operators,
)

__all__ = [
    "caches",
    "containers",
    "deques",
    "iteration",
    "library",
    "numbers",
    "objects",
    "operators",
]
