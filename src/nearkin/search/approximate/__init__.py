"""Approximate search, tuned to a recall: rows in cells as 4-bit codes, and a shortlist scored exactly."""
