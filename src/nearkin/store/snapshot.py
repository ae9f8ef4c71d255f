"""The rows of a lazy model, kept as immutable snapshots that are cheap to change."""

import math
import uuid
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin.search.choice import IndexChoice
from nearkin.search.index import QUERIES_PER_PASS, Index, PreparedSearch
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.threads import Lock
from nearkin.store.copies import Copies, find_copies
from nearkin.store.labels import Labels

Value = TypeVar("Value")
Learned = TypeVar("Learned")

# Queries are answered in waves, each of which should find about this many neighbours in all.
ENTRIES_PER_WAVE = 2**20
# A wave whose queries must be copied or made dense holds at most this many cells.
_CELLS_PER_WAVE = 2**23
_NO_SLOTS = np.empty(0, dtype=np.int64)


class Batch(NamedTuple):
    """Checked rows on their way into a store. For a classifier, ``labels`` already counts these rows.

    ``columns`` holds any values per row, by name. The store knows four of them. ``"ids"`` count up by default.
    ``"weights"`` scale the votes. ``"targets"`` are numbers, or integer codes of ``labels``. ``"groups"`` are
    non-negative integers, and leaving out a row leaves out its whole group.
    """

    points: Points
    columns: dict[str, AnyArray]
    labels: tuple[Labels, ...] = ()


class IdHistory(NamedTuple):
    """What is needed, beside the ids themselves, to tell whether the index of a caller's Series holds ids."""

    were_positions_at_fit: bool
    has_changed: bool = False


class Segment:
    """A fixed set of rows with one index, which is built on first use."""

    def __init__(self, points: Points, columns: Mapping[str, AnyArray], metric: Metric, choice: IndexChoice) -> None:
        self.points = points
        self.columns = columns
        self.metric = metric
        # Building an approximate index replaces the choice by one that holds what training found.
        self.choice = choice
        self._lock = Lock()
        self._built: tuple[Index, Copies | None] | None = None

    def __len__(self) -> int:
        return int(self.points.shape[0])

    def built(self, n_jobs: int | None = None) -> tuple[Index, Copies | None]:
        """Return the index. If many rows repeat, it holds each distinct point once, and the copies come with it."""
        if self._built is not None:
            return self._built
        with self._lock:
            if self._built is None:
                copies = self._find_copies()
                distinct = None if copies is None else copies.firsts
                index, self.choice = self.choice.built(self.points, distinct, self.metric, n_jobs)
                self._built = index, copies
            return self._built

    def search(self, queries: Points, request: Request, n_jobs: int | None) -> Neighborhoods:
        """Answer a request. Where rows repeat, the first of them stands for all, and ties are kept."""
        index, copies = self.built(n_jobs)
        if copies is None:
            return index.search(queries, request, n_jobs)
        for_points = replace(request, ties=True, filter=copies.filter_of_points(request.filter))
        found = index.search(queries, for_points, n_jobs)
        return found.with_rows(copies.firsts[found.rows])

    def revalued(self, columns: Mapping[str, AnyArray], n_jobs: int | None) -> "Segment":
        """Return a segment that has these columns in place of its own, and shares this one's index."""
        built = self.built(n_jobs)
        segment = Segment(self.points, {**self.columns, **columns}, self.metric, self.choice)
        segment._built = built
        return segment

    def rows_of(self, ids: AnyArray) -> IntArray:
        """Find the last row that has each id. An unknown id gets -1."""
        own = self.columns["ids"]
        if ids.dtype.kind == "i" and self._ids_ascend:
            are_consecutive = own[-1] - own[0] == len(own) - 1
            rows = ids - own[0] if are_consecutive else np.searchsorted(own, ids)
            return np.where(own.take(rows, mode="clip") == ids, rows, -1)
        return np.array([self._row_by_id.get(key, -1) for key in id_keys(ids)], dtype=np.int64)

    @cached_property
    def largest(self) -> dict[str, FloatArray]:
        """The largest absolute weight, and the largest absolute target of each output."""
        columns = {name: self.columns[name] for name in ("weights", "targets")}
        return {name: np.maximum(each.max(0, initial=0), -each.min(0, initial=0)) for name, each in columns.items()}

    def _find_copies(self) -> Copies | None:
        """Rows count as copies only if they also share their class and their group."""
        # Whether a file is mapped must not change the answers of an approximate index.
        keeps_no_copy = self.choice.is_in_place if self.choice.goal else self.choice.reads_in_place(self.points)
        if keeps_no_copy or self.metric.name in ("precomputed", "callable"):
            return None
        labels = [self.columns[name] for name in ("targets", "groups") if name in self.columns]
        return find_copies(self.points, [each for each in labels if each.dtype.kind in "iu"])

    @cached_property
    def _ids_ascend(self) -> bool:
        ids = self.columns["ids"]
        return ids.dtype.kind == "i" and bool((ids[1:] > ids[:-1]).all())

    @cached_property
    def _row_by_id(self) -> dict[int | str, int]:
        return dict(zip(id_keys(self.columns["ids"]), range(len(self)), strict=True))


