"""Clean a table by its neighbours: fill gaps, find outliers and link records."""
