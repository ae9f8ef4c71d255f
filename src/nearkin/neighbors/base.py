"""Fitting for every estimator that takes scikit-learn's search arguments."""

import numbers
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import Tags

from nearkin._arrays import AnyArray, Data, Points
from nearkin.base.contract import Sharding
from nearkin.base.lazy import LazyEstimator
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_distance,
    check_finite,
    check_points,
)
from nearkin.neighbors.vote import WEIGHTINGS
from nearkin.search.choice import ALGORITHMS, IndexChoice
from nearkin.search.index import row_blocks
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Batch, Store

MetricArgument = str | Callable[..., float]
Weights = str | Callable[[AnyArray], AnyArray]
_NAMED_POWERS = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


class NeighborsBase(LazyEstimator):
    """Checks the metric and the algorithm, stores the rows, and builds their index."""

    algorithm: str
    leaf_size: int
    metric: MetricArgument
    metric_params: dict[str, Any] | None
    p: float | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    @property
    def effective_metric_(self) -> MetricArgument:
        """The metric in use: Minkowski without weights is named for its p, where that has a name."""
        metric = self._snapshot().metric
        if self.metric != "minkowski" or metric.weights is not None:
            return self.metric
        return _NAMED_POWERS.get(metric.p, self.metric)

    @property
    def effective_metric_params_(self) -> dict[str, Any]:
        """``metric_params``, with ``p`` and ``w`` filled in for Minkowski."""
        params = dict(self.metric_params or {})
        if self.effective_metric_ == "minkowski":
            return {**params, "p": params.get("p", self.p), "w": params.get("w")}
        return {} if self.metric == "minkowski" else params

    @property
    def _index_choice(self) -> IndexChoice:
        return IndexChoice(check_choice("algorithm", self.algorithm, ALGORITHMS))

    def _sharding(self) -> Sharding:
        if self.metric == "precomputed":
            raise ValueError("Sharded cannot use metric='precomputed'.")
        return Sharding(self._index_choice, self.metric, self.p, self.metric_params)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_count("leaf_size", self.leaf_size)
        if self._index_choice.is_in_place and self.max_instances is not None:
            raise ValueError("algorithm='in_place' cannot be used with max_instances.")
        if not isinstance(self.metric_params, dict | None):
            raise ValueError(f"metric_params must be a dict or None; got {self.metric_params!r}.")
        if "p" in (self.metric_params or {}) and self.p is not None:
            message = "Parameter p is found in metric_params. The corresponding parameter from __init__ is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=4)
        if (k := getattr(self, "n_neighbors", None)) is not None:
            check_count("n_neighbors", k)
        if (radius := getattr(self, "radius", None)) is not None:
            self._checked_radius(radius)

    def _checked_radius(self, radius: Any) -> float:
        # The "distance" of this metric is minus the inner product, so it can be negative.
        if self.metric == "inner_product" and isinstance(radius, numbers.Real) and float(radius) < 0:
            return float(radius)
        return check_distance("radius", radius, allow_zero=True, allow_infinity=True)

    def _require_distance(self, purpose: str) -> None:
        """Refuse the inner product, which only ranks rows, where ``purpose`` needs a real distance."""
        if self.metric == "inner_product":
            raise ValueError(f"{purpose} needs a true distance, which metric='inner_product' is not. Try 'cosine'.")

    def _checked_weights(self, weights: Weights | None) -> Weights:
        """A named weighting or a callable. ``None`` means uniform, as in scikit-learn."""
        if callable(weights):
            return weights
        if (name := check_choice("weights", "uniform" if weights is None else weights, WEIGHTINGS)) != "uniform":
            self._require_distance(f"weights={name!r}")
        return name

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> Points:
        if reset and copy and self.algorithm == "in_place":
            return self._checked_in_place(X)
        layout = getattr(X, "format", None) if sparse.issparse(X) else None
        if self.metric == "precomputed" and layout in ("bsr", "dia", "dok"):
            raise TypeError(
                f"Sparse matrix in {layout!r} format is not supported due to its handling of explicit zeros."
            )
        if reset:
            X = _points_of(X)
        allow_nan = self.metric == "nan_euclidean"
        return check_points(self, X, reset=reset, accept_sparse=True, allow_nan=allow_nan, copy=copy, keep_narrow=True)

    def _checked_in_place(self, X: Data) -> Points:
        """The caller's own array, checked but not copied. The view is read-only, so that nothing here changes it."""
        if not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"):
            raise ValueError("algorithm='in_place' needs a 2-D numeric array or memory map.")
        self._check_points(X[:1], reset=True)
        for span in row_blocks(X):
            check_finite(X[span], "X", allow_nan=self.metric == "nan_euclidean", first_row=span.start)
        return np.broadcast_to(X, X.shape)  # Unlike `read_only`, this never copies, whatever the layout.

    def _first_store(self, batch: Batch) -> Store:
        metric = resolve_metric(self.metric, self.p, self.metric_params, batch.points)
        rows, width = batch.points.shape
        if metric.name == "precomputed" and rows != width:
            raise ValueError(f"Precomputed matrix must be square. Input is a {rows}x{width} matrix.")
        if metric.name == "precomputed" and self.max_instances is not None:
            raise ValueError("max_instances cannot be used with precomputed distances.")
        metric.check(batch.points)
        return Store(batch, metric, self._index_choice)

    def _needs_index(self, store: Store) -> bool:
        return True

    def _adopt(self, store: Store) -> None:
        if self._needs_index(store):
            store.build_index(self.n_jobs)
        super()._adopt(store)


def _points_of(X: Any) -> Data:
    """The rows in ``X``, which scikit-learn also allows to be a fitted search or a tree."""
    if isinstance(X, NeighborsBase):
        return X._snapshot().points
    return np.asarray(X.data) if hasattr(X, "query_radius") else X
