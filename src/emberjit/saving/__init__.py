"""Checkpoints, saved programs, and the protocol by which an object says how it is saved."""

from emberjit.saving._saveables import SaveableObject, SaveSpec

__all__ = ["SaveSpec", "SaveableObject"]
