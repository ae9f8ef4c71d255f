"""The approximate index. What a query gets depends on the index, its k and its filter, and on nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.cells import PANELS_AT_ONCE, Cells, Walk, walk_cells
from nearkin._compiled.search.codes import CODE_PANEL
from nearkin.search.approximate.partition import Codes, Partition, new_tile
from nearkin.search.approximate.projection import padded_length
from nearkin.search.index import BlockIndex, Index, InPlace
from nearkin.search.metric import Metric, score_lists
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, assemble, nearest_of, ranges, starts_of

BuildExact = Callable[[AnyArray, Metric, int | None], Index]

# Scoring a row exactly takes as long as estimating this many, and so does a row of the exact scan.
_SCORING_COST, _SCANNING_COST = 80, 4
# A walk goes on if the share of its best rows that it met late is this many times the share that it may miss. That
# serves the queries whose neighbours are more scattered than usual, as they are when a filter refuses the rows nearby.
_LATE_PER_MISS, _FEWEST_JUDGES = 3, 10
# A filter that refuses more than removed rows can make an easy query hard, so it lets no walk end early.
_HEAVIEST, _HEAVIEST_FILTERED, _OPEN_SHARE = 4.0, 0.6, 0.9
_ENTRIES_PER_BLOCK = 2**21
_FRESH_LIMITS = np.array([[1], [0], [np.inf], [np.inf]])


@dataclass(frozen=True)
class Effort:
    """To find a ``target`` share of ``k`` neighbours, estimate the distances to about ``budget`` rows, and score the
    best ``shortlist``. ``usual_rise`` is the median query's at that budget, as `Walk` defines it."""

    k: int
    target: float
    budget: float
    shortlist: int
    usual_rise: float = 1.0

    def for_k(self, k: int) -> "Effort":
        """On real vectors the budget for a given recall grows about as the cube root of k, so this errs upwards."""
        if k <= self.k:
            return self
        more = k / self.k
        shortlist, rise = math.ceil(self.shortlist * more), self.usual_rise * more ** (1 / 6)
        return Effort(k, self.target, self.budget * math.sqrt(more), shortlist, rise)

    def pays(self, rows: int) -> bool:
        """Whether this is clearly less work than the exact scan of so many rows."""
        return self.budget + _SCORING_COST * self.shortlist < rows / 3

    def gathering_pays(self, rows: int, allowed: int) -> bool:
        """Whether the exact scan of the allowed rows is as quick as a walk, which also passes the refused ones."""
        return not self.pays(allowed) or _SCANNING_COST * allowed < self.budget * rows / allowed


