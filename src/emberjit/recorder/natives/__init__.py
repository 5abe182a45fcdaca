"""Models of Python's own natives. Importing a module fills the tables."""

from emberjit.recorder.natives import (
    assignment,
    caches,
    containers,
    deques,
    dicts,
    exceptions,
    inspection,
    iteration,
    library,
    numbers,
    objects,
    operators,
    special_methods,
)

__all__ = [
    "assignment",
    "caches",
    "containers",
    "deques",
    "dicts",
    "exceptions",
    "inspection",
    "iteration",
    "library",
    "numbers",
    "objects",
    "operators",
    "special_methods",
]