class Store(Generic[Learned]):
    """A snapshot of a model's rows, which are numbered from 0 as a fresh fit would number them.

    A change must not copy all the rows. So the rows lie in *slots*, which keep their numbers, and a row's own number
    is that of its slot less the ``empty_slots`` before it. The large main segment, ``segments[0]``, holds the first
    slots. A small recent segment holds the ``recent_slots``: new ones, and those whose row has been replaced. When
    about 4 sqrt(n) slots are empty or recent, all rows are copied into one segment again.

    ``learned`` is whatever the model must swap together with its rows, such as the scales that they are stored in.
    """

    learned: Learned
    # In a store that ``among`` made, this gives each row's number in the whole store.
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
        main = Segment(batch.points, columns, metric, choice or IndexChoice())
        self.metric = metric
        self.labels = batch.labels
        self.learned = learned  # type: ignore[assignment]
        self.next_id = _id_after(columns["ids"], next_id)
        self.id_history = IdHistory("ids" not in batch.columns or are_positions(columns["ids"]))
        self.segments = [main]
        self.slot_count = len(main)
        self.empty_slots: IntArray = _NO_SLOTS
        self.recent_slots: IntArray = _NO_SLOTS
        # All snapshots of one model share this lock, which puts its changes in a queue.
        self.change_lock = Lock()
        self._derived: dict[Hashable, Any] = {}
        self._prepared: dict[int, PreparedSearch | None] = {}
        if len(uncoded := main.choice.uncoded_rows):
            # These rows were recent when the model was saved. They must be searched exactly again, to answer alike.
            self.segments = [main, self._segment_of(uncoded)]
            self.recent_slots = uncoded

    def __len__(self) -> int:
        return self.slot_count - len(self.empty_slots)

    def __reduce__(self) -> tuple[object, ...]:
        """Between workers a store travels without its index, whose layout depends on the CPU."""
        whole = self.compact().segments[0]
        batch = Batch(whole.points, dict(whole.columns), self.labels)
        return Store, (batch, self.metric, whole.choice, self.learned, self.next_id)

    # What the store holds

    @property
    def choice(self) -> IndexChoice:
        return self.segments[0].choice

    @property
    def width(self) -> int:
        return int(self.segments[0].points.shape[1])

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.segments[0].points, np.ndarray)

    @property
    def is_compact(self) -> bool:
        return len(self.segments) == 1 and not len(self.empty_slots)

    @property
    def has_groups(self) -> bool:
        return "groups" in self.segments[0].columns

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one row's targets."""
        return self.segments[0].columns["targets"].shape[1:]

    @property
    def points(self) -> Points:
        """All the points. After a change this copies them once, which ``take_points`` does not."""
        return self.compact().segments[0].points

    def column(self, name: str) -> AnyArray:
        """Return a whole column. After a change this copies it once, which ``take`` does not."""
        if self.is_compact:
            return self.segments[0].columns[name]
        return self.cached(("column", name), lambda: self._whole([each.columns[name] for each in self.segments]))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        """Return ``column(name)[rows]``."""
        return self._gather([segment.columns[name] for segment in self.segments], rows)

    def take_points(self, rows: IntArray) -> Points:
        """Return ``points[rows]``."""
        if self.is_sparse:
            return self.points[rows]
        return self._gather([segment.points for segment in self.segments], rows)

    def classes_of(self, rows: IntArray, output: int = 0) -> IntArray:
        """Find each row's position among the classes of one output."""
        return self.labels[output].class_of_code[self._label_codes(rows)[output]]

    def rows_of(self, ids: AnyArray) -> IntArray:
        """Find the row that has each id. An unknown id gets -1."""
        slots = self.segments[0].rows_of(ids)
        for recent in self.segments[1:]:
            places = recent.rows_of(ids)
            slots = np.where(places >= 0, self.recent_slots[places], slots)
        is_unknown = (slots < 0) | _contains(self.empty_slots, slots)
        return np.where(is_unknown, -1, self.rows_in(slots))

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Compute something from this snapshot once. It is forgotten together with the snapshot."""
        if key not in self._derived:
            self._derived.setdefault(key, compute())
        return self._derived[key]

    def conform(self, points: Points) -> Points:
        """Make points sparse or dense, as the stored ones are."""
        is_sparse = not isinstance(points, np.ndarray)
        if is_sparse == self.is_sparse or self.metric.name == "precomputed":
            return points
        return sparse.csr_array(points, dtype=np.float64) if self.is_sparse else points.toarray()

    # Rows and slots

    def rows_in(self, slots: IntArray) -> IntArray:
        """Find the number of the row in each slot. No slot may be empty."""
        return slots - np.searchsorted(self.empty_slots, slots) if len(self.empty_slots) else slots

    def slots_of(self, rows: IntArray) -> IntArray:
        if not len(self.empty_slots):
            return rows
        rows_before = self.cached("rows before", lambda: self.empty_slots - np.arange(len(self.empty_slots)))
        return rows + np.searchsorted(rows_before, rows, side="right")

    def segment_masks(self, allowed: BoolArray | None = None) -> list[BoolArray]:
        """Mark in each segment the rows that are still stored and, if that mask of all rows is given, ``allowed``."""
        by_slot = allowed
        if by_slot is None or len(self.empty_slots):
            by_slot = self._filled_slots()
            if allowed is not None:
                by_slot[by_slot] = allowed
        if len(self.segments) == 1:
            return [by_slot]
        in_main = by_slot.copy()
        in_main[self.recent_slots] = False
        return [in_main[: len(self.segments[0])], by_slot[self.recent_slots]]

    # Searching

    def build_index(self, n_jobs: int | None) -> None:
        """Build now what the first search would build."""
        self.segments[0].built(n_jobs)

    def prepared_search(self, k: int, n_jobs: int | None) -> PreparedSearch | None:
        """Return the search for a few queries' k nearest rows, if one index can answer them as they are."""
        if k not in self._prepared:
            index, copies = self.segments[0].built(n_jobs)
            self._prepared[k] = index.prepared(k) if self.is_compact and copies is None and 0 < k <= len(self) else None
        return self._prepared[k]

    def measured_recall(self, n_jobs: int | None) -> float:
        goal = self._trained_choice(n_jobs).goal
        return goal.measured if goal else 1.0

    def export_choice(self) -> dict[str, Any]:
        """Export the choice of index for these rows as one batch, such that a new store answers as this one does."""
        choice = self._trained_choice(None)
        if not self.is_compact:
            choice = choice.for_rows(self._rows_in_main(), len(self.empty_slots))
        return choice.export()

    def largest_wave(self, entries: int, queries: Points | None) -> int:
        """Decide how many queries to answer at once, if each finds about so many neighbours."""
        largest = ENTRIES_PER_WAVE // entries
        if queries is None or not (isinstance(queries, np.ndarray) or self.is_sparse):
            main = self.segments[0]
            largest = min(largest, _CELLS_PER_WAVE // (main.points.size // len(main) + 1))
        return largest + 1

    def reduce(self, reduction: "Reduction[Value]", n_jobs: int | None) -> Value:
        """Answer a question about all the rows. A store whose rows lie on other machines overrides this."""
        return reduction.over(self, n_jobs)

    def filtering_pays(self, allowed: int, queries: int, n_jobs: int | None) -> bool:
        """Decide whether a search should take a mask of the allowed rows, rather than ask a store of only those."""
        if queries <= QUERIES_PER_PASS and not self.is_sparse:
            # So few queries score the allowed rows in less time than it takes to copy them.
            return True
        return not self._gathering_pays(allowed, queries, n_jobs)

    def _gathering_pays(self, allowed: int, queries: int, n_jobs: int | None) -> bool:
        """Decide whether so many queries are answered sooner from a copy of the allowed rows than through a filter."""
        if not allowed or self.metric.name == "precomputed":
            return False
        return self._trained_choice(n_jobs).gathering_pays(self.segments[0].points, allowed, queries)

    # New snapshots

    def added(self, batch: Batch, n_jobs: int | None = None) -> Self:
        """Return a snapshot with more rows. A row whose id is stored already takes the old row's place."""
        points, columns = self.conform(batch.points), _with_ids(batch, self.next_id)
        slots, labels = np.arange(self.slot_count, self.slot_count + points.shape[0]), batch.labels
        new_rows = len(slots)
        rows = self.rows_of(columns["ids"]) if "ids" in batch.columns else _NO_SLOTS
        is_stored = rows >= 0
        if is_stored.any():
            new_rows -= int(is_stored.sum())
            slots[~is_stored] = np.arange(self.slot_count, self.slot_count + new_rows)
            slots[is_stored] = self.slots_of(rows[is_stored])
            if labels:
                labels = tuple(map(Labels.without_rows, labels, self._label_codes(rows[is_stored])))
        recent, recent_slots = self._recent_with(points, columns, slots)
        changed = self.replace(
            segments=[self.segments[0], recent],
            recent_slots=recent_slots,
            slot_count=self.slot_count + new_rows,
            labels=labels,
            next_id=_id_after(columns["ids"], self.next_id),
        )
        return changed._after_change(n_jobs)

    def removed(self, rows: IntArray, n_jobs: int | None = None) -> Self:
        """Return a snapshot without these distinct rows."""
        empty_slots = np.sort(np.concatenate([self.empty_slots, self.slots_of(rows)]), kind="stable")
        labels = self._counted(Labels.without_rows, rows)
        return self.replace(empty_slots=empty_slots, labels=labels)._after_change(n_jobs)

    def among(self, rows: IntArray, queries: int, n_jobs: int | None = None) -> Self:
        """Return a snapshot of only these ascending rows, to answer about so many queries. It keeps all the classes."""
        narrowed = self.replace(origins=rows, labels=self._counted(Labels.of_rows, rows))
        if self._gathering_pays(len(rows), queries, n_jobs):
            return narrowed._holding(self._segment_of(rows))
        is_empty = np.ones(self.slot_count, dtype=bool)
        is_empty[self.slots_of(rows)] = False
        return narrowed.replace(empty_slots=np.flatnonzero(is_empty))

    def with_columns(self, **columns: AnyArray) -> Self:
        """Return the same rows with these columns added or replaced. The index is built anew."""
        segments = []
        for segment, rows in zip(self.segments, self._rows_by_segment(), strict=True):
            own = {name: values if rows is None else values[rows] for name, values in columns.items()}
            segments.append(Segment(segment.points, {**segment.columns, **own}, self.metric, segment.choice))
        return self.replace(segments=segments)

    def revalued(self, values: Callable[[Mapping[str, AnyArray]], Mapping[str, AnyArray]], n_jobs: int | None) -> Self:
        """Return the same rows and indexes with other targets or weights, which ``values`` makes from each segment."""
        return self.replace(segments=[each.revalued(values(each.columns), n_jobs) for each in self.segments])

    def with_choice(self, choice: IndexChoice) -> Self:
        """Return the same rows under another index."""
        whole = self.compact().segments[0]
        return self._holding(Segment(whole.points, whole.columns, self.metric, choice))

    def compact(self) -> Self:
        """Return the same rows as one segment."""
        return self if self.is_compact else self.cached("compact", self._compacted)

    def succeeding(self, previous: "Store[Any]") -> Self:
        """Return this store, which was built anew from another's rows, as the next snapshot of the same model."""
        return self.replace(next_id=previous.next_id, id_history=previous.id_history, change_lock=previous.change_lock)

    def replace(self, **attributes: object) -> Self:
        """Return a snapshot that differs in these attributes, such as ``learned``."""
        store = object.__new__(type(self))
        vars(store).update(vars(self), **attributes, _derived={}, _prepared={})
        return store

    def _after_change(self, n_jobs: int | None) -> Self:
        """Compact the store if that is due. An approximate index is then renewed at once, so no query waits for it."""
        store = self
        if not self.id_history.has_changed:
            store = self.replace(id_history=self.id_history._replace(has_changed=True))
        tolerated = min(len(store) // 16, 4 * math.isqrt(len(store)))
        if max(len(store.empty_slots), len(store.recent_slots)) <= tolerated:
            return store
        store = store.compact()
        if store.choice.goal:
            store = store.with_choice(store.choice.with_training_advanced(store.points, store.metric, n_jobs))
            store.build_index(n_jobs)
        return store

    def _compacted(self) -> Self:
        points = self._whole([segment.points for segment in self.segments])
        columns = {name: self.column(name) for name in self.segments[0].columns}
        choice = self.choice
        if choice.goal:
            changes = len(self.empty_slots) + len(self.recent_slots)
            choice = choice.for_rows(self._rows_in_main(), changes)
        return self._holding(Segment(points, columns, self.metric, choice))

    def _holding(self, segment: Segment) -> Self:
        return self.replace(segments=[segment], slot_count=len(segment), empty_slots=_NO_SLOTS, recent_slots=_NO_SLOTS)

    def _segment_of(self, rows: IntArray) -> Segment:
        """Copy some rows into a segment that is searched exactly."""
        columns = {name: self.take(name, rows) for name in self.segments[0].columns}
        return Segment(self.take_points(rows), columns, self.metric, self.choice.exact)

    def _recent_with(
        self, points: Points, columns: Mapping[str, AnyArray], slots: IntArray
    ) -> tuple[Segment, IntArray]:
        """Join rows to the recent segment. It is kept in the order of the slots, since that order breaks ties."""
        for recent in self.segments[1:]:
            points = _joined(recent.points, points)
            columns = {name: _joined(values, columns[name]) for name, values in recent.columns.items()}
            slots = np.concatenate([self.recent_slots, slots])
        if not (slots[1:] > slots[:-1]).all():
            # Where a slot occurs twice, its later row is kept.
            slots, from_end = np.unique(slots[::-1], return_index=True)
            kept = points.shape[0] - 1 - from_end
            points = points[kept]
            columns = {name: values[kept] for name, values in columns.items()}
        return Segment(points, columns, self.metric, self.choice.for_recent_rows), slots

    def _trained_choice(self, n_jobs: int | None) -> IndexChoice:
        if self.choice.goal:
            self.build_index(n_jobs)
        return self.choice

    def _filled_slots(self) -> BoolArray:
        is_filled = np.ones(self.slot_count, dtype=bool)
        is_filled[self.empty_slots] = False
        return is_filled

    def _rows_by_segment(self) -> list[IntArray | None]:
        """Give the row for each place in each segment, or ``None`` if places are rows. An empty slot gets any row."""
        if self.is_compact:
            return [None]
        slots = [np.arange(len(self.segments[0])), self.recent_slots][: len(self.segments)]
        return [np.minimum(self.rows_in(each), len(self) - 1) for each in slots]

    def _rows_in_main(self) -> IntArray:
        """Find where each row lies in the main segment. A row of the recent segment gets -1."""
        places = np.arange(self.slot_count)
        places[self.recent_slots] = -1
        return places[self._filled_slots()]

    def _label_codes(self, rows: IntArray) -> IntArray:
        return self.take("targets", rows).reshape(len(rows), len(self.labels)).T

    def _counted(self, count: Callable[[Labels, IntArray], Labels], rows: IntArray) -> tuple[Labels, ...]:
        return tuple(map(count, self.labels, self._label_codes(rows))) if self.labels else ()

    def _whole(self, arrays: list[Points]) -> Points:
        """Put the values of all rows in order, given an array for each segment."""
        if len(arrays) == 1:
            return arrays[0][self._filled_slots()]
        main, recent = arrays
        places = self._rows_in_main()
        is_recent = places < 0
        kept = np.flatnonzero(~_contains(self.empty_slots, self.recent_slots))
        if sparse.issparse(main):
            places[is_recent] = main.shape[0] + kept
            return _joined(main, recent)[places]
        values = main.take(places, axis=0).astype(_common_dtype(main, recent), copy=False)
        values[is_recent] = recent[kept]
        return values

    def _gather(self, arrays: list[AnyArray], rows: IntArray) -> AnyArray:
        """Pick the values of some rows, given a dense array for each segment."""
        slots = self.slots_of(rows)
        if len(arrays) == 1:
            return arrays[0][slots]
        main, recent = arrays
        places = np.searchsorted(self.recent_slots, slots)
        is_recent = self.recent_slots.take(places, mode="clip") == slots
        values = main[np.where(is_recent, 0, slots)].astype(_common_dtype(main, recent), copy=False)
        values[is_recent] = recent[places[is_recent]]
        return values


class Reduction(Protocol[Value]):
    """A question that each part of the rows can answer alone, and whose answers can be merged."""

    # This is true if the order of merging cannot change the result.
    commutes: ClassVar[bool]

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Value:
        """Answer from a store whose rows are numbered from ``first`` among all the rows."""

    def merged(self, parts: list[Value]) -> Value:
        """Combine the answers of the parts into the answer from all their rows."""


def id_keys(ids: AnyArray) -> list[Any]:
    """List the values by which ids are compared. A UUID is the same id as its text."""
    if ids.dtype.kind != "O":
        return ids.tolist()
    return [str(each) if type(each) is uuid.UUID else each for each in ids.tolist()]


def are_positions(ids: AnyArray) -> bool:
    return ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids)))


