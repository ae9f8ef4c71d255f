"""Neighbours with their weights and targets, pooled where many rows are certain to tie."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled.votes import sum_groups
from nearkin.search.neighborhoods import Neighborhoods, Request, starts_of
from nearkin.store.snapshot import Store


class Voters(NamedTuple):
    """Neighbourhoods in which one entry may stand for ``counts`` tied rows, so that masses of ties cost no more.

    ``weights`` is the sum of their row weights, and ``targets`` their common label or weighted mean target.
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
        ones = np.ones(len(found.rows), dtype=np.int64)
        return cls(found, ones, store.take("weights", found.rows), store.take("targets", found.rows))


class SiteRows(NamedTuple):
    """Entry e stands for the rows ``members[starts[s]:starts[s + 1]]``, where s is ``of_entry[e]``."""

    of_entry: IntArray
    starts: IntArray
    members: IntArray

    @property
    def counts(self) -> IntArray:
        return np.diff(self.starts)[self.of_entry]


def pooled(store: Store, found: Neighborhoods, sites: SiteRows, own: IntArray | None) -> Voters:
    """Sum each site's weights and targets, less those of the query's own row."""
    weights, targets = store.take("weights", sites.members), store.take("targets", sites.members)
    firsts, counts, of_entry = sites.starts[:-1], sites.counts, sites.of_entry
    holds_own, own_places = np.zeros(len(of_entry), dtype=bool), np.empty(0, dtype=np.int64)
    if own is not None:
        place_of = np.full(len(store) + 1, -1)
        place_of[sites.members] = np.arange(len(sites.members))
        places = np.repeat(place_of[own], found.sizes)
        holds_own = (places >= firsts[of_entry]) & (places < sites.starts[of_entry + 1])
        own_places = places[holds_own]

    def summed(values: FloatArray) -> FloatArray:
        sums = np.empty((len(firsts), math.prod(values.shape[1:])))
        sum_groups(sites.starts, np.ascontiguousarray(values).reshape(-1, sums.shape[1]), sums)
        return sums.reshape(-1, *values.shape[1:])

    def pool(values: FloatArray) -> FloatArray:
        sums = summed(values)[of_entry]
        if len(own_places):  # Taking away a value that dwarfs the rest of its site would leave only rounding.
            dwarfs = np.abs(values) > 0.75 * np.repeat(summed(np.abs(values)), np.diff(sites.starts), axis=0)
            rest = summed(np.where(dwarfs, 0.0, values))[of_entry[holds_own]]
            sums[holds_own] = np.where(dwarfs[own_places], rest, sums[holds_own] - values[own_places])
        return sums

    counts, totals = counts - holds_own, np.maximum(pool(weights), 0)
    if targets.dtype.kind in "iu":
        shared = targets[firsts[of_entry]]
    else:
        shared = (pool((targets.T * weights).T).T / np.where(totals > 0, totals, 1)).T
    keep = counts > 0
    found = found.with_rows(sites.members[firsts[of_entry]]).where(keep)
    return Voters(found, counts[keep], totals[keep], shared[keep])


def rest_is_disjoint(store: Store, queries: Points, request: Request) -> bool:
    """Whether every row that is not nearer than 1 lies at exactly 1, as documents that share no term do."""
    if not (store.is_sparse and store.metric.name in ("cosine", "jaccard") and request.ties):
        return False
    if store.has_groups and len(request.filter.skipped):
        return False
    targets = store.segments[0].columns["targets"]
    if request.k > len(store) or request.radii.min() < 1 or (targets.dtype.kind != "f" and targets.size > len(targets)):
        return False
    is_unsigned = store.cached("unsigned", lambda: all(each.points.data.min(initial=0) >= 0 for each in store.segments))
    return store.metric.name == "jaccard" or bool(is_unsigned and queries.data.min(initial=0) >= 0)


def with_disjoint_rows(store: Store, near: Voters, request: Request, own: IntArray | None) -> Voters:
    """Give each query with fewer than k rows nearer than 1 all the others, as one voter for each label.

    Their sums are those of all rows less those of the near ones, so they are never listed.
    """
    found = near.found
    short = np.flatnonzero(np.diff(starts_of(near.counts)[found.starts]) < request.k)
    if not len(short):
        return near
    firsts, totals = store.cached("sums by label", lambda: _sums_by_label(store))
    request.allowance.spend(len(short) * len(firsts))
    rest, place = np.tile(totals, (len(short), 1, 1)), np.full(len(found), -1)
    place[short] = np.arange(len(short))

    def take_away(places: IntArray, counts: IntArray, weights: FloatArray, targets: AnyArray) -> None:
        labels, sums = _summands(counts, weights, targets)
        np.subtract.at(rest, (places[places >= 0], labels[places >= 0]), sums[places >= 0])

    take_away(place[found.queries], near.counts, near.weights, near.targets)
    if own is not None:
        rows = np.maximum(own, 0)
        take_away(
            np.where(own >= 0, place, -1), np.ones_like(own), store.take("weights", rows), store.take("targets", rows)
        )
    which, labels = np.nonzero(rest[:, :, 0])
    sums, rows = rest[which, labels], firsts[labels]
    weights = np.where(sums[:, 1] > 2.0**-44 * totals[labels, 1], sums[:, 1], 0)  # Less is only rounding.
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
    """Each voter's label, which is 0 in regression, and its count, weight and weighted targets."""
    if targets.dtype.kind != "f":
        return targets.reshape(-1), np.column_stack([counts, weights])
    return np.zeros(len(counts), dtype=np.int64), np.column_stack([counts, weights, (targets.T * weights).T])


def _sums_by_label(store: Store) -> tuple[IntArray, FloatArray]:
    """A row with each label, and the sums over all such rows."""
    labels, summands = _summands(np.ones(len(store), dtype=np.int64), store.column("weights"), store.column("targets"))
    order, starts = np.argsort(labels, kind="stable"), starts_of(np.bincount(labels))
    sums = np.empty((len(starts) - 1, summands.shape[1]))
    sum_groups(starts, summands[order], sums)
    return order[starts[:-1]], sums
