"""Prediction from weighted neighbours. A subclass says in ``_weighting`` who votes, and how much."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin._errors import RowError
from nearkin.base.contract import Responses, Setting
from nearkin.base.explanation import Explanation, target_columns
from nearkin.base.lazy import LazyClassifier
from nearkin.base.targets import Regressor
from nearkin.base.validation import check_choice
from nearkin.neighbors.base import NeighborsBase
from nearkin.neighbors.combiners import ClassVote, Mean, estimate, estimate_each, waves, with_enough_neighbors
from nearkin.neighbors.vote import VoteWeights, Weighting
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

MOST_EXPLAINED = 20_000_000


class VotingRegressor(MultiOutputMixin, Regressor, NeighborsBase):
    """The weighted mean of the neighbours' targets."""

    _swept: frozenset[str] = frozenset()

    def predict(self, X: Data, among: Data = None) -> FloatArray:
        """Predictions of shape (queries,) or (queries, outputs). NaN where no neighbour is in reach.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer, even if they are fewer than ``n_neighbors``.
        """
        return self._target.decode(self._means(X, among))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction. The sum of ``weight * target`` is the prediction.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        lookup = self._lookup(X, among)
        weighting = self._weighting(lookup, {})
        votes = weighting.vote_weights(_listed_voters(lookup, weighting))
        return self._target.decode_explanation(_explanation(lookup.store, [votes], votes.voters.targets, votes.means()))

    def _means(self, X: Data, among: Data) -> FloatArray:
        lookup = self._lookup(X, among)
        return estimate(lookup, Mean(), self._weighting(lookup, {}))[0]

    def _weighting(self, lookup: Lookup, setting: Setting) -> Weighting:
        """Who votes and how much. Values in ``setting`` take the place of the estimator's own parameters."""
        raise NotImplementedError

    def _leave_one_out(self, settings: Sequence[Setting], *_: Data) -> Iterator[Responses]:
        lookup = self._lookup(None)
        weightings = [self._weighting(lookup, each) for each in settings]
        return (means for (means,) in estimate_each(lookup, Mean(), weightings))


