"""Kriging with a known variogram: RBF interpolation whose kernel is a covariance and whose smoothing is the nugget."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import pdist

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf.kriging import krige_neighborhoods
from nearkin.linear.monomials import Monomials
from nearkin.rbf.interpolation import GlobalSystem, Settings, leave_rows_out_globally
from nearkin.rbf.neighborhoods import GroupedSites, NearestSites, Neighbors, Reach
from nearkin.rbf.sites import Sites, Survey
from nearkin.rbf.variogram import Variogram, binned_semivariances
from nearkin.search.threads import blocks, run

# A site whose variance, given the nearer ones, is a smaller share of the sill than this adds only rounding error.
_LEAST_PIVOT = 1e-10
_MOST_PAIRED_ROWS = 2_500
_SITES_FOR_SLOPES = 1_500
# The variances of a large survey are checked on this many sites, in this many classes from small to large.
_CHECKED_SITES = 1_500
_VARIANCE_CLASSES = 6


class Estimates(NamedTuple):
    """The kriged values of some queries, and the variances of new measurements there."""

    values: FloatArray
    variances: FloatArray
    regularised: BoolArray  # These queries' systems were singular, and got a tiny nugget.

    @classmethod
    def unknown(cls, count: int) -> "Estimates":
        return cls(np.full(count, np.nan), np.full(count, np.nan), np.zeros(count, dtype=bool))

    def fill(self, rows: IntArray, estimates: "Estimates") -> None:
        """Put the estimates of some of the queries in their places."""
        self.values[rows], self.variances[rows], self.regularised[rows] = estimates


@dataclass(frozen=True)
class Kriging:
    """Predictions from a survey, whose row i has ``covariates[i]``.

    A query gets a small system of its own neighbours, or else it shares one ``system`` with the other queries.
    ``widening`` has two columns: some kriging variances, and the factors by which those proved too small.
    """

    measured: Survey
    covariates: FloatArray
    variogram: Variogram
    degree: int
    reach: Reach
    widening: FloatArray | None = None

    def predict(self, points: FloatArray, covariates: FloatArray, *, with_variances: bool) -> Estimates:
        """In one system of all the sites the variances are the costly part, so they are NaN unless asked for."""
        queries = self._queries(points, covariates)
        found = Estimates.unknown(len(queries))
        near, far = self._split(queries)
        if len(near):
            neighbors = self._neighborhoods.around(queries[near, : points.shape[1]])
            found.fill(near, self._local_systems.solve_all(queries[near], neighbors))
        if len(far):
            found.fill(far, self.system.solve(queries[far], with_variances=with_variances))
        return self._in_own_units(found, covariates)

    def weights(self, points: FloatArray, covariates: FloatArray) -> sparse.csr_array:
        """The sites' weights in each query's prediction, of shape (queries, sites). Each row sums to 1."""
        queries = self._queries(points, covariates)
        if self.reach is None:
            weights = self.system.weights(queries)
            rows, sites = np.indices(weights.shape).reshape(2, -1)
            return sparse.csr_array((weights.ravel(), (rows, sites)), shape=weights.shape)
        near, far = self._split(queries)
        entries = []
        for positions, candidates in self._neighborhoods.around(queries[near, : points.shape[1]]):
            weights = self._local_systems.weights(queries[near[positions]], candidates)
            entries.append((weights.ravel(), near[positions].repeat(candidates.shape[1]), candidates.ravel()))
        if len(far):
            groups, weights = self._neighborhoods.overview, self.system.weights(queries[far])
            entries.append((weights.ravel(), far.repeat(len(groups)), np.tile(groups, len(far))))
        weights, rows, columns = (np.concatenate(each) for each in zip(*entries, strict=True))
        shape = len(points), len(self._neighborhoods.candidates)
        return self._neighborhoods.to_site_weights(sparse.csr_array((weights, (rows, columns)), shape=shape))

    def leave_one_out(self) -> Estimates:
        """Each row from the others, with the variogram as it is."""
        survey, variogram = self._survey, self.variogram
        if self.reach is None:
            left_out = leave_rows_out_globally(survey, self._settings, self.covariates[survey.sites.ids])
            variances = np.maximum(variogram.scale * left_out.variances, variogram.nugget)
            found = Estimates(left_out.values[:, 0], variances, np.zeros(len(variances), dtype=bool))
            needs_refit = left_out.needs_refit
        else:
            systems = self._systems_over(*self._neighborhoods.with_remainders(survey))
            queries = self._queries(self.measured.rows.points, self.covariates)
            found = systems.solve_all(queries, self._neighborhoods.around_rows(survey))
            found = self._in_own_units(found, self.covariates)
            needs_refit = survey.dominates_its_site
        for row in np.flatnonzero(needs_refit).tolist():
            others = replace(self, measured=self.measured.without(row, self.covariates))
            refitted = others.predict(self.measured.rows.points[[row]], self.covariates[[row]], with_variances=True)
            found.values[row], found.variances[row] = refitted.values[0], refitted.variances[0]
        return found

    def calibrated(self) -> "Kriging":
        """With the variances widened where they prove too small for sites in the middle of artificial gaps.

        One curve seldom fits a large survey at every scale, and it is fitted mostly to the shortest distances.
        """
        neighborhoods, sites = self._neighborhoods, self._survey.sites
        if not isinstance(neighborhoods, GroupedSites) or not self.variogram.scale:
            return self
        random = np.random.default_rng(0)
        checked = random.permutation(len(sites))[:_CHECKED_SITES]
        spacing = max(float(np.median(sites.nearest_others(checked, 1)[0])), 1e-9 * sites.extent)
        holes = random.permutation(np.geomspace(spacing / 2, sites.extent / 4, len(checked)))
        found = self._local_systems.solve_all(sites.points[checked], neighborhoods.around_sites(checked, holes))
        found = self._in_own_units(found, self.covariates[sites.ids[checked]])
        errors = found.values - self.measured.sites.values[checked, 0]
        # A site's value is the mean of its rows, so it has less noise than a single measurement.
        expected = found.variances - self.variogram.nugget * (1 - sites.noise_factors[checked])
        usable = np.flatnonzero(expected > 0)
        if len(usable) < _CHECKED_SITES / 2:
            return self
        classes = np.array_split(usable[np.argsort(found.variances[usable])], _VARIANCE_CLASSES)
        variances = [np.median(found.variances[rows]) for rows in classes]
        factors = [max(np.mean(errors[rows] ** 2 / expected[rows]), 1.0) for rows in classes]
        return replace(self, widening=np.column_stack([variances, factors]))

    def empirical_variogram(self, bins: int) -> tuple[FloatArray, FloatArray, IntArray]:
        """The binned semivariances of a sample of the rows, by stretched distance, without the trend."""
        sample = np.random.default_rng(0).permutation(len(self.covariates))[:_MOST_PAIRED_ROWS]
        rows = self.measured.rows[sample]
        residuals = trend_residuals(rows, self.covariates[sample], self.degree)
        distances = pdist((self._stretched(rows.points) - self._survey.rows.points[0]) / rows.extent) * rows.extent
        return binned_semivariances(self.variogram.lags(distances), pdist(residuals[:, None]), bins)

    @cached_property
    def system(self) -> "SharedSystem":
        """The system of all the sites or, where neighbourhoods are automatic, that of the overview."""
        sites = self._survey.sites
        if self.reach is None:
            return SharedSystem(sites, self._settings, self.covariates[sites.ids])
        groups = self._neighborhoods.overview_sites(self._settings.smoothing)
        return SharedSystem(groups, replace(self._settings, smoothing=1.0), None)

    @cached_property
    def shared_slopes(self) -> FloatArray:
        """The covariates' slopes, where they are fitted once for the whole survey. Otherwise these are zeros.

        An automatic neighbourhood may lack the query's category, so it cannot fit the slopes by itself.
        """
        sites, count = self.measured.sites, self.covariates.shape[1]
        if self.reach != "auto" or not count:
            return np.zeros(count)
        covariates = self.covariates[sites.ids]
        # Sites are drawn in proportion to their leverage, so that a rare category is among them.
        directions, _ = np.linalg.qr(np.column_stack([np.ones(len(sites)), covariates]))
        priorities = np.square(directions).sum(axis=1) / (1 - np.random.default_rng(0).random(len(sites)))
        chosen = np.argsort(-priorities)[:_SITES_FOR_SLOPES]
        sample = replace(sites[chosen], points=self._stretched(sites.points[chosen]))
        return GlobalSystem(sample, self._settings, covariates=covariates[chosen]).interpolant().tail[-count:, 0]

    @cached_property
    def _survey(self) -> Survey:
        """The survey without the shared trend, in stretched coordinates, where the nearest sites say the most."""

        def prepared(sites: Sites) -> Sites:
            trend = self.covariates[sites.ids] @ self.shared_slopes
            return replace(sites, points=self._stretched(sites.points), values=sites.values - trend[:, None])

        return replace(self.measured, rows=prepared(self.measured.rows), sites=prepared(self.measured.sites))

    @cached_property
    def _settings(self) -> Settings:
        return self.variogram.settings(self.degree)

    @cached_property
    def _neighborhoods(self) -> NearestSites:
        return self._settings.neighborhoods(self._survey.sites, self.reach)

    @cached_property
    def _local_systems(self) -> "LocalSystems":
        return self._systems_over(self._neighborhoods.candidates, self._neighborhoods.extra_noise)

    def _systems_over(self, candidates: Sites, extra_noise: FloatArray) -> "LocalSystems":
        covariates = self._in_local_trend(self.covariates)[candidates.ids]
        return LocalSystems(candidates, self._settings, covariates, extra_noise)

    def _in_local_trend(self, covariates: FloatArray) -> FloatArray:
        """The columns whose slopes each neighbourhood fits by itself."""
        return covariates[:, :0] if self.reach == "auto" else covariates

    def _queries(self, points: FloatArray, covariates: FloatArray) -> FloatArray:
        """The rows that the systems take."""
        return np.hstack([self._stretched(points), self._in_local_trend(covariates)])

    def _split(self, queries: FloatArray) -> tuple[IntArray, IntArray]:
        """The positions of the queries that get a system of their own, and of those that share ``system``."""
        is_shared = np.full(len(queries), True) if self.reach is None else self._neighborhoods.is_far(queries)
        return np.flatnonzero(~is_shared), np.flatnonzero(is_shared)

    def _in_own_units(self, solved: Estimates, covariates: FloatArray) -> Estimates:
        """Give a system's values their shared trend, and its variances their sill, their nugget and their widening."""
        variances = self.variogram.scale * solved.variances + self.variogram.nugget
        if self.widening is not None:
            variances *= np.interp(variances, self.widening[:, 0], self.widening[:, 1])
        return Estimates(solved.values + covariates @ self.shared_slopes, variances, solved.regularised)

    def _stretched(self, points: FloatArray) -> FloatArray:
        return self.variogram.stretched(points, self.measured.sites.points[0])


