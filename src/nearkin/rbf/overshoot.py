"""Notice where an interpolant swings far beyond its values."""

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.rbf.sites import SURROUNDING, Sites

_WILD = 5  # Times the values' range.
_STEEPEST_PAIRS = 32


def likeliest_places(sites: Sites) -> FloatArray:
    """Points between the sites, around the pairs whose values differ most for their distance."""
    gaps, partners = sites.closest
    rises = np.abs(sites.values - sites.values[partners]) / sites.ranges
    steepest = sites.points[np.argsort(-rises.max(axis=1) * (gaps.min() / gaps))[:_STEEPEST_PAIRS]]
    middles = steepest[:, None] / 2 + sites.points[sites.nearest(steepest, SURROUNDING)[1]] / 2
    return middles.reshape(-1, steepest.shape[1])


def find_overshoot(
    sites: Sites, points: FloatArray, found: FloatArray, degree: int, units: FloatArray
) -> tuple[float, int] | None:
    """A wild value among those ``found``, times its output's unit, and the nearest row. Extrapolation is excused."""
    low, high = sites.limits
    if degree < 0:  # Without a tail the surface may return to zero.
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    margin = _WILD * (high - low) + 1e-9 * np.abs(high)
    rows, outputs = np.nonzero((found < low - margin) | (found > high + margin))
    if not len(rows):
        return None
    distances, around = sites.nearest(points[rows], SURROUNDING)
    among = distances[:, 0] < 0.6 * distances[:, -1]
    if not among.any():
        return None
    first = among.argmax()
    return float(found[rows[first], outputs[first]]) * float(units[outputs[first]]), int(sites.ids[around[first, 0]])
