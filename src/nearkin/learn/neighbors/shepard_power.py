"""Choose Shepard's power by leave-one-out."""

from collections.abc import Callable

import numpy as np

from nearkin._arrays import FloatArray, IntArray

_USUAL = 2.0
_LADDER = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_PAIRS_PER_TRIAL = 2**25


def trial_rows(rows: int, neighbors: int) -> IntArray:
    """The rows to leave out in turn: all, or a fixed sample where that would be slow."""
    count = min(max(_PAIRS_PER_TRIAL // neighbors, 500), 20_000)
    return np.arange(rows) if count >= rows else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def best_power(errors_of: Callable[[FloatArray], FloatArray]) -> float:
    """The best power on a coarse ladder, refined between its neighbours. Among equals, the one nearest to 2."""

    def best_of(powers: FloatArray) -> int:
        errors = errors_of(powers)
        return int(np.where(errors <= errors.min() * (1 + 1e-9) + 1e-24, np.abs(powers - _USUAL), np.inf).argmin())

    at = best_of(_LADDER)
    low, middle, high = _LADDER[np.clip([at - 1, at, at + 1], 0, len(_LADDER) - 1)]
    finer = np.unique([np.linspace(low, middle, 6), np.linspace(middle, high, 6)]).round(2)
    return float(finer[best_of(finer)])


def squared_error(predictions: FloatArray, truth: FloatArray, weights: FloatArray) -> float:
    """The weighted sum over rows and columns. Rows out of reach, which are so at every power, do not count."""
    return float(weights @ np.nansum((predictions - truth) ** 2, axis=1))
