"""How odd rows are: the local outlier factor among the distinct rows of an encoded table."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.data.inference import ColumnTypes
from nearkin.data.table import Table
from nearkin.encoding.quantities import NumberCoding, unsoftened
from nearkin.encoding.vectors import Encoding, fit_encoding
from nearkin.neighbors.outlier_factor import Reachability
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

_FEWEST_TO_TRIM = 10
_FARTHEST = 60


def encoding_of_the_bulk(table: Table, types: ColumnTypes) -> Encoding:
    """Scales on which a column's two most extreme values have no say. In a short table they would pass for skew."""
    columns = dict(table.columns)
    for name in (name for name in columns if types.kinds[name] == "number"):
        distinct = np.unique(columns[name].values[~columns[name].missing])
        if len(distinct) >= _FEWEST_TO_TRIM:
            columns[name] = replace(columns[name], values=columns[name].values.clip(distinct[2], distinct[-3]))
    return fit_encoding(replace(table, columns=columns), types, None)


def points_with_tails(encoding: Encoding, table: Table) -> Points:
    """A clean table's vectors, in which a far number is far."""
    points = encoding.points(table)
    for at, coding in enumerate(encoding.codings):
        if isinstance(coding, NumberCoding):
            axis = np.searchsorted(encoding.attributes[encoding.owners], at)
            values, which = (
                (points.data, points.indices == axis) if sparse.issparse(points) else (points, np.s_[:, axis])
            )
            values[which] = _with_tail(coding, values[which].astype(np.float64))
    return points


def _with_tail(coding: NumberCoding, encoded: FloatArray) -> FloatArray:
    """A skewed column goes halfway back to its plain scale: by ratios alone, an age of 450 is not far from 80."""
    values = unsoftened(encoded)
    if not coding.bent:
        return values
    plain = np.sinh(np.clip(values * coding.scale + coding.centre, -_FARTHEST, _FARTHEST)) - np.sinh(coding.centre)
    return (values + plain * (coding.unit / coding.deviation)) / 2


@dataclass(frozen=True)
class Oddness:
    """The store has each distinct point once, with the number of its rows in the column ``"copies"``.

    No distance counts as less than ``least``. So a cluster of near copies is no denser than the densest quarter of
    the table, and the rows around it do not seem odd beside it.
    """

    store: Store
    k: int
    least: float
    known: Reachability

    @classmethod
    def fit(cls, store: Store, k: int, n_jobs: int | None) -> Self:
        # With every row a neighbour of every other, all would be equally far from the rest.
        k = max(1, min(k, len(store) // 2))
        distances, rows = _others(Lookup(store, store.points, n_jobs=n_jobs), k)[:2]
        least = float(np.quantile(distances[:, -1], 0.25)) or 1.0
        return cls(store, k, least, Reachability.of(np.maximum(distances, least), rows, 0.0))

    @property
    def stored_factors(self) -> FloatArray:
        return self._discounted(self.known.factors, self.store.column("copies"))

    def of(self, points: Points, n_jobs: int | None) -> tuple[FloatArray, IntArray]:
        """The queries' factors, and their neighbours. A query that equals a stored point is taken to be that point."""
        distances, rows, same = _others(Lookup(self.store, points, n_jobs=n_jobs), self.k)
        factors = self.known.factors_of(np.maximum(distances, self.least), rows)
        return np.where(same >= 0, self.stored_factors[same], factors), rows

    def _discounted(self, factors: FloatArray, copies: IntArray) -> FloatArray:
        """A row's own copies take some of its k places, and it is no odder than they are."""
        return factors - np.maximum(factors - 1, 0) * np.minimum((copies - 1) / self.k, 1)


def _others(asked: Lookup, k: int) -> tuple[FloatArray, IntArray, IntArray]:
    """Distances and rows of the k nearest points but for an equal one, and that one or -1."""
    distances, rows = replace(asked, k=k + 1).all().as_matrices()
    is_stored = distances[:, :1] == 0
    same = np.where(is_stored[:, 0], rows[:, 0], -1)
    if len(asked.store) == 1:
        return distances, rows, same
    return (
        np.where(is_stored, distances[:, 1:], distances[:, :-1]),
        np.where(is_stored, rows[:, 1:], rows[:, :-1]),
        same,
    )
