"""Filling gaps, and finding odd rows and near copies, in raw tables."""
