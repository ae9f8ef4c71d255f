"""Neighbours with their weights and targets. Rows that are certain to tie are pooled into one voter."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled.votes import sum_groups
from nearkin.search.neighborhoods import Neighborhoods, Request, merge, starts_of
from nearkin.store.snapshot import Store


class Voters(NamedTuple):
    """Neighbourhoods in which one entry may stand for ``counts`` tied rows, so that masses of ties cost no more.

    ``weights`` is the sum of those rows' weights. ``targets`` is their common label, or their weighted mean target.
    """

    found: Neighborhoods
    counts: IntArray
    weights: FloatArray
    targets: AnyArray

    @property
    def entries(self) -> int:
        return len(self.counts)

    @classmethod
    def of_rows(cls, store: Store, found: Neighborhoods) -> "Voters":
        """Make each row a voter of its own."""
        ones = np.ones(len(found.rows), dtype=np.int64)
        return cls(found, ones, store.take("weights", found.rows), store.take("targets", found.rows))


class CopyLists(NamedTuple):
    """The identical rows behind a search's entries.

    Entry e stands for ``members[starts[s]:starts[s + 1]]``, where s is ``of_entry[e]``.
    """

    of_entry: IntArray
    starts: IntArray
    members: IntArray

    @property
    def counts(self) -> IntArray:
        return np.diff(self.starts)[self.of_entry]


def merge_voters(parts: list[Voters], request: Request) -> Voters:
    """Answer a request from its answers over disjoint sets of rows."""
    # Each entry is merged under its rank by row. That breaks ties as the row would, and leads back to the entry's vote.
    rows = np.concatenate([part.found.rows for part in parts])
    by_row = np.argsort(rows)
    ranks = np.empty_like(rows)
    ranks[by_row] = np.arange(len(rows))
    ranks_by_part = np.split(ranks, np.cumsum([part.entries for part in parts[:-1]]))
    found = merge([part.found.with_rows(its) for part, its in zip(parts, ranks_by_part, strict=True)], request)
    entries = by_row[found.rows]
    counts = np.concatenate([part.counts for part in parts])[entries]
    weights = np.concatenate([part.weights for part in parts])[entries]
    targets = np.concatenate([part.targets for part in parts])[entries]
    return Voters(found.with_rows(rows[entries]), counts, weights, targets)


def pooled(store: Store, found: Neighborhoods, copies: CopyLists, own_rows: IntArray | None) -> Voters:
    """Make one voter of each entry's copies, without the row that its query leaves out."""
    weights = store.take("weights", copies.members)
    targets = store.take("targets", copies.members)
    firsts = copies.starts[copies.of_entry]
    holds_own = np.zeros(len(firsts), dtype=bool)
    own_places = np.empty(0, dtype=np.int64)
    if own_rows is not None:
        place_of_row = np.full(len(store) + 1, -1)
        place_of_row[copies.members] = np.arange(len(copies.members))
        places = np.repeat(place_of_row[own_rows], found.sizes)
        holds_own = (places >= firsts) & (places < copies.starts[copies.of_entry + 1])
        own_places = places[holds_own]

    def pool(values: FloatArray) -> FloatArray:
        sums = _sums_by_list(copies.starts, values)[copies.of_entry]
        if len(own_places):
            # Subtracting a value that dwarfs the rest of its list would leave only rounding, so the rest is summed.
            sizes = np.repeat(_sums_by_list(copies.starts, np.abs(values)), np.diff(copies.starts), axis=0)
            dwarfs = np.abs(values) > 0.75 * sizes
            rest = _sums_by_list(copies.starts, np.where(dwarfs, 0.0, values))[copies.of_entry[holds_own]]
            sums[holds_own] = np.where(dwarfs[own_places], rest, sums[holds_own] - values[own_places])
        return sums

    counts = copies.counts - holds_own
    totals = np.maximum(pool(weights), 0)
    if targets.dtype.kind in "iu":
        shared = targets[firsts]
    else:
        # This is the weighted mean. The transposes let a weight per row broadcast over one output or several.
        weighted_sums = pool((targets.T * weights).T)
        shared = (weighted_sums.T / np.where(totals > 0, totals, 1)).T
    keep = counts > 0
    return Voters(found.with_rows(copies.members[firsts]).where(keep), counts[keep], totals[keep], shared[keep])


