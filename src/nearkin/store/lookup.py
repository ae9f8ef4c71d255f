"""Put queries to a store, in waves that bound the memory in use.

The file follows a query downwards: `Lookup` cuts the queries into waves, `_Wave` searches the store's segments, and
`reduce_in_range` asks again at another scale if the answer has left the range of float64.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._compiled.distance import count_out_of_range
from nearkin.search.index import FARTHEST_DISTANCE, Index
from nearkin.search.metric import Metric, read_only
from nearkin.search.neighborhoods import (
    EVERY_ROW,
    NO_FILTER,
    Allowance,
    Neighborhoods,
    Request,
    RowFilter,
    TooCrowded,
    assemble,
    filled,
    merge,
    ranges,
    starts_of,
    times_power_of_two,
)
from nearkin.store.snapshot import ENTRIES_PER_WAVE, Reduction, Segment, Store
from nearkin.store.voters import CopyLists, Voters, merge_voters, pooled, rest_is_disjoint, with_disjoint_rows

Value = TypeVar("Value")

# Between this bound and its inverse, weights leave room for the sums and products that a vote takes.
HEAVIEST = 2.0**400
# A distance grows with this power of the points' scale. The other metrics are bounded, or are the user's own.
_DEGREES = {"minkowski": 1, "mahalanobis": 1, "nan_euclidean": 1, "sqeuclidean": 2}
# Each try multiplies the points, or the weights, by two to this power or by its inverse.
_POINT_STEP = 256
_WEIGHT_STEP = 544
_MOST_TRIES = 6
_NO_VALUES = np.empty(0)


@dataclass(eq=False, slots=True)
class Lookup:
    """Queries for a store's ``k`` nearest rows, or for those within ``radius``, or both.

    Query q never finds the stored row ``left_out[q]`` or that row's group, and -1 leaves out nothing. If ``queries`` is
    None, those rows' own points are the queries. ``groups`` overrules the group that each query skips. If ``allowed``
    is given, only the rows that it marks are found.
    """

    store: Store
    queries: Points | None
    k: int | None = None
    radius: float | FloatArray = math.inf
    ties: bool = False
    n_jobs: int | None = None
    left_out: IntArray | None = None
    groups: IntArray | None = None
    allowed: BoolArray | None = None

    @classmethod
    def of_stored(cls, store: Store, n_jobs: int | None, rows: IntArray | None = None) -> Self:
        """Ask for stored rows, by default all of them, each among the others."""
        return cls(store, None, n_jobs=n_jobs, left_out=np.arange(len(store)) if rows is None else rows)

    def __len__(self) -> int:
        return len(np.asarray(self.left_out)) if self.queries is None else self.queries.shape[0]

    def among(self, rows: IntArray) -> Self:
        """Put the same queries to a store of only these ascending rows."""
        narrowed = replace(self, store=self.store.among(rows, len(self), self.n_jobs))
        if self.left_out is None:
            return narrowed
        # The extra last element stays -1, so a query that leaves out nothing (row -1) still leaves out nothing.
        places = np.full(len(self.store) + 1, -1)
        places[rows] = np.arange(len(rows))
        groups = self.skipped() if self.store.has_groups else None
        return replace(narrowed, queries=self.points(), left_out=places[self.left_out], groups=groups)

    def restricted(self, allowed: BoolArray) -> Self:
        """Let the queries find only the marked rows, in whichever way is quicker. It serves searches, but not votes."""
        if self.store.filtering_pays(int(np.count_nonzero(allowed)), len(self), self.n_jobs):
            return replace(self, allowed=allowed)
        return self.among(np.flatnonzero(allowed))

    def part(self, queries: slice | IntArray) -> Self:
        """Keep some of the queries."""
        count = len(self)
        if isinstance(queries, slice) and queries.indices(count) == (0, count, 1):
            return self
        by_query = {name: getattr(self, name) for name in ("queries", "radius", "left_out", "groups")}
        return replace(self, **{name: each[queries] for name, each in by_query.items() if np.shape(each)})

    def points(self) -> Points:
        """Return the queries, dense or sparse as the stored rows are."""
        if self.queries is not None:
            return self.store.conform(self.queries)
        return self.store.take_points(np.asarray(self.left_out))

    def skipped(self) -> IntArray:
        """Return the group that each query skips, or an empty array if none skips any."""
        if self.groups is not None:
            return self.groups
        if self.left_out is None:
            return NO_FILTER.skipped
        if not self.store.has_groups:
            return self.left_out
        return np.where(self.left_out >= 0, self.store.take("groups", np.maximum(self.left_out, 0)), -1)

    def nearest(self, k: int) -> Neighborhoods:
        """Find the k nearest rows of all the queries. A distance beyond float64 is given as infinity or zero."""
        return replace(self, k=k).all(saturate=True)

    def all(self, *, saturate: bool = False) -> Neighborhoods:
        """Find the neighbourhoods of all the queries at once."""
        return assemble(list(self.rows(saturate=saturate)), len(self))

    def rows(self, most_queries: int = EVERY_ROW, *, saturate: bool = False) -> Iterator[tuple[slice, Neighborhoods]]:
        """Yield the neighbourhoods of one slice of the queries after another.

        A distance beyond the range of float64 is refused or, with ``saturate``, given as infinity or zero.
        """
        for span, found, exponent in self._waves(most_queries, with_votes=False):
            yield span, replace(found, exponent=exponent).unscaled(saturate=saturate) if exponent else found

    def voters(self, most_queries: int = EVERY_ROW, *, scaled: bool = False) -> Iterator[tuple[slice, Voters]]:
        """As ``rows``, but with the neighbours' targets and relative weights. Rows beyond the k-th may be listed.

        With ``scaled``, the distances may have an ``exponent``, and none is refused.
        """
        for span, voters, exponent in self._waves(most_queries, with_votes=True):
            if exponent:
                found = replace(voters.found, exponent=exponent)
                voters = voters._replace(found=found if scaled else found.unscaled())
            yield span, voters

    def _waves(self, most_queries: int, *, with_votes: bool) -> Iterator[tuple[slice, Any, int]]:
        """Yield each wave's answer, with the power of two by which its distances are multiplied.

        A wave that meets too many neighbours is cut to an eighth. The waves then double again while they are light.
        """
        count = len(self)
        largest = max(1, min(most_queries, self.store.largest_wave(self.k or 16, self.queries)))
        first, size = 0, largest
        while first < count:
            span = slice(first, min(first + size, count))
            ask = partial(self.part(span)._wave_at, with_votes)
            try:
                answer, scale = reduce_in_range(self.store, ask, _magnitudes, self.n_jobs)
            except TooCrowded:
                size = max(1, (span.stop - first) // 8)
                continue
            yield span, answer, scale.distances
            first = span.stop
            if answer.entries < ENTRIES_PER_WAVE:
                size = min(largest, 2 * size)

    def _wave_at(self, with_votes: bool, scale: "Rescaling") -> "_Wave":
        request = self._request(len(self), self.k or EVERY_ROW)
        request.radii = times_power_of_two(request.radii, scale.distances)
        return _Wave(scale.of_points(self.points()), request, with_votes)

    def _request(self, count: int, k: int) -> Request:
        # A single query cannot be cut into smaller waves, so it may find any number of rows.
        allowance = Allowance(4 * ENTRIES_PER_WAVE if count > 1 else math.inf)
        row_filter, skipped = NO_FILTER, self.skipped()
        if self.allowed is not None or len(skipped):
            row_filter = RowFilter(NO_FILTER.allowed if self.allowed is None else self.allowed, skipped=skipped)
        return Request(filled(count, self.radius), k, self.ties, allowance, row_filter)


@dataclass(eq=False, slots=True)
class _Wave:
    """The reduction that answers a request: with `Voters` if ``with_votes``, and otherwise with `Neighborhoods`."""

    queries: Points
    request: Request
    with_votes: bool
    commutes: ClassVar[bool] = True

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Any:
        request = _own_request(store, first, self.request)
        if not self.with_votes:
            found = _rows(store, self.queries, request, n_jobs)
            return found.with_rows(found.rows + first) if first else found
        voters = _voters(store, self.queries, request, n_jobs)
        return voters._replace(found=voters.found.with_rows(voters.found.rows + first)) if first else voters

    def merged(self, parts: list[Any]) -> Any:
        answer = merge_voters(parts, self.request) if self.with_votes else merge(parts, self.request)
        self.request.allowance.check(answer.entries)
        return answer


class _Prepared(NamedTuple):
    """What a snapshot works out once for all its searches."""

    # This answers requests as they are. It is None unless the store is one segment without copies or empty slots.
    sole_index: Index | None
    has_copies: bool
    # These mark the rows of each segment that are still stored. An empty mask allows all.
    masks: list[BoolArray]


def _prepared(store: Store, n_jobs: int | None) -> _Prepared:
    def prepare() -> _Prepared:
        indexes, copies = zip(*(segment.built(n_jobs) for segment in store.segments), strict=True)
        has_copies = any(each is not None for each in copies)
        masks = [NO_FILTER.allowed if mask.all() else mask for mask in store.segment_masks()]
        return _Prepared(indexes[0] if store.is_compact and not has_copies else None, has_copies, masks)

    return store.cached("prepared search", prepare)


def _rows(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Neighborhoods:
    """Answer a request row by row."""
    index = _prepared(store, n_jobs).sole_index
    if index is not None and not (len(request.filter.skipped) and store.has_groups):
        return index.search(queries, request, n_jobs)
    found, copies = _search_segments(store, queries, request, n_jobs)
    if copies is None:
        return found
    # One row more than k is enough for a query that leaves its own row out.
    taken = copies.counts if request.ties else np.minimum(copies.counts, request.k + 1)
    request.allowance.spend(int(taken.sum()))
    rows = copies.members[ranges(copies.starts[copies.of_entry], taken)]
    found = Neighborhoods(starts_of(taken)[found.starts], rows, np.repeat(found.distances, taken))
    return (found if store.has_groups else found.passing(request.filter)).cut(request)


def _voters(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Voters:
    """Answer a request with voters, each of which may stand for many tied rows."""
    own_rows = _own_rows(store, request)
    if rest_is_disjoint(store, queries, request):
        nearer = replace(request, radii=np.full(len(request.radii), np.nextafter(1, 0)))
        return with_disjoint_rows(store, _voters(store, queries, nearer, n_jobs), request, own_rows)
    if not _prepared(store, n_jobs).has_copies or (request.k < EVERY_ROW and not request.ties):
        return Voters.of_rows(store, _rows(store, queries, request, n_jobs))
    found, copies = _search_segments(store, queries, request, n_jobs)
    assert copies is not None
    return pooled(store, found, copies, own_rows)


def _search_segments(
    store: Store, queries: Points, request: Request, n_jobs: int | None
) -> tuple[Neighborhoods, CopyLists | None]:
    """Find enough entries to answer the request. If one entry may stand for many copies, these are listed too."""
    filters = _segment_filters(store, request.filter, n_jobs)
    parts = [
        segment.search(queries, request.with_filter(row_filter), n_jobs)
        for segment, row_filter in zip(store.segments, filters, strict=True)
    ]
    if not _prepared(store, n_jobs).has_copies:
        parts[1:] = [recent.with_rows(store.recent_slots[recent.rows]) for recent in parts[1:]]
        found = merge(parts, request)
        return found.with_rows(store.rows_in(found.rows)), None
    # A point is named by its first row, whose slot may now hold a recent row. So slots would not tell entries apart.
    parts[1:] = [recent.with_rows(recent.rows + len(store.segments[0])) for recent in parts[1:]]
    found = merge(parts, replace(request, ties=True))
    copies = _copy_lists(store, found.rows, filters)
    # A query's own row may still be among the copies, so such a query needs one row more.
    k = request.k if _own_rows(store, request) is None else request.k + 1
    needed = _up_to_kth_row(found, copies.counts, k)
    return found.where(needed), copies._replace(of_entry=copies.of_entry[needed])


def _segment_filters(store: Store, row_filter: RowFilter, n_jobs: int | None) -> list[RowFilter]:
    """Turn a filter on the store's rows into one for each segment, which also refuses removed and replaced rows."""
    allowed, _, skipped = row_filter
    masks = store.segment_masks(allowed) if len(allowed) else _prepared(store, n_jobs).masks
    if not len(skipped):
        return [RowFilter(mask) for mask in masks]
    if store.has_groups:
        groups = [segment.columns["groups"] for segment in store.segments]
    else:
        # Without groups, each slot is a group of its own.
        groups = [NO_FILTER.groups, store.recent_slots]
        skipped = np.where(skipped >= 0, store.slots_of(skipped), -1)
    return [RowFilter(mask, its_groups, skipped) for mask, its_groups in zip(masks, groups, strict=False)]


