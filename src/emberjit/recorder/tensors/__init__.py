"""The recorder's models of torch. Importing this package fills the tables."""

from emberjit.recorder.tensors import library, metadata, modes, operations

__all__ = ["library", "metadata", "modes", "operations"]
