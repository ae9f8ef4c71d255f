"""Metrics: a canonical name with checked parameters, and the exact float64 distances that they define."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled import distance
from nearkin._compiled.search.sparse import SparseRows, score_sparse_pairs
from nearkin._errors import RowError
from nearkin.search.threads import blocks

BOOLEAN_METRICS = frozenset({"dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"})
# These names stand for Minkowski's metric with a fixed power.
_POWERS = {
    **dict.fromkeys(["euclidean", "l2"], 2.0),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], 1.0),
    **dict.fromkeys(["chebyshev", "infinity"], math.inf),
}
_WEIGHTED = {"minkowski", "sqeuclidean", "hamming", "braycurtis", "canberra", "cosine", "correlation", *BOOLEAN_METRICS}
# Each metric takes these keys in ``metric_params``.
_PARAMETERS = {
    **{name: {"w"} for name in _WEIGHTED},
    "seuclidean": {"V"},
    "mahalanobis": {"V", "VI"},
    "nan_euclidean": {"missing_values", "squared", "copy"},
    "haversine": set(),
    "great_circle": set(),
    "inner_product": set(),
    "precomputed": set(),
}
_ALIASES = {**dict.fromkeys([*_POWERS, "p"], "minkowski"), "sokalmichener": "rogerstanimoto"}
METRIC_NAMES = frozenset({*_PARAMETERS, *_ALIASES, "pyfunc"})
# Other libraries use these names, some for the product and some for one minus it. So they are refused, with an error
# that suggests "inner_product".
_PRODUCT_NAMES = ("ip", "dot", "dot_product", "dotproduct", "mips")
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
# SciPy computes 0/0 under these metrics for two rows of zeros, although such rows are equal.
_ZERO_OVER_ZERO = ("braycurtis", "dice", "sokalsneath")
# Numba has no float16, so compiled code takes such arrays as records of their bits.
_HALF_BITS = np.dtype([("bits", np.uint16)])
_CELLS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Metric:
    """A distance as plain data.

    The ``weights`` multiply each column's term, as SciPy's ``w`` does. The ``options`` go to the user's ``function``,
    or to scikit-learn.
    """

    name: str
    p: float = 2.0
    weights: FloatArray | None = None
    inverse_covariance: FloatArray | None = None
    function: Callable[..., Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def takes_sparse(self) -> bool:
        if self.name in ("precomputed", "callable"):
            return True
        if self.name == "minkowski":
            return self.weights is None and self.p in (1, 2)
        return self.weights is None and self.name in ("cosine", "jaccard", "sqeuclidean", "inner_product")

    def check(self, points: Points) -> None:
        """Refuse rows or queries that this metric cannot measure."""
        if self.weights is not None:
            _check_length(self.weights, "weights or variances", points)
        if self.inverse_covariance is not None:
            _check_length(self.inverse_covariance, "covariance rows", points)
        if not (isinstance(points, np.ndarray) or self.takes_sparse):
            raise ValueError(
                f"Metric {self.name!r} not valid for sparse input. Use cosine, euclidean, manhattan, jaccard or "
                "inner_product without attribute weights, or a callable."
            )
        if self.name in ("haversine", "great_circle"):
            self._check_latitudes(points)
        elif self.name == "inner_product" and points.dtype == np.float64 and points.size:
            largest = max(points.max(), -points.min())
            if largest and not 1e-150 < largest < 1e150:
                raise ValueError(f"Products of values such as {largest:g} are beyond the range of float64. Rescale X.")
        elif self.name == "precomputed" and points.min() < 0:
            row = int(np.unravel_index(points.argmin(), points.shape)[0])
            raise RowError("Negative values in data passed to precomputed distance matrix, at ", row, None, ".")

    def export(self) -> dict[str, Any]:
        given = {"w": self.weights, "VI": self.inverse_covariance, **self.options}
        params = {key: each for key, each in given.items() if each is not None}
        return {"name": self.name, "p": self.p, "params": params, "function": self.function}

    @staticmethod
    def restore(state: Mapping[str, Any]) -> "Metric":
        # Only a pickle can hold a function. A model file refuses one.
        if callable(function := state.get("function")):
            return Metric(state["name"], function=function, options=state["params"])
        return resolve_metric(str(state["name"]), state["p"], state["params"])

    def _check_latitudes(self, points: FloatArray) -> None:
        if points.shape[1] != 2:
            raise ValueError(f"{self.name} is only valid in 2 dimensions (latitude, longitude); got {points.shape[1]}.")
        row = int(np.abs(points[:, 0]).argmax())
        latitude = float(points[row, 0])
        if self.name == "great_circle" and abs(latitude) > 90:
            beyond = " lies beyond 90 degrees. The columns are (latitude, longitude)."
            raise RowError(f"Latitude {latitude:g} at ", row, None, beyond)
        if self.name == "haversine" and abs(latitude) > math.pi / 2 + 1e-6:
            warnings.warn(
                f"haversine takes radians, but row {row} has latitude {latitude:g}. "
                "For degrees, use metric='great_circle'.",
                stacklevel=5,
            )


# From scikit-learn's arguments to a Metric


def resolve_metric(
    metric: Any = "euclidean", p: Any = 2, params: Mapping[str, Any] | None = None, points: Points = None
) -> Metric:
    """Make the metric that scikit-learn's arguments name. Variances not given are estimated from ``points``."""
    params = dict(params or {})
    if callable(metric):
        return Metric("callable", function=metric, options=params)
    if hasattr(metric, "pairwise"):  # This is scikit-learn's DistanceMetric.
        return Metric("pairwise", function=metric.pairwise)
    if not isinstance(metric, str) or metric not in METRIC_NAMES:
        raise _unknown_metric(metric)
    if metric == "pyfunc":
        if not callable(params.get("func")):
            raise ValueError("metric='pyfunc' needs a callable in metric_params={'func': ...}.")
        return Metric("callable", function=params.pop("func"), options=params)
    name = _ALIASES.get(metric, metric)
    p = _POWERS.get(metric, params.pop("p", p)) if name == "minkowski" else 2.0
    if not isinstance(p, numbers.Real) or not float(p) > 0:
        raise ValueError(f"p must be a number greater than 0 for the Minkowski metric; got {p!r}.")
    if unknown := sorted(set(params) - _PARAMETERS[name]):
        raise ValueError(f"metric_params has {unknown}, which metric {metric!r} does not take.")
    if name == "seuclidean":
        return Metric("minkowski", weights=_inverse_variances(params.get("V"), points))
    if name == "mahalanobis":
        return Metric(name, inverse_covariance=_inverse_covariance(params, points))
    if (weights := params.pop("w", None)) is not None:
        weights = _checked_vector("w", weights)
        if p == math.inf:
            # In the limit, all that matters is whether a weight is zero.
            weights = (weights > 0).astype(np.float64)
    return Metric(name, float(p), weights, options=params)