def _copy_lists(store: Store, entries: IntArray, filters: list[RowFilter]) -> CopyLists:
    """List the rows behind some entries, which number the rows of the main segment and then those of the recent one."""
    of_entry = np.empty(len(entries), dtype=np.int64)
    sizes: list[IntArray] = []
    members = []
    first = 0
    for segment, row_filter in zip(store.segments, filters, strict=True):
        is_inside = (entries >= first) & (entries < first + len(segment))
        rows, copies = entries[is_inside] - first, segment.built()[1]
        if copies is None:
            lists, starts = np.arange(len(rows)), np.arange(len(rows) + 1)
        else:
            lists, starts, rows = copies.lists_for(rows, row_filter.allowed)  # type: ignore[assignment]
        of_entry[is_inside] = lists + sum(map(len, sizes))
        sizes.append(np.diff(starts))
        members.append(store.rows_in(store.recent_slots[rows] if first else rows))
        first += len(segment)
    return CopyLists(of_entry, starts_of(np.concatenate(sizes)), np.concatenate(members))


def _up_to_kth_row(found: Neighborhoods, counts: IntArray, k: int) -> BoolArray:
    """Mark the entries that are no farther than their query's k-th row, when each stands for ``counts`` rows."""
    rows_before = starts_of(counts)
    kth = np.searchsorted(rows_before, rows_before[found.starts[:-1]] + k)
    kth = np.minimum(kth, found.starts[1:]) - 1
    return found.distances <= found.distances[np.repeat(kth, found.sizes)]