class SharedSystem:
    """One kriging system for many queries. Its queries and its variances are like those of ``LocalSystems``."""

    def __init__(self, sites: Sites, settings: Settings, covariates: FloatArray | None) -> None:
        self._sites = sites
        self._system = GlobalSystem(sites, settings, covariates=covariates)
        self._interpolant = self._system.interpolant()
        self.is_regularised = bool(self._system.regularisation)

    def solve(self, queries: FloatArray, *, with_variances: bool) -> Estimates:
        found = Estimates.unknown(len(queries))
        found.values[:] = self._interpolant.predict(queries, self._sites.n_jobs)[:, 0]
        if with_variances:
            for rows in blocks(len(queries), max(256, 2**20 // len(self._sites))):
                _, explained = self._weigh(queries[rows])
                found.variances[rows] = np.maximum(1 - explained, 0)
        return found

    def weights(self, queries: FloatArray) -> FloatArray:
        return self._weigh(queries)[0]

    def _weigh(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        return self._system.weigh(self._interpolant.kernel_values(queries), self._interpolant.tail_terms(queries))


class LocalSystems:
    """A small kriging system for each query. ``covariates`` has a row for each site.

    A query's row holds its coordinates and then its covariates, and its ``neighbors`` are positions among the sites.
    """

    def __init__(
        self, sites: Sites, settings: Settings, covariates: FloatArray, extra_noise: FloatArray | float = 0.0
    ) -> None:
        values, self._offset, self._scale = settings.standardise(sites.values)
        points = np.require(sites.points, np.float64, ["C", "W"])
        covariates = np.require(covariates, np.float64, ["C", "W"])
        recipes = settings.monomials(points.shape[1]).recipes
        kernel = settings.kernel.code, settings.epsilon, settings.diameter
        self._arguments = *kernel, recipes, points, covariates, values.ravel()
        self._nuggets = settings.smoothing * sites.noise_factors + extra_noise
        self._terms = len(recipes) + covariates.shape[1]
        self._n_jobs = sites.n_jobs

    def solve(self, queries: FloatArray, neighbors: IntArray) -> Estimates:
        """The variances here lack the nugget, and are shares of the partial sill."""
        results, _, regularised = self._solve_safely(queries, neighbors, weight_columns=0)
        return Estimates(results[:, 0] * self._scale + self._offset, np.maximum(results[:, 1], 0), regularised)

    def solve_all(self, queries: FloatArray, neighborhoods: Iterable[Neighbors]) -> Estimates:
        """The same for queries whose numbers of neighbours differ."""
        found = Estimates.unknown(len(queries))
        for rows, neighbors in neighborhoods:
            found.fill(rows, self.solve(queries[rows], neighbors))
        return found

    def weights(self, queries: FloatArray, neighbors: IntArray) -> FloatArray:
        return self._solve_safely(queries, neighbors, weight_columns=neighbors.shape[1])[1]

    def _solve_safely(
        self, queries: FloatArray, neighbors: IntArray, weight_columns: int
    ) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Solve all the systems, and the singular ones again with a tiny nugget."""
        results, weights = self._solve(self._nuggets, queries, neighbors, weight_columns)
        # The columns of `results` are the prediction, its variance and the least pivot. A NaN pivot counts as singular.
        singular = ~(results[:, 2] > _LEAST_PIVOT)
        if singular.any():
            nuggets = self._nuggets + 10 * _LEAST_PIVOT
            results[singular], weights[singular] = self._solve(
                nuggets, queries[singular], neighbors[singular], weight_columns
            )
        return results, weights, singular

    def _solve(
        self, nuggets: FloatArray, queries: FloatArray, neighbors: IntArray, weight_columns: int
    ) -> tuple[FloatArray, FloatArray]:
        count, k = neighbors.shape
        queries = np.require(queries, np.float64, ["C", "W"])
        results, weights = np.empty((count, 3)), np.empty((count, weight_columns))

        def solve_rows(rows: slice) -> None:
            krige_neighborhoods(*self._arguments, nuggets, queries[rows], neighbors[rows], results[rows], weights[rows])

        cost = (k + self._terms + 10) ** 3
        run(solve_rows, blocks(count, max(4, 10**9 // cost), self._n_jobs, smallest=10**7 // cost), self._n_jobs)
        return results, weights


def trend_residuals(sites: Sites, covariates: FloatArray, degree: int) -> FloatArray:
    """What a least-squares fit of the covariates and of a polynomial in the coordinates leaves of the sites' values."""
    offsets = (sites.points - sites.points.mean(axis=0)) / sites.extent
    terms = np.hstack([Monomials.plain(degree, offsets.shape[1]).expand(offsets), covariates])
    values = sites.values[:, 0] - np.median(sites.values)
    return values - terms @ np.linalg.lstsq(terms, values, rcond=1e-7)[0]
