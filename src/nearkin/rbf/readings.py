"""Real measurements are copied, skewed and sometimes wild, but kriging assumes a normal field.

So copies count once in the fit, skewed values are kriged as logarithms, and outliers are kept out of the kriging
altogether. An outlier may be a mistake or a real hot spot, so it comes back in its own surroundings only.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.rbf.sites import Sites, project_on_a_line

# Rows are copies if they lie within this share of the sites' spacing, and their values within this share of the range.
_COPY_DISTANCE = 0.01
_COPY_DIFFERENCE = 1e-6

# A reading is compared with this many nearest others. With fewer than twice as many rows, nothing stands out.
_NEIGHBORS = 8
# An outlier differs from its neighbours' median by more than all of these:
_TIMES_USUAL_DIFFERENCE = 4.0  # times the difference that nine readings in ten stay within,
_TIMES_LOCAL_SPREAD = 3.0  # times the neighbours' interquartile range, so that a well-measured peak is none,
_TIMES_OVERALL_SPREAD = 1.5  # and times the survey's interquartile range, so that it matters to the map.
_FURTHER_LOOKS = 3  # The search for outliers is repeated at most this often, without those found so far.

# A hot spot is at most this many times as long as it is wide.
_MOST_ELONGATION = 5.0

_LEAST_SKEWNESS = 0.5
# With this many zeros and nothing below them, values are taken for amounts whatever their skew.
_SEVERAL_ZEROS = 3
# A logarithm is of no use if the means that come back from it are this many times too high.
_MOST_BIAS = 1.1
# What may be added to the values before their logarithm is taken, in units of the median of the positive ones.
_SHIFTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0, 2.0, 4.0)
_MOST_SCORED_ROWS = 5_000

# A normal distribution has next to nothing beyond this many standard errors.
_TAIL_STANDARD_ERRORS = 6.0
_BISECTIONS = 24


@dataclass(frozen=True)
class TargetScale:
    """The scale on which values are kriged: log(value + ``shift``), or the values themselves if that is ``None``."""

    shift: float | None

    def forward(self, values: FloatArray) -> FloatArray:
        return values if self.shift is None else np.log(values + self.shift)

    def backward(self, kriged: FloatArray) -> FloatArray:
        """The inverse of ``forward``. Amounts cannot be negative, so whatever falls below 0 is 0."""
        if self.shift is None:
            return kriged
        with np.errstate(over="ignore"):
            return np.maximum(np.exp(kriged) - self.shift, 0)


LINEAR = TargetScale(None)
PLAIN_LOG = TargetScale(0.0)


def distinct_rows(rows: Sites) -> tuple[IntArray, IntArray]:
    """The first row of each set of copies, and for each row the position of its own first among those.

    A measurement that was entered twice would argue for a nugget of 0, even if its coordinates were rounded anew.
    """
    count, columns = rows.points.shape
    spacing = rows.extent / count ** (1 / columns)
    places = (rows.points - rows.points[0]) / (_COPY_DISTANCE * spacing)
    values = (rows.values - rows.values[0]) / (_COPY_DIFFERENCE * rows.value_ranges)
    table = np.hstack([places, values])
    order = np.argsort(project_on_a_line(table), kind="stable")
    is_new = np.append(True, (np.abs(np.diff(table[order], axis=0)) > 1).any(axis=1))
    firsts = np.empty(count, dtype=np.int64)
    firsts[order] = np.minimum.reduceat(order, np.flatnonzero(is_new))[np.cumsum(is_new) - 1]
    return np.unique(firsts, return_inverse=True)


class Readings:
    """Distinct measurements, each beside its nearest others. ``covariates`` has a row for each."""

    def __init__(self, rows: Sites, covariates: FloatArray) -> None:
        self._rows, self._values, self._covariates = rows, rows.values[:, 0], covariates
        self._is_enough = len(rows) >= 2 * _NEIGHBORS

    def outliers(self, scale: TargetScale) -> BoolArray:
        """Whether each reading is far from those around it, on this scale.

        The readings of a plume hide each other, so once some are found, the rest are looked at again without those.
        """
        is_outlier = self._stand_out(scale)
        is_new = is_outlier
        for _ in range(_FURTHER_LOOKS):
            if not is_new.any():
                break
            rest = np.flatnonzero(~is_outlier)
            is_new = Readings(self._rows[rest], self._covariates[rest])._stand_out(scale)
            is_outlier[rest] = is_new
        return is_outlier

    def log_scale(self) -> TargetScale:
        """The logarithm that suits these values best. They must not be negative."""
        positive = self._values[self._values > 0]
        if not len(positive):
            return TargetScale(1.0)
        scales = [TargetScale(float(share * np.median(positive))) for share in _SHIFTS]
        has_zeros = len(positive) < len(self._values)
        if not self._is_enough:
            return scales[len(scales) // 2] if has_zeros else PLAIN_LOG
        scales = [scale for scale in scales if self._keeps_the_mean(scale)] or scales[-1:]
        likeliest = min(scales, key=self._deviance)
        if not has_zeros and self._keeps_the_mean(PLAIN_LOG) and not self._is_clearly_better(likeliest, PLAIN_LOG):
            return PLAIN_LOG
        # A larger shift bends the values less, so the means that come back from it depend less on the variogram.
        return next(scale for scale in reversed(scales) if not self._is_clearly_better(likeliest, scale))

    def best_scale(self) -> TargetScale:
        """Logarithms for amounts that are skewed or hold zeros, and otherwise the values as they are."""
        if not self._is_enough or self._values.min() < 0 or len(np.unique(self._values)) < 3:
            return LINEAR
        if np.sum(self._values == 0) >= _SEVERAL_ZEROS:
            return self.log_scale()
        # The second test is there because a few outliers would make any survey look skewed.
        if _skewness(self._values) < _LEAST_SKEWNESS or _skewness(self._values[self._is_ordinary]) < _LEAST_SKEWNESS:
            return LINEAR
        logarithm = self.log_scale()
        return logarithm if self._is_clearly_better(logarithm, LINEAR) else LINEAR

    @cached_property
    def _neighbors(self) -> IntArray:
        return self._rows.nearest_others(np.arange(len(self._rows)), _NEIGHBORS)[1]

    @cached_property
    def _is_ordinary(self) -> BoolArray:
        """Readings that are outliers on both scales have no say in the choice between them."""
        mild_logarithm = TargetScale(float(_SHIFTS[0] * np.median(self._values[self._values > 0])))
        return ~(self._stand_out(LINEAR) & self._stand_out(mild_logarithm))

    @cached_property
    def _scored(self) -> IntArray:
        """A sample of the ordinary readings that have an ordinary neighbour."""
        rows = np.flatnonzero(self._is_ordinary & self._is_ordinary[self._neighbors].any(axis=1))
        return np.random.default_rng(0).permutation(rows)[:_MOST_SCORED_ROWS]

    def _stand_out(self, scale: TargetScale) -> BoolArray:
        if not self._is_enough:
            return np.zeros(len(self._values), dtype=bool)
        values = self._without_covariates(scale.forward(self._values))
        lower, middle, upper = _quartiles(values[self._neighbors])
        differences = np.abs(values - middle)
        usual_difference = np.quantile(differences, 0.9)
        if usual_difference <= 1e-9 * differences.max():
            # Nearly all the readings are equal, so the others are all that there is to map.
            return np.zeros(len(values), dtype=bool)
        overall_spread = np.ptp(np.quantile(values, [0.25, 0.75]))
        limit = max(_TIMES_USUAL_DIFFERENCE * usual_difference, _TIMES_OVERALL_SPREAD * overall_spread)
        return differences > np.maximum(limit, _TIMES_LOCAL_SPREAD * (upper - lower))

    def _is_clearly_better(self, scale: TargetScale, other: TargetScale) -> bool:
        """Schwarz's criterion for one more parameter."""
        return self._deviance(scale) < self._deviance(other) - math.log(len(self._scored))

    def _deviance(self, scale: TargetScale) -> float:
        """-2 x the log likelihood of the values, if on this scale each is normal about the mean of its neighbours."""
        rows = self._scored
        values = scale.forward(self._values[rows])
        errors, spread = self._errors(scale)
        deviances = (errors / spread) ** 2 + math.log(2 * math.pi) + 2 * math.log(spread)
        if scale.shift is not None:
            deviances += 2 * values  # This is the Jacobian of the logarithm.
        # The least value may be a zero or a detection limit, which stands for all below it, so it has a probability.
        is_least = self._values[rows] == self._values.min()
        deviances[is_least] = -2 * special.log_ndtr(errors[is_least] / spread)
        return float(deviances.sum())

    def _keeps_the_mean(self, scale: TargetScale) -> bool:
        """Many tiny values widen the spread of the logarithms, and that inflates the means of the large ones."""
        values = self._values[self._scored]
        errors, spread = self._errors(scale)
        means = scale.backward(scale.forward(values) - errors + spread**2 / 2)
        return bool(means.mean() <= _MOST_BIAS * values.mean())

    def _errors(self, scale: TargetScale) -> tuple[FloatArray, float]:
        """How far the scored readings lie from the mean of their neighbours, and the root mean square of that."""
        residuals, neighbors = self._without_covariates(scale.forward(self._values)), self._neighbors[self._scored]
        # Nearer neighbours count for more.
        weights = self._is_ordinary[neighbors] / np.arange(1, _NEIGHBORS + 1)
        errors = residuals[self._scored] - np.average(residuals[neighbors], weights=weights, axis=1)
        return errors, math.sqrt(np.mean(errors**2)) or 1e-300

    def _without_covariates(self, values: FloatArray) -> FloatArray:
        if not self._covariates.shape[1]:
            return values
        centred = self._covariates - self._covariates.mean(axis=0)
        slopes = np.linalg.lstsq(centred, values - values.mean(), rcond=1e-7)[0]
        return values - centred @ slopes


