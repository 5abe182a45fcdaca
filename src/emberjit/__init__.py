"""emberjit."""
