"""RBF interpolation: a kernel at every site plus a polynomial tail, over all the sites or over each query's neighbours.

Kriging solves the same equations, with a covariance as the kernel and the nugget as the smoothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf import radial
from nearkin._compiled.rbf.interpolation import (
    EPSILON,
    MOST_ROUNDING_ERROR,
    REGULARISATIONS,
    find_axes,
    orthonormalise,
    solve_neighborhoods,
    working_scale,
)
from nearkin.linear.monomials import Monomials
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.neighborhoods import GroupedSites, NearestSites, Neighbors, Reach
from nearkin.rbf.sites import LEAST_REMAINING_SHARE, Sites, Survey
from nearkin.rbf.units import map_blocks, radial_values
from nearkin.search.threads import blocks, run

_FAR_QUERIES_AT_ONCE = 500


class Kernel(NamedTuple):
    """A radial function."""

    code: int
    least_degree: int  # A tail of this degree makes the system solvable for any sites.
    power: int  # The kernel scales as r**power. This is 0 for one whose shape depends on epsilon.


KERNELS = {
    "linear": Kernel(radial.LINEAR, 0, 1),
    "thin_plate_spline": Kernel(radial.THIN_PLATE, 1, 2),
    "cubic": Kernel(radial.CUBIC, 1, 3),
    "quintic": Kernel(radial.QUINTIC, 2, 5),
    "multiquadric": Kernel(radial.MULTIQUADRIC, 0, 0),
    "inverse_multiquadric": Kernel(radial.INVERSE_MULTIQUADRIC, -1, 0),
    "inverse_quadratic": Kernel(radial.INVERSE_QUADRATIC, -1, 0),
    "gaussian": Kernel(radial.GAUSSIAN, -1, 0),
}


@dataclass(frozen=True)
class Settings:
    """All that defines an interpolant besides its sites. A degree of -1 means that there is no tail."""

    kernel: Kernel
    degree: int
    epsilon: float
    smoothing: float
    # If distances run along a sphere, this is its diameter times epsilon. It is 0 for straight distances.
    diameter: float = 0.0

    @property
    def power(self) -> int:
        """The kernel's power, or 0 if a change of scale would change the interpolant.

        Rescaling adds a multiple of r² to a thin plate spline, which only a linear tail absorbs.
        """
        if self.kernel.code == radial.THIN_PLATE and self.degree < 1:
            return 0
        return self.kernel.power

    def monomials(self, columns: int) -> Monomials:
        return Monomials.plain(max(self.degree, 0), columns)

    def standardise(self, values: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The values brought within [-1, 1], with their offsets and scales. Only a tail can absorb an offset."""
        offsets = np.zeros(values.shape[1])
        if self.degree >= 0:
            offsets = values.max(axis=0) / 2 + values.min(axis=0) / 2
        scales = np.abs(values - offsets).max(axis=0)
        scales[scales == 0] = 1
        return np.ascontiguousarray((values - offsets) / scales), offsets, scales

    def variation(self, distances: FloatArray) -> FloatArray:
        """How much the kernel lets the surface vary over these distances, in the units of the smoothing."""
        scaled = np.minimum(self.epsilon * distances, radial.FARTHEST)
        if self.kernel.power:
            return scaled**self.kernel.power
        values = radial_values(self.kernel.code, np.zeros((1, 1)), 1.0, np.append(0.0, scaled)[:, None])[:, 0]
        return np.abs(values[0] - values[1:])

    def neighborhoods(self, sites: Sites, reach: Reach) -> NearestSites:
        """The rule that chooses each query's sites. ``reach`` is a number of nearest sites, or "auto"."""
        if isinstance(reach, int):
            return NearestSites(sites, reach)
        terms = len(self.monomials(sites.points.shape[1]).terms)
        return GroupedSites(sites, self.variation, self.smoothing, terms)


class Parts(NamedTuple):
    """Some predictions in parts. Each is the sum of ``kernel_values`` x ``coefficients``, plus the tail."""

    queries: IntArray  # The positions of these queries among all.
    sites: IntArray  # (queries, k)
    kernel_values: FloatArray  # (queries, k)
    coefficients: FloatArray  # (queries, k, outputs)
    tails: FloatArray  # (queries, outputs)
    # The rounding error that each query would have without regularisation, as a share of the values' range.
    rounding_errors: FloatArray


class LeftOut(NamedTuple):
    """Each site, or each row, as the others predict it."""

    values: FloatArray
    variances: FloatArray  # Those of the errors, if the kernel is a covariance and the smoothing a variance.
    leverages: FloatArray
    needs_refit: BoolArray  # The closed form cannot be trusted for these.