class OutlierWeights(NamedTuple):
    """For each query, the rows of the nearest outliers and their weights. Both have shape (queries, any)."""

    rows: IntArray
    weights: FloatArray


class HotSpots:
    """The outliers' part in the map. Each has all the weight at its own site, and none beyond its nearest neighbours.

    Outliers that are each other's neighbours make one hot spot. Its shape follows them, so a plume is drawn long.
    ``rows`` are the distinct readings, and ``outliers`` are positions among them.
    """

    def __init__(self, rows: Sites, outliers: IntArray) -> None:
        self._rows, self._outliers = rows, rows[outliers]
        points = self._outliers.points
        distances, candidates = rows.nearest_others(outliers, 5 * _NEIGHBORS)
        self._metrics = _hot_spot_metrics(rows, outliers, distances, candidates)
        offsets = (rows.points[candidates] - points[:, None]) / rows.extent
        lengths = np.linalg.norm(offsets @ self._metrics, axis=2)
        nearest = np.argsort(lengths, axis=1)[:, :_NEIGHBORS]
        self._radii = np.maximum(np.take_along_axis(lengths, nearest[:, -1:], axis=1)[:, 0], 1e-100)
        # Each outlier shares its surroundings with these rows, of which it is the first.
        self._rivals = np.column_stack([outliers, np.take_along_axis(candidates, nearest, axis=1)])

    def weigh(self, points: FloatArray, left_out: IntArray | None = None) -> OutlierWeights:
        """Franke and Little's inverse distance weights. ``left_out`` is a reading that each query may not use."""
        distances, nearest = self._outliers.nearest(points, _NEIGHBORS)
        # No metric shortens a distance, so only these pairs of a query and an outlier can be within its radius.
        queries, places = np.nonzero(distances / self._rows.extent < self._radii[nearest])
        outliers = nearest[queries, places]
        offsets = (self._rows.points[self._rivals[outliers]] - points[queries, None]) / self._rows.extent
        lengths = np.linalg.norm(offsets @ self._metrics[outliers], axis=2) / self._radii[outliers, None]
        inverse_distance_weights = (1 / np.clip(lengths, 1e-100, 1) - 1) ** 2
        if left_out is not None:
            inverse_distance_weights[self._rivals[outliers] == left_out[queries, None]] = 0
        weights = np.zeros(nearest.shape)
        # The constant makes the weight fade towards the radius, even on a side that has no other site.
        weights[queries, places] = inverse_distance_weights[:, 0] / (inverse_distance_weights.sum(axis=1) + 1)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
        return OutlierWeights(self._outliers.ids[nearest], weights)


