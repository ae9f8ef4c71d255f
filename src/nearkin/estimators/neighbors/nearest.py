"""scikit-learn's neighbour searches: the shared base, the two query mixins and ``NearestNeighbors``."""

import numbers
import warnings
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config

from nearkin._arrays import Data, FloatArray, Points
from nearkin._errors import RowError
from nearkin.estimators.base.fitted import all_or_nothing
from nearkin.estimators.base.lazy import LazyEstimator
from nearkin.estimators.base.validation import check_choice, check_count, check_finite, check_points, check_positive
from nearkin.learn.neighbors.vote import object_array
from nearkin.search.choice import ALGORITHMS
from nearkin.search.in_place import row_blocks
from nearkin.search.metric import resolve_metric
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.snapshot import Store

_NAMED_POWERS = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


class NeighborsBase(LazyEstimator):
    """Fitting for every estimator that takes scikit-learn's search arguments."""

    algorithm: str
    leaf_size: int
    metric: Any
    metric_params: dict[str, Any] | None
    p: float | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    @property
    def effective_metric_(self) -> Any:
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

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> Points:
        if self.metric == "precomputed" and sparse.issparse(X) and X.format in ("bsr", "dia", "dok"):
            raise TypeError(
                f"Sparse matrix in {X.format!r} format is not supported due to its handling of explicit zeros."
            )
        allow_nan = self.metric == "nan_euclidean"
        return check_points(self, X, reset=reset, accept_sparse=True, allow_nan=allow_nan, copy=copy, keep_bytes=True)

    def _check_in_place(self, X: Data) -> Points:
        if not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf") or self.max_instances is not None:
            raise ValueError("algorithm='in_place' needs a 2-D numeric array or memory map, and no max_instances.")
        self._check_points(X[:1], reset=True)
        for span in row_blocks(X):
            check_finite(X[span], "X", allow_nan=self.metric == "nan_euclidean", first_row=span.start)
        return X

    def _check_settings(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        check_count("leaf_size", self.leaf_size)
        if not isinstance(self.metric_params, dict | None):
            raise ValueError(f"metric_params must be a dict or None; got {self.metric_params!r}.")
        if "p" in (self.metric_params or {}) and self.p is not None:
            message = "Parameter p is found in metric_params. The corresponding parameter from __init__ is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=4)

    def _fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        with all_or_nothing(self):
            self._store = self._first_store(X, y, sample_weight)
        return self

    def _first_store(self, X: Data, y: Data, sample_weight: Data) -> Store:
        self._check_settings()
        if self.algorithm == "in_place":
            points = self._check_in_place(X)
        else:
            points = self._check_points(_points_of(X), reset=True, copy=True)
        metric = resolve_metric(self.metric, self.p, self.metric_params, points)
        if metric.name == "precomputed" and points.shape[0] != points.shape[1]:
            raise ValueError(
                f"Precomputed matrix must be square. Input is a {points.shape[0]}x{points.shape[1]} matrix."
            )
        if metric.name == "precomputed" and self.max_instances is not None:
            raise ValueError("max_instances cannot be used with precomputed distances.")
        store = self._fit_store(points, y, sample_weight, metric, self.algorithm)
        self._prepare(store)
        return store

    def _prepare(self, store: Store) -> None:
        """The work of ``fit`` beyond storing."""
        store.segments[0].built(self.n_jobs)


class KNeighborsMixin(NeighborsBase):
    """Queries for the k nearest rows."""

    n_neighbors: int

    def kneighbors(self, X: Data = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest stored rows, ordered by (distance, row).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions among the stored rows; ``ids_[rows]`` are their ids.
        """
        distances, rows = self._nearest(self._snapshot(), X, n_neighbors)
        return (distances, rows) if return_distance else rows

    def kneighbors_graph(self, X: Data = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """The neighbours as a CSR matrix of shape (queries, stored rows), of ones or of distances."""
        store = self._snapshot()
        distances, rows = self._nearest(store, X, n_neighbors)
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        return _graph(Neighborhoods(starts, rows.reshape(-1), distances.reshape(-1)), len(store), mode)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_neighbors is not None:
            check_count("n_neighbors", self.n_neighbors)

    def _checked_k(self, k: Any, store: Store, queries: Points | None) -> int:
        if not isinstance(k, numbers.Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if int(k) <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        if int(k) > len(store) - (queries is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if queries is None else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {len(store)}, n_samples = {len(store) if queries is None else queries.shape[0]}"
            )
        graph = store.points if queries is None and store.metric.name == "precomputed" else queries
        if store.metric.name == "precomputed" and sparse.issparse(graph):
            _check_enough_stored(graph, int(k), without_own=queries is None)
        return int(k)

    def _nearest(self, store: Store, X: Data, n_neighbors: int | None) -> tuple[FloatArray, Any]:
        queries = self._queries(X, store)
        k = self._checked_k(self.n_neighbors if n_neighbors is None else n_neighbors, store, queries)
        lookup = self._lookup_type(store, queries, k, n_jobs=self.n_jobs)
        distances, rows = np.empty((len(lookup), k)), np.empty((len(lookup), k), dtype=np.int64)
        for span, found in lookup.rows():
            if len(found) == len(lookup):
                return found.as_matrices()
            distances[span], rows[span] = found.as_matrices()
        return distances, rows


class RadiusNeighborsMixin(NeighborsBase):
    """Queries for the rows within a radius."""

    radius: float

    def radius_neighbors(
        self, X: Data = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the stored rows at most ``radius`` away.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        radius : float or array-like of shape (queries,), optional
            By default, the estimator's.
        return_distance : bool, default=True
        sort_results : bool, default=False
            Whether to order each list by (distance, row) rather than by row.

        Returns
        -------
        distances : ndarray of shape (queries,), of arrays
            Only with ``return_distance``.
        rows : ndarray of shape (queries,), of arrays
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self._within(self._snapshot(), X, radius, sort_results)
        rows = object_array(found.rows, found.starts)
        return (object_array(found.distances, found.starts), rows) if return_distance else rows

    def radius_neighbors_graph(
        self, X: Data = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """The neighbours as a CSR matrix of shape (queries, stored rows), of ones or of distances."""
        store = self._snapshot()
        return _graph(self._within(store, X, radius, sort_results), len(store), mode)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.radius is not None:
            check_positive("radius", self.radius, allow_zero=True, allow_infinity=True)

    def _within(self, store: Store, X: Data, radius: Any, by_distance: bool) -> Neighborhoods:
        radius = self.radius if radius is None else radius
        queries = self._queries(X, store)
        count = len(store) if queries is None else queries.shape[0]
        radii = np.asarray(radius, dtype=np.float64)
        if radii.shape not in ((), (count,)) or not (radii >= 0).all():
            raise ValueError(f"radius must be a non-negative number, or {count} of them; got {radius!r}.")
        found = self._lookup_type(store, queries, radius=radii, n_jobs=self.n_jobs).all()
        if by_distance:
            return found
        graph = sparse.csr_array((found.distances, found.rows, found.starts), shape=(count, len(store)))
        graph.sort_indices()
        return Neighborhoods(found.starts, graph.indices.astype(np.int64, copy=False), graph.data)


class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Exact search for the nearest stored rows, or for those within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
    radius : float, default=1.0
    algorithm : {"auto", "brute", "kd_tree", "ball_tree", "in_place"}, default="auto"
        Only speed depends on it. ``"brute"`` is the SIMD scan, and ``"ball_tree"`` means ``"auto"``.
        ``"in_place"`` keeps no copy: it reads ``X``, such as a memory map, block by block for every search.
    leaf_size : int, default=30
        Accepted for scikit-learn's sake. Leaves are sized for the CPU's registers.
    metric : str or callable, default="minkowski"
        Any name that scikit-learn accepts, or ``"great_circle"``: (latitude, longitude) in degrees, distances in km.
    p : float, default=2
        Minkowski's power: any number above 0, or infinity.
    metric_params : dict, optional
        Such as ``{"w": attribute_weights}``, ``{"V": variances}`` or ``{"VI": inverse_covariance}``.
    n_jobs : int, optional
        Threads. ``None`` means every core that the process may use, capped by ``OMP_NUM_THREADS``.
    max_instances : int, optional
        Keep only this many of the newest rows.

    Examples
    --------
    >>> from nearkin import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]]).kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.n_neighbors, self.radius = n_neighbors, radius
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances

    def fit(self, X: Data, y: Data = None) -> Self:
        """Store a copy of ``X``, an array, table or sparse matrix of shape (rows, columns). ``y`` is ignored."""
        return self._fit(X)


def _points_of(X: Data) -> Data:
    """scikit-learn also fits on a fitted search, or on one of its trees."""
    if isinstance(X, NeighborsBase):
        return X._snapshot().points
    return np.asarray(X.data) if hasattr(X, "get_tree_stats") else X


def _check_enough_stored(graph: Points, k: int, without_own: bool) -> None:
    sizes = np.diff(graph.indptr)
    if without_own:
        rows = np.repeat(np.arange(len(sizes)), sizes)
        sizes = np.bincount(rows[graph.indices != rows], minlength=len(sizes))
    if sizes.min() < k:
        raise RowError(
            f"{k} neighbors per samples are required, but some samples have only {sizes.min()} neighbors in "
            "precomputed graph matrix, such as ",
            sizes.argmin(),
            None,
            ". Ask for fewer, or recompute the graph.",
        )


def _graph(found: Neighborhoods, stored: int, mode: str) -> Any:
    if mode not in ("connectivity", "distance"):
        raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead')
    values = found.distances if mode == "distance" else np.ones(len(found.rows))
    kind = sparse.csr_array if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix
    return kind((values, found.rows, found.starts), shape=(len(found), stored))
