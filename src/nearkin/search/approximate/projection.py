"""Rows as short float32 vectors whose Euclidean distances follow the metric's, and whose columns vary alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray
from nearkin._compiled.search.codes import CODE_ERROR, CODE_PANEL
from nearkin._compiled.search.projection import FARTHEST, MATRIX_PANEL, multiply, place_rows
from nearkin.search.embedding import aligned_empty
from nearkin.search.metric import Metric, formula_of, read_only

# With more axes than this, 16-bit sums leave too few bits for the query.
MOST_AXES = 1024
_BY_ANGLE = ("cosine", "correlation")
_PAIRS = 256
# Axes are dropped until they blur the distances this many times as much as the codes do, in variance. Beyond it, the
# longer shortlist costs more than the shorter vectors save.
_MOST_BLUR = 6


class Matrix:
    """``starts + vectors @ columns``. The columns are padded with ones that give NaN."""

    def __init__(self, columns: FloatArray, starts: FloatArray | float = 0.0) -> None:
        length = padded_length(columns.shape[1])
        padded, firsts = np.pad(columns, ((0, 0), (0, length - columns.shape[1]))), range(0, length, MATRIX_PANEL)
        self._panels = aligned_empty((len(firsts), len(columns), MATRIX_PANEL), np.float32)
        for panel, first in zip(self._panels, firsts, strict=True):
            panel[:] = padded[:, min(first, length - MATRIX_PANEL) :][:, :MATRIX_PANEL]
        self._starts = np.full(length, np.nan, np.float32)
        self._starts[: columns.shape[1]] = starts

    def __call__(self, vectors: FloatArray) -> FloatArray:
        products = np.empty((len(vectors), len(self._starts)), np.float32)
        multiply(vectors, self._panels, self._starts, products)
        return products


@dataclass(frozen=True, eq=False)
class Projection:
    """``(x - origin) * scale @ axes``, of unit vectors x if the metric is an angle. Typical results have length 1."""

    metric: Metric
    origin: FloatArray
    scale: FloatArray
    axes: FloatArray

    @staticmethod
    def serves(metric: Metric) -> bool:
        return formula_of(metric) is not None and metric.name in (
            "minkowski",
            "sqeuclidean",
            "inner_product",
            *_BY_ANGLE,
        )

    @classmethod
    def fit(cls, sample: AnyArray, metric: Metric, random: np.random.Generator) -> Self | None:
        """The projection for rows like these, unless most of them coincide."""
        origin, scale = _centre_and_scale(sample[:512].astype(np.float64), metric)
        if not (np.isfinite(origin).all() and np.isfinite(scale).all()):
            return None
        bare = cls(metric, origin, scale, np.empty((0, 0), np.float32))
        vectors, squares = bare._placed(sample, metric.name in _BY_ANGLE)
        if (vectors := vectors[is_typical(squares)]).shape[0] <= _PAIRS:
            return None
        axes = _telling_axes(vectors, random)
        # A random turn spreads each strong axis over all the columns, so that one step suits all of a code's digits.
        width = padded_length(axes.shape[1])
        turn = np.linalg.qr(random.standard_normal((width, axes.shape[1]), np.float32))[0]
        return replace(bare, axes=(axes @ turn.T).astype(np.float32))

    def export(self) -> dict[str, Any]:
        return {"origin": self.origin, "scale": self.scale, "axes": self.axes}

    @classmethod
    def restore(cls, state: Mapping[str, Any], metric: Metric, columns: int) -> Self:
        origin, scale = (stored(state, name, np.float64, columns) for name in ("origin", "scale"))
        axes = stored(state, "axes", np.float32, columns, None)
        if not (cls.serves(metric) and padded_length(axes.shape[1]) == axes.shape[1] <= MOST_AXES):
            raise ValueError(f"No index has {axes.shape[1]} axes under the metric {metric.name!r}.")
        return cls(metric, origin, scale, axes)

    def of_rows(self, points: AnyArray) -> tuple[FloatArray, FloatArray]:
        """The rows' vectors, and what to add to a squared distance between vectors to rank the rows by the metric."""
        placed, squares = self._placed(points, self.metric.name in _BY_ANGLE)
        vectors = self._turn(placed)
        kept = np.vecdot(vectors, vectors)
        if self.metric.name == "inner_product":  # |q - x|² - |x|² = |q|² - 2 q.x
            return vectors, -kept
        # A row with no direction lies at the centre of the unit sphere, but is at right angles to every query.
        return vectors, np.where(squares < np.inf, squares - kept, np.float32(self.scale[0]) ** 2)

    def of_queries(self, queries: AnyArray) -> tuple[FloatArray, AnyArray]:
        """The queries' vectors, and which stand for their query: not so if it is far off or has no direction."""
        # Only a query's direction matters to the order of its products, so it is made as long as a typical row.
        by_product = self.metric.name == "inner_product"
        sized = replace(self, scale=np.ones(len(self.scale))) if by_product else self
        placed, squares = sized._placed(queries, by_product or self.metric.name in _BY_ANGLE)
        return self._turn(placed), squares < FARTHEST

    def _placed(self, points: AnyArray, unit: bool) -> tuple[FloatArray, FloatArray]:
        vectors, squares = np.empty(points.shape, np.float32), np.empty(len(points), np.float32)
        centred = self.metric.name == "correlation"
        place_rows(read_only(points), centred, unit, self.origin, self.scale, vectors, squares)
        return vectors, squares

    @cached_property
    def _turn(self) -> Matrix:
        return Matrix(self.axes)


