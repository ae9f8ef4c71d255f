"""Map a metric onto a norm that the scan and the tree can compute, and bound the error of doing so.

Rows become vectors ``(lift(x) - centre) * scale``. If D is the norm of the difference of two such vectors as stored,
and T the ``reach`` of their float64 distance, then ``|D - T| <= error * (2 |q| + T) + blur``: each vector is off by a
relative error, and ``|x| <= |q| + T``. For a loose embedding only ``D - T`` is bounded.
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

_EPSILON = 2.0**-52
# Coordinates are scaled to at most 2**30. Longer queries than these are not screened, so that no square overflows.
TOP_EXPONENT = 30
_FARTHEST_QUERY = 2.0**52
_FARTHEST_IN_FLOAT64 = 2.0**480
_CELLS_PER_TASK = 2**19


@dataclass(frozen=True)
class _Shape:
    """What a metric contributes to its embedding."""

    norm: int = SQUARES
    reach: Callable[[FloatArray], FloatArray] = np.asarray
    lift: Callable[[AnyArray], FloatArray] | None = None
    # For queries, if they are not lifted as the rows are.
    lift_queries: Callable[[AnyArray], FloatArray] | None = None
    # Bounds the lifted coordinates, given a bound on the plain ones.
    extent: Callable[[float], float] = float
    stretch: FloatArray | float = 1.0
    # How much longer than the reach a difference may be in the norm.
    widening: float = 1.0
    error: float = 0.0
    blur: float = 0.0
    loose: bool = False
    is_centred: bool = False
    # Whether the last lifted coordinate is 1 for rows with no direction.
    marks_blanks: bool = False


class Embedding:
    """The vectors that stand for the rows of one data set under one metric."""

    def __init__(self, points: AnyArray, shape: _Shape, n_jobs: int | None) -> None:
        self.norm, self.loose, self.is_lifted = shape.norm, shape.loose, shape.lift is not None
        self._shape = shape
        self.centre = _median(self.lift(_sample(points))) * (not shape.is_centred)
        self.width = len(self.centre)
        self.largest_cell = largest_magnitude(points, n_jobs)
        extent = shape.extent(self.largest_cell)
        self._unit = 2.0 ** min(TOP_EXPONENT - 1 - math.frexp(min(extent, 1e308))[1], 1000)
        self.scale = np.full(self.width, self._unit) * shape.stretch
        # The relative error of the vectors and of the float64 distance, before any rounding to a narrower type.
        self._error = shape.error + (self.width + 8) * _EPSILON
        self._blur = (shape.blur + 2.0**-1070) * self._unit

    def lift(self, points: AnyArray) -> AnyArray:
        """Coordinates before centring and scaling."""
        return points if self._shape.lift is None else self._shape.lift(points)

    def lift_queries(self, queries: AnyArray) -> AnyArray:
        """As ``lift``. A query with no direction becomes NaN: it is as far from rows with none as from any others."""
        lifted = (self._shape.lift_queries or self.lift)(queries)
        if self._shape.marks_blanks:
            lifted[lifted[:, -1] == 1] = np.nan
        return lifted

    def vectors(self, points: AnyArray) -> FloatArray:
        """A new float64 array of the rows' vectors."""
        return self._placed(self.lift(points))

    def is_dwarfed(self, points: AnyArray) -> bool:
        """Whether an outlier, such as a fill value of 3e38, makes typical rows so small that float32 squares vanish."""
        return bool(0 < np.median(np.abs(self.vectors(_sample(points))).max(axis=1)) < 2.0**-45)

    def _placed(self, lifted: AnyArray) -> FloatArray:
        vectors = np.subtract(lifted, self.centre, dtype=np.float64)
        vectors *= self.scale
        return vectors

    def pack(self, points: AnyArray, rows: IntArray, lanes: int, dtype: Any, n_jobs: int | None) -> FloatArray:
        """The vectors of ``rows`` in aligned panels of shape (panels, width, lanes). Row -1 pads."""
        panels = aligned_empty((len(rows) // lanes, self.width, lanes), dtype)

        def fill(span: slice, source: AnyArray, wanted: IntArray) -> None:
            pack_panels(source, wanted, self.centre, self.scale, panels[span])

        self.for_panels(fill, points, rows, lanes, n_jobs)
        return panels

    def for_panels(
        self, fill: Callable[..., Any], points: AnyArray, rows: IntArray, lanes: int, n_jobs: int | None
    ) -> list[Any]:
        """Call ``fill(span of panels, lifted points, their rows in it)`` on threads."""

        def task(span: slice) -> Any:
            source, wanted = points, rows[span.start * lanes : span.stop * lanes]
            if self.is_lifted:
                source = self.lift(points[wanted])
                wanted = np.where(wanted < 0, -1, np.arange(len(wanted))).astype(rows.dtype)
            return fill(span, read_only(source), wanted)

        per_task = max(1, _CELLS_PER_TASK // (lanes * self.width))
        return run(task, blocks(len(rows) // lanes, per_task, n_jobs, per_task // 4), n_jobs)

    def queries(self, queries: AnyArray, dtype: Any, farthest: float | None = None) -> tuple[FloatArray, FloatArray]:
        """The queries' vectors and their norms. A query that cannot be screened gets zeros and an infinite norm."""
        vectors = self._placed(self.lift_queries(queries))
        norms = self.norms(vectors)
        lost = ~(norms < (farthest or (_FARTHEST_IN_FLOAT64 if dtype == np.float64 else _FARTHEST_QUERY)))
        if lost.any():
            vectors[lost], norms[lost] = 0, np.inf
        return vectors.astype(dtype, copy=False), norms

    def norms(self, vectors: FloatArray) -> FloatArray:
        if self.norm == SQUARES:
            return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
        if self.norm == ABSOLUTES:
            return np.einsum("ij->i", np.abs(vectors), dtype=np.float64)
        return np.abs(vectors).max(axis=1).astype(np.float64)

    def reach(self, distances: FloatArray) -> FloatArray:
        """Distances in the units of the vectors."""
        return np.where(distances < TOO_FAR, self._shape.reach(distances) * self._unit, np.inf)

    def scores(self, distances: FloatArray) -> FloatArray:
        """T, or T squared for the Euclidean norm."""
        reach = self.reach(distances) * self._shape.widening
        return reach * reach if self.norm == SQUARES else reach

    def margin(self, norms: FloatArray, dtype: Any, grain: FloatArray | None = None, sums: bool = True) -> Margin:
        """The margin of vectors rounded to ``dtype``, and moved by up to ``grain`` in all.

        With ``sums``, it also covers a screen that sums their differences in ``dtype``.
        """
        epsilon, tiny = _precision(dtype)
        rounding, underflow = (self.width * sums + 8) * epsilon, self.width * tiny * 4
        error = epsilon + self._error
        gap = 2 * error * norms + (self._blur + underflow)
        gap = gap if grain is None else gap + grain
        if self.norm != SQUARES:
            return Margin(np.zeros(len(norms)), 1.01 * gap, 2 * error + rounding)
        # |D² - T²| <= 2 T gap + gap², and 2 T gap <= share T² + gap² / share for any share.
        share = math.sqrt(epsilon) if grain is None else 2.0**-10
        return Margin(np.zeros(len(norms)), gap * gap * (1.1 / share) + underflow, 1.1 * share + 4 * error + rounding)

    def far_error(self, norms: FloatArray, radius: float, dtype: Any) -> FloatArray:
        """How far scores lie from those of float64 queries against rows rounded to ``dtype``, none beyond ``radius``.

        Seen from afar, all rows have nearly the same score, and a margin relative to it would let them all through.
        This one grows with the rows' spread instead, until float64 itself cannot tell them apart.
        """
        epsilon, tiny = _precision(dtype)
        longest, underflow = norms + radius, self.width * tiny * 4
        gap = 4 * self._error * longest + (epsilon * radius + self._blur + underflow)
        return gap * (2 * longest + gap) + underflow if self.norm == SQUARES else gap


def embed(points: AnyArray, metric: Metric, n_jobs: int | None = None) -> Embedding | None:
    """The embedding of dense points, or ``None`` if the metric has none."""
    shape = _shape_of(metric, points) if formula_of(metric) is not None and points.shape[1] < 2**19 else None
    return None if shape is None else Embedding(points, shape, n_jobs)


def largest_magnitude(values: AnyArray, n_jobs: int | None = None) -> float:
    """The largest absolute value, or NaN if there is one."""

    def of(span: slice) -> float:
        if values.dtype.kind != "f":
            return max(-float(values[span].min()), float(values[span].max()))
        words = read_only(np.ascontiguousarray(values[span]).reshape(-1).view(f"i{values.itemsize}"))
        return float(words.dtype.type(largest_bits(words, np.iinfo(words.dtype).max)).view(values.dtype))

    return float(np.max(run(of, blocks(len(values), 2**20 * len(values) // values.size), n_jobs)))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> AnyArray:
    """An uninitialised array that starts on a cache line."""
    size, itemsize = math.prod(shape), np.dtype(dtype).itemsize
    raw = np.empty(size + 16, dtype)
    first = -raw.ctypes.data % 64 // itemsize
    return raw[first : first + size].reshape(shape)


def _precision(dtype: Any) -> tuple[float, float]:
    """The spacing of floats at 1, and the least that keeps all its digits."""
    return (_EPSILON, 2.0**-1022) if dtype == np.float64 else (2.0**-23, 2.0**-126)


def _sample(points: AnyArray) -> AnyArray:
    return points[:: -(-len(points) // min(127, 15 + 2**17 // points.shape[1]))]


def _median(sample: AnyArray) -> FloatArray:
    """A centre that keeps most rows near the origin, where floats are finest, and that no row overflows from."""
    middle = len(sample) // 2
    return np.clip(np.partition(sample, middle, axis=0)[middle].astype(np.float64), -(2.0**960), 2.0**960)


def _shape_of(metric: Metric, points: AnyArray) -> _Shape | None:
    width = points.shape[1]
    if metric.name in ("minkowski", "sqeuclidean"):
        return _minkowski(metric, width)
    if metric.name in ("cosine", "correlation"):
        return _Shape(
            reach=lambda distances: np.sqrt(2 * distances),
            lift=lambda rows: _directions(rows, centred=metric.name == "correlation"),
            extent=lambda _: 1.0,
            marks_blanks=True,
            blur=math.sqrt(8 * (width + 8) * _EPSILON),
        )
    if metric.name in ("haversine", "great_circle"):
        angle, radius = (1.0, 1.0) if metric.name == "haversine" else (math.pi / 180, EARTH_RADIUS_KM)
        return _Shape(
            reach=lambda distances: 2 * np.sin(np.minimum(distances / radius, math.pi) / 2),
            lift=lambda rows: _on_sphere(rows.astype(np.float64) * angle),
            extent=lambda _: 1.0,
            # Beyond the poles, which haversine only warns of, the formula cancels.
            blur=2.0**-36 if np.abs(points[:, 0]).max() * angle <= math.pi / 2 else 2.0**-22,
        )
    if metric.name == "inner_product":
        return _by_product(points)
    if metric.inverse_covariance is not None:
        return _whitened(metric.inverse_covariance, points)
    return None


def _minkowski(metric: Metric, width: int) -> _Shape | None:
    """Any p is screened by the nearest of the norms r = 1, 2, infinity: ``|g|_r <= width^max(0, 1/r - 1/p) |g|_p``."""
    p = metric.p
    norm, r = (ABSOLUTES, 1.0) if p < 1.4 else (SQUARES, 2.0) if p < 6 else (LARGEST, math.inf)
    factor, widening = 1.0, width ** max(0.0, 1 / r - 1 / p)
    stretch: FloatArray | float = 1.0
    if metric.weights is not None:
        with np.errstate(all="ignore"):
            roots = metric.weights if p == math.inf else metric.weights ** (1 / p)
        if not 1e-100 < roots.max() < 1e100:
            return None
        stretch, factor = roots / roots.max(), 1 / roots.max()
    if p < 1e-6:
        return None
    error = (width + 2048) * _EPSILON / min(p, 1) if p != r else 0.0
    if metric.name == "sqeuclidean":
        return _Shape(reach=lambda distances: np.sqrt(distances) * factor, stretch=stretch, blur=2.0**-500 * factor)
    return _Shape(
        norm,
        lambda distances: distances * factor,
        stretch=stretch,
        widening=widening,
        error=error,
        blur=2.0**-1070 * factor,
        loose=p != r,
    )


def _by_product(points: AnyArray) -> _Shape:
    """For queries no longer than 1. Rows are shrunk into the unit ball, and then both are lifted to its sphere, along
    two different axes. That leaves their products alone, and ``|q - x|² = 2 - 2 q.x`` there."""

    def largest_square(span: slice) -> float:
        return float(np.einsum("ij,ij->i", points[span], points[span], dtype=np.float64).max())

    def lifted(rows: AnyArray, factor: float, axis: int) -> FloatArray:
        result = np.zeros((len(rows), rows.shape[1] + 2))
        np.multiply(rows, factor, out=result[:, :-2], dtype=np.float64)
        result[:, axis] = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", result, result), 0))
        return result

    longest = math.sqrt(max(1e-300, *map(largest_square, blocks(len(points), _CELLS_PER_TASK // points.shape[1]))))
    return _Shape(
        reach=lambda distances: np.sqrt(np.maximum(2 + 2 * distances / longest, 0)),
        lift=lambda rows: lifted(rows, 1 / longest, -2),
        lift_queries=lambda queries: lifted(queries, 1, -1),
        extent=lambda _: 1.0,
        blur=math.sqrt(16 * (points.shape[1] + 8) * _EPSILON),
        is_centred=True,
    )


def _whitened(inverse: FloatArray, points: AnyArray) -> _Shape | None:
    """Mahalanobis through a Cholesky factor, unless the matrix is too near singular or the rows overflow."""
    diagonal = np.diag(inverse)
    if not (diagonal > 0).all():
        return None
    symmetric, units = inverse / 2 + inverse.T / 2, np.outer(np.sqrt(diagonal), np.sqrt(diagonal))
    smallest = np.linalg.eigvalsh(symmetric / units)[0]
    error = 4 * (len(inverse) + 8) * _EPSILON * np.abs(inverse / units).sum(axis=1).max() / max(smallest, 1e-300)
    if error > 1e-5:
        return None
    factor = np.linalg.cholesky(symmetric)
    growth, origin = 2 * float(np.abs(factor).sum(axis=0).max()), _median(_sample(points))
    if largest_magnitude(points) * max(growth, 1) > 1e300:
        return None
    return _Shape(
        lift=lambda rows: (rows - origin) @ factor,
        extent=lambda bound: bound * growth,
        error=error,
        blur=2.0**-1070 * len(inverse) ** 2,
        is_centred=True,
    )


@np.errstate(all="ignore")
def _directions(rows: AnyArray, centred: bool) -> FloatArray:
    """Unit vectors. One more coordinate puts a row with no direction at right angles to the others."""

    def units(vectors: AnyArray) -> tuple[FloatArray, FloatArray]:
        if centred:
            vectors = np.subtract(vectors, vectors[:, :1], dtype=np.float64)
            vectors -= vectors.mean(axis=1, keepdims=True)
        result, squares = np.empty((len(vectors), vectors.shape[1] + 1)), np.empty(len(vectors))
        unit_rows(read_only(vectors), result, squares)
        return result, squares

    result, squares = units(rows)
    if (extreme := ~((squares > 1e-200) & (squares < 1e200))).any():
        rescaled, squares = units(near_one(rows[extreme]))
        rescaled[squares == 0] = np.arange(result.shape[1]) == rows.shape[1]
        result[extreme] = rescaled
    return result


def _on_sphere(angles: FloatArray) -> FloatArray:
    latitude, longitude = angles.T
    narrowing = np.cos(latitude)
    return np.column_stack([narrowing * np.cos(longitude), narrowing * np.sin(longitude), np.sin(latitude)])
