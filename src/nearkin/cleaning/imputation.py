"""Estimate the missing cells of a clean table: a linear guess from the row's other cells, which donors then correct.

Each column is both an input and an output here. So its features, unlike those of ``encoding``, keep their gaps and can
be turned back into cells.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.base.copies import fixed_sample
from nearkin.cleaning.donors import DonorRule, Donors, tuned_rule
from nearkin.data.table import Column, Table
from nearkin.linear.covariance import Covariance
from nearkin.search.neighborhoods import starts_of
from nearkin.search.threads import run, serial_blas

_QUANTITY_KINDS = ("number", "date", "latitude", "longitude")
# The cost of a row grows with the cube of the number of features, so a wide table's columns get fewer each.
_MOST_FEATURES = 512
_FEATURES_PER_COLUMN = (32, 16, 8, 4, 2, 1)
_MOST_COMPARED_COLUMNS = 20
_MOST_DONORS = 100_000
_MOST_FITTED_CELLS = 10**6
_FEWEST_FITTED_ROWS = 3000

_RANK_KNOTS = 128
_CURVE_SIZE = 0.4  # The curved features are small, so that the ridge holds them back more than the straight one.
_MOST_ONE_HOT_LEVELS = 12
_SCATTERED_WIDTH = 8  # A category of more levels gets this many coordinates.
# A filled date is rounded to the first of these units, in seconds, that divides all the column's dates.
_CLOCK_STEPS = (86400, 60, 1)


class Quantity:
    """A column of numbers or dates. Its features are its standard score and some smooth functions of its rank."""

    # This matrix turns estimates into coordinates. It is the identity, since a standard score serves as both.
    coordinates_of_estimates = np.ones((1, 1))
    estimated_width = 1

    def __init__(self, column: Column, most_features: int) -> None:
        self.is_date = column.values.dtype.kind == "M"
        present = self._numbers_of(column)[~column.missing]
        self._size = float(np.abs(present).max()) or 1.0  # In this unit no square overflows.
        self._mean = float((present / self._size).mean())
        self._deviation = float((present / self._size).std()) or 1.0

        distinct, counts = np.unique(present, return_counts=True)
        self._range = distinct[0], distinct[-1]
        ranks = (np.cumsum(counts) - counts / 2) / len(present)
        knots = np.unique(np.searchsorted(ranks, np.linspace(0, 1, _RANK_KNOTS)).clip(max=len(ranks) - 1))
        self._knots = self._standardized(distinct[knots]), ranks[knots]
        self._rank_deviation = float(np.sqrt(counts @ (ranks - 0.5) ** 2 / len(present))) or 1.0
        self.width = max(1, min(4, most_features, len(distinct) - 1))

        # A column of two values, such as 0 and 1, is a code. Two lone measurements may well have others between them.
        self._is_binary = len(distinct) == 2 and (counts.max() > 1 or distinct.tolist() == [0, 1])
        if self.is_date:
            self._clock_step = next((step for step in _CLOCK_STEPS if not (present % step).any()), 1e-3)

    def features(self, column: Column) -> FloatArray:
        scores = self.values(column)[:, 0]
        ranks = np.where(column.missing, np.nan, np.interp(scores, *self._knots))
        curves = (ranks - 0.5) / self._rank_deviation, np.cos(2 * np.pi * ranks), np.cos(3 * np.pi * ranks)
        return np.column_stack([scores, *(_CURVE_SIZE * each for each in curves)])[:, : self.width]

    def coordinates(self, features: FloatArray, column: Column) -> FloatArray:
        """The coordinate lies halfway between the standard score and the rank, which tames a long tail."""
        return features if self.width == 1 else (features[:, :1] + features[:, 1:2] / _CURVE_SIZE) / 2

    def values(self, column: Column) -> FloatArray:
        return self._standardized(self._numbers_of(column).clip(*self._range))[:, None]

    def guesses(self, features: FloatArray) -> FloatArray:
        return features[:, :1].clip(*self._standardized(np.array(self._range)))

    @np.errstate(over="ignore")
    def numbers(self, estimates: FloatArray) -> FloatArray:
        """Estimates in the column's own unit."""
        return (estimates[:, 0] * self._deviation + self._mean) * self._size

    def cells(self, estimates: FloatArray) -> AnyArray:
        """Estimates as values that the column could hold. Dates are as round as its own."""
        values = self.numbers(estimates)
        low, high = self._range
        if self.is_date:
            seconds = (np.round(values / self._clock_step) * self._clock_step).clip(low, high)
            return np.round(seconds * 1e6).astype(np.int64).astype("datetime64[us]")
        if self._is_binary:
            return np.where(values > low / 2 + high / 2, high, low)
        return values.clip(low, high)

    def _numbers_of(self, column: Column) -> FloatArray:
        return column.seconds() if self.is_date else column.values

    def _standardized(self, values: FloatArray) -> FloatArray:
        return (values / self._size - self._mean) / self._deviation


