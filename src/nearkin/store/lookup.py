"""Queries for a store, answered in waves that bound the memory in use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.search.filters import RowFilter
from nearkin.search.neighborhoods import (
    EVERY_ROW,
    Allowance,
    Neighborhoods,
    Request,
    TooCrowded,
    assemble,
    times_power_of_two,
)
from nearkin.store.rescaling import Magnitudes, Rescaling, reduce_in_range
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
        if isinstance(queries, slice) and queries.indices(count := len(self)) == (0, count, 1):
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

    def all(self, *, saturate: bool = False) -> Neighborhoods:
        """The neighbourhoods of all queries at once."""
        return assemble(list(self.rows(saturate=saturate)), len(self))

    def rows(self, most_queries: int = EVERY_ROW, *, saturate: bool = False) -> Iterator[tuple[slice, Neighborhoods]]:
        """The neighbourhoods of one slice of the queries after another.

        A distance beyond the range of float64 is refused or, with ``saturate``, given as infinity or zero.
        """
        for span, found, exponent in self._waves(RowSearch, most_queries):
            yield span, replace(found, exponent=exponent).unscaled(saturate=saturate) if exponent else found

    def voters(self, most_queries: int = EVERY_ROW, *, scaled: bool = False) -> Iterator[tuple[slice, Voters]]:
        """As ``rows``, with targets and weights in proportion. There may be entries beyond the k-th row.

        With ``scaled``, distances may have an ``exponent``, and none is refused.
        """
        for span, voters, exponent in self._waves(VoterSearch, most_queries):
            if exponent:
                found = replace(voters.found, exponent=exponent)
                voters = voters._replace(found=found if scaled else found.unscaled())
            yield span, voters

    def _waves(
        self, search: Callable[[Points, Request], Reduction[Result]], most_queries: int
    ) -> Iterator[tuple[slice, Result, int]]:
        """Each wave's answer, and the power of two by which its distances are multiplied."""
        largest = max(1, min(most_queries, self.store.largest_wave(self.k or 16, self.queries)))
        first, size, count = 0, largest, len(self)
        while first < count:
            wave = self.part(span := slice(first, min(first + size, count)))
            try:
                result, scale = reduce_in_range(self.store, partial(wave._ask, search), _magnitudes, self.n_jobs)
            except TooCrowded:
                size = max(1, (span.stop - first) // 8)
                continue
            yield span, result, scale.distances
            first, size = span.stop, min(largest, 2 * size if result.entries < ENTRIES_PER_WAVE else size)

    def _ask(self, search: Callable[[Points, Request], Reduction[Result]], scale: Rescaling) -> Reduction[Result]:
        allowance = Allowance(4 * ENTRIES_PER_WAVE if (count := len(self)) > 1 else math.inf)
        radii = times_power_of_two(np.full(count, self.radius, np.float64), scale.distances)
        request = Request(radii, self.k or EVERY_ROW, self.ties, allowance, RowFilter(skipped=self.skipped()))
        return search(scale.of_points(self.points()), request)


def _magnitudes(answer: Neighborhoods | Voters) -> Magnitudes:
    if isinstance(answer, Neighborhoods):
        return Magnitudes(answer.distances)
    means = [answer.targets] if answer.targets.dtype.kind == "f" else []
    return Magnitudes(answer.found.distances, answer.weights, *means)
