"""Fill a clean table's gaps: a linear guess from the row's other cells, corrected by donors chosen for each column."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.base.copies import evenly_drawn
from nearkin.cleaning.correction import Correction, Donors, plain_correction, tuned_correction
from nearkin.cleaning.features import LevelFeatures, QuantityFeatures
from nearkin.data.table import Table
from nearkin.linear.covariance import Covariance
from nearkin.search.neighborhoods import starts_of
from nearkin.search.threads import run, serial_blas

Features = QuantityFeatures | LevelFeatures

_QUANTITIES = ("number", "date", "latitude", "longitude")
# The cost of a row grows with the cube of the features, so a wide table's columns get fewer each.
_MOST_FEATURES, _FEATURES_PER_COLUMN = 512, (32, 16, 8, 4, 2, 1)
_MOST_COMPARED_COLUMNS = 20
_MOST_DONORS = 100_000
_FITTED_CELLS, _FEWEST_FITTED_ROWS = 10**6, 3000


class Fill(NamedTuple):
    """Some gaps of one column. ``shares`` is a CSR array of the donors' weights, and ``distances`` follows its entries.

    ``moved`` is what each entry's donor alone would make of a quantity, and ``fills`` their weighted sum.
    """

    name: str
    rows: IntArray
    fills: Points
    donors: IntArray
    shares: Points
    distances: FloatArray
    moved: FloatArray | None


class Imputation:
    """What the stored rows teach. Each part is learned when first needed, so a column with no gap is free."""

    def __init__(self, cells: Table, kinds: Mapping[str, str], k: int | None, n_jobs: int | None) -> None:
        self._cells, self.k, self._n_jobs = cells, k, n_jobs
        self.corrections: dict[str, Correction] = {}
        columns = [column for column in cells.columns.values() if not column.missing.all()]
        self.columns: dict[str, Features] = {}
        for most in _FEATURES_PER_COLUMN:
            for each in columns:
                self.columns[each.name] = (QuantityFeatures if kinds[each.name] in _QUANTITIES else LevelFeatures)(
                    each, most
                )
            self.cuts = starts_of(np.array([each.width for each in self.columns.values()], np.int64))
            if self.cuts[-1] <= _MOST_FEATURES:
                break
        self._spans = {name: slice(*self.cuts[at : at + 2]) for at, name in enumerate(self.columns)}

    @cached_property
    def covariance(self) -> Covariance:
        rows = evenly_drawn(self._cells.rows, max(_FEWEST_FITTED_ROWS, _FITTED_CELLS // max(1, self.cuts[-1])))
        return Covariance.fit(self._features(self._cells.take(rows)), self.cuts, self._n_jobs)

    def fills(self, table: Table, gaps: Mapping[str, IntArray]) -> Iterator[Fill]:
        """For the ascending rows that lack each of some columns."""
        if not gaps:
            return
        lacking = np.unique(np.concatenate(list(gaps.values())))
        table = table.take(lacking)
        filled = self.covariance.filled(self._features(table), self._n_jobs)
        self.tune(list(gaps))
        for name, rows in gaps.items():
            (donor_rows, donors), at = self._donors(name), np.searchsorted(lacking, rows)
            correction, guesses = self.corrections[name], self.columns[name].guesses(filled[at, self._spans[name]])
            queries = self._points(name, table.take(at), filled[at], guesses)[1]
            residuals = donors.outcomes - donors.guesses
            for span, found in donors.lookup(correction.weights, queries, correction.k + 1, self._n_jobs).rows():
                distances, nearest = found.as_matrices()
                shares, moved = correction.shares(distances, nearest, len(donor_rows)), None
                size = shares.nnz // len(found)
                if isinstance(self.columns[name], QuantityFeatures):
                    own = np.repeat(guesses[span], size, axis=0)
                    moved = correction.fills(own, residuals[shares.indices], donors.outcomes[shares.indices])
                fills = correction.fills(guesses[span], shares @ residuals, shares @ donors.outcomes)
                yield Fill(name, rows[span], fills, donor_rows, shares, distances[:, :size].ravel(), moved)

    def tune(self, names: list[str]) -> None:
        """See that these columns have their ``corrections``."""

        def tuned(name: str) -> Correction:
            weights = np.append(list(self.compared(name).values()), 1.0)
            if not self.columns[name].width:  # No value repeats, so the nearest row's is as good as any.
                return plain_correction(weights, 1)
            return tuned_correction(self._donors(name)[1], weights, self.k, self._n_jobs)

        if names := [name for name in names if name not in self.corrections]:
            self.corrections[names[0]] = tuned(names[0])  # The first also learns what all columns share.
            with serial_blas():
                self.corrections.update(zip(names[1:], run(tuned, names[1:], self._n_jobs), strict=True))

    def compared(self, name: str) -> dict[str, float]:
        """The columns that explain most of this one, each with its share among them."""
        first = self._spans[name].start
        explained = self.covariance.explained[first : first + self.columns[name].guessed].sum(axis=0) + 1e-9
        others = {
            other: share for other, share in zip(self.columns, explained, strict=True) if self.columns[other].width
        }
        best = sorted(others.keys() - {name}, key=lambda other: (-others[other], other))[:_MOST_COMPARED_COLUMNS]
        return {other: others[other] / sum(map(others.__getitem__, best)) for other in sorted(best)}

    @cached_property
    def _left_out(self) -> tuple[FloatArray, FloatArray]:
        return self.covariance.left_out(self._features(self._cells), self._n_jobs)

    def _features(self, table: Table) -> FloatArray:
        return np.hstack(
            [np.empty((table.rows, 0)), *(each.features(table[name]) for name, each in self.columns.items())]
        )

    def _donors(self, name: str) -> tuple[IntArray, Donors]:
        rows = np.flatnonzero(~self._cells[name].missing)
        rows, (filled, expected) = rows[evenly_drawn(len(rows), _MOST_DONORS)], self._left_out
        table, guesses = self._cells.take(rows), self.columns[name].guesses(expected[rows, self._spans[name]])
        points = self._points(name, table, filled[rows], guesses)
        return rows, Donors(*points, self.columns[name].outcomes(table[name]), guesses)

    def _points(
        self, name: str, table: Table, filled: FloatArray, guesses: Points
    ) -> tuple[FloatArray, FloatArray, IntArray]:
        """Rows in the space of one column's donors, with gaps filled and with gaps NaN, and each coordinate's owner.

        The last attribute is the linear guess itself.
        """
        others, target = list(self.compared(name)), self.columns[name]
        parts = [self.columns[other].coordinates(filled[:, self._spans[other]], table[other]) for other in others]
        some = slice(None, None, self._cells.rows // _FEWEST_FITTED_ROWS + 1)
        usual = target.guesses(self._left_out[1][some, self._spans[name]]) @ target.places
        parts.append(guesses @ target.places / np.sqrt(usual.var(axis=0).sum() + 1e-9))
        owners = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        missing = np.column_stack([*(table[other].missing for other in others), np.zeros(table.rows, bool)])
        points = np.hstack(parts)
        return points, np.where(missing[:, owners], np.nan, points), owners