def _unknown_metric(metric: object) -> ValueError:
    meant = "inner_product" if str(metric).lower() in _PRODUCT_NAMES else str(metric)
    if close := get_close_matches(meant, METRIC_NAMES, 1):
        return ValueError(f"Metric {metric!r} not valid. Did you mean {close[0]!r}?")
    return ValueError(f"Metric {metric!r} not valid. Use a callable or one of {', '.join(sorted(METRIC_NAMES))}.")


def _check_length(given: FloatArray, what: str, points: Points) -> None:
    if len(given) != points.shape[1]:
        raise ValueError(f"metric_params has {len(given)} {what}, but X has {points.shape[1]} columns.")


def _checked_vector(name: str, given: Any) -> FloatArray:
    values = np.array(given, dtype=np.float64)
    if values.ndim != 1 or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"metric_params[{name!r}] must be a vector of finite, non-negative numbers, one per column.")
    return values


def _check_estimable(points: Points, wanted: str) -> None:
    """Refuse rows from which the parameter ``wanted`` cannot be estimated."""
    if points is None or sparse.issparse(points) or len(points) < 2:
        raise ValueError(f"This metric needs metric_params={{{wanted!r}: ...}}, or dense X with n_samples > 1.")
    spreads = points.max(axis=0).astype(np.float64) / 2 - points.min(axis=0).astype(np.float64) / 2
    is_extreme = (spreads > 1e145) | ((spreads > 0) & (spreads < 1e-145))
    if is_extreme.any():
        raise ValueError(f"The variance of column {is_extreme.argmax()} is beyond the range of float64. Rescale it.")