class Category:
    """Any other column. Its levels are numbered from the commonest, and the first that repeat have a feature each."""

    def __init__(self, column: Column, most_features: int) -> None:
        codes, labels = _labels(column)
        counts = np.bincount(codes[codes >= 0])
        order = np.argsort(-counts, kind="stable")
        self.levels = {labels[code]: level for level, code in enumerate(order.tolist())}
        # This is the first row with each level. The slice drops the code -1 of a gap, if there is one.
        self.first_rows = np.unique(codes, return_index=True)[1][-len(counts) :][order]
        self.width = self.estimated_width = min(most_features, int((counts > 1).sum()))

        if len(order) <= _MOST_ONE_HOT_LEVELS:
            points = np.eye(len(order))
        else:
            # Many levels get points that are scattered over a sphere, in place of an axis each.
            frequencies = np.sqrt(np.arange(2, 2 + _SCATTERED_WIDTH) + 0.5)
            points = np.cos(np.outer(np.arange(1, len(order) + 1) ** 1.5, frequencies))
        self.coordinates_of_estimates = points / np.linalg.norm(points, axis=1, keepdims=True)

    def features(self, column: Column) -> FloatArray:
        one_hot = self._levels_of(column)[:, None] == np.arange(self.width)
        return np.where(column.missing[:, None], np.nan, one_hot)

    def coordinates(self, features: FloatArray, column: Column) -> FloatArray:
        """The point of each cell's level. A gap or an unseen level gets the point that its features suggest."""
        levels, points = self._levels_of(column), self.coordinates_of_estimates
        return np.where(levels[:, None] >= 0, points[levels], features @ points[: self.width])

    def values(self, column: Column) -> Points:
        rows = len(column.values)
        return sparse.csr_array((np.ones(rows), self._levels_of(column), np.arange(rows + 1)), (rows, len(self.levels)))

    def guesses(self, features: FloatArray) -> Points:
        shares = np.maximum(features, 0)
        guesses = sparse.csr_array(shares / np.maximum(shares.sum(axis=1, keepdims=True), 1))
        guesses.resize(len(shares), len(self.levels))
        return guesses

    def best_levels(self, estimates: Points) -> IntArray:
        """The level with the highest estimate in each row. Among equals, the commonest wins."""
        estimates = sparse.coo_array(estimates)
        best_last = np.lexsort((-estimates.col, estimates.data, estimates.row))
        levels = np.zeros(estimates.shape[0], np.int64)
        levels[estimates.row[best_last]] = estimates.col[best_last]
        return levels

    def _levels_of(self, column: Column) -> IntArray:
        codes, labels = _labels(column)
        return np.array([*(self.levels.get(label, -1) for label in labels), -1])[codes]


def _labels(column: Column) -> tuple[IntArray, list[str]]:
    """In a column of vectors, each is a level of its own."""
    if column.values.ndim == 1:
        return column.labels()
    is_present = ~column.missing
    return np.where(is_present, np.cumsum(is_present) - 1, -1), list(map(str, range(is_present.sum())))


class Estimates(NamedTuple):
    """The estimates for some gaps of one column. The last four fields have the shape (gaps, donors of a gap)."""

    name: str
    rows: IntArray
    values: Points
    donor_rows: IntArray
    distances: FloatArray
    weights: FloatArray
    # For a number, this is what each donor alone would make of it, in its own unit. Otherwise it is NaN.
    adjusted: FloatArray