def _hot_spot_metrics(rows: Sites, outliers: IntArray, distances: FloatArray, neighbors: IntArray) -> FloatArray:
    """For each outlier, the matrix that stretches its hot spot into a ball. A lone outlier gets the identity."""
    count, columns = len(outliers), rows.points.shape[1]
    position = np.full(len(rows), -1)
    position[outliers] = np.arange(count)
    firsts, places = np.nonzero(position[neighbors[:, :_NEIGHBORS]] >= 0)
    seconds = position[neighbors[firsts, places]]
    links = sparse.coo_array((np.ones(len(firsts)), (firsts, seconds)), shape=(count, count))
    _, spots = sparse.csgraph.connected_components(links, connection="strong")
    # A hot spot is the union of balls, each of which reaches from an outlier to the nearest ordinary site.
    gaps = distances[np.arange(count), (position[neighbors] < 0).argmax(axis=1)] / rows.extent
    metrics = np.tile(np.eye(columns), (count, 1, 1))
    for spot in np.flatnonzero(np.bincount(spots) > 1):
        members = spots == spot
        offsets = (rows.points[outliers[members]] - rows.points[outliers[members]].mean(axis=0)) / rows.extent
        variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
        variances = np.maximum(variances, 0) + np.mean(gaps[members] ** 2) / (columns + 2) + 1e-200
        metrics[members] = axes * np.minimum(np.sqrt(variances.max() / variances), _MOST_ELONGATION)
    return metrics


