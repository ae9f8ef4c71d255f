"""How large a regressor's error will be, learned from the errors of stored rows that were left out.

The model is quick to fit and is never stored, so it always describes the rows that a table model holds now.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from nearkin._arrays import FloatArray, IntArray
from nearkin.data.table import Column, Table
from nearkin.neighbors.conformal import Evidence, conformal_bound, error_quantiles
from nearkin.tabular.state import positions_on_line

_BINS = 8
_FEWEST_IN_LEVEL = 15
_MOST_LEVELS = 30
_MOST_FACTORS = 8
_SIGNIFICANCE = 0.03
# An error counts for at most this many times its expected size, so that a wild one widens no interval.
_LARGEST_RATIO = 6.0
_PREDICTION_NOISE = 0.1  # The noise that is added to the predictions, as a share of the median error.
_POWER_PENALTY = 2.0  # The ridge penalty on the exponents of the spread, the remoteness and the prediction.
_FISHER_SCORING_STEPS = 5
_ROWS_PER_BAND = 150
_MOST_BANDS = 10
# A tail of the errors is estimated on its own only from this many rows in it.
_FEWEST_IN_TAIL = 5


class _Binning(NamedTuple):
    """Sorts a column's cells into bins: by ``edges`` for numbers and dates, and otherwise by its common ``levels``.

    Bin 0 holds the missing cells, and bin 1 the rare levels.
    """

    edges: FloatArray
    levels: dict[str, int]

    @classmethod
    def of(cls, column: Column) -> Self:
        positions, edges, levels = positions_on_line(column), np.empty(0), []
        if positions is not None and not column.missing.all():
            edges = np.unique(np.quantile(positions[~column.missing], np.arange(1, _BINS) / _BINS, method="lower"))
        elif column.is_text:
            codes, labels = column.labels()
            sizes = np.bincount(codes[codes >= 0], minlength=len(labels))
            commonest = np.argsort(-sizes, kind="stable")[:_MOST_LEVELS]
            levels = [labels[at] for at in commonest if sizes[at] >= _FEWEST_IN_LEVEL]
        return cls(edges, {label: 2 + at for at, label in enumerate(levels)})

    @property
    def n_bins(self) -> int:
        return 2 + len(self.edges) + len(self.levels)

    def bins(self, column: Column) -> IntArray:
        if (positions := positions_on_line(column)) is not None:
            return np.where(column.missing, 0, 1 + np.searchsorted(self.edges, positions))
        if not column.is_text:
            return np.where(column.missing, 0, 1)
        codes, labels = column.labels()
        return np.array([*(self.levels.get(label, 1) for label in labels), 0])[codes]


class _Factor(NamedTuple):
    """The logarithm of a factor on the error's size, for each bin of a column. The prediction's column has no name."""

    name: str | None
    binning: _Binning
    logs: FloatArray


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """The distribution of one output's error, given a query's evidence and cells.

    The error's expected size is a product, as in a gamma regression with a log link. Three of its terms are powers: of
    the neighbours' spread, of their remoteness and of the prediction. The others are ``factors`` for those columns in
    whose bins the errors clearly differ. ``scores`` are the recorded errors divided by their expected sizes, in the
    order of their ``predictions``.
    """

    floors: FloatArray
    coefficients: FloatArray
    factors: list[_Factor]
    predictions: FloatArray
    scores: FloatArray
    symmetric: bool

    @classmethod
    def fit(cls, errors: FloatArray, evidence: Evidence, cells: Table, symmetric: bool) -> Self:
        floors, sizes = _floors(evidence), np.abs(errors)
        if len(errors) < _FEWEST_IN_LEVEL or not sizes.any():
            return cls(floors, np.zeros(1 + len(floors)), [], np.zeros(len(errors)), errors, symmetric)
        # Leaving a row out moves its prediction slightly away from its target. Where predictions hardly vary, their
        # last digits would thus betray the errors, as a query's cannot. A little noise hides those digits.
        noise = _PREDICTION_NOISE * np.median(sizes) * np.random.default_rng(0).standard_normal(len(errors))
        evidence = evidence._replace(estimates=evidence.estimates + noise)
        columns = _with_predictions(cells, evidence)
        binnings = {name: _Binning.of(column) for name, column in columns.items()}
        candidates = {name: binnings[name].bins(column) for name, column in columns.items()}

        # Columns join the regression one at a time, as long as one of them clearly tells more about the errors.
        regression = _GammaRegression(sizes, _log_terms(evidence, floors))
        chosen: list[str | None] = []
        while len(chosen) < _MOST_FACTORS and (best := _most_telling_column(regression.ratios(), candidates)):
            name, penalty = best
            regression.add_factor(candidates.pop(name), binnings[name].n_bins, penalty)
            chosen.append(name)
        coefficients, *logs = np.split(regression.coefficients, regression.first_of_factors)
        factors, scores = [], errors / regression.left_out_sizes()
        for name, estimates in zip(chosen, logs, strict=True):
            # An interval that is too narrow costs more than one too wide, so a bin gains about one standard error.
            bins = binnings[name].bins(columns[name])
            margins = 1 / np.sqrt(np.bincount(bins, minlength=len(estimates)) + _FEWEST_IN_LEVEL)
            factors.append(_Factor(name, binnings[name], estimates + margins))
            scores /= np.exp(margins[bins])
        order = np.argsort(evidence.estimates)
        return cls(floors, coefficients, factors, evidence.estimates[order], scores[order], symmetric)

    def interval(self, evidence: Evidence, cells: Table, level: float) -> FloatArray:
        """Lower and upper ends, of shape (queries, 2)."""
        tail = (1 - level) / 2
        if not self.symmetric and len(self.scores) * tail >= _FEWEST_IN_TAIL:
            return self.quantiles(evidence, cells, np.array([tail, 1 - tail]))
        half_widths = conformal_bound(np.abs(self.scores), level) * self._scales(evidence, cells)
        return np.column_stack([evidence.estimates - half_widths, evidence.estimates + half_widths])

    def quantiles(self, evidence: Evidence, cells: Table, levels: FloatArray) -> FloatArray:
        """The target's quantiles, of shape (queries, levels)."""
        scores = self._score_quantiles(evidence.estimates, levels)
        return evidence.estimates[:, None] + self._scales(evidence, cells)[:, None] * scores

    def _scales(self, evidence: Evidence, cells: Table) -> FloatArray:
        """The expected size of each query's error."""
        logs = np.sum(_log_terms(evidence, self.floors) * self.coefficients, axis=1)
        columns = _with_predictions(cells, evidence)
        for name, binning, log_factors in self.factors:
            logs += log_factors[binning.bins(columns[name])]
        return np.exp(logs)

    def _score_quantiles(self, predictions: FloatArray, levels: FloatArray) -> FloatArray:
        """The scores' quantiles for each prediction.

        Errors skew one way near the lowest targets and the other way near the highest. So quantiles are taken in bands
        of the prediction. The fewer rows a band has in its tail, the more they are drawn towards those of all rows.
        """
        if self.symmetric:
            return error_quantiles(np.concatenate([self.scores, -self.scores]), levels)
        overall = error_quantiles(self.scores, levels)
        count = min(_MOST_BANDS, len(self.scores) // _ROWS_PER_BAND)
        if count < 2:
            return overall
        size = len(self.scores) // count
        bands = np.linspace(0, len(self.scores) - size, count).astype(np.int64) + np.arange(size)[:, None]
        centres = self.predictions[bands[size // 2]]
        by_band = error_quantiles(self.scores[bands], levels)
        local = np.column_stack([np.interp(predictions, centres, of_level) for of_level in by_band])
        rows_in_tail = size * np.minimum(levels, 1 - levels)
        trust = rows_in_tail / (rows_in_tail + _FEWEST_IN_TAIL)
        return trust * local + (1 - trust) * overall


def _with_predictions(cells: Table, evidence: Evidence) -> dict[str | None, Column]:
    columns: dict[str | None, Column] = {None: Column("prediction", evidence.estimates)}
    columns.update(cells.columns.items())
    return columns


def _quantities(evidence: Evidence) -> FloatArray:
    return np.column_stack([evidence.spreads, evidence.remoteness, np.abs(evidence.estimates)])


def _floors(evidence: Evidence) -> FloatArray:
    """What is added to the spread, the remoteness and the prediction, so that a 0 among them predicts no error of 0."""
    usual = [np.median(values[values > 0]) if values.any() else 1.0 for values in _quantities(evidence).T]
    return np.array([0.25, 0.25, 0.05]) * usual


def _log_terms(evidence: Evidence, floors: FloatArray) -> FloatArray:
    """The regressors of the error's log size: a constant, and the logarithms of the three quantities."""
    return np.column_stack([np.ones(len(evidence.estimates)), np.log1p(_quantities(evidence) / floors)])


class _GammaRegression:
    """A penalised regression of the errors' sizes with a log link, fitted by Fisher scoring.

    It starts with a constant and some powers. No power may be negative, so a greater distance never lowers the expected
    error. A factor adds a coefficient for each bin of a column, and these are shrunk as random effects are.
    """

    def __init__(self, sizes: FloatArray, terms: FloatArray) -> None:
        self._sizes, self._design = sizes, terms
        self._powers = np.arange(1, terms.shape[1])
        self._penalties = np.append(0.0, np.full(len(self._powers), _POWER_PENALTY))
        self.coefficients = np.append(np.log(np.median(sizes[sizes > 0])), np.zeros(len(self._powers)))
        self.first_of_factors: list[int] = []
        self._fit()

    def add_factor(self, bins: IntArray, count: int, penalty: float) -> None:
        self.first_of_factors.append(len(self.coefficients))
        self._design = np.hstack([self._design, np.eye(count)[bins]])
        self._penalties = np.append(self._penalties, np.full(count, penalty))
        self.coefficients = np.append(self.coefficients, np.zeros(count))
        self._fit()

    def ratios(self) -> FloatArray:
        """Each error's size over its expected size."""
        return np.minimum(self._sizes / np.exp(self._design @ self.coefficients), _LARGEST_RATIO)

    def left_out_sizes(self) -> FloatArray:
        """Each row's expected size, roughly as it would be had the row not pulled it towards its own error."""
        leverages = np.sum(self._design @ self._covariance * self._design, axis=1)
        return np.exp(self._design @ self.coefficients - leverages * (self.ratios() - 1))

    def _fit(self) -> None:
        gram = self._design.T @ self._design
        for _ in range(_FISHER_SCORING_STEPS):
            ratios = self.ratios()
            moments = gram @ self.coefficients + self._design.T @ (ratios - 1)
            self._solve(gram + np.diag(self._penalties), moments)
            # This is Schall's estimate of each factor's penalty: the noise's variance over that of its coefficients.
            freedoms = 1 - self._penalties * np.diag(self._covariance)
            for factor in np.split(np.arange(len(freedoms)), self.first_of_factors)[1:]:
                spread = np.sum(self.coefficients[factor] ** 2)
                penalty = ratios.var() * freedoms[factor].sum() / max(spread, 1e-9)
                self._penalties[factor] = np.clip(penalty, 0.1, len(ratios))

    def _solve(self, precision: FloatArray, moments: FloatArray) -> None:
        """Solve the normal equations. A power that comes out negative is held at 0, and the rest are solved again."""
        is_free = np.ones(len(moments), bool)
        while True:
            self._covariance = np.zeros(precision.shape)
            self._covariance[np.ix_(is_free, is_free)] = np.linalg.inv(precision[np.ix_(is_free, is_free)])
            self.coefficients = self._covariance @ moments
            lowest = self._powers[self.coefficients[self._powers].argmin()]
            if not self.coefficients[lowest] < 0:
                return
            is_free[lowest] = False


def _most_telling_column(ratios: FloatArray, bins: dict[str | None, IntArray]) -> tuple[str | None, float] | None:
    """The column whose bins differ most in their ratios of actual to expected error, if any differs beyond chance.

    With it comes a first estimate of its penalty, from a one-way analysis of variance.
    """
    deviations, variance = ratios - ratios.mean(), ratios.var()
    if variance == 0:
        return None
    best, best_gain = None, 0.0
    for name, of_row in bins.items():
        sizes = np.bincount(of_row)
        degrees = np.count_nonzero(sizes) - 1
        chi_square = np.sum(np.bincount(of_row, deviations) ** 2 / np.maximum(sizes, 1)) / variance
        gain = chi_square - 2 * degrees  # As in Akaike's criterion, each further coefficient costs 2.
        # The more columns there are, the more one of them will stand out by chance.
        if degrees and gain > best_gain and special.chdtrc(degrees, chi_square) < _SIGNIFICANCE / np.sqrt(len(bins)):
            penalty = (len(ratios) - sizes @ sizes / len(ratios)) / (chi_square - degrees)
            best = name, penalty
            best_gain = gain
    return best
