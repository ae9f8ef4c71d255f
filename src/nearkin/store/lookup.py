"""Search a store: across its segments, past removed rows, and in waves that bound the memory in use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, IntArray, Points
from nearkin.search.neighborhoods import (
    EVERY_ROW,
    Allowance,
    Neighborhoods,
    Request,
    TooCrowded,
    assemble,
    merge,
    ranges,
    starts_of,
)
from nearkin.store.snapshot import Store
from nearkin.store.voters import Groups, Voters, pooled, rest_is_disjoint, with_disjoint_rows

Result = TypeVar("Result")

_ENTRIES_PER_WAVE = 2**20
_CELLS_PER_COPY = 2**23


@dataclass(frozen=True)
class Lookup:
    """A question to put to a store: the ``k`` nearest rows, or those within ``radius``, or both.

    ``queries=None`` asks for each stored row's neighbours among the other rows.
    """

    store: Store
    queries: Points | None
    k: int | None = None
    radius: Any = math.inf
    ties: bool = False
    n_jobs: int | None = None

    def __len__(self) -> int:
        return len(self.store) if self.queries is None else int(self.queries.shape[0])

    def all(self) -> Neighborhoods:
        """The neighbourhoods of all queries at once."""
        return assemble(list(self.rows()), len(self))

    def rows(self, most_queries: int = EVERY_ROW) -> Iterator[tuple[slice, Neighborhoods]]:
        """The neighbourhoods of one slice of the queries after another."""
        return self._waves(self._rows, most_queries)

    def voters(self, most_queries: int = EVERY_ROW) -> Iterator[tuple[slice, Voters]]:
        """As ``rows``, with weights and targets. There may be entries beyond the k-th row."""
        return self._waves(self._voters, most_queries)

    def _waves(self, answer: Callable[..., Result], most_queries: int) -> Iterator[tuple[slice, Result]]:
        largest = max(1, min(most_queries, _ENTRIES_PER_WAVE // (self.k or 16)))
        if sparse.issparse(self.queries) and not self.store.is_sparse:
            largest = min(largest, _CELLS_PER_COPY // self.store.width + 1)
        first, size, count = 0, largest, len(self)
        while first < count:
            span = slice(first, min(first + size, count))
            radii = np.full(span.stop - first, self.radius[span] if np.ndim(self.radius) else self.radius, np.float64)
            queries = self._queries_in(span)
            own = np.arange(first, span.stop) if self.queries is None else None
            allowance = Allowance(4 * _ENTRIES_PER_WAVE if span.stop - first > 1 else math.inf)
            try:
                result = answer(queries, Request(radii, self.k or EVERY_ROW, self.ties, allowance), own)
            except TooCrowded:
                size = max(1, (span.stop - first) // 8)
                continue
            yield span, result
            first, size = span.stop, min(largest, 2 * size if allowance.left > 3 * _ENTRIES_PER_WAVE else size)

    def _queries_in(self, span: slice) -> Points:
        source = self.store.points if self.queries is None else self.queries
        return self.store.conform(source if span.stop - span.start == len(self) else source[span])

    def _sites(self, queries: Points, request: Request, own: IntArray | None) -> tuple[Neighborhoods, Groups | None]:
        """Enough entries to answer the request, the query's own row aside, and their groups if rows are grouped."""
        store, settled = self.store, self.store.segments[0]
        request = request if own is None else replace(request, k=min(request.k + 1, EVERY_ROW))
        split = int(np.searchsorted(store.dead, len(settled))) if len(store.dead) else 0
        parts, offsets = [], (0, len(settled))
        deaths = store.dead[:split], store.dead[split:] - len(settled)
        for segment, offset, dead in zip(store.segments, offsets, deaths, strict=False):
            part = segment.search(queries, request, dead, self.n_jobs)
            parts.append(part.with_rows(part.rows + offset) if offset else part)
        if all(segment.built()[1] is None for segment in store.segments):
            found = merge(parts, request)
            return found.with_rows(store.rows_in(found.rows)), None
        found = merge(parts, replace(request, ties=True))
        of_entry, members = np.empty(len(found.rows), dtype=np.int64), []
        sizes: list[IntArray] = []
        for segment, offset, dead in zip(store.segments, offsets, deaths, strict=False):
            inside = (found.rows >= offset) & (found.rows < offset + len(segment))
            groups, starts, slots = segment.members(found.rows[inside] - offset, dead)
            of_entry[inside] = groups + sum(map(len, sizes))
            sizes.append(np.diff(starts))
            members.append(store.rows_in(slots + offset))
        grouped = Groups(of_entry, starts_of(np.concatenate(sizes)), np.concatenate(members))
        needed = _up_to_kth_row(found, grouped.counts, request.k)
        return found.where(needed), grouped._replace(of_entry=of_entry[needed])

    def _rows(self, queries: Points, request: Request, own: IntArray | None) -> Neighborhoods:
        found, groups = self._sites(queries, request, own)
        if groups is not None:
            taken = groups.counts if request.ties else np.minimum(groups.counts, request.k + 1)
            request.allowance.spend(int(taken.sum()))
            rows = groups.members[ranges(groups.starts[groups.of_entry], taken)]
            found = Neighborhoods(starts_of(taken)[found.starts], rows, np.repeat(found.distances, taken))
        if own is not None:
            found = found.where(found.rows != np.repeat(own, found.sizes))
        is_exact = groups is None and own is None and not len(self.store.dead)
        return found if is_exact else found.cut(request)

    def _voters(self, queries: Points, request: Request, own: IntArray | None) -> Voters:
        if rest_is_disjoint(self.store, queries, request):
            nearer = replace(request, radii=np.full(len(request.radii), np.nextafter(1, 0)))
            return with_disjoint_rows(self.store, self._voters(queries, nearer, own), request, own)
        is_grouped = any(segment.built(self.n_jobs)[1] is not None for segment in self.store.segments)
        if not is_grouped or (self.k and not self.ties):
            return Voters.of_rows(self.store, self._rows(queries, request, own))
        found, groups = self._sites(queries, request, own)
        assert groups is not None
        return pooled(self.store, found, groups, own)


def _up_to_kth_row(found: Neighborhoods, counts: IntArray, k: int) -> AnyArray:
    """Which entries are no farther than their query's k-th row."""
    running = starts_of(counts)
    kth = np.minimum(np.searchsorted(running, running[found.starts[:-1]] + k), found.starts[1:]) - 1
    return found.distances <= found.distances[np.repeat(kth, found.sizes)]