@dataclass(frozen=True)
class Forecast:
    """The distribution of a new measurement at each query, in the data's own unit.

    It is normal on the kriged scale, except that with the chance ``outlier_chances`` it equals ``outlier_values``.
    """

    scale: TargetScale
    kriged: FloatArray
    variances: FloatArray
    outlier_chances: FloatArray
    outlier_values: FloatArray

    def mean(self) -> FloatArray:
        return self._ordinary_mean + self.outlier_chances * (self.outlier_values - self._ordinary_mean)

    @np.errstate(over="ignore", invalid="ignore")
    def std(self) -> FloatArray:
        ordinary = np.sqrt(self.variances)
        if self.scale.shift is not None:
            ordinary = np.exp(self.kriged + self.variances / 2) * np.sqrt(np.expm1(self.variances))
        chances, gaps = self.outlier_chances, self.outlier_values - self._ordinary_mean
        return np.sqrt(1 - chances) * np.hypot(ordinary, np.sqrt(chances) * gaps)

    def quantile(self, share: float) -> FloatArray:
        """The value that a new measurement stays below with this chance."""
        ordinary_chances = np.maximum(1 - self.outlier_chances, 1e-300)
        if_outlier_is_below = self._ordinary_quantile((share - self.outlier_chances) / ordinary_chances)
        if_outlier_is_above = self._ordinary_quantile(share / ordinary_chances)
        return np.clip(self.outlier_values, if_outlier_is_below, if_outlier_is_above)

    def exceedance(self, thresholds: FloatArray) -> FloatArray:
        """The chance that a new measurement is above each query's threshold."""
        is_possible = np.full(len(thresholds), True) if self.scale.shift is None else thresholds >= 0
        with np.errstate(divide="ignore", invalid="ignore"):
            margins = self._centres - self.scale.forward(thresholds)
            ordinary = np.where(self.variances > 0, special.ndtr(margins / np.sqrt(self.variances)), margins > 0)
        ordinary[~is_possible] = 1.0
        return (1 - self.outlier_chances) * ordinary + self.outlier_chances * (self.outlier_values > thresholds)

    @cached_property
    def _ordinary_mean(self) -> FloatArray:
        if self.scale.shift is None:
            return self.kriged
        return self.scale.backward(self.kriged + self.variances / 2)

    @cached_property
    def _centres(self) -> FloatArray:
        """The medians on the kriged scale.

        With a shift, part of a normal distribution lies below the value 0, and counts as 0. That alone would raise its
        mean above the prediction, so it is lowered until the two agree. Where all is dry, rain is then unlikely.
        """
        if not self.scale.shift:
            return self.kriged
        floor, errors = math.log(self.scale.shift), np.sqrt(self.variances)
        centres = self.kriged.copy()
        rows = np.flatnonzero((errors > 0) & (self.kriged < floor + _TAIL_STANDARD_ERRORS * errors))
        errors, means = errors[rows], self._ordinary_mean[rows] / self.scale.shift
        # Bisection finds each height above the floor, in standard errors.
        low, high = np.full(len(rows), -_TAIL_STANDARD_ERRORS), (self.kriged[rows] - floor) / errors
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            mean = np.exp(middle * errors + errors**2 / 2) * special.ndtr(middle + errors) - special.ndtr(middle)
            low, high = np.where(mean < means, middle, low), np.where(mean < means, high, middle)
        centres[rows] = floor + high * errors
        return centres

    def _ordinary_quantile(self, shares: FloatArray) -> FloatArray:
        """Shares beyond 0 and 1 give infinite quantiles."""
        is_inside = (shares > 0) & (shares < 1)
        deviations = special.ndtri(np.where(is_inside, shares, 0.5)) * np.sqrt(self.variances)
        outside = np.where(shares <= 0, -np.inf, np.inf)
        return np.where(is_inside, self.scale.backward(self._centres + deviations), outside)


def _quartiles(table: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The quartiles of each row of eight values. Two outliers on each side leave them untouched."""
    ordered = np.sort(table, axis=1)
    return ordered[:, 2], (ordered[:, 3] + ordered[:, 4]) / 2, ordered[:, 5]


def _skewness(values: FloatArray) -> float:
    deviations = values - values.mean()
    spread = deviations.std()
    return float(np.mean((deviations / spread) ** 3)) if spread else 0.0
