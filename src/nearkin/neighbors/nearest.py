"""The two kinds of query, for the k nearest rows and for those within a radius, and ``NearestNeighbors``."""

import copy
import numbers
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from scipy import sparse
from sklearn import get_config

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin._errors import RowError
from nearkin.base.batches import allowed_mask
from nearkin.base.conversion import span_in_seconds
from nearkin.base.fitted import fitting
from nearkin.base.targets import check_same_order
from nearkin.base.validation import needs_no_conversion
from nearkin.neighbors.base import MetricArgument, NeighborsBase
from nearkin.neighbors.vote import object_array
from nearkin.search.approximate.goal import RecallGoal
from nearkin.search.choice import IndexChoice
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store

if TYPE_CHECKING:
    from nearkin.data.conditions import Where
    from nearkin.neighbors.metadata import Metadata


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
        # A bad n_neighbors gets its own error later.
        k = int(self.n_neighbors) if isinstance(self.n_neighbors, numbers.Integral) else 5
        return replace(super()._index_choice, goal=None if self.recall is None else RecallGoal(self.recall, k))

    def _choice_for(self, tuning_queries: Data, store: Store) -> IndexChoice:
        if store.choice.goal is None:
            raise ValueError("tuning_queries needs a recall to tune for, such as recall=0.95.")
        queries = store.conform(self._points(tuning_queries, store))
        store.metric.check(queries)
        return replace(store.choice, goal=store.choice.goal.for_queries(queries))

    def _fit(self, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data, tuning_queries: Data) -> Self:
        with fitting(self, X, y):
            self._adopt(self._tuned_on(tuning_queries, self._stored(X, y, sample_weight, ids, groups)))
        return self

    def _tuned_on(self, tuning_queries: Data, store: Store) -> Store:
        return store if tuning_queries is None else store.with_choice(self._choice_for(tuning_queries, store))

    def refit(self) -> Self:
        """Build the index anew from the rows now stored. With ``recall``, this trains and tunes it.

        It is never needed for the answers to be right: changes take effect at once, and retrain the index bit by bit.
        Call it after a large change, to have the quickest index now. Queries go on meanwhile.
        """
        with self._snapshot().change_lock:
            store = self._store.with_choice(self._store.choice.untrained())
            store.build_index(self.n_jobs)
            self._store = store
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
        """Find the nearest stored rows, ordered by distance and then by row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True
            Whether to give the distances too.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. There must be at least ``n_neighbors``. A boolean Series that is indexed by
            id is matched by its index.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions among all the stored rows, or ids.
        """
        return self._kneighbors(X, n_neighbors, return_distance, among, return_ids)

    def _kneighbors(self, X: Any, n_neighbors: int | None, return_distance: bool, among: Data, return_ids: bool) -> Any:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        store, answer = self._snapshot(), None
        if among is None and type(k) is int and needs_no_conversion(self, X, reset=False):
            prepared = store.prepared_search(k, self.n_jobs)
            # Compiled code checks no bounds, so the width is compared with the store's as well as the model's.
            if prepared is not None and X.shape[1] == store.width:
                answer = prepared.nearest(X)
        if answer is None:
            lookup = self._lookup(X)
            if among is not None:
                lookup = lookup.restricted(allowed_mask(lookup.store, among))
            store, answer = lookup.store, nearest(lookup, k)
        distances, rows = answer
        if return_ids or store.origins is not None:
            rows = named_rows(store, rows.reshape(-1), return_ids).reshape(rows.shape)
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
        lookup = self._lookup(X)
        distances, rows = nearest(lookup, self.n_neighbors if n_neighbors is None else n_neighbors)
        return matrix_graph(distances, rows, len(lookup.store), mode)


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
        lookup = self._lookup(X)
        if among is not None:
            lookup = lookup.restricted(allowed_mask(lookup.store, among))
        found = _within(lookup, self.radius if radius is None else radius, sort_results)
        rows = object_array(named_rows(lookup.store, found.rows, return_ids), found.starts)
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
        lookup = self._lookup(X)
        return _graph(_within(lookup, self.radius if radius is None else radius, sort_results), len(lookup.store), mode)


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

    @property
    def metadata_columns_(self) -> list[str]:
        """The names of the columns that ``where`` can use."""
        # In this class, a store's `learned` is the description of the metadata, or None if fit was given none.
        metadata = self._snapshot().learned
        return [] if metadata is None else list(metadata.columns)

    def fit(  # type: ignore[override]
        self,
        X: Data,
        y: Data = None,
        ids: Data = None,
        groups: Data = None,
        tuning_queries: Data = None,
        metadata: Data = None,
    ) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns), or a column of vectors
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        ids : array-like of int, str or UUID, optional
            A unique id for each row, for ``return_ids``, ``among``, ``upsert`` and ``remove``. By default, its number.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        tuning_queries : array-like of shape (queries, columns), optional
            A few hundred of your queries, on which ``recall`` is then tuned and measured. Up to 1,000 are kept.
        metadata : table, dict of columns or list of records, optional
            Cells for each row of ``X``, in the same order, by which ``where`` can pick rows.
        """
        if metadata is None:
            return self._fit(X, None, None, ids, groups, tuning_queries)
        with fitting(self, X, metadata):
            self._check_settings()
            batch = self._batch(X, None, None, ids, groups)
            description, columns = _metadata_class().of(metadata)
            store = self._first_store(_with_metadata(batch, columns)).replace(learned=description)
            self._adopt(self._tuned_on(tuning_queries, self._within_window(store).compact()))
        return self

    def add(
        self,
        X: Data,
        y: Data = None,
        ids: Data = None,
        sample_weight: Data = None,
        groups: Data = None,
        metadata: Data = None,
    ) -> Self:
        """Store more rows. A rejected call changes nothing.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns), or a column of vectors
            The rows.
        y, sample_weight : ignored
            Accepted so that all lazy models are changed alike.
        ids : array-like of int, str or UUID, optional
            An unused id for each row. By default, ids count on from the highest so far.
        groups : array-like of shape (rows,), optional
            The rows' groups, if ``fit`` was given groups. By default, each row is a group of its own.
        metadata : table, dict of columns or list of records, optional
            The rows' cells, if ``fit`` was given metadata. A column that is left out has missing cells.
        """
        return self._change(X, ids, groups, metadata, replaces=False)

    def upsert(
        self,
        X: Data,
        y: Data = None,
        ids: Data = None,
        sample_weight: Data = None,
        groups: Data = None,
        metadata: Data = None,
    ) -> Self:
        """Replace the rows whose ids are stored, and add the others. A rejected call changes nothing.

        A replaced row keeps its position, and no query finds it missing in between.

        Parameters
        ----------
        X, y, sample_weight
            As for ``add``.
        ids : array-like of int, str or UUID
            An id for each row.
        groups, metadata
            As for ``add``. A replaced row keeps its group, and its cell in each column, unless a new one is given.
        """
        return self._change(X, ids, groups, metadata, replaces=True)

    def kneighbors(
        self,
        X: Data = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        among: Data = None,
        return_ids: bool = False,
        where: "Where" = None,
    ) -> Any:
        """Find the nearest stored rows, ordered by distance and then by row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), optional
            By default, each stored row, which is then not its own neighbour.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True
            Whether to give the distances too.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. Without ``where``, there must be at least ``n_neighbors``. A boolean Series
            that is indexed by id is matched by its index.
        return_ids : bool, default=False
            Give ids in place of positions, ready for ``remove`` and ``among``.
        where : dict or callable, optional
            Conditions on the metadata that a row must meet, such as ``{"tenant": "acme", "year": (2020, None)}``. Each
            is a value, a list of values, a range ``(low, high)`` or a function of the cell. A function of the whole
            row works too. Places that it leaves empty have an infinite distance, and the position -1 or the id None.

        Returns
        -------
        distances : ndarray of shape (queries, n_neighbors)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, n_neighbors)
            Positions among all the stored rows, or ids.
        """
        if where is None:
            return self._kneighbors(X, n_neighbors, return_distance, among, return_ids)
        lookup = self._lookup(X)
        store = lookup.store
        if store.learned is None:
            raise ValueError("where picks rows by their metadata, but fit was given none. Call fit(X, metadata=...).")
        k = _positive_k(self.n_neighbors if n_neighbors is None else n_neighbors)
        allowed = store.learned.matching(store, where)
        if among is not None:
            allowed = allowed & allowed_mask(store, among)
        lookup = lookup.restricted(allowed)
        found = lookup.nearest(k)
        distances, rows = found.with_rows(named_rows(lookup.store, found.rows, False)).padded(k)
        if return_ids:
            ids = store.take("ids", np.maximum(rows, 0).ravel()).reshape(rows.shape)
            rows = np.where(rows < 0, np.array(None), ids) if (rows < 0).any() else ids
        return (distances, rows) if return_distance else rows

    def _change(self, X: Data, ids: Data, groups: Data, metadata: Data, *, replaces: bool) -> Self:
        check_same_order(X, metadata)
        with self._changeable().change_lock:
            store = self._store
            batch = self._later_batch(store, X, None, None, ids, groups, replaces)
            if store.learned is not None:
                old_rows = store.rows_of(batch.columns["ids"]) if replaces else np.full(batch.points.shape[0], -1)
                batch = _with_metadata(batch, store.learned.later_columns(metadata, store, old_rows))
            elif metadata is not None:
                raise ValueError("The stored rows have no metadata. Give metadata to fit first.")
            self._store = self._within_window(store.added(batch, self.n_jobs))
        return self

    def _export(self) -> dict[str, Any]:
        # The copy holds one snapshot, so the rows and their metadata agree even if another thread changes this model.
        frozen = copy.copy(self)
        store = frozen._snapshot()
        metadata = None if store.learned is None else store.learned.export(store)
        return NeighborsBase._export(frozen) | {"metadata": metadata}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        if state["metadata"] is not None:
            description, columns = _metadata_class().restore(state["metadata"], len(self._store))
            self._store = self._store.with_columns(**columns).replace(learned=description)


def checked_k(k: object, lookup: Lookup) -> int:
    """Return ``k`` if the store has so many rows to offer. Under ``among``, return at most as many as are allowed."""
    k, store = _positive_k(k), lookup.store
    if lookup.allowed is not None:
        return min(k, int(np.count_nonzero(lookup.allowed)))
    if store.origins is not None:  # The store holds only the rows that `among` allows.
        return min(k, len(store))
    leaves_out = lookup.left_out is not None
    available = len(store) - 1 if leaves_out else len(store)
    if k > available:
        raise ValueError(
            f"Expected n_neighbors {'<' if leaves_out else '<='} n_samples_fit, but n_neighbors = {k}, "
            f"n_samples_fit = {len(store)}, n_samples = {len(lookup)}"
        )
    if store.metric.name == "precomputed" and sparse.issparse(graph := lookup.points()):
        _check_enough_stored(graph, k, lookup.left_out)
    return k


def nearest(lookup: Lookup, k: int) -> tuple[FloatArray, IntArray]:
    """Find the k nearest rows. Returns their distances and their rows, each of shape (queries, k)."""
    if (offered := checked_k(k, lookup)) < k:
        raise ValueError(f"n_neighbors = {k}, but among allows only {offered} rows.")
    found = lookup.nearest(offered)
    if len(found.rows) < k * len(found):
        lacking = f", with its own group left out, only {found.sizes.min()} rows may answer."
        raise RowError(f"n_neighbors = {k}, but for ", int(found.sizes.argmin()), None, lacking)
    return found.as_matrices()


def named_rows(store: Store, rows: IntArray, by_id: bool) -> AnyArray:
    """Name rows as users know them: by their ids, or by their positions among all the stored rows."""
    if by_id:
        return store.take("ids", rows)
    return rows if store.origins is None else store.origins[rows]


def matrix_graph(distances: FloatArray, rows: IntArray, stored: int, mode: str) -> Points:
    """Turn neighbours of shape (queries, k) into a CSR matrix with a column for each of the ``stored`` rows."""
    starts = np.arange(len(rows) + 1) * rows.shape[1]
    return _graph(Neighborhoods(starts, rows.reshape(-1), distances.reshape(-1)), stored, mode)


def _metadata_class() -> "type[Metadata]":
    """Reading a table needs pandas, which a search without metadata should not wait for."""
    from nearkin.neighbors.metadata import Metadata

    return Metadata


def _with_metadata(batch: Batch, columns: dict[str, AnyArray]) -> Batch:
    rows = batch.points.shape[0]
    for cells in columns.values():
        if len(cells) != rows:
            raise ValueError(f"metadata has {len(cells):,} rows, but X has {rows:,}. It needs one for each row of X.")
    return batch._replace(columns=batch.columns | columns)


def _positive_k(k: object) -> int:
    """Refuse a k that is not a positive integer, with scikit-learn's messages."""
    # Testing for a plain int takes a tenth of the time that ``isinstance`` does, so it comes first.
    if not (type(k) is int or isinstance(k, numbers.Integral)):
        raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
    if int(k) <= 0:
        raise ValueError(f"Expected n_neighbors > 0. Got {k}")
    return int(k)


