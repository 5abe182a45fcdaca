"""Checking a compiled segment against the same calls made eagerly."""

from emberjit.runtime.verification.segments import Mismatch, Verifier, verified

__all__ = ["Mismatch", "Verifier", "verified"]