class Imputation:
    """What the stored rows teach. Each part is learned when it is first needed, so a column without gaps is cheap."""

    def __init__(self, cells: Table, kinds: Mapping[str, str], k: int | None, n_jobs: int | None) -> None:
        self._cells = cells
        self._n_jobs = n_jobs
        self.k = k
        self.rules: dict[str, DonorRule] = {}
        self.variables: dict[str, Quantity | Category] = {}
        for most_features in _FEATURES_PER_COLUMN:
            for name, column in cells.columns.items():
                if not column.missing.all():
                    variable = Quantity if kinds[name] in _QUANTITY_KINDS else Category
                    self.variables[name] = variable(column, most_features)
            self.feature_starts = starts_of(np.array([each.width for each in self.variables.values()], np.int64))
            if self.feature_starts[-1] <= _MOST_FEATURES:
                break
        self._spans = {name: slice(*self.feature_starts[at : at + 2]) for at, name in enumerate(self.variables)}

    @cached_property
    def covariance(self) -> Covariance:
        most_rows = max(_FEWEST_FITTED_ROWS, _MOST_FITTED_CELLS // max(1, self.feature_starts[-1]))
        sample = self._cells.take(fixed_sample(self._cells.rows, most_rows))
        return Covariance.fit(self._features(sample), self.feature_starts, self._n_jobs)

    def estimates(self, table: Table, gaps: Mapping[str, IntArray]) -> Iterator[Estimates]:
        """Estimate the cells in ``gaps``, which has ascending rows for each of some columns."""
        if not gaps:
            return
        incomplete = np.unique(np.concatenate(list(gaps.values())))
        features = self.covariance.filled(self._features(table.take(incomplete)), self._n_jobs)
        self.tune(list(gaps))
        for name, rows in gaps.items():
            yield from self._estimates_of(name, table, rows, features[np.searchsorted(incomplete, rows)])

    def tune(self, names: list[str]) -> None:
        """See to it that these columns have their ``rules``."""
        names = [name for name in names if name not in self.rules]
        if not names:
            return
        # The first column is tuned alone, since that also computes what all of them share.
        self.rules[names[0]] = self._tuned_rule(names[0])
        with serial_blas():
            self.rules.update(zip(names[1:], run(self._tuned_rule, names[1:], self._n_jobs), strict=True))

    def predictors_of(self, name: str) -> dict[str, float]:
        """The columns that explain most of this one, each with its share among them."""
        first = self._spans[name].start
        explained = self.covariance.explained[first : first + self.variables[name].estimated_width].sum(axis=0) + 1e-9
        shares = dict(zip(self.variables, explained, strict=True))
        others = [other for other, variable in self.variables.items() if variable.width and other != name]
        best = sorted(others, key=lambda other: (-shares[other], other))[:_MOST_COMPARED_COLUMNS]
        total = sum(shares[other] for other in best)
        return {other: shares[other] / total for other in sorted(best)}

    def _tuned_rule(self, name: str) -> DonorRule:
        weights = np.append(list(self.predictors_of(name).values()), 1.0)
        if not self.variables[name].width:
            # No value repeats, so the nearest row's is as good as any.
            return DonorRule(weights, 1)
        return tuned_rule(self._donors(name)[1], weights, self.k, self._n_jobs)

    def _estimates_of(self, name: str, table: Table, rows: IntArray, features: FloatArray) -> Iterator[Estimates]:
        variable, rule = self.variables[name], self.rules[name]
        donor_rows, donors = self._donors(name)
        guesses = variable.guesses(features[:, self._spans[name]])
        _, queries, _ = self._points(name, table.take(rows), features, guesses)
        residuals = donors.values - donors.guesses
        for span, found in donors.lookup(rule.column_weights, queries, rule.k + 1, self._n_jobs).rows():
            distances, nearest = found.as_matrices()
            weights = rule.donor_weights(distances, nearest, len(donor_rows))
            distances, nearest = distances[:, : rule.k], nearest[:, : rule.k]
            shown_weights = weights.data.reshape(nearest.shape).copy()
            adjusted = np.full(nearest.shape, np.nan)
            if isinstance(variable, Quantity) and not variable.is_date:
                alone = rule.estimates(guesses[span], residuals[nearest, 0], donors.values[nearest, 0])
                adjusted = variable.numbers(alone.reshape(-1, 1)).reshape(nearest.shape)
            values = rule.estimates(guesses[span], weights @ residuals, weights @ donors.values)
            yield Estimates(name, rows[span], values, donor_rows[nearest], distances, shown_weights, adjusted)

    @cached_property
    def _stored_features(self) -> tuple[FloatArray, FloatArray]:
        """The stored rows' features with their gaps filled, and the guess at each from the row's other columns."""
        return self.covariance.left_out(self._features(self._cells), self._n_jobs)

    def _features(self, table: Table) -> FloatArray:
        parts = [variable.features(table[name]) for name, variable in self.variables.items()]
        return np.hstack([np.empty((table.rows, 0)), *parts])

    def _donors(self, name: str) -> tuple[IntArray, Donors]:
        rows = np.flatnonzero(~self._cells[name].missing)
        rows = rows[fixed_sample(len(rows), _MOST_DONORS)]
        table, variable = self._cells.take(rows), self.variables[name]
        features, guessed_features = self._stored_features
        guesses = variable.guesses(guessed_features[rows, self._spans[name]])
        return rows, Donors(*self._points(name, table, features[rows], guesses), variable.values(table[name]), guesses)

    def _points(
        self, name: str, table: Table, features: FloatArray, guesses: Points
    ) -> tuple[FloatArray, FloatArray, IntArray]:
        """The first three fields of ``Donors``. The linear guess at the column counts as one more predictor of it."""
        others, variable = list(self.predictors_of(name)), self.variables[name]
        parts = [self.variables[other].coordinates(features[:, self._spans[other]], table[other]) for other in others]
        sample = slice(None, None, self._cells.rows // _FEWEST_FITTED_ROWS + 1)
        stored_guesses = variable.guesses(self._stored_features[1][sample, self._spans[name]])
        spread = np.sqrt((stored_guesses @ variable.coordinates_of_estimates).var(axis=0).sum() + 1e-9)
        parts.append(guesses @ variable.coordinates_of_estimates / spread)

        points = np.hstack(parts)
        owners = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        missing = np.column_stack([*(table[other].missing for other in others), np.zeros(table.rows, bool)])
        return points, np.where(missing[:, owners], np.nan, points), owners
