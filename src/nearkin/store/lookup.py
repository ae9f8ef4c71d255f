"""Queries for a store, answered in waves that bound the memory in use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.search.filters import RowFilter
from nearkin.search.neighborhoods import EVERY_ROW, Allowance, Neighborhoods, Request, TooCrowded, assemble
from nearkin.store.searches import RowSearch, VoterSearch
from nearkin.store.snapshot import ENTRIES_PER_WAVE, Reduction, Store
from nearkin.store.voters import Voters

Result = TypeVar("Result", Neighborhoods, Voters)


@dataclass(frozen=True)
class Lookup:
    """A question to put to a store: the ``k`` nearest rows, or those within ``radius``, or both.

    Query q never finds the stored row ``left_out[q]``, nor its group; -1 is no row. ``queries=None`` stands for those
    rows' own points. ``groups`` overrules the group that each query skips.
    """

    store: Store
    queries: Points | None
    k: int | None = None
    radius: float | FloatArray = math.inf
    ties: bool = False
    n_jobs: int | None = None
    left_out: IntArray | None = None
    groups: IntArray | None = None

    @classmethod
    def of_stored(cls, store: Store, n_jobs: int | None, rows: IntArray | None = None) -> Self:
        """Stored rows, by default all, each among the others."""
        return cls(store, None, n_jobs=n_jobs, left_out=np.arange(len(store)) if rows is None else rows)

    def __len__(self) -> int:
        return len(np.asarray(self.left_out)) if self.queries is None else int(self.queries.shape[0])

    def among(self, rows: IntArray) -> Self:
        """The same queries, answered by a store of only these ascending rows."""
        narrowed = replace(self, store=self.store.among(rows, len(self), self.n_jobs))
        if self.left_out is None:
            return narrowed
        places = np.full(len(self.store) + 1, -1)
        places[rows] = np.arange(len(rows))
        groups = self.skipped() if self.store.has_groups else None
        return replace(narrowed, queries=self.points(), left_out=places[self.left_out], groups=groups)

    def part(self, queries: slice | IntArray) -> Self:
        """Some of the queries."""
        if isinstance(queries, slice) and queries.indices(len(self)) == (0, len(self), 1):
            return self
        by_query = {name: getattr(self, name) for name in ("queries", "radius", "left_out", "groups")}
        return replace(self, **{name: each[queries] for name, each in by_query.items() if np.shape(each)})

    def points(self) -> Points:
        """The queries, dense or sparse as the stored rows are."""
        if self.queries is not None:
            return self.store.conform(self.queries)
        return self.store.take_points(np.asarray(self.left_out))

    def skipped(self) -> IntArray:
        """The group that each query skips; empty if none does."""
        if self.groups is not None or self.left_out is None:
            return RowFilter().skipped if self.groups is None else self.groups
        if not self.store.has_groups:
            return self.left_out
        return np.where(self.left_out >= 0, self.store.take("groups", np.maximum(self.left_out, 0)), -1)

    def all(self) -> Neighborhoods:
        """The neighbourhoods of all queries at once."""
        return assemble(list(self.rows()), len(self))

    def rows(self, most_queries: int = EVERY_ROW) -> Iterator[tuple[slice, Neighborhoods]]:
        """The neighbourhoods of one slice of the queries after another."""
        return self._waves(RowSearch, most_queries)

    def voters(self, most_queries: int = EVERY_ROW) -> Iterator[tuple[slice, Voters]]:
        """As ``rows``, with weights and targets. There may be entries beyond the k-th row."""
        return self._waves(VoterSearch, most_queries)

    def _waves(
        self, search: Callable[[Points, Request], Reduction[Result]], most_queries: int
    ) -> Iterator[tuple[slice, Result]]:
        largest = max(1, min(most_queries, self.store.largest_wave(self.k or 16, self.queries)))
        first, size, count = 0, largest, len(self)
        while first < count:
            wave = self.part(span := slice(first, min(first + size, count)))
            allowance = Allowance(4 * ENTRIES_PER_WAVE if span.stop - first > 1 else math.inf)
            radii, skipping = np.full(span.stop - first, wave.radius, np.float64), RowFilter(skipped=wave.skipped())
            request = Request(radii, self.k or EVERY_ROW, self.ties, allowance, skipping)
            try:
                result = self.store.reduce(search(wave.points(), request), self.n_jobs)
            except TooCrowded:
                size = max(1, (span.stop - first) // 8)
                continue
            yield span, result
            first, size = span.stop, min(largest, 2 * size if result.entries < ENTRIES_PER_WAVE else size)
