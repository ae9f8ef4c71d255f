"""RBF interpolation: a unit at every site plus a polynomial tail, over all the sites or over each query's nearest."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.rbf import radial
from nearkin._compiled.rbf.interpolation import (
    EPSILON,
    MOST_NOISE,
    NUGGETS,
    find_axes,
    orthonormalise,
    solve_neighborhoods,
    working_scale,
)
from nearkin.linear.monomials import Monomials
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.sites import LEAST_REST, Sites, Survey
from nearkin.rbf.units import map_blocks, radial_values
from nearkin.search.threads import blocks, run


class Kernel(NamedTuple):
    code: int
    least_degree: int  # Of the tail that makes the system solvable for any sites.
    power: int  # The kernel scales as r**power; 0 if its shape depends on epsilon.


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
class Form:
    """The settings of an interpolant. Degree -1 means no tail."""

    kernel: Kernel
    degree: int
    epsilon: float
    smoothing: float
    diameter: float = 0.0  # Times epsilon, of a sphere along which distances run; 0 for straight ones.

    @property
    def power(self) -> int:
        """Rescaling adds a multiple of r² to a thin plate spline, which only a linear tail absorbs."""
        return 0 if self.kernel.code == radial.THIN_PLATE and self.degree < 1 else self.kernel.power

    def monomials(self, columns: int) -> Monomials:
        return Monomials.plain(max(self.degree, 0), columns)

    def standardise(self, values: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Values within [-1, 1], and their offsets and scales. Only a tail can absorb an offset."""
        offsets = (values.max(axis=0) / 2 + values.min(axis=0) / 2) * (self.degree >= 0)
        scales = np.abs(values - offsets).max(axis=0)
        scales[scales == 0] = 1
        return np.ascontiguousarray((values - offsets) / scales), offsets, scales


class Parts(NamedTuple):
    """A prediction is the sum over ``sites`` of ``units`` x ``coefficients``, plus the tail."""

    sites: IntArray  # (queries, k)
    distances: FloatArray  # (queries, k)
    units: FloatArray  # (queries, k)
    coefficients: FloatArray  # (queries, k, outputs)
    tails: FloatArray  # (queries, outputs)
    noises: FloatArray  # (queries,): the rounding error without regularisation, as a share of the values' range.

    def total(self) -> FloatArray:
        return np.einsum("qk,qko->qo", self.units, self.coefficients) + self.tails


class LeftOut(NamedTuple):
    """Each site, or each row, as the others predict it."""

    values: FloatArray
    variances: FloatArray  # Of the errors, if the kernel is a covariance and the smoothing a variance.
    leverages: FloatArray
    unsure: BoolArray  # Where only a refit can tell.


