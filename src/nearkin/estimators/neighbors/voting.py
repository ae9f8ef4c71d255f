"""Prediction from weighted neighbours, shared by the k-NN and the radius estimators."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin._errors import RowError
from nearkin.estimators.base.explanation import Explanation, target_columns
from nearkin.estimators.base.lazy import LazyClassifier, LazyEstimator, LazyRegressor
from nearkin.estimators.base.validation import check_choice
from nearkin.learn.neighbors.vote import WEIGHTINGS, Ballot, Weighting
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

_CELLS_PER_WAVE = 2**22
# Neighbours that tuning keeps between settings, at 40 bytes each.
_MOST_KEPT = 2**22


class Voting(LazyEstimator):
    """A subclass says who votes in ``_weighting``. Settings given there override the estimator's own."""

    def _weighting(self, store: Store, queries: Points | None, settings: Mapping[str, Any]) -> Weighting:
        raise NotImplementedError

    def _lookup(self, store: Store, queries: Points | None, *weightings: Weighting) -> Lookup:
        """One search that serves all the weightings."""
        k = max(each.rows_needed or 0 for each in weightings) or None
        radius = max(np.inf if each.radius is None else each.radius for each in weightings)
        return self._lookup_type(store, queries, k, radius, k is not None and weightings[0].fair, self.n_jobs)

    def _explanation(self, store: Store, ballots: Sequence[Ballot], targets: AnyArray, predictions: Any) -> Explanation:
        """``ballots`` has one per output, where their weights differ."""
        found, votes = ballots[0].voters.found, ballots[0].shares > 0
        weights = np.column_stack([ballot.influence() for ballot in ballots])
        columns = {
            "query": found.queries,
            "id": store.take("ids", found.rows),
            "distance": found.distances,
            **target_columns(targets),
            **target_columns(weights, "weight"),
        }
        return Explanation({name: values[votes] for name, values in columns.items()}, predictions)


