"""Exact float64 distances under any metric: for listed pairs, or for a block of all pairs."""

import functools

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled import distance
from nearkin._compiled.search.sparse import SparseRows, score_sparse_pairs
from nearkin.search.metric import BOOLEAN_METRICS, Metric

_FORMULAS = {
    "minkowski": distance.MINKOWSKI,
    "sqeuclidean": distance.SQEUCLIDEAN,
    "cosine": distance.COSINE,
    "correlation": distance.CORRELATION,
    "mahalanobis": distance.MAHALANOBIS,
    "haversine": distance.HAVERSINE,
    "great_circle": distance.GREAT_CIRCLE,
    "hamming": distance.HAMMING,
    "jaccard": distance.JACCARD,
    "nan_euclidean": distance.NAN_EUCLIDEAN,
    "inner_product": distance.INNER_PRODUCT,
}
# Numba has no float16, so compiled code takes such arrays as records, and reads them through ``simd``.
_HALF_BITS = np.dtype([("bits", np.uint16)])
# SciPy gives these as 0/0 for two rows of zeros, which are equal.
_ZERO_OVER_ZERO = ("braycurtis", "dice", "sokalsneath")


def formula_of(metric: Metric) -> int | None:
    """The compiled formula for a metric, if it has one."""
    if metric.options or (metric.weights is not None and metric.name in ("cosine", "correlation")):
        return None
    return _FORMULAS.get(metric.name)


def as_float64(queries: Points) -> FloatArray:
    """Queries in the one dtype and layout that compiled code takes."""
    return np.array(queries, np.float64, order="C", copy=None if queries.flags.writeable else True)


def read_only(values: AnyArray) -> AnyArray:
    """A read-only view, so that one compiled variant serves arrays from every source, memory maps included."""
    view = np.ascontiguousarray(values).view()
    view.setflags(write=False)
    return view.view(_HALF_BITS) if view.dtype == np.float16 else view


def near_one(values: AnyArray) -> FloatArray:
    """A vector, or each row, times the power of two that brings its largest value just under 1. Nothing is rounded."""
    return np.ldexp(values, -np.frexp(np.abs(values).max(axis=-1, keepdims=True))[1], dtype=np.float64)


def as_lists(matrix: Points) -> SparseRows:
    """A CSR matrix in the dtypes that compiled code takes."""
    members = np.require(matrix.indices, np.int32 if matrix.shape[1] <= 2**31 else np.int64, ["C", "W"])
    return SparseRows(
        np.require(matrix.indptr, np.int64, ["C", "W"]), members, np.require(matrix.data, None, ["C", "W"])
    )


def score_lists(
    metric: Metric,
    points: Points,
    queries: Points,
    starts: IntArray,
    counts: IntArray,
    rows: IntArray,
    distances: FloatArray,
) -> None:
    """Write the distance from each query to each of its listed rows, for a metric with a compiled formula."""
    formula = _FORMULAS[metric.name]
    if sparse.issparse(queries):
        score_sparse_pairs(formula, metric.p, as_lists(points), as_lists(queries), starts, counts, rows, distances)
        return
    if metric.inverse_covariance is not None:
        table = metric.inverse_covariance.reshape(-1)
    else:
        table = _ones(points.shape[1]) if metric.weights is None else metric.weights
        table = near_one(table) if formula in (distance.HAMMING, distance.JACCARD) else table
    stored = read_only(points)
    distance.score_pairs(
        formula, metric.p, read_only(table), stored, as_float64(queries), starts, counts, rows, distances
    )


@functools.lru_cache(maxsize=8)
def _ones(count: int) -> FloatArray:
    return read_only(np.ones(count))


def all_distances(metric: Metric, points: Points, queries: Points) -> FloatArray:
    """A new (queries, points) matrix, for blocks small enough to hold one. A pair with no distance is infinite."""
    count, size = queries.shape[0], points.shape[0]
    if formula_of(metric) is not None:
        distances = np.empty(count * size)
        starts, rows = np.arange(count + 1) * size, np.tile(np.arange(size), count)
        score_lists(metric, points, queries, starts, np.full(count, size), rows, distances)
        return distances.reshape(count, size)
    matrix = np.array(_by_other_library(metric, points, queries), dtype=np.float64, order="C")
    matrix[np.isnan(matrix)] = 0 if metric.name in _ZERO_OVER_ZERO else np.inf
    return matrix


def _by_other_library(metric: Metric, points: Points, queries: Points) -> FloatArray:
    from scipy.spatial.distance import cdist
    from sklearn.metrics import pairwise_distances

    points, queries = points.astype(np.float64), queries.astype(np.float64)
    if metric.function is not None and metric.name == "pairwise":
        return metric.function(queries, points)
    if metric.function is not None or metric.name == "nan_euclidean":
        if metric.function is None:
            _check_squares(points, queries)
        function = metric.function or metric.name
        return pairwise_distances(queries, points, metric=function, ensure_all_finite=False, **metric.options)
    if metric.name in BOOLEAN_METRICS:
        points, queries = points != 0, queries != 0
    elif metric.name in ("cosine", "correlation"):
        points, queries = near_one(points), near_one(queries)
    elif max(np.abs(points).max(), np.abs(queries).max()) > 2.0**990:  # The rest are ratios of sums of cells.
        points, queries = points * 2.0**-32, queries * 2.0**-32
    if metric.weights is None:
        return cdist(queries, points, metric.name)
    if metric.name != "canberra":  # It alone does not divide by the weights.
        return cdist(queries, points, metric.name, w=near_one(metric.weights))
    if not 1e-290 < (metric.weights.max() or 1) < 1e290:
        raise ValueError("Canberra distances would lie beyond the range of float64. Rescale metric_params['w'].")
    return cdist(queries, points, metric.name, w=metric.weights)


def _check_squares(points: FloatArray, queries: FloatArray) -> None:
    """scikit-learn's ``nan_euclidean`` squares the cells, with no guard."""
    largest = max(np.fmax.reduce(np.abs(each), axis=None, initial=0) for each in (points, queries))
    if largest and not 1e-150 < largest < 1e150:
        raise ValueError(f"The square of {largest:g} is beyond the range of float64. Rescale X, or drop metric_params.")
