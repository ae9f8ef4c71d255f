"""Internal: case-based reasoning on a table."""
