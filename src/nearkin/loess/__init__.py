"""Locally weighted regression: LOESS, LOWESS and local logistic regression."""