def _inverse_variances(given: Any, points: Points) -> FloatArray:
    if given is None:
        _check_estimable(points, "V")
        mean = points.mean(axis=0, dtype=np.float64)
        variances = np.zeros(points.shape[1])
        for span in _spans(points):
            variances += ((points[span] - mean) ** 2).sum(axis=0)
        variances /= len(points) - 1
        # A constant column tells no rows apart, so it gets the weight 0.
        variances[points.min(axis=0) == points.max(axis=0)] = np.inf
    elif not (variances := _checked_vector("V", given)).all():
        raise ValueError(f"metric_params['V'] is zero for column {variances.argmin()}; variances must be positive.")
    if variances.min() < 1e-308:
        raise ValueError(f"One over the variance of column {variances.argmin()} is beyond the range of float64.")
    return 1 / variances


def _inverse_covariance(params: Mapping[str, Any], points: Points) -> FloatArray:
    name = "VI" if params.get("VI") is not None else "V"
    given = params.get(name)
    if given is None:
        _check_estimable(points, "VI")
        given = _covariance(points)
    matrix = np.array(given, dtype=np.float64, order="C")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not np.isfinite(matrix).all():
        raise ValueError(f"metric_params[{name!r}] must be a finite square matrix; got shape {matrix.shape}.")
    if name == "VI":
        return matrix
    # Inverting the correlations keeps a column in small units from being taken for noise.
    spreads = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.inf))
    units = np.outer(spreads, spreads)
    return np.linalg.pinv(matrix / units, rcond=1e-13) / units


def _covariance(points: FloatArray) -> FloatArray:
    # The mean of a constant column may round away from its value, so it is clipped.
    mean = np.clip(points.mean(axis=0, dtype=np.float64), points.min(axis=0), points.max(axis=0))
    centred = (points[span] - mean for span in _spans(points))
    return np.asarray(sum(block.T @ block for block in centred)) / (len(points) - 1)


