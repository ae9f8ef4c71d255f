"""Shepard's weighting. Where all rows vote, they are summed as they stream by rather than listed."""

from dataclasses import dataclass

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.neighbors.shepard_sums import ClassDistances, ClassWeights, InversePowers
from nearkin.neighbors.vote import VoteWeights, Weighting, rescaled_weights
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.store.lookup import Lookup, Magnitudes, Rescaling, reduce_in_range
from nearkin.store.voters import Voters


@dataclass(frozen=True)
class InverseDistance(Weighting):
    """Weights of 1/d^power. A query with fewer than ``quorum`` rows in reach gets no vote at all."""

    weights: float = 2.0
    quorum: int = 1

    def vote_weights(self, voters: Voters) -> VoteWeights:
        votes = super().vote_weights(voters)
        if self.quorum > 1:
            queries = voters.found.queries
            places = np.bincount(queries, votes.shares * voters.counts, len(voters.found))
            # The shares of tied rows add up to a whole number only up to rounding.
            lacks_quorum = (places < self.quorum - 0.5)[queries]
            votes.shares[lacks_quorum] = votes.weights[lacks_quorum] = 0
        return votes

    def streams(self, lookup: Lookup) -> bool:
        """Whether all rows vote, so that they can be summed in one pass without being listed."""
        store = lookup.store
        # A streamed sum does not count its rows, so the quorum must be certain beforehand.
        meets_quorum = self.quorum == 1 or (self.quorum < len(store) and store.metric.name != "nan_euclidean")
        return self.k is None and self.radius is None and meets_quorum and store.metric.name != "precomputed"

    def means_of_all(self, lookup: Lookup) -> FloatArray:
        """Each query's weighted mean over all the rows."""
        totals = self._summed(lookup)[0]
        with np.errstate(invalid="ignore"):
            return (totals[:, :-1] / totals[:, -1:]).reshape(-1, *lookup.store.target_shape)

    def vote_weights_of_all(self, lookup: Lookup, output: int, class_weights: FloatArray) -> VoteWeights:
        """A vote of all the rows, in which each class is one voter with the summed weight of its rows.

        ``class_weights`` has a row for each query.
        """
        store, own, n_classes = lookup.store, _own(lookup), class_weights.shape[1]
        # The pass over the rows only skips the classes of weight 0. The weights differ by query, so they come after it.
        classes = ClassWeights(output, store.labels[output].class_of_code, np.sign(class_weights[0]))
        totals, scale = self._summed(lookup, classes)
        starts = np.arange(len(own) + 1) * n_classes
        positions = np.tile(np.arange(n_classes), len(own))
        totals = rescaled_weights(totals.reshape(-1), starts).reshape(totals.shape) * class_weights
        # A tie goes to the class whose rows are nearer on average, so only tied queries need those distances.
        distances = np.zeros(totals.shape)
        is_tied = (totals > totals.max(axis=1, keepdims=True) * (1 - 1e-9)).sum(axis=1) > 1
        if self.fair and is_tied.any():
            sweep = ClassDistances(scale.of_points(lookup.points()[is_tied]), own[is_tied], classes=classes)
            summed = store.reduce(scale.of_reduction(sweep), lookup.n_jobs).totals
            distance_sums, voter_counts = summed[:, :n_classes], summed[:, n_classes:]
            distances[is_tied] = distance_sums / np.maximum(voter_counts, 1)
        found, ones = Neighborhoods(starts, positions, distances.reshape(-1)), np.ones(totals.size)
        voters = Voters(found, ones.astype(np.int64), totals.reshape(-1), positions)
        return VoteWeights(voters, starts[1:], ones, voters.weights, self.fair)

    def _summed(self, lookup: Lookup, classes: ClassWeights | None = None) -> tuple[FloatArray, Rescaling]:
        """The totals of ``InversePowers``, and the rescaling that kept them within the range of float64."""
        points, own = lookup.points(), _own(lookup)
        # For a mean, only the last total is a sum of weights. For classes, every total is.
        weights = slice(-1, None) if classes is None else slice(None)
        sums, scale = reduce_in_range(
            lookup.store,
            lambda scale: InversePowers(scale.of_points(points), own, self.weights, classes),
            lambda sums: Magnitudes(sums.units, sums.totals[:, weights], sums.totals),
            lookup.n_jobs,
        )
        return sums.totals, scale


def _own(lookup: Lookup) -> IntArray:
    """The stored row that each query leaves out, or -1."""
    return np.full(len(lookup), -1) if lookup.left_out is None else lookup.left_out
