"""The best linear guess at some features from the others, whichever of them a row lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.search.threads import blocks, run, serial_blas

Result = TypeVar("Result")
# The ridge weighs as much as this many rows.
_PRIOR_ROWS = 8
_EM_STEPS = 4
_CELLS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Covariance:
    """Attribute a owns the features from ``cuts[a]`` to ``cuts[a + 1]``, which a row has all or none of (NaN).

    ``matrix`` includes the ridge.
    """

    mean: FloatArray
    matrix: FloatArray
    cuts: IntArray

    @classmethod
    def fit(cls, features: FloatArray, cuts: IntArray, n_jobs: int | None) -> Self:
        """Start from the pairs that are present, and improve on that by expectation-maximisation."""
        present, (rows, width) = (~np.isnan(features)).astype(np.float64), features.shape
        mean = np.nansum(features, axis=0) / np.maximum(present.sum(axis=0), 1)
        centred, ridge = np.nan_to_num(features - mean), np.eye(width) * (_PRIOR_ROWS / rows)
        matrix = _floored(centred.T @ centred / np.maximum(present.T @ present, 1), 0.01)

        def moments(_: IntArray, filled: FloatArray, lacked: IntArray, spreads: FloatArray) -> FloatArray:
            cells = (lacked[:, :, None] * width + lacked[:, None, :]).reshape(-1)
            return filled.T @ filled + np.bincount(cells, spreads.reshape(-1), width**2).reshape(width, width)

        for _ in range(0 if present.all() else _EM_STEPS):
            sums = cls(mean, matrix + ridge, cuts)._conditioned(features, moments, n_jobs)
            matrix = _floored(sum(sums) / rows - ridge * (1 - present.mean(axis=0)), 0)
        return cls(mean, matrix + ridge, cuts)

    @cached_property
    def precision(self) -> FloatArray:
        return np.linalg.inv(self.matrix)

    @cached_property
    def explained(self) -> FloatArray:
        """How much of each feature's variance each attribute explains alone: shape (features, attributes)."""
        shares = np.zeros((len(self.mean), len(self.cuts) - 1))
        for at, (first, end) in enumerate(pairwise(self.cuts)):
            cross = self.matrix[first:end]
            shares[:, at] = (cross * np.linalg.solve(cross[:, first:end], cross)).sum(axis=0)
        return shares

    def filled(self, features: FloatArray, n_jobs: int | None) -> FloatArray:
        """The features, with each gap at its expected value."""
        result = np.empty_like(features)
        self._conditioned(features, lambda rows, filled, *_: result.__setitem__(rows, filled), n_jobs)
        return result + self.mean

    def left_out(self, features: FloatArray, n_jobs: int | None) -> tuple[FloatArray, FloatArray]:
        """For the rows of the fit: ``filled``, and each attribute as expected from the others, without its own row."""
        result, expected = np.empty((2, *features.shape))

        def expect(rows: IntArray, filled: FloatArray, lacked: IntArray, spreads: FloatArray) -> None:
            result[rows] = expected[rows] = filled
            pulls, links = filled @ self.precision, self.precision[lacked]
            lengths, spread_links = (pulls * filled).sum(axis=1), spreads @ links
            for own in (slice(*ends) for ends in pairwise(self.cuts) if ends[0] < ends[1]):
                has = ~np.isnan(features[rows, own.start])
                # The precision of the features that a row has is a Schur complement.
                block = self.precision[own, own] - links[has, :, own].transpose(0, 2, 1) @ spread_links[has, :, own]
                residuals = np.linalg.solve(block, pulls[has, own, None])[:, :, 0]
                leverages = (1 + lengths[has] - (residuals * pulls[has, own]).sum(axis=1)) / len(features)
                expected[rows[has], own] -= residuals / np.maximum(1 - leverages, 0.3)[:, None]

        self._conditioned(features, expect, n_jobs)
        return result + self.mean, expected + self.mean

    def _conditioned(
        self,
        features: FloatArray,
        use: Callable[[IntArray, FloatArray, IntArray, FloatArray], Result],
        n_jobs: int | None,
    ) -> list[Result]:
        """Call ``use`` with some rows, their centred and filled features, those they lack, and the covariance of those.

        Rows that lack about as many go together, padded with features that they have and with zeros.
        """
        missing, precision, width = np.isnan(features), self.precision, features.shape[1]
        counts = missing.sum(axis=1)
        order = np.argsort(counts, kind="stable")

        def condition(span: slice) -> Result:
            rows = order[span]
            lacked = np.argsort(~missing[rows], axis=1, kind="stable")[:, : counts[rows[-1]]]
            is_real = np.take_along_axis(missing[rows], lacked, axis=1)
            is_real = is_real[:, :, None] & is_real[:, None, :]
            block = np.where(is_real, precision[lacked[:, :, None], lacked[:, None, :]], np.eye(lacked.shape[1]))
            spreads, filled = np.linalg.inv(block) * is_real, np.nan_to_num(features[rows] - self.mean)
            pulls = np.take_along_axis(filled @ precision, lacked, axis=1)
            filled[np.arange(len(rows))[:, None], lacked] -= (spreads @ pulls[:, :, None])[:, :, 0]
            return use(rows, filled, lacked, spreads)

        with serial_blas():
            size = max(32, _CELLS_AT_ONCE // (max(1, width) * (int(counts.max()) + 1)))
            return run(condition, blocks(len(order), size), n_jobs)


def _floored(matrix: FloatArray, least: float) -> FloatArray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, least) @ vectors.T
