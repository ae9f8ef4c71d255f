"""Map a metric onto a plain norm that the scan and the tree can compute, and bound the error of doing so.

A row x becomes the vector ``(lift(x) - centre) * scale``. The *lift* is whatever the metric needs first: under the
cosine it makes unit vectors, and on the globe it makes points in three dimensions.

Let D be the norm of the difference of two vectors as they are stored, and let T be the rows' float64 distance in the
vectors' units. Each vector is off by a relative error, and ``|x| <= |q| + T``. So
``|D - T| <= relative_error * (2 |q| + T) + absolute_error``. A *loose* embedding bounds only ``D - T``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.distance import EARTH_RADIUS_KM, TOO_FAR, largest_bits
from nearkin._compiled.search.panels import ABSOLUTES, LARGEST, SQUARES, pack_panels, unit_rows
from nearkin.search.metric import Metric, formula_of, near_one, read_only
from nearkin.search.screen import Margin
from nearkin.search.threads import blocks, run

# The rows' coordinates are scaled to at most two to this power.
TOP_EXPONENT = 30
# With this many columns or more, the rounding of a float32 sum would leave no useful margin.
MOST_COLUMNS = 2**19

_EPSILON = 2.0**-52
# A longer query is not screened, so that no square overflows.
_LONGEST_IN_FLOAT32 = 2.0**52
_LONGEST_IN_FLOAT64 = 2.0**480
_CELLS_PER_TASK = 2**19


@dataclass(frozen=True)
class _Recipe:
    """What one metric contributes to its embedding."""

    norm: int = SQUARES
    # This turns the metric's distances into lengths between lifted rows.
    length_of: Callable[[FloatArray], FloatArray] = np.asarray
    lift: Callable[[AnyArray], FloatArray] | None = None
    # This is given only if queries are not lifted as the rows are.
    lift_queries: Callable[[AnyArray], FloatArray] | None = None
    # This bounds the lifted coordinates, given a bound on the plain ones.
    extent: Callable[[float], float] = float
    column_factors: FloatArray | float = 1.0
    # Under the norm, a difference may be this many times as long as under the metric.
    widening: float = 1.0
    relative_error: float = 0.0
    absolute_error: float = 0.0
    loose: bool = False
    is_centred: bool = False
    # If this is set, the last lifted coordinate is 1 for a row that has no direction.
    marks_zero_rows: bool = False


class Embedding:
    """The vectors that stand for the rows of one data set under one metric."""

    def __init__(self, points: AnyArray, recipe: _Recipe, n_jobs: int | None) -> None:
        self._recipe = recipe
        self.norm = recipe.norm
        self.loose = recipe.loose
        self.is_lifted = recipe.lift is not None
        self.centre = _median(self.lift(_sample(points)))
        if recipe.is_centred:
            self.centre[:] = 0
        self.width = len(self.centre)
        self.largest_cell = largest_magnitude(points, n_jobs)
        extent = min(recipe.extent(self.largest_cell), 1e308)
        self._unit = 2.0 ** min(TOP_EXPONENT - 1 - math.frexp(extent)[1], 1000)
        self.scale = np.full(self.width, self._unit) * recipe.column_factors
        # These are the errors of the vectors and of the float64 distance, before any rounding to a narrower type.
        self._relative_error = recipe.relative_error + (self.width + 8) * _EPSILON
        self._absolute_error = (recipe.absolute_error + 2.0**-1070) * self._unit

    def lift(self, points: AnyArray) -> AnyArray:
        """Return the rows' coordinates before centring and scaling."""
        return points if self._recipe.lift is None else self._recipe.lift(points)

    def lift_queries(self, queries: AnyArray) -> AnyArray:
        """As ``lift``. A query with no direction becomes NaN, since it is as far from rows with none as from others."""
        lifted = (self._recipe.lift_queries or self.lift)(queries)
        if self._recipe.marks_zero_rows:
            lifted[lifted[:, -1] == 1] = np.nan
        return lifted

    def vectors(self, points: AnyArray) -> FloatArray:
        """Return a new float64 array of the rows' vectors."""
        return self._centred_and_scaled(self.lift(points))

    def queries(self, queries: AnyArray, dtype: Any, longest: float | None = None) -> tuple[FloatArray, FloatArray]:
        """Return the queries' vectors and norms. A query that cannot be screened gets zeros and an infinite norm."""
        vectors = self._centred_and_scaled(self.lift_queries(queries))
        norms = self.norms(vectors)
        longest = longest or (_LONGEST_IN_FLOAT64 if dtype == np.float64 else _LONGEST_IN_FLOAT32)
        is_long_or_nan = ~(norms < longest)
        if is_long_or_nan.any():
            vectors[is_long_or_nan] = 0
            norms[is_long_or_nan] = np.inf
        return vectors.astype(dtype, copy=False), norms

    def norms(self, vectors: FloatArray) -> FloatArray:
        if self.norm == SQUARES:
            return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
        if self.norm == ABSOLUTES:
            return np.einsum("ij->i", np.abs(vectors), dtype=np.float64)
        return np.abs(vectors).max(axis=1).astype(np.float64)

    def underflows_float32(self, points: AnyArray) -> bool:
        """Tell whether an outlier, such as a fill value, makes typical rows so small that their squares vanish."""
        typical_size = np.median(np.abs(self.vectors(_sample(points))).max(axis=1))
        return bool(0 < typical_size < 2.0**-45)

    def pack(self, points: AnyArray, rows: IntArray, lanes: int, dtype: Any, n_jobs: int | None) -> FloatArray:
        """Lay the vectors of ``rows`` out in an aligned array of shape (panels, width, lanes). Row -1 pads."""
        panels = aligned_empty((len(rows) // lanes, self.width, lanes), dtype)

        def fill(span: slice, source: AnyArray, wanted: IntArray) -> None:
            pack_panels(source, wanted, self.centre, self.scale, panels[span])

        self.for_panels(fill, points, rows, lanes, n_jobs)
        return panels

    def for_panels(
        self, fill: Callable[..., Any], points: AnyArray, rows: IntArray, lanes: int, n_jobs: int | None
    ) -> list[Any]:
        """Call ``fill`` on threads, with a span of the panels, some lifted points, and the span's rows among those."""

        def task(span: slice) -> Any:
            source, wanted = points, rows[span.start * lanes : span.stop * lanes]
            if self.is_lifted:
                source = self.lift(points[wanted])
                wanted = np.where(wanted < 0, -1, np.arange(len(wanted))).astype(rows.dtype)
            return fill(span, read_only(source), wanted)

        per_task = max(1, _CELLS_PER_TASK // (lanes * self.width))
        return run(task, blocks(len(rows) // lanes, per_task, n_jobs, per_task // 4), n_jobs)

    def embedded_distances(self, distances: FloatArray) -> FloatArray:
        """Convert the metric's distances to the vectors' units."""
        return np.where(distances < TOO_FAR, self._recipe.length_of(distances) * self._unit, np.inf)

    def scores(self, distances: FloatArray) -> FloatArray:
        """Return T for each distance, or T squared under the Euclidean norm."""
        lengths = self.embedded_distances(distances) * self._recipe.widening
        return lengths * lengths if self.norm == SQUARES else lengths

    def margin(self, norms: FloatArray, dtype: Any, moved: FloatArray | None = None, sums: bool = True) -> Margin:
        """Return the margin for vectors that are rounded to ``dtype``, and then ``moved`` by at most so much per pair.

        With ``sums``, it also covers a screen that sums their differences in ``dtype``.
        """
        epsilon, tiny = _precision(dtype)
        rounding = (self.width + 8 if sums else 8) * epsilon
        underflow = self.width * tiny * 4
        error = epsilon + self._relative_error
        gap = 2 * error * norms + (self._absolute_error + underflow)
        if moved is not None:
            gap = gap + moved
        if self.norm != SQUARES:
            return Margin(np.zeros(len(norms)), 1.01 * gap, 2 * error + rounding)
        # Here |D² - T²| <= 2 T gap + gap², and 2 T gap <= share T² + gap² / share for any share.
        share = math.sqrt(epsilon) if moved is None else 2.0**-10
        return Margin(np.zeros(len(norms)), gap * gap * (1.1 / share) + underflow, 1.1 * share + 4 * error + rounding)

    def far_error(self, norms: FloatArray, longest_row: float, dtype: Any) -> FloatArray:
        """Bound the error of the scores of float64 queries against rows that are rounded to ``dtype``.

        Seen from afar, all rows have nearly the same score, and a margin relative to it would let them all through.
        This one grows with the rows' spread instead, until float64 itself cannot tell the rows apart.
        """
        epsilon, tiny = _precision(dtype)
        farthest = norms + longest_row
        underflow = self.width * tiny * 4
        gap = 4 * self._relative_error * farthest + (epsilon * longest_row + self._absolute_error + underflow)
        return gap * (2 * farthest + gap) + underflow if self.norm == SQUARES else gap

    def _centred_and_scaled(self, lifted: AnyArray) -> FloatArray:
        vectors = np.subtract(lifted, self.centre, dtype=np.float64)
        vectors *= self.scale
        return vectors


def embed(points: AnyArray, metric: Metric, n_jobs: int | None = None) -> Embedding | None:
    """Make the embedding of dense points, or return ``None`` if the metric has none."""
    if formula_of(metric) is None or points.shape[1] >= MOST_COLUMNS:
        return None
    recipe = _recipe_for(metric, points)
    return None if recipe is None else Embedding(points, recipe, n_jobs)


def largest_magnitude(values: AnyArray, n_jobs: int | None = None) -> float:
    """Find the largest absolute value, which is NaN if any value is."""

    def largest_in(span: slice) -> float:
        if values.dtype.kind != "f":
            return max(-float(values[span].min()), float(values[span].max()))
        # Without their sign, the bits of floats are in the order of their sizes. Integers are quicker to compare.
        words = read_only(np.ascontiguousarray(values[span]).reshape(-1).view(f"i{values.itemsize}"))
        bits = largest_bits(words, np.iinfo(words.dtype).max)
        return float(words.dtype.type(bits).view(values.dtype))

    return float(np.max(run(largest_in, blocks(len(values), 2**20 * len(values) // values.size), n_jobs)))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> AnyArray:
    """Allocate an uninitialised array that starts on a cache line."""
    size, itemsize = math.prod(shape), np.dtype(dtype).itemsize
    raw = np.empty(size + 64 // itemsize, dtype)
    first = -raw.ctypes.data % 64 // itemsize
    return raw[first : first + size].reshape(shape)


def _precision(dtype: Any) -> tuple[float, float]:
    """Return the spacing of floats at 1, and the least float that keeps all its digits."""
    return (_EPSILON, 2.0**-1022) if dtype == np.float64 else (2.0**-23, 2.0**-126)


def _sample(points: AnyArray) -> AnyArray:
    size = min(127, 15 + 2**17 // points.shape[1])
    return points[:: math.ceil(len(points) / size)]


def _median(sample: AnyArray) -> FloatArray:
    """Find a centre that keeps most rows near the origin, where floats are finest. It is clipped against overflow."""
    middle = len(sample) // 2
    return np.clip(np.partition(sample, middle, axis=0)[middle].astype(np.float64), -(2.0**960), 2.0**960)


def _recipe_for(metric: Metric, points: AnyArray) -> _Recipe | None:
    if metric.name in ("minkowski", "sqeuclidean"):
        return _for_minkowski(metric, points.shape[1])
    if metric.name in ("cosine", "correlation"):
        return _Recipe(
            length_of=lambda distances: np.sqrt(2 * distances),
            lift=lambda rows: _directions(rows, centred=metric.name == "correlation"),
            extent=lambda _: 1.0,
            marks_zero_rows=True,
            absolute_error=math.sqrt(8 * (points.shape[1] + 8) * _EPSILON),
        )
    if metric.name in ("haversine", "great_circle"):
        return _for_globe(metric, points)
    if metric.name == "inner_product":
        return _for_products(points)
    if metric.inverse_covariance is not None:
        return _for_mahalanobis(metric.inverse_covariance, points)
    return None


def _for_minkowski(metric: Metric, width: int) -> _Recipe | None:
    """Screen any p by the nearest of the norms r = 1, 2 and infinity: ``|g|_r <= width^max(0, 1/r - 1/p) |g|_p``."""
    p = metric.p
    if p < 1e-6:
        return None
    if p < 1.4:
        norm, r = ABSOLUTES, 1.0
    elif p < 6:
        norm, r = SQUARES, 2.0
    else:
        norm, r = LARGEST, math.inf
    unit = 1.0
    factors: FloatArray | float = 1.0
    if metric.weights is not None:
        with np.errstate(all="ignore"):
            roots = metric.weights if p == math.inf else metric.weights ** (1 / p)
        if not 1e-100 < roots.max() < 1e100:
            return None
        factors, unit = roots / roots.max(), 1 / roots.max()
    if metric.name == "sqeuclidean":
        return _Recipe(
            length_of=lambda distances: np.sqrt(distances) * unit,
            column_factors=factors,
            absolute_error=2.0**-500 * unit,
        )
    return _Recipe(
        norm,
        length_of=lambda distances: distances * unit,
        column_factors=factors,
        widening=width ** max(0.0, 1 / r - 1 / p),
        relative_error=0.0 if p == r else (width + 2048) * _EPSILON / min(p, 1),
        absolute_error=2.0**-1070 * unit,
        loose=p != r,
    )


def _for_globe(metric: Metric, points: AnyArray) -> _Recipe:
    """Screen by the chord through the unit sphere."""
    radians, radius = (1.0, 1.0) if metric.name == "haversine" else (math.pi / 180, EARTH_RADIUS_KM)
    # Haversine only warns of latitudes beyond the poles, where its formula cancels and so loses digits.
    is_beyond_poles = np.abs(points[:, 0]).max() * radians > math.pi / 2
    return _Recipe(
        length_of=lambda distances: 2 * np.sin(np.minimum(distances / radius, math.pi) / 2),
        lift=lambda rows: _on_sphere(rows.astype(np.float64) * radians),
        extent=lambda _: 1.0,
        absolute_error=2.0**-22 if is_beyond_poles else 2.0**-36,
    )


def _for_products(points: AnyArray) -> _Recipe:
    """Screen inner products with queries that are no longer than 1.

    The rows are shrunk into the unit ball. Rows and queries are then lifted to its sphere, along two different new
    axes. That leaves their products alone, and on the sphere ``|q - x|² = 2 - 2 q.x``.
    """

    def largest_square(span: slice) -> float:
        return float(np.einsum("ij,ij->i", points[span], points[span], dtype=np.float64).max())

    def lifted(rows: AnyArray, factor: float, axis: int) -> FloatArray:
        result = np.zeros((len(rows), rows.shape[1] + 2))
        np.multiply(rows, factor, out=result[:, :-2], dtype=np.float64)
        result[:, axis] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", result, result), 0))
        return result

    spans = blocks(len(points), _CELLS_PER_TASK // points.shape[1])
    longest = math.sqrt(max(1e-300, *map(largest_square, spans)))
    return _Recipe(
        length_of=lambda distances: np.sqrt(np.maximum(2 + 2 * distances / longest, 0)),
        lift=lambda rows: lifted(rows, 1 / longest, -2),
        lift_queries=lambda queries: lifted(queries, 1, -1),
        extent=lambda _: 1.0,
        absolute_error=math.sqrt(16 * (points.shape[1] + 8) * _EPSILON),
        is_centred=True,
    )


def _for_mahalanobis(inverse: FloatArray, points: AnyArray) -> _Recipe | None:
    """Whiten the rows by a Cholesky factor, unless the matrix is too near singular or the rows would overflow."""
    diagonal = np.diag(inverse)
    if not (diagonal > 0).all():
        return None
    symmetric = inverse / 2 + inverse.T / 2
    units = np.outer(np.sqrt(diagonal), np.sqrt(diagonal))
    smallest_eigenvalue = np.linalg.eigvalsh(symmetric / units)[0]
    condition = np.abs(inverse / units).sum(axis=1).max() / max(smallest_eigenvalue, 1e-300)
    error = 4 * (len(inverse) + 8) * _EPSILON * condition
    if error > 1e-5:
        return None
    factor = np.linalg.cholesky(symmetric)
    growth = 2 * float(np.abs(factor).sum(axis=0).max())
    if largest_magnitude(points) * max(growth, 1) > 1e300:
        return None
    origin = _median(_sample(points))
    return _Recipe(
        lift=lambda rows: (rows - origin) @ factor,
        extent=lambda bound: bound * growth,
        relative_error=error,
        absolute_error=2.0**-1070 * len(inverse) ** 2,
        is_centred=True,
    )


@np.errstate(all="ignore")
def _directions(rows: AnyArray, centred: bool) -> FloatArray:
    """Make unit vectors. One more coordinate puts a row that has no direction at right angles to all the others."""

    def units(vectors: AnyArray) -> tuple[FloatArray, FloatArray]:
        if centred:
            # Taking off the first value before the mean makes a constant row exactly zero.
            vectors = np.subtract(vectors, vectors[:, :1], dtype=np.float64)
            vectors -= vectors.mean(axis=1, keepdims=True)
        result, squares = np.empty((len(vectors), vectors.shape[1] + 1)), np.empty(len(vectors))
        unit_rows(read_only(vectors), result, squares)
        return result, squares

    result, squares = units(rows)
    is_extreme = ~((squares > 1e-200) & (squares < 1e200))
    if is_extreme.any():
        rescaled, squares = units(near_one(rows[is_extreme]))
        rescaled[squares == 0] = 0
        rescaled[squares == 0, -1] = 1
        result[is_extreme] = rescaled
    return result


def _on_sphere(angles: FloatArray) -> FloatArray:
    latitude, longitude = angles.T
    from_axis = np.cos(latitude)
    return np.column_stack([from_axis * np.cos(longitude), from_axis * np.sin(longitude), np.sin(latitude)])
