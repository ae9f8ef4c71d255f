"""Turn rows into short float32 vectors whose Euclidean distances follow the metric's, and whose columns vary alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.cells import FROM_LENGTH, FROM_OTHER, FROM_PRODUCT, FROM_SQUARE
from nearkin._compiled.search.codes import (
    CODE_ERROR,
    GROUP,
    MATRIX_PANEL,
    ROUNDED_LENGTH,
    Matrix,
    Placing,
    project_rows,
)
from nearkin.search.embedding import aligned_empty
from nearkin.search.metric import Metric, formula_of, read_only
from nearkin.search.threads import blocks, run

# With more axes than this, the sums of a query's table entries would overflow 16 bits.
MOST_AXES = 1024
_BY_ANGLE = ("cosine", "correlation")
# So many pairs of near rows show which axes tell such rows apart.
_PAIRS = 256
# Axes are dropped until that blurs the distances this many times as much as the codes do, in variance. Beyond it,
# scoring more rows exactly costs more than the shorter vectors save.
_MOST_BLUR = 6


class Projected(NamedTuple):
    vectors: FloatArray
    # Each row's squared length, before any axis was dropped.
    squares: FloatArray
    has_direction: BoolArray

    @property
    def rest_squares(self) -> FloatArray:
        """The squared length of each row's *rest*, which is its part along the dropped axes."""
        return np.maximum(self.squares - np.vecdot(self.vectors, self.vectors), 0)


@dataclass(frozen=True, eq=False)
class Projection:
    """Maps x to ``(x - origin) * scale @ axes``. Under an angle, x is made a unit vector first.

    The origin and the scale give typical vectors the length 1.
    """

    metric: Metric
    origin: FloatArray
    scale: FloatArray
    axes: FloatArray

    @staticmethod
    def serves(metric: Metric) -> bool:
        is_geometric = metric.name in ("minkowski", "sqeuclidean", "inner_product", *_BY_ANGLE)
        return is_geometric and formula_of(metric) is not None

    @classmethod
    def fit(cls, sample: AnyArray, metric: Metric, random: np.random.Generator) -> Self | None:
        """Fit the projection to a sample of the rows. Returns ``None`` if most of them coincide."""
        with np.errstate(all="ignore"):
            rows = _as_the_metric_sees(sample, metric)
            origin, scale = _origin_and_scale(rows[:512].astype(np.float64), metric)
            if not (np.isfinite(origin).all() and np.isfinite(scale).all()):
                return None
            placed = ((rows - origin) * scale).astype(np.float32)
            placed = placed[is_typical(np.vecdot(placed, placed))]
        if len(placed) <= _PAIRS:
            return None
        axes = _axes_to_keep(placed, random)
        # A random rotation spreads each strong axis over all the columns. One step then suits all of a code's digits,
        # and the error of a code is independent of the query.
        rotation = np.linalg.qr(random.standard_normal((padded(axes.shape[1]), axes.shape[1]), np.float32))[0]
        return cls(metric, origin, scale, (axes @ rotation.T).astype(np.float32))

    def export(self) -> dict[str, Any]:
        return {"origin": self.origin, "scale": self.scale, "axes": self.axes}

    @classmethod
    def restore(cls, state: Mapping[str, Any], metric: Metric, columns: int) -> Self:
        origin = saved(state, "origin", np.float64, columns).copy()
        scale = saved(state, "scale", np.float64, columns).copy()
        axes = saved(state, "axes", np.float32, columns, None)
        if not (cls.serves(metric) and 0 < padded(axes.shape[1]) == axes.shape[1] <= MOST_AXES):
            raise ValueError(f"No index has {axes.shape[1]} axes under the metric {metric.name!r}.")
        return cls(metric, origin, scale, axes)

    @property
    def is_product(self) -> bool:
        return self.metric.name == "inner_product"

    @cached_property
    def matrix(self) -> Matrix:
        return rounded_matrix(self.axes)

    @cached_property
    def query_placing(self) -> Placing:
        """Only a query's direction matters to the order of its products, so there it is given a typical length."""
        if self.is_product:
            return Placing(False, True, self.origin, np.ones(len(self.scale)))
        return self._row_placing

    @property
    def conversion(self) -> tuple[int, float]:
        """The rule and the unit by which the metric's distances become squared distances between vectors."""
        weights = self.metric.weights
        if self.is_product:
            return FROM_PRODUCT, 2 * float(self.scale[0])
        if self.metric.name in _BY_ANGLE:
            return FROM_SQUARE, 2 * float(self.scale[0]) ** 2
        if self.metric.p != 2:
            return FROM_OTHER, 1.0
        unit = float(self.scale.max() ** 2 / (1 if weights is None else weights.max()))
        if not 0 < unit < math.inf:
            return FROM_OTHER, 1.0
        return FROM_SQUARE if self.metric.name == "sqeuclidean" else FROM_LENGTH, unit

    @np.errstate(all="ignore")
    def squared_distances(self, distances: FloatArray, queries: AnyArray, which: IntArray) -> FloatArray:
        """Convert distances from ``queries[which]`` by that rule. Without a rule they become NaN."""
        rule, unit = self.conversion
        if rule == FROM_PRODUCT:
            return 1 + unit * distances / np.linalg.norm(queries.astype(np.float64), axis=1)[which]
        return {FROM_LENGTH: unit * distances**2, FROM_SQUARE: unit * distances}.get(rule, distances * np.nan)

    def of_rows(self, points: AnyArray) -> Projected:
        return self._projected(points, self._row_placing)

    def of_chosen_rows(self, points: AnyArray, rows: IntArray, n_jobs: int | None) -> Projected:
        parts = run(lambda span: self.of_rows(points[rows[span]]), blocks(len(rows), 1024), n_jobs)
        return Projected(*map(np.concatenate, zip(*parts, strict=True)))

    def of_queries(self, queries: AnyArray) -> Projected:
        return self._projected(queries, self.query_placing)

    def extras(self, rows: Projected) -> FloatArray:
        """Return what to add to the squared distance to each row's vector, so that it ranks the rows by the metric."""
        if self.is_product:
            # This leaves |q - x|² - |x|², which is |q|² - 2 q.x.
            return -np.vecdot(rows.vectors, rows.vectors).astype(np.float64)
        # A row with no direction lies at the centre of the unit sphere, but must be at right angles to every query.
        return rows.rest_squares + np.where(rows.has_direction, 0, self.scale[0] ** 2 if self._is_by_angle else 0)

    @property
    def _is_by_angle(self) -> bool:
        return self.metric.name in _BY_ANGLE

    @cached_property
    def _row_placing(self) -> Placing:
        return Placing(self.metric.name == "correlation", self._is_by_angle, self.origin, self.scale)

    def _projected(self, points: AnyArray, placing: Placing) -> Projected:
        vectors = np.empty((len(points), self.axes.shape[1]), np.float32)
        squares, factors = np.empty(len(points)), np.empty(len(points))
        project_rows(placing, self.matrix, read_only(points), vectors, squares, factors)
        return Projected(vectors, squares, factors > 0)


