"""Conformal prediction sets and intervals, and familiarity, for the k-NN and table models."""

from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray, Points
from nearkin.estimators.base.lazy import LazyEstimator
from nearkin.estimators.base.validation import check_level
from nearkin.estimators.neighbors.voting import Voting, VotingClassifier, VotingRegressor
from nearkin.learn.neighbors import conformal
from nearkin.learn.neighbors.evidence import MOST_RECORDED, ROWS_NEEDED, Evidence, Record
from nearkin.learn.neighbors.vote import Weighting
from nearkin.store.leave_out import LeaveOut
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters


class Uncertain(LazyEstimator):
    """A subclass supplies the evidence for queries. Both that and the records have an entry per output of classes."""

    def familiarity(self, X: Data) -> FloatArray:
        """How much each query is like the stored rows, from 0 to 1, of shape (queries,).

        It is the share of stored rows that lie at least as far from their own neighbours. For rows like the stored
        ones it is uniform, so about 1% of them fall below 0.01. A query that holds no evidence gets 0.
        """
        return self._familiarity(self._snapshot(), X)

    def _familiarity(self, store: Store, X: Data) -> FloatArray:
        raise NotImplementedError

    def _evidence(self, store: Store, queries: Points, own: IntArray | None = None) -> list[Evidence]:
        raise NotImplementedError

    def _truths(self, store: Store, rows: IntArray) -> list[AnyArray]:
        """The rows' targets, or the positions of their classes."""
        raise NotImplementedError

    def _records(self, store: Store) -> list[Record]:
        """Leave-one-out on the snapshot as it is, so that it is never stale."""

        def record() -> list[Record]:
            if len(store) < 2:
                raise ValueError("Uncertainty is measured by leaving rows out, which needs at least 2 stored rows.")
            rows = conformal.evenly_drawn(len(store), MOST_RECORDED)
            pairs = zip(self._evidence(store, store.take_points(rows), rows), self._truths(store, rows), strict=True)
            return [Record.of(rows, evidence, truths) for evidence, truths in pairs]

        return store.cached(("records", repr(self.get_params(deep=False))), record)

    def _asked(self, store: Store, X: Data) -> list[Evidence]:
        if X is None:
            return self._evidence(store, store.points, np.arange(len(store)))
        return self._evidence(store, self._queries(X, store))


class ConformalSets(Uncertain):
    """``predict_set`` for classifiers."""

    def predict_set(self, X: Data, level: float = 0.9, *, allow_empty: bool = True) -> list[Any]:
        """The plausible labels for each query, likeliest first.

        Parameters
        ----------
        X : table or array-like of shape (queries, columns)
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose set holds their true label.
        allow_empty : bool, default=True
            A model that is right more often than ``level`` gives its least certain queries an empty set.
            With ``False`` every set holds the prediction, and coverage may exceed the level.

        Returns
        -------
        list of lists of labels
            With several outputs, one such list per output.
        """
        store, level = self._snapshot(), check_level(level)
        outputs = []
        for classes, record, evidence in zip(
            self._classes(store), self._records(store), self._asked(store, X), strict=True
        ):
            order = np.argsort(-evidence.estimates, axis=1, kind="stable")
            chosen = np.take_along_axis(record.sets(evidence, level, allow_empty), order, axis=1)
            labels, ends = classes[order[chosen]].tolist(), np.cumsum(chosen.sum(axis=1)).tolist()
            outputs.append([labels[first:end] for first, end in zip([0, *ends], ends, strict=False)])
        return outputs if len(outputs) > 1 else outputs[0]

    def _probabilities_and_sets(self, X: Data, level: float) -> tuple[FloatArray, BoolArray]:
        """From one search: the first output's probabilities, and which classes are in sets that are never empty."""
        store = self._snapshot()
        record, evidence = self._records(store)[0], self._asked(store, X)[0]
        return evidence.estimates, record.sets(evidence, check_level(level), False)

    def _classes(self, store: Store) -> list[AnyArray]:
        raise NotImplementedError


