"""Kriging from a few sites for each query."""

from typing import NamedTuple

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf.kriging import krige_neighborhoods
from nearkin.rbf.interpolation import Form
from nearkin.rbf.sites import Sites
from nearkin.search.threads import blocks, run

# A site whose variance, given the nearer ones, is a smaller share of the sill than this adds only rounding error.
_LEAST_PIVOT = 1e-10


class Kriged(NamedTuple):
    values: FloatArray  # (queries,)
    variances: FloatArray  # (queries,): without the nugget, in units of the partial sill.
    weights: FloatArray  # (queries, k), or (queries, 0) if they were not wanted.
    regularised: BoolArray  # (queries,)


class LocalSystems:
    """One small system for each query. ``covariates`` has a row for each site."""

    def __init__(self, sites: Sites, form: Form, covariates: FloatArray) -> None:
        values, self._offset, self._scale = form.standardise(sites.values)
        points, covariates = (np.require(each, np.float64, ["C", "W"]) for each in (sites.points, covariates))
        recipes = form.monomials(points.shape[1]).recipes
        self._model = form.kernel.code, form.epsilon, form.diameter, recipes, points, covariates, values.ravel()
        self._nuggets, self._terms = form.smoothing * sites.slacks, len(recipes) + covariates.shape[1]
        self._n_jobs = sites.n_jobs

    def solve(self, queries: FloatArray, neighbors: IntArray, *, weigh: bool = False) -> Kriged:
        """A query's row holds its coordinates, then its covariates. ``neighbors`` has shape (queries, k)."""
        results, weights = self._solve(self._nuggets, queries, neighbors, weigh)
        if (bad := ~(results[:, 2] > _LEAST_PIVOT)).any():
            results[bad], weights[bad] = self._solve(
                self._nuggets + 10 * _LEAST_PIVOT, queries[bad], neighbors[bad], weigh
            )
        return Kriged(results[:, 0] * self._scale + self._offset, np.maximum(results[:, 1], 0), weights, bad)

    def _solve(
        self, nuggets: FloatArray, queries: FloatArray, neighbors: IntArray, weigh: bool
    ) -> tuple[FloatArray, FloatArray]:
        (count, k), queries = neighbors.shape, np.require(queries, np.float64, ["C", "W"])
        results, weights, cost = np.empty((count, 3)), np.empty((count, k * weigh)), (k + self._terms + 10) ** 3
        run(
            lambda rows: krige_neighborhoods(
                *self._model, nuggets, queries[rows], neighbors[rows], results[rows], weights[rows]
            ),
            blocks(count, max(4, 10**9 // cost), self._n_jobs, smallest=10**7 // cost),
            self._n_jobs,
        )
        return results, weights