def rest_is_disjoint(store: Store, queries: Points, request: Request) -> bool:
    """Tell whether every row that is not nearer than 1 lies at exactly 1, as documents that share no term do."""
    if not (store.is_sparse and store.metric.name in ("cosine", "jaccard") and request.ties):
        return False
    if len(request.filter.allowed) or (store.has_groups and len(request.filter.skipped)):
        return False
    targets = store.segments[0].columns["targets"]
    has_several_labels = targets.dtype.kind != "f" and targets.size > len(targets)
    if request.k > len(store) or request.radii.min() < 1 or has_several_labels:
        return False
    is_unsigned = store.cached("unsigned", lambda: all(each.points.data.min(initial=0) >= 0 for each in store.segments))
    return store.metric.name == "jaccard" or bool(is_unsigned and queries.data.min(initial=0) >= 0)


def with_disjoint_rows(store: Store, near: Voters, request: Request, own_rows: IntArray | None) -> Voters:
    """Give all the other rows to each query that has fewer than k rows nearer than 1, as one voter for each label.

    Their sums are those of all the rows less those of the near ones, so they need never be listed.
    """
    found = near.found
    short = np.flatnonzero(np.diff(starts_of(near.counts)[found.starts]) < request.k)
    if not len(short):
        return near
    firsts, totals = store.cached("sums by label", lambda: _sums_by_label(store))
    request.allowance.spend(len(short) * len(firsts))
    # The axes are the short queries, the labels, and the summands: the count, the weight and any weighted targets.
    rest = np.tile(totals, (len(short), 1, 1))
    place_of_query = np.full(len(found), -1)
    place_of_query[short] = np.arange(len(short))

    def subtract(places: IntArray, counts: IntArray, weights: FloatArray, targets: AnyArray) -> None:
        labels, summands = _summands(counts, weights, targets)
        is_short = places >= 0
        np.subtract.at(rest, (places[is_short], labels[is_short]), summands[is_short])

    subtract(place_of_query[found.queries], near.counts, near.weights, near.targets)
    if own_rows is not None:
        rows = np.maximum(own_rows, 0)
        places = np.where(own_rows >= 0, place_of_query, -1)
        subtract(places, np.ones_like(rows), store.take("weights", rows), store.take("targets", rows))
    which, labels = np.nonzero(rest[:, :, 0])
    sums, rows = rest[which, labels], firsts[labels]
    # A weight this small is only what rounding has left of the subtraction.
    weights = np.where(sums[:, 1] > 2.0**-44 * totals[labels, 1], sums[:, 1], 0)
    targets = store.take("targets", rows)
    if targets.dtype.kind == "f":
        targets = (sums[:, 2:] / np.where(weights > 0, weights, np.inf)[:, None]).reshape(targets.shape)
    ends = found.starts[short[which] + 1]
    starts = found.starts + starts_of(np.bincount(short[which], minlength=len(found)))
    return Voters(
        Neighborhoods(starts, np.insert(found.rows, ends, rows), np.insert(found.distances, ends, 1.0)),
        np.insert(near.counts, ends, sums[:, 0]),
        np.insert(near.weights, ends, weights),
        np.insert(near.targets, ends, targets, axis=0),
    )


def _summands(counts: IntArray, weights: FloatArray, targets: AnyArray) -> tuple[IntArray, FloatArray]:
    """Return each voter's label, which is 0 in regression, and a row of its count, weight and weighted targets."""
    if targets.dtype.kind != "f":
        return targets.reshape(-1), np.column_stack([counts, weights])
    return np.zeros(len(counts), dtype=np.int64), np.column_stack([counts, weights, (targets.T * weights).T])


def _sums_by_label(store: Store) -> tuple[IntArray, FloatArray]:
    """Return the first row with each label, and the sums over all rows that have it."""
    labels, summands = _summands(np.ones(len(store), dtype=np.int64), store.column("weights"), store.column("targets"))
    order = np.argsort(labels, kind="stable")
    starts = starts_of(np.bincount(labels))
    return order[starts[:-1]], _sums_by_list(starts, summands[order])


def _sums_by_list(starts: IntArray, values: FloatArray) -> FloatArray:
    """Sum the rows of ``values`` from each start to the next, with compensated rounding."""
    sums = np.empty((len(starts) - 1, math.prod(values.shape[1:])))
    sum_groups(starts, np.ascontiguousarray(values).reshape(-1, sums.shape[1]), sums)
    return sums.reshape(-1, *values.shape[1:])
