"""The units that LOESS computes in.

Predictors are divided by their trimmed standard deviations, as in R. Huge or tiny targets and weights are multiplied by
powers of two, which prevents overflow and rounds nothing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._errors import RowError
from nearkin.store.snapshot import Store

# Scaled coordinates are clipped to this, so that no squared distance overflows.
_FARTHEST = 1e150
# Weights and targets between 2**-400 and 2**400 are safe to multiply, square and sum.
_SAFE_EXPONENT = 400


@dataclass(frozen=True)
class Scales:
    """Coordinates are ``(X - centre) / divisor``. A distance between them, times ``unit``, is the one users see."""

    centre: FloatArray
    divisor: FloatArray
    unit: float

    @classmethod
    def of(cls, X: FloatArray, normalize: bool) -> "Scales":
        """R's scales where several predictors are normalised, and otherwise one power of two for all of them."""
        if not normalize or X.shape[1] == 1:
            unit = binary_unit(X)
            return cls(np.zeros(X.shape[1]), np.full(X.shape[1], unit), unit)
        columns = np.sort(np.asarray(X, dtype=np.float64).T, axis=1)
        return cls(columns[:, len(X) // 2].copy(), np.array([_deviation(column) for column in columns]), 1.0)

    @np.errstate(over="ignore")
    def apply(self, X: FloatArray) -> FloatArray:
        return ((X - self.centre) / self.divisor).clip(-_FARTHEST, _FARTHEST)

    def stretch_without_each(self, points: FloatArray) -> FloatArray:
        """Row i holds the factors that turn these normalised coordinates into those of a fit without row i."""
        stretch = np.empty_like(points)
        for feature, values in enumerate(points.T):
            order = np.argsort(values)
            column = values[order]
            # This follows `_deviation`: the trimmed deviation, or else that of the whole column, or else 1.
            trimmed = _deviations_without_each(column, math.ceil(0.1 * (len(column) - 1)))
            if not trimmed.all():
                trimmed = np.where(trimmed > 0, trimmed, _deviations_without_each(column, 0))
            # That 1 is in the data's units, so it is normalised too. A column that is already constant is left alone.
            fallback = 1.0 if column[0] == column[-1] else 1 / self.divisor[feature]
            stretch[order, feature] = 1 / np.where(trimmed > 0, trimmed, fallback)
        return stretch


class Exponents(NamedTuple):
    """The powers of two by which a store's weights, and each output's targets, have been multiplied."""

    weights: IntArray
    targets: IntArray


def in_range(store: Store) -> Store[Exponents]:
    """A new snapshot of the same rows, with weights and targets that no step of a fit can overflow or underflow."""
    largest = {name: np.max([each.largest[name] for each in store.segments], axis=0) for name in Exponents._fields}
    exponents = {name: safe_exponents(sizes) for name, sizes in largest.items()}
    columns = {name: np.ldexp(store.column(name), its) for name, its in exponents.items() if its.any()}
    if columns:
        store = store.with_columns(**columns)
    return store.replace(learned=Exponents(**exponents))


def safe_exponents(largest: FloatArray) -> IntArray:
    """The exponents of two that bring values of these sizes into the safe range, or 0 if they are there already.

    They are even, so that a square root has a whole exponent too.
    """
    exponents = np.frexp(np.float64(largest))[1] // 2 * 2
    # Tiny values are brought up to about 1, and huge ones down to the edge of the safe range.
    return np.where(exponents < -_SAFE_EXPONENT, -exponents, np.minimum(_SAFE_EXPONENT - exponents, 0))


def unscaled(values: FloatArray, exponents: IntArray) -> FloatArray:
    """Undo the multiplication of the targets by ``2**exponents``, in answers that have a row for each query."""
    if exponents.any():
        with np.errstate(over="ignore"):
            values = np.ldexp(values, -exponents)
    if (is_lost := np.isinf(values)).any():
        raise RowError("The answer for ", np.argwhere(is_lost)[0, 0], None, " lies beyond the range of float64.")
    return values


def binary_unit(X: FloatArray) -> float:
    """A power of two near the spread of most of the rows."""
    # The values are halved, so that their differences cannot overflow.
    sample = np.sort(X[:: 1 + len(X) // 1000], axis=0).astype(np.float64) / 2
    cut = len(sample) // 10
    spread = np.max(sample[-1 - cut] - sample[cut])
    if not spread:  # Most rows are equal, so the whole range serves or, if that is zero too, the size of the values.
        spread = np.max(X.max(axis=0) / 2 - X.min(axis=0) / 2) or np.abs(X).max()
    return math.ldexp(1.0, math.frexp(spread)[1] - 1)


def _deviation(column: FloatArray) -> float:
    """The standard deviation of a sorted column without a tenth of its rows at each end.

    If those rows are all equal, it is that of the whole column. If the whole column is constant, it is 1.
    """
    cut = math.ceil(0.1 * len(column))
    return _sample_deviation(column[cut : len(column) - cut]) or _sample_deviation(column) or 1.0


def _sample_deviation(column: FloatArray) -> float:
    """The standard deviation of a sorted column. Scaling it first keeps the squares from overflowing."""
    if len(column) < 2 or column[0] == column[-1]:
        return 0.0
    half_range = column[-1] / 2 - column[0] / 2
    return float(np.std((column - column[len(column) // 2]) / half_range, ddof=1) * half_range)


def _deviations_without_each(column: FloatArray, cut: int) -> FloatArray:
    """For each row of a sorted column, the deviation of the others without ``cut`` rows at each end."""
    kept = column[cut : len(column) - cut]
    count, whole = len(kept), _sample_deviation(kept)
    if count < 3 or not whole:
        return np.zeros(len(column))
    scores = (kept - kept.mean()) / whole
    # The squared scores sum to count - 1. Leaving a row out removes its own square, and also shifts the mean.
    remaining_squares = count - 1 - scores**2 * count / (count - 1)
    deviations = whole * np.sqrt(np.maximum(remaining_squares, 0) / (count - 2))
    # An end may hold nearly all the variance, and subtracting its share would leave only rounding.
    deviations[0], deviations[-1] = _sample_deviation(kept[1:]), _sample_deviation(kept[:-1])
    # Without a row from a trimmed tail, the nearest kept row is trimmed in its stead.
    return np.pad(deviations, cut, mode="edge")
