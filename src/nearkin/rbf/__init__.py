"""Radial basis functions: networks, interpolation and kriging."""