def padded_length(count: int) -> int:
    """A length that suits the panels of codes and of matrices on every CPU."""
    return max(2, -(-count // CODE_PANEL)) * CODE_PANEL


def is_typical(squares: FloatArray) -> AnyArray:
    """Which vectors to learn from, by their squared lengths. One far outlier would claim an axis and skew a centre."""
    return squares < 100 * max(1.0, float(np.median(squares)))


def stored(state: Mapping[str, Any], name: str, dtype: type, *shape: int | None) -> AnyArray:
    """An array from a model file, checked as compiled code needs it, which checks no bounds. ``None`` is any length."""
    array = state[name]
    is_typed = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    if not is_typed or any(wanted not in (None, given) for wanted, given in zip(shape, array.shape, strict=True)):
        raise ValueError(f"The index's {name} must be {np.dtype(dtype)} values of shape {shape}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"The index's {name} must be finite.")
    return np.require(array, None, ["C", "W", "A"])


def _centre_and_scale(rows: FloatArray, metric: Metric) -> tuple[FloatArray, FloatArray]:
    with np.errstate(all="ignore"):
        if metric.name == "correlation":
            rows -= rows.mean(axis=1, keepdims=True)
        if metric.name in _BY_ANGLE:
            rows = np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))
        origin = np.clip(rows, *np.quantile(rows, [0.02, 0.98], axis=0)).mean(axis=0) * (metric.name != "inner_product")
        stretch = np.ones(len(origin)) if metric.weights is None else metric.weights ** (1 / min(metric.p, 1e3))
        return origin, stretch / np.median(np.linalg.norm((rows - origin) * stretch, axis=1))


def _telling_axes(vectors: FloatArray, random: np.random.Generator) -> FloatArray:
    """The fewest principal axes for which what is left out hardly blurs near rows' distances.

    Leaving out an axis drops twice the product of the query's coordinate and the near rows' differences along it.
    """
    basis = np.eye(vectors.shape[1], dtype=np.float32) if vectors.shape[1] <= MOST_AXES else None
    if basis is None:
        basis = np.linalg.qr(vectors.T @ (vectors @ random.standard_normal((vectors.shape[1], MOST_AXES), np.float32)))[
            0
        ]
        vectors = vectors @ basis
    variances, axes = np.linalg.eigh((vectors.T @ vectors).astype(np.float64) / len(vectors))
    variances, axes = variances[::-1], axes[:, ::-1].astype(np.float32)
    some, others = vectors[:_PAIRS], vectors[_PAIRS:]
    nearest = (np.vecdot(others, others) - 2 * some @ others.T).argmin(axis=1)
    local = (((some - others[nearest]) @ axes) ** 2).mean(axis=0) / 2
    counts = np.arange(1, len(local) + 1)
    left_out = (variances * local).sum() - np.cumsum(variances * local)
    is_enough = left_out <= _MOST_BLUR * (CODE_ERROR * np.cumsum(local)) ** 2 / counts
    count = counts[is_enough.argmax()] if is_enough.any() else len(local)
    return basis @ axes[:, : -(-count // CODE_PANEL) * CODE_PANEL]
