"""The rows of a lazy model, as immutable snapshots that are cheap to change."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._locks import Lock
from nearkin.search.choice import IndexChoice
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, RowFilter, ranges, starts_of
from nearkin.store.copies import Copies, find_copies
from nearkin.store.labels import Labels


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


class Batch(NamedTuple):
    """Points with named per-row columns and, for a classifier, each output's classes once these rows are in.

    The search knows four columns. ``"ids"`` default to a count. ``"weights"`` scale votes. ``"targets"`` are numbers,
    or integer codes of ``labels``. ``"groups"`` are non-negative integers: leaving a row out leaves out its group.
    """

    points: Points
    columns: dict[str, AnyArray]
    labels: tuple[Labels, ...] = ()


Value = TypeVar("Value")
Learned = TypeVar("Learned")
ENTRIES_PER_WAVE = 2**20
_CELLS_PER_COPY = 2**23
_NONE = np.empty(0, dtype=np.int64)


class Store(Generic[Learned]):
    """The rows of batches, numbered 0..n-1 from oldest to newest, as a fresh fit would.

    ``learned`` is what the model must swap together with its rows, such as the scales that they are stored in.

    Behind the numbering lie *slots*: a large settled segment, a small recent one, and a list of removed slots. A change
    copies only the last two. When either passes about 4 sqrt(n) rows, all is rebuilt as one segment.
    """

    learned: Learned
    # In a store that ``among`` made, each row's number in the whole store.
    origins: IntArray | None = None

    def __init__(
        self,
        batch: Batch,
        metric: Metric,
        choice: IndexChoice | None = None,
        learned: Learned | None = None,
        next_id: int = 0,
    ) -> None:
        columns = _with_ids(batch, 0)
        self.metric, self.labels = metric, batch.labels
        self.next_id = _id_after(columns["ids"], next_id)
        whole = Segment(batch.points, columns, metric, choice or IndexChoice())
        self.segments = [whole]
        coded = whole.choice.goal.coded_rows if whole.choice.goal else 0
        if 0 < coded < len(whole):  # The rest were recent, and searched exactly, when they were saved.
            self.segments = [whole.part(slice(coded), whole.choice), whole.part(slice(coded, None), whole.choice.exact)]
        self.dead: IntArray = _NONE
        # Shared by all snapshots of one model, to put its changes in a queue.
        self.change_lock = Lock()
        vars(self).update(learned=learned, _derived={})

    def __len__(self) -> int:
        return sum(map(len, self.segments)) - len(self.dead)

    def __reduce__(self) -> tuple[object, ...]:
        """For the way between workers: without removed rows, and without the index, whose layout depends on the CPU."""
        whole = self.compact().segments[0]
        batch = Batch(whole.points, dict(whole.columns), self.labels)
        return Store, (batch, self.metric, whole.carried(), self.learned, self.next_id)

    @property
    def choice(self) -> IndexChoice:
        return self.segments[0].choice

    @property
    def width(self) -> int:
        return int(self.segments[0].points.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.segments[0].points))

    @property
    def has_groups(self) -> bool:
        return "groups" in self.segments[0].columns

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one row's targets."""
        return self.segments[0].columns["targets"].shape[1:]

    @property
    def points(self) -> Points:
        """All points. After a change this copies them once; ``take_points`` does not."""
        return self.compact().segments[0].points

    def column(self, name: str) -> AnyArray:
        """A whole column. After a change this copies it once; ``take`` does not."""
        if self.is_whole:
            return self.segments[0].columns[name]
        return self.cached(("column", name), lambda: self.take(name, np.arange(len(self))))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        """``column(name)[rows]``"""
        return self._gather([segment.columns[name] for segment in self.segments], rows)

    def take_points(self, rows: IntArray) -> Points:
        """``points[rows]``"""
        return self.points[rows] if self.is_sparse else self._gather([each.points for each in self.segments], rows)

    def classes_of(self, rows: IntArray, output: int = 0) -> IntArray:
        """Each row's position among the classes of one output."""
        return self.labels[output].class_of_code[self._codes(rows)[output]]

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Something derived from this snapshot, computed once and forgotten with it."""
        derived = vars(self)["_derived"]
        if key not in derived:
            derived.setdefault(key, compute())
        return derived[key]

    def conform(self, points: Points) -> Points:
        """Points made sparse or dense to match those stored."""
        if self.metric.name == "precomputed" or sparse.issparse(points) == self.is_sparse:
            return points
        return sparse.csr_array(points, dtype=np.float64) if self.is_sparse else points.toarray()

    def build_index(self, n_jobs: int | None) -> None:
        """Build now what the first search would."""
        self.segments[0].built(n_jobs)

    def measured_recall(self, n_jobs: int | None) -> float:
        goal = self.settled_choice(n_jobs).goal
        return goal.measured if goal else 1.0

    def settled_choice(self, n_jobs: int | None) -> IndexChoice:
        """The choice, once any training that it awaits is done."""
        if self.choice.goal:
            self.build_index(n_jobs)
        return self.choice

    def export_choice(self) -> dict[str, Any]:
        """For these rows as one batch, of which a new store will answer as this one does."""
        self.settled_choice(None)
        choice = self.segments[0].carried()
        if choice.goal and len(self.dead):
            choice = IndexChoice(choice.algorithm, choice.goal.of_rows(self._alive().nonzero()[0]))
        return choice.export()

    def largest_wave(self, entries: int, queries: Points | None) -> int:
        """How many queries to take at once, if each has about so many entries in its answer."""
        is_copied = queries is None or (sparse.issparse(queries) and not self.is_sparse)
        cells = self.segments[0].points.size // len(self.segments[0]) + 1
        return min(ENTRIES_PER_WAVE // entries, _CELLS_PER_COPY // cells if is_copied else ENTRIES_PER_WAVE) + 1

    def reduce(self, reduction: "Reduction[Value]", n_jobs: int | None) -> Value:
        """Every question about all the rows passes through here, so that rows on other machines can answer it too."""
        return reduction.over(self, n_jobs)

    def rows_of(self, ids: AnyArray) -> IntArray:
        """The row with each id, or -1."""
        slots = self.segments[0].rows_of(ids)
        for recent in self.segments[1:]:
            later = recent.rows_of(ids)
            slots = np.where(later >= 0, later + len(self.segments[0]), slots)
        return np.where((slots < 0) | contains(self.dead, slots), -1, self.rows_in(slots))

    def rows_in(self, slots: IntArray) -> IntArray:
        """The row number of each living slot."""
        return slots - np.searchsorted(self.dead, slots) if len(self.dead) else slots

    def filters(self, skipped: IntArray) -> Iterator[tuple[Segment, int, RowFilter]]:
        """Each segment, its first slot, and the filter that refuses its removed rows and each query's skipped group.

        Without a column of groups, a row's group is its number.
        """
        if len(skipped) and not self.has_groups:
            skipped = np.where(skipped >= 0, self._slots_of(skipped), -1)
        alive = self.cached("alive", self._alive) if len(self.dead) else RowFilter().allowed
        for segment, first in zip(self.segments, (0, len(self.segments[0])), strict=False):
            groups = segment.columns.get("groups", _NONE)
            yield segment, first, RowFilter(alive[first:][: len(segment)], groups, skipped - first * (not len(groups)))

    def added(self, batch: Batch) -> Self:
        """A snapshot with more rows, which the caller has checked and gives up."""
        points, columns = self.conform(batch.points), _with_ids(batch, self.next_id)
        if len(self.segments) > 1:
            recent = self.segments[1].followed_by(points, columns)
        else:
            recent = Segment(points, columns, self.metric, self.choice.exact)
        next_id = _id_after(columns["ids"], self.next_id)
        return self.replace(segments=[self.segments[0], recent], labels=batch.labels, next_id=next_id)._tidied()

    def removed(self, rows: IntArray) -> Self:
        """A snapshot without these distinct rows."""
        dead = np.sort(np.concatenate([self.dead, self._slots_of(rows)]), kind="stable")
        return self.replace(dead=dead, labels=self._counted(Labels.without_rows, rows))._tidied()

    def among(self, rows: IntArray, queries: int, n_jobs: int | None = None) -> Self:
        """A snapshot of only these ascending rows, with all the classes, that will answer about so many queries."""
        narrowed = self.replace(origins=rows, labels=self._counted(Labels.of_rows, rows))
        can_gather = len(rows) and self.metric.name != "precomputed"
        if can_gather and self.settled_choice(n_jobs).gathering_pays(self.segments[0].points, len(rows), queries):
            columns = {name: self.take(name, rows) for name in self.segments[0].columns}
            gathered = Segment(self.take_points(rows), columns, self.metric, self.choice.exact)
            return narrowed.replace(segments=[gathered], dead=_NONE)
        return narrowed.replace(dead=np.delete(np.arange(sum(map(len, self.segments))), self._slots_of(rows)))

    def with_columns(self, **columns: AnyArray) -> Self:
        """The same rows with these columns added or replaced. Its index is built anew."""
        whole = self.compact().segments[0]
        changed = Segment(whole.points, {**whole.columns, **columns}, self.metric, whole.carried())
        return self.replace(segments=[changed], dead=_NONE)

    def revalued(self, values: Callable[[Mapping[str, AnyArray]], Mapping[str, AnyArray]], n_jobs: int | None) -> Self:
        """Return the same rows and indexes with other targets or weights, which ``values`` makes from each segment."""
        segments = []
        for segment in self.segments:
            built = segment.built(n_jobs)
            columns = {**segment.columns, **values(segment.columns)}
            segments.append(Segment(segment.points, columns, self.metric, segment.choice))
            segments[-1]._built = built
        return self.replace(segments=segments)

    def with_choice(self, choice: IndexChoice) -> Self:
        """The same rows under another index."""
        return self.replace(segments=[self.compact().segments[0].part(slice(None), choice)], dead=_NONE)

    def compact(self) -> Self:
        """The same rows as one segment."""
        return self if self.is_whole else self.cached("compact", self._compacted)

    def replace(self, **attributes: object) -> Self:
        """A snapshot that differs in these attributes, such as ``learned``."""
        store = object.__new__(type(self))
        vars(store).update(vars(self), **attributes, _derived={})
        return store

    @property
    def is_whole(self) -> bool:
        return len(self.segments) == 1 and not len(self.dead)

    def _alive(self) -> BoolArray:
        alive = np.ones(sum(map(len, self.segments)), dtype=bool)
        alive[self.dead] = False
        return alive

    def _codes(self, rows: IntArray) -> IntArray:
        return self.take("targets", rows).reshape(len(rows), len(self.labels)).T

    def _counted(self, count: Callable[[Labels, IntArray], Labels], rows: IntArray) -> tuple[Labels, ...]:
        return tuple(map(count, self.labels, self._codes(rows))) if self.labels else ()

    def _compacted(self) -> Self:
        whole = self.segments[0]
        for recent in self.segments[1:]:
            whole = whole.followed_by(recent.points, recent.columns)
        return self.replace(segments=[whole.only(self._alive()) if len(self.dead) else whole], dead=_NONE)

    def _tidied(self) -> Self:
        allowed = min(len(self) // 16, 4 * math.isqrt(len(self)))
        return self.compact() if max(len(self.dead), sum(map(len, self.segments[1:]))) > allowed else self

    def _slots_of(self, rows: IntArray) -> IntArray:
        if not len(self.dead):
            return rows
        living_before = self.cached("living_before", lambda: self.dead - np.arange(len(self.dead)))
        return rows + np.searchsorted(living_before, rows, side="right")

    def _gather(self, arrays: list[AnyArray], rows: IntArray) -> AnyArray:
        slots = self._slots_of(rows)
        if len(arrays) == 1:
            return arrays[0][slots]
        settled, recent = arrays
        is_recent = slots >= len(settled)
        values = settled[np.where(is_recent, 0, slots)].astype(common_dtype(settled, recent), copy=False)
        values[is_recent] = recent[slots[is_recent] - len(settled)]
        return values


class Reduction(Protocol[Value]):
    """A question that each part of the rows answers on its own, and whose answers merge."""

    # Whether the order of merging cannot change the result.
    commutes: ClassVar[bool]

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Value:
        """The answer from a store whose rows are numbered from ``first`` among all the rows."""

    def merged(self, parts: list[Value]) -> Value:
        """The answer from the parts' rows together."""


def _with_ids(batch: Batch, next_id: int) -> dict[str, AnyArray]:
    return (
        batch.columns if "ids" in batch.columns else batch.columns | {"ids": next_id + np.arange(batch.points.shape[0])}
    )


def _id_after(ids: AnyArray, floor: int) -> int:
    """The next default id. It never goes back, so a removed row's id is not given out again."""
    if ids.dtype.kind == "O":
        return max([floor, *(each + 1 for each in ids if isinstance(each, int))])
    return max(floor, int(ids.max(initial=-1)) + 1) if ids.dtype.kind == "i" else floor
