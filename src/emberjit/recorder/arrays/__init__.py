"""The recorder's models of NumPy. Importing this package fills the tables."""

from emberjit.recorder.arrays import library, metadata, sharing

__all__ = ["library", "metadata", "sharing"]
