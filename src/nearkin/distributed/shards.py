"""A store whose rows lie on the workers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Self, TypeVar

import numpy as np
from dask.distributed import Client, Future

from nearkin._arrays import AnyArray, IntArray, Points
from nearkin.distributed.chunks import Chunk, Chunks, bytes_in, stacked
from nearkin.distributed.cluster import fold, holders, submit, threads_here, upload
from nearkin.distributed.estimates import all_labels
from nearkin.distributed.faults import check_unchanged
from nearkin.loess.scales import Scales
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import TooCrowded
from nearkin.store.labels import Labels
from nearkin.store.snapshot import Batch, Reduction, Segment, Store

Value = TypeVar("Value")
# A wave's queries pass through the scheduler, and every shard answers with this many entries.
_BYTES_PER_WAVE = 6_000_000
_ENTRIES_PER_WAVE = 2**18


@dataclass(frozen=True)
class Shard:
    """A run of the rows on a worker, numbered from ``first``."""

    store: Store
    first: int

    def __sizeof__(self) -> int:
        segment = self.store.segments[0]
        return 2 * bytes_in(segment.points) + bytes_in(*segment.columns.values())  # The index is about as large.


class Shards(Store):
    """Its one segment has the rows' width and types, but none of the rows. It cannot be changed.

    A row's id is its number, unless ids were given, which stay on the client. With ``scales``, the workers
    hold scaled points.
    """

    def __init__(
        self, client: Client, chunks: Chunks, metric: Metric, choice: IndexChoice, scales: Scales | None
    ) -> None:
        labels, recodings = all_labels(chunks)
        super().__init__(chunks.outlines[0].batch._replace(labels=labels), metric, choice, scales)
        self.client, self.starts = client, chunks.starts
        self.has_weightless_rows = any(each.weightless for each in chunks.outlines)
        ids = chunks.ids
        self._named = None if ids is None else Segment(np.empty((len(ids), 0)), {"ids": ids}, metric, choice)
        firsts, checksums = chunks.starts.tolist(), [each.checksum for each in chunks.outlines]
        plans = zip(chunks.futures, firsts, checksums, recodings, _placement(client, chunks), strict=False)
        make = partial(_shard, metric, choice, scales, labels)
        self.futures = [submit(client, make, *plan, on=worker) for *plan, worker in plans]
        chunks.futures.clear()  # A chunk that has been scaled or moved is not kept twice.
        client.gather([submit(client, bool, shard) for shard in self.futures])  # Wait, and raise what they raise.

    def __len__(self) -> int:
        return int(self.starts[-1])

    def compact(self) -> NoReturn:
        raise NotImplementedError("This needs all the rows on one machine.")

    def column(self, name: str) -> AnyArray:
        return self.cached(("column", name), lambda: self.take(name, np.arange(len(self))))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        if name != "ids":
            return self._fetch(name, rows)
        rows = rows if self.origins is None else self.origins[rows]
        return rows if self._named is None else self._named.columns["ids"][rows]

    def take_points(self, rows: IntArray) -> Points:
        return self._fetch("points", rows)

    def rows_of(self, ids: AnyArray) -> IntArray:
        if self._named is not None:
            return self._named.rows_of(ids)
        rows = ids if ids.dtype.kind == "i" else np.array([each if type(each) is int else -1 for each in ids.tolist()])
        return np.where((rows >= 0) & (rows < len(self)), rows, -1).astype(np.int64)

    def among(self, rows: IntArray, queries: int, n_jobs: int | None = None) -> Self:
        cuts, workers = np.searchsorted(rows, self.starts), holders(self.client, self.futures)
        futures = [
            submit(
                self.client,
                _narrowed,
                self.futures[at],
                rows[cuts[at] : cuts[at + 1]],
                cuts[at],
                queries,
                on=workers[at],
            )
            for at in (np.flatnonzero(np.diff(cuts)) if len(rows) else [0])
        ]
        origins, starts = (
            rows if self.origins is None else self.origins[rows],
            np.unique(cuts) if len(rows) else cuts[:2],
        )
        return self.replace(futures=futures, starts=starts, origins=origins, labels=self._counted(Labels.of_rows, rows))

    def build_index(self, n_jobs: int | None) -> None:
        self.client.gather([submit(self.client, _build_index, shard, n_jobs) for shard in self.futures])

    def measured_recall(self, n_jobs: int | None) -> float:
        each = self.client.gather([submit(self.client, _measured_recall, shard, n_jobs) for shard in self.futures])
        return 1 - float(np.average(1 - np.array(each), weights=np.diff(self.starts)))

    def largest_wave(self, entries: int, queries: Points | None) -> int:
        each = bytes_in(queries) // queries.shape[0] if queries is not None and self.is_sparse else 8 * self.width
        return min(_ENTRIES_PER_WAVE // entries, _BYTES_PER_WAVE // (each + 16)) + 1

    def reduce(self, reduction: Reduction[Value], n_jobs: int | None) -> Value:
        """If the order of merging cannot matter, each worker merges its own answers before any crosses the network."""
        client, asked, groups = self.client, upload(self.client, reduction), dict[str | None, list[Future]]()
        for shard, worker in zip(self.futures, holders(client, self.futures), strict=True):
            answer = submit(client, _answer, shard, asked, n_jobs, on=worker)
            groups.setdefault(worker if reduction.commutes else None, []).append(answer)
        del answer  # Without a reference here, each answer is forgotten once it is merged.
        merged = [fold(client, _merged, groups.pop(each), asked, on=each) for each in list(groups)]
        if (result := fold(client, _merged, merged, asked).result()) is None:
            raise TooCrowded
        return result

    def gathered(self, rows: IntArray) -> Future:
        """A store of these distinct, ascending rows, on a worker."""
        parts = self._picked(["points", *self.segments[0].columns], rows)
        return submit(
            self.client, partial(_as_store, self.metric, self.learned, self.labels, self.take("ids", rows)), parts
        )

    def _fetch(self, name: str, rows: IntArray) -> Points:
        distinct, places = np.unique(rows, return_inverse=True)
        parts = [part[name] for part in self.client.gather(self._picked([name], distinct))]
        return stacked(parts or [self.segments[0].points if name == "points" else self.segments[0].columns[name]])[
            places
        ]

    def _picked(self, names: list[str], rows: IntArray) -> list[Future]:
        cuts, workers = np.searchsorted(rows, self.starts), holders(self.client, self.futures)
        pick = partial(_pick, names=names)
        return [
            submit(self.client, pick, self.futures[at], rows[cuts[at] : cuts[at + 1]], on=workers[at])
            for at in np.flatnonzero(np.diff(cuts))
        ]


def _placement(client: Client, chunks: Chunks) -> list[str | None]:
    """A worker for each shard: where its chunk lies, unless a move evens out the rows per thread."""
    threads, sizes, places = client.nthreads(), np.diff(chunks.starts), holders(client, chunks.futures)
    loads = dict.fromkeys(threads, 0)
    for worker, size in zip(places, sizes, strict=True):
        if worker in loads:
            loads[worker] += size
    for at in np.argsort(-sizes, kind="stable") if loads else ():
        home, other = places[at], min(loads, key=lambda worker: (loads[worker] + sizes[at]) / threads[worker])
        if home in loads and (loads[other] + sizes[at]) / threads[other] < loads[home] / threads[home]:
            loads[home], loads[other], places[at] = loads[home] - sizes[at], loads[other] + sizes[at], other
    return places


def _shard(
    metric: Metric,
    choice: IndexChoice,
    scales: Scales | None,
    labels: tuple[Labels, ...],
    chunk: Chunk,
    first: int,
    checksum: int,
    recoding: Sequence[IntArray],
) -> Shard:
    check_unchanged(first, checksum, getattr(chunk, "checksum", None))  # Rows that now fail their checks have none.
    points, columns, _ = chunk.batch
    columns = columns | {"ids": first + np.arange(points.shape[0])}
    if len(recoding):
        pairs = zip(recoding, columns["targets"].reshape(points.shape[0], -1).T, strict=True)
        columns["targets"] = np.column_stack([codes[own] for codes, own in pairs]).reshape(columns["targets"].shape)
    return Shard(
        Store(Batch(points if scales is None else scales.apply(points), columns, labels), metric, choice), first
    )


def _narrowed(shard: Shard, rows: IntArray, first: int, queries: int) -> Shard:
    return Shard(shard.store.among(rows - shard.first, queries), int(first))


def _build_index(shard: Shard, n_jobs: int | None) -> None:
    shard.store.build_index(threads_here(n_jobs))


def _measured_recall(shard: Shard, n_jobs: int | None) -> float:
    return shard.store.measured_recall(threads_here(n_jobs))


def _answer(shard: Shard, reduction: Reduction[Value], n_jobs: int | None) -> Value | None:
    """``None`` if a wave has too many neighbours, which is no failure of the worker's."""
    with contextlib.suppress(TooCrowded):
        return reduction.over(shard.store, threads_here(n_jobs), shard.first)
    return None


def _merged(parts: list[Value | None], reduction: Reduction[Value]) -> Value | None:
    with contextlib.suppress(TooCrowded):
        if len(answers := [part for part in parts if part is not None]) == len(parts):
            return reduction.merged(answers)
    return None


def _pick(shard: Shard, rows: IntArray, names: list[str]) -> dict[str, Points]:
    own = rows - shard.first
    return {name: shard.store.take_points(own) if name == "points" else shard.store.take(name, own) for name in names}


def _as_store(
    metric: Metric, scales: Scales | None, labels: tuple[Labels, ...], ids: AnyArray, parts: list[dict[str, Points]]
) -> Store:
    columns = {name: stacked([part[name] for part in parts]) for name in parts[0]} | {"ids": ids}
    return Store(Batch(columns.pop("points"), columns, labels), metric, learned=scales)