class CellIndex(BlockIndex):
    """Ranks the rows of the cells nearest a query by their codes, and scores the best of them exactly."""

    smallest_block = 16

    def __init__(
        self,
        points: AnyArray,
        partition: Partition,
        codes: Codes,
        effort: Effort,
        exact: BuildExact,
        n_jobs: int | None,
    ) -> None:
        super().__init__(points, partition.projection.metric)
        self.partition, self.effort, self._build_exact = partition, effort, exact
        sizes = np.bincount(codes.homes, minlength=len(partition.centres))
        starts = starts_of(-(-sizes // CODE_PANEL))
        rows = np.full(starts[-1] * CODE_PANEL, -1, np.int32)
        narrow = codes.homes.astype(np.min_scalar_type(len(sizes)))  # NumPy sorts narrow integers by radix.
        rows[ranges(starts[:-1] * CODE_PANEL, sizes)] = np.argsort(narrow, kind="stable")
        self._cells = Cells(partition.centres, starts, codes.in_panels(rows, n_jobs), rows, codes.homes)
        self._counted: tuple[BoolArray, FloatArray] = np.empty(0, bool), self._sizes_of(codes.homes)
        self._all_sizes = self._counted[1]

    @property
    def query_cost(self) -> float:  # type: ignore[override]
        rows = self.effort.budget + _SCORING_COST * self.effort.shortlist + 4 * len(self._all_sizes)
        return rows * self.partition.centres.shape[1] / 120

    @property
    def largest_block(self) -> int:  # type: ignore[override]
        return min(2048, _ENTRIES_PER_BLOCK // max(len(self._all_sizes), 4 * self.effort.shortlist))

    @property
    def codes(self) -> Codes:
        """The codes in the order of the rows."""
        panels, rows = self._cells.panels, self._cells.rows
        places = np.empty(len(self.points), np.int64)
        places[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
        words = panels.words[places // CODE_PANEL, :, places % CODE_PANEL]
        return Codes(self._cells.homes, words, panels.steps[places], panels.bases[places])

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        allowed = np.count_nonzero(request.filter.allowed) if len(request.filter.allowed) else len(self.points)
        is_few = allowed < len(self.points) and self.effort.gathering_pays(len(self.points), allowed)
        if is_few or (request.k > self.effort.k and not self.effort.for_k(request.k).pays(len(self.points))):
            return self._exact.search(queries, request, n_jobs)
        return super().search(queries, request, n_jobs)

    def search_block(self, queries: AnyArray, request: Request, part: slice) -> Neighborhoods:
        found, placed = self.shortlists(queries, request)
        score_lists(self.metric, self.points, queries, found.starts, found.counts, found.rows, found.values)
        answer = nearest_of(found.starts, found.counts, found.rows, found.values, request)
        if len(placed) == len(queries):
            return answer
        odd = np.delete(np.arange(len(queries)), placed)  # These are too rare to keep an exact index for.
        asked = replace(request.part(odd), allowance=Allowance(request.allowance.left))
        exact = InPlace(self.points, self.metric, self._build_exact).search(queries[odd], asked, 1)
        return assemble([(slice(None), answer), (odd, exact)], len(queries))

    def shortlists(self, queries: AnyArray, request: Request) -> tuple[Candidates, IntArray]:
        """The candidates with their estimates, and the queries that could be served."""
        effort, count = self.effort.for_k(request.k), len(queries)
        vectors, is_placed = self.partition.projection.of_queries(queries)
        judges = max(effort.k, _FEWEST_JUDGES)
        found = _empty_lists(request, max(effort.shortlist, judges))
        sizes = self._sizes(request.filter.allowed)
        is_open = sizes is self._all_sizes or sizes.sum() > _OPEN_SHARE * len(self.points)
        walk = Walk(
            self.partition.remoteness(vectors),
            sizes,
            effort.budget,
            effort.usual_rise,
            _HEAVIEST if is_open else _HEAVIEST_FILTERED,
            self.partition.floor,
            judges,
            int(_LATE_PER_MISS * (1 - effort.target) * judges + 1e-9),
            np.empty(count),
            np.empty(count),
            np.zeros((len(self._all_sizes), -(-count // 64)), np.int64),
        )
        placed = is_placed.nonzero()[0]
        walk_cells(self._cells, vectors, walk, placed.copy(), new_tile(vectors.shape[1], PANELS_AT_ONCE), found)
        return found, placed

    def rises(self, queries: AnyArray) -> tuple[FloatArray, FloatArray]:
        """For each query and each cell in the order of its walk, the rise there and the rows passed by then."""
        vectors, used = self.partition.projection.of_queries(queries)[0], np.flatnonzero(self._all_sizes)
        squares = self.partition.remoteness(vectors)[:, used] + np.vecdot(vectors, vectors)[:, None]
        order = np.argsort(squares, axis=1)
        squares = np.take_along_axis(squares, order, axis=1)
        rises = (squares - squares[:, :1]) / np.maximum(squares[:, :1], self.partition.floor)
        return rises, np.cumsum(self._all_sizes[used][order], axis=1)

    def _sizes(self, allowed: BoolArray) -> FloatArray:
        """The allowed rows in each cell. The last count is kept, since counting takes longer than one query."""
        if not len(allowed):
            return self._all_sizes
        if not np.array_equal((counted := self._counted)[0], allowed):
            counted = self._counted = allowed.copy(), self._sizes_of(self._cells.homes[allowed])
        return counted[1]

    def _sizes_of(self, homes: IntArray) -> FloatArray:
        return np.bincount(homes, minlength=padded_length(len(self.partition.centres))).astype(np.float32)

    @cached_property
    def _exact(self) -> Index:
        """For radius queries, and for so many neighbours that cells are no help."""
        return InPlace(self.points, self.metric, self._build_exact)


def _empty_lists(request: Request, length: int) -> Candidates:
    count, room = len(request.radii), 2 * length + 2
    fresh, counts, dropped = _FRESH_LIMITS.repeat(count, 1), np.zeros(count, np.int64), np.zeros(count, np.int64)
    growth, slack, limits, least_dropped = fresh[0], fresh[1], fresh[2], fresh[3]
    lists = np.arange(0, (count + 1) * room, room), counts, np.empty(count * room), np.empty(count * room, np.int64)
    return Candidates(length, growth, slack, limits, *lists, dropped, least_dropped, *request.filter)
