"""Variograms: half the expected squared difference of two measurements, by the distance between them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin._compiled.rbf import radial
from nearkin.rbf.interpolation import Form, Kernel
from nearkin.rbf.units import radial_values

VARIOGRAMS = ("exponential", "spherical", "matern", "gaussian")
# Each kernel, and its argument at the range. The correlation there is exp(-3), or for the Gaussian, nearly that.
_KERNELS = {
    "exponential": (radial.EXPONENTIAL, 3.0),
    "spherical": (radial.SPHERICAL, 1.0),
    "gaussian": (radial.GAUSSIAN, 1.75),
}
MATERN_KERNELS = {
    0.5: _KERNELS["exponential"],
    1.5: (radial.MATERN_3_2, 4.749031386),
    2.5: (radial.MATERN_5_2, 5.924462620),
}
_DIAMETER = 2 * EARTH_RADIUS_KM
_LEAST_SILL = 1e-12  # Of the nugget, so that their ratio is finite.


@dataclass(frozen=True)
class Variogram:
    """nugget + partial_sill x (1 - correlation at distance / range).

    ``anisotropy`` is empty, or (ratio, angle), or with three columns (ratio, angle, ratio). ``range`` holds at that
    angle, in degrees from the first column towards the second. Across it, and along the third column, the range is
    shorter by those ratios. ``on_globe`` means that points come from ``place_on_globe``.
    """

    model: str
    nugget: float
    partial_sill: float
    range: float
    smoothness: float
    anisotropy: tuple[float, ...]
    on_globe: bool

    @property
    def scale(self) -> float:
        """The variance that the kernel's value of 1 stands for."""
        return max(self.partial_sill, _LEAST_SILL * self.nugget)

    def times(self, factor: float) -> "Variogram":
        return replace(self, nugget=factor * self.nugget, partial_sill=factor * self.partial_sill)

    def form(self, degree: int) -> Form:
        """The interpolant that kriging amounts to, in ``stretched`` coordinates."""
        code, reach = MATERN_KERNELS[self.smoothness] if self.model == "matern" else _KERNELS[self.model]
        epsilon, diameter = reach / self.range, 0.0
        if self.on_globe:
            diameter = _DIAMETER * epsilon
            # Along arcs, a smooth kernel is a covariance only if it dies out before the antipode. On chords it is one.
            if (
                code not in (radial.EXPONENTIAL, radial.SPHERICAL)
                and _correlations(code, [diameter * math.pi / 2]) > 1e-9
            ):
                diameter = 0.0
        return Form(Kernel(code, -1, 0), degree, epsilon, self.nugget / self.scale if self.scale else 1.0, diameter)

    def stretched(self, points: FloatArray, origin: FloatArray) -> FloatArray:
        """Coordinates in which the range is the same in every direction."""
        if not self.anisotropy:
            return points
        ratio, angle, *third = self.anisotropy
        cosine, sine, matrix = math.cos(math.radians(angle)), math.sin(math.radians(angle)), np.diag([1.0, 1.0, *third])
        matrix[:2, :2] = [[cosine, -sine * ratio], [sine, cosine * ratio]]
        # Unlike a matrix product, this rounds each row alike in any batch, so a query can meet a site exactly.
        return np.einsum("pc,cs->ps", points - origin, matrix)

    def distances(self, straight: FloatArray) -> FloatArray:
        """Straight distances as the user measures them: along the surface, on the globe."""
        return _DIAMETER * np.arcsin(np.minimum(straight / _DIAMETER, 1)) if self.on_globe else straight

    def __call__(self, distances: FloatArray) -> FloatArray:
        """The semivariance of two separate measurements, which is the nugget if they are at one place."""
        form = self.form(0)
        if self.on_globe and not form.diameter:
            distances = _DIAMETER * np.sin(np.minimum(distances / _DIAMETER, math.pi / 2))
        return self.nugget + self.partial_sill * (1 - _correlations(form.kernel.code, distances * form.epsilon))


def place_on_globe(degrees: FloatArray) -> FloatArray:
    """(latitude, longitude) as points in space, in kilometres from the Earth's centre."""
    latitude, longitude = np.radians(degrees[:, 0]), np.radians(degrees[:, 1] % 360)
    narrowing = np.where(np.abs(degrees[:, 0]) == 90, 0.0, np.cos(latitude))
    return EARTH_RADIUS_KM * np.column_stack(
        [narrowing * np.cos(longitude), narrowing * np.sin(longitude), np.sin(latitude)]
    )


def binned_semivariances(
    distances: FloatArray, differences: FloatArray, bins: int
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Matheron's estimate from pairs, up to half their greatest distance: each bin's mean distance, value and count."""
    near = distances <= max(distances.max() / 2, distances.min())
    distances, differences = distances[near], differences[near]
    which = np.minimum(distances / (distances.max() or 1.0) * bins, bins - 1).astype(np.intp)
    counts = np.bincount(which)
    lags, halves = (
        np.bincount(which, each)[counts > 0] / counts[counts > 0] for each in (distances, differences**2 / 2)
    )
    return lags, halves, counts[counts > 0]


def _correlations(code: int, arguments: FloatArray | list[float]) -> FloatArray:
    return radial_values(code, np.zeros((1, 1)), 1.0, np.reshape(arguments, (-1, 1))).reshape(np.shape(arguments))
