"""scikit-learn's two kinds of query, and ``NearestNeighbors``, which answers both."""

import numbers
from dataclasses import replace
from typing import Any, Literal, Self, overload

import numpy as np
from scipy import sparse
from sklearn import get_config

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._errors import RowError
from nearkin.base.conversion import span_in_seconds
from nearkin.base.fitted import fitting
from nearkin.neighbors.base import MetricArgument, NeighborsBase
from nearkin.neighbors.vote import object_array
from nearkin.search.approximate.goal import RecallGoal
from nearkin.search.choice import IndexChoice
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store


class KNeighborsMixin(NeighborsBase):
    """Queries for the k nearest rows."""

    n_neighbors: int
    recall: float | None = None

    @property
    def recall_(self) -> float:
        """The recall that the index reached against the exact search when it was tuned; 1 if the search is exact."""
        store = self._snapshot()
        return 1.0 if store.choice.goal is None else store.measured_recall(self.n_jobs)

    @property
    def _index_choice(self) -> IndexChoice:
        k = int(self.n_neighbors) if isinstance(self.n_neighbors, numbers.Integral) else 5
        return replace(super()._index_choice, goal=None if self.recall is None else RecallGoal(self.recall, k))

    def _choice_for(self, tuning_queries: Data, store: Store) -> IndexChoice:
        if store.choice.goal is None:
            raise ValueError("tuning_queries needs a recall to tune for, such as recall=0.95.")
        store.metric.check(queries := store.conform(self._points(tuning_queries, store)))
        return replace(store.choice, goal=store.choice.goal.for_queries(queries))

    def _fit(self, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data, tuning_queries: Data) -> Self:
        with fitting(self, X, y):
            store = self._stored(X, y, sample_weight, ids, groups)
            self._adopt(store if tuning_queries is None else store.with_choice(self._choice_for(tuning_queries, store)))
        return self

    @overload
    def kneighbors(
        self,
        X: Data = ...,
        n_neighbors: int | None = ...,
        return_distance: Literal[True] = ...,
        *,
        among: Data = ...,
        return_ids: bool = ...,
    ) -> tuple[FloatArray, AnyArray]: ...

    @overload
    def kneighbors(
        self,
        X: Data = ...,
        n_neighbors: int | None = ...,
        return_distance: bool = ...,
        *,
        among: Data = ...,
        return_ids: bool = ...,
    ) -> AnyArray | tuple[AnyArray, AnyArray]: ...

    def kneighbors(
        self,
        X: Data = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        among: Data = None,
        return_ids: bool = False,
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """Find the nearest stored rows, ordered by (distance, row).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True
            Whether to give the distances too.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. There must be at least ``n_neighbors``.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions among all the stored rows, or ids.
        """
        asked = self._lookup(X, among, allow_none=True)
        distances, rows = nearest(asked, self.n_neighbors if n_neighbors is None else n_neighbors)
        rows = named_rows(asked.store, rows.reshape(-1), return_ids).reshape(rows.shape)
        return (distances, rows) if return_distance else rows

    def kneighbors_graph(self, X: Data = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Points:
        """The neighbours as a CSR matrix of shape (queries, stored rows).

        Parameters
        ----------
        X, n_neighbors
            As for ``kneighbors``.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.
        """
        asked = self._lookup(X)
        return matrix_graph(
            *nearest(asked, self.n_neighbors if n_neighbors is None else n_neighbors), len(asked.store), mode
        )


class RadiusNeighborsMixin(NeighborsBase):
    """Queries for the rows within a radius."""

    radius: float

    @overload
    def radius_neighbors(
        self,
        X: Data = ...,
        radius: Data = ...,
        return_distance: Literal[True] = ...,
        sort_results: bool = ...,
        *,
        among: Data = ...,
        return_ids: bool = ...,
    ) -> tuple[AnyArray, AnyArray]: ...

    @overload
    def radius_neighbors(
        self,
        X: Data = ...,
        radius: Data = ...,
        return_distance: bool = ...,
        sort_results: bool = ...,
        *,
        among: Data = ...,
        return_ids: bool = ...,
    ) -> AnyArray | tuple[AnyArray, AnyArray]: ...

    def radius_neighbors(
        self,
        X: Data = None,
        radius: Data = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        among: Data = None,
        return_ids: bool = False,
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """Find the stored rows at most ``radius`` away.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        radius : float or array-like of shape (queries,), optional
            By default, the estimator's.
        return_distance : bool, default=True
            Whether to give the distances too.
        sort_results : bool, default=False
            Whether to order each list by (distance, row) rather than by row.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.

        Returns
        -------
        distances : ndarray of shape (queries,), of arrays
            Only with ``return_distance``.
        rows : ndarray of shape (queries,), of arrays
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        asked = self._lookup(X, among, allow_none=True)
        found = _within(asked, self.radius if radius is None else radius, sort_results)
        rows = object_array(named_rows(asked.store, found.rows, return_ids), found.starts)
        return (object_array(found.distances, found.starts), rows) if return_distance else rows

    def radius_neighbors_graph(
        self, X: Data = None, radius: Data = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Points:
        """The neighbours as a CSR matrix of shape (queries, stored rows).

        Parameters
        ----------
        X, radius, sort_results
            As for ``radius_neighbors``.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the entries are ones or distances.
        """
        asked = self._lookup(X)
        return _graph(_within(asked, self.radius if radius is None else radius, sort_results), len(asked.store), mode)


class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Search for the nearest stored rows, or for those within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many rows ``kneighbors`` finds by default.
    radius : float, default=1.0
        How far ``radius_neighbors`` reaches by default.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree", "in_place"}, default="auto"
        Only speed depends on it. ``"brute"`` is the SIMD scan, and ``"ball_tree"`` means ``"auto"``.
        ``"in_place"`` keeps no copy: it reads ``X``, such as a memory map, block by block for every search.
    leaf_size : int, default=30
        Accepted for scikit-learn's sake. Leaves are sized for the CPU's registers.
    metric : str or callable, default="minkowski"
        Any name that scikit-learn accepts, or ``"great_circle"``: (latitude, longitude) in degrees, distances in km.
        With ``"inner_product"`` the distance is minus the product, so that smaller is still nearer.
    p : float, default=2
        Minkowski's power: any number above 0, or infinity.
    metric_params : dict, optional
        Such as ``{"w": attribute_weights}``, ``{"V": variances}`` or ``{"VI": inverse_covariance}``.
    n_jobs : int, optional
        Threads. ``None`` means every core that the process may use, capped by ``OMP_NUM_THREADS``.
    max_instances : int, optional
        Keep only this many of the newest rows.
    recall : float, optional
        The share of the true ``n_neighbors`` to find, such as 0.95, for a quicker search of many long vectors.
        ``fit`` then builds an approximate index and tunes it against the exact search. Distances and radius queries
        stay exact. By default, and wherever such an index would not help, the whole search is exact.

    Attributes
    ----------
    recall_ : float
        The recall measured in tuning; 1 if the search is exact.

    Examples
    --------
    >>> from nearkin import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]]).kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricArgument = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
        recall: float | None = None,
    ) -> None:
        self.n_neighbors, self.radius = n_neighbors, radius
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances, self.recall = n_jobs, max_instances, recall

    def fit(  # type: ignore[override]
        self, X: Data, y: Data = None, ids: Data = None, groups: Data = None, tuning_queries: Data = None
    ) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns), or a column of vectors
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        ids : array-like of int or str, optional
            A unique id for each row, for ``return_ids``, ``among`` and ``remove``. By default, its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        tuning_queries : array-like of shape (queries, columns), optional
            A few hundred queries to reach ``recall`` on, if yours are unlike the stored rows. Up to 1,000 are kept.
        """
        return self._fit(X, None, None, ids, groups, tuning_queries)


def checked_k(k: object, asked: Lookup) -> int:
    """``k``, if the store has so many rows to offer. A store that ``among`` has narrowed offers what it has."""
    store, leaves_out = asked.store, asked.left_out is not None
    if not isinstance(k, numbers.Integral):
        raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
    if int(k) <= 0:
        raise ValueError(f"Expected n_neighbors > 0. Got {k}")
    if store.origins is not None:
        return min(int(k), len(store))
    if int(k) > len(store) - leaves_out:
        raise ValueError(
            f"Expected n_neighbors {'<' if leaves_out else '<='} n_samples_fit, but n_neighbors = {k}, "
            f"n_samples_fit = {len(store)}, n_samples = {len(asked)}"
        )
    if store.metric.name == "precomputed" and sparse.issparse(graph := asked.points()):
        _check_enough_stored(graph, int(k), without_own=asked.left_out)
    return int(k)


def nearest(asked: Lookup, k: int) -> tuple[FloatArray, IntArray]:
    """Distances and rows, each of shape (queries, k)."""
    if checked_k(k, asked) < k:
        raise ValueError(f"n_neighbors = {k}, but among allows only {len(asked.store)} rows.")
    distances, rows = np.empty((len(asked), k)), np.empty((len(asked), k), dtype=np.int64)
    for span, found in replace(asked, k=int(k)).rows(saturate=True):
        if found.entries < k * len(found):
            lacking = f", with its own group left out, only {found.sizes.min()} rows may answer."
            raise RowError(f"n_neighbors = {k}, but for ", span.start + found.sizes.argmin(), None, lacking)
        if len(found) == len(asked):
            return found.as_matrices()
        distances[span], rows[span] = found.as_matrices()
    return distances, rows


def named_rows(store: Store, rows: IntArray, by_id: bool) -> AnyArray:
    """Rows as users know them: by id, or by position among all the stored rows."""
    return store.take("ids", rows) if by_id else rows if store.origins is None else store.origins[rows]


def matrix_graph(distances: FloatArray, rows: IntArray, stored: int, mode: str) -> Points:
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    return _graph(Neighborhoods(starts, rows.reshape(-1), distances.reshape(-1)), stored, mode)


def _within(asked: Lookup, radius: Data, by_distance: bool) -> Neighborhoods:
    radii = np.asarray(radius if (seconds := span_in_seconds(radius)) is None else seconds, dtype=np.float64)
    least = -np.inf if asked.store.metric.name == "inner_product" else 0
    if radii.shape not in ((), (len(asked),)) or not (radii >= least).all():
        raise ValueError(f"radius must be a non-negative number, or {len(asked)} of them; got {radius!r}.")
    found = replace(asked, radius=radii).all(saturate=True)
    if by_distance:
        return found
    graph = sparse.csr_array((found.distances, found.rows, found.starts), shape=(len(asked), len(asked.store)))
    graph.sort_indices()
    return Neighborhoods(found.starts, graph.indices.astype(np.int64, copy=False), graph.data)


def _check_enough_stored(graph: Points, k: int, without_own: IntArray | None) -> None:
    sizes = np.diff(graph.indptr)
    if without_own is not None:
        rows = np.repeat(np.arange(len(sizes)), sizes)
        sizes = np.bincount(rows[graph.indices != without_own[rows]], minlength=len(sizes))
    if sizes.min() < k:
        raise RowError(
            f"{k} neighbors per samples are required, but some samples have only {sizes.min()} neighbors in "
            "precomputed graph matrix, such as ",
            sizes.argmin(),
            None,
            ". Ask for fewer, or recompute the graph.",
        )


def _graph(found: Neighborhoods, stored: int, mode: str) -> Points:
    if mode not in ("connectivity", "distance"):
        raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead')
    values = found.distances if mode == "distance" else np.ones(len(found.rows))
    kind = sparse.csr_array if get_config()["sparse_interface"] == "sparray" else sparse.csr_matrix
    return kind((values, found.rows, found.starts), shape=(len(found), stored))
