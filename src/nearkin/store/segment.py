"""A fixed run of stored rows, with its index and its lookup by id."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._locks import Lock
from nearkin.search.choice import IndexChoice
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, ranges, starts_of
from nearkin.store.copies import Copies, find_copies


class Segment:
    """Points and their named columns. The index is built on first use, and ``choice`` then holds what that settled."""

    def __init__(self, points: Points, columns: Mapping[str, AnyArray], metric: Metric, choice: IndexChoice) -> None:
        self.points, self.columns, self.metric, self.choice = points, columns, metric, choice
        self._lock = Lock()
        self._built: tuple[Index, Copies | None] | None = None

    def __len__(self) -> int:
        return int(self.points.shape[0])

    def followed_by(self, points: Points, columns: Mapping[str, AnyArray]) -> "Segment":
        """A new segment with more rows."""
        stack = sparse.vstack if sparse.issparse(points) else np.concatenate
        joined = {name: _joined(values, columns[name]) for name, values in self.columns.items()}
        return Segment(stack([self.points, points]), joined, self.metric, self.carried().after_adding(points.shape[0]))

    def only(self, kept: BoolArray) -> "Segment":
        columns = {name: values[kept] for name, values in self.columns.items()}
        return Segment(self.points[kept], columns, self.metric, self.carried().after_keeping(kept))

    def part(self, span: slice, choice: IndexChoice) -> "Segment":
        columns = {name: values[span] for name, values in self.columns.items()}
        return Segment(self.points[span], columns, self.metric, choice)

    def carried(self) -> IndexChoice:
        """The choice, with whatever the index knows of each row that spares its successor work."""
        if self._built is None:
            return self.choice
        index, copies = self._built
        return self.choice.with_codes(index, None if copies is None else copies.site_of)

    def built(self, n_jobs: int | None = None) -> tuple[Index, Copies | None]:
        """The index over the distinct points, and the rows behind each if many repeat."""
        if self._built is not None:
            return self._built
        with self._lock:
            if self._built is None:
                copies = self._copies()
                distinct = None if copies is None else copies.firsts
                index, self.choice = self.choice.settled(self.points, distinct, self.metric, n_jobs)
                self._built = index, copies
            return self._built

    def _copies(self) -> Copies | None:
        """Rows that stand together share their class and their group too."""
        if self.choice.is_in_place or self.metric.name in ("precomputed", "callable"):
            return None
        labels = [self.columns[name] for name in ("targets", "groups") if name in self.columns]
        return find_copies(self.points, [each for each in labels if each.dtype.kind in "iu"])

    def search(self, queries: Points, request: Request, n_jobs: int | None) -> Neighborhoods:
        """At least the requested sites that have a row to offer, each named by its first row."""
        index, copies = self.built(n_jobs)
        if copies is None:
            return index.search(queries, request, n_jobs)
        found = index.search(queries, replace(request, ties=True, filter=copies.of_sites(request.filter)), n_jobs)
        return found.with_rows(copies.firsts[found.rows])

    def members(self, firsts: IntArray, allowed: BoolArray) -> tuple[IntArray, IntArray, IntArray]:
        """The allowed rows behind search results: each result's site, and the sites as (starts, rows)."""
        copies = self.built()[1]
        starts: IntArray
        if copies is None:
            sites, starts, rows = np.arange(len(firsts)), np.arange(len(firsts) + 1), firsts
        else:
            is_used = np.zeros(len(copies.starts) - 1, dtype=bool)
            is_used[copies.site_of[firsts]] = True
            sites, sizes = (np.cumsum(is_used) - 1)[copies.site_of[firsts]], np.diff(copies.starts)[is_used]
            starts, rows = starts_of(sizes), copies.members[ranges(copies.starts[:-1][is_used], sizes)]
        if not len(allowed):
            return sites, starts, rows
        return sites, starts_of(allowed[rows])[starts], rows[allowed[rows]]

    def rows_of(self, ids: AnyArray) -> IntArray:
        """The last row with each id, or -1."""
        own = self.columns["ids"]
        if ids.dtype.kind == "i" and self._ids_ascend:
            rows = ids - own[0] if own[-1] - own[0] == len(own) - 1 else np.searchsorted(own, ids)
            return np.where(own.take(rows, mode="clip") == ids, rows, -1)
        return np.array([self._row_by_id.get(each, -1) for each in ids.tolist()], dtype=np.int64)

    @cached_property
    def largest(self) -> dict[str, FloatArray]:
        """The size of the largest weight, and of each output's largest target."""
        columns = {name: self.columns[name] for name in ("weights", "targets")}
        return {name: np.maximum(each.max(0, initial=0), -each.min(0, initial=0)) for name, each in columns.items()}

    @cached_property
    def _ids_ascend(self) -> bool:
        ids = self.columns["ids"]
        return ids.dtype.kind == "i" and bool((ids[1:] > ids[:-1]).all())

    @cached_property
    def _row_by_id(self) -> dict[int | str, int]:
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
