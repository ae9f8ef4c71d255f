"""Radial units: the value of each unit at each point, and the ways to place a network's centres."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.rbf.radial import FARTHEST, GAUSSIAN, SQUARE, WIDTH, apply_radial, bend_to_arcs, fill_squares
from nearkin.linear.solver import row_blocks
from nearkin.search.threads import blocks, run

_CACHED_VALUES = 2**16
_LLOYD_STEPS = 20
_EM_STEPS = 50


def radial_values(
    kernel: int,
    centers: FloatArray,
    factors: FloatArray | float,
    points: FloatArray,
    n_jobs: int | None = 1,
    diameter: float = 0.0,
) -> FloatArray:
    """The kernel at r² = factor x squared distance, of shape (points, centers), with contiguous columns.

    With a ``diameter``, in units of r, the points lie on such a sphere and r runs along it.
    """
    # The compiled loops take whole SIMD vectors of points.
    columns = np.zeros((points.shape[1], math.ceil(len(points) / WIDTH) * WIDTH))
    np.clip(points.T, -FARTHEST, FARTHEST, out=columns[:, : len(points)])
    values = np.empty((len(centers), columns.shape[1]))
    centers = np.require(centers, np.float64, ["C", "W"])
    each_factor = np.full(len(centers), factors, dtype=np.float64)

    def fill(units: slice) -> None:
        fill_squares(centers[units], each_factor[units], columns, values[units])
        if diameter:
            bend_to_arcs(diameter, values[units].reshape(-1))
        apply_radial(kernel, values[units].reshape(-1))

    run(fill, blocks(len(centers), max(16, 2 * _CACHED_VALUES // columns.shape[1])), n_jobs)
    return values[:, : len(points)].T


def map_blocks(
    work: Callable[[FloatArray], FloatArray], points: FloatArray, units: int, n_jobs: int | None
) -> FloatArray:
    """``work(points)`` on threads, in blocks whose values for this many units stay in cache."""
    size = max(_CACHED_VALUES // units // WIDTH, 4) * WIDTH
    return np.concatenate(run(work, [points[start : start + size] for start in range(0, len(points), size)], n_jobs))


def spacings(centers: FloatArray, neighbors: int) -> FloatArray:
    """Each centre's root mean square distance to the nearest centres that differ from it; 1 where there are none."""

    def measure(part: FloatArray) -> FloatArray:
        squares = radial_values(SQUARE, centers, 1.0, part)
        nearest = np.sort(np.where(squares > 0, squares, np.inf), axis=1)[:, :neighbors]
        is_found = np.isfinite(nearest)
        totals, counts = nearest.sum(axis=1, where=is_found), is_found.sum(axis=1)
        return np.sqrt(np.divide(totals, counts, out=np.ones(len(part)), where=counts > 0))

    return map_blocks(measure, centers, len(centers), 1)


