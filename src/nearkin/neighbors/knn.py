"""k-nearest-neighbour classification and regression."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray
from nearkin.base.contract import Setting
from nearkin.base.validation import check_quantiles
from nearkin.neighbors.base import MetricArgument, Weights
from nearkin.neighbors.conformal import (
    ROWS_NEEDED,
    Evidence,
    Record,
    familiarities,
    label_sets,
    left_out_records,
    with_uncertainty,
)
from nearkin.neighbors.nearest import KNeighborsMixin, checked_k
from nearkin.neighbors.vote import Weighting
from nearkin.neighbors.voting import VotingClassifier, VotingRegressor, check_ties
from nearkin.store.labels import ClassWeight
from nearkin.store.lookup import Lookup
from nearkin.store.voters import Voters


class _NearestVoters(KNeighborsMixin):
    """The k nearest rows vote. The stored rows' leave-one-out errors measure the uncertainty."""

    weights: Weights
    ties: str
    _swept = frozenset({"n_neighbors", "weights"})

    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        ids: Data = None,
        groups: Data = None,
        tuning_queries: Data = None,
    ) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (rows, columns)
            The rows.
        y : array-like of shape (rows,) or (rows, outputs)
            Their targets.
        sample_weight : array-like of shape (rows,), optional
            Scales each row's weight. A row takes one place in a neighbourhood whatever its weight.
        ids, groups, tuning_queries
            As for `NearestNeighbors.fit`.
        """
        return self._fit(X, y, sample_weight, ids, groups, tuning_queries)

    def familiarity(self, X: Data) -> FloatArray:
        """How much each query is like the stored rows, from 0 to 1, of shape (queries,).

        It is the share of stored rows that lie at least as far from their own neighbours. For rows like the stored
        ones it is uniform, so about 1% of them fall below 0.01. A query that holds no evidence gets 0.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        """
        lookup, records, evidence = self._records_and_evidence(X)
        ranks = familiarities(lookup.store, records[0], evidence[0].remoteness, self.n_jobs)
        return np.where(_is_blank(lookup), 0.0, ranks)

    def _check_settings(self) -> None:
        super()._check_settings()
        self._checked_weights(self.weights)
        check_ties(self.ties)

    def _weighting(self, lookup: Lookup, setting: Setting) -> Weighting:
        k = checked_k(setting.get("n_neighbors", self.n_neighbors), lookup)
        return Weighting(self._checked_weights(setting.get("weights", self.weights)), k, fair=check_ties(self.ties))

    def _with_uncertainty(self, X: Data, level: float, *, per_class: bool = False) -> tuple[FloatArray, AnyArray]:
        lookup, records, evidence = self._records_and_evidence(X)
        return with_uncertainty(lookup.store, records[0], evidence[0], level, per_class)

    def _records_and_evidence(self, X: Data) -> tuple[Lookup, list[Record], list[Evidence]]:
        """The queries and, for each output, the stored rows' leave-one-out record and the queries' own evidence."""
        self._require_distance("Judging the uncertainty")
        lookup = self._lookup(X)
        cache_key = repr(self.get_params(deep=False))
        records = left_out_records(lookup.store, self._evidence, cache_key, self.n_jobs)
        return lookup, records, self._evidence(lookup)

    def _evidence(self, lookup: Lookup) -> list[Evidence]:
        # k is checked as if no row were left out, so that a model of exactly k rows can be judged on the k - 1 others.
        weighting = self._weighting(replace(lookup, queries=lookup.points(), left_out=None), {})
        wider = replace(lookup, k=max(weighting.rows_needed or 0, ROWS_NEEDED), ties=weighting.fair)
        pieces = [
            [Evidence.of(voters, each) for each in self._estimates(lookup.part(span), voters, weighting, span.start)]
            for span, voters in wider.voters()
        ]
        return [Evidence.joined(output) for output in zip(*pieces, strict=True)]

    def _estimates(self, lookup: Lookup, voters: Voters, weighting: Weighting, first: int) -> list[FloatArray]:
        return [weighting.vote_weights(voters).means()]


class KNeighborsClassifier(_NearestVoters, VotingClassifier):
    """A vote among the k nearest stored rows.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many of the nearest rows vote.
    weights : str or callable, default="uniform"
        ``"uniform"``, ``"distance"`` (1/d), ``"inverse_square"`` (1/d²), or a kernel whose bandwidth is the distance
        to row k + 1: ``"gaussian"``, ``"tricube"``, ``"epanechnikov"``, ``"triangular"`` or ``"biweight"``.
        A callable maps an array of distances to weights of the same shape.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances, recall
        As for `NearestNeighbors`.
    ties : {"fair", "first"}, default="fair"
        With ``"fair"``, all rows at the k-th distance share the remaining places, and a tied vote goes to the class
        whose voters are nearer on average, then to the larger class, then to the lowest label. With ``"first"``,
        the earliest rows vote and the lowest label wins.
    class_weight : dict, list of dicts or "balanced", optional
        Scales the votes of each class. A list has an entry per output.

    Examples
    --------
    >>> from nearkin import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [7], [8]], ["a", "a", "b", "b", "b"])
    >>> model.predict([[0.5], [6]]).tolist()
    ['a', 'b']
    """

    __module__ = "nearkin"

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricArgument = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        class_weight: ClassWeight = None,
        max_instances: int | None = None,
        recall: float | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.ties, self.class_weight = n_neighbors, weights, ties, class_weight
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances, self.recall = n_jobs, max_instances, recall

    def predict_set(
        self, X: Data, level: float = 0.9, *, allow_empty: bool = True, per_class: bool = False
    ) -> list[Any]:
        """The plausible labels for each query, likeliest first.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose set holds their true label.
        allow_empty : bool, default=True
            A model that is right more often than ``level`` gives its least certain queries an empty set.
            With ``False`` every set holds the prediction, and coverage may exceed the level.
        per_class : bool, default=False
            Hold the level within each class, however rare, and not only on average. The sets are larger.

        Returns
        -------
        list of lists of labels
            With several outputs, one such list per output.
        """
        lookup, records, evidence = self._records_and_evidence(X)
        return label_sets(lookup.store, records, evidence, level, allow_empty, per_class)

    def _estimates(self, lookup: Lookup, voters: Voters, weighting: Weighting, first: int) -> list[FloatArray]:
        return self._with_fallbacks(lookup, self._vote.estimates(lookup, voters, weighting), first)


class KNeighborsRegressor(_NearestVoters, VotingRegressor):
    """The weighted mean target of the k nearest stored rows.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many of the nearest rows vote.
    weights, ties
        As for `KNeighborsClassifier`.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances, recall
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2, weights="inverse_square").fit([[0], [3], [9]], [10, 20, 90])
    >>> model.predict([[1], [3]])
    array([12., 20.])
    """

    __module__ = "nearkin"

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricArgument = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        max_instances: int | None = None,
        recall: float | None = None,
    ) -> None:
        self.n_neighbors, self.weights, self.ties = n_neighbors, weights, ties
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances, self.recall = n_jobs, max_instances, recall

    def predict_interval(self, X: Data, level: float = 0.9) -> FloatArray:
        """An interval around each prediction, wider where the neighbours' targets disagree.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose interval holds their true target.

        Returns
        -------
        ndarray of shape (queries, 2), or (queries, outputs, 2)
            Lower and upper ends. They are infinite with fewer than ``level / (1 - level)`` stored rows.
        """
        return self._target.decode(self._with_uncertainty(X, level)[1])

    def predict_quantiles(self, X: Data, quantiles: Data = (0.1, 0.5, 0.9)) -> FloatArray:
        """Quantiles of each query's target, which never cross, and are skewed if the model's errors are.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            The queries.
        quantiles : sequence of float, default=(0.1, 0.5, 0.9)
            For each, the share of queries, drawn like the stored rows, whose true target lies below its answer.

        Returns
        -------
        ndarray of shape (queries, quantiles), or (queries, outputs, quantiles)
        """
        levels = check_quantiles(quantiles)
        _, records, evidence = self._records_and_evidence(X)
        return self._target.decode(records[0].quantiles(evidence[0], levels))


def _is_blank(lookup: Lookup) -> BoolArray:
    """Rows that are all missing, or that are documents without one term that a stored row has."""
    store, queries = lookup.store, lookup.points()
    if store.metric.name == "precomputed":
        return np.zeros(len(lookup), dtype=bool)
    if store.is_sparse:
        used = store.cached("used columns", lambda: store.points.count_nonzero(axis=0) > 0)
        return abs(queries) @ used.astype(np.float64) == 0
    is_blank = np.isnan(queries).all(axis=1)
    if store.metric.name == "cosine":  # A vector of zeros has no direction.
        is_blank |= ~queries.any(axis=1)
    return is_blank
