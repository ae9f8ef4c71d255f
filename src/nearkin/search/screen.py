"""Search fast and exactly: a cheap *screen* with a proven margin finds candidates, and the float64 routine scores them.

A screen computes a value v for each pair of a query and a row. Let S be the pair's *score*, which is some function that
rises with its float64 distance. Each screen states a `Margin` such that
``|v + offset - S| <= relative * S + absolute``. Two limits on v follow from that:

- one that all rows within a radius pass;
- one that the k nearest rows and their ties pass, given only the k-th smallest v so far.
"""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._compiled.search.candidates import SORTED_K, Candidates
from nearkin.search.index import BlockIndex
from nearkin.search.metric import Metric, as_float64, score_lists
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble, filled, nearest_of, starts_of

# A list of candidates has this much room beyond k, for the rows that the margin cannot rule out.
_SPARE_PLACES = 24
# A list for a radius query starts with at least this much room.
_FIRST_GUESS = 128
_ENTRIES_AT_ONCE = 2**19


class Margin(NamedTuple):
    """How far screen values may lie from scores. Each field has a value per query, though ``relative`` need not."""

    offset: FloatArray
    absolute: FloatArray
    relative: float | FloatArray

    def limits(self, scores: FloatArray) -> FloatArray:
        """Find the largest screen value that a row with such a score can have."""
        return (1 + self.relative) * scores + self.absolute - self.offset

    def fixed_at(self, which: BoolArray, error: FloatArray) -> "Margin":
        """Give some queries an error that does not grow with the score."""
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
    """An index that screens the rows, and then scores the candidates exactly."""

    # A loose screen bounds the distance only from below, so its own values cannot tighten a limit.
    loose = False
    # Under Minkowski's metric, no cell of any row is larger than this.
    largest_cell = math.inf

    @abstractmethod
    def prepare(self, queries: Points) -> tuple[Any, Margin]:
        """Return the queries in the form that the screen takes, a row for each, and their margin."""

    @abstractmethod
    def scores(self, distances: FloatArray) -> FloatArray:
        """Return the largest score that a row at each distance can have."""

    @abstractmethod
    def collect(self, prepared: Any, request: Request, part: slice, found: Candidates) -> None:
        """Offer each query every row of the part that is within its limit."""

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        tied = _equidistant(queries, self.largest_cell, self.metric)
        if tied is None:
            return super().search(queries, request, n_jobs)
        remote, distances = tied
        pieces = [(remote, _first_rows(len(self.points), distances, request.part(remote)))]
        if len(others := np.delete(np.arange(len(queries)), remote)):
            pieces.append((others, super().search(queries[others], request.part(others), n_jobs)))
        return assemble(pieces, len(queries))

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        block = Block(queries, request, part, *self.prepare(queries))
        limits = block.margin.limits(self.scores(request.radii))
        # If k takes in the whole part, the screen gets k = 0, which tells it to leave the limits as they are given.
        k = request.k if request.k < part.stop - part.start else 0
        if k and self.loose:
            # Any k rows give a radius, and a first pass for those that look nearest gives a good one.
            likely = empty_candidates(block, k + k // 4 + 5, 1.0, np.zeros(len(limits)), limits.copy())
            self.collect(block.prepared, request, part, likely)
            limits, k = self._limits_from(block, _by_screen_value(likely)), 0
        offset, absolute, relative = block.margin
        # The screen lowers each limit to growth * (the k-th smallest value so far) + slack. That applies the margin
        # twice: from the k-th value to its largest score, and from that score to the largest value of a row as near.
        growth = (1 + relative) / (1 - relative)
        slack = (growth - 1) * offset + (growth + 1) * absolute
        found = empty_candidates(block, k, growth, slack, limits)
        self.collect(block.prepared, request, part, found)
        return self._finish(block, found)

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        """Score the candidates. A query whose list overflowed is screened again, with the room that it lacked."""
        overflowed = found.dropped.nonzero()[0]
        if not len(overflowed):
            return self._score(block, found)
        sizes = (found.counts + found.dropped)[overflowed]
        found.counts[overflowed] = 0
        pieces: list[tuple[slice | IntArray, Neighborhoods]] = [(slice(None), self._score(block, found))]
        # The queries that overflowed are screened in batches of about _ENTRIES_AT_ONCE candidates.
        batch_of_query = starts_of(sizes)[:-1] // _ENTRIES_AT_ONCE
        breaks = np.flatnonzero(np.diff(batch_of_query)) + 1
        entries = 0
        for which, places in zip(np.split(overflowed, breaks), np.split(sizes, breaks), strict=True):
            few = block.only(which)
            answer = self._score(few, self._collect_all(few, found.slack[which], found.limits[which], places))
            pieces.append((which, answer))
            entries += answer.entries
            block.request.allowance.check(entries)
        return assemble(pieces, len(found.counts))

    def _finish_with(self, other: BlockIndex, hopeless: IntArray, block: Block, found: Candidates) -> Neighborhoods:
        """As ``_finish``, but another index answers the queries that this screen has failed."""
        found.dropped[hopeless] = 0
        found.counts[hopeless] = 0
        found.limits[hopeless] = np.inf
        theirs = other.search_block(block.queries[hopeless], block.request.part(hopeless), block.part)
        ours = ScreenedIndex._finish(self, block, found)
        return assemble([(slice(None), ours), (hopeless, theirs)], len(found.counts))

    def _collect_all(self, block: Block, slack: FloatArray, limits: FloatArray, places: IntArray) -> Candidates:
        """Collect every row within the limits. Rounding one up to float32 can admit a row that was not counted."""
        while True:
            found = empty_candidates(block, 0, 1.0, slack, limits, places)
            self.collect(block.prepared, block.request, block.part, found)
            if not found.dropped.any():
                return found
            places = places + found.dropped

    def _score(self, block: Block, found: Candidates) -> Neighborhoods:
        if not self.loose or block.request.k >= len(self.points):
            return self._exact(block, found.starts, found.counts, found.rows, found.values)
        # The most promising candidates are scored first, and tighten the limit for the others.
        ranked = _by_screen_value(found)
        best = ranked.cut(Request.of(len(ranked), block.request.k + 3))
        ranked = ranked.where(ranked.distances <= np.repeat(self._limits_from(block, best), ranked.sizes))
        return self._exact(block, ranked.starts, ranked.sizes, ranked.rows, ranked.distances)

    def _limits_from(self, block: Block, some: Neighborhoods) -> FloatArray:
        """Find the limits that admit every row which is no farther than the k-th of these rows."""
        scored = self._exact(block, some.starts, some.sizes, some.rows, some.distances)
        radii = np.minimum(block.request.radii, scored.kth_distances(block.request.k))
        return block.margin.limits(self.scores(radii))

    def _exact(
        self, block: Block, starts: IntArray, counts: IntArray, rows: IntArray, distances: FloatArray
    ) -> Neighborhoods:
        score_lists(self.metric, self.points, block.queries, starts, counts, rows, distances)
        return nearest_of(starts, counts, rows, distances, block.request)


def empty_candidates(
    block: Block,
    k: int,
    growth: float | FloatArray,
    slack: FloatArray,
    limits: FloatArray,
    places: IntArray | None = None,
) -> Candidates:
    """Make a list for each query, with room for so many ``places`` or else for what k suggests."""
    count = len(limits)
    if places is not None:
        starts = starts_of(places)
    else:
        if k:
            room = (2 * k if k > SORTED_K else k) + _SPARE_PLACES
        else:
            room = min(max(_FIRST_GUESS, _ENTRIES_AT_ONCE // count), block.part.stop - block.part.start)
        starts = np.arange(0, (count + 1) * room, room, dtype=np.int64)
    size = int(starts[-1])
    counts, dropped = np.zeros(count, np.int64), np.zeros(count, np.int64)
    lists = starts, counts, np.empty(size), np.empty(size, np.int64)
    return Candidates(
        k, filled(count, growth), slack, limits, *lists, dropped, filled(count, np.inf), *block.request.filter
    )


def _by_screen_value(found: Candidates) -> Neighborhoods:
    """Sort the candidates by their screen values, which take the place of the distances."""
    return nearest_of(found.starts, found.counts, found.rows, found.values, Request.of(len(found.counts)))


def _equidistant(queries: AnyArray, largest_cell: float, metric: Metric) -> tuple[IntArray, FloatArray] | None:
    """Find the queries that lie so far off that float64 gives all rows the same distance, and that distance.

    A fill value such as 3e38 makes such a query. No screen can tell its rows apart, but none need be scored either.
    Minkowski's distance never falls as a gap grows, even when it is rounded. So it is enough that the nearest and the
    farthest point of the cube around the rows agree.
    """
    if largest_cell == np.inf or not float(np.abs(queries).max(initial=0)) > 2.0**52 * largest_cell:
        return None
    which = np.flatnonzero(np.abs(as_float64(queries)).max(axis=1) > 2.0**52 * largest_cell)
    remote = as_float64(queries[which])
    nearest, farthest = remote.clip(-largest_cell, largest_cell), np.copysign(largest_cell, -remote)
    ends = np.hstack([nearest, farthest]).reshape(2 * len(which), -1)
    distances = np.empty((len(which), 2))
    starts, counts = 2 * np.arange(len(which) + 1), np.full(len(which), 2)
    score_lists(metric, ends, remote, starts, counts, np.arange(len(ends)), distances.reshape(-1))
    agree = distances[:, 0] == distances[:, 1]
    return (which[agree], distances[agree, 0]) if agree.any() else None


def _first_rows(count: int, distances: FloatArray, request: Request) -> Neighborhoods:
    """Answer a request for which all ``count`` rows tie, at the given distance from each query."""
    wanted = count if request.ties else min(request.k, count)
    considered = wanted if request.filter.is_open else count
    lists = []
    for query, distance in enumerate(distances):
        rows = np.arange(considered if distance <= request.radii[query] else 0)
        lists.append(rows[request.filter.admits(np.full(len(rows), query), rows)][:wanted])
        request.allowance.spend(len(lists[-1]))
    sizes = np.array([len(each) for each in lists])
    return Neighborhoods(starts_of(sizes), np.concatenate(lists), np.repeat(distances, sizes))