class ConformalIntervals(Uncertain):
    """``predict_interval`` for regressors."""

    def predict_interval(self, X: Data, level: float = 0.9) -> FloatArray:
        """An interval around each prediction, wider where the neighbours' targets disagree.

        Parameters
        ----------
        X : table or array-like of shape (queries, columns)
        level : float, default=0.9
            The share of queries, drawn like the stored rows, whose interval holds their true target.

        Returns
        -------
        ndarray of shape (queries, 2), or (queries, outputs, 2)
            Lower and upper ends. They are infinite with fewer than ``level / (1 - level)`` stored rows.
        """
        return self._predictions_and_intervals(X, level)[1]

    def _predictions_and_intervals(self, X: Data, level: float) -> tuple[FloatArray, FloatArray]:
        """Both from one search."""
        store, level = self._snapshot(), check_level(level)
        record, evidence = self._records(store)[0], self._asked(store, X)[0]
        return evidence.estimates, record.intervals(evidence, level)

    def _truths(self, store: Store, rows: IntArray) -> list[AnyArray]:
        return [store.take("targets", rows)]


class _VotingEvidence(Uncertain, Voting):
    """The evidence of the plain k-NN estimators."""

    def _evidence(self, store: Store, queries: Points, own: IntArray | None = None) -> list[Evidence]:
        weighting = self._weighting(store, queries, {})
        k = max(weighting.rows_needed or 0, ROWS_NEEDED)
        waves = LeaveOut(store, queries, k, ties=weighting.fair, n_jobs=self.n_jobs, own=own).voters()
        pieces = [
            [Evidence.of(voters, each) for each in self._estimates(store, voters, weighting, span)]
            for span, voters in waves
        ]
        return [Evidence.joined(output) for output in zip(*pieces, strict=True)]

    def _estimates(self, store: Store, voters: Voters, weighting: Weighting, span: slice) -> list[FloatArray]:
        raise NotImplementedError

    def _familiarity(self, store: Store, X: Data) -> FloatArray:
        familiarity = conformal.familiarity(self._asked(store, X)[0].remoteness, self._records(store)[0].remoteness)
        return np.where(_is_blank(store, store.points if X is None else self._queries(X, store)), 0.0, familiarity)


class NeighborSets(_VotingEvidence, ConformalSets, VotingClassifier):
    """``predict_set`` and ``familiarity`` for a vote of neighbours."""

    def _estimates(self, store: Store, voters: Voters, weighting: Weighting, span: slice) -> list[FloatArray]:
        return self._count(store, voters, weighting, span, False)

    def _truths(self, store: Store, rows: IntArray) -> list[AnyArray]:
        codes = store.take("targets", rows).T
        return [labels.class_of_code[each] for labels, each in zip(store.facts, codes, strict=True)]

    def _classes(self, store: Store) -> list[AnyArray]:
        return [labels.classes for labels in store.facts]


class NeighborIntervals(_VotingEvidence, ConformalIntervals, VotingRegressor):
    """``predict_interval`` and ``familiarity`` for a mean of neighbours."""

    def _estimates(self, store: Store, voters: Voters, weighting: Weighting, span: slice) -> list[FloatArray]:
        return [weighting.ballot(voters).means()]


def _is_blank(store: Store, queries: Points) -> BoolArray:
    """Rows that are all missing, or that are documents without one term that a stored row has."""
    if store.metric.name == "precomputed":
        return np.zeros(queries.shape[0], dtype=bool)
    if store.is_sparse:
        used = store.cached("used columns", lambda: store.points.count_nonzero(axis=0) > 0)
        return abs(queries) @ used.astype(np.float64) == 0
    queries = queries.toarray() if sparse.issparse(queries) else queries
    return np.isnan(queries).all(axis=1) | (store.metric.name == "cosine") & ~queries.any(axis=1)
