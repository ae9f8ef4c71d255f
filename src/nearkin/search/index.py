"""What an index is, and the indexes that need no structure of their own: they score all rows, or read them in place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._compiled.distance import count_out_of_range, search_rows
from nearkin._compiled.jit import machine_code
from nearkin.search.metric import Metric, all_distances, as_float64, formula_of, scoring_arguments
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, assemble, merge, nearest_of
from nearkin.search.threads import blocks, run, thread_count

# All costs are estimated nanoseconds. A task must be long enough to repay a thread, and short enough for Ctrl-C.
SHORTEST_TASK = 3e5
LONGEST_TASK = 1e8
# A screen takes this long to prepare its queries and its lists, however few they are.
SCREEN_OVERHEAD = 1e5
# A scan for fewer queries than this takes no less time, since it waits for memory.
QUERIES_PER_PASS = 16
# Compiled code reads rows of these types as they are.
STORED_TYPES = (np.uint8, np.float16, np.float32, np.float64)
# Between this bound and its inverse, distances leave room for the sums and products that a vote takes.
FARTHEST_DISTANCE = 2.0**900

# No metric refuses a query whose cells are zero, or between this bound and its inverse.
_LARGEST_PLAIN_CELL = 1e149
_ENTRIES_PER_TASK = 2**17
_CELLS_IN_CACHE = 2**24
_DISTANCES_AT_ONCE = 2**18
_CELLS_PER_BLOCK = 2**23


class Index(ABC):
    """Finds neighbours among fixed points. An index never changes, so any number of threads may share one."""

    def __init__(self, points: Points, metric: Metric) -> None:
        self.points = points
        self.metric = metric

    def nearest(self, queries: Points, k: int, ties: bool = False, n_jobs: int | None = None) -> Neighborhoods:
        """Find the k nearest rows and, with ``ties``, all others at exactly the k-th distance."""
        return self.search(queries, Request.of(queries.shape[0], k, ties=ties), n_jobs)

    def within(self, queries: Points, radius: float | FloatArray, n_jobs: int | None = None) -> Neighborhoods:
        """Find all rows at most ``radius`` away, which may differ by query."""
        return self.search(queries, Request.of(queries.shape[0], radius=radius), n_jobs)

    @abstractmethod
    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        """Answer a request. Rows that its filter refuses must not take any of the k places."""

    def prepared(self, k: int) -> "PreparedSearch | None":
        """Prepare the search for the k nearest rows of a few queries, if it is one compiled call."""
        return None


BuildIndex = Callable[[AnyArray, Metric, int | None], Index]
# This is a compiled search that lacks only its float64 queries. Its answer starts with the fields of `Neighborhoods`.
Routine: TypeAlias = "partial[Any]"


class BlockIndex(Index):
    """An index that spreads blocks of queries over threads. Where the blocks are few, it divides the rows too."""

    # This is the cost of one query among many.
    query_cost: float
    # The index works best on blocks of this many queries.
    smallest_block = 1
    largest_block = 4096
    # A part of the rows must start at a multiple of this. It is 0 if the rows cannot be divided.
    row_step = 0

    @abstractmethod
    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        """Answer a request from a part of the rows, on this thread."""

    def visiting_order(self, queries: Points, n_jobs: int | None) -> IntArray | None:
        """Return an order of the queries that keeps the cache warm, if there is one."""
        return None

    def cost(self, queries: int, request: Request) -> float:
        """Estimate what so many queries cost on one thread."""
        return self.query_cost * max(queries, min(self.smallest_block, QUERIES_PER_PASS))

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        count = queries.shape[0]
        is_one_task = (count == 1 and not self.row_step) or (
            0 < count <= 6 and self.cost(count, request) < SHORTEST_TASK
        )
        if is_one_task:
            found = self.search_block(queries, request, slice(0, self.points.shape[0]))
            request.allowance.spend(len(found.rows))
            return found
        spans, parts = self._tasks(count, request, n_jobs)
        order = self.visiting_order(queries, n_jobs) if len(spans) > 1 else None
        groups = [span if order is None else order[span] for span in spans]

        def answer(which: slice | IntArray) -> Neighborhoods:
            block = queries if len(groups) == 1 else queries[which]
            for_block = request.part(which)
            found = merge(run(lambda part: self.search_block(block, for_block, part), parts, n_jobs), for_block)
            request.allowance.spend(len(found.rows))
            return found

        return assemble(list(zip(groups, run(answer, groups, n_jobs), strict=True)), count, n_jobs)

    def _tasks(self, count: int, request: Request, n_jobs: int | None) -> tuple[list[slice], list[slice]]:
        """Cut the queries into blocks and the rows into parts. Each pair of a block and a part is one task."""
        rows, k = self.points.shape[0], min(request.k, 1024)
        per_query = self.cost(QUERIES_PER_PASS, request) / QUERIES_PER_PASS + 30 * k
        largest = min(self.largest_block, int(LONGEST_TASK / per_query), _ENTRIES_PER_TASK // k)
        smallest = max(self.smallest_block, int(SHORTEST_TASK / per_query))
        # If the rows outgrow the cache, threads share them out rather than the queries, so each is fetched only once.
        is_streamed = self.row_step and count <= largest and self.points.size > _CELLS_IN_CACHE
        spans = blocks(count, max(largest, self.smallest_block), 1 if is_streamed else n_jobs, smallest)
        if not self.row_step or not spans:
            return spans, [slice(0, rows)]
        per_block = self.cost(spans[0].stop, request)
        for_threads = min(thread_count(n_jobs) // len(spans), int(per_block / SHORTEST_TASK))
        parts = max(int(per_block / LONGEST_TASK), for_threads, 1)
        steps_per_part = math.ceil(rows / (parts * self.row_step))
        size = steps_per_part * self.row_step
        return spans, [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


class PreparedSearch(NamedTuple):
    """The search for the k nearest rows of a few queries, as a compiled routine that lacks only the queries.

    Planning a search takes longer than answering one query, so a store does it once. Large batches go through the same
    routine, block by block.
    """

    routine: Routine
    k: int
    most_queries: int

    @classmethod
    def of(cls, routine: Routine, k: int, most_queries: int) -> "PreparedSearch":
        code = machine_code(routine.func, *routine.args, np.empty((1, 1)))
        return cls(partial(code, *routine.args), k, most_queries)

    def nearest(self, queries: FloatArray) -> tuple[FloatArray, IntArray] | None:
        """Return distances and rows of shape (queries, k), or ``None`` if the queries need more than the routine.

        Such queries are too many, or hold values that are not finite, or lead to distances near the ends of float64.
        """
        count = len(queries)
        if count > self.most_queries:
            return None
        queries = queries.astype(np.float64, order="C")
        if count_out_of_range(queries.ravel(), _LARGEST_PLAIN_CELL):
            return None
        _, rows, distances, *_ = self.routine(queries)
        if len(rows) < count * self.k or count_out_of_range(distances, FARTHEST_DISTANCE):
            return None
        return distances.reshape(count, self.k), rows.reshape(count, self.k)


class Exhaustive(BlockIndex):
    """Scores every row that the filter admits.

    It needs no preparation, so it is the quickest index for a few queries among few rows. It is also the only one for
    rare metrics and callables.
    """

    row_step = 1

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        rows, width = points.shape
        self._width = max(1, points.nnz // rows) if sparse.issparse(points) else width
        self._scoring = None
        if formula_of(metric) is not None and is_searchable(points):
            self._scoring = scoring_arguments(metric, points)
        if metric.p not in (1, 2, np.inf):
            self._row_cost: float = 10 + 20 * self._width
        elif self._scoring is None or metric.name not in ("minkowski", "sqeuclidean", "cosine", "inner_product"):
            self._row_cost = 10 + self._width * (self._width / 4 if metric.name == "mahalanobis" else 1)
        else:
            self._row_cost = 5 + self._width / 5
        self.query_cost = rows * self._row_cost
        self.largest_block = max(16, _DISTANCES_AT_ONCE // rows)

    def cost(self, queries: int, request: Request) -> float:
        allowed = request.filter.allowed
        if not len(allowed) or self._scoring is None:
            return queries * self.query_cost
        return queries * (np.count_nonzero(allowed) * self._row_cost + len(allowed) / 10)

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        # A user's function holds the GIL, and need not be safe on threads.
        return super().search(queries, request, 1 if self.metric.function else n_jobs)

    def prepared(self, k: int) -> PreparedSearch | None:
        most = int(SCREEN_OVERHEAD / self.query_cost)
        # Latitudes need a check of their own.
        if not most or self._scoring is None or self.metric.name in ("haversine", "great_circle"):
            return None
        return PreparedSearch.of(self._routine(Request.of(most, k), slice(0, len(self.points))), k, most)

    def _routine(self, request: Request, part: slice) -> Routine:
        assert self._scoring is not None
        return partial(search_rows, *self._scoring, part.start, part.stop, *request.terms)

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        if self._scoring is not None:
            return Neighborhoods(*self._routine(request, part)(as_float64(queries)))
        # SciPy or scikit-learn copies the rows as float64, so wide rows are taken fewer at a time.
        size = _DISTANCES_AT_ONCE // max(queries.shape[0], self._width // 8)
        answers = []
        for span in blocks(part.stop - part.start, size):
            first, end = part.start + span.start, part.start + span.stop
            distances = all_distances(self.metric, self.points[first:end], queries)
            answers.append(_nearest_in_matrix(distances, first, request))
        return merge(answers, request)


class Precomputed(BlockIndex):
    """Takes each query as its distances to all the rows. In a sparse query, only the stored cells are neighbours."""

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        cells = points.nnz / points.shape[0] if sparse.issparse(points) else points.shape[0]
        self.query_cost = 10 * cells
        self.largest_block = max(1, int(_DISTANCES_AT_ONCE / (cells + 1)))

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        if not sparse.issparse(queries):
            return _nearest_in_matrix(np.array(queries, dtype=np.float64), 0, request)
        listed = Neighborhoods(queries.indptr.astype(np.int64), queries.indices, queries.data)
        return listed.passing(request.filter).cut(request)


class InPlace(Index):
    """Searches an array where it lies, such as a memory map that is larger than memory, and keeps no copy.

    A few queries score the rows directly. For more, one block of rows after another gets an index that lasts for that
    search, and each block narrows the radius for the next.
    """

    def __init__(self, points: AnyArray, metric: Metric, build: BuildIndex) -> None:
        super().__init__(points, metric)
        self._build = build
        self._exhaustive = Exhaustive(points, metric) if _is_readable(points, metric) else None

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        if self._exhaustive is not None and len(queries) <= QUERIES_PER_PASS // 2:
            return self._exhaustive.search(queries, request, n_jobs)
        queries = _readable(queries, self.metric)
        allowed = request.filter.allowed
        # Copying the allowed rows out pays unless most rows are allowed.
        chosen = np.flatnonzero(allowed) if len(allowed) and allowed.mean() < 0.75 else None
        best = Neighborhoods(np.zeros(len(queries) + 1, np.int64), np.empty(0, np.int64), np.empty(0))
        for span in row_blocks(self.points, None if chosen is None else len(chosen)):
            radii = np.minimum(request.radii, best.kth_distances(request.k))
            if chosen is None:
                block, row_filter = self.points[span], request.filter.of_rows(span)
            else:
                block, row_filter = self.points[chosen[span]], request.filter.of_chosen_rows(chosen[span])
            for_block = Request(radii, request.k, request.ties, Allowance(request.allowance.left), row_filter)
            found = self._build(_readable(block, self.metric), self.metric, n_jobs).search(queries, for_block, n_jobs)
            found = found.with_rows(found.rows + span.start if chosen is None else chosen[span][found.rows])
            best = merge([best, found], request) if span.start else found
            request.allowance.check(best.entries)
        request.allowance.spend(best.entries)
        return best


def row_blocks(points: AnyArray, rows: int | None = None) -> list[slice]:
    """Cut the rows, or so many of them, into blocks that are small enough to copy."""
    return blocks(len(points) if rows is None else rows, _CELLS_PER_BLOCK // points.shape[1])


def is_searchable(points: Points) -> bool:
    """Tell whether compiled code can read the rows where they lie."""
    if not isinstance(points, np.ndarray):
        return False
    return points.dtype in STORED_TYPES and points.flags.c_contiguous and points.flags.aligned


def _is_readable(points: AnyArray, metric: Metric) -> bool:
    """As ``is_searchable``, except for float16 rows that may hold NaN, which compiled code does not recognise."""
    return is_searchable(points) and not (points.dtype == np.float16 and metric.name == "nan_euclidean")


def _readable(block: AnyArray, metric: Metric) -> AnyArray:
    """Return the block itself if compiled code can read it, and otherwise a converted copy."""
    if _is_readable(block, metric):
        return block
    return np.array(block, np.float32 if block.itemsize <= 2 or block.dtype == np.float32 else np.float64, order="C")


def _nearest_in_matrix(distances: FloatArray, first_row: int, request: Request) -> Neighborhoods:
    count, size = distances.shape
    rows = np.tile(np.arange(first_row, first_row + size), count)
    scored = Neighborhoods(np.arange(count + 1) * size, rows, distances.reshape(-1)).passing(request.filter)
    return nearest_of(scored.starts, scored.sizes, scored.rows, scored.distances, request)
