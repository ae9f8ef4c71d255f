"""Radial units: the value of each unit at each point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nearkin._arrays import FloatArray
from nearkin._compiled.rbf.radial import FARTHEST, GAUSSIAN, SQUARE, WIDTH, apply_radial, bend_to_arcs, fill_squares
from nearkin.search.threads import blocks, run

_CACHED_VALUES = 2**16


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
    columns = np.zeros((points.shape[1], len(points) + -len(points) % WIDTH))
    np.clip(points.T, -FARTHEST, FARTHEST, out=columns[:, : len(points)])
    values = np.empty((len(centers), columns.shape[1]))
    centers, each_factor = np.require(centers, np.float64, ["C", "W"]), np.full(len(centers), factors, dtype=np.float64)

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
        found = np.isfinite(nearest).sum(axis=1)
        return np.sqrt(np.where(found, nearest.sum(axis=1, where=np.isfinite(nearest)), 1.0) / np.maximum(found, 1))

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
        values = np.subtract(exponents, exponents.min(axis=0), order="C")  # So that a far point does not give 0 / 0.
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
        """Coordinates from the middle of the centres, in about one width, where squares cannot overflow."""
        origin, unit = np.median(self.centers, axis=0), np.median(self.widths)
        divisors = self.scales * unit
        return origin, divisors, (self.centers - origin) / divisors, 0.5 * (unit / self.widths) ** 2
