"""The k-NN pipeline: ``estimate`` finds each query's neighbours, weighs them, and lets a combiner give the answer.

The combiners here take a mean of numbers, or a vote among classes. To bound the memory, the queries are answered some
thousands at a time, and each such part is called a wave.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray
from nearkin.base.copies import group_sizes
from nearkin.neighbors.inverse_distance import InverseDistance
from nearkin.neighbors.vote import VoteWeights, Weighting, rescaled_weights
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup, Magnitudes, Rescaling, reduce_in_range
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

# Queries are answered in waves, so that a wave's targets, or its running sums, hold no more numbers than these.
_CELLS_PER_WAVE = 2**22
_SUMS_PER_WAVE = 2**19
# Tuning keeps at most this many neighbours between one setting and the next. Each takes 40 bytes.
_MOST_KEPT = 2**22
# Tuning also holds at most this many numbers of the answers at once.
_MOST_ANSWER_CELLS = 2**24
# To size a wave, a radius is assumed to hold about this many rows.
_USUAL_NEIGHBORS = 16
# A wave's queries and their voters. Where all rows vote, they are summed without being listed, and the voters are None.
Wave = tuple[Lookup, Voters | None]


class Combiner(Protocol):
    """A way to turn weighted neighbours into an answer."""

    def cells(self, store: Store) -> int:
        """How many numbers one query's estimates hold."""

    def estimates(self, lookup: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        """The answers for one wave: a list of one array of predictions, or of each output's probabilities."""


class Mean:
    """The weighted mean of the targets; NaN where no voter has weight."""

    def cells(self, store: Store) -> int:
        return int(np.prod(store.target_shape))

    def estimates(self, lookup: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        if voters is not None:
            return [weighting.vote_weights(voters).means()]
        assert isinstance(weighting, InverseDistance)
        return [weighting.means_of_all(lookup)]


@dataclass(frozen=True)
class ClassVote:
    """Each class's share of the weight; zeros where no voter has any. ``class_weight`` is scikit-learn's."""

    class_weight: object = None

    def cells(self, store: Store) -> int:
        return sum(len(labels.values) for labels in store.labels)

    def estimates(self, lookup: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        store, left_out = lookup.store, lookup.left_out
        tables = []
        for output, labels in enumerate(store.labels):
            own_classes = None
            if left_out is not None:
                own_classes = np.where(left_out < 0, -1, store.classes_of(np.maximum(left_out, 0), output))
            tables.append(self.vote_weights(lookup, voters, weighting, output).probabilities(labels.sizes, own_classes))
        return tables

    def vote_weights(self, lookup: Lookup, voters: Voters | None, weighting: Weighting, output: int) -> VoteWeights:
        """The voters' weights for one output, class weights included. Their targets become positions of classes."""
        if voters is None:
            assert isinstance(weighting, InverseDistance)
            return weighting.vote_weights_of_all(lookup, output, self._class_weights_by_query(lookup, output))
        found, counts, weights, codes = voters
        classes = lookup.store.labels[output].class_of_code[codes[:, output]]
        if self._setting(output) is not None:
            class_weights = self._class_weights_by_query(lookup, output)[found.queries, classes]
            weights = rescaled_weights(weights, found.starts) * class_weights
        return weighting.vote_weights(Voters(found, counts, weights, classes))

    def priors(self, lookup: Lookup, output: int) -> FloatArray:
        """The classes' shares of the weight of all the rows that may answer."""
        store = lookup.store

        def summed() -> tuple[FloatArray, Rescaling]:
            # Extreme weights are rescaled until their sums neither overflow nor underflow.
            return reduce_in_range(store, lambda _: _ClassTotals(output), lambda sums: Magnitudes(weights=sums), 1)

        totals, scale = store.cached(("class totals", output), summed)
        totals = totals[store.labels[output].codes_in_use] - left_out_by_class(lookup, output, scale.weights)
        starts = np.arange(len(lookup) + 1) * totals.shape[1]
        totals = rescaled_weights(np.maximum(totals, 0).reshape(-1), starts).reshape(totals.shape)
        totals = totals * self._class_weights_by_query(lookup, output)
        # Where no row has any weight, the classes that have rows count equally.
        totals[totals.max(axis=1) <= 0] = store.labels[output].sizes > 0
        return totals / totals.sum(axis=1, keepdims=True)

    def class_weights(self, store: Store, output: int, *, strict: bool = False) -> FloatArray:
        """The weight of each class. With ``strict``, a weight for a class that does not exist is an error."""
        labels = store.labels
        if isinstance(self.class_weight, list) and len(self.class_weight) != len(labels):
            raise ValueError(f"class_weight has {len(self.class_weight)} entries, but y has {len(labels)} outputs.")
        setting = self._setting(output)
        if setting is None:
            return np.ones(len(labels[output].sizes))
        weights = labels[output].weights(setting, strict=strict)
        return rescaled_weights(weights, np.array([0, len(weights)]))

    def _setting(self, output: int) -> object:
        return self.class_weight[output] if isinstance(self.class_weight, list) else self.class_weight

    def _class_weights_by_query(self, lookup: Lookup, output: int) -> FloatArray:
        """Balanced weights differ by query in leave-one-out, since the query's own class is then smaller."""
        weights, sizes = self.class_weights(lookup.store, output), lookup.store.labels[output].sizes
        if lookup.left_out is not None and self._setting(output) == "balanced":
            return weights * (sizes / np.maximum(sizes - left_out_by_class(lookup, output), 1))
        return np.broadcast_to(weights, (len(lookup), len(weights)))


def with_enough_neighbors(lookup: Lookup, *weightings: Weighting) -> Lookup:
    """The same queries, asking for enough neighbours to serve all these weightings, which treat ties alike."""
    k = max(each.rows_needed or 0 for each in weightings) or None
    radius = max(np.inf if each.radius is None else each.radius for each in weightings)
    return replace(lookup, k=k, radius=radius, ties=k is not None and weightings[0].fair)


def waves(lookup: Lookup, combiner: Combiner, *weightings: Weighting) -> Iterator[Wave]:
    """The queries, a wave at a time, each with enough voters for all these weightings."""
    cells = combiner.cells(lookup.store)
    for run, streams in _runs(lookup, weightings[0]):
        if streams:
            most = min(_SUMS_PER_WAVE // (cells + 1), run.store.largest_wave(cells, None))
            yield from ((run.part(span), None) for span in blocks(len(run), most))
        else:
            search = with_enough_neighbors(run, *weightings)
            # A vote holds one number for each class, and a mean holds the targets of every neighbour.
            cells_per_query = cells if run.store.labels else cells * (search.k or _USUAL_NEIGHBORS)
            most = _CELLS_PER_WAVE // cells_per_query
            yield from ((run.part(span), voters) for span, voters in search.voters(most, scaled=True))


def estimate(lookup: Lookup, combiner: Combiner, weighting: Weighting) -> list[FloatArray]:
    """Find each query's neighbours, weigh them, and combine their targets."""
    return _joined([combiner.estimates(*wave, weighting) for wave in waves(lookup, combiner, weighting)])


def estimate_each(lookup: Lookup, combiner: Combiner, weightings: Sequence[Weighting]) -> Iterator[list[FloatArray]]:
    """``estimate`` for each weighting in turn, from one search for those that have a k and one for the rest."""
    kinds = [(_streams(lookup, each), each.k is None) for each in weightings]
    answers = {}
    for kind in set(kinds):
        alike = [weighting for weighting, its_kind in zip(weightings, kinds, strict=True) if its_kind == kind]
        answers[kind] = _estimate_together(lookup, combiner, alike)
    return (next(answers[kind]) for kind in kinds)


def left_out_by_class(lookup: Lookup, output: int, exponent: int | None = None) -> FloatArray:
    """How many rows of each class each query leaves out, of shape (queries, classes).

    With an ``exponent``, the result is instead the summed weight of those rows, times 2**exponent.
    """
    store, skipped = lookup.store, lookup.skipped()
    table = np.zeros((len(lookup), len(store.labels[output].sizes)))
    rows = np.arange(len(store)) if store.has_groups and len(skipped) else np.unique(skipped[skipped >= 0])
    if not len(rows):
        return table
    groups, which = np.unique(store.take("groups", rows) if store.has_groups else rows, return_inverse=True)
    amounts = np.ones(len(rows)) if exponent is None else np.ldexp(store.take("weights", rows), exponent)
    sums = sparse.csr_array((amounts, (which, store.classes_of(rows, output))), (len(groups), table.shape[1]))
    is_known = np.isin(skipped, groups)
    table[is_known] = sums[np.searchsorted(groups, skipped[is_known])].toarray()
    return table


@dataclass(frozen=True)
class _ClassTotals:
    """Sums the weight of each class's rows. As a ``Reduction``, it also runs on a store that is sharded."""

    output: int
    # Floats must be added in a fixed order, or the last digit would depend on which shard answers first.
    commutes: ClassVar[bool] = False

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> FloatArray:
        codes = store.column("targets")[:, self.output]
        return np.bincount(codes, store.column("weights"), len(store.labels[self.output].values)).astype(np.float64)

    def merged(self, parts: list[FloatArray]) -> FloatArray:
        return np.sum(parts, axis=0)


def _streams(lookup: Lookup, weighting: Weighting) -> bool:
    """Whether all rows vote, and can be summed in one pass without listing them."""
    return isinstance(weighting, InverseDistance) and weighting.streams(lookup)


def _runs(lookup: Lookup, weighting: Weighting) -> list[tuple[Lookup, bool]]:
    """Consecutive runs of the queries, and whether each run streams.

    A streamed sum can skip a query's own row but not its whole group, so queries with a larger group get listed voters.
    """
    streams = _streams(lookup, weighting)
    if not streams or lookup.left_out is None or not lookup.store.has_groups:
        return [(lookup, streams)]
    own_rows = np.where(lookup.left_out >= 0, 1, 0)
    is_alone = group_sizes(lookup.store, lookup.skipped()) <= own_rows
    ends = [*(np.flatnonzero(np.diff(is_alone)) + 1).tolist(), len(lookup)]
    return [(lookup.part(slice(first, end)), is_alone[first]) for first, end in zip([0, *ends], ends, strict=False)]


def _estimate_together(lookup: Lookup, combiner: Combiner, weightings: list[Weighting]) -> Iterator[list[FloatArray]]:
    """The estimates under each weighting, computed in batches of weightings whose answers fit in memory.

    The neighbours are kept from one batch to the next if they are few enough, and are otherwise searched for again.
    """
    batches = blocks(len(weightings), _MOST_ANSWER_CELLS // (len(lookup) * combiner.cells(lookup.store)))
    kept = _if_they_fit(waves(lookup, combiner, *weightings)) if len(batches) > 1 else None
    for batch in (weightings[span] for span in batches):
        by_wave = [
            [combiner.estimates(*wave, each) for each in batch] for wave in kept or waves(lookup, combiner, *batch)
        ]
        yield from (_joined(list(pieces)) for pieces in zip(*by_wave, strict=True))


def _if_they_fit(found: Iterator[Wave]) -> list[Wave] | None:
    """All the waves, or None if together they hold too many neighbours to keep."""
    kept, entries = [], 0
    for lookup, voters in found:
        if voters is not None:
            entries += voters.entries
        if entries > _MOST_KEPT:
            return None
        kept.append((lookup, voters))
    return kept


def _joined(by_wave: list[list[FloatArray]]) -> list[FloatArray]:
    return [output[0] if len(output) == 1 else np.concatenate(output) for output in zip(*by_wave, strict=True)]
