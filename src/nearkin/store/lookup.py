"""Queries for a store, answered in waves that bound the memory in use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin._compiled.distance import count_wild
from nearkin.search.metric import Metric, read_only
from nearkin.search.neighborhoods import (
    EVERY_ROW,
    Allowance,
    Neighborhoods,
    Request,
    RowFilter,
    TooCrowded,
    assemble,
    merge,
    ranges,
    starts_of,
    times_power_of_two,
)
from nearkin.store.snapshot import ENTRIES_PER_WAVE, Reduction, Segment, Store
from nearkin.store.voters import SiteRows, Voters, pooled, rest_is_disjoint, with_disjoint_rows

Value = TypeVar("Value")

# Between these and their inverses there is room for the sums and products that votes make of distances and weights.
_FARTHEST, HEAVIEST = 2.0**900, 2.0**400
# How distances grow with the scale of the points. The other metrics are bounded, or are the user's own.
_DEGREES = {"minkowski": 1, "mahalanobis": 1, "nan_euclidean": 1, "sqeuclidean": 2}
_POINT_STEP, _WEIGHT_STEP, _MOST_STEPS = 256, 544, 6
_NONE = np.empty(0)


class Magnitudes(NamedTuple):
    """The numbers in an answer that must be in range. ``sums`` need only be finite."""

    distances: FloatArray = _NONE
    weights: FloatArray = _NONE
    sums: FloatArray = _NONE


class Rescaling(NamedTuple):
    """The powers of two by which points, their distances, and row weights are multiplied."""

    points: int = 0
    distances: int = 0
    weights: int = 0

    def of_points(self, points: Points) -> Points:
        if not self.points:
            return points
        scaled = points.astype(np.float64)
        cells = scaled.data if sparse.issparse(scaled) else scaled
        cells[...] = _exactly(cells, self.points, "distances")
        return scaled

    def of_store(self, store: Store) -> Store:
        def of_segment(segment: Segment) -> Segment:
            columns = dict(segment.columns)
            if self.weights:
                columns["weights"] = _exactly(columns["weights"], self.weights, "sums of weights")
            return Segment(self.of_points(segment.points), columns, store.metric, store.choice.exact)

        return store.cached(self, lambda: store.replace(segments=list(map(of_segment, store.segments))))

    def of_reduction(self, reduction: Reduction[Value]) -> Reduction[Value]:
        """The same question, put to the rescaled rows wherever they lie. Its queries must be rescaled already."""
        return _Rescaled(reduction, self) if any(self) else reduction

    def towards_range(self, found: Magnitudes, metric: Metric) -> "Rescaling":
        """The next to try, which is this one if what it found is in range."""
        sizes, weights, sums = found
        if not is_tame(sizes, _FARTHEST) and (degree := 0 if metric.options else _DEGREES.get(metric.name, 0)):
            too_far = ((sizes > _FARTHEST) & (sizes < np.inf)).any()
            if too_far or ((sizes > 0) & (sizes < np.finfo(float).smallest_normal)).any():
                step = -_POINT_STEP if too_far else _POINT_STEP
                return self._replace(points=self.points + step, distances=self.distances + degree * step)
        if is_tame(weights, HEAVIEST) and is_tame(sums, _FARTHEST):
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
    """An answer that is in range, and the scale that it is in. ``ask`` puts the question at a given scale."""
    scale = _AS_GIVEN
    for _ in range(_MOST_STEPS):
        with np.errstate(over="ignore", invalid="ignore"):
            answer = store.reduce(scale.of_reduction(ask(scale)), n_jobs)
        if (following := scale.towards_range(measure(answer), store.metric)) == scale:
            return answer, scale
        scale, culprit = following, "distances" if following.points != scale.points else "sums of weights"
    raise _refusal(culprit)


def is_tame(values: AnyArray, bound: float) -> bool:
    """Whether every float64 value is zero, or between 1 / bound and bound in size."""
    return not (values.size and count_wild(read_only(values.reshape(-1)), bound))


_AS_GIVEN = Rescaling()


@dataclass(frozen=True)
class _Rescaled(Generic[Value]):
    reduction: Reduction[Value]
    scale: Rescaling
    commutes: ClassVar[bool] = False

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Value:
        return self.reduction.over(self.scale.of_store(store), n_jobs, first)

    def merged(self, parts: list[Value]) -> Value:
        return self.reduction.merged(parts)


@np.errstate(over="ignore", under="ignore")
def _exactly(values: FloatArray, exponent: int, culprit: str) -> FloatArray:
    scaled = np.ldexp(values, exponent)
    if not np.array_equal(np.ldexp(scaled, -exponent), values, equal_nan=True):
        raise _refusal(culprit)
    return scaled


def _refusal(culprit: str) -> ValueError:
    source = "X, the queries or the metric's weights" if culprit == "distances" else "sample_weight or y"
    return ValueError(
        f"Some {culprit} lie beyond the range of float64, and no scale brings them all within it. "
        f"Look for values such as 1e300 or 1e-300 in {source}."
    )


@dataclass(frozen=True)
class RowSearch:
    """A reduction to the nearest rows. Of the request's filter it takes the skipped groups; the store adds the rest."""

    queries: Points
    request: Request
    commutes: ClassVar[bool] = True

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Neighborhoods:
        found = _rows(store, self.queries, _within(store, first, self.request), n_jobs)
        return found.with_rows(found.rows + first) if first else found

    def merged(self, parts: list[Neighborhoods]) -> Neighborhoods:
        self.request.allowance.check((found := merge(parts, self.request)).entries)
        return found


