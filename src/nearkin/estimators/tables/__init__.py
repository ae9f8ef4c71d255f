"""The estimators that take raw tables."""