@dataclass(frozen=True)
class GaussianUnits:
    """exp(-d² / 2 width²), where d is the distance to a centre once each column is divided by its scale."""

    centers: FloatArray
    widths: FloatArray
    scales: FloatArray
    normalize: bool

    def activations(self, points: FloatArray, n_jobs: int | None = 1) -> FloatArray:
        """Shape (points, units). Normalised activations sum to 1 at each point."""
        if not self.normalize:
            return self._values(GAUSSIAN, points, n_jobs)
        exponents = self._values(SQUARE, points, n_jobs).T
        # The nearest unit gets the exponent 0, so that a far point does not give 0 / 0.
        values = np.subtract(exponents, exponents.min(axis=0), order="C")
        apply_radial(GAUSSIAN, values.reshape(-1))
        values /= values.sum(axis=0)
        return values.T

    def distances(self, points: FloatArray) -> FloatArray:
        """Shape (points, units)."""
        return np.sqrt(2 * self._values(SQUARE, points, 1)) * self.widths

    def _values(self, kernel: int, points: FloatArray, n_jobs: int | None) -> FloatArray:
        origin, divisors, centers, factors = self._frame
        with np.errstate(over="ignore"):
            return radial_values(kernel, centers, factors, (points - origin) / divisors, n_jobs)

    @cached_property
    def _frame(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """The origin and divisors of coordinates in which squares cannot overflow, and the centres and factors there.

        The origin is the median centre, and the unit of length is the median width.
        """
        origin, unit = np.median(self.centers, axis=0), np.median(self.widths)
        divisors = self.scales * unit
        return origin, divisors, (self.centers - origin) / divisors, 0.5 * (unit / self.widths) ** 2


def scatter_uniformly(low: FloatArray, high: FloatArray, count: int, random: np.random.Generator) -> FloatArray:
    """A regular grid in the box where ``count`` is a whole power of its dimension, and a Halton sequence otherwise."""
    from scipy.stats import qmc

    varies = high > low
    shares, dimension = np.full((count, len(low)), 0.5), int(varies.sum())
    if dimension and count > 1:
        side = round(count ** (1 / dimension))
        if side**dimension == count:
            shares[:, varies] = np.indices((side,) * dimension).reshape(dimension, -1).T / (side - 1)
        else:
            shares[:, varies] = qmc.Halton(dimension, rng=random).random(count)
    return np.clip(low + shares * (high - low), low, high)


def k_means(points: FloatArray, weights: FloatArray, count: int, random: np.random.Generator) -> FloatArray:
    """Cluster means. More steps than these would move them a little, and improve the network no further."""
    from sklearn.cluster import KMeans

    # On several threads the order of sums varies from run to run, and OpenMP does not survive a fork.
    with threadpool_limits(1, user_api="openmp"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Means that coincide only share a coefficient.
        model = KMeans(count, n_init=1, max_iter=_LLOYD_STEPS, random_state=random.integers(2**31))
        return model.fit(points, sample_weight=weights).cluster_centers_


def gaussian_mixture(
    points: FloatArray, weights: FloatArray, means: FloatArray, n_jobs: int | None
) -> tuple[FloatArray, FloatArray]:
    """EM for a mixture of spherical Gaussians, from the given means: its means and standard deviations."""
    dimension = max(1, int(np.count_nonzero(np.ptp(points, axis=0))))
    weights = weights / weights.mean()
    shares = np.ones(len(means))
    variances = np.full(len(means), np.median(spacings(means, 1)) ** 2 / (16 * dimension))
    least_variance, previous_likelihood = variances[0] * 1e-6, -np.inf
    for _ in range(_EM_STEPS):
        masses, squares, sums, likelihood = np.zeros(len(means)), np.zeros(len(means)), np.zeros(means.shape), 0.0
        for rows in row_blocks(len(points), len(means)):
            squared_distances = radial_values(SQUARE, means, 1.0, points[rows], n_jobs)
            log_densities = np.log(shares) - dimension / 2 * np.log(variances) - squared_distances / (2 * variances)
            peaks = log_densities.max(axis=1)
            responsibilities = np.exp(np.maximum(log_densities - peaks[:, None], -200))
            totals = responsibilities.sum(axis=1)
            responsibilities *= (weights[rows] / totals)[:, None]
            likelihood += weights[rows] @ (peaks + np.log(totals)) / len(points)
            masses += responsibilities.sum(axis=0)
            squares += np.einsum("iu,iu->u", responsibilities, squared_distances)
            sums += responsibilities.T @ points[rows]
        new_means = sums / masses[:, None]
        squares = np.maximum(squares - masses * np.square(new_means - means).sum(axis=1), 0) / dimension
        # One imagined row of typical variance keeps a component from collapsing onto a single point.
        typical = max(float(np.median(squares / masses)), squares.sum() / masses.sum() / 100, least_variance)
        means, variances, shares = new_means, (squares + typical) / (masses + 1), masses / masses.sum()
        if abs(likelihood - previous_likelihood) < 1e-3:
            break
        previous_likelihood = likelihood
    return means, np.sqrt(variances)


def select_forward(gram: FloatArray, candidates: int, count: int, alpha: float) -> tuple[IntArray, FloatArray]:
    """Orthogonal least squares: add the candidate that most lowers the ridge's objective, ``count`` times.

    ``gram`` holds the centred products of the candidates' activations and then the targets. Returns the chosen
    candidates in order, and the objective after each.
    """
    # These two describe what is left of each candidate once the chosen ones are projected out.
    squared_lengths = gram.diagonal()[:candidates] + alpha
    moments = gram[:candidates, candidates:].copy()
    projections, chosen, gains = np.zeros((count, candidates)), np.zeros(count, dtype=np.intp), np.zeros(count)
    for step in range(count):
        squared_lengths = np.maximum(squared_lengths, alpha)
        possible_gains = np.square(moments).sum(axis=1) / squared_lengths
        possible_gains[chosen[:step]] = -1
        best = chosen[step] = possible_gains.argmax()
        gains[step], length = possible_gains[best], np.sqrt(squared_lengths[best])
        projections[step] = (gram[best, :candidates] - projections[:step, best] @ projections[:step]) / length
        projections[step, chosen[: step + 1]] = 0
        moments -= np.outer(projections[step], moments[best] / length)
        squared_lengths -= projections[step] ** 2
    return chosen, gram.diagonal()[candidates:].sum() - np.cumsum(gains)
