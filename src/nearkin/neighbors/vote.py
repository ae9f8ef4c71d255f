"""k-NN's mathematics: weigh each query's neighbours, then average their targets or count their votes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.kernels import KERNEL_CODES, UNIFORM
from nearkin._compiled.votes import INVERSE_POWER, count_votes, share_places, weigh, weighted_means
from nearkin.search.neighborhoods import EVERY_ROW, ranges, starts_of
from nearkin.store.rescaling import HEAVIEST, is_tame
from nearkin.store.voters import Voters

_POWERS = {"distance": 1.0, "inverse_square": 2.0}
WEIGHTINGS = frozenset({*KERNEL_CODES, *_POWERS})


@dataclass(frozen=True)
class Weighting:
    """Which neighbours vote, and how much.

    ``weights`` is one of ``WEIGHTINGS``, a power p for 1/d^p, or a function of distances. A kernel's bandwidth is the
    distance to row k + 1 or, without ``k``, the radius.
    """

    weights: str | float | Callable[..., Any] = "uniform"
    k: int | None = None
    radius: float | None = None
    fair: bool = True

    @property
    def rows_needed(self) -> int | None:
        is_kernel = isinstance(self.weights, str) and KERNEL_CODES.get(self.weights, UNIFORM) != UNIFORM
        return self.k + 1 if self.k and is_kernel else self.k

    def ballot(self, voters: Voters) -> "Ballot":
        found = voters.found
        ends, bandwidths = np.empty(len(found), dtype=np.int64), np.empty(len(found))
        shares, weights = np.zeros(len(found.rows)), np.zeros(len(found.rows))
        reach = self.k or EVERY_ROW, np.inf if self.radius is None else float(found.in_own_unit(self.radius))
        share_places(*reach, self.fair, found.starts, found.distances, voters.counts, ends, shares, bandwidths)
        row_weights = rescaled_weights(voters.weights, found.starts, shares)
        if callable(self.weights):
            voters = voters._replace(weights=row_weights)
            return Ballot(voters, ends, shares, self._by_function(self.weights, voters, shares), self.fair)
        if self.k is None and self.radius is not None:
            bandwidths[:] = reach[1]
        if isinstance(self.weights, str):
            rule, power = KERNEL_CODES.get(self.weights, INVERSE_POWER), _POWERS.get(self.weights, 0.0)
        else:
            rule, power = INVERSE_POWER, float(self.weights)
        weigh(rule, power, found.starts, ends, found.distances, shares, row_weights, bandwidths, weights)
        return Ballot(voters, ends, shares, weights, self.fair)

    def _by_function(self, function: Callable[..., Any], voters: Voters, shares: FloatArray) -> FloatArray:
        """The function sees one distance per place, as in scikit-learn. Rows that share places share their weight."""
        found, queries = voters.found, voters.found.queries
        running = starts_of(voters.counts)
        earlier = running[:-1] - running[found.starts[queries]]
        places = np.clip((self.k or EVERY_ROW) - earlier, 0, voters.counts) * (shares > 0)
        sizes = np.diff(starts_of(places)[found.starts])
        of_places = self._call(function, np.repeat(found.unscaled().distances, places), sizes)
        of_places = rescaled_weights(of_places, starts_of(sizes))
        weights = np.bincount(np.repeat(np.arange(len(places)), places), of_places, len(places)) / voters.counts
        shared = np.flatnonzero((shares > 0) & (shares < 1))
        pooled = np.bincount(queries[shared], (weights * voters.counts)[shared], len(found))
        rows = np.bincount(queries[shared], voters.counts[shared], len(found))
        weights[shared] = pooled[queries[shared]] / rows[queries[shared]]
        # An infinite weight, such as 1/0, takes all.
        infinite = np.isinf(weights) & (voters.weights > 0)
        has_infinite = np.bincount(queries[infinite], minlength=len(found)) > 0
        return np.where(has_infinite[queries] | np.isinf(weights), infinite * shares, weights) * voters.weights

    def _call(self, function: Callable[..., Any], distances: FloatArray, sizes: IntArray) -> FloatArray:
        if self.k:
            filled = ranges(np.arange(len(sizes)) * self.k, sizes)
            argument = np.full((len(sizes), self.k), np.inf)
            argument.reshape(-1)[filled] = distances
            result = np.asarray(function(argument), dtype=np.float64)
            is_shaped = result.shape == argument.shape
            weights: FloatArray = result.reshape(-1)[filled] if is_shaped else result
        else:
            lists = function(object_array(distances, starts_of(sizes)))
            is_shaped = np.iterable(lists) and [np.size(each) for each in lists] == sizes.tolist()
            weights = np.concatenate(list(lists), dtype=np.float64) if is_shaped else distances
        if not is_shaped or not (weights >= 0).all():
            raise ValueError("The weights function must return non-negative numbers, in the shape of its argument.")
        return weights


@dataclass(frozen=True)
class Ballot:
    """The weight of each voter. Prediction and explanation both come from it, so they cannot disagree."""

    voters: Voters
    ends: IntArray
    shares: FloatArray
    weights: FloatArray
    fair: bool

    def influence(self) -> FloatArray:
        """The weights, scaled to sum to one for each query."""
        queries = self.voters.found.queries
        totals = np.bincount(queries, self.weights, len(self.ends))
        return self.weights / np.where(totals > 0, totals, 1)[queries]

    def means(self) -> FloatArray:
        """Shape (queries,) or (queries, outputs), as the targets have. NaN where no voter has weight."""
        targets = self.voters.targets
        table = np.ascontiguousarray(targets if targets.ndim == 2 else targets[:, None])
        means = np.empty((len(self.ends), table.shape[1]))
        weighted_means(self.voters.found.starts, self.ends, self.weights, table, means)
        return means if targets.ndim == 2 else means[:, 0]

    def probabilities(self, class_sizes: IntArray, own_labels: IntArray | None = None) -> FloatArray:
        """Shape (queries, classes), for targets that number the classes. Zeros where no voter has weight."""
        found, counts, _, labels = self.voters
        own = np.full(len(self.ends), -1) if own_labels is None else own_labels
        result = np.zeros((len(self.ends), len(class_sizes)))
        ballots = found.starts, self.ends, self.weights, labels, found.distances, self.shares, counts
        count_votes(*ballots, self.fair, class_sizes, own, np.zeros(len(class_sizes)), result)
        return result


def rescaled_weights(weights: FloatArray, starts: IntArray, shares: FloatArray | None = None) -> FloatArray:
    """Lists of weights in the same proportions, but safe to sum and multiply. Only those with a share are kept."""
    if is_tame(weights, HEAVIEST):
        return weights
    weights = weights if shares is None else np.where(shares > 0, weights, 0.0)
    lists, heaviest = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), np.zeros(len(starts) - 1)
    np.maximum.at(heaviest, lists, np.where(weights < np.inf, weights, 0.0))
    # Each list's heaviest is put high, so that the lightest do not vanish beside it.
    return np.ldexp(weights, 300 - np.frexp(heaviest)[1][lists])


def object_array(values: AnyArray, starts: IntArray) -> AnyArray:
    """Ragged lists as scikit-learn returns them: an array of arrays."""
    lists = np.empty(len(starts) - 1, dtype=object)
    for position, (first, end) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
        lists[position] = values[first:end]
    return lists
