"""Compiled autograd nodes. torch's own engine runs them, so hooks and accumulation are its own."""

from emberjit.runtime.autograd.nodes import with_nodes

__all__ = ["with_nodes"]
