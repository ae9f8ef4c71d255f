"""Gaps, odd rows and near copies, in the terms of a table's columns."""
