"""Runs decoded programs, on real values or on whatever a subclass takes for values."""
