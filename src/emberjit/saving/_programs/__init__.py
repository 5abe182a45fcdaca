"""Stored programs: their format, what they may call, and running them."""
