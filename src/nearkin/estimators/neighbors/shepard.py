"""Shepard's method: inverse-distance weighting, for numbers and for classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nearkin._arrays import Data, FloatArray, IntArray, Points
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.neighbors.shepard_base import InverseDistance, ShepardBase
from nearkin.estimators.neighbors.voting import VotingClassifier, VotingRegressor
from nearkin.learn.neighbors.shepard import ClassDistances, ClassWeights, InversePowers
from nearkin.learn.neighbors.shepard_power import squared_error
from nearkin.learn.neighbors.vote import Ballot, Weighting
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

_SUMS_PER_WAVE = 2**19


class ShepardRegressor(ShepardBase, VotingRegressor):
    """The mean of the stored targets, each weighted by 1 / distance^power.

    Rows that coincide with the query take all the weight, so the surface passes through the data.

    Parameters
    ----------
    power : float or "auto", default=2
        Larger powers listen to nearer rows; 0 gives the plain mean. ``"auto"`` takes the power between 0.25 and 32
        with the least leave-one-out squared error.
    n_neighbors : int, optional
        Use only this many of the nearest rows. By default, all.
    radius : float, optional
        Use only rows at most this far away. With ``n_neighbors``, both limits hold.
    min_neighbors : int, default=1
        A query with fewer rows in reach predicts NaN.
    metric : str or callable, default="euclidean"
        As for `NearestNeighbors`. ``"great_circle"`` takes (latitude, longitude) in degrees, and a radius in km.
    p, metric_params, algorithm, n_jobs, max_instances
        As for `NearestNeighbors`.
    ties : {"fair", "first"}, default="fair"
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    power_ : float
        The power as given or chosen in ``fit``.

    Examples
    --------
    >>> from nearkin import ShepardRegressor
    >>> ShepardRegressor().fit([[0], [3]], [10, 20]).predict([[1], [3]])
    array([12., 20.])
    """

    def __init__(
        self,
        power: float | str = 2,
        *,
        n_neighbors: int | None = None,
        radius: float | None = None,
        min_neighbors: int = 1,
        metric: Any = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        ties: str = "fair",
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.power, self.n_neighbors, self.radius, self.min_neighbors = power, n_neighbors, radius, min_neighbors
        self.metric, self.p, self.metric_params, self.algorithm = metric, p, metric_params, algorithm
        self.ties, self.n_jobs, self.max_instances = ties, n_jobs, max_instances

    def explain(self, X: Data) -> Explanation:
        """Every row that votes, nearest first. The sum of ``weight * target`` is the prediction."""
        self._check_explainable(X)
        return super().explain(X)

    def _leave_one_out(self, settings: Sequence[Mapping[str, Any]]) -> Iterator[FloatArray]:
        return self._in_turn(settings, super()._leave_one_out)

    def _means(self, store: Store, queries: Points | None, weightings: Sequence[Weighting]) -> list[FloatArray]:
        if not self._streams(store, weighting := weightings[0]):
            return super()._means(store, queries, weightings)
        shape = store.take("targets", np.arange(1)).shape[1:]
        means = np.empty((len(store) if queries is None else queries.shape[0], *shape))
        for span, points, own in self._asked(store, queries, _SUMS_PER_WAVE // (means[0].size + 1)):
            means[span] = self._means_of_all(store, points, own, weighting).reshape(-1, *shape)
        return [means]

    def _means_of_all(self, store: Store, points: Points, own: IntArray, weighting: Any) -> FloatArray:
        totals = self._sums(store, InversePowers(points, own, weighting.weights)).totals
        with np.errstate(invalid="ignore"):
            return totals[:, :-1] / totals[:, -1:]

    def _error_on(self, store: Store, rows: IntArray) -> Callable[[slice, Any, InverseDistance], float]:
        truth, weights = store.take("targets", rows).reshape(len(rows), -1), store.take("weights", rows)
        # Each output counts in units of its own spread, which is found without squaring a huge number.
        sizes = np.abs(truth).max(axis=0) + np.finfo(float).tiny
        spreads = sizes * np.where((truth != truth[0]).any(axis=0), (truth / sizes).std(axis=0), 1)
        spreads[~truth.any(axis=0)] = 1

        def error(span: slice, asked: Any, weighting: InverseDistance) -> float:
            if isinstance(asked, Voters):
                means = weighting.ballot(asked).means().reshape(-1, len(spreads))
            else:
                means = self._means_of_all(store, asked, rows[span], weighting)
            return squared_error(means / spreads, truth[span] / spreads, weights[span] / (weights.max() or 1))

        return error


class ShepardClassifier(ShepardBase, VotingClassifier):
    """A vote of the stored rows, each weighted by 1 / distance^power.

    A query with too few rows in reach gets the classes' shares among all rows as its probabilities.

    Parameters
    ----------
    power : float or "auto", default=2
        ``"auto"`` takes the power between 0.25 and 32 with the least leave-one-out Brier score.
    n_neighbors, radius, min_neighbors, metric, p, metric_params, algorithm, n_jobs, max_instances
        As for `ShepardRegressor`.
    ties, class_weight
        As for `KNeighborsClassifier`.

    Attributes
    ----------
    power_ : float
        The power as given or chosen in ``fit``.

    Examples
    --------
    >>> from nearkin import ShepardClassifier
    >>> model = ShepardClassifier().fit([[0], [3]], ["clay", "sand"])
    >>> model.predict_proba([[1]])
    array([[0.8, 0.2]])
    """

    def __init__(
        self,
        power: float | str = 2,
        *,
        n_neighbors: int | None = None,
        radius: float | None = None,
        min_neighbors: int = 1,
        metric: Any = "euclidean",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        ties: str = "fair",
        class_weight: Any = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.power, self.n_neighbors, self.radius, self.min_neighbors = power, n_neighbors, radius, min_neighbors
        self.metric, self.p, self.metric_params, self.algorithm = metric, p, metric_params, algorithm
        self.ties, self.class_weight, self.n_jobs, self.max_instances = ties, class_weight, n_jobs, max_instances

    def explain(self, X: Data) -> Explanation:
        """Every row that votes, nearest first. The weights of a class sum to its probability."""
        self._check_explainable(X)
        return super().explain(X)

    def _leave_one_out(self, settings: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        store, by_search = self._snapshot(), super()._leave_one_out

        def together(alike: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
            if not self._streams(store, self._reach(alike[0])):
                return by_search(alike)
            waves = self._shares_of_all(store, None, self._weighting(store, None, alike[0]))
            outputs = [np.concatenate(output) for output in zip(*waves, strict=True)]
            return iter([outputs if len(outputs) > 1 else outputs[0]])

        return self._in_turn(settings, together)

    def _shares(self, store: Store, queries: Points | None) -> Iterator[list[FloatArray]]:
        weighting = self._weighting(store, queries, {})
        if self._streams(store, weighting):
            return self._shares_of_all(store, queries, weighting)
        return super()._shares(store, queries)

    def _shares_of_all(self, store: Store, queries: Points | None, weighting: Any) -> Iterator[list[FloatArray]]:
        most = _SUMS_PER_WAVE // max(len(labels.classes) for labels in store.facts)
        for span, points, own in self._asked(store, queries, most):
            tables = [self._vote_of_all(store, points, own, weighting, at) for at in range(len(store.facts))]
            for output, table in enumerate(tables):
                if (silent := np.flatnonzero(~table.any(axis=1))).size:
                    left_out = own[silent] if queries is None else None
                    table[silent] = self._without_votes(store, output, span.start + silent, left_out)
            yield tables

    def _vote_of_all(self, store: Store, points: Points, own: IntArray, weighting: Any, output: int) -> FloatArray:
        labels, class_weights = store.facts[output], self._class_weights(store)[output]
        count = len(labels.classes)
        classes = ClassWeights(output, labels.class_of_code, np.ones(count) if class_weights is None else class_weights)
        totals = self._sums(store, InversePowers(points, own, weighting.weights, classes)).totals
        own_classes = labels.class_of_code[store.take("targets", own)[:, output]] if own[0] >= 0 else None
        if own_classes is not None and self._setting_for(output) == "balanced":
            totals[np.arange(len(own)), own_classes] *= (labels.sizes / np.maximum(labels.sizes - 1, 1))[own_classes]
        # Each class votes as one. Only a tie needs to know how far its rows are on average.
        distances = np.zeros(totals.shape)
        is_tied = (totals > totals.max(axis=1, keepdims=True) * (1 - 1e-9)).sum(axis=1) > 1
        if weighting.fair and is_tied.any():
            summed = self._sums(store, ClassDistances(points[is_tied], own[is_tied], classes=classes)).totals
            distances[is_tied] = summed[:, :count] / np.maximum(summed[:, count:], 1)
        starts, positions = np.arange(len(own) + 1) * count, np.tile(np.arange(count), len(own))
        found, ones = Neighborhoods(starts, positions, distances.reshape(-1)), np.ones(totals.size)
        voters = Voters(found, ones.astype(np.int64), totals.reshape(-1), positions)
        ballot = Ballot(voters, starts[1:], ones, voters.weights, weighting.fair)
        return ballot.probabilities(labels.sizes, own_classes)

    def _error_on(self, store: Store, rows: IntArray) -> Callable[[slice, Any, InverseDistance], float]:
        codes, weights = store.take("targets", rows), store.take("weights", rows)

        def error(span: slice, asked: Any, weighting: InverseDistance) -> float:
            total, outputs = 0.0, range(len(store.facts))
            if isinstance(asked, Voters):
                ballots = zip(self._ballots(store, asked, weighting, codes[span]), store.facts, strict=True)
                tables = [ballot.probabilities(labels.sizes, own) for (ballot, own), labels in ballots]
            else:
                tables = [self._vote_of_all(store, asked, rows[span], weighting, output) for output in outputs]
            for output, class_weights in enumerate(self._class_weights(store)):
                classes = store.facts[output].class_of_code[codes[span, output]]
                counted = (
                    weights[span] / (weights.max() or 1) * (1 if class_weights is None else class_weights[classes])
                )
                total += squared_error(tables[output], classes[:, None] == np.arange(tables[output].shape[1]), counted)
            return total

        return error
