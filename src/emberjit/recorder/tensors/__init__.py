"""The recorder's models of torch. Importing this package fills the tables."""

from emberjit.recorder.tensors import functions, library, metadata, modes, operations, subclasses

__all__ = ["functions", "library", "metadata", "modes", "operations", "subclasses"]
