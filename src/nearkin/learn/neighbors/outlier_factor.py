"""The local outlier factor of Breunig et al.: how much sparser a row's place is than its neighbours' places."""

from typing import NamedTuple, Self

import numpy as np

from nearkin._arrays import FloatArray, IntArray


class Reachability(NamedTuple):
    """For each stored row: the distance to its k-th neighbour, its mean reach to them all, and its factor.

    Neighbours come as matrices of shape (queries, k). ``floor`` is added to every mean reach.
    """

    kth_distances: FloatArray
    mean_reaches: FloatArray
    factors: FloatArray
    floor: float

    @classmethod
    def of(cls, distances: FloatArray, rows: IntArray, floor: float) -> Self:
        """From the neighbours of each stored row among the others."""
        known = cls(distances[:, -1].copy(), np.empty(0), np.empty(0), floor)
        known = known._replace(mean_reaches=known._mean_reaches(distances, rows))
        return known._replace(factors=known._relative(known.mean_reaches, rows))

    def factors_of(self, distances: FloatArray, rows: IntArray) -> FloatArray:
        return self._relative(self._mean_reaches(distances, rows), rows)

    def _mean_reaches(self, distances: FloatArray, rows: IntArray) -> FloatArray:
        return np.maximum(distances, self.kth_distances[rows]).mean(axis=1) + self.floor

    def _relative(self, mean_reaches: FloatArray, rows: IntArray) -> FloatArray:
        return mean_reaches * (1 / self.mean_reaches)[rows].mean(axis=1)
