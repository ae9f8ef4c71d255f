"""Fast and exact: a cheap screen with a proven margin finds candidates, and the float64 routine scores them.

A screen computes a value v for each pair. Let S be the pair's *score*, a function that rises with its float64
distance. Each screen states a `Margin` such that ``|v + offset - S| <= relative * S + absolute``. From it follow

- a limit on v for all rows within a radius, and
- a limit on v for the k nearest rows and their ties, given only the k-th smallest v so far.
"""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._compiled.search.candidates import SORTED_K, Candidates
from nearkin.search.index import BlockIndex
from nearkin.search.metric import Metric, as_float64, score_lists
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble, nearest_of, starts_of


def equidistant(queries: AnyArray, largest_cell: float, metric: Metric) -> tuple[IntArray, FloatArray] | None:
    """Which queries have one distance to all rows whose cells are at most so large, and that distance; if any do.

    Minkowski's distance never falls as a gap grows, even when rounded. So it is enough that the nearest and the
    farthest point of the cube agree.
    """
    if largest_cell == np.inf or not float(np.abs(queries).max(initial=0)) > 2.0**52 * largest_cell:
        return None
    which = np.flatnonzero(np.abs(as_float64(queries)).max(axis=1) > 2.0**52 * largest_cell)
    remote = as_float64(queries[which])
    ends = np.hstack([remote.clip(-largest_cell, largest_cell), np.copysign(largest_cell, -remote)])
    rows, distances = np.arange(2 * len(which)), np.empty((len(which), 2))
    lists = np.arange(len(which) + 1) * 2, np.full(len(which), 2), rows, distances.reshape(-1)
    score_lists(metric, ends.reshape(len(rows), -1), remote, *lists)
    agree = distances[:, 0] == distances[:, 1]
    return (which[agree], distances[agree, 0]) if agree.any() else None


def first_rows(count: int, distances: FloatArray, request: Request) -> Neighborhoods:
    """Answer a request for which all ``count`` rows tie."""
    lists, wanted = [], count if request.ties else min(request.k, count)
    for query, distance in enumerate(distances):
        rows = np.arange(0 if distance > request.radii[query] else wanted if request.filter.is_open else count)
        lists.append(rows[request.filter.admits(np.full(len(rows), query), rows)][:wanted])
        request.allowance.spend(len(lists[-1]))
    sizes = np.array([len(each) for each in lists])
    return Neighborhoods(starts_of(sizes), np.concatenate(lists), np.repeat(distances, sizes))


_SPARE_PLACES = 24
_FIRST_GUESS = 128
_ENTRIES_AT_ONCE = 2**19


class Margin(NamedTuple):
    """How far screen values may lie from scores. ``offset`` and ``absolute`` are per query; ``relative`` may be."""

    offset: FloatArray
    absolute: FloatArray
    relative: float | FloatArray

    def limits(self, scores: FloatArray) -> FloatArray:
        """The largest screen value that a row with such a score can have."""
        return (1 + self.relative) * scores + self.absolute - self.offset

    def fixed_at(self, which: BoolArray, error: FloatArray) -> "Margin":
        """With some queries given an error that does not grow with the score."""
        return Margin(self.offset, np.where(which, error, self.absolute), np.where(which, 0.0, self.relative))


class Block(NamedTuple):
    """Some queries on their way through a screen, against a part of the rows."""

    queries: Points
    request: Request
    part: slice
    prepared: Any
    margin: Margin

    def only(self, which: IntArray) -> "Block":
        margin = Margin(*(np.broadcast_to(each, self.margin.offset.shape)[which] for each in self.margin))
        return Block(self.queries[which], self.request.part(which), self.part, self.prepared[which], margin)


