"""Variograms: half the expected squared difference of two measurements, by the distance between them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin._compiled.rbf import radial
from nearkin.rbf.interpolation import Kernel, Settings
from nearkin.rbf.units import radial_values

VARIOGRAMS = ("exponential", "spherical", "matern", "gaussian")
# Each model's kernel, and the kernel's argument at the range. The spherical correlation is 0 there, and the others are
# about exp(-3).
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
_EARTH_DIAMETER = 2 * EARTH_RADIUS_KM
# The partial sill counts as at least this share of the nugget, so that their ratio is finite.
_LEAST_SILL = 1e-12


@dataclass(frozen=True)
class Variogram:
    """nugget + partial_sill x (1 - correlation at distance / range).

    ``anisotropy`` is empty, or (ratio, angle), or with three columns (ratio, angle, ratio). ``range`` holds at that
    angle, in degrees from the first column towards the second. Across it, and along the third column, the range is
    shorter by those ratios.

    ``on_globe`` means that points come from ``place_on_globe``. The angle then runs from north towards east, as seen
    at the ``centre``, which is a (latitude, longitude).
    """

    model: str
    nugget: float
    partial_sill: float
    range: float
    smoothness: float
    anisotropy: tuple[float, ...]
    on_globe: bool
    centre: tuple[float, ...] = (0.0, 0.0)

    @property
    def scale(self) -> float:
        """The variance that the kernel's value of 1 stands for."""
        return max(self.partial_sill, _LEAST_SILL * self.nugget)

    def times(self, factor: float) -> "Variogram":
        return replace(self, nugget=factor * self.nugget, partial_sill=factor * self.partial_sill)

    def settings(self, degree: int) -> Settings:
        """The interpolant that kriging with a trend of this degree amounts to, in ``stretched`` coordinates."""
        code, at_range = MATERN_KERNELS[self.smoothness] if self.model == "matern" else _KERNELS[self.model]
        epsilon = at_range / self.range
        smoothing = self.nugget / self.scale if self.scale else 1.0
        diameter = 0.0
        if self.on_globe and not self.anisotropy:
            # Along arcs, a smooth kernel is a covariance only if it dies out before the antipode.
            # Otherwise distances are chords, on which it always is one.
            is_rough = code in (radial.EXPONENTIAL, radial.SPHERICAL)
            if is_rough or _correlations(code, np.array(epsilon * math.pi * EARTH_RADIUS_KM)) <= 1e-9:
                diameter = _EARTH_DIAMETER * epsilon
        return Settings(Kernel(code, -1, 0), degree, epsilon, smoothing, diameter)

    def stretched(self, points: FloatArray, origin: FloatArray) -> FloatArray:
        """Coordinates in which the range is the same in every direction."""
        if not self.anisotropy:
            return points
        ratio, angle, *third_ratio = self.anisotropy
        cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        matrix = np.diag([1.0, 1.0, 1.0] if self.on_globe else [1.0, 1.0, *third_ratio])
        matrix[:2, :2] = [[cosine, -sine * ratio], [sine, cosine * ratio]]
        if self.on_globe:
            matrix = self.compass @ matrix
        # Unlike a matrix product, this rounds each row alike in any batch, so a query can meet a site exactly.
        return np.einsum("pc,cs->ps", points - origin, matrix)

    @property
    def compass(self) -> FloatArray:
        """The directions north, east and up at the centre, as columns."""
        up = place_on_globe(np.array([self.centre]))[0] / EARTH_RADIUS_KM
        longitude = math.radians(self.centre[1])
        east = np.array([-math.sin(longitude), math.cos(longitude), 0.0])
        return np.column_stack([np.cross(up, east), east, up])

    def lags(self, straight: FloatArray) -> FloatArray:
        """Straight distances between stretched points as this variogram measures them."""
        return arc_lengths(straight) if self.on_globe and not self.anisotropy else straight

    def __call__(self, lags: FloatArray) -> FloatArray:
        """The semivariance of two separate measurements, which is the nugget if they are at one place."""
        settings = self.settings(0)
        if self.on_globe and not (self.anisotropy or settings.diameter):
            lags = _EARTH_DIAMETER * np.sin(np.minimum(lags / _EARTH_DIAMETER, math.pi / 2))
        return self.nugget + self.partial_sill * (1 - _correlations(settings.kernel.code, lags * settings.epsilon))


def place_on_globe(degrees: FloatArray) -> FloatArray:
    """(latitude, longitude) as points in space, in kilometres from the Earth's centre."""
    latitude, longitude = np.radians(degrees[:, 0]), np.radians(degrees[:, 1] % 360)
    # The cosine of 90° is not quite 0 in floating point, and all longitudes must meet at a pole.
    from_axis = np.where(np.abs(degrees[:, 0]) == 90, 0.0, np.cos(latitude))
    directions = np.column_stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), np.sin(latitude)])
    return EARTH_RADIUS_KM * directions


def centre_on_globe(points: FloatArray) -> tuple[float, float]:
    """The (latitude, longitude) above the mean of some points in space."""
    x, y, z = points.mean(axis=0).tolist()
    return math.degrees(math.atan2(z, math.hypot(x, y))), math.degrees(math.atan2(y, x))


def arc_lengths(chords: FloatArray) -> FloatArray:
    """Straight distances through the Earth as distances along its surface."""
    return _EARTH_DIAMETER * np.arcsin(np.minimum(chords / _EARTH_DIAMETER, 1))


def binned_semivariances(
    distances: FloatArray, differences: FloatArray, bins: int
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Matheron's estimate, from the distances and differences of pairs up to half the greatest distance.

    Returns the mean distance, the semivariance and the number of pairs in each bin that has any.
    """
    is_near = distances <= max(distances.max() / 2, distances.min())
    distances, differences = distances[is_near], differences[is_near]
    which = np.minimum(distances / (distances.max() or 1.0) * bins, bins - 1).astype(np.intp)
    counts = np.bincount(which)
    is_filled = counts > 0
    lags = np.bincount(which, distances)[is_filled] / counts[is_filled]
    semivariances = np.bincount(which, differences**2 / 2)[is_filled] / counts[is_filled]
    return lags, semivariances, counts[is_filled]


def _correlations(code: int, arguments: FloatArray) -> FloatArray:
    return radial_values(code, np.zeros((1, 1)), 1.0, np.reshape(arguments, (-1, 1))).reshape(np.shape(arguments))
