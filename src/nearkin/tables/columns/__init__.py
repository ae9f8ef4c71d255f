"""From a caller's table to typed columns."""
