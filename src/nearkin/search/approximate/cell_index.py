"""The approximate index. A query's answer depends on the index, its k and its filter, and on nothing else."""

import math
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np

from nearkin._arrays import AnyArray, IntArray
from nearkin._compiled.search.cells import Cells, Plan, search_cells
from nearkin._compiled.search.codes import CODE_PANEL, GROUP, PANEL_SIGNS, lay_out
from nearkin.search.approximate.partition import Codes, Partition
from nearkin.search.embedding import aligned_empty
from nearkin.search.index import BlockIndex, BuildIndex, InPlace, PreparedSearch, Routine
from nearkin.search.metric import as_float64, read_only, scoring_arguments
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, assemble, ranges, starts_of
from nearkin.search.threads import blocks, run

# A *walk* is a query's visit to one cell after another, nearest first. It looks for at least this many rows, since
# with fewer, the k-th distance that guides it depends too much on chance.
FEWEST_WANTED = 10
# The search is exact unless there are this many allowed rows for each one wanted, and this share of all is allowed.
_ROWS_PER_WANTED = 100
_LEAST_SHARE = 1 / 25
_PANELS_PER_TASK = 2048
_VISITS_PER_BLOCK = 2**22


@dataclass(frozen=True)
class Effort:
    """How hard a query must look to find a ``target`` share of ``k`` neighbours. All lengths are those of vectors.

    A cell at the squared distance d from a query has the weight ``exp(-d / temperature)``, which stands for its chance
    of holding a neighbour. The query visits the cells of more than the mean weight, and keeps the ``wanted`` best rows.
    In training, the squared distance to the last of those rows was seldom above ``high_kth``. A query that is unlike
    the rows may have many cells at about the same distance, so it visits all within ``least_reach`` of the nearest.

    The parts of two near rows that the projection drops are taken to have at most this ``correlation``, unless the
    query's part is longer than ``longest_rest``.
    """

    k: int
    target: float
    wanted: int
    temperature: float
    least_reach: float
    high_kth: float
    correlation: float
    longest_rest: float
    # So many rows were visited by the average query in training.
    visited: float = 1000.0

    def plan(self, k: int) -> Plan:
        more = max(1.0, k / max(self.k, FEWEST_WANTED))
        misses = min(1 - self.target, 0.2)
        return Plan(
            wanted=max(k, math.ceil(self.wanted * more)),
            temperature=self.temperature,
            # To find more rows, or to miss under 5% of them, a query visits cells of proportionally less weight too.
            extra_reach=self.temperature * math.log(more * max(0.05 / misses, 1)),
            least_reach=self.least_reach,
            per_refusal=self.temperature,
            high_kth=self.high_kth,
            correlation=self.correlation,
            longest_rest=self.longest_rest,
            # Only a neighbour at the very limit fails a bound with these chances. Most lie well within it.
            sign_deviations=NormalDist().inv_cdf(1 - misses / 2),
            digit_deviations=NormalDist().inv_cdf(1 - misses),
        )


class CellIndex(BlockIndex):
    """Visits the cells nearest a query, bounds their rows' distances by the codes, and scores the nearest exactly."""

    smallest_block = 16

    def __init__(
        self,
        points: AnyArray,
        partition: Partition,
        codes: Codes,
        effort: Effort,
        exact: BuildIndex,
        n_jobs: int | None,
    ) -> None:
        projection = partition.projection
        super().__init__(points, projection.metric)
        self.effort = effort
        self._projection = projection
        self._exact = InPlace(points, self.metric, exact)
        self._scoring = scoring_arguments(self.metric, points)
        self._cells = Cells(
            projection.query_placing,
            projection.matrix,
            partition.matrix,
            partition.centre_squares,
            partition.order_starts,
            *_panels(codes, len(partition.centres), partition.centres.shape[1], n_jobs),
            read_only(codes.records),
            *projection.conversion,
        )
        self._plans: dict[int, Plan] = {}
        self.query_cost = 1e4 + effort.visited * partition.centres.shape[1] / 200
        self.largest_block = min(2048, _VISITS_PER_BLOCK // len(partition.centres))

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        allowed = request.filter.allowed
        if self._serves(request.k, int(np.count_nonzero(allowed)) if len(allowed) else len(self.points)):
            return super().search(queries, request, n_jobs)
        return self._exact.search(queries, request, n_jobs)

    def prepared(self, k: int) -> PreparedSearch | None:
        if not self._serves(k, len(self.points)):
            return None
        routine = self._routine(Request.of(self.smallest_block, k), self.effort.plan(k))
        return PreparedSearch.of(routine, k, self.smallest_block)

    def _routine(self, request: Request, plan: Plan) -> Routine:
        return partial(search_cells, self._cells, plan, *self._scoring, *request.terms)

    def _serves(self, k: int, allowed: int) -> bool:
        """Tell whether the cells are quicker than the exact search, when so many rows are allowed."""
        return allowed >= max(_LEAST_SHARE * len(self.points), _ROWS_PER_WANTED * max(k, self.effort.wanted))

    def search_block(self, queries: AnyArray, request: Request, part: slice) -> Neighborhoods:
        if (plan := self._plans.get(request.k)) is None:
            plan = self._plans[request.k] = self.effort.plan(request.k)
        return self.walk(queries, request, plan)[0]

    def walk(self, queries: AnyArray, request: Request, plan: Plan) -> tuple[Neighborhoods, IntArray]:
        """Answer a request under a plan. Also counts the rows that were tested by signs, by digits and exactly."""
        starts, rows, distances, work = self._routine(request, plan)(as_float64(queries))
        found = Neighborhoods(starts, rows, distances)
        unanswered_queries = work[3]
        if unanswered_queries:
            # The exact search takes every query with an empty list. One whose answer is truly empty stays empty.
            left = np.flatnonzero(found.sizes == 0)
            for_these = request.part(left)
            for_these.allowance = Allowance(request.allowance.left)
            exact = self._exact.search(queries[left], for_these, 1)
            found = assemble([(slice(None), found), (left, exact)], len(queries))
        return found, work


def _panels(codes: Codes, cells: int, width: int, n_jobs: int | None) -> tuple[IntArray, AnyArray]:
    """Lay the rows' signs out cell by cell. Returns the first panel of each cell, and the panels."""
    sizes = np.bincount(codes.cells, minlength=cells)
    starts = starts_of((sizes + CODE_PANEL - 1) // CODE_PANEL)
    rows = np.full(starts[-1] * CODE_PANEL, -1, np.int32)
    # NumPy sorts narrow integers by radix, which is several times quicker.
    by_cell = np.argsort(codes.cells.astype(np.min_scalar_type(cells)), kind="stable")
    rows[ranges(starts[:-1] * CODE_PANEL, sizes)] = by_cell
    panels = aligned_empty((starts[-1], PANEL_SIGNS + width // GROUP * CODE_PANEL), np.float32)
    records = read_only(codes.records)

    def fill(span: slice) -> None:
        its_rows, some = rows[span.start * CODE_PANEL : span.stop * CODE_PANEL], panels[span]
        lay_out(records, its_rows, some, some.view(np.int32), some.view(np.int8))

    run(fill, blocks(len(panels), _PANELS_PER_TASK), n_jobs)
    return starts, panels
