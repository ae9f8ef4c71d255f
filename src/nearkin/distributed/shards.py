"""A store whose rows lie on the workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
from dask.distributed import Client, Future

from nearkin._arrays import AnyArray, IntArray, Points
from nearkin.distributed.chunks import Chunk, Chunks, bytes_in, stacked
from nearkin.distributed.cluster import fold, holders, submit, threads_here, upload
from nearkin.distributed.estimates import all_labels
from nearkin.learn.loess.scales import Scales
from nearkin.search.metric import Metric
from nearkin.store.snapshot import Store


@dataclass(frozen=True)
class Shard:
    """A run of the rows, on a worker. Their ids are their numbers among all the rows."""

    store: Store
    first: int

    def __sizeof__(self) -> int:
        segment = self.store.segments[0]
        return 2 * bytes_in(segment.points) + bytes_in(*segment.columns.values())  # The index is about as large.

    @cached_property
    def weighted(self) -> Store | None:
        """The rows that have weight, if there are any."""
        weightless = np.flatnonzero(self.store.column("weights") == 0)
        return self.store.removed(weightless).compact() if len(weightless) < len(self.store) else None


@dataclass(frozen=True)
class Layout:
    """How a checked chunk becomes a shard."""

    metric: Metric
    algorithm: str
    scales: Scales | None
    needs_index: bool
    n_jobs: int | None

    def shard(self, chunk: Chunk, first: int, recoding: Sequence[IntArray]) -> Shard:
        columns = {**chunk.columns, "ids": first + np.arange(chunk.points.shape[0])}
        if len(recoding):
            pairs = zip(recoding, columns["targets"].T, strict=True)
            columns["targets"] = np.column_stack([codes[own] for codes, own in pairs])
        points = chunk.points if self.scales is None else self.scales.apply(chunk.points)
        store = Store(points, columns, self.metric, self.algorithm)
        if self.needs_index:
            store.segments[0].built(threads_here(self.n_jobs))
        return Shard(store, first)


class Shards(Store):
    """Its one segment has the rows' width and types, but none of the rows. It cannot be changed."""

    def __init__(self, client: Client, chunks: Chunks, layout: Layout) -> None:
        outline, (facts, recodings) = chunks.outlines[0], all_labels(chunks)
        super().__init__(outline.points, outline.columns, layout.metric, layout.algorithm, facts)
        self.client, self.starts = client, chunks.starts
        self.has_weightless_rows = any(each.weightless for each in chunks.outlines)
        plans = zip(chunks.futures, chunks.starts.tolist(), recodings, _placement(client, chunks), strict=False)
        self.futures = [submit(client, layout.shard, *plan, on=worker) for *plan, worker in plans]
        chunks.futures.clear()  # A chunk that has been scaled or moved is not kept twice.
        client.gather([submit(client, bool, shard) for shard in self.futures])  # Wait, and raise what they raise.

    def __len__(self) -> int:
        return int(self.starts[-1])

    def compact(self) -> NoReturn:
        raise NotImplementedError("This needs all the rows on one machine.")

    def column(self, name: str) -> AnyArray:
        """Only leave-one-out, whose answer is as long, asks for a whole column."""
        return self.cached(("column", name), lambda: self.take(name, np.arange(len(self))))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        return rows if name == "ids" else self._fetch(name, rows)

    def take_points(self, rows: IntArray) -> Points:
        return self._fetch("points", rows)

    def weight_by_label(self, output: int, labels: int) -> AnyArray:
        ask = partial(_weight_by_label, output=output, labels=labels)
        return self.cached(("weight_by_label", output), lambda: self.reduce(ask, None, partial(np.sum, axis=0)))

    def reduce(self, ask: Callable[..., Any], question: Any, merge: Callable[..., Any], commutes: bool = False) -> Any:
        """Merge ``ask(shard, question)`` over all shards, on the workers.

        If the order of merging cannot matter, each worker merges its own answers before any crosses the network.
        """
        client, asked, groups = self.client, upload(self.client, question), dict[str | None, list[Future]]()
        for shard, worker in zip(self.futures, holders(client, self.futures), strict=True):
            groups.setdefault(worker if commutes else None, []).append(submit(client, ask, shard, asked, on=worker))
        # Without a reference here, each answer is forgotten once it is merged.
        return fold(client, merge, [fold(client, merge, groups.pop(each), each) for each in list(groups)]).result()

    def gathered(self, rows: IntArray) -> Future:
        """A store of these distinct, ascending rows, on a worker."""
        parts = self._picked(["points", *self.segments[0].columns], rows)
        return submit(self.client, partial(_as_store, metric=self.metric, facts=self.facts), parts)

    def _fetch(self, name: str, rows: IntArray) -> Any:
        distinct, places = np.unique(rows, return_inverse=True)
        parts = [part[name] for part in self.client.gather(self._picked([name], distinct))]
        return stacked(parts or [_table(self, name)])[places]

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


def _table(store: Store, name: str) -> Any:
    return store.segments[0].points if name == "points" else store.segments[0].columns[name]


def _pick(shard: Shard, rows: IntArray, names: list[str]) -> dict[str, Any]:
    return {name: _table(shard.store, name)[rows - shard.first] for name in names}


def _as_store(parts: list[Mapping[str, Any]], metric: Metric, facts: Any) -> Store:
    columns = {name: stacked([part[name] for part in parts]) for name in parts[0]}
    return Store(columns.pop("points"), columns, metric, facts=facts)


def _weight_by_label(shard: Shard, _: None, output: int, labels: int) -> AnyArray:
    return shard.store.weight_by_label(output, labels)
