"""Intervals round a linear fit's predictions."""

import numpy as np
from scipy.special import stdtrit

from nearkin._arrays import FloatArray


def t_interval(centres: FloatArray, errors: FloatArray, df: float, level: float) -> FloatArray:
    """Student's t intervals from standard errors, with the lower and upper ends along a new last axis."""
    halves = errors * stdtrit(df, (1 + level) / 2)
    return np.stack([centres - halves, centres + halves], axis=-1)
