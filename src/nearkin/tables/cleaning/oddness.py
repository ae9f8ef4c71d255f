"""How odd rows are: the local outlier factor among the distinct rows of an encoded table."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.learn.neighbors.outlier_factor import Reachability
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.tables.columns.table import Table
from nearkin.tables.encoding.quantities import NumberCoding, unsoftened
from nearkin.tables.encoding.vectors import Encoding


def points_with_tails(encoding: Encoding, table: Table) -> Points:
    """A clean table's vectors, in which a far number is as far as it really is."""
    points = encoding.points(table)
    is_number = [
        isinstance(each, NumberCoding) and part.name == "value" for each in encoding.codings for part in each.parts
    ]
    axes = np.flatnonzero(np.array(is_number, dtype=bool)[encoding.owners])
    if sparse.issparse(points):
        points.data = np.where(np.isin(points.indices, axes), unsoftened(points.data), points.data)
    else:
        points[:, axes] = unsoftened(points[:, axes])
    return points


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
