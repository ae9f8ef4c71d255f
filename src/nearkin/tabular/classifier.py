"""k-NN classification of raw tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.lazy import LazyClassifier
from nearkin.base.validation import check_level
from nearkin.data.conditions import Where
from nearkin.neighbors.conformal import label_sets, truths
from nearkin.store.labels import ClassWeight
from nearkin.tabular.base import TableModel
from nearkin.tabular.explanation import TableExplanation


class TableClassifier(TableModel, LazyClassifier):
    """k-NN classification of a raw table, with learned attribute weights and calibrated probabilities.

    Columns may hold numbers, booleans, categories, ordered categories, dates, free text or latitudes and longitudes,
    with missing cells anywhere. Later tables are matched by column name.

    Parameters
    ----------
    n_neighbors : int or "auto", default="auto"
        How many rows vote.
    attribute_weights : "auto", "uniform" or dict, default="auto"
        Learned, equal, or a factor for each named column's standardised differences (1 for the others).
        A factor of ``"auto"`` is learned, and the key ``"*"`` stands for the others: ``{"age": 2, "*": "auto"}``.
    id_column : str, optional
        The column of unique row ids, which ``explain`` shows and ``remove`` takes. By default, ids count from 0.
    column_types : dict, optional
        Overrides inferred types by column name: ``"number"``, ``"boolean"``, ``"category"``, ``"ordered"`` or a list
        of levels in order, ``"date"``, ``"text"``, ``"latitude"`` with ``"longitude"``, ``"id"`` (shown but not
        compared) or ``"ignore"`` (not stored).
    weights : str, default="auto"
        Or a named weighting of `KNeighborsClassifier`.
    metric : {"auto", "manhattan", "euclidean"}, default="auto"
        The distance between encoded rows.
    random_state : int, RandomState or None, default=0
        Draws the folds and the sample that weights are learned on.
    max_instances : int, optional
        Keep only this many of the newest rows.
    n_jobs : int, optional
        Threads; by default every core.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        The index, as for `NearestNeighbors`. Only speed depends on it.
    class_weight : dict or "balanced", optional
        Scales each class's probability, as if it were so many times as frequent. ``"balanced"`` makes all alike.
    trees : bool, default=True
        Whether boosted trees may help to choose the neighbours. They are tried from 500 distinct rows on, for up to
        12 classes or outputs, unless ``attribute_weights`` fixes a weight above 0.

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

    __module__ = "nearkin"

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
        class_weight: ClassWeight = None,
        trees: bool = True,
    ) -> None:
        self.n_neighbors, self.weights, self.metric = n_neighbors, weights, metric
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.random_state, self.max_instances, self.n_jobs = random_state, max_instances, n_jobs
        self.algorithm, self.class_weight, self.trees = algorithm, class_weight, trees

    def predict(self, X: Data, among: Data = None, *, where: Where = None, same: Data = None) -> AnyArray:
        """Labels of shape (queries,): the arg-max of ``predict_proba``.

        A query that ``where`` and ``same`` leave no row gets ``None``, and a warning.

        Parameters
        ----------
        X : table of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        where : dict or callable, optional
            Conditions on the rows that may answer, as for ``CaseBase.retrieve``: for each named column a value, a list
            of values, a range ``(low, high)`` or a function of the cell; or else a function of a whole row.
        same : column name or list of names, optional
            Only rows with the query's own values in these columns may answer it.
        """
        question = self._question(X, among, where, same)
        return question.predictions(question.estimates())

    def predict_proba(self, X: Data, among: Data = None, *, where: Where = None, same: Data = None) -> FloatArray:
        """Probabilities of shape (queries, classes), calibrated by leave-one-out.

        None is exactly 0, unless the conditions leave its class no row. All are NaN if they leave no row at all.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``.
        """
        question = self._question(X, among, where, same)
        question.store.learned.warn_if_stale()
        return question.estimates()

    def predict_set(
        self,
        X: Data,
        level: float = 0.9,
        *,
        allow_empty: bool = True,
        per_class: bool = False,
        among: Data = None,
        where: Where = None,
        same: Data = None,
    ) -> list[Any]:
        """The plausible labels for each query, likeliest first.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``. A query that they leave no row gets an empty set.
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose set holds their true label.
        allow_empty : bool, default=True
            A model that is right more often than ``level`` gives its least certain queries an empty set.
            With ``False`` every set holds the prediction, and coverage may exceed the level.
        per_class : bool, default=False
            Keep the level within each true class, however rare, and not only on average. Sets are larger.

        Returns
        -------
        list of lists of labels
        """
        question = self._question(X, among, where, same)
        record, evidence = self._record(question), question.evidence()
        sets = label_sets(question.store, [record], [evidence], level, allow_empty, per_class)
        return [
            [] if is_missing else each for each, is_missing in zip(sets, np.isnan(evidence.remoteness), strict=True)
        ]

    def explain(self, X: Data, among: Data = None, *, where: Where = None, same: Data = None) -> TableExplanation:
        """The comparables behind each prediction, with their original values and each column's share of the distance.

        The ``weight`` of a class sums to its probability, and ``vote`` is the weight before calibration. In the frame,
        a class with no vote is represented by its nearest row, which carries the probability that it is left with.

        Parameters
        ----------
        X, among, where, same
            As for ``predict``.
        """
        return self._explanation(X, among, where, same)

    def _with_uncertainty(
        self, X: Data, level: float, *, per_class: bool = False, where: Where = None, same: Data = None
    ) -> tuple[FloatArray, AnyArray]:
        question = self._question(X, None, where, same)
        record, evidence = self._record(question), question.evidence()
        own = truths(question.store, record.rows) if per_class else None
        return evidence.estimates, record.sets(evidence, check_level(level), False, own) & ~np.isnan(evidence.estimates)