@dataclass(frozen=True)
class VoterSearch:
    """As ``RowSearch``, with weights and targets. There may be entries beyond the k-th row."""

    queries: Points
    request: Request
    commutes: ClassVar[bool] = True

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Voters:
        voters = _voters(store, self.queries, _within(store, first, self.request), n_jobs)
        return voters._replace(found=voters.found.with_rows(voters.found.rows + first)) if first else voters

    def merged(self, parts: list[Voters]) -> Voters:
        """Each entry is merged under its rank by row, which orders ties as the row would and leads back to its vote."""
        rows = np.concatenate([part.found.rows for part in parts])
        by_row, ranks = np.argsort(rows), np.empty_like(rows)
        ranks[by_row] = np.arange(len(rows))
        pieces = np.split(ranks, np.cumsum([len(part.counts) for part in parts[:-1]]))
        found = merge([part.found.with_rows(piece) for part, piece in zip(parts, pieces, strict=True)], self.request)
        self.request.allowance.check(found.entries)
        entries = by_row[found.rows]
        votes = (np.concatenate(column)[entries] for column in zip(*(part[1:] for part in parts), strict=True))
        return Voters(found.with_rows(rows[entries]), *votes)


def _within(store: Store, first: int, request: Request) -> Request:
    """With an allowance of its own, the rows to skip numbered as in this store, and -1 for those that lie elsewhere."""
    request = Request(request.radii, request.k, request.ties, Allowance(request.allowance.left), request.filter)
    if store.has_groups or not len(request.filter.skipped):
        return request
    own = request.filter.skipped - first
    return replace(request, filter=RowFilter(skipped=np.where((own >= 0) & (own < len(store)), own, -1)))


def _own_rows(store: Store, request: Request) -> IntArray | None:
    """The row that each query skips, where it may stand in a site with others. A site lies within one group."""
    return None if store.has_groups or not len(request.filter.skipped) else request.filter.skipped


