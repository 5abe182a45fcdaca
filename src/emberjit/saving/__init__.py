"""Checkpoints, saved programs, and the protocol by which an object says how it is saved."""

from emberjit.saving._pairs import trace_save_restore_function_map
from emberjit.saving._saveables import SaveableObject, SaveSpec

__all__ = ["SaveSpec", "SaveableObject", "trace_save_restore_function_map"]