def _with_ids(batch: Batch, next_id: int) -> dict[str, AnyArray]:
    if "ids" in batch.columns:
        return batch.columns
    return batch.columns | {"ids": np.arange(next_id, next_id + batch.points.shape[0])}


def _id_after(ids: AnyArray, floor: int) -> int:
    """Find the next default id. It never goes back, so a removed row's id is not given out again."""
    if ids.dtype.kind == "O":
        return max([floor, *(each + 1 for each in ids if isinstance(each, int))])
    return max(floor, int(ids.max(initial=-1)) + 1) if ids.dtype.kind == "i" else floor


def _contains(ascending: IntArray, values: IntArray) -> BoolArray:
    """Mark the values that occur in a sorted array."""
    if not len(ascending):
        return np.zeros(values.shape, dtype=bool)
    return ascending.take(np.searchsorted(ascending, values), mode="clip") == values


def _common_dtype(first: AnyArray, second: AnyArray) -> np.dtype[Any]:
    """Find a dtype that holds both arrays unchanged. NumPy's own choice would turn numbers into text."""
    kinds = {first.dtype.kind, second.dtype.kind}
    return np.result_type(first, second) if len(kinds) == 1 or kinds <= set("biuf") else np.dtype(object)


def _joined(first: Points, second: Points) -> Points:
    if sparse.issparse(first):
        return sparse.vstack([first, second])
    return np.concatenate([first, second], dtype=_common_dtype(first, second))
