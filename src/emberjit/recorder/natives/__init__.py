"""Models of Python's own natives. Importing a module fills the tables."""

from emberjit.recorder.natives import containers, iteration, library, numbers, objects, operators

__all__ = ["containers", "iteration", "library", "numbers", "objects", "operators"]