def _sites(
    store: Store, queries: Points, request: Request, n_jobs: int | None
) -> tuple[Neighborhoods, SiteRows | None]:
    """Enough entries to answer the request, and the rows behind each if identical rows stand together."""
    if store.is_whole and request.filter.is_open and store.segments[0].built(n_jobs)[1] is None:
        return store.segments[0].search(queries, request, n_jobs), None  # The rest would take a tenth of one query.
    parts, segments = [], list(store.filters(request.filter.skipped))
    for segment, first, row_filter in segments:
        asked = request if row_filter.is_open else replace(request, filter=row_filter)
        part = segment.search(queries, asked, n_jobs)
        parts.append(part.with_rows(part.rows + first) if first else part)
    if all(segment.built()[1] is None for segment in store.segments):
        found = merge(parts, request)
        return found.with_rows(store.rows_in(found.rows)), None
    found = merge(parts, replace(request, ties=True))
    of_entry, members = np.empty(len(found.rows), dtype=np.int64), []
    sizes: list[IntArray] = []
    for segment, first, row_filter in segments:
        inside = (found.rows >= first) & (found.rows < first + len(segment))
        sites, starts, slots = segment.members(found.rows[inside] - first, row_filter.allowed)
        of_entry[inside] = sites + sum(map(len, sizes))
        sizes.append(np.diff(starts))
        members.append(store.rows_in(slots + first))
    behind = SiteRows(of_entry, starts_of(np.concatenate(sizes)), np.concatenate(members))
    needed = _up_to_kth_row(found, behind.counts, request.k + (_own_rows(store, request) is not None))
    return found.where(needed), behind._replace(of_entry=of_entry[needed])


