"""The rows of a lazy model, as immutable snapshots that are cheap to change."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, IntArray, Points
from nearkin.search.metric import Metric
from nearkin.store.segment import Segment, common_dtype, contains

Value = TypeVar("Value")

_NONE = np.empty(0, dtype=np.int64)


class Store:
    """Points with named per-row columns. Rows are numbered 0..n-1 from oldest to newest, as a fresh fit would.

    ``"ids"`` is always a column. ``"weights"`` and ``"targets"`` are known to the search: integer targets are labels.
    ``facts`` is whatever else the owner must swap together with the rows.

    Behind the numbering lie *slots*: a large settled segment, a small recent one, and a list of removed slots. A change
    copies only the last two. When either passes about 4 sqrt(n) rows, all is rebuilt as one segment.
    """

    def __init__(
        self,
        points: Points,
        columns: Mapping[str, AnyArray],
        metric: Metric,
        algorithm: str = "auto",
        facts: Any = None,
        next_id: int = 0,
    ) -> None:
        columns = {**columns, "ids": columns["ids"] if "ids" in columns else np.arange(points.shape[0])}
        self.metric, self.algorithm, self.facts = metric, algorithm, facts
        self.next_id = _id_after(columns["ids"], next_id)
        self.segments = [Segment(points, columns, metric, algorithm)]
        self.dead: IntArray = _NONE
        # Shared by all snapshots of one model, to put its changes in a queue.
        self.change_lock = threading.RLock()
        self._derived: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return sum(map(len, self.segments)) - len(self.dead)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles hold no removed rows, and no index, whose layout depends on the CPU."""
        whole = self.compact().segments[0]
        return Store, (whole.points, dict(whole.columns), self.metric, self.algorithm, self.facts, self.next_id)

    @property
    def width(self) -> int:
        return int(self.segments[0].points.shape[1])

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.segments[0].points))

    @property
    def points(self) -> Points:
        """All points. After a change this copies them once; ``take_points`` does not."""
        return self.compact().segments[0].points

    def column(self, name: str) -> AnyArray:
        """A whole column. After a change this copies it once; ``take`` does not."""
        if self._is_whole:
            return self.segments[0].columns[name]
        return self.cached(("column", name), lambda: self.take(name, np.arange(len(self))))

    def take(self, name: str, rows: IntArray) -> AnyArray:
        """``column(name)[rows]``"""
        return self._gather([segment.columns[name] for segment in self.segments], rows)

    def take_points(self, rows: IntArray) -> Points:
        """``points[rows]``"""
        return self.points[rows] if self.is_sparse else self._gather([each.points for each in self.segments], rows)

    def weight_by_label(self, output: int, labels: int) -> AnyArray:
        """The summed weight of the rows with each label in one column of the targets."""
        return np.bincount(self.column("targets")[:, output], self.column("weights"), labels)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Something derived from this snapshot, computed once and forgotten with it."""
        if key not in self._derived:
            self._derived.setdefault(key, compute())
        return self._derived[key]

    def conform(self, points: Points) -> Points:
        """Points made sparse or dense to match those stored."""
        if self.metric.name == "precomputed" or sparse.issparse(points) == self.is_sparse:
            return points
        return sparse.csr_array(points, dtype=np.float64) if self.is_sparse else points.toarray()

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

    def added(self, points: Points, columns: Mapping[str, AnyArray], facts: Any = None) -> "Store":
        """A snapshot with more rows, which the caller has checked and gives up."""
        points = self.conform(points)
        ids = columns["ids"] if "ids" in columns else self.next_id + np.arange(points.shape[0])
        columns = {**columns, "ids": ids}
        if len(self.segments) > 1:
            recent = self.segments[1].followed_by(points, columns)
        else:
            recent = Segment(points, columns, self.metric, "auto")
        return self._successor([self.segments[0], recent], self.dead, facts, _id_after(ids, self.next_id))._tidied()

    def removed(self, rows: IntArray, facts: Any = None) -> "Store":
        """A snapshot without these distinct rows."""
        dead = np.sort(np.concatenate([self.dead, self._slots_of(rows)]), kind="stable")
        return self._successor(self.segments, dead, facts, self.next_id)._tidied()

    def with_facts(self, facts: Any) -> "Store":
        return self._successor(self.segments, self.dead, facts, self.next_id)

    def compact(self) -> "Store":
        """The same rows as one segment."""
        return self if self._is_whole else self.cached("compact", self._compacted)

    @property
    def _is_whole(self) -> bool:
        return len(self.segments) == 1 and not len(self.dead)

    def _compacted(self) -> "Store":
        whole = self.segments[0]
        for recent in self.segments[1:]:
            whole = whole.followed_by(recent.points, recent.columns)
        if len(self.dead):
            whole = whole.only(np.delete(np.arange(len(whole)), self.dead))
        return self._successor([whole], _NONE, None, self.next_id)

    def _tidied(self) -> "Store":
        allowed = min(len(self) // 16, 4 * math.isqrt(len(self)))
        return self.compact() if max(len(self.dead), sum(map(len, self.segments[1:]))) > allowed else self

    def _successor(self, segments: list[Segment], dead: IntArray, facts: Any, next_id: int) -> "Store":
        store = object.__new__(Store)
        store.__dict__.update(self.__dict__, segments=segments, dead=dead, next_id=next_id, _derived={})
        store.facts = self.facts if facts is None else facts
        return store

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


def _id_after(ids: AnyArray, floor: int) -> int:
    """The next default id. It never goes back, so a removed row's id is not given out again."""
    if ids.dtype.kind == "O":
        return max([floor, *(each + 1 for each in ids if isinstance(each, int))])
    return max(floor, int(ids.max(initial=-1)) + 1) if ids.dtype.kind == "i" else floor
