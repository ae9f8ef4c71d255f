"""k-NN classification of raw tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.base.lazy import LazyClassifier
from nearkin.estimators.base.uncertainty import label_sets
from nearkin.estimators.tables.base import TableModel, calibrated, warn_if_stale
from nearkin.estimators.tables.explanation import table_explanation
from nearkin.search.neighborhoods import Neighborhoods, starts_of
from nearkin.store.lookup import Lookup
from nearkin.store.voters import Voters
from nearkin.tables.prediction import Classes, Search


class TableClassifier(TableModel, LazyClassifier):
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
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        The index, as for `NearestNeighbors`. Only speed depends on it.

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
        algorithm: str = "auto",
    ) -> None:
        self.n_neighbors, self.weights, self.metric = n_neighbors, weights, metric
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm = algorithm

    def predict(self, X: Data, among: Data = None) -> AnyArray:
        """Labels of shape (queries,): the arg-max of ``predict_proba``.

        Parameters
        ----------
        X : table of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        """
        asked = self._lookup(X, among)
        return asked.store.labels[0].classes[self._estimates(asked).argmax(axis=1)]

    def predict_proba(self, X: Data, among: Data = None) -> FloatArray:
        """Probabilities of shape (queries, classes), calibrated by leave-one-out and never exactly 0 or 1.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        asked = self._lookup(X, among)
        warn_if_stale(asked.store.learned)
        return self._estimates(asked)

    def predict_set(self, X: Data, level: float = 0.9, *, allow_empty: bool = True) -> list[Any]:
        """The plausible labels for each query, likeliest first.

        Parameters
        ----------
        X : table of shape (queries, columns)
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose set holds their true label.
        allow_empty : bool, default=True
            A model that is right more often than ``level`` gives its least certain queries an empty set.
            With ``False`` every set holds the prediction, and coverage may exceed the level.

        Returns
        -------
        list of lists of labels
        """
        asked = self._lookup(X)
        return label_sets(asked.store, self._records(asked.store), self._evidence(asked), level, allow_empty)

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction, with their original values and each column's share of the distance.

        The ``weight`` of a class sums to its probability, and ``vote`` is the weight before calibration. A class with
        no vote is represented by its nearest row, which carries the small probability that the class is left with.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        asked = self._lookup(X, among)
        store, rule, labels = asked.store, asked.store.learned.rule, asked.store.labels[0]
        search = Search(asked, store.learned.encoding)
        voters = Voters.of_rows(store, search.lookup(rule.k + 1).all())
        shares = Classes(labels.class_of_code, labels.sizes).votes(rule, voters)
        probabilities = calibrated(store, shares)
        voters, votes, _ = search.influence(rule, voters)
        found = voters.found
        entries = [(found.queries[votes > 0], found.rows[votes > 0], found.distances[votes > 0], votes[votes > 0])]
        entries += [_nearest_of_class(asked, at, np.flatnonzero(each == 0)) for at, each in enumerate(shares.T)]
        queries, rows, distances, votes = map(np.concatenate, zip(*entries, strict=True))
        order = np.lexsort((rows, distances, queries))
        found = Neighborhoods(starts_of(np.bincount(queries, minlength=len(shares))), rows[order], distances[order])
        votes, cells = votes[order], (queries[order], store.classes_of(found.rows))
        weights = probabilities[cells] * np.divide(votes, shares[cells], out=np.ones(len(votes)), where=votes > 0)
        values, predictions = self._cells(store, found.rows), labels.classes[probabilities.argmax(axis=1)]
        return table_explanation(search, found, values, labels.classes[cells[1]], weights, predictions, vote=votes)


def _nearest_of_class(asked: Lookup, position: int, queries: IntArray) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """For these queries: themselves, the nearest row of one class, its distance, and its vote of zero."""
    if not (len(queries) and asked.store.labels[0].sizes[position]):
        return queries[:0], queries[:0], np.empty(0), np.empty(0)
    rows = np.flatnonzero(asked.store.column("targets") == asked.store.labels[0].codes_in_use[position])
    found = replace(asked.part(queries).among(rows), k=1).all()
    return queries[found.queries], rows[found.rows], found.distances, np.zeros(len(found.rows))
