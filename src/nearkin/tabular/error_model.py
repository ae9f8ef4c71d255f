"""How large a regressor's error will be, learned from the errors of stored rows that were left out.

The model is quick to fit and is never stored, so it always describes the rows that a table model holds now.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import optimize, special

from nearkin._arrays import FloatArray, IntArray
from nearkin.data.table import Column, Table
from nearkin.neighbors.conformal import Evidence, conformal_bound, error_quantiles
from nearkin.tabular.state import positions_on_line

_BINS = 8
_FEWEST_IN_LEVEL = 15
_MOST_FACTORS = 8
_SIGNIFICANCE = 0.03
# An error counts for at most this many times its expected size, so that a wild one widens no interval.
_LARGEST_RATIO = 6.0
_RIDGE = 2.0
_ROWS_PER_BAND = 150
_MOST_BANDS = 10
# A tail of the errors is estimated on its own only from this many rows in it.
_FEWEST_IN_TAIL = 5


class _Binning(NamedTuple):
    """Sorts a column's cells into bins: by ``edges`` for numbers and dates, and otherwise by its common ``levels``.

    Bin 0 holds the missing cells, and bin 1 the rare levels.
    """

    edges: FloatArray
    levels: pd.Index

    @classmethod
    def of(cls, column: Column) -> Self:
        positions, edges, levels = positions_on_line(column), np.empty(0), []
        if positions is not None and not column.missing.all():
            edges = np.unique(np.quantile(positions[~column.missing], np.arange(1, _BINS) / _BINS, method="lower"))
        elif column.is_text:
            codes, labels = column.labels()
            sizes = np.bincount(codes[codes >= 0], minlength=len(labels))
            levels = [label for label, size in zip(labels, sizes, strict=True) if size >= _FEWEST_IN_LEVEL]
        return cls(edges, pd.Index(levels, dtype=object))

    @property
    def count(self) -> int:
        return 2 + len(self.edges) + len(self.levels)

    def bins(self, column: Column) -> IntArray:
        if (positions := positions_on_line(column)) is not None:
            return np.where(column.missing, 0, 1 + np.searchsorted(self.edges, positions))
        if not column.is_text:
            return np.where(column.missing, 0, 1)
        codes, labels = column.labels()
        return np.append(2 + self.levels.get_indexer(labels), 0)[codes]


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
        order = np.argsort(evidence.estimates, kind="stable")
        floors = _floors(evidence)
        terms = _log_terms(evidence, floors)
        sizes = np.abs(errors)
        if len(errors) < _FEWEST_IN_LEVEL or not sizes.any():
            return cls(floors, np.zeros(terms.shape[1]), [], evidence.estimates[order], errors[order], symmetric)
        columns = _with_predictions(cells, evidence)
        binnings = {name: _Binning.of(column) for name, column in columns.items()}
        bins = {name: binnings[name].bins(column) for name, column in columns.items()}

        # Columns join one at a time, and the powers are fitted again after each.
        factors: list[_Factor] = []
        log_factors, leverages = np.zeros(len(errors)), np.zeros(len(errors))
        coefficients = np.append(np.log(np.median(sizes[sizes > 0])), np.zeros(terms.shape[1] - 1))
        while True:
            coefficients = _fit_powers(sizes / np.exp(log_factors), terms, coefficients)
            scales = np.exp(terms @ coefficients + log_factors)
            ratios = np.minimum(sizes / scales, _LARGEST_RATIO)
            best = _most_telling_column(ratios / ratios.mean(), bins) if len(factors) < _MOST_FACTORS else None
            if best is None:
                break
            name, prior_rows = best
            rows_in_bin = np.bincount(bins[name], minlength=binnings[name].count) + prior_rows
            excess = np.bincount(bins[name], ratios / ratios.mean() - 1, binnings[name].count)
            factors.append(_Factor(name, binnings[name], np.log1p(excess / rows_in_bin)))
            log_factors += factors[-1].logs[bins[name]]
            leverages += 1 / rows_in_bin[bins[name]]

        # Each row has pulled its own expected size towards its error. Undo that, or small records would be flattered.
        centred = terms[:, 1:] - terms[:, 1:].mean(axis=0)
        precision = np.linalg.inv(centred.T @ centred + _RIDGE * np.eye(centred.shape[1]))
        leverages += np.sum(centred @ precision * centred, axis=1)
        scores = errors / (scales * np.exp(-leverages * (ratios - 1)))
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
        centres = [np.median(band) for band in np.array_split(self.predictions, count)]
        by_band = np.array([error_quantiles(band, levels) for band in np.array_split(self.scores, count)])
        local = np.column_stack([np.interp(predictions, centres, each) for each in by_band.T])
        rows_in_tail = len(self.scores) / count * np.minimum(levels, 1 - levels)
        trust = rows_in_tail / (rows_in_tail + _FEWEST_IN_TAIL)
        return trust * local + (1 - trust) * overall


def _with_predictions(cells: Table, evidence: Evidence) -> dict[str | None, Column]:
    return {None: Column("prediction", evidence.estimates), **cells.columns}


def _quantities(evidence: Evidence) -> FloatArray:
    return np.column_stack([evidence.spreads, evidence.remoteness, np.abs(evidence.estimates)])


def _floors(evidence: Evidence) -> FloatArray:
    """What is added to the spread, the remoteness and the prediction, so that a value of 0 promises no exact answer."""
    usual = [np.median(values[values > 0]) if values.any() else 1.0 for values in _quantities(evidence).T]
    return np.array([0.25, 0.25, 0.05]) * usual


def _log_terms(evidence: Evidence, floors: FloatArray) -> FloatArray:
    """The regressors of the error's log size: a constant, and the logarithms of the three quantities."""
    return np.column_stack([np.ones(len(evidence.estimates)), np.log1p(_quantities(evidence) / floors)])


def _fit_powers(sizes: FloatArray, terms: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Improve the coefficients by Fisher scoring. No power is negative, so a far query is never the surer for it."""
    means = terms[:, 1:].mean(axis=0)
    centred = terms[:, 1:] - means
    root = np.linalg.cholesky(centred.T @ centred + _RIDGE * np.eye(len(means)))
    for _ in range(4):
        logs = terms @ coefficients
        working = logs + np.minimum(sizes / np.exp(logs), _LARGEST_RATIO) - 1
        powers, _ = optimize.nnls(root.T, np.linalg.solve(root, centred.T @ working))
        coefficients = np.append(working.mean() - means @ powers, powers)
    return coefficients


def _most_telling_column(ratios: FloatArray, bins: dict[str | None, IntArray]) -> tuple[str | None, float] | None:
    """The column whose bins differ most in their ratios of actual to expected error, if any differs beyond chance.

    With it comes the number of average rows to add to each bin, which shrinks the bins as a random effect would.
    """
    variance, best, best_gain = ratios.var(), None, 0.0
    for name, of_row in bins.items() if variance > 0 else ():
        sizes = np.bincount(of_row)
        degrees = np.count_nonzero(sizes) - 1
        chi_square = np.sum(np.bincount(of_row, ratios - 1) ** 2 / np.maximum(sizes, 1)) / variance
        gain = chi_square - 2 * degrees
        # The more columns there are, the more one of them will stand out by chance.
        if degrees and gain > best_gain and special.chdtrc(degrees, chi_square) < _SIGNIFICANCE / np.sqrt(len(bins)):
            best = name, (len(ratios) - sizes @ sizes / len(ratios)) / (chi_square - degrees)
            best_gain = gain
    return best