@dataclass(frozen=True)
class GlobalInterpolant:
    """One system over all the sites. It works in coordinates (x - origin) / extent.

    If the tail has covariates, they follow the coordinates in each query's row.
    """

    form: Form
    points: FloatArray
    origin: FloatArray
    extent: float
    axes: FloatArray  # (columns, columns): the tail's coordinates.
    coefficients: FloatArray  # (sites, outputs)
    tail: FloatArray  # (terms, outputs)

    def predict(self, queries: FloatArray, n_jobs: int | None) -> FloatArray:
        """Shape (queries, outputs)."""
        return map_blocks(
            lambda part: self.units(part) @ self.coefficients + self.terms(part) @ self.tail,
            queries,
            len(self.points),
            n_jobs,
        )

    def parts(self, queries: FloatArray) -> Parts:
        units = self.units(queries)
        sites = np.broadcast_to(np.arange(len(self.points)), units.shape)
        coefficients = np.broadcast_to(self.coefficients, (len(queries), *self.coefficients.shape))
        distances = np.sqrt(radial_values(radial.SQUARE, self._centers, 1.0, self._offsets(queries))) * self.extent
        return Parts(sites, distances, units, coefficients, self.terms(queries) @ self.tail, np.zeros(len(queries)))

    def units(self, queries: FloatArray) -> FloatArray:
        """Shape (queries, sites)."""
        form = self.form
        factor = working_scale(form.power, form.epsilon * self.extent)[0]
        return radial_values(form.kernel.code, self._centers, factor, self._offsets(queries), diameter=form.diameter)

    def terms(self, queries: FloatArray) -> FloatArray:
        """The tail's terms, of shape (queries, terms)."""
        return np.hstack([self._monomials.expand(self._offsets(queries) @ self.axes.T), queries[:, len(self.origin) :]])

    @cached_property
    def _centers(self) -> FloatArray:
        return self._offsets(self.points)

    @cached_property
    def _monomials(self) -> Monomials:
        return self.form.monomials(len(self.origin))

    def _offsets(self, points: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            return np.clip(
                (points[:, : len(self.origin)] - self.origin) / self.extent, -radial.FARTHEST, radial.FARTHEST
            )


class GlobalSystem:
    """The factors of [[K + smoothing, P], [P', 0]], with the least nugget that keeps rounding errors small.

    P holds the tail's monomials at the sites, and then any ``covariates``, of shape (sites, any).
    """

    def __init__(
        self, sites: Sites, form: Form, nuggets: tuple[float, ...] = NUGGETS, covariates: FloatArray | None = None
    ) -> None:
        self._sites, self._form, count = sites, form, len(sites)
        self._origin = mean_and_spread(sites.points, np.ones(count))[0]
        self._centers = (sites.points - self._origin) / sites.extent
        self._axes, self._basis, self._mixing = self._supported_tail(covariates)
        self._values, self._offsets, self._scales = form.standardise(sites.values)
        self._factors = np.empty((count + len(self._basis),) * 2, order="F")
        right = np.vstack([self._values, np.zeros((len(self._basis), self._values.shape[1]))])
        for self.nugget in nuggets:
            self._assemble()
            self._factors, self._pivots, _ = lapack.dgetrf(self._factors, overwrite_a=True)
            self._solution = lapack.dgetrs(self._factors, self._pivots, right)[0]
            self.noise = EPSILON * self._largest * float(np.hypot.reduce(self._solution[:count], axis=None, initial=0))
            if self.noise <= MOST_NOISE:
                break

    def interpolant(self) -> GlobalInterpolant:
        coefficients, tail = np.split(self._solution * self._scales, [len(self._sites)])
        tail = self._mixing.T @ tail
        tail[0] += self._offsets
        sites = self._sites
        return GlobalInterpolant(self._form, sites.points, self._origin, sites.extent, self._axes, coefficients, tail)

    def weigh(self, units: FloatArray, terms: FloatArray) -> tuple[FloatArray, FloatArray]:
        """For queries with these units and terms, each site's weight, and the share of K(0) that they explain."""
        right = np.vstack([units.T, self._mixing @ terms.T])
        # SciPy renumbers the pivots in place during the call, so threads cannot share them.
        solution = lapack.dgetrs(self._factors, self._pivots.copy(), right)[0]
        return solution[: len(self._sites)].T, np.einsum("sq,sq->q", solution, right)

    def restricted_likelihood(self) -> tuple[float, float, int]:
        """The log determinant, sum of squares and degrees of freedom of what the tail leaves of the first output."""
        count = len(self._sites)
        squares = float(self._values[:, 0] @ self._solution[:count, 0] * self._scales[0] ** 2)
        return float(np.log(np.abs(self._factors.diagonal())).sum()), squares, count - len(self._basis)

    def leave_one_out(self) -> LeftOut:
        """By Rippa's formula. This uses up the factors."""
        count, work = len(self._sites), 64 * len(self._factors)
        diagonal = lapack.dgetri(self._factors, self._pivots, lwork=work, overwrite_lu=True)[0].diagonal()[:count]
        del self._factors
        # A site that alone supports a term of the tail takes that term with it.
        unsure = (np.square(self._basis).sum(axis=0) > 1 - 1e-6) | (diagonal == 0)
        unsure |= not np.abs(diagonal).max() * self._largest * EPSILON < 1e-3
        residuals = np.divide(self._solution[:count].T, diagonal, out=self._values.T.copy(), where=~unsure).T
        variances = np.divide(1, diagonal, out=np.full(count, np.inf), where=~unsure)
        return LeftOut(self._sites.values - residuals * self._scales, variances, 1 - self._smoothing * diagonal, unsure)

    def _supported_tail(self, covariates: FloatArray | None) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The tail's axes, its orthonormal terms at the sites, and those terms as mixtures of the monomials."""
        (count, columns), degree = self._centers.shape, self._form.degree
        axes = np.zeros((columns if degree > 0 else 0, columns))
        if degree > 0:
            find_axes(self._centers.T.copy(), 4 * EPSILON * np.abs(self._origin) / self._sites.extent, axes)
        terms = self._form.monomials(columns).expand(self._centers @ axes.T).T
        if covariates is not None:
            terms = np.vstack([terms, covariates.T])
        table = np.ascontiguousarray(np.hstack([terms, np.eye(len(terms))]))
        kept = orthonormalise(table, count) if degree >= 0 else 0
        return axes, table[:kept, :count], table[:kept, count:]

    def _assemble(self) -> None:
        count, form, matrix = len(self._sites), self._form, self._factors
        factor, smoothing_factor = working_scale(form.power, form.epsilon * self._sites.extent)
        self._largest = 0.0
        for units in blocks(count, 2**19 // count):
            values = radial_values(
                form.kernel.code, self._centers[units], factor, self._centers, self._sites.n_jobs, form.diameter
            )
            matrix[:count, units], self._largest = values, max(self._largest, values.max(), -values.min())
        self._largest = float(self._largest) or 1.0
        matrix[count:, :count], matrix[:count, count:], matrix[count:, count:] = self._basis, self._basis.T, 0.0
        self._smoothing = form.smoothing * smoothing_factor * self._sites.slacks + self.nugget * self._largest
        matrix[np.diag_indices(count)] += self._smoothing


@dataclass(frozen=True)
class LocalInterpolant:
    """A system of the ``k`` nearest sites for each query."""

    form: Form
    sites: Sites
    k: int

    def evaluate(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Predictions of shape (queries, outputs), and their ``Parts.noises``."""
        largest = 2**21 // (self.k * self.sites.values.shape[1])
        each = (self.parts(queries[rows]) for rows in blocks(len(queries), largest))
        totals, noises = zip(*((parts.total(), parts.noises) for parts in each), strict=True)
        return np.concatenate(totals), np.concatenate(noises)

    def parts(self, queries: FloatArray) -> Parts:
        return self.solve(queries, *self.sites.nearest(queries, self.k))

    def leave_one_out(self, which: IntArray) -> tuple[FloatArray, FloatArray]:
        """These sites' values as the nearest others predict them, and the ``Parts.noises``."""
        points = self.sites.points[which]
        distances, neighbors = self.sites.nearest(points, self.k + 1)
        parts = self.solve(points, distances[:, 1:], neighbors[:, 1:].copy())
        return parts.total(), parts.noises

    @cached_property
    def _prepared(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, IntArray]:
        recipes = self.form.monomials(self.sites.points.shape[1]).recipes
        return *self.form.standardise(self.sites.values), self.form.smoothing * self.sites.slacks, recipes

    def solve(self, queries: FloatArray, distances: FloatArray, neighbors: IntArray) -> Parts:
        """From these sites for each query, of shape (queries, any)."""
        form, (values, offsets, scales, smoothing, recipes) = self.form, self._prepared
        (count, k), outputs, terms = neighbors.shape, values.shape[1], len(recipes) + (form.degree >= 0)
        points, queries = (np.require(each, np.float64, ["C", "W"]) for each in (self.sites.points, queries))
        model = form.kernel.code, form.power, form.epsilon, points, values, smoothing, recipes, terms
        results = units, coefficients, tails, noises = tuple(
            np.empty((count, *shape)) for shape in ((k,), (k, outputs), (outputs,), ())
        )
        cost = (k + terms + outputs + points.shape[1] + 10) ** 3
        tasks = blocks(count, 10**8 // cost, self.sites.n_jobs, smallest=4 * 10**6 // cost)
        run(
            lambda rows: solve_neighborhoods(*model, queries[rows], neighbors[rows], *(out[rows] for out in results)),
            tasks,
            self.sites.n_jobs,
        )
        coefficients *= scales
        return Parts(neighbors, distances, units, coefficients, tails * scales + offsets, noises)


def leave_rows_out_globally(survey: Survey, form: Form, covariates: FloatArray | None = None) -> LeftOut:
    """Each row from one system over all the sites, whose ``covariates`` these are."""
    apart = GlobalSystem(survey.sites, form, covariates=covariates).leave_one_out()
    if apart.unsure.all():  # Singular to working precision, though the values are too smooth to show it.
        apart = GlobalSystem(survey.sites, form, NUGGETS[2:], covariates).leave_one_out()
    values, variances, leverages, unsure = (each[survey.groups] for each in apart)
    # A row that shares its site is one more term of a least-squares fit, with its share of the site's leverage.
    fitted = values + leverages[:, None] * (survey.sites.values[survey.groups] - values)
    rest = np.maximum(1 - survey.shares * leverages, LEAST_REST)
    shared = survey.rows.values - (survey.rows.values - fitted) / rest[:, None]
    return LeftOut(
        np.where(survey.alone[:, None], values, shared),
        np.where(survey.alone, variances, form.smoothing * survey.rows.slacks / rest),
        survey.shares * leverages,
        unsure | (~survey.alone & (rest == LEAST_REST)),
    )
