"""Kriging: RBF interpolation whose kernel is a covariance and whose smoothing is the nugget."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf.kriging import krige_neighborhoods
from nearkin.rbf.interpolation import Form, GlobalInterpolant, GlobalSystem, leave_rows_out_globally
from nearkin.rbf.sites import Sites, Survey
from nearkin.rbf.variogram import Variogram, binned_semivariances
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


_MOST_PAIRED = 2_500


class Estimates(NamedTuple):
    values: FloatArray
    variances: FloatArray  # Of a new measurement's difference from the value.
    regularised: BoolArray


@dataclass(frozen=True)
class Kriging:
    """From all the sites, or if ``k`` is given, from each query's nearest. Row i has ``covariates[i]``."""

    measured: Survey
    covariates: FloatArray
    variogram: Variogram
    degree: int
    k: int | None

    def predict(self, points: FloatArray, covariates: FloatArray, *, with_variances: bool) -> Estimates:
        """Over all sites the variances are the costly part, and unless asked for they are NaN."""
        queries, sites = self._queries(points, covariates), self._survey.sites
        values, variances = np.empty(len(queries)), np.full(len(queries), np.nan)
        regularised = np.zeros(len(queries), dtype=bool)
        if self.k is None:
            values[:] = self._interpolant.predict(queries, sites.n_jobs)[:, 0]
            for rows in blocks(len(queries) * with_variances, max(256, 2**20 // len(sites))):
                variances[rows] = np.maximum(1 - self._weigh_all(queries[rows])[1], 0)
        else:
            for rows in blocks(len(queries), 2**19 // self.k):
                neighbors = sites.nearest(queries[rows, : points.shape[1]].copy(), self.k)[1]
                values[rows], variances[rows], _, regularised[rows] = self._local.solve(queries[rows], neighbors)
        return Estimates(values, self.variogram.scale * variances + self.variogram.nugget, regularised)

    def weights(self, points: FloatArray, covariates: FloatArray) -> tuple[IntArray, FloatArray]:
        """The sites that count for each query, and their weights, which sum to 1. Both have shape (queries, k)."""
        queries = self._queries(points, covariates)
        if self.k is None:
            weights = self._weigh_all(queries)[0]
            return np.broadcast_to(np.arange(weights.shape[1]), weights.shape), weights
        neighbors = self._survey.sites.nearest(queries[:, : points.shape[1]].copy(), self.k)[1]
        return neighbors, self._local.solve(queries, neighbors, weigh=True).weights

    def leave_one_out(self) -> Estimates:
        """Each row from the others, with the variogram as it is."""
        survey, variogram, count = self._survey, self.variogram, len(self.covariates)
        regularised = np.zeros(count, dtype=bool)
        if self.k is None:
            left_out = leave_rows_out_globally(survey, self._form, self.covariates[survey.sites.ids])
            values, unsure = left_out.values[:, 0], left_out.unsure
            variances = np.maximum(variogram.scale * left_out.variances, variogram.nugget)
        else:
            (sites, unsure), values, variances = survey.remainders(), np.empty(count), np.empty(count)
            systems = LocalSystems(sites, self._form, self.covariates[sites.ids])
            for rows, _, neighbors in survey.neighborhoods_without(self.k):
                queries = np.hstack([survey.rows.points[rows], self.covariates[rows]])
                values[rows], variances[rows], _, regularised[rows] = systems.solve(queries, neighbors)
            variances = variogram.scale * variances + variogram.nugget
        for row in np.flatnonzero(unsure).tolist():
            rest = self.measured.without(row, self.covariates)
            query = self.measured.rows.points[[row]], self.covariates[[row]]
            values[[row]], variances[[row]], _ = replace(self, measured=rest).predict(*query, with_variances=True)
        return Estimates(values, variances, regularised)

    def empirical_variogram(self, bins: int) -> tuple[FloatArray, FloatArray, IntArray]:
        """Of what a least-squares trend leaves, among a sample of the rows, by stretched distance."""
        rows = self._survey.rows
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_PAIRED]]
        offsets = (rows.points - rows.points.mean(axis=0)) / rows.extent
        terms = np.hstack([self._form.monomials(offsets.shape[1]).expand(offsets), self.covariates[rows.ids]])
        residuals = rows.values - terms @ np.linalg.lstsq(terms, rows.values, rcond=1e-7)[0]
        return binned_semivariances(self.variogram.distances(pdist(offsets) * rows.extent), pdist(residuals), bins)

    @cached_property
    def system(self) -> GlobalSystem:
        sites = self._survey.sites
        return GlobalSystem(sites, self._form, covariates=self.covariates[sites.ids])

    @cached_property
    def _interpolant(self) -> GlobalInterpolant:
        return self.system.interpolant()

    @cached_property
    def _local(self) -> LocalSystems:
        sites = self._survey.sites
        return LocalSystems(sites, self._form, self.covariates[sites.ids])

    @cached_property
    def _form(self) -> Form:
        return self.variogram.form(self.degree)

    @cached_property
    def _survey(self) -> Survey:
        """In stretched coordinates, where the nearest sites are those that say most."""

        def stretch(sites: Sites) -> Sites:
            return replace(sites, points=self._stretched(sites.points))

        return replace(self.measured, rows=stretch(self.measured.rows), sites=stretch(self.measured.sites))

    def _stretched(self, points: FloatArray) -> FloatArray:
        return self.variogram.stretched(points, self.measured.sites.points[0])

    def _queries(self, points: FloatArray, covariates: FloatArray) -> FloatArray:
        return np.hstack([self._stretched(points), covariates])

    def _weigh_all(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        return self.system.weigh(self._interpolant.units(queries), self._interpolant.terms(queries))