def _rows(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Neighborhoods:
    found, sites = _sites(store, queries, request, n_jobs)
    if sites is None:
        return found
    taken = sites.counts if request.ties else np.minimum(sites.counts, request.k + 1)
    request.allowance.spend(int(taken.sum()))
    rows = sites.members[ranges(sites.starts[sites.of_entry], taken)]
    found = Neighborhoods(starts_of(taken)[found.starts], rows, np.repeat(found.distances, taken))
    return (found if store.has_groups else found.passing(request.filter)).cut(request)


def _voters(store: Store, queries: Points, request: Request, n_jobs: int | None) -> Voters:
    if rest_is_disjoint(store, queries, request):
        nearer = replace(request, radii=np.full(len(request.radii), np.nextafter(1, 0)))
        return with_disjoint_rows(store, _voters(store, queries, nearer, n_jobs), request, _own_rows(store, request))
    has_copies = any(segment.built(n_jobs)[1] is not None for segment in store.segments)
    if not has_copies or (request.k < EVERY_ROW and not request.ties):
        return Voters.of_rows(store, _rows(store, queries, request, n_jobs))
    found, sites = _sites(store, queries, request, n_jobs)
    assert sites is not None
    return pooled(store, found, sites, _own_rows(store, request))


def _up_to_kth_row(found: Neighborhoods, counts: IntArray, k: int) -> BoolArray:
    """Which entries are no farther than their query's k-th row."""
    running = starts_of(counts)
    kth = np.minimum(np.searchsorted(running, running[found.starts[:-1]] + k), found.starts[1:]) - 1
    return found.distances <= found.distances[np.repeat(kth, found.sizes)]


Result = TypeVar("Result", Neighborhoods, Voters)


@dataclass(frozen=True)
class Lookup:
    """A question to put to a store: the ``k`` nearest rows, or those within ``radius``, or both.

    Query q never finds the stored row ``left_out[q]``, nor its group; -1 is no row. ``queries=None`` stands for those
    rows' own points. ``groups`` overrules the group that each query skips.
    """

    store: Store
    queries: Points | None
    k: int | None = None
    radius: float | FloatArray = math.inf
    ties: bool = False
    n_jobs: int | None = None
    left_out: IntArray | None = None
    groups: IntArray | None = None

    @classmethod
    def of_stored(cls, store: Store, n_jobs: int | None, rows: IntArray | None = None) -> Self:
        """Stored rows, by default all, each among the others."""
        return cls(store, None, n_jobs=n_jobs, left_out=np.arange(len(store)) if rows is None else rows)

    def __len__(self) -> int:
        return len(np.asarray(self.left_out)) if self.queries is None else int(self.queries.shape[0])

    def among(self, rows: IntArray) -> Self:
        """The same queries, answered by a store of only these ascending rows."""
        narrowed = replace(self, store=self.store.among(rows, len(self), self.n_jobs))
        if self.left_out is None:
            return narrowed
        places = np.full(len(self.store) + 1, -1)
        places[rows] = np.arange(len(rows))
        groups = self.skipped() if self.store.has_groups else None
        return replace(narrowed, queries=self.points(), left_out=places[self.left_out], groups=groups)

    def part(self, queries: slice | IntArray) -> Self:
        """Some of the queries."""
        if isinstance(queries, slice) and queries.indices(count := len(self)) == (0, count, 1):
            return self
        by_query = {name: getattr(self, name) for name in ("queries", "radius", "left_out", "groups")}
        return replace(self, **{name: each[queries] for name, each in by_query.items() if np.shape(each)})

    def points(self) -> Points:
        """The queries, dense or sparse as the stored rows are."""
        if self.queries is not None:
            return self.store.conform(self.queries)
        return self.store.take_points(np.asarray(self.left_out))

    def skipped(self) -> IntArray:
        """The group that each query skips; empty if none does."""
        if self.groups is not None or self.left_out is None:
            return RowFilter().skipped if self.groups is None else self.groups
        if not self.store.has_groups:
            return self.left_out
        return np.where(self.left_out >= 0, self.store.take("groups", np.maximum(self.left_out, 0)), -1)

    def all(self, *, saturate: bool = False) -> Neighborhoods:
        """The neighbourhoods of all queries at once."""
        return assemble(list(self.rows(saturate=saturate)), len(self))

    def rows(self, most_queries: int = EVERY_ROW, *, saturate: bool = False) -> Iterator[tuple[slice, Neighborhoods]]:
        """The neighbourhoods of one slice of the queries after another.

        A distance beyond the range of float64 is refused or, with ``saturate``, given as infinity or zero.
        """
        for span, found, exponent in self._waves(RowSearch, most_queries):
            yield span, replace(found, exponent=exponent).unscaled(saturate=saturate) if exponent else found

    def voters(self, most_queries: int = EVERY_ROW, *, scaled: bool = False) -> Iterator[tuple[slice, Voters]]:
        """As ``rows``, with targets and weights in proportion. There may be entries beyond the k-th row.

        With ``scaled``, distances may have an ``exponent``, and none is refused.
        """
        for span, voters, exponent in self._waves(VoterSearch, most_queries):
            if exponent:
                found = replace(voters.found, exponent=exponent)
                voters = voters._replace(found=found if scaled else found.unscaled())
            yield span, voters

    def _waves(
        self, search: Callable[[Points, Request], Reduction[Result]], most_queries: int
    ) -> Iterator[tuple[slice, Result, int]]:
        """Each wave's answer, and the power of two by which its distances are multiplied."""
        largest = max(1, min(most_queries, self.store.largest_wave(self.k or 16, self.queries)))
        first, size, count = 0, largest, len(self)
        while first < count:
            wave = self.part(span := slice(first, min(first + size, count)))
            try:
                result, scale = reduce_in_range(self.store, partial(wave._ask, search), _magnitudes, self.n_jobs)
            except TooCrowded:
                size = max(1, (span.stop - first) // 8)
                continue
            yield span, result, scale.distances
            first, size = span.stop, min(largest, 2 * size if result.entries < ENTRIES_PER_WAVE else size)

    def _ask(self, search: Callable[[Points, Request], Reduction[Result]], scale: Rescaling) -> Reduction[Result]:
        allowance = Allowance(4 * ENTRIES_PER_WAVE if (count := len(self)) > 1 else math.inf)
        radii = times_power_of_two(np.full(count, self.radius, np.float64), scale.distances)
        request = Request(radii, self.k or EVERY_ROW, self.ties, allowance, RowFilter(skipped=self.skipped()))
        return search(scale.of_points(self.points()), request)


def _magnitudes(answer: Neighborhoods | Voters) -> Magnitudes:
    if isinstance(answer, Neighborhoods):
        return Magnitudes(answer.distances)
    means = [answer.targets] if answer.targets.dtype.kind == "f" else []
    return Magnitudes(answer.found.distances, answer.weights, *means)