def _spans(points: FloatArray) -> list[slice]:
    """Cut the rows into blocks, so that an array which is searched in place is never copied whole."""
    return blocks(len(points), _CELLS_AT_ONCE // points.shape[1])


# Exact distances


def formula_of(metric: Metric) -> int | None:
    """Return the code of a metric's compiled formula, if it has one."""
    if metric.options or (metric.weights is not None and metric.name in ("cosine", "correlation")):
        return None
    return _FORMULAS.get(metric.name)


def scoring_arguments(metric: Metric, points: AnyArray) -> tuple[int, float, FloatArray, AnyArray]:
    """Return what compiled code needs to score dense rows: the formula, its power, its table and the rows."""
    formula = _FORMULAS[metric.name]
    if metric.inverse_covariance is not None:
        table = metric.inverse_covariance.reshape(-1)
    elif metric.weights is None:
        table = _ones(points.shape[1])
    elif formula in (distance.HAMMING, distance.JACCARD):
        # These divide by the sum of the weights, which must not overflow.
        table = near_one(metric.weights)
    else:
        table = metric.weights
    return formula, metric.p, read_only(table), read_only(points)


def score_lists(
    metric: Metric,
    points: Points,
    queries: Points,
    starts: IntArray,
    counts: IntArray,
    rows: IntArray,
    distances: FloatArray,
) -> None:
    """Write the distance from each query to each of its listed rows. The metric must have a compiled formula."""
    lists = starts, counts, rows, distances
    if sparse.issparse(queries):
        score_sparse_pairs(_FORMULAS[metric.name], metric.p, as_lists(points), as_lists(queries), *lists)
    else:
        distance.score_pairs(*scoring_arguments(metric, points), as_float64(queries), *lists)


def all_distances(metric: Metric, points: Points, queries: Points) -> FloatArray:
    """Compute a new matrix of shape (queries, points). A pair that has no distance gets infinity."""
    count, size = queries.shape[0], points.shape[0]
    if formula_of(metric) is not None:
        distances = np.empty(count * size)
        starts = np.arange(count + 1) * size
        rows = np.tile(np.arange(size), count)
        score_lists(metric, points, queries, starts, np.full(count, size), rows, distances)
        return distances.reshape(count, size)
    matrix = np.array(_by_other_library(metric, points, queries), dtype=np.float64, order="C")
    matrix[np.isnan(matrix)] = 0 if metric.name in _ZERO_OVER_ZERO else np.inf
    return matrix


def _by_other_library(metric: Metric, points: Points, queries: Points) -> FloatArray:
    """Have SciPy or scikit-learn compute the distances, on values that are scaled so that they cannot overflow."""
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
    elif max(np.abs(points).max(), np.abs(queries).max()) > 2.0**990:
        # The remaining metrics are ratios of sums of cells, which a common factor does not change.
        points, queries = points * 2.0**-32, queries * 2.0**-32
    if metric.weights is None:
        return cdist(queries, points, metric.name)
    if metric.name != "canberra":
        # All but Canberra's metric divide by the weights, so their scale does not matter.
        return cdist(queries, points, metric.name, w=near_one(metric.weights))
    if not 1e-290 < (metric.weights.max() or 1) < 1e290:
        raise ValueError("Canberra distances would lie beyond the range of float64. Rescale metric_params['w'].")
    return cdist(queries, points, metric.name, w=metric.weights)


def _check_squares(points: FloatArray, queries: FloatArray) -> None:
    """scikit-learn's ``nan_euclidean`` squares the cells without any guard."""
    largest = max(np.fmax.reduce(np.abs(each), axis=None, initial=0) for each in (points, queries))
    if largest and not 1e-150 < largest < 1e150:
        raise ValueError(f"The square of {largest:g} is beyond the range of float64. Rescale X, or drop metric_params.")


# Arrays in the forms that compiled code takes. Each other dtype, layout or read-only flag would be compiled again.


def as_float64(queries: Points) -> FloatArray:
    """Return queries as a writeable, C-ordered float64 array."""
    return np.array(queries, np.float64, order="C", copy=None if queries.flags.writeable else True)


def read_only(values: AnyArray) -> AnyArray:
    """Return a read-only view, so that one compiled variant serves arrays from every source, memory maps included."""
    view = np.ascontiguousarray(values).view()
    view.setflags(write=False)
    return view.view(_HALF_BITS) if view.dtype == np.float16 else view


def as_lists(matrix: Points) -> SparseRows:
    """Return the three arrays of a CSR matrix."""
    starts = np.require(matrix.indptr, np.int64, ["C", "W"])
    members = np.require(matrix.indices, np.int32 if matrix.shape[1] <= 2**31 else np.int64, ["C", "W"])
    return SparseRows(starts, members, np.require(matrix.data, None, ["C", "W"]))


def near_one(values: AnyArray) -> FloatArray:
    """Scale a vector, or each row, by the power of two that brings its largest value just under 1. This is exact."""
    exponents = np.frexp(np.abs(values).max(axis=-1, keepdims=True))[1]
    return np.ldexp(values, -exponents, dtype=np.float64)


@functools.lru_cache(maxsize=8)
def _ones(count: int) -> FloatArray:
    return read_only(np.ones(count))