def _within(lookup: Lookup, radius: Data, by_distance: bool) -> Neighborhoods:
    """Find the rows within a radius, ordered by distance or else by row."""
    seconds = span_in_seconds(radius)
    radii = np.asarray(radius if seconds is None else seconds, dtype=np.float64)
    least = -np.inf if lookup.store.metric.name == "inner_product" else 0
    if radii.shape not in ((), (len(lookup),)) or not (radii >= least).all():
        raise ValueError(f"radius must be a non-negative number, or {len(lookup)} of them; got {radius!r}.")
    found = replace(lookup, radius=radii).all(saturate=True)
    if by_distance:
        return found
    graph = sparse.csr_array((found.distances, found.rows, found.starts), shape=(len(lookup), len(lookup.store)))
    graph.sort_indices()
    return Neighborhoods(found.starts, graph.indices.astype(np.int64, copy=False), graph.data)


def _check_enough_stored(graph: Points, k: int, own_rows: IntArray | None) -> None:
    """Refuse a precomputed graph in which some query has fewer than k distances, not counting that to its own row."""
    sizes = np.diff(graph.indptr)
    if own_rows is not None:
        queries = np.repeat(np.arange(len(sizes)), sizes)
        sizes = np.bincount(queries[graph.indices != own_rows[queries]], minlength=len(sizes))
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
