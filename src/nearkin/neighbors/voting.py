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
from nearkin.neighbors.combiners import ClassVote, Mean, estimate, estimate_each, reaching, waves
from nearkin.neighbors.vote import Ballot, Weighting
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
        asked = self._lookup(X, among)
        weighting = self._weighting(asked, {})
        ballot = weighting.ballot(_listed_voters(asked, weighting))
        return self._target.decode_explanation(
            _explanation(asked.store, [ballot], ballot.voters.targets, ballot.means())
        )

    def _means(self, X: Data, among: Data) -> FloatArray:
        asked = self._lookup(X, among)
        return estimate(asked, Mean(), self._weighting(asked, {}))[0]

    def _weighting(self, asked: Lookup, setting: Setting) -> Weighting:
        """Who votes and how much. Values in ``setting`` take the place of the estimator's own parameters."""
        raise NotImplementedError

    def _leave_one_out(self, settings: Sequence[Setting], *_: Data) -> Iterator[Responses]:
        asked = self._lookup(None)
        return (means for (means,) in estimate_each(asked, Mean(), [self._weighting(asked, each) for each in settings]))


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
        asked = self._lookup(X, among)
        return _responses(self._filled(asked, estimate(asked, self._vote, self._weighting(asked, {}))))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The neighbours behind each prediction. The weights of a class sum to its probability.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        asked = self._lookup(X, among)
        store, weighting = asked.store, self._weighting(asked, {})
        voters = _listed_voters(asked, weighting)
        outputs = range(1 if self.class_weight is None else len(store.labels))
        ballots = [self._vote.ballot(asked, voters, weighting, output) for output in outputs]
        targets = [labels.values[codes] for labels, codes in zip(store.labels, voters.targets.T, strict=True)]
        return _explanation(store, ballots, np.column_stack(targets), self._labels(asked))

    @property
    def _vote(self) -> ClassVote:
        return ClassVote(self.class_weight)

    def _weighting(self, asked: Lookup, setting: Setting) -> Weighting:
        """Who votes and how much. Values in ``setting`` take the place of the estimator's own parameters."""
        raise NotImplementedError

    def _adopt(self, store: Store) -> None:
        for output in range(len(store.labels)):
            self._vote.class_weights(store, output, strict=True)
        super()._adopt(store)

    def _leave_one_out(self, settings: Sequence[Setting], *_: Data) -> Iterator[Responses]:
        asked = self._lookup(None)
        answers = estimate_each(asked, self._vote, [self._weighting(asked, each) for each in settings])
        return (_responses(self._filled(asked, tables)) for tables in answers)

    def _labels(self, asked: Lookup) -> AnyArray:
        """The winning labels. They are picked wave by wave, since many classes' probabilities could fill memory."""
        weighting = self._weighting(asked, {})
        labels, first = [], 0
        for part, voters in waves(asked, self._vote, weighting):
            tables = self._filled(part, self._vote.estimates(part, voters, weighting), first)
            labels.append(self._winners(asked.store, tables))
            first += len(part)
        return np.concatenate(labels)

    def _labels_from(self, probabilities: Responses) -> AnyArray:
        return self._winners(self._snapshot(), probabilities if isinstance(probabilities, list) else [probabilities])

    def _winners(self, store: Store, tables: list[FloatArray]) -> AnyArray:
        outputs = [self._winner(store, output, table) for output, table in enumerate(tables)]
        return np.column_stack(outputs) if len(outputs) > 1 else outputs[0]

    def _winner(self, store: Store, output: int, probabilities: FloatArray) -> AnyArray:
        return store.labels[output].classes[probabilities.argmax(axis=1)]

    def _filled(self, asked: Lookup, tables: list[FloatArray], first: int = 0) -> list[FloatArray]:
        """The probabilities, with an answer filled in for each query that got no vote.

        An error numbers the queries from ``first``.
        """
        for output, table in enumerate(tables):
            totals = np.einsum("ij->i", table)  # On narrow tables this is much quicker than a sum along an axis.
            unanswered = (totals == 0).nonzero()[0]
            if unanswered.size:
                table[unanswered] = self._without_votes(asked.part(unanswered), output, first + unanswered)
        return tables

    def _without_votes(self, asked: Lookup, output: int, positions: IntArray) -> FloatArray:
        """The probabilities for queries that got no vote: the classes' shares of all the rows."""
        if callable(getattr(self, "weights", None)):
            advice = "Please modify 'weights' to avoid this case if you are using a user-defined function."
            before = f"All neighbors of some sample is getting zero weights. {advice} The first such query is "
            raise RowError(before, positions[0], None, ".")
        return self._vote.priors(asked, output)


def check_ties(ties: str) -> bool:
    """True if the ``ties`` parameter is "fair", and False if it is "first"."""
    return check_choice("ties", ties, ("fair", "first")) == "fair"


def _responses(tables: list[FloatArray]) -> Responses:
    return tables if len(tables) > 1 else tables[0]


def _listed_voters(asked: Lookup, weighting: Weighting) -> Voters:
    """The voters with one entry for each stored row, since an explanation must name copies one by one."""
    if weighting.k is None and weighting.radius is None and len(asked) * len(asked.store) > MOST_EXPLAINED:
        raise ValueError(
            f"Explaining {len(asked):,} queries by all {len(asked.store):,} rows would list more than "
            f"{MOST_EXPLAINED:,} pairs. Explain fewer queries at a time, or set n_neighbors or radius."
        )
    return Voters.of_rows(asked.store, reaching(asked, weighting).all())


def _explanation(store: Store, ballots: Sequence[Ballot], targets: AnyArray, predictions: AnyArray) -> Explanation:
    """``ballots`` holds one ballot, or one for each output where class weights make them differ."""
    found = ballots[0].voters.found
    has_vote = ballots[0].shares > 0
    columns = {
        "query": found.queries,
        "id": store.take("ids", found.rows),
        "distance": found.distances,
        **target_columns(targets),
        **target_columns(np.column_stack([ballot.influence() for ballot in ballots]), "weight"),
    }
    return Explanation({name: values[has_vote] for name, values in columns.items()}, predictions)
