"""Put a search, or a sum over all rows, to every shard, and merge the answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nearkin._arrays import IntArray, Points
from nearkin.distributed.chunks import bytes_in
from nearkin.distributed.cluster import threads_here
from nearkin.distributed.shards import Shard, Shards
from nearkin.learn.neighbors.shepard import Sums, Sweep
from nearkin.search.neighborhoods import EVERY_ROW, Allowance, Neighborhoods, Request, TooCrowded, merge
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.store.voters import Voters

# A wave's queries pass through the scheduler, and every shard answers with this many entries.
_BYTES_PER_WAVE = 6_000_000
_ENTRIES_PER_WAVE = 2**18


class _Search(NamedTuple):
    queries: Points
    request: Request
    own: IntArray | None
    n_jobs: int | None


@dataclass(frozen=True)
class ShardedLookup(Lookup):
    """One machine's waves, each answered by all the shards. ``weighted`` passes over the rows that have no weight."""

    store: Shards
    weighted: bool = False

    def _waves(self, answer: Callable[..., Any], most_queries: int) -> Iterator[tuple[slice, Any]]:
        most = min(most_queries, _ENTRIES_PER_WAVE // (self.k or 16), _wave_size(self.store, self.queries))
        return super()._waves(answer, most)

    def _queries_in(self, span: slice) -> Points:
        if self.queries is None:
            return self.store.take_points(np.arange(span.start, span.stop))
        return super()._queries_in(span)

    def _rows(self, queries: Points, request: Request, own: IntArray | None) -> Neighborhoods:
        ask = partial(_rows_in, weighted=self.weighted)
        return self._merged(ask, merge, _Search(queries, request, own, self.n_jobs))

    def _voters(self, queries: Points, request: Request, own: IntArray | None) -> Voters:
        return self._merged(_voters_in, _merge_voters, _Search(queries, request, own, self.n_jobs))

    def _merged(self, ask: Callable[..., Any], merge_parts: Callable[..., Any], search: _Search) -> Any:
        combine = partial(_unless_crowded, merge_parts, search.request)
        result = self.store.reduce(partial(_answer, ask), search, combine, commutes=True)
        if result is None:
            raise TooCrowded
        search.request.allowance.spend(_entries(result))
        return result


def sums_over(shards: Shards, sweep: Sweep, n_jobs: int | None) -> Sums:
    """``sweep.over`` all the shards. Sums are merged in the shards' order, wherever those lie."""
    channels = shards.segments[0].columns["targets"].shape[1:] if sweep.classes is None else sweep.classes.weights.shape
    most = min(_wave_size(shards, sweep.queries), _ENTRIES_PER_WAVE // int(np.prod(channels)))
    ask, combine = partial(_sums_in, n_jobs=n_jobs), partial(reduce, partial(Sums.merged, power=sweep.power))
    waves = [shards.reduce(ask, sweep.part(span), combine) for span in blocks(len(sweep.own), most)]
    return Sums(*map(np.concatenate, zip(*waves, strict=True)))


def _wave_size(store: Store, queries: Points | None) -> int:
    each = bytes_in(queries) // queries.shape[0] if queries is not None and store.is_sparse else 8 * store.width
    return max(1, _BYTES_PER_WAVE // (each + 16))


def _answer(ask: Callable[..., Any], shard: Shard, search: _Search) -> Any:
    """``None`` if the wave has too many neighbours, which is no failure of the worker's."""
    request = replace(search.request, allowance=Allowance(search.request.allowance.left / 2))
    own = None if search.own is None else search.own - shard.first
    try:
        return ask(shard, _Search(search.queries, request, own, threads_here(search.n_jobs)))
    except TooCrowded:
        return None


def _rows_in(shard: Shard, search: _Search, weighted: bool) -> Neighborhoods:
    store = shard.weighted if weighted else shard.store
    if store is None:
        return Neighborhoods(np.zeros(search.queries.shape[0] + 1, np.int64), np.empty(0, np.int64), np.empty(0))
    found = Lookup(store, None, n_jobs=search.n_jobs)._rows(*search[:3])
    return found.with_rows(store.take("ids", found.rows))


def _voters_in(shard: Shard, search: _Search) -> Voters:
    k = None if search.request.k == EVERY_ROW else search.request.k
    lookup = Lookup(shard.store, None, k, ties=search.request.ties, n_jobs=search.n_jobs)
    if search.own is None:
        voters = lookup._voters(*search[:3])
    else:  # Pooling identical rows presumes that the row to leave out is in this store.
        voters = Voters.of_rows(shard.store, lookup._rows(*search[:3]))
    return voters._replace(found=voters.found.with_rows(voters.found.rows + shard.first))


def _sums_in(shard: Shard, sweep: Sweep, n_jobs: int | None) -> Sums:
    own = np.where(
        (sweep.own >= shard.first) & (sweep.own < shard.first + len(shard.store)), sweep.own - shard.first, -1
    )
    return replace(sweep, own=own).over(shard.store, threads_here(n_jobs))


def _unless_crowded(merge_parts: Callable[..., Any], request: Request, parts: list[Any]) -> Any:
    if any(part is None for part in parts):
        return None
    merged = merge_parts(parts, request)
    return merged if _entries(merged) <= request.allowance.left else None


def _entries(answer: Voters | Neighborhoods) -> int:
    return len((answer.found if isinstance(answer, Voters) else answer).rows)


def _merge_voters(parts: list[Voters], request: Request) -> Voters:
    """Each entry is merged under its rank by row, which orders ties as the row would, and leads back to its vote."""
    rows = np.concatenate([part.found.rows for part in parts])
    by_row, ranks = np.argsort(rows), np.empty_like(rows)
    ranks[by_row] = np.arange(len(rows))
    pieces = np.split(ranks, np.cumsum([_entries(part) for part in parts[:-1]]))
    found = merge([part.found.with_rows(piece) for part, piece in zip(parts, pieces, strict=True)], request)
    entries = by_row[found.rows]
    votes = (np.concatenate(column)[entries] for column in zip(*(part[1:] for part in parts), strict=True))
    return Voters(found.with_rows(rows[entries]), *votes)
