"""Fast and exact: a cheap screen with a proven margin finds candidates, and the float64 routine scores them.

A screen computes a value v for each pair. Let S be the pair's *score*, a function that rises with its float64
distance. Each screen states a `Margin` such that ``|v + offset - S| <= relative * S + absolute``. From it follow

- a limit on v for all rows within a radius, and
- a limit on v for the k nearest rows and their ties, given only the k-th smallest v so far.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin._compiled.candidates import SORTED_K, Candidates
from nearkin.search.exact import score_lists
from nearkin.search.index import BlockIndex
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble, nearest_of, starts_of

_SPARE_PLACES = 24
_FIRST_GUESS = 128
_ENTRIES_AT_ONCE = 2**19


class Margin(NamedTuple):
    """How far screen values may lie from scores. ``offset`` and ``absolute`` are per query."""

    offset: FloatArray
    absolute: FloatArray
    relative: float

    def limits(self, scores: FloatArray) -> FloatArray:
        """The largest screen value that a row with such a score can have."""
        return (1 + self.relative) * scores + self.absolute - self.offset


class ScreenedIndex(BlockIndex):
    """An index that screens, and then scores the candidates exactly."""

    # A loose screen bounds the distance from below only, so its own values cannot tighten a limit.
    loose = False

    @abstractmethod
    def prepare(self, queries: Points) -> tuple[Any, Margin]:
        """The queries as the screen takes them, a row each, and their margin."""

    @abstractmethod
    def scores(self, distances: FloatArray) -> FloatArray:
        """The largest score of a row at each distance."""

    @abstractmethod
    def collect(self, prepared: Any, request: Request, part: slice, found: Candidates) -> None:
        """Offer every row of the part that is within a query's limit."""

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            prepared, margin = self.prepare(queries)
            limits = margin.limits(self.scores(request.radii))
            k = request.k if request.k < part.stop - part.start else 0
            if k and self.loose:
                # Any k rows give a radius. Those that look nearest give a good one.
                likely = _candidates(2 * k + 8, 1.0, np.zeros(len(limits)), limits.copy())
                self.collect(prepared, request, part, likely)
                radii = self._score(queries, likely, replace(request, ties=False)).kth_distances(k)
                limits, k = np.minimum(limits, margin.limits(self.scores(radii))), 0
            growth = (1 + margin.relative) / (1 - margin.relative)
            slack = growth * (margin.offset + margin.absolute) + margin.absolute - margin.offset
        found = _candidates(k, growth, slack, limits)
        self.collect(prepared, request, part, found)
        return self._finish(queries, prepared, request, part, found)

    def _finish(
        self, queries: Points, prepared: Any, request: Request, part: slice, found: Candidates
    ) -> Neighborhoods:
        """Score the candidates. Queries whose lists were too short, by a number now known, are screened again."""
        overflowed = np.flatnonzero(found.dropped)
        sizes = (found.counts + found.dropped)[overflowed]
        found.counts[overflowed] = 0
        if not len(overflowed):
            return self._score(queries, found, request)
        pieces: list[tuple[slice | IntArray, Neighborhoods]] = [(slice(None), self._score(queries, found, request))]
        breaks = np.flatnonzero(np.diff(starts_of(sizes)[:-1] // _ENTRIES_AT_ONCE)) + 1
        kept = 0
        for which, places in zip(np.split(overflowed, breaks), np.split(sizes, breaks), strict=True):
            again = _candidates(0, 1.0, found.slack[which], found.limits[which], places)
            self.collect(prepared[which], request, part, again)
            pieces.append((which, self._score(queries[which], again, request.part(which))))
            kept += len(pieces[-1][1].rows)
            request.allowance.check(kept)
        return assemble(pieces, len(found.counts))

    def _score(self, queries: Points, found: Candidates, request: Request) -> Neighborhoods:
        score_lists(self.metric, self.points, queries, found.starts, found.counts, found.rows, found.values)
        return nearest_of(found.starts, found.counts, found.rows, found.values, request)


def _candidates(
    k: int, growth: float, slack: FloatArray, limits: FloatArray, places: IntArray | None = None
) -> Candidates:
    count = len(limits)
    if places is None:
        each = (2 * k if k > SORTED_K else k) + _SPARE_PLACES if k else max(_FIRST_GUESS, _ENTRIES_AT_ONCE // count)
        starts: IntArray = np.arange(0, (count + 1) * each, each, dtype=np.int64)
    else:
        starts = starts_of(places)
    counts, dropped = np.zeros((2, count), dtype=np.int64)
    values, rows = np.empty(starts[-1]), np.empty(starts[-1], dtype=np.int64)
    return Candidates(k, growth, slack, limits, starts, counts, values, rows, dropped, np.full(count, np.inf))
