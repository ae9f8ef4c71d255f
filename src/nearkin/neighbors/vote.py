"""k-NN's mathematics: weigh each query's neighbours, then average their targets or count their votes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.kernels import KERNEL_CODES, UNIFORM
from nearkin._compiled.votes import INVERSE_POWER, count_votes, share_places, weigh, weighted_means
from nearkin.search.neighborhoods import EVERY_ROW, ranges, starts_of
from nearkin.store.lookup import HEAVIEST, is_in_range
from nearkin.store.voters import Voters

_POWERS = {"distance": 1.0, "inverse_square": 2.0}
WEIGHTINGS = frozenset({*KERNEL_CODES, *_POWERS})


@dataclass(frozen=True)
class Weighting:
    """Which neighbours vote, and how much.

    ``weights`` is one of ``WEIGHTINGS``, a power p for weights of 1/d^p, or a function of the distances. A kernel's
    bandwidth is the distance to row k + 1 or, without ``k``, the radius. If ``fair``, all the rows that tie at the
    k-th distance share the places that remain. Otherwise the earliest of them take those places.
    """

    weights: str | float | Callable[..., Any] = "uniform"
    k: int | None = None
    radius: float | None = None
    fair: bool = True

    @property
    def rows_needed(self) -> int | None:
        """How many neighbours the search must find. A kernel needs one beyond k, to set its bandwidth."""
        is_kernel = isinstance(self.weights, str) and KERNEL_CODES.get(self.weights, UNIFORM) != UNIFORM
        return self.k + 1 if self.k and is_kernel else self.k

    def vote_weights(self, voters: Voters) -> "VoteWeights":
        """Give out the k places among each query's neighbours, and weigh those that get one."""
        found = voters.found
        radius = np.inf if self.radius is None else float(found.in_own_unit(self.radius))
        ends = np.empty(len(found), dtype=np.int64)
        bandwidths = np.empty(len(found))
        shares = np.zeros(len(found.rows))
        places = self.k or EVERY_ROW
        share_places(places, radius, self.fair, found.starts, found.distances, voters.counts, ends, shares, bandwidths)
        row_weights = rescaled_weights(voters.weights, found.starts, shares)
        if callable(self.weights):
            voters = voters._replace(weights=row_weights)
            return VoteWeights(voters, ends, shares, self._weights_by_function(self.weights, voters, shares), self.fair)

        if self.k is None and self.radius is not None:
            bandwidths[:] = radius
        if isinstance(self.weights, str):
            rule, power = KERNEL_CODES.get(self.weights, INVERSE_POWER), _POWERS.get(self.weights, 0.0)
        else:
            rule, power = INVERSE_POWER, float(self.weights)
        weights = np.zeros(len(found.rows))
        weigh(rule, power, found.starts, ends, found.distances, shares, row_weights, bandwidths, weights)
        return VoteWeights(voters, ends, shares, weights, self.fair)

    def _weights_by_function(self, function: Callable[..., Any], voters: Voters, shares: FloatArray) -> FloatArray:
        """Each voter's weight under a user's function, which sees one distance for each place, as in scikit-learn."""
        found, queries = voters.found, voters.found.queries

        # A voter that stands for several copies of a row fills several of the k places.
        running_counts = starts_of(voters.counts)
        nearer_rows = running_counts[:-1] - running_counts[found.starts[queries]]
        places_left = (self.k or EVERY_ROW) - nearer_rows
        places = np.where(shares > 0, np.clip(places_left, 0, voters.counts), 0)
        places_by_query = np.diff(starts_of(places)[found.starts])
        place_weights = self._call(function, np.repeat(found.unscaled().distances, places), places_by_query)
        place_weights = rescaled_weights(place_weights, starts_of(places_by_query))
        voter_of_place = np.repeat(np.arange(len(places)), places)
        weights = np.bincount(voter_of_place, place_weights, len(places)) / voters.counts

        # Rows that tie for the last places share the weight of those places equally.
        tied = np.flatnonzero((shares > 0) & (shares < 1))
        tied_weight = np.bincount(queries[tied], (weights * voters.counts)[tied], len(found))
        tied_rows = np.bincount(queries[tied], voters.counts[tied], len(found))
        weights[tied] = tied_weight[queries[tied]] / tied_rows[queries[tied]]

        # Where a query has infinite weights, such as 1/0 for an exact match, only those rows vote.
        is_infinite = np.isinf(weights) & (voters.weights > 0)
        has_infinite = np.bincount(queries[is_infinite], minlength=len(found)) > 0
        weights[has_infinite[queries] | np.isinf(weights)] = 0
        weights[is_infinite] = shares[is_infinite]
        return weights * voters.weights

    def _call(self, function: Callable[..., Any], distances: FloatArray, sizes: IntArray) -> FloatArray:
        """Call the function as scikit-learn does: on a (queries, k) array or, within a radius, an array of arrays."""
        weights: FloatArray | None = None
        if self.k:
            filled = ranges(np.arange(len(sizes)) * self.k, sizes)
            argument = np.full((len(sizes), self.k), np.inf)
            argument.reshape(-1)[filled] = distances
            result = np.asarray(function(argument), dtype=np.float64)
            if result.shape == argument.shape:
                weights = result.reshape(-1)[filled]
        else:
            lists = function(object_array(distances, starts_of(sizes)))
            if np.iterable(lists) and [np.size(each) for each in lists] == sizes.tolist():
                weights = np.concatenate(list(lists), dtype=np.float64)
        if weights is None or not (weights >= 0).all():
            raise ValueError("The weights function must return non-negative numbers, in the shape of its argument.")
        return weights


