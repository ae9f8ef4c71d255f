"""Neighbour search, k-NN, radius and Shepard estimators."""