def _own_rows(store: Store, request: Request) -> IntArray | None:
    """Return the row that each query leaves out, which must be taken from among its copies after the search.

    With groups there is none to take out: copies share a group, so the search has skipped them all.
    """
    return None if store.has_groups or not len(request.filter.skipped) else request.filter.skipped


def _own_request(store: Store, first: int, request: Request) -> Request:
    """Copy a request for a store that may be one of several, and holds the rows from ``first`` on.

    The copy has its own allowance. Its skipped rows are numbered as in this store, and are -1 if they lie elsewhere.
    """
    request = Request(request.radii, request.k, request.ties, Allowance(request.allowance.left), request.filter)
    if not len(request.filter.skipped) or store.has_groups:
        return request
    own = request.filter.skipped - first
    return request.with_filter(request.filter._replace(skipped=np.where((own >= 0) & (own < len(store)), own, -1)))


# Distances and weights may leave the range of float64. The question is then put to a rescaled store. Multiplying by a
# power of two rounds nothing, and changes neither the order of the rows nor their shares of a vote.


class Magnitudes(NamedTuple):
    """The numbers in an answer that must be in range. The ``sums`` need only be finite."""

    distances: FloatArray = _NO_VALUES
    weights: FloatArray = _NO_VALUES
    sums: FloatArray = _NO_VALUES


