"""Errors for answers that float64 cannot hold, in place of NaN or infinity."""

import math

import numpy as np

from nearkin._arrays import FloatArray
from nearkin._errors import RowError


def check_answers(values: FloatArray, what: str = "prediction") -> FloatArray:
    """``values``, which have a row for each query, if all are finite."""
    if not (finite := np.isfinite(values)).all():
        row = int(np.argwhere(~finite)[0, 0])
        raise RowError(f"The {what} for ", row, None, " cannot be represented in float64. Rescale X or y.")
    return values


def check_coefficients(*arrays: FloatArray) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        raise ValueError("The model's coefficients cannot be represented in float64. Rescale y.")


def check_span(points: FloatArray) -> FloatArray:
    """``points``, if the distances between them are finite."""
    is_huge = max(float(points.max()), -float(points.min())) > 1e300  # Far quicker than each column's extremes.
    if is_huge and math.isinf(2 * math.hypot(*np.ptp(points / 2, axis=0))):
        raise ValueError("The distances between the rows of X cannot be represented in float64. Rescale X.")
    return points
