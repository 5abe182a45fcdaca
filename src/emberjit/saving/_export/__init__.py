"""From recorded segments to a stored program. `docs/architecture.md` explains how."""
