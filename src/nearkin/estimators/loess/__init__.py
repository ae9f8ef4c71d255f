"""LOESS and LOWESS."""