def rounded_matrix(columns: FloatArray) -> Matrix:
    """Round a matrix to 16 bits and lay it out for compiled code. Zeros pad it in both directions."""
    unit = max(float(np.linalg.norm(columns, axis=0).max()), 1e-18) / ROUNDED_LENGTH
    rows, count = padded(columns.shape[0]), padded(columns.shape[1])
    halves = np.zeros((rows, count), np.int16)
    halves[: columns.shape[0], : columns.shape[1]] = np.rint(columns / unit)
    panels = aligned_empty((count // MATRIX_PANEL, rows // 2, MATRIX_PANEL, 2), np.int16)
    panels[:] = halves.reshape(rows // 2, 2, -1, MATRIX_PANEL).transpose(2, 0, 3, 1)
    return Matrix(panels.view(np.int32).reshape(panels.shape[:3]), unit)


def padded(count: int) -> int:
    """Round a length up to one that suits the compiled code on every CPU."""
    return math.ceil(count / GROUP) * GROUP


def is_typical(squares: FloatArray) -> BoolArray:
    """Mark the vectors to learn from, by their squared lengths. A far outlier would claim an axis or a centre."""
    return squares < 100 * max(1.0, float(np.nanmedian(squares)))


def saved(state: Mapping[str, Any], name: str, dtype: type, *shape: int | None) -> AnyArray:
    """Take an array from a model file, and check it, since compiled code checks no bounds. ``None`` is any length."""
    array = state[name]
    is_typed = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    if not is_typed or any(wanted not in (None, given) for wanted, given in zip(shape, array.shape, strict=True)):
        raise ValueError(f"The index's {name} must be {np.dtype(dtype)} values of shape {shape}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"The index's {name} must be finite.")
    return np.require(array, None, ["C", "A"])


def _as_the_metric_sees(rows: AnyArray, metric: Metric) -> AnyArray:
    if metric.name not in _BY_ANGLE:
        return rows
    rows = rows.astype(np.float64)
    if metric.name == "correlation":
        rows -= rows.mean(axis=1, keepdims=True)
    return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def _origin_and_scale(rows: FloatArray, metric: Metric) -> tuple[FloatArray, FloatArray]:
    if metric.name == "inner_product":
        # Moving the rows would change their products.
        origin = np.zeros(rows.shape[1])
    else:
        origin = np.clip(rows, *np.quantile(rows, [0.02, 0.98], axis=0)).mean(axis=0)
    factors = np.ones(len(origin)) if metric.weights is None else metric.weights ** (1 / min(metric.p, 1e3))
    return origin, factors / np.median(np.linalg.norm((rows - origin) * factors, axis=1))


def _axes_to_keep(vectors: FloatArray, random: np.random.Generator) -> FloatArray:
    """Find the fewest principal axes for which the dropped ones hardly blur the distances between near rows.

    Dropping an axis loses twice the product of the query's coordinate with the near rows' differences along it.
    """
    basis = None
    if vectors.shape[1] > MOST_AXES:
        # One step of subspace iteration finds most of the variance, and is far quicker than all the eigenvectors.
        start = random.standard_normal((vectors.shape[1], MOST_AXES), np.float32)
        basis = np.linalg.qr(vectors.T @ (vectors @ start))[0]
        vectors = vectors @ basis
    variances, axes = np.linalg.eigh((vectors.T @ vectors).astype(np.float64) / len(vectors))
    variances, axes = variances[::-1], axes[:, ::-1].astype(np.float32)
    some, others = vectors[:_PAIRS], vectors[_PAIRS:]
    nearest = (np.vecdot(others, others) - 2 * some @ others.T).argmin(axis=1)
    local_variances = (((some - others[nearest]) @ axes) ** 2).mean(axis=0) / 2
    counts = np.arange(1, len(variances) + 1)
    from_dropping = (variances * local_variances).sum() - np.cumsum(variances * local_variances)
    from_coding = (CODE_ERROR * np.cumsum(local_variances)) ** 2 / counts
    is_enough = from_dropping <= _MOST_BLUR * from_coding
    count = counts[is_enough.argmax()] if is_enough.any() else len(variances)
    axes = axes[:, : padded(count)]
    return axes if basis is None else basis @ axes
