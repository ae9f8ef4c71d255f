"""Weighted polynomial and logistic fits round each query."""
