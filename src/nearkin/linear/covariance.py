"""The best linear guess at some features from the others, whichever of them a row lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.search.threads import blocks, run, serial_blas

Result = TypeVar("Result")
# The ridge weighs as much as this many rows.
_PRIOR_ROWS = 8
_EM_STEPS = 4
_CELLS_AT_ONCE = 2**20
# A leave-one-out residual is the residual divided by 1 - leverage. This floor limits how much it can grow.
_LEAST_ONE_MINUS_LEVERAGE = 0.3


class _Conditioned(NamedTuple):
    """Some rows with their gaps filled.

    Each row lists equally many gaps, so one with fewer is padded with features that it has, and covariances of 0.
    """

    rows: IntArray
    filled: FloatArray  # (rows, features), less the mean
    gaps: IntArray  # (rows, gaps)
    covariances: FloatArray  # (rows, gaps, gaps): those of the gaps, given the rest of the row


@dataclass(frozen=True, eq=False)
class Covariance:
    """A normal distribution of the features, whose ``matrix`` includes a ridge.

    Attribute a owns the features from ``cuts[a]`` to ``cuts[a + 1]``. A row has all of those, or NaN for all.
    """

    mean: FloatArray
    matrix: FloatArray
    cuts: IntArray

    @classmethod
    def fit(cls, features: FloatArray, cuts: IntArray, n_jobs: int | None) -> Self:
        """Start from the pairs that are present, and improve on that by expectation-maximisation."""
        rows, width = features.shape
        present = (~np.isnan(features)).astype(np.float64)
        mean = np.nansum(features, axis=0) / np.maximum(present.sum(axis=0), 1)
        centred = np.nan_to_num(features - mean)
        ridge = np.eye(width) * (_PRIOR_ROWS / rows)
        matrix = _with_eigenvalues_above(centred.T @ centred / np.maximum(present.T @ present, 1), 0.01)

        def expected_products(block: _Conditioned) -> FloatArray:
            cells = block.gaps[:, :, None] * width + block.gaps[:, None, :]
            of_gaps = np.bincount(cells.ravel(), block.covariances.ravel(), width**2).reshape(width, width)
            return block.filled.T @ block.filled + of_gaps

        if not present.all():
            for _ in range(_EM_STEPS):
                products = sum(cls(mean, matrix + ridge, cuts)._for_blocks(features, expected_products, n_jobs))
                # The gaps' covariances hold the ridge, which must not pile up from step to step.
                matrix = _with_eigenvalues_above(products / rows - ridge * (1 - present.mean(axis=0)), 0)
        return cls(mean, matrix + ridge, cuts)

    @cached_property
    def precision(self) -> FloatArray:
        return np.linalg.inv(self.matrix)

    @cached_property
    def explained(self) -> FloatArray:
        """How much of each feature's variance each attribute explains alone, of shape (features, attributes)."""
        shares = np.zeros((len(self.mean), len(self.cuts) - 1))
        for attribute, (first, end) in enumerate(pairwise(self.cuts)):
            cross = self.matrix[first:end]
            shares[:, attribute] = (cross * np.linalg.solve(cross[:, first:end], cross)).sum(axis=0)
        return shares

    def filled(self, features: FloatArray, n_jobs: int | None) -> FloatArray:
        """The features, with each gap at its expected value."""
        filled = np.empty_like(features)

        def fill(block: _Conditioned) -> None:
            filled[block.rows] = block.filled

        self._for_blocks(features, fill, n_jobs)
        return filled + self.mean

    def left_out(self, features: FloatArray, n_jobs: int | None) -> tuple[FloatArray, FloatArray]:
        """For the rows of the fit: ``filled``, and each attribute as expected from the others, without its own row."""
        filled, expected = np.empty((2, *features.shape))
        attributes = [slice(first, end) for first, end in pairwise(self.cuts) if first < end]

        def expect(block: _Conditioned) -> None:
            rows = block.rows
            filled[rows] = expected[rows] = block.filled
            gradients = block.filled @ self.precision
            squared_distances = (gradients * block.filled).sum(axis=1)
            cross = self.precision[block.gaps]
            solved = block.covariances @ cross
            for own in attributes:
                has = ~np.isnan(features[rows, own.start])
                # The precision of the features that a row has is a Schur complement.
                precisions = self.precision[own, own] - cross[has, :, own].transpose(0, 2, 1) @ solved[has, :, own]
                residuals = np.linalg.solve(precisions, gradients[has, own, None])[:, :, 0]
                own_share = (residuals * gradients[has, own]).sum(axis=1)
                leverages = (1 + squared_distances[has] - own_share) / len(features)
                expected[rows[has], own] -= residuals / np.maximum(1 - leverages, _LEAST_ONE_MINUS_LEVERAGE)[:, None]

        self._for_blocks(features, expect, n_jobs)
        return filled + self.mean, expected + self.mean

    def _for_blocks(
        self, features: FloatArray, use: Callable[[_Conditioned], Result], n_jobs: int | None
    ) -> list[Result]:
        """Fill the gaps of a block of rows at a time, and pass it to ``use``. Rows with as many gaps go together."""
        missing, precision = np.isnan(features), self.precision
        counts = missing.sum(axis=1)
        order = np.argsort(counts, kind="stable")

        def condition(block: slice) -> Result:
            rows = order[block]
            most_gaps = counts[rows[-1]]
            gaps = np.argsort(~missing[rows], axis=1, kind="stable")[:, :most_gaps]
            is_gap = np.take_along_axis(missing[rows], gaps, axis=1)
            are_both_gaps = is_gap[:, :, None] & is_gap[:, None, :]
            precisions = np.where(are_both_gaps, precision[gaps[:, :, None], gaps[:, None, :]], np.eye(most_gaps))
            covariances = np.where(are_both_gaps, np.linalg.inv(precisions), 0.0)
            filled = np.nan_to_num(features[rows] - self.mean)
            gradients = np.take_along_axis(filled @ precision, gaps, axis=1)
            filled[np.arange(len(rows))[:, None], gaps] -= (covariances @ gradients[:, :, None])[:, :, 0]
            return use(_Conditioned(rows, filled, gaps, covariances))

        cells_per_row = max(1, features.shape[1]) * (int(counts.max()) + 1)
        with serial_blas():
            return run(condition, blocks(len(order), max(32, _CELLS_AT_ONCE // cells_per_row)), n_jobs)


def _with_eigenvalues_above(matrix: FloatArray, least: float) -> FloatArray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, least) @ vectors.T
