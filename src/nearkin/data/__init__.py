"""Cells as typed columns: the table type, and how numbers, dates and ids are written."""
