"""Radial kernels and small interpolation systems."""