class VotingClassifier(LazyClassifier, NeighborsBase):
    """The weighted vote of the neighbours' labels."""

    class_weight: object = None
    _swept: frozenset[str] = frozenset()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags

    @property
    def outputs_2d_(self) -> bool:
        """Whether the targets have several columns."""
        return len(self._snapshot().labels) > 1

    def predict(self, X: Data, among: Data = None) -> AnyArray:
        """Labels of shape (queries,) or (queries, outputs): the arg-max of ``predict_proba``.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer, even if they are fewer than ``n_neighbors``.
        """
        return self._labels(self._lookup(X, among))

    def predict_proba(self, X: Data, among: Data = None) -> Responses:
        """Each class's share of the vote, of shape (queries, classes); with several outputs, a list of such arrays.

        Parameters
        ----------
        X, among
            As for ``predict``. The columns are those of ``classes_``, whatever ``among`` allows.
        """
        lookup = self._lookup(X, among)
        return _responses(self._with_fallbacks(lookup, estimate(lookup, self._vote, self._weighting(lookup, {}))))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction. The weights of a class sum to its probability.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        lookup = self._lookup(X, among)
        store, weighting = lookup.store, self._weighting(lookup, {})
        voters = _listed_voters(lookup, weighting)
        # Without class weights, the first output's vote serves them all.
        outputs = range(1 if self.class_weight is None else len(store.labels))
        votes_by_output = [self._vote.vote_weights(lookup, voters, weighting, output) for output in outputs]
        targets = [labels.values[codes] for labels, codes in zip(store.labels, voters.targets.T, strict=True)]
        return _explanation(store, votes_by_output, np.column_stack(targets), self._labels(lookup))

    @property
    def _vote(self) -> ClassVote:
        return ClassVote(self.class_weight)

    def _weighting(self, lookup: Lookup, setting: Setting) -> Weighting:
        """Who votes and how much. Values in ``setting`` take the place of the estimator's own parameters."""
        raise NotImplementedError

    def _adopt(self, store: Store) -> None:
        for output in range(len(store.labels)):
            self._vote.class_weights(store, output, strict=True)
        super()._adopt(store)

    def _leave_one_out(self, settings: Sequence[Setting], *_: Data) -> Iterator[Responses]:
        lookup = self._lookup(None)
        answers = estimate_each(lookup, self._vote, [self._weighting(lookup, each) for each in settings])
        return (_responses(self._with_fallbacks(lookup, tables)) for tables in answers)

    def _labels(self, lookup: Lookup) -> AnyArray:
        """The winning labels. They are picked wave by wave, since many classes' probabilities could fill memory."""
        weighting = self._weighting(lookup, {})
        labels, first = [], 0
        for part, voters in waves(lookup, self._vote, weighting):
            tables = self._with_fallbacks(part, self._vote.estimates(part, voters, weighting), first)
            labels.append(self._winners(lookup.store, tables))
            first += len(part)
        return np.concatenate(labels)

    def _labels_from(self, probabilities: Responses) -> AnyArray:
        return self._winners(self._snapshot(), probabilities if isinstance(probabilities, list) else [probabilities])

    def _winners(self, store: Store, tables: list[FloatArray]) -> AnyArray:
        outputs = [self._winner(store, output, table) for output, table in enumerate(tables)]
        return np.column_stack(outputs) if len(outputs) > 1 else outputs[0]

    def _winner(self, store: Store, output: int, probabilities: FloatArray) -> AnyArray:
        return store.labels[output].classes[probabilities.argmax(axis=1)]

    def _with_fallbacks(self, lookup: Lookup, tables: list[FloatArray], first: int = 0) -> list[FloatArray]:
        """The probabilities, with an answer filled in for each query that got no vote.

        An error numbers the queries from ``first``.
        """
        for output, table in enumerate(tables):
            totals = np.einsum("ij->i", table)  # On narrow tables this is much quicker than a sum along an axis.
            unanswered = (totals == 0).nonzero()[0]
            if unanswered.size:
                table[unanswered] = self._without_votes(lookup.part(unanswered), output, first + unanswered)
        return tables

    def _without_votes(self, lookup: Lookup, output: int, positions: IntArray) -> FloatArray:
        """The probabilities for queries that got no vote: the classes' shares of all the rows."""
        if callable(getattr(self, "weights", None)):
            advice = "Please modify 'weights' to avoid this case if you are using a user-defined function."
            before = f"All neighbors of some sample is getting zero weights. {advice} The first such query is "
            raise RowError(before, positions[0], None, ".")
        return self._vote.priors(lookup, output)


def check_ties(ties: str) -> bool:
    """True if the ``ties`` parameter is "fair", and False if it is "first"."""
    return check_choice("ties", ties, ("fair", "first")) == "fair"


def _responses(tables: list[FloatArray]) -> Responses:
    """The outputs' probabilities as scikit-learn returns them: in a list only if there are several."""
    return tables if len(tables) > 1 else tables[0]


def _listed_voters(lookup: Lookup, weighting: Weighting) -> Voters:
    """The voters with one entry for each stored row, since an explanation must name copies one by one."""
    if weighting.k is None and weighting.radius is None and len(lookup) * len(lookup.store) > MOST_EXPLAINED:
        raise ValueError(
            f"Explaining {len(lookup):,} queries by all {len(lookup.store):,} rows would list more than "
            f"{MOST_EXPLAINED:,} pairs. Explain fewer queries at a time, or set n_neighbors or radius."
        )
    return Voters.of_rows(lookup.store, with_enough_neighbors(lookup, weighting).all())


def _explanation(
    store: Store, votes_by_output: Sequence[VoteWeights], targets: AnyArray, predictions: AnyArray
) -> Explanation:
    """The outputs share one set of weights, unless class weights make them differ."""
    found = votes_by_output[0].voters.found
    has_vote = votes_by_output[0].shares > 0
    columns = {
        "query": found.queries,
        "id": store.take("ids", found.rows),
        "distance": found.distances,
        **target_columns(targets),
        **target_columns(np.column_stack([votes.influence() for votes in votes_by_output]), "weight"),
    }
    return Explanation({name: values[has_vote] for name, values in columns.items()}, predictions)
