"""k-NN classification of raw tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import column_or_1d

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.base.labels import Labels
from nearkin.estimators.base.validation import check_labels
from nearkin.estimators.neighbors.uncertainty import ConformalSets
from nearkin.estimators.tables.base import TableModel, warn_if_stale
from nearkin.estimators.tables.explanation import table_explanation
from nearkin.search.neighborhoods import Neighborhoods, starts_of
from nearkin.store.leave_out import LeaveOut
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters
from nearkin.tables.prediction import Search


class TableClassifier(ClassifierMixin, TableModel, ConformalSets):
    """k-NN classification of a raw table, with learned attribute weights and calibrated probabilities.

    Columns may hold numbers, booleans, categories, ordered categories, dates, free text or latitudes and longitudes,
    with missing cells anywhere. Later tables are matched by column name.

    Parameters
    ----------
    n_neighbors : int or "auto", default="auto"
    attribute_weights : "auto", "uniform" or dict, default="auto"
        Learned, equal, or a factor for each named column's standardised differences (1 for the others).
    id_column : str, optional
        The column of unique row ids, which ``explain`` shows and ``remove`` takes. By default, ids count from 0.
    column_types : dict, optional
        Overrides inferred types by column name: ``"number"``, ``"boolean"``, ``"category"``, ``"ordered"`` or a list
        of levels in order, ``"date"``, ``"text"``, ``"latitude"`` with ``"longitude"``, ``"id"`` (shown but not
        compared) or ``"ignore"`` (not stored).
    weights : str, default="auto"
        Or a named weighting of `KNeighborsClassifier`.
    metric : {"auto", "manhattan", "euclidean"}, default="auto"
    random_state : int, RandomState or None, default=0
        Draws the folds and the sample that weights are learned on.
    max_instances : int, optional
        Keep only this many of the newest rows.
    n_jobs : int, optional
        Threads; by default every core.

    Attributes
    ----------
    attribute_weights_ : dict
    column_types_ : dict
    notes_ : list of str
    n_neighbors_, weights_, metric_
        The settings in use.
    classes_ : ndarray of shape (classes,)

    Examples
    --------
    >>> from nearkin import TableClassifier, load_penguins
    >>> penguins = load_penguins()
    >>> X, y = penguins.drop(columns="species"), penguins["species"]
    >>> model = TableClassifier().fit(X[1:], y[1:])
    >>> model.predict(X[:1]).tolist(), model.column_types_["island"]
    (['Adelie'], 'category')
    """

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        *,
        attribute_weights: Any = "auto",
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        weights: str = "auto",
        metric: str = "auto",
        random_state: Any = 0,
        max_instances: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.metric = n_neighbors, weights, metric
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs

    @property
    def classes_(self) -> AnyArray:
        """The stored classes, sorted."""
        return self._classes(self._snapshot())[0]

    def predict(self, X: Data) -> AnyArray:
        """Labels of shape (queries,): the arg-max of ``predict_proba``. ``X=None`` leaves out each stored row."""
        store = self._snapshot()
        return self._classes(store)[0][self._estimates(store, X).argmax(axis=1)]

    def predict_proba(self, X: Data) -> FloatArray:
        """Probabilities of shape (queries, classes), calibrated by leave-one-out and never exactly 0 or 1."""
        store = self._snapshot()
        warn_if_stale(store.facts)
        return self._estimates(store, X)

    def explain(self, X: Data) -> Explanation:
        """The neighbours behind each prediction, with their original values and each column's share of the distance.

        The ``weight`` of a class sums to its probability, and ``vote`` is the weight before calibration. A class with
        no vote is represented by its nearest row, which carries the small probability that the class is left with.
        """
        store = self._snapshot()
        facts, search = store.facts, self._search(store, X)
        voters = Voters.of_rows(store, search.lookup(facts.rule.k + 1).all())
        shares = facts.classes.votes(facts.rule, voters)
        probabilities = facts.calibrated(shares)
        voters, votes, _ = search.influence(facts.rule, voters)
        found = voters.found
        entries = [(found.queries[votes > 0], found.rows[votes > 0], found.distances[votes > 0], votes[votes > 0])]
        entries += [_nearest_of_class(search, at, np.flatnonzero(each == 0)) for at, each in enumerate(shares.T)]
        queries, rows, distances, votes = map(np.concatenate, zip(*entries, strict=True))
        order = np.lexsort((rows, distances, queries))
        found = Neighborhoods(starts_of(np.bincount(queries, minlength=len(shares))), rows[order], distances[order])
        votes, cells = votes[order], (queries[order], self._truths(store, found.rows)[0])
        weights = probabilities[cells] * np.divide(votes, shares[cells], out=np.ones(len(votes)), where=votes > 0)
        classes, values = facts.labels.classes, self._cells(store, found.rows)
        predictions = classes[probabilities.argmax(axis=1)]
        return table_explanation(search, found, values, classes[cells[1]], weights, predictions, vote=votes)

    def partial_fit(self, X: Data, y: Data = None, classes: Data = None) -> Self:
        """``add``, or ``fit`` if the model is not fitted yet. ``classes`` are in ``classes_`` even without rows."""
        if classes is None:
            return super().partial_fit(X, y)
        declared = check_labels(self, classes, len(classes))
        if not self.__sklearn_is_fitted__():
            self._store = _declaring(self.fit(X, y)._store, declared)
            return self
        with self._changeable().change_lock:
            self._store = self._with_rows(_declaring(self._store, declared), X, y, None, None)
        return self

    def _checked_targets(self, y: Data, rows: int) -> AnyArray:
        labels = check_labels(self, y, rows)
        return labels if labels.ndim == 1 else column_or_1d(labels, warn=True)

    def _coded(self, targets: AnyArray, labels: Labels | None) -> tuple[AnyArray, Labels]:
        return (labels or Labels.none(targets)).with_rows(targets)

    def _classes(self, store: Store) -> list[AnyArray]:
        return [store.facts.labels.classes]

    def _truths(self, store: Store, rows: IntArray) -> list[AnyArray]:
        return [store.facts.labels.class_of_code[store.take("targets", rows)]]

    def _export_targets(self, store: Store) -> dict[str, Any]:
        labels = store.facts.labels
        targets = labels.class_of_code[store.column("targets")]
        return {"classes": labels.classes, "declared": labels.declared[labels.codes_in_use], "targets": targets}

    def _restore_targets(self, state: Mapping[str, Any], rows: int) -> tuple[dict[str, AnyArray], Labels]:
        codes, classes = np.array(state["targets"], dtype=np.int64), np.array(state["classes"])
        fits = codes.shape == (rows,) and classes.shape == np.shape(state["declared"]) == (len(classes),)
        if not (fits and 0 <= codes.min() <= codes.max() < len(classes)):
            raise ValueError("The labels do not match the rows and classes.")
        counts = np.bincount(codes, minlength=len(classes))
        return {"targets": codes}, Labels(classes, counts, np.array(state["declared"], dtype=bool))


def _declaring(store: Store, classes: AnyArray) -> Store:
    return store.with_facts(replace(store.facts, labels=store.facts.labels.with_rows(classes, declare=True)[1]))


def _nearest_of_class(
    search: Search, position: int, queries: IntArray
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """For these queries: themselves, the nearest row of one class, its distance, and its vote of zero."""
    store = search.store

    def members() -> tuple[IntArray, Store]:
        rows = np.flatnonzero(store.facts.labels.class_of_code[store.column("targets")] == position)
        return rows, Store(store.take_points(rows), {}, store.metric)

    if not (len(queries) and store.facts.labels.sizes[position]):
        return queries[:0], queries[:0], np.empty(0), np.empty(0)
    rows, its_store = store.cached(("class", position), members)
    own = None if search.own is None else np.where(np.isin(queries, rows), np.searchsorted(rows, queries), -1)
    found = LeaveOut(its_store, search.queries[queries], 1, n_jobs=search.n_jobs, own=own).all()
    return queries[found.queries], rows[found.rows], found.distances, np.zeros(len(found.rows))
