"""Checking a compiled segment against the same calls made eagerly."""

from emberjit.runtime.verification.segments import Mismatch, verified

__all__ = ["Mismatch", "verified"]