class Rescaling(NamedTuple):
    """The powers of two by which the points, their distances and the row weights are multiplied."""

    points: int = 0
    distances: int = 0
    weights: int = 0

    def of_points(self, points: Points) -> Points:
        if not self.points:
            return points
        scaled = points.astype(np.float64)
        cells = scaled.data if sparse.issparse(scaled) else scaled
        cells[...] = _scaled_exactly(cells, self.points, "distances")
        return scaled

    def of_store(self, store: Store) -> Store:
        def of_segment(segment: Segment) -> Segment:
            columns = dict(segment.columns)
            if self.weights:
                columns["weights"] = _scaled_exactly(columns["weights"], self.weights, "sums of weights")
            return Segment(self.of_points(segment.points), columns, store.metric, store.choice.exact)

        return store.cached(self, lambda: store.replace(segments=list(map(of_segment, store.segments))))

    def of_reduction(self, reduction: Reduction[Value]) -> Reduction[Value]:
        """Put the same question to the rescaled rows, wherever they lie. Its queries must be rescaled already."""
        return _Rescaled(reduction, self) if any(self) else reduction

    def towards_range(self, found: Magnitudes, metric: Metric) -> "Rescaling":
        """Choose the scale to try next, which is this one if what it found is in range."""
        distances, weights, sums = found
        degree = 0 if metric.options else _DEGREES.get(metric.name, 0)
        if degree and not is_in_range(distances, FARTHEST_DISTANCE):
            too_far = ((distances > FARTHEST_DISTANCE) & (distances < np.inf)).any()
            too_near = ((distances > 0) & (distances < np.finfo(float).smallest_normal)).any()
            if too_far or too_near:
                step = -_POINT_STEP if too_far else _POINT_STEP
                return self._replace(points=self.points + step, distances=self.distances + degree * step)
        if is_in_range(weights, HEAVIEST) and is_in_range(sums, FARTHEST_DISTANCE):
            return self
        if not (np.isfinite(weights).all() and np.isfinite(sums).all()):
            return self._replace(weights=self.weights - _WEIGHT_STEP)
        is_light = self.weights >= 0 and 0 < weights.max(initial=0) < 1 / HEAVIEST
        return self._replace(weights=self.weights + _WEIGHT_STEP) if is_light else self


