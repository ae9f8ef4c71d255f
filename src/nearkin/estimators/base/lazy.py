"""The base of the lazy models, for which learning is storing: adding, removing and exporting rows."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin.estimators.base.labels import Labels
from nearkin.estimators.base.validation import (
    check_count,
    check_finite,
    check_ids,
    check_jobs,
    check_labels,
    check_points,
    check_row_weights,
    check_targets,
)
from nearkin.search.metric import Metric
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store


class LazyEstimator(BaseEstimator):
    """A model that keeps its rows in ``_store``, with the columns ``ids``, ``weights`` and (if any) ``targets``.

    ``fit`` checks its points, settles the metric and calls ``_fit_store``. A change swaps in a new snapshot as its
    last step, and a query reads ``_store`` once, so each query sees the state before or after any change.
    """

    _store: Store
    # A model whose rows lie on other machines has another way to search them.
    _lookup_type = Lookup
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

    def add(self, X: Data, y: Data = None, ids: Data = None, sample_weight: Data = None) -> Self:
        """Store more rows. Scales and settings stay as ``fit`` chose them. A rejected call changes nothing.

        Parameters
        ----------
        X, y : array-like
            The rows and their targets, as for ``fit``. New classes are welcome.
        ids : array-like of int or str, optional
            An unused id for each row. By default, ids count on from the highest so far.
        sample_weight : array-like of shape (rows,), optional
            The rows' weights; 1 by default.
        """
        with self._changeable().change_lock:
            self._store = self._with_rows(self._store, X, y, ids, sample_weight)
        return self

    def remove(self, ids: Data) -> Self:
        """Forget the rows with these ids. If any id is unknown, or no row would be left, nothing is removed."""
        with self._changeable().change_lock:
            store, wanted = self._store, check_ids(ids, unique=False)
            rows = store.rows_of(wanted)
            if (rows < 0).any():
                raise ValueError(f"No stored row has the id {wanted.tolist()[rows.argmin()]!r}.")
            rows = np.unique(rows)
            if len(rows) == len(store):
                raise ValueError(f"Removing all {len(store)} rows would leave nothing to predict from.")
            self._store = self._without_rows(store, rows)
        return self

    def partial_fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """``add``, in scikit-learn's spelling. On a model that is not fitted yet, ``fit``."""
        if self.__sklearn_is_fitted__():
            return self.add(X, y, sample_weight=sample_weight)
        return self.fit(X, y) if sample_weight is None else self.fit(X, y, sample_weight=sample_weight)

    def _check_points(self, X: Data, *, reset: bool, copy: bool = False) -> Points:
        """Points to store or to query with."""
        return check_points(self, X, reset=reset, copy=copy)

    def _check_targets(self, y: Data, rows: int, store: Store | None) -> tuple[dict[str, AnyArray], Any]:
        """The columns for new rows' targets, and the store's facts once they are in."""
        return {}, None

    def _facts_without(self, store: Store, rows: IntArray) -> Any:
        """The store's facts once these rows are gone, or ``None`` if they stay the same."""
        return None

    def _snapshot(self) -> Store:
        if "_store" not in self.__dict__:
            check_is_fitted(self)
        return self._store

    def _queries(self, X: Data, store: Store) -> Points | None:
        """Checked queries, or ``None`` for leave-one-out."""
        if X is None:
            return None
        queries = _as_wide_as_stored(self._check_points(X, reset=False), store)
        if store.is_sparse or store.metric.name == "precomputed" or not sparse.issparse(queries):
            store.metric.check(queries)
        return queries

    def _fit_store(
        self, points: Points, y: Data, sample_weight: Data, metric: Metric, algorithm: str = "auto", ids: Data = None
    ) -> Store:
        """The first snapshot, from points that the caller has checked and gives up. It is not yet assigned."""
        check_jobs(self.n_jobs)
        metric.check(points)
        columns, facts = self._columns(points.shape[0], y, ids, sample_weight, None)
        return self._within_window(Store(points, columns, metric, algorithm, facts)).compact()

    def _changeable(self) -> Store:
        store = self._snapshot()
        if store.metric.name == "precomputed" or store.algorithm == "in_place":
            raise ValueError("Rows cannot be added or removed with precomputed distances or in place. Fit again.")
        return store

    def _with_rows(self, store: Store, X: Data, y: Data, ids: Data, sample_weight: Data) -> Store:
        points = store.conform(_as_wide_as_stored(self._check_points(X, reset=False, copy=True), store))
        store.metric.check(points)
        columns, facts = self._columns(points.shape[0], y, ids, sample_weight, store)
        return self._within_window(store.added(points, columns, facts))

    def _without_rows(self, store: Store, rows: IntArray) -> Store:
        return store.removed(rows, self._facts_without(store, rows))

    def _within_window(self, store: Store) -> Store:
        excess = 0 if self.max_instances is None else len(store) - check_count("max_instances", self.max_instances)
        return self._without_rows(store, np.arange(excess)) if excess > 0 else store

    def _columns(
        self, rows: int, y: Data, ids: Data, sample_weight: Data, store: Store | None
    ) -> tuple[dict[str, AnyArray], Any]:
        columns, facts = self._check_targets(y, rows, store)
        weights = check_row_weights(sample_weight, rows, allow_all_zero=store is not None)
        columns["weights"] = np.broadcast_to(1.0, rows) if weights is None else weights
        if ids is not None:
            columns["ids"] = given = check_ids(ids, rows)
            if store is not None and (taken := store.rows_of(given) >= 0).any():
                raise ValueError(f"The id {given.tolist()[taken.argmax()]!r} is already stored. Remove that row first.")
        return columns, facts

    def _export(self) -> dict[str, Any]:
        store = self._snapshot().compact()
        weights = store.column("weights")
        return {
            "points": store.points,
            "ids": store.column("ids"),
            "next_id": store.next_id,
            "weights": None if (weights == 1).all() else weights,
            "metric": store.metric.export(),
            **self._export_targets(store),
        }

    def _export_targets(self, store: Store) -> dict[str, Any]:
        return {}

    def _restore(self, state: Mapping[str, Any]) -> None:
        points, metric = _restored_points(state["points"]), Metric.restore(state["metric"])
        check_finite(points, "X", allow_nan=metric.name == "nan_euclidean")
        metric.check(points)
        rows = points.shape[0]
        if metric.name == "precomputed" and rows != points.shape[1]:
            raise ValueError("Precomputed distances must be square.")
        weights = check_row_weights(state["weights"], rows, allow_all_zero=True)
        columns, facts = self._restore_targets(state, rows)
        columns.update(ids=check_ids(state["ids"], rows), weights=np.ones(rows) if weights is None else weights)
        self._store = Store(points, columns, metric, "auto", facts, check_count("next_id", state["next_id"], 0))
        self.n_features_in_ = points.shape[1]

    def _restore_targets(self, state: Mapping[str, Any], rows: int) -> tuple[dict[str, AnyArray], Any]:
        return self._check_targets(state.get("targets"), rows, None)


