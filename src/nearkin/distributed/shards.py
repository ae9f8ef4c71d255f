"""A store whose rows lie on the workers of a cluster, as one shard for each chunk."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Self, TypeVar

import numpy as np
from dask.distributed import Client, Future

from nearkin._arrays import AnyArray, IntArray, Points
from nearkin.distributed.chunks import Chunk, Chunks, bytes_in, concatenated, merged_labels
from nearkin.distributed.cluster import REFIT_ADVICE, submit, tree_reduce, upload, worker_threads, workers_holding
from nearkin.loess.scales import Scales
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import TooCrowded
from nearkin.store.labels import Labels
from nearkin.store.snapshot import Batch, Reduction, Segment, Store

Value = TypeVar("Value")
# Queries pass through the scheduler, so only this many bytes of them are sent at once.
_QUERY_BYTES_AT_ONCE = 6_000_000
# Every shard answers every query, so one shard's answer to a wave of queries is limited to this many neighbours.
_NEIGHBORS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Shard:
    """Consecutive rows on a worker. The first of them has the number ``first`` among all the rows."""

    store: Store
    first: int

    def __sizeof__(self) -> int:
        segment = self.store.segments[0]
        points = bytes_in(segment.points)
        index = points  # An index is about as large as its points.
        return points + index + bytes_in(*segment.columns.values())


class Shards(Store):
    """The client's view of the shards. It answers as a store of all their rows would, but cannot be changed.

    Its own segment is empty, and only records the rows' width and types. A row's id is its number, unless ids were
    given, and those stay on the client. With ``scales``, the workers hold scaled points.
    """

    def __init__(
        self, client: Client, chunks: Chunks, metric: Metric, choice: IndexChoice, scales: Scales | None
    ) -> None:
        labels, recodings = merged_labels(chunks)
        super().__init__(chunks.summaries[0].batch._replace(labels=labels), metric, choice, scales)
        self.client = client
        self.starts = chunks.starts
        self.has_zero_weights = any(summary.zero_weight_rows for summary in chunks.summaries)
        self._given_ids = None
        if chunks.ids is not None:
            # A segment with no coordinates is a ready-made table from ids to rows.
            self._given_ids = Segment(np.empty((len(chunks.ids), 0)), {"ids": chunks.ids}, metric, choice)

        make_shard = partial(_make_shard, metric, choice, scales, labels)
        self.futures = []
        for at, worker in enumerate(_balanced_workers(client, chunks)):
            arguments = chunks.futures[at], int(chunks.starts[at]), chunks.summaries[at].checksum, recodings[at]
            self.futures.append(submit(client, make_shard, *arguments, on=worker))
        # With no reference left to a chunk, Dask forgets it, so that scaled or moved rows are not kept twice.
        del arguments
        chunks.futures.clear()
        # This waits for every shard and raises its error, if any, without bringing the shard here.
        client.gather([submit(client, bool, shard) for shard in self.futures])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def compact(self) -> NoReturn:
        raise NotImplementedError("This needs all the rows on one machine.")

    def column(self, name: str) -> AnyArray:
        return self.cached(("column", name), lambda: self.take(name, np.arange(len(self))))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        if name != "ids":
            return self._fetch(name, rows)
        if self.origins is not None:
            rows = self.origins[rows]
        return rows if self._given_ids is None else self._given_ids.columns["ids"][rows]

    def take_points(self, rows: IntArray) -> Points:
        return self._fetch("points", rows)

    def rows_of(self, ids: AnyArray) -> IntArray:
        if self._given_ids is not None:
            return self._given_ids.rows_of(ids)
        if ids.dtype.kind != "i":
            ids = np.array([each if type(each) is int else -1 for each in ids.tolist()])
        return np.where((ids >= 0) & (ids < len(self)), ids, -1).astype(np.int64)

    def among(self, rows: IntArray, queries: int, n_jobs: int | None = None) -> Self:
        parts = list(self._split(rows))
        if not parts:  # One empty shard remains, to give empty answers.
            parts = [(self.futures[0], None, rows)]
        starts = np.cumsum([0, *(len(own) for _, _, own in parts)])
        futures = [
            submit(self.client, _restricted, shard, own, int(first), queries, on=worker)
            for (shard, worker, own), first in zip(parts, starts[:-1], strict=True)
        ]
        origins = rows if self.origins is None else self.origins[rows]
        return self.replace(futures=futures, starts=starts, origins=origins, labels=self._counted(Labels.of_rows, rows))

    def filtering_pays(self, allowed: int, queries: int, n_jobs: int | None) -> bool:
        return False

    def prepared_search(self, k: int, n_jobs: int | None) -> None:
        return None

    def build_index(self, n_jobs: int | None) -> None:
        self.client.gather([submit(self.client, _build_index, shard, n_jobs) for shard in self.futures])

    def measured_recall(self, n_jobs: int | None) -> float:
        recalls = self.client.gather([submit(self.client, _measured_recall, shard, n_jobs) for shard in self.futures])
        # Averaging the misses gives exactly 1 when every shard is exact.
        return 1 - float(np.average(1 - np.array(recalls), weights=np.diff(self.starts)))

    def largest_wave(self, entries: int, queries: Points | None) -> int:
        if queries is not None and self.is_sparse:
            bytes_per_query = bytes_in(queries) // queries.shape[0]
        else:
            bytes_per_query = 8 * self.width
        return min(_NEIGHBORS_AT_ONCE // entries, _QUERY_BYTES_AT_ONCE // (bytes_per_query + 16)) + 1

    def reduce(self, reduction: Reduction[Value], n_jobs: int | None) -> Value:
        """Ask every shard, and merge the answers on the workers.

        If the order of merging cannot matter, each worker merges its own answers before any crosses the network.
        """
        client = self.client
        question = upload(client, reduction)
        # Answers are held only in this dictionary, so that Dask can forget each as soon as it has been merged.
        answers: dict[str | None, list[Future]] = defaultdict(list)
        for shard, worker in zip(self.futures, workers_holding(client, self.futures), strict=True):
            merged_on = worker if reduction.commutes else None
            answers[merged_on].append(submit(client, _answer, shard, question, n_jobs, on=worker))
        by_worker = [tree_reduce(client, _merged, answers.pop(each), question, on=each) for each in list(answers)]
        result = tree_reduce(client, _merged, by_worker, question).result()
        if result is None:
            raise TooCrowded
        return result

    def collected(self, rows: IntArray) -> Future:
        """An ordinary store of these distinct, ascending rows, on one worker."""
        parts = self._columns_by_shard(["points", *self.segments[0].columns], rows)
        make_store = partial(_make_store, self.metric, self.learned, self.labels, self.take("ids", rows))
        return submit(self.client, make_store, parts)

    def _fetch(self, name: str, rows: IntArray) -> Points:
        """Bring one column of some rows, or their points, to the client."""
        if not len(rows):
            empty = self.segments[0]
            return empty.points if name == "points" else empty.columns[name]
        distinct, places = np.unique(rows, return_inverse=True)
        parts = self.client.gather(self._columns_by_shard([name], distinct))
        return concatenated([part[name] for part in parts])[places]

    def _columns_by_shard(self, names: list[str], rows: IntArray) -> list[Future]:
        take = partial(_take_columns, names=names)
        return [submit(self.client, take, shard, own, on=worker) for shard, worker, own in self._split(rows)]

    def _split(self, rows: IntArray) -> Iterator[tuple[Future, str | None, IntArray]]:
        """Each shard that holds any of these ascending rows, with its worker and its share of the rows."""
        cuts = np.searchsorted(rows, self.starts)
        workers = workers_holding(self.client, self.futures)
        for at in np.flatnonzero(np.diff(cuts)):
            yield self.futures[at], workers[at], rows[cuts[at] : cuts[at + 1]]


def _balanced_workers(client: Client, chunks: Chunks) -> list[str | None]:
    """A worker for each shard: the one that holds its chunk, unless a move evens out the rows per thread."""
    threads = client.nthreads()
    sizes = np.diff(chunks.starts)
    workers = workers_holding(client, chunks.futures)
    loads = dict.fromkeys(threads, 0)
    for worker, size in zip(workers, sizes, strict=True):
        if worker in loads:
            loads[worker] += size
    for at in np.argsort(-sizes, kind="stable"):
        current = workers[at]
        if current not in loads:
            continue
        load_after_move = {worker: (loads[worker] + sizes[at]) / threads[worker] for worker in loads}
        best = min(load_after_move, key=load_after_move.__getitem__)
        if load_after_move[best] < loads[current] / threads[current]:
            loads[current] -= sizes[at]
            loads[best] += sizes[at]
            workers[at] = best
    return workers


# The functions below run on the workers.


def _make_shard(
    metric: Metric,
    choice: IndexChoice,
    scales: Scales | None,
    labels: tuple[Labels, ...],
    chunk: Chunk | Exception,
    first: int,
    checksum: int,
    recoding: Sequence[IntArray],
) -> Shard:
    # When a worker dies, Dask computes its chunks again. That is right only if their source gives the same rows.
    if isinstance(chunk, Exception) or chunk.checksum != checksum:
        raise RuntimeError(
            f"The rows from {first:,} on were lost with a worker, and their source now gives other rows or another "
            f"order, as a shuffle may. {REFIT_ADVICE}"
        )
    points, columns, _ = chunk.batch
    rows = points.shape[0]
    columns = columns | {"ids": first + np.arange(rows)}
    if len(recoding):
        outputs = columns["targets"].reshape(rows, -1).T
        recoded = [new_codes[codes] for new_codes, codes in zip(recoding, outputs, strict=True)]
        columns["targets"] = np.column_stack(recoded).reshape(columns["targets"].shape)
    if scales is not None:
        points = scales.apply(points)
    return Shard(Store(Batch(points, columns, labels), metric, choice), first)


def _restricted(shard: Shard, rows: IntArray, first: int, queries: int) -> Shard:
    return Shard(shard.store.among(rows - shard.first, queries), first)


def _build_index(shard: Shard, n_jobs: int | None) -> None:
    shard.store.build_index(worker_threads(n_jobs))


def _measured_recall(shard: Shard, n_jobs: int | None) -> float:
    return shard.store.measured_recall(worker_threads(n_jobs))


def _answer(shard: Shard, reduction: Reduction[Value], n_jobs: int | None) -> Value | None:
    """``None`` stands for ``TooCrowded``, which a worker would log as a failure if it were raised."""
    try:
        return reduction.over(shard.store, worker_threads(n_jobs), shard.first)
    except TooCrowded:
        return None


def _merged(parts: list[Value | None], reduction: Reduction[Value]) -> Value | None:
    answers = [part for part in parts if part is not None]
    if len(answers) < len(parts):
        return None
    try:
        return reduction.merged(answers)
    except TooCrowded:
        return None


def _take_columns(shard: Shard, rows: IntArray, names: list[str]) -> dict[str, Points]:
    own = rows - shard.first
    return {name: shard.store.take_points(own) if name == "points" else shard.store.take(name, own) for name in names}


def _make_store(
    metric: Metric, scales: Scales | None, labels: tuple[Labels, ...], ids: AnyArray, parts: list[dict[str, Points]]
) -> Store:
    columns = {name: concatenated([part[name] for part in parts]) for name in parts[0]}
    columns["ids"] = ids
    points = columns.pop("points")
    return Store(Batch(points, columns, labels), metric, learned=scales)
