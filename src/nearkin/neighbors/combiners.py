"""Combine the targets of weighted neighbours: a mean of numbers, or a vote among classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray
from nearkin.base.copies import group_sizes
from nearkin.neighbors.inverse_distance import InverseDistance
from nearkin.neighbors.vote import Ballot, Weighting, rescaled_weights
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup
from nearkin.store.rescaling import Magnitudes, reduce_in_range
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

_CELLS_PER_WAVE = 2**22
_SUMS_PER_WAVE = 2**19
# Neighbours that tuning keeps between settings, at 40 bytes each.
_MOST_KEPT = 2**22
# A wave's queries and their voters, or None where all rows vote and are summed as they stream by.
Wave = tuple[Lookup, Voters | None]


class Combiner(Protocol):
    def cells(self, store: Store) -> int:
        """How many numbers one query's estimates hold."""

    def estimates(self, asked: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        """For a wave: one array of predictions, or each output's probabilities."""


class Mean:
    """The weighted mean of the targets; NaN where no voter has weight."""

    def cells(self, store: Store) -> int:
        return int(np.prod(store.target_shape))

    def estimates(self, asked: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        if voters is not None:
            return [weighting.ballot(voters).means()]
        assert isinstance(weighting, InverseDistance)
        return [weighting.means_of_all(asked)]


@dataclass(frozen=True)
class ClassVote:
    """Each class's share of the weight; zeros where no voter has any. ``class_weight`` is scikit-learn's."""

    class_weight: object = None

    def cells(self, store: Store) -> int:
        return sum(len(labels.values) for labels in store.labels)

    def estimates(self, asked: Lookup, voters: Voters | None, weighting: Weighting) -> list[FloatArray]:
        store, own, tables = asked.store, asked.left_out, []
        for output, labels in enumerate(store.labels):
            own_classes = None if own is None else np.where(own < 0, -1, store.classes_of(np.maximum(own, 0), output))
            tables.append(self.ballot(asked, voters, weighting, output).probabilities(labels.sizes, own_classes))
        return tables

    def ballot(self, asked: Lookup, voters: Voters | None, weighting: Weighting, output: int) -> Ballot:
        """Its targets are positions among the output's classes."""
        if voters is None:
            assert isinstance(weighting, InverseDistance)
            return weighting.ballot_of_all(asked, output, self._factors(asked, output))
        found, counts, weights, codes = voters
        classes = asked.store.labels[output].class_of_code[codes[:, output]]
        if self._setting(output) is not None:
            weights = rescaled_weights(weights, found.starts) * self._factors(asked, output)[found.queries, classes]
        return weighting.ballot(Voters(found, counts, weights, classes))

    def priors(self, asked: Lookup, output: int) -> FloatArray:
        """The classes' shares of the weight of all the rows that may answer."""
        store = asked.store
        totals, scale = store.cached(
            ("class totals", output),
            lambda: reduce_in_range(store, lambda _: _ClassTotals(output), lambda sums: Magnitudes(weights=sums), 1),
        )
        totals = totals[store.labels[output].codes_in_use] - left_out_by_class(asked, output, scale.weights)
        starts = np.arange(len(asked) + 1) * totals.shape[1]
        totals = rescaled_weights(np.maximum(totals, 0).reshape(-1), starts).reshape(totals.shape) * self._factors(
            asked, output
        )
        totals[totals.max(axis=1) <= 0] = store.labels[output].sizes > 0
        return totals / totals.sum(axis=1, keepdims=True)

    def class_weights(self, store: Store, output: int, *, strict: bool = False) -> FloatArray:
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

    def _factors(self, asked: Lookup, output: int) -> FloatArray:
        """Class weights by query. A class that loses rows to leaving out is smaller, so its other rows weigh more."""
        weights, sizes = self.class_weights(asked.store, output), asked.store.labels[output].sizes
        if asked.left_out is not None and self._setting(output) == "balanced":
            return weights * (sizes / np.maximum(sizes - left_out_by_class(asked, output), 1))
        return np.broadcast_to(weights, (len(asked), len(weights)))


def reaching(asked: Lookup, *weightings: Weighting) -> Lookup:
    """One search that serves all the weightings."""
    k = max(each.rows_needed or 0 for each in weightings) or None
    radius = max(np.inf if each.radius is None else each.radius for each in weightings)
    return replace(asked, k=k, radius=radius, ties=k is not None and weightings[0].fair)


def waves(asked: Lookup, combiner: Combiner, *weightings: Weighting) -> Iterator[Wave]:
    """The queries in turn, with voters enough for all the weightings."""
    cells = combiner.cells(asked.store)
    for run, streams in _runs(asked, weightings[0]):
        if streams:
            most = min(_SUMS_PER_WAVE // (cells + 1), run.store.largest_wave(cells, None))
            yield from ((run.part(span), None) for span in blocks(len(run), most))
        else:
            lookup = reaching(run, *weightings)
            most = _CELLS_PER_WAVE // (cells * (1 if run.store.labels else lookup.k or 16))
            yield from ((run.part(span), voters) for span, voters in lookup.voters(most, scaled=True))


def estimate(asked: Lookup, combiner: Combiner, weighting: Weighting) -> list[FloatArray]:
    """Find each query's neighbours, weigh them, and combine their targets."""
    return _joined([combiner.estimates(*wave, weighting) for wave in waves(asked, combiner, weighting)])


def estimate_each(asked: Lookup, combiner: Combiner, weightings: Sequence[Weighting]) -> Iterator[list[FloatArray]]:
    """``estimate`` for each weighting in turn, from one search for those that have a k and one for the rest."""
    kinds = [(_streams(asked, each), each.k is None) for each in weightings]
    answers = {
        kind: _estimate_together(
            asked, combiner, [each for each, its in zip(weightings, kinds, strict=True) if its == kind]
        )
        for kind in set(kinds)
    }
    return (next(answers[kind]) for kind in kinds)


def left_out_by_class(asked: Lookup, output: int, exponent: int | None = None) -> FloatArray:
    """How many rows of each class a query leaves out, of shape (queries, classes); or their weight x 2**exponent."""
    store, skipped = asked.store, asked.skipped()
    table = np.zeros((len(asked), len(store.labels[output].sizes)))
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
    """A reduction to the summed weight of the rows with each code."""

    output: int
    commutes: ClassVar[bool] = False

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> FloatArray:
        codes = store.column("targets")[:, self.output]
        return np.bincount(codes, store.column("weights"), len(store.labels[self.output].values)).astype(np.float64)

    def merged(self, parts: list[FloatArray]) -> FloatArray:
        return np.sum(parts, axis=0)


def _streams(asked: Lookup, weighting: Weighting) -> bool:
    return isinstance(weighting, InverseDistance) and weighting.streams(asked)


def _runs(asked: Lookup, weighting: Weighting) -> list[tuple[Lookup, bool]]:
    """Stretches of the queries, and whether each streams. A stream can skip a query's own row, but no more."""
    if not (streams := _streams(asked, weighting)) or asked.left_out is None or not asked.store.has_groups:
        return [(asked, streams)]
    is_alone = group_sizes(asked.store, asked.skipped()) <= (asked.left_out >= 0)
    ends = [*(np.flatnonzero(np.diff(is_alone)) + 1).tolist(), len(asked)]
    return [(asked.part(slice(first, end)), is_alone[first]) for first, end in zip([0, *ends], ends, strict=False)]


def _estimate_together(asked: Lookup, combiner: Combiner, weightings: list[Weighting]) -> Iterator[list[FloatArray]]:
    """As many weightings at once as their estimates allow. The neighbours are kept in between, if they are few."""
    batches = blocks(len(weightings), 4 * _MOST_KEPT // (len(asked) * combiner.cells(asked.store)))
    kept = _if_they_fit(waves(asked, combiner, *weightings)) if len(batches) > 1 else None
    for batch in (weightings[span] for span in batches):
        by_wave = [
            [combiner.estimates(*wave, each) for each in batch] for wave in kept or waves(asked, combiner, *batch)
        ]
        yield from (_joined(list(pieces)) for pieces in zip(*by_wave, strict=True))


def _if_they_fit(found: Iterator[Wave]) -> list[Wave] | None:
    kept, entries = [], 0
    for asked, voters in found:
        if (entries := entries + (0 if voters is None else voters.entries)) > _MOST_KEPT:
            return None
        kept.append((asked, voters))
    return kept


def _joined(by_wave: list[list[FloatArray]]) -> list[FloatArray]:
    return [output[0] if len(output) == 1 else np.concatenate(output) for output in zip(*by_wave, strict=True)]
