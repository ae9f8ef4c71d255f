"""A fixed run of stored rows, with its index and its lookup by id."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, IntArray, Points
from nearkin.search.choice import build_index
from nearkin.search.in_place import InPlace
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import EVERY_ROW, Neighborhoods, Request, assemble, ranges, starts_of
from nearkin.store.copies import Copies, find_copies


class Segment:
    """Points and their named columns. The index is built on first use."""

    def __init__(self, points: Points, columns: Mapping[str, AnyArray], metric: Metric, algorithm: str) -> None:
        self.points, self.columns, self.metric, self.algorithm = points, columns, metric, algorithm
        self._lock = threading.Lock()
        self._built: tuple[Index, Copies | None] | None = None

    def __len__(self) -> int:
        return int(self.points.shape[0])

    def followed_by(self, points: Points, columns: Mapping[str, AnyArray]) -> "Segment":
        """A new segment with more rows."""
        stack = sparse.vstack if sparse.issparse(points) else np.concatenate
        joined = {name: _joined(values, columns[name]) for name, values in self.columns.items()}
        return Segment(stack([self.points, points]), joined, self.metric, self.algorithm)

    def only(self, rows: AnyArray | slice) -> "Segment":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Segment(self.points[rows], columns, self.metric, self.algorithm)

    def built(self, n_jobs: int | None = None) -> tuple[Index, Copies | None]:
        """The index over the distinct points, and the rows behind each if many repeat."""
        with self._lock:
            if self._built is None:
                self._built = self._build(n_jobs)
            return self._built

    def _build(self, n_jobs: int | None) -> tuple[Index, Copies | None]:
        if self.algorithm == "in_place" and self.metric.name != "precomputed":
            return InPlace(self.points, self.metric), None
        copies, targets = None, self.columns.get("targets")
        if self.metric.name not in ("precomputed", "callable"):
            copies = find_copies(self.points, targets if targets is not None and targets.dtype.kind in "iu" else None)
        points = self.points if copies is None else self.points[copies.firsts]
        return build_index(points, self.metric, self.algorithm, n_jobs), copies

    def search(self, queries: Points, request: Request, dead: IntArray, n_jobs: int | None) -> Neighborhoods:
        """At least the requested sites, each named by its first row, that have a row not among the sorted ``dead``."""
        index, copies = self.built(n_jobs)
        request = request if copies is None else replace(request, ties=True)
        if not len(dead) and copies is None:
            return index.search(queries, request, n_jobs)
        extra = min(len(dead), 4)
        pending = np.arange(queries.shape[0])
        pieces: list[tuple[IntArray, Neighborhoods]] = []
        while True:
            wider = replace(request.part(pending), k=min(request.k + extra, EVERY_ROW))
            found = index.search(queries[pending] if pieces else queries, wider, n_jobs)
            found = found if copies is None else found.with_rows(copies.firsts[found.rows])
            if not len(dead):
                return found
            sites, starts, _ = self.members(found.rows, dead)
            living = found.where(np.diff(starts)[sites] > 0)
            short = (living.sizes < request.k) & (found.sizes >= wider.k)
            if not (pieces or short.any()):
                return living
            pieces.append((pending[~short], living.of_queries(np.flatnonzero(~short))))
            if not short.any():
                return assemble(pieces, queries.shape[0])
            pending, extra = pending[short], min(len(dead), 8 * extra)

    def members(self, firsts: IntArray, dead: IntArray) -> tuple[IntArray, IntArray, IntArray]:
        """The living rows behind search results: each result's group, and the groups as (starts, rows)."""
        copies = self.built()[1]
        starts: IntArray
        if copies is None:
            groups, starts, rows = np.arange(len(firsts)), np.arange(len(firsts) + 1), firsts
        else:
            is_used = np.zeros(len(copies.starts) - 1, dtype=bool)
            is_used[copies.site_of[firsts]] = True
            groups, sizes = (np.cumsum(is_used) - 1)[copies.site_of[firsts]], np.diff(copies.starts)[is_used]
            starts, rows = starts_of(sizes), copies.members[ranges(copies.starts[:-1][is_used], sizes)]
        if not len(dead):
            return groups, starts, rows
        alive = ~contains(dead, rows)
        return groups, starts_of(alive)[starts], rows[alive]

    def rows_of(self, ids: AnyArray) -> IntArray:
        """The last row with each id, or -1."""
        own = self.columns["ids"]
        if ids.dtype.kind == "i" and self._ids_ascend:
            return np.where(contains(own, ids), np.searchsorted(own, ids), -1)
        return np.array([self._row_by_id.get(each, -1) for each in ids.tolist()], dtype=np.int64)

    @cached_property
    def _ids_ascend(self) -> bool:
        ids = self.columns["ids"]
        return ids.dtype.kind == "i" and bool((ids[1:] > ids[:-1]).all())

    @cached_property
    def _row_by_id(self) -> dict[Any, int]:
        return dict(zip(self.columns["ids"].tolist(), range(len(self)), strict=True))


def contains(ascending: IntArray, values: IntArray) -> BoolArray:
    """Whether each value occurs in a sorted array."""
    if not len(ascending):
        return np.zeros(values.shape, dtype=bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def common_dtype(first: AnyArray, second: AnyArray) -> np.dtype[Any]:
    """A dtype that holds both arrays unchanged. NumPy's own would turn numbers into text."""
    kinds = {first.dtype.kind, second.dtype.kind}
    return np.result_type(first, second) if len(kinds) == 1 or kinds <= set("biuf") else np.dtype(object)


def _joined(first: AnyArray, second: AnyArray) -> AnyArray:
    return np.concatenate([first, second], dtype=common_dtype(first, second))