@dataclass(frozen=True)
class VoteWeights:
    """The weight of each voter. Prediction and explanation both come from it, so they cannot disagree."""

    voters: Voters
    ends: IntArray  # For each query, where its voters end. Any later neighbour got no place.
    shares: FloatArray  # For each voter, its share of a place: 1, less in a tie, or 0 if it got none.
    weights: FloatArray
    fair: bool

    def influence(self) -> FloatArray:
        """The weights, scaled to sum to one for each query."""
        queries = self.voters.found.queries
        totals = np.bincount(queries, self.weights, len(self.ends))
        return self.weights / np.where(totals > 0, totals, 1)[queries]

    def means(self) -> FloatArray:
        """The weighted mean target of each query, or NaN where no voter has weight."""
        targets = self.voters.targets
        table = np.ascontiguousarray(targets if targets.ndim == 2 else targets[:, None])
        means = np.empty((len(self.ends), table.shape[1]))
        weighted_means(self.voters.found.starts, self.ends, self.weights, table, means)
        return means if targets.ndim == 2 else means[:, 0]

    def probabilities(self, class_sizes: IntArray, own_labels: IntArray | None = None) -> FloatArray:
        """Each class's share of the weight, of shape (queries, classes), or zeros where no voter has weight.

        The voters' targets must be positions among the classes. A tied vote may go to the larger class, so in
        leave-one-out ``own_labels`` gives the class that each query's own row is taken from.
        """
        found, counts, _, labels = self.voters
        own = np.full(len(self.ends), -1) if own_labels is None else own_labels
        result = np.zeros((len(self.ends), len(class_sizes)))
        scratch = np.zeros(len(class_sizes))
        votes = found.starts, self.ends, self.weights, labels, found.distances, self.shares, counts
        count_votes(*votes, self.fair, class_sizes, own, scratch, result)
        return result


def rescaled_weights(weights: FloatArray, starts: IntArray, shares: FloatArray | None = None) -> FloatArray:
    """Each query's weights in the same proportions, but of a size that is safe to sum and multiply.

    A weight whose entry in ``shares`` is 0 takes no part in the vote, so it does not set the scale.
    """
    if is_in_range(weights, HEAVIEST):
        return weights
    if shares is not None:
        weights = np.where(shares > 0, weights, 0.0)
    query_of_weight = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    heaviest = np.zeros(len(starts) - 1)
    np.maximum.at(heaviest, query_of_weight, np.where(weights < np.inf, weights, 0.0))
    # Each query's heaviest weight becomes about 2**300, which leaves the lightest ones room above underflow.
    return np.ldexp(weights, 300 - np.frexp(heaviest)[1][query_of_weight])


def object_array(values: AnyArray, starts: IntArray) -> AnyArray:
    """Ragged lists as scikit-learn returns them: an array of arrays."""
    lists = np.empty(len(starts) - 1, dtype=object)
    for position, (first, end) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
        lists[position] = values[first:end]
    return lists
