"""Nearest-neighbour methods on arrays: k-NN, radius neighbours, Shepard's method and density."""