class LazyRegressor(RegressorMixin, LazyEstimator):
    """Targets are float64, of shape (rows,) or (rows, outputs)."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _check_targets(self, y: Data, rows: int, store: Store | None) -> tuple[dict[str, AnyArray], Any]:
        return {"targets": _shaped_like_stored(check_targets(self, y, rows), store)}, None

    def _export_targets(self, store: Store) -> dict[str, Any]:
        return {"targets": store.column("targets")}


class LazyClassifier(ClassifierMixin, LazyEstimator):
    """Targets are codes of shape (rows, outputs), and the store's facts are a ``Labels`` for each output."""

    @property
    def classes_(self) -> Any:
        """The stored classes, sorted; with several outputs, a list of such arrays."""
        classes = [labels.classes for labels in self._snapshot().facts]
        return classes if len(classes) > 1 else classes[0]

    def partial_fit(self, X: Data, y: Data = None, classes: Data = None, sample_weight: Data = None) -> Self:  # type: ignore[override]
        """``add``, in scikit-learn's spelling. ``classes`` are in ``classes_`` from now on, even without rows."""
        if classes is None:
            return super().partial_fit(X, y, sample_weight)
        if not self.__sklearn_is_fitted__():
            self._store = self._declaring(super().partial_fit(X, y, sample_weight)._store, classes)
            return self
        with self._changeable().change_lock:
            self._store = self._with_rows(self._declaring(self._store, classes), X, y, None, sample_weight)
        return self

    def _declaring(self, store: Store, classes: Data) -> Store:
        given = [check_labels(self, each, len(each)) for each in (classes if len(store.facts) > 1 else [classes])]
        pairs = zip(store.facts, given, strict=True)
        return store.with_facts(tuple(labels.with_rows(each, declare=True)[1] for labels, each in pairs))

    def _check_targets(self, y: Data, rows: int, store: Store | None) -> tuple[dict[str, AnyArray], Any]:
        given = check_labels(self, y, rows)
        if given.ndim == 2 and (given.shape[1] == 1 or not self.__sklearn_tags__().target_tags.multi_output):
            given = column_or_1d(given, warn=True)
        outputs = _shaped_like_stored(given.reshape(rows, -1), store).T
        known = [Labels.none(each) for each in outputs] if store is None else store.facts
        codes, facts = zip(*(labels.with_rows(each) for labels, each in zip(known, outputs, strict=True)), strict=True)
        return {"targets": np.column_stack(codes)}, facts

    def _facts_without(self, store: Store, rows: IntArray) -> Any:
        gone = store.take("targets", rows).T
        return tuple(labels.without_rows(codes) for labels, codes in zip(store.facts, gone, strict=True))

    def _export_targets(self, store: Store) -> dict[str, Any]:
        codes = store.column("targets")
        return {
            "classes": [labels.classes for labels in store.facts],
            "declared": [labels.declared[labels.codes_in_use] for labels in store.facts],
            "targets": np.column_stack([labels.class_of_code[codes[:, at]] for at, labels in enumerate(store.facts)]),
        }

    def _restore_targets(self, state: Mapping[str, Any], rows: int) -> tuple[dict[str, AnyArray], Any]:
        codes, facts = np.array(state["targets"], dtype=np.int64), []
        if codes.shape != (rows, len(state["classes"])) or not codes.size:
            raise ValueError("There must be one label per row and output.")
        for column, classes, declared in zip(codes.T, state["classes"], state["declared"], strict=True):
            if not (0 <= column.min() <= column.max() < len(classes) and np.shape(classes) == np.shape(declared)):
                raise ValueError("A label lies outside the classes.")
            facts.append(
                Labels(np.array(classes), np.bincount(column, minlength=len(classes)), np.array(declared, bool))
            )
        return {"targets": codes}, tuple(facts)


def _as_wide_as_stored(points: Points, store: Store) -> Points:
    """A failed ``fit`` can leave its width on the estimator, and compiled code checks no bounds."""
    if points.shape[1] != store.width:
        raise ValueError(f"X has {points.shape[1]} columns, but the stored rows have {store.width}. Fit again.")
    return points


def _shaped_like_stored(targets: AnyArray, store: Store | None) -> AnyArray:
    if store is None:
        return targets
    shape = store.segments[0].columns["targets"].shape[1:]
    if targets.size != len(targets) * np.prod(shape):
        raise ValueError(f"y has {targets.size // len(targets)} outputs, but the model has {int(np.prod(shape))}.")
    return targets.reshape(len(targets), *shape)


def _restored_points(points: Any) -> FloatArray:
    if sparse.issparse(points):
        points = sparse.csr_array(points, dtype=np.float64, copy=True)
        points.check_format(full_check=True)
        points.sum_duplicates()
    else:
        points = np.require(points, None if points.dtype in (np.uint8, np.float32) else np.float64, ["C", "W"])
    if points.ndim != 2 or 0 in points.shape:
        raise ValueError(f"The stored points have shape {points.shape}.")
    return points
