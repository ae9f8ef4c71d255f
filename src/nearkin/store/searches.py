"""One wave of queries put to a store, across its segments, and the merging of such answers from several stores."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from nearkin._arrays import BoolArray, IntArray, Points
from nearkin.search.filters import RowFilter
from nearkin.search.neighborhoods import EVERY_ROW, Allowance, Neighborhoods, Request, merge, ranges, starts_of
from nearkin.store.snapshot import Store
from nearkin.store.voters import SiteRows, Voters, pooled, rest_is_disjoint, with_disjoint_rows


@dataclass(frozen=True)
class RowSearch:
    """A reduction to the nearest rows. Of the request's filter it takes the skipped groups; the store adds the rest."""

    queries: Points
    request: Request
    commutes: ClassVar[bool] = True

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Neighborhoods:
        found = _rows(store, self.queries, _within(store, first, self.request), n_jobs)
        return found.with_rows(found.rows + first) if first else found

    def merged(self, parts: list[Neighborhoods]) -> Neighborhoods:
        self.request.allowance.check((found := merge(parts, self.request)).entries)
        return found


@dataclass(frozen=True)
class VoterSearch:
    """As ``RowSearch``, with weights and targets. There may be entries beyond the k-th row."""

    queries: Points
    request: Request
    commutes: ClassVar[bool] = True

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Voters:
        voters = _voters(store, self.queries, _within(store, first, self.request), n_jobs)
        return voters._replace(found=voters.found.with_rows(voters.found.rows + first)) if first else voters

    def merged(self, parts: list[Voters]) -> Voters:
        """Each entry is merged under its rank by row, which orders ties as the row would and leads back to its vote."""
        rows = np.concatenate([part.found.rows for part in parts])
        by_row, ranks = np.argsort(rows), np.empty_like(rows)
        ranks[by_row] = np.arange(len(rows))
        pieces = np.split(ranks, np.cumsum([len(part.counts) for part in parts[:-1]]))
        found = merge([part.found.with_rows(piece) for part, piece in zip(parts, pieces, strict=True)], self.request)
        self.request.allowance.check(found.entries)
        entries = by_row[found.rows]
        votes = (np.concatenate(column)[entries] for column in zip(*(part[1:] for part in parts), strict=True))
        return Voters(found.with_rows(rows[entries]), *votes)


def _within(store: Store, first: int, request: Request) -> Request:
    """With an allowance of its own, the rows to skip numbered as in this store, and -1 for those that lie elsewhere."""
    request = Request(request.radii, request.k, request.ties, Allowance(request.allowance.left), request.filter)
    if store.has_groups or not len(request.filter.skipped):
        return request
    own = request.filter.skipped - first
    return replace(request, filter=RowFilter(skipped=np.where((own >= 0) & (own < len(store)), own, -1)))


def _own_rows(store: Store, request: Request) -> IntArray | None:
    """The row that each query skips, where it may stand in a site with others. A site lies within one group."""
    return None if store.has_groups or not len(request.filter.skipped) else request.filter.skipped


def _sites(
    store: Store, queries: Points, request: Request, n_jobs: int | None
) -> tuple[Neighborhoods, SiteRows | None]:
    """Enough entries to answer the request, and the rows behind each if identical rows stand together."""
    if store.is_whole and request.filter.is_open and store.segments[0].built(n_jobs)[1] is None:
        return store.segments[0].search(queries, request, n_jobs), None  # The rest would take a tenth of one query.
    parts, segments = [], list(store.filters(request.filter.skipped))
    for segment, first, row_filter in segments:
        asked = request if row_filter.is_open else replace(request, filter=row_filter)
        part = segment.search(queries, asked, n_jobs)
        parts.append(part.with_rows(part.rows + first) if first else part)
    if all(segment.built()[1] is None for segment in store.segments):
        found = merge(parts, request)
        return found.with_rows(store.rows_in(found.rows)), None
    found = merge(parts, replace(request, ties=True))
    of_entry, members = np.empty(len(found.rows), dtype=np.int64), []
    sizes: list[IntArray] = []
    for segment, first, row_filter in segments:
        inside = (found.rows >= first) & (found.rows < first + len(segment))
        sites, starts, slots = segment.members(found.rows[inside] - first, row_filter.allowed)
        of_entry[inside] = sites + sum(map(len, sizes))
        sizes.append(np.diff(starts))
        members.append(store.rows_in(slots + first))
    behind = SiteRows(of_entry, starts_of(np.concatenate(sizes)), np.concatenate(members))
    needed = _up_to_kth_row(found, behind.counts, request.k + (_own_rows(store, request) is not None))
    return found.where(needed), behind._replace(of_entry=of_entry[needed])


def _rows(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Neighborhoods:
    found, sites = _sites(store, queries, request, n_jobs)
    if sites is None:
        return found
    taken = sites.counts if request.ties else np.minimum(sites.counts, request.k + 1)
    request.allowance.spend(int(taken.sum()))
    rows = sites.members[ranges(sites.starts[sites.of_entry], taken)]
    found = Neighborhoods(starts_of(taken)[found.starts], rows, np.repeat(found.distances, taken))
    return (found if store.has_groups else found.passing(request.filter)).cut(request)


def _voters(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Voters:
    if rest_is_disjoint(store, queries, request):
        nearer = replace(request, radii=np.full(len(request.radii), np.nextafter(1, 0)))
        return with_disjoint_rows(store, _voters(store, queries, nearer, n_jobs), request, _own_rows(store, request))
    has_copies = any(segment.built(n_jobs)[1] is not None for segment in store.segments)
    if not has_copies or (request.k < EVERY_ROW and not request.ties):
        return Voters.of_rows(store, _rows(store, queries, request, n_jobs))
    found, sites = _sites(store, queries, request, n_jobs)
    assert sites is not None
    return pooled(store, found, sites, _own_rows(store, request))


def _up_to_kth_row(found: Neighborhoods, counts: IntArray, k: int) -> BoolArray:
    """Which entries are no farther than their query's k-th row."""
    running = starts_of(counts)
    kth = np.minimum(np.searchsorted(running, running[found.starts[:-1]] + k), found.starts[1:]) - 1
    return found.distances <= found.distances[np.repeat(kth, found.sizes)]
