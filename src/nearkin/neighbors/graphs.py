"""Neighbour graphs, as transformers and as functions."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from nearkin._arrays import Data, Points
from nearkin.base.validation import check_choice
from nearkin.neighbors.base import MetricArgument, NeighborsBase
from nearkin.neighbors.nearest import KNeighborsMixin, NearestNeighbors, RadiusNeighborsMixin, matrix_graph


class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    mode: str

    def fit(self, X: Data, y: Data = None, ids: Data = None, groups: Data = None) -> Self:  # type: ignore[override]
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        ids : array-like of int or str, optional
            A unique id for each row, for ``return_ids``, ``among`` and ``remove``. By default, its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        """
        return super().fit(X, None, None, ids, groups)

    def _check_settings(self) -> None:
        check_choice("mode", self.mode, ("connectivity", "distance"))
        super()._check_settings()

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


class KNeighborsTransformer(_GraphTransformer, KNeighborsMixin):
    """Turn rows into a sparse graph of their nearest stored rows, for steps with ``metric="precomputed"``.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    n_neighbors : int, default=5
        With ``mode="distance"`` there is one more, since a stored row is its own nearest neighbour.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, max_instances, recall
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from nearkin import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit([[0], [2], [9]]).transform([[3]]).toarray()
    array([[3., 1., 0.]])
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricArgument = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
        recall: float | None = None,
    ) -> None:
        self.mode, self.n_neighbors = mode, n_neighbors
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances, self.recall = n_jobs, max_instances, recall

    def fit(  # type: ignore[override]
        self, X: Data, y: Data = None, ids: Data = None, groups: Data = None, tuning_queries: Data = None
    ) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X, y, ids, groups, tuning_queries
            As for `NearestNeighbors.fit`.
        """
        return self._fit(X, None, None, ids, groups, tuning_queries)

    def transform(self, X: Data) -> Points:
        """A CSR matrix of shape (queries, stored rows), each row ordered by distance.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns)
            The queries.
        """
        return self.kneighbors_graph(X, self._entries_per_row, self.mode)

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Data) -> Points:
        """``fit`` and ``transform``. Each row is among its own neighbours, however many copies it has.

        Parameters
        ----------
        X, y, **fit_params
            As for ``fit``.
        """
        return _graph_with_own_rows(self.fit(X, y, **fit_params), X, self._entries_per_row, self.mode)

    @property
    def _entries_per_row(self) -> int:
        """A graph of distances has one more, since each stored row is its own nearest neighbour."""
        return self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors


class RadiusNeighborsTransformer(_GraphTransformer, RadiusNeighborsMixin):
    """Turn rows into a sparse graph of the stored rows within a radius, for steps with ``metric="precomputed"``.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    radius : float, default=1.0
        Rows at most this far away are neighbours.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, max_instances
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2).fit([[0], [2], [9]]).transform([[3]]).toarray()
    array([[0., 1., 0.]])
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricArgument = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.mode, self.radius = mode, radius
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances

    def transform(self, X: Data) -> Points:
        """A CSR matrix of shape (queries, stored rows), each row ordered by distance.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns)
            The queries.
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)


def kneighbors_graph(
    X: Data,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: MetricArgument = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Points:
    """The graph from each row of ``X`` to its nearest rows, as a CSR matrix of shape (rows, rows).

    Parameters
    ----------
    X : array-like or sparse matrix of shape (rows, columns), or a fitted `NearestNeighbors`
        The rows.
    n_neighbors : int
        The neighbours of each row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the entries are ones or distances.
    metric, p, metric_params, n_jobs
        As for `NearestNeighbors`.
    include_self : bool or "auto", default=False
        Whether each row is one of its own neighbours. ``"auto"`` makes it so for ``mode="connectivity"`` only.

    Examples
    --------
    >>> from nearkin import kneighbors_graph
    >>> kneighbors_graph([[0], [2], [9]], 1, mode="distance").toarray()
    array([[0., 2., 0.],
           [2., 0., 0.],
           [0., 7., 0.]])
    """
    search, queries = _search(X, mode, include_self, n_jobs, metric=metric, p=p, metric_params=metric_params)
    if queries is None:
        return search.kneighbors_graph(None, n_neighbors, mode)
    return _graph_with_own_rows(search, queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Data,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: MetricArgument = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Points:
    """The graph from each row of ``X`` to the rows within a radius.

    Parameters
    ----------
    X, mode, metric, p, metric_params, include_self, n_jobs
        As for `kneighbors_graph`.
    radius : float
        Rows at most this far away are neighbours.

    Examples
    --------
    >>> from nearkin import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [2], [9]], 3).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    search, queries = _search(X, mode, include_self, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return search.radius_neighbors_graph(queries, radius, mode)


def _graph_with_own_rows(search: KNeighborsMixin, X: Data, k: int, mode: str) -> Points:
    """The graph of the rows that the search was fitted on, in which each row is among its own neighbours."""
    distances, rows = search.kneighbors(X, k)
    # `max_instances` may have dropped the earliest rows, whose positions then come out negative.
    n_dropped = len(rows) - search.n_samples_fit_
    own = np.arange(len(rows)) - n_dropped
    # A row with k or more earlier copies is not found for itself, so it takes the place of the last of them.
    is_crowded_out = (own >= 0) & (distances[:, -1] == 0) & (rows != own[:, None]).all(axis=1)
    rows[is_crowded_out, -1] = own[is_crowded_out]
    return matrix_graph(distances, rows, search.n_samples_fit_, mode)


def _search(X: Data, mode: str, include_self: bool | str, n_jobs: int | None, **metric: Any) -> tuple[Any, Data]:
    """A fitted search, and the queries that include or leave out each row itself."""
    if not (isinstance(include_self, bool | np.bool_) or include_self == "auto"):
        raise ValueError(f"include_self must be True, False or 'auto'; got {include_self!r}.")
    if isinstance(X, NeighborsBase):
        for name, value in metric.items():
            if value != getattr(X, name):
                raise ValueError(f"Got {value} for {name}, while the estimator has {getattr(X, name)} for it.")
        search, X = X, X._snapshot().points
    else:
        search = NearestNeighbors(n_jobs=n_jobs, **metric).fit(X)
    if include_self == "auto":
        include_self = mode == "connectivity"
    return search, X if include_self else None