def reduce_in_range(
    store: Store,
    ask: Callable[[Rescaling], Reduction[Value]],
    measure: Callable[[Value], Magnitudes],
    n_jobs: int | None,
) -> tuple[Value, Rescaling]:
    """Return an answer that is in range, and the scale that it is in. ``ask`` puts the question at a given scale."""
    scale = Rescaling()
    for _ in range(_MOST_TRIES):
        with np.errstate(over="ignore", invalid="ignore"):
            answer = store.reduce(scale.of_reduction(ask(scale)), n_jobs)
        following = scale.towards_range(measure(answer), store.metric)
        if following == scale:
            return answer, scale
        culprit = "distances" if following.points != scale.points else "sums of weights"
        scale = following
    raise _out_of_range(culprit)


def is_in_range(values: AnyArray, bound: float) -> bool:
    """Tell whether every float64 value is zero, or between 1 / bound and bound in size."""
    return not (values.size and count_out_of_range(read_only(values.reshape(-1)), bound))


@dataclass(frozen=True)
class _Rescaled(Generic[Value]):
    reduction: Reduction[Value]
    scale: Rescaling
    commutes: ClassVar[bool] = False

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Value:
        return self.reduction.over(self.scale.of_store(store), n_jobs, first)

    def merged(self, parts: list[Value]) -> Value:
        return self.reduction.merged(parts)


def _magnitudes(answer: Neighborhoods | Voters) -> Magnitudes:
    if isinstance(answer, Neighborhoods):
        return Magnitudes(answer.distances)
    if answer.targets.dtype.kind == "f":
        return Magnitudes(answer.found.distances, answer.weights, answer.targets)
    return Magnitudes(answer.found.distances, answer.weights)


@np.errstate(over="ignore", under="ignore")
def _scaled_exactly(values: FloatArray, exponent: int, culprit: str) -> FloatArray:
    scaled = np.ldexp(values, exponent)
    if not np.array_equal(np.ldexp(scaled, -exponent), values, equal_nan=True):
        raise _out_of_range(culprit)
    return scaled


def _out_of_range(culprit: str) -> ValueError:
    source = "X, the queries or the metric's weights" if culprit == "distances" else "sample_weight or y"
    return ValueError(
        f"Some {culprit} lie beyond the range of float64, and no scale brings them all within it. "
        f"Look for values such as 1e300 or 1e-300 in {source}."
    )
