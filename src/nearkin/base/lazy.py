"""The base of the lazy models, which learn by storing their rows. It fits, changes, queries and saves those rows."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, IntArray, Points, State
from nearkin.base.batches import (
    allowed_rows,
    checked_columns,
    export_columns,
    restored_columns,
    rows_with_ids,
    with_saved_ids,
)
from nearkin.base.fitted import all_or_nothing, fitting
from nearkin.base.targets import check_same_order
from nearkin.base.validation import (
    check_count,
    check_finite,
    check_jobs,
    check_labels,
    check_points,
    check_row_weights,
)
from nearkin.search.choice import IndexChoice
from nearkin.search.index import STORED_TYPES
from nearkin.search.metric import Metric
from nearkin.storage.container import is_mapped
from nearkin.storage.pickling import HasState
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store


class LazyEstimator(HasState, BaseEstimator):
    """A model that keeps its rows in ``_store``.

    A change swaps in a new snapshot as its last step, and a query reads ``_store`` once, in ``_lookup``. So each query
    sees the state before or after any change.
    """

    _store: Store
    max_instances: int | None
    n_jobs: int | None

    def __sklearn_is_fitted__(self) -> bool:
        return "_store" in self.__dict__

    @property
    def ids_(self) -> AnyArray:
        """The id of each stored row, oldest first."""
        return self._snapshot().column("ids").copy()

    @property
    def n_samples_fit_(self) -> int:
        """The number of stored rows."""
        return len(self._snapshot())

    def fit(self, X: Data, y: Data, sample_weight: Data = None, ids: Data = None, groups: Data = None) -> Self:
        """Store a copy of the rows, and settle what is ``"auto"``.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Scales each row's weight. A row takes one place in a neighbourhood whatever its weight.
        ids : array-like of int, str or UUID, optional
            A unique id for each row, for ``explain``, ``among`` and ``remove``. By default, its position.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together. Wherever a row is left out of its own neighbours, its whole group is.
        """
        with fitting(self, X, y):
            self._adopt(self._stored(X, y, sample_weight, ids, groups))
        return self

    def add(self, X: Data, y: Data = None, ids: Data = None, sample_weight: Data = None, groups: Data = None) -> Self:
        """Store more rows. Scales and settings stay as ``fit`` chose them. A rejected call changes nothing.

        Parameters
        ----------
        X, y : array-like
            The rows and their targets, as for ``fit``. New classes are welcome.
        ids : array-like of int, str or UUID, optional
            An unused id for each row. By default, ids count on from the highest so far.
        sample_weight : array-like of shape (rows,), optional
            The rows' weights; 1 by default.
        groups : array-like of shape (rows,), optional
            The rows' groups, if ``fit`` was given groups. By default, each row is a group of its own.
        """
        check_same_order(X, y)
        with self._changeable().change_lock:
            self._store = self._with_rows(self._store, X, y, sample_weight, ids, groups)
        return self

    def upsert(
        self, X: Data, y: Data = None, ids: Data = None, sample_weight: Data = None, groups: Data = None
    ) -> Self:
        """Replace the rows whose ids are stored, and add the others. A rejected call changes nothing.

        A replaced row keeps its position, and no query finds it missing in between.

        Parameters
        ----------
        X, y, sample_weight
            As for ``add``.
        ids : array-like of int, str or UUID
            An id for each row. A table model can also take them from its ``id_column``.
        groups : array-like of shape (rows,), optional
            As for ``add``. By default, a replaced row stays in its group.
        """
        check_same_order(X, y)
        with self._changeable().change_lock:
            self._store = self._with_rows(self._store, X, y, sample_weight, ids, groups, replaces=True)
        return self

    def remove(self, ids: Data) -> Self:
        """Forget rows. If any id is unknown, or no row would be left, nothing is removed.

        Parameters
        ----------
        ids : array-like of int, str or UUID
            Ids, as in ``ids_`` or from ``kneighbors(..., return_ids=True)``; not positions.
        """
        with self._changeable().change_lock:
            store = self._store
            rows = rows_with_ids(store, ids)
            if len(rows) == len(store):
                raise ValueError(f"Removing all {len(store)} rows would leave nothing to predict from.")
            self._store = self._without_rows(store, rows)
        return self

    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """``add``, in scikit-learn's spelling. On a model that is not fitted yet, ``fit``.

        Parameters
        ----------
        X, y, sample_weight
            As for ``add``.
        """
        if self.__sklearn_is_fitted__():
            return self.add(X, y, sample_weight=sample_weight)
        # Not every model's ``fit`` takes weights.
        return self.fit(X, y) if sample_weight is None else self.fit(X, y, sample_weight=sample_weight)

    # Fitting

    def _check_settings(self) -> None:
        check_jobs(self.n_jobs)
        if self.max_instances is not None:
            check_count("max_instances", self.max_instances)

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> Points:
        return check_points(self, X, reset=reset, copy=copy)

    def _batch(self, X: Data, y: Data, sample_weight: Data, ids: Data = None, groups: Data = None) -> Batch:
        """Check and copy the rows that ``fit`` was given."""
        points = self._check_points(X, reset=True, copy=True)
        return Batch(points, *checked_columns(self, points.shape[0], y, sample_weight, ids, groups))

    def _stored(self, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data) -> Store:
        """Make the first store from the arguments of ``fit``."""
        self._check_settings()
        batch = self._batch(X, y, sample_weight, ids, groups)
        if sample_weight is not None:
            # A later batch may have only zero weights, but the first may not.
            check_row_weights(batch.columns["weights"], batch.points.shape[0])
        return self._within_window(self._first_store(batch)).compact()

    def _first_store(self, batch: Batch) -> Store:
        """Settle the metric, the index and any scales."""
        raise NotImplementedError

    def _adopt(self, store: Store) -> None:
        """Answer from this store from now on. A subclass first settles whatever it chooses from the rows."""
        self._store = store

    # Asking

    def _snapshot(self) -> Store:
        if "_store" not in self.__dict__:
            check_is_fitted(self)
        return self._store

    def _points(self, X: Data, store: Store, *, copy: bool = False) -> Points:
        """Check queries or new rows, and bring them into the form in which the store holds its own."""
        points = self._check_points(X, reset=False, copy=copy)
        # Compiled code checks no bounds, so the width is compared with the store's as well as the model's.
        if points.shape[1] != store.width:
            raise ValueError(f"X has {points.shape[1]} columns, but the stored rows have {store.width}. Fit again.")
        return points

    def _lookup(self, X: Data, among: Data = None) -> Lookup:
        """Check the queries. ``X=None`` asks for each stored row, which is left out of its own answer."""
        store = self._snapshot()
        if X is None:
            lookup = Lookup.of_stored(store, self.n_jobs)
        else:
            queries = self._points(X, store)
            # Sparse queries for dense rows are made dense later, so any metric takes them.
            if isinstance(queries, np.ndarray) or store.is_sparse or store.metric.name == "precomputed":
                store.metric.check(queries)
            lookup = Lookup(store, queries, n_jobs=self.n_jobs)
        if among is None:
            return lookup
        if not len(rows := allowed_rows(store, among)):
            raise ValueError(f"among allows 0 of the {len(store):,} stored rows, so there is nothing to predict from.")
        return lookup.among(rows)

    # Changing

    def _changeable(self) -> Store:
        store = self._snapshot()
        points = store.segments[0].points
        # A read-only array that is searched in place still belongs to the caller.
        is_borrowed = store.choice.is_in_place and not (store.is_sparse or points.flags.writeable or is_mapped(points))
        if store.metric.name == "precomputed" or is_borrowed:
            raise ValueError("Rows cannot be added or removed with precomputed distances or in place. Fit again.")
        return store

    def _later_batch(
        self, store: Store, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data, replaces: bool
    ) -> Batch:
        """Check and copy the rows that ``add`` or ``upsert`` was given."""
        points = store.conform(self._points(X, store, copy=True))
        store.metric.check(points)
        rows = points.shape[0]
        return Batch(points, *checked_columns(self, rows, y, sample_weight, ids, groups, store, replaces=replaces))

    def _with_rows(
        self, store: Store, X: Data, y: Data, sample_weight: Data, ids: Data, groups: Data, *, replaces: bool = False
    ) -> Store:
        batch = self._later_batch(store, X, y, sample_weight, ids, groups, replaces)
        return self._within_window(store.added(batch, self.n_jobs))

    def _without_rows(self, store: Store, rows: IntArray) -> Store:
        return store.removed(rows, self.n_jobs)

    def _within_window(self, store: Store) -> Store:
        """Remove the oldest rows that are beyond ``max_instances``."""
        excess = 0 if self.max_instances is None else len(store) - check_count("max_instances", self.max_instances)
        return self._without_rows(store, np.arange(excess)) if excess > 0 else store

    # Saving

    def _export(self) -> dict[str, Any]:
        store = self._snapshot()
        return {"points": store.points, "metric": store.metric.export(), **export_columns(store)}

    def _restore(self, state: State) -> None:
        points, metric = _restored_points(state["points"]), Metric.restore(state["metric"])
        check_finite(points, "X", allow_nan=metric.name == "nan_euclidean")
        metric.check(points)
        if metric.name == "precomputed" and points.shape[0] != points.shape[1]:
            raise ValueError("Precomputed distances must be square.")
        batch = Batch(points, *restored_columns(self, state, points.shape[0]))
        choice = IndexChoice.restore(state["index"], points, metric)
        self._store = with_saved_ids(Store(batch, metric, choice), state)
        self.n_features_in_ = points.shape[1]
        if choice.goal and not choice.goal.is_trained:
            # The first query must not wait for the training.
            self._store.build_index(self.n_jobs)


class LazyClassifier(ClassifierMixin, LazyEstimator):
    """A lazy model whose classes come and go with its rows."""

    @property
    def classes_(self) -> Any:
        """The stored classes, sorted; with several outputs, a list of such arrays."""
        classes = [labels.classes for labels in self._snapshot().labels]
        return classes if len(classes) > 1 else classes[0]

    @property
    def class_count_(self) -> Any:
        """The number of stored rows in each of ``classes_``; with several outputs, a list of such arrays."""
        counts = [labels.sizes.copy() for labels in self._snapshot().labels]
        return counts if len(counts) > 1 else counts[0]

    def partial_fit(self, X: Data, y: Data = None, classes: Data = None, sample_weight: Data = None) -> Self:  # type: ignore[override]
        """``add``, in scikit-learn's spelling. On a model that is not fitted yet, ``fit``.

        Parameters
        ----------
        X, y, sample_weight
            As for ``add``.
        classes : array-like, optional
            Classes that are in ``classes_`` from now on, even without rows.
        """
        if classes is None:
            return super().partial_fit(X, y, sample_weight)
        if not self.__sklearn_is_fitted__():
            with all_or_nothing(self):
                self._store = self._declaring(super().partial_fit(X, y, sample_weight)._store, classes)
            return self
        with self._changeable().change_lock:
            self._store = self._with_rows(self._declaring(self._store, classes), X, y, sample_weight, None, None)
        return self

    def _declaring(self, store: Store, classes: Any) -> Store:
        """Return the store with these classes in use, whether or not any row has them."""
        by_output = classes if len(store.labels) > 1 else [classes]
        declared = []
        for labels, given in zip(store.labels, by_output, strict=True):
            declared.append(labels.with_rows(check_labels(self, given, len(given)), declare=True)[1])
        return store.replace(labels=tuple(declared))


def _restored_points(points: Points) -> Points:
    if sparse.issparse(points):
        points = sparse.csr_array(points, dtype=np.float64, copy=True)
        points.check_format(full_check=True)
        points.sum_duplicates()
    else:
        dtype = None if points.dtype in STORED_TYPES else np.float64
        points = np.require(points, dtype, ["C"] if is_mapped(points) else ["C", "W"])
    if points.ndim != 2 or 0 in points.shape:
        raise ValueError(f"The stored points have shape {points.shape}.")
    return points
