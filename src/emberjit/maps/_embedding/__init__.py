"""`DynamicEmbedding`: an ordinary parameter that grows, and an index from ids to its rows."""

from emberjit.maps._embedding.module import DynamicEmbedding

__all__ = ["DynamicEmbedding"]