class ScreenedIndex(BlockIndex):
    """An index that screens, and then scores the candidates exactly."""

    # A loose screen bounds the distance from below only, so its own values cannot tighten a limit.
    loose = False
    # A bound on the rows' cells, if the metric is Minkowski's.
    largest_cell = math.inf

    @abstractmethod
    def prepare(self, queries: Points) -> tuple[Any, Margin]:
        """The queries as the screen takes them, a row each, and their margin."""

    @abstractmethod
    def scores(self, distances: FloatArray) -> FloatArray:
        """The largest score of a row at each distance."""

    @abstractmethod
    def collect(self, prepared: Any, request: Request, part: slice, found: Candidates) -> None:
        """Offer every row of the part that is within a query's limit."""

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        if (tied := equidistant(queries, self.largest_cell, self.metric)) is None:
            return super().search(queries, request, n_jobs)
        remote, distances = tied
        pieces = [(remote, first_rows(len(self.points), distances, request.part(remote)))]
        if len(others := np.delete(np.arange(len(queries)), remote)):
            pieces.append((others, super().search(queries[others], request.part(others), n_jobs)))
        return assemble(pieces, len(queries))

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            block = Block(queries, request, part, *self.prepare(queries))
            offset, absolute, relative = block.margin
            limits = block.margin.limits(self.scores(request.radii))
            k = request.k if request.k < part.stop - part.start else 0
            if k and self.loose:
                # Any k rows give a radius. Those that look nearest give a good one.
                likely = empty_candidates(block, k + k // 4 + 5, 1.0, np.zeros(len(limits)), limits.copy())
                self.collect(block.prepared, request, part, likely)
                limits, k = self._limits_from(block, _in_order(likely)), 0
            growth = (1 + relative) / (1 - relative)
            found = empty_candidates(block, k, growth, (growth - 1) * offset + (growth + 1) * absolute, limits)
            self.collect(block.prepared, request, part, found)
            return self._finish(block, found)

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        """Score the candidates. Queries whose lists were too short, by a number now known, are screened again."""
        overflowed = found.dropped.nonzero()[0]
        if not len(overflowed):
            return self._score(block, found)
        sizes = (found.counts + found.dropped)[overflowed]
        found.counts[overflowed] = kept = 0
        pieces: list[tuple[slice | IntArray, Neighborhoods]] = [(slice(None), self._score(block, found))]
        breaks = np.flatnonzero(np.diff(starts_of(sizes)[:-1] // _ENTRIES_AT_ONCE)) + 1
        for which, places in zip(np.split(overflowed, breaks), np.split(sizes, breaks), strict=True):
            few = block.only(which)
            pieces.append(
                (which, self._score(few, self._collect_all(few, found.slack[which], found.limits[which], places)))
            )
            kept += len(pieces[-1][1].rows)
            block.request.allowance.check(kept)
        return assemble(pieces, len(found.counts))

    def _finish_with(self, other: BlockIndex, hopeless: IntArray, block: Block, found: Candidates) -> Neighborhoods:
        """As ``_finish``, but another index answers the queries that this screen has failed."""
        found.dropped[hopeless], found.counts[hopeless], found.limits[hopeless] = 0, 0, np.inf
        theirs = other.search_block(block.queries[hopeless], block.request.part(hopeless), block.part)
        ours = ScreenedIndex._finish(self, block, found)
        return assemble([(slice(None), ours), (hopeless, theirs)], len(found.counts))

    def _collect_all(self, block: Block, slack: FloatArray, limits: FloatArray, places: IntArray) -> Candidates:
        """A limit rounded up to float32 can admit a row that the first pass did not count."""
        while True:
            found = empty_candidates(block, 0, 1.0, slack, limits, places)
            self.collect(block.prepared, block.request, block.part, found)
            if not found.dropped.any():
                return found
            places = places + found.dropped

    def _score(self, block: Block, found: Candidates) -> Neighborhoods:
        if not self.loose or block.request.k >= len(self.points):
            return self._exact(block, found.starts, found.counts, found.rows, found.values)
        # The most promising candidates tighten the limit for the others.
        ranked = _in_order(found)
        best = ranked.cut(Request.of(len(ranked), block.request.k + 3))
        ranked = ranked.where(ranked.distances <= np.repeat(self._limits_from(block, best), ranked.sizes))
        return self._exact(block, ranked.starts, ranked.sizes, ranked.rows, ranked.distances)

    def _limits_from(self, block: Block, some: Neighborhoods) -> FloatArray:
        """Limits for rows no farther than the k-th of some rows."""
        scored = self._exact(block, some.starts, some.sizes, some.rows, some.distances)
        return block.margin.limits(self.scores(np.minimum(block.request.radii, scored.kth_distances(block.request.k))))

    def _exact(
        self, block: Block, starts: IntArray, counts: IntArray, rows: IntArray, out: FloatArray
    ) -> Neighborhoods:
        score_lists(self.metric, self.points, block.queries, starts, counts, rows, out)
        return nearest_of(starts, counts, rows, out, block.request)


def _in_order(found: Candidates) -> Neighborhoods:
    """The candidates by rising screen value, which takes the place of the distance."""
    return nearest_of(found.starts, found.counts, found.rows, found.values, Request.of(len(found.counts)))


def empty_candidates(
    block: Block,
    k: int,
    growth: float | FloatArray,
    slack: FloatArray,
    limits: FloatArray,
    places: IntArray | None = None,
) -> Candidates:
    count, part = len(limits), block.part
    if places is None:
        each = (2 * k if k > SORTED_K else k) + _SPARE_PLACES if k else max(_FIRST_GUESS, _ENTRIES_AT_ONCE // count)
        each = each if k else min(each, part.stop - part.start)
        starts: IntArray = np.arange(0, (count + 1) * each, each, dtype=np.int64)
    else:
        starts = starts_of(places)
    size, growths, least_dropped = int(starts[-1]), np.empty(count), np.empty(count)
    growths[:], least_dropped[:] = growth, np.inf
    lists = starts, np.zeros(count, np.int64), np.empty(size), np.empty(size, np.int64), np.zeros(count, np.int64)
    return Candidates(k, growths, slack, limits, *lists, least_dropped, *block.request.filter)