class VotingRegressor(Voting, LazyRegressor):
    """The weighted mean of the neighbours' targets."""

    def predict(self, X: Data) -> FloatArray:
        """Predictions of shape (queries,) or (queries, outputs). NaN where no neighbour is in reach.

        ``X=None`` predicts each stored row from the others.
        """
        store = self._snapshot()
        return self._predict(store, self._queries(X, store))

    def explain(self, X: Data) -> Explanation:
        """The neighbours behind each prediction. The sum of ``weight * target`` is the prediction."""
        store = self._snapshot()
        queries = self._queries(X, store)
        weighting = self._weighting(store, queries, {})
        ballot = weighting.ballot(Voters.of_rows(store, self._lookup(store, queries, weighting).all()))
        return self._explanation(store, [ballot], ballot.voters.targets, ballot.means())

    def _predict(self, store: Store, queries: Points | None) -> FloatArray:
        return self._means(store, queries, [self._weighting(store, queries, {})])[0]

    def _leave_one_out(self, settings: Sequence[Mapping[str, Any]]) -> Iterator[FloatArray]:
        store = self._snapshot()
        return iter(self._means(store, None, [self._weighting(store, None, each) for each in settings]))

    def _means(self, store: Store, queries: Points | None, weightings: Sequence[Weighting]) -> list[FloatArray]:
        lookup = self._lookup(store, queries, *weightings)
        shape = store.segments[0].columns["targets"].shape[1:]
        results: list[FloatArray] = [np.empty((len(lookup), *shape)) for _ in weightings]
        for span, voters in lookup.voters(_CELLS_PER_WAVE // ((lookup.k or 16) * int(np.prod(shape)))):
            for result, weighting in zip(results, weightings, strict=True):
                result[span] = weighting.ballot(voters).means()
        return results


class VotingClassifier(Voting, LazyClassifier):
    """The weighted vote of the neighbours' labels."""

    class_weight: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags

    @property
    def outputs_2d_(self) -> bool:
        """Whether the targets have several columns."""
        return len(self._snapshot().facts) > 1

    def predict(self, X: Data) -> AnyArray:
        """Labels of shape (queries,) or (queries, outputs): the arg-max of ``predict_proba``.

        ``X=None`` predicts each stored row from the others.
        """
        store = self._snapshot()
        return self._predict(store, self._queries(X, store))

    def predict_proba(self, X: Data) -> Any:
        """Each class's share of the vote, of shape (queries, classes); with several outputs, a list of such arrays."""
        store = self._snapshot()
        return self._predict_proba(store, self._queries(X, store))

    def explain(self, X: Data) -> Explanation:
        """The neighbours behind each prediction. The weights of a class sum to its probability."""
        store = self._snapshot()
        queries = self._queries(X, store)
        weighting = self._weighting(store, queries, {})
        voters = Voters.of_rows(store, self._lookup(store, queries, weighting).all())
        own = None if queries is not None else store.column("targets")
        ballots = [ballot for ballot, _ in self._ballots(store, voters, weighting, own)]
        targets = np.column_stack(
            [labels.values[codes] for labels, codes in zip(store.facts, voters.targets.T, strict=True)]
        )
        ballots = ballots if self.class_weight is not None else ballots[:1]
        return self._explanation(store, ballots, targets, self._predict(store, queries))

    def _fit_store(self, *arguments: Any, **options: Any) -> Store:
        store = super()._fit_store(*arguments, **options)
        self._class_weights(store, strict=True)
        return store

    def _predict(self, store: Store, queries: Points | None) -> AnyArray:
        waves = [
            [self._winners(store, output, table) for output, table in enumerate(tables)]
            for tables in self._shares(store, queries)
        ]
        outputs = [np.concatenate(output) for output in zip(*waves, strict=True)]
        return np.column_stack(outputs) if len(outputs) > 1 else outputs[0]

    def _predict_proba(self, store: Store, queries: Points | None) -> Any:
        return _joined(list(self._shares(store, queries)))

    def _labels_from(self, probabilities: Any) -> AnyArray:
        """What ``predict`` says, given what ``predict_proba`` says."""
        store = self._snapshot()
        if len(store.facts) == 1:
            return self._winners(store, 0, probabilities)
        return np.column_stack([self._winners(store, output, table) for output, table in enumerate(probabilities)])

    def _winners(self, store: Store, output: int, probabilities: FloatArray) -> AnyArray:
        return store.facts[output].classes[probabilities.argmax(axis=1)]

    def _shares(self, store: Store, queries: Points | None) -> Iterator[list[FloatArray]]:
        """Probabilities for each output, one wave of queries after another."""
        weighting = self._weighting(store, queries, {})
        waves = self._lookup(store, queries, weighting).voters(
            _CELLS_PER_WAVE // sum(len(each.values) for each in store.facts)
        )
        return (self._count(store, voters, weighting, span, queries is None) for span, voters in waves)

    def _leave_one_out(self, settings: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        store = self._snapshot()
        weightings = [self._weighting(store, None, each) for each in settings]
        lookup, cells = (
            self._lookup(store, None, *weightings),
            len(store) * sum(len(each.values) for each in store.facts),
        )
        if (waves := _if_they_fit(lookup.voters())) is not None:
            for weighting in weightings:
                yield _joined([self._count(store, voters, weighting, span, True) for span, voters in waves])
            return
        # Too many neighbours to keep: keep the probabilities instead, for as many settings at once as fit.
        for batch in blocks(len(weightings), 4 * _MOST_KEPT // cells):
            counted = [
                [self._count(store, voters, weighting, span, True) for weighting in weightings[batch]]
                for span, voters in self._lookup(store, None, *weightings[batch]).voters()
            ]
            yield from (_joined(list(tables)) for tables in zip(*counted, strict=True))

    def _count(
        self, store: Store, voters: Voters, weighting: Weighting, span: slice, leave_out: bool
    ) -> list[FloatArray]:
        own = store.column("targets")[span] if leave_out else None
        tables = []
        for output, (ballot, own_classes) in enumerate(self._ballots(store, voters, weighting, own)):
            table = ballot.probabilities(store.facts[output].sizes, own_classes)
            if (silent := (np.einsum("ij->i", table) == 0).nonzero()[0]).size:
                left_out = None if own is None else span.start + silent
                table[silent] = self._without_votes(store, output, span.start + silent, left_out)
            tables.append(table)
        return tables

    def _without_votes(self, store: Store, output: int, queries: IntArray, left_out: IntArray | None) -> FloatArray:
        """Probabilities for queries whose neighbours have no weight: the classes' shares among all rows."""
        if callable(getattr(self, "weights", None)):
            raise RowError(
                "All neighbors of some sample is getting zero weights. Please modify 'weights' to avoid this case if "
                "you are using a user-defined function. The first such query is ",
                queries[0],
                None,
                ".",
            )
        labels = store.facts[output]
        totals = np.tile(store.weight_by_label(output, len(labels.values))[labels.codes_in_use], (len(queries), 1))
        if left_out is not None:
            classes = labels.class_of_code[store.take("targets", left_out)[:, output]]
            totals[np.arange(len(queries)), classes] -= store.take("weights", left_out)
        if (class_weights := self._class_weights(store)[output]) is not None:
            totals *= class_weights
        totals[totals.max(axis=1) <= 0] = 1
        return totals / totals.sum(axis=1, keepdims=True)

    def _ballots(
        self, store: Store, voters: Voters, weighting: Weighting, own: IntArray | None
    ) -> Iterator[tuple[Ballot, IntArray | None]]:
        """For each output, the ballot over class positions, and the left-out rows' classes."""
        for output, (labels, class_weights) in enumerate(zip(store.facts, self._class_weights(store), strict=True)):
            classes, weights = labels.class_of_code[voters.targets[:, output]], voters.weights
            own_classes = None if own is None else labels.class_of_code[own[:, output]]
            if class_weights is not None:
                weights = weights * class_weights[classes]
            if own_classes is not None and self._setting_for(output) == "balanced":
                # Without the query's row its class is one smaller, so its other rows weigh more.
                is_own = classes == own_classes[voters.found.queries]
                weights = np.where(is_own, weights * (labels.sizes / np.maximum(labels.sizes - 1, 1))[classes], weights)
            yield weighting.ballot(voters._replace(weights=weights, targets=classes)), own_classes

    def _setting_for(self, output: int) -> Any:
        return self.class_weight[output] if isinstance(self.class_weight, list) else self.class_weight

    def _class_weights(self, store: Store, *, strict: bool = False) -> list[FloatArray | None]:
        if isinstance(self.class_weight, list) and len(self.class_weight) != len(store.facts):
            raise ValueError(
                f"class_weight has {len(self.class_weight)} entries, but y has {len(store.facts)} outputs."
            )
        settings = map(self._setting_for, range(len(store.facts)))
        return [
            None if each is None else labels.weights(each, strict=strict)
            for labels, each in zip(store.facts, settings, strict=True)
        ]


def _if_they_fit(waves: Iterator[tuple[slice, Voters]]) -> list[tuple[slice, Voters]] | None:
    kept, entries = [], 0
    for span, voters in waves:
        if (entries := entries + len(voters.counts)) > _MOST_KEPT:
            return None
        kept.append((span, voters))
    return kept


def _joined(waves: list[list[FloatArray]]) -> Any:
    outputs = [output[0] if len(output) == 1 else np.concatenate(output) for output in zip(*waves, strict=True)]
    return outputs if len(outputs) > 1 else outputs[0]


def check_weights(weights: Any) -> Any:
    """A named weighting or a callable. ``None`` means uniform, as in scikit-learn."""
    return (
        weights if callable(weights) else check_choice("weights", "uniform" if weights is None else weights, WEIGHTINGS)
    )


def check_ties(ties: Any) -> bool:
    """Whether ties are fair."""
    return check_choice("ties", ties, ("fair", "first")) == "fair"
