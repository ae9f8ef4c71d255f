"""The directions along which encoded rows extend most."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from nearkin._arrays import FloatArray, Points


def main_axes(points: Points, most: int) -> FloatArray:
    """Of shape (coordinates, axes), without those along which nothing varies."""
    _, strengths, axes = randomized_svd(points, min(most, *points.shape), random_state=0)
    return np.ascontiguousarray(axes[: max(1, int((strengths > 1e-9 * strengths[0]).sum()))].T)