@dataclass(frozen=True)
class GlobalInterpolant:
    """The solution of one system over all the sites. It works in the coordinates (x - origin) / extent.

    If the tail has covariates, they follow the coordinates in each query's row.
    """

    settings: Settings
    points: FloatArray
    origin: FloatArray
    extent: float
    axes: FloatArray  # (columns, columns): the directions of the tail's coordinates.
    coefficients: FloatArray  # (sites, outputs)
    tail: FloatArray  # (terms, outputs)

    def predict(self, queries: FloatArray, n_jobs: int | None) -> FloatArray:
        """The predictions, of shape (queries, outputs)."""

        def predict_block(block: FloatArray) -> FloatArray:
            return self.kernel_values(block) @ self.coefficients + self.tail_terms(block) @ self.tail

        return map_blocks(predict_block, queries, len(self.points), n_jobs)

    def parts(self, queries: FloatArray) -> Iterator[Parts]:
        kernel_values = self.kernel_values(queries)
        yield Parts(
            queries=np.arange(len(queries)),
            sites=np.broadcast_to(np.arange(len(self.points)), kernel_values.shape),
            kernel_values=kernel_values,
            coefficients=np.broadcast_to(self.coefficients, (len(queries), *self.coefficients.shape)),
            tails=self.tail_terms(queries) @ self.tail,
            rounding_errors=np.zeros(len(queries)),
        )

    def kernel_values(self, queries: FloatArray) -> FloatArray:
        """The kernel between the queries and the sites, of shape (queries, sites)."""
        settings = self.settings
        factor, _ = working_scale(settings.power, settings.epsilon * self.extent)
        offsets = self._offsets(queries)
        return radial_values(settings.kernel.code, self._centers, factor, offsets, diameter=settings.diameter)

    def tail_terms(self, queries: FloatArray) -> FloatArray:
        """The monomials and then the covariates, of shape (queries, terms)."""
        monomials = self._monomials.expand(self._offsets(queries) @ self.axes.T)
        return np.hstack([monomials, queries[:, len(self.origin) :]])

    @cached_property
    def _centers(self) -> FloatArray:
        return self._offsets(self.points)

    @cached_property
    def _monomials(self) -> Monomials:
        return self.settings.monomials(len(self.origin))

    def _offsets(self, points: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            offsets = (points[:, : len(self.origin)] - self.origin) / self.extent
        return np.clip(offsets, -radial.FARTHEST, radial.FARTHEST)


class GlobalSystem:
    """The LU factors of [[K + smoothing, P], [P', 0]], and its solution for the sites' values.

    K holds the kernel between the sites. P holds the tail's monomials at the sites, and then any ``covariates``.
    The first of the ``regularisations`` that keeps the rounding error small is added to the diagonal, as a share of
    the largest kernel value.
    """

    def __init__(
        self,
        sites: Sites,
        settings: Settings,
        regularisations: tuple[float, ...] = REGULARISATIONS,
        covariates: FloatArray | None = None,
    ) -> None:
        self._sites, self._settings = sites, settings
        count = len(sites)
        self._origin = mean_and_spread(sites.points, np.ones(count))[0]
        self._centers = (sites.points - self._origin) / sites.extent
        self._axes, self._basis, self._mixing = self._supported_tail(covariates)
        self._values, self._offsets, self._scales = settings.standardise(sites.values)
        size = count + len(self._basis)
        self._factors = np.empty((size, size), order="F")
        right_side = np.vstack([self._values, np.zeros((len(self._basis), self._values.shape[1]))])
        for regularisation in regularisations:
            self.regularisation = regularisation
            self._assemble()
            self._factors, self._pivots, _ = lapack.dgetrf(self._factors, overwrite_a=True)
            self._solution = lapack.dgetrs(self._factors, self._pivots, right_side)[0]
            length = float(np.hypot.reduce(self._solution[:count], axis=None, initial=0))
            self.rounding_error = EPSILON * self._largest_kernel_value * length
            if self.rounding_error <= MOST_ROUNDING_ERROR:
                break

    def interpolant(self) -> GlobalInterpolant:
        sites = self._sites
        coefficients, tail = np.split(self._solution * self._scales, [len(sites)])
        tail = self._mixing.T @ tail
        tail[0] += self._offsets
        return GlobalInterpolant(
            self._settings, sites.points, self._origin, sites.extent, self._axes, coefficients, tail
        )

    def weigh(self, kernel_values: FloatArray, tail_terms: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Each site's weight in each query's prediction, and the share of the query's variance that they explain."""
        right_side = np.vstack([kernel_values.T, self._mixing @ tail_terms.T])
        # SciPy renumbers the pivots in place during the call, so threads cannot share them.
        solution = lapack.dgetrs(self._factors, self._pivots.copy(), right_side)[0]
        return solution[: len(self._sites)].T, np.einsum("sq,sq->q", solution, right_side)

    def restricted_likelihood(self) -> tuple[float, float, int]:
        """The log determinant, sum of squares and degrees of freedom of what the tail leaves of the first output."""
        count = len(self._sites)
        log_determinant = float(np.log(np.abs(self._factors.diagonal())).sum())
        squares = float(self._values[:, 0] @ self._solution[:count, 0] * self._scales[0] ** 2)
        return log_determinant, squares, count - len(self._basis)

    def leave_one_out(self) -> LeftOut:
        """Each site from the others, by Rippa's formula. This overwrites the factors, so it must be the last call."""
        count = len(self._sites)
        inverse = lapack.dgetri(self._factors, self._pivots, lwork=64 * len(self._factors), overwrite_lu=True)[0]
        diagonal = inverse.diagonal()[:count]
        del self._factors
        # A site that alone supports a term of the tail takes that term with it when it is left out.
        needs_refit = (np.square(self._basis).sum(axis=0) > 1 - 1e-6) | (diagonal == 0)
        is_accurate = np.abs(diagonal).max() * self._largest_kernel_value * EPSILON < 1e-3
        if not is_accurate:
            needs_refit[:] = True
        residuals = np.divide(self._solution[:count].T, diagonal, out=self._values.T.copy(), where=~needs_refit).T
        variances = np.divide(1, diagonal, out=np.full(count, np.inf), where=~needs_refit)
        values = self._sites.values - residuals * self._scales
        return LeftOut(values, variances, 1 - self._smoothing * diagonal, needs_refit)

    def _supported_tail(self, covariates: FloatArray | None) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The tail's axes, an orthonormal basis of its terms at the sites, and that basis as mixtures of the terms.

        Terms that the sites cannot support are dropped, such as the slope across a line on which they all lie.
        """
        count, columns = self._centers.shape
        degree = self._settings.degree
        axes = np.zeros((columns if degree > 0 else 0, columns))
        if degree > 0:
            coordinate_errors = 4 * EPSILON * np.abs(self._origin) / self._sites.extent
            find_axes(self._centers.T.copy(), coordinate_errors, axes)
        terms = self._settings.monomials(columns).expand(self._centers @ axes.T).T
        if covariates is not None:
            terms = np.vstack([terms, covariates.T])
        # The identity beside the terms records what Gram-Schmidt does to them.
        table = np.ascontiguousarray(np.hstack([terms, np.eye(len(terms))]))
        kept = orthonormalise(table, count) if degree >= 0 else 0
        return axes, table[:kept, :count], table[:kept, count:]

    def _assemble(self) -> None:
        """Write the matrix into the space of the factors."""
        sites, settings, matrix = self._sites, self._settings, self._factors
        count = len(sites)
        factor, smoothing_factor = working_scale(settings.power, settings.epsilon * sites.extent)
        largest = 0.0
        for block in blocks(count, 2**19 // count):
            values = radial_values(
                settings.kernel.code, self._centers[block], factor, self._centers, sites.n_jobs, settings.diameter
            )
            matrix[:count, block] = values
            largest = max(largest, values.max(), -values.min())
        self._largest_kernel_value = float(largest) or 1.0
        matrix[count:, :count] = self._basis
        matrix[:count, count:] = self._basis.T
        matrix[count:, count:] = 0.0
        self._smoothing = settings.smoothing * smoothing_factor * sites.noise_factors
        self._smoothing += self.regularisation * self._largest_kernel_value
        matrix[np.diag_indices(count)] += self._smoothing


def leave_rows_out_globally(survey: Survey, settings: Settings, covariates: FloatArray | None = None) -> LeftOut:
    """Each row from the others, by one system over all the sites. ``covariates`` has a row for each site."""
    by_site = GlobalSystem(survey.sites, settings, covariates=covariates).leave_one_out()
    if by_site.needs_refit.all():
        # The system is singular to working precision, although the values are too smooth to show it.
        by_site = GlobalSystem(survey.sites, settings, REGULARISATIONS[2:], covariates).leave_one_out()
    values, variances = by_site.values[survey.site_of_row], by_site.variances[survey.site_of_row]
    leverages, needs_refit = by_site.leverages[survey.site_of_row], by_site.needs_refit[survey.site_of_row]

    # A row that shares its site is one more term of a least-squares fit, with its share of the site's leverage.
    is_shared, rows = ~survey.is_alone, survey.rows
    fitted = values + leverages[:, None] * (survey.sites.values[survey.site_of_row] - values)
    remaining = np.maximum(1 - survey.shares * leverages, LEAST_REMAINING_SHARE)
    values[is_shared] = (rows.values - (rows.values - fitted) / remaining[:, None])[is_shared]
    variances[is_shared] = (settings.smoothing * rows.noise_factors / remaining)[is_shared]
    needs_refit |= is_shared & (remaining == LEAST_REMAINING_SHARE)
    return LeftOut(values, variances, survey.shares * leverages, needs_refit)


class LocalInterpolant:
    """A small system for each query, over its neighbours."""

    def __init__(self, settings: Settings, sites: Sites, reach: Reach) -> None:
        self.settings, self.sites, self.reach = settings, sites, reach
        self.neighborhoods = settings.neighborhoods(sites, reach)
        self._systems = _LocalSystems(settings, self.neighborhoods.candidates, self.neighborhoods.extra_noise)

    def predict(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The predictions, of shape (queries, outputs), and their rounding errors as in ``Parts``."""
        return self._totals(self.parts(queries), len(queries))

    def parts(self, queries: FloatArray) -> Iterator[Parts]:
        is_far = self.neighborhoods.is_far(queries)
        near, far = np.flatnonzero(~is_far), np.flatnonzero(is_far)
        for parts in self._systems.solve(queries[near], self.neighborhoods.around(queries[near])):
            yield parts._replace(queries=near[parts.queries])
        for block in blocks(len(far), _FAR_QUERIES_AT_ONCE):
            for parts in self._overview.parts(queries[far[block]]):
                yield parts._replace(queries=far[block], sites=self.neighborhoods.overview[parts.sites])

    def leave_sites_out(self, which: IntArray) -> tuple[FloatArray, FloatArray]:
        """The same as ``predict`` for some of the sites, each from the others."""
        parts = self._systems.solve(self.sites.points[which], self.neighborhoods.around_sites(which))
        return self._totals(parts, len(which))

    def leave_rows_out(self, survey: Survey) -> FloatArray:
        """Each row from the others, in the survey whose sites these are."""
        systems = _LocalSystems(self.settings, *self.neighborhoods.with_remainders(survey))
        parts = systems.solve(survey.rows.points, self.neighborhoods.around_rows(survey))
        return self._totals(parts, len(survey.rows))[0]

    @cached_property
    def _overview(self) -> GlobalInterpolant:
        groups = self.neighborhoods.overview_sites(self.settings.smoothing)
        return GlobalSystem(groups, replace(self.settings, smoothing=1.0)).interpolant()

    def _totals(self, every_part: Iterable[Parts], count: int) -> tuple[FloatArray, FloatArray]:
        totals, rounding_errors = np.empty((count, self.sites.values.shape[1])), np.empty(count)
        for parts in every_part:
            totals[parts.queries] = np.einsum("qk,qko->qo", parts.kernel_values, parts.coefficients) + parts.tails
            rounding_errors[parts.queries] = parts.rounding_errors
        return totals, rounding_errors


class _LocalSystems:
    """The candidates for neighbourhoods, in the form that the compiled solver takes."""

    def __init__(self, settings: Settings, candidates: Sites, extra_noise: FloatArray) -> None:
        values, self._offsets, self._scales = settings.standardise(candidates.values)
        points = np.require(candidates.points, np.float64, ["C", "W"])
        smoothing = settings.smoothing * candidates.noise_factors + extra_noise
        recipes = settings.monomials(points.shape[1]).recipes
        self._terms = len(recipes) + 1 if settings.degree >= 0 else 0
        kernel = settings.kernel.code, settings.power, settings.epsilon
        self._arguments = *kernel, points, values, smoothing, recipes, self._terms
        self._n_jobs = candidates.n_jobs

    def solve(self, queries: FloatArray, neighborhoods: Iterable[Neighbors]) -> Iterator[Parts]:
        for positions, candidates in neighborhoods:
            # With many outputs, the coefficients of all these queries would take too much memory.
            for block in blocks(len(positions), 2**21 // (candidates.shape[1] * len(self._scales))):
                yield self._solve_block(queries, positions[block], candidates[block])

    def _solve_block(self, queries: FloatArray, positions: IntArray, neighbors: IntArray) -> Parts:
        (count, k), outputs = neighbors.shape, len(self._scales)
        queries = np.require(queries[positions], np.float64, ["C", "W"])
        kernel_values, coefficients = np.empty((count, k)), np.empty((count, k, outputs))
        tails, rounding_errors = np.empty((count, outputs)), np.empty(count)

        def solve_rows(rows: slice) -> None:
            results = kernel_values[rows], coefficients[rows], tails[rows], rounding_errors[rows]
            solve_neighborhoods(*self._arguments, queries[rows], neighbors[rows], *results)

        cost = (k + self._terms + outputs + queries.shape[1] + 10) ** 3
        run(solve_rows, blocks(count, 10**8 // cost, self._n_jobs, smallest=4 * 10**6 // cost), self._n_jobs)
        coefficients *= self._scales
        tails = tails * self._scales + self._offsets
        return Parts(positions, neighbors, kernel_values, coefficients, tails, rounding_errors)
