"""The one seam between the methods and every way of finding neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.search.metric import Metric, all_distances, formula_of
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, assemble, merge, nearest_of
from nearkin.search.threads import blocks, run, thread_count

# The length of a task, in nanoseconds of estimated work: long enough to repay a thread, short enough for Ctrl-C.
SHORTEST_TASK = 3e5
LONGEST_TASK = 1e8
_ENTRIES_PER_TASK = 2**17
_CACHED_CELLS = 2**24


class Index(ABC):
    """Exact neighbours among fixed points. Indexes are immutable, so any number of threads may share one."""

    def __init__(self, points: Points, metric: Metric) -> None:
        self.points, self.metric = points, metric

    def nearest(self, queries: Points, k: int, ties: bool = False, n_jobs: int | None = None) -> Neighborhoods:
        """The k nearest rows; with ``ties``, also all others at exactly the k-th distance."""
        return self.search(queries, Request.of(queries.shape[0], k, ties=ties), n_jobs)

    def within(self, queries: Points, radius: float | FloatArray, n_jobs: int | None = None) -> Neighborhoods:
        """All rows at most ``radius`` away. It may differ by query."""
        return self.search(queries, Request.of(queries.shape[0], radius=radius), n_jobs)

    @abstractmethod
    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        """Answer a request. Rows that its filter refuses must not take any of the k places."""


class BlockIndex(Index):
    """An index that spreads blocks of queries over threads, and parts of the rows too where blocks are few or long."""

    # Estimated nanoseconds per query, and the range of block sizes that suits the index.
    query_cost: float
    smallest_block = 1
    largest_block = 4096
    # A part of the rows must start at a multiple of this; 0 if the rows cannot be divided.
    row_step = 0

    @abstractmethod
    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        """Answer a request from a part of the rows, on this thread."""

    def visiting_order(self, queries: Points, n_jobs: int | None) -> IntArray | None:
        """An order of the queries that keeps the cache warm, if there is one."""
        return None

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        count = queries.shape[0]
        if 0 < count <= 6 and self.query_cost * max(count, min(self.smallest_block, 16)) < SHORTEST_TASK:
            found = self.search_block(queries, request, slice(0, self.points.shape[0]))  # Planning would take as long.
            request.allowance.spend(len(found.rows))
            return found
        spans, parts = self._tasks(count, min(request.k, 1024), n_jobs)
        order = self.visiting_order(queries, n_jobs) if len(spans) > 1 else None
        groups = [span if order is None else order[span] for span in spans]

        def answer(which: slice | IntArray) -> Neighborhoods:
            block = queries if len(groups) == 1 else queries[which]
            asked = request.part(which)
            found = merge(run(lambda part: self.search_block(block, asked, part), parts, n_jobs), asked)
            request.allowance.spend(len(found.rows))
            return found

        return assemble(list(zip(groups, run(answer, groups, n_jobs), strict=True)), count, n_jobs)

    def _tasks(self, count: int, k: int, n_jobs: int | None) -> tuple[list[slice], list[slice]]:
        """Slices of the queries and of the rows."""
        rows = self.points.shape[0]
        cost = self.query_cost + 30 * k
        largest = min(self.largest_block, int(LONGEST_TASK / cost), _ENTRIES_PER_TASK // k)
        smallest = max(self.smallest_block, int(SHORTEST_TASK / cost))
        # Rows that outgrow the cache are divided rather than few queries, so that each is fetched only once.
        is_streamed = self.row_step and count <= largest and self.points.size > _CACHED_CELLS
        spans = blocks(count, max(largest, self.smallest_block), 1 if is_streamed else n_jobs, smallest)
        if not self.row_step or not spans:
            return spans, [slice(0, rows)]
        # A scan for a few queries waits for memory as long as it would compute for sixteen.
        task = self.query_cost * max(spans[0].stop, min(self.smallest_block, 16))
        wanted = max(int(task / LONGEST_TASK), min(thread_count(n_jobs) // len(spans), int(task / SHORTEST_TASK)), 1)
        size = -(-rows // (wanted * self.row_step)) * self.row_step
        return spans, [slice(first, min(first + size, rows)) for first in range(0, rows, size)]


_CELLS_AT_ONCE = 2**18


class Exhaustive(BlockIndex):
    """Scores all pairs, a bounded block at a time."""

    row_step = 1

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        rows, width = points.shape
        self._width = max(1, points.nnz // rows) if sparse.issparse(points) else width
        self.query_cost = rows * (10 + self._width * (1 if metric.p in (1, 2, np.inf) else 20))
        self.largest_block = max(16, _CELLS_AT_ONCE // rows)

    def search(self, queries: Points, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        # A user's function holds the GIL, and need not be safe on threads.
        return super().search(queries, request, 1 if self.metric.function else n_jobs)

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        count = queries.shape[0]
        size = _CELLS_AT_ONCE // max(count, self._width // 8 if formula_of(self.metric) is None else 1)
        answers = []
        for span in blocks(part.stop - part.start, size):
            first, end = part.start + span.start, part.start + span.stop
            distances = all_distances(self.metric, self.points[first:end], queries)
            answers.append(_nearest_in_matrix(distances, first, request))
        return merge(answers, request)


class Precomputed(BlockIndex):
    """Each query is its distances to all rows. In a sparse query, only the stored cells are neighbours."""

    def __init__(self, points: Points, metric: Metric) -> None:
        super().__init__(points, metric)
        self.query_cost = 10 * (points.nnz / points.shape[0] if sparse.issparse(points) else points.shape[0])
        self.largest_block = max(1, int(10 * _CELLS_AT_ONCE / (self.query_cost + 1)))

    def search_block(self, queries: Points, request: Request, part: slice) -> Neighborhoods:
        if not sparse.issparse(queries):
            return _nearest_in_matrix(np.array(queries, dtype=np.float64), 0, request)
        return (
            Neighborhoods(queries.indptr.astype(np.int64), queries.indices, queries.data)
            .passing(request.filter)
            .cut(request)
        )


def _nearest_in_matrix(distances: Points, first_row: int, request: Request) -> Neighborhoods:
    count, size = distances.shape
    rows = np.tile(np.arange(first_row, first_row + size), count)
    scored = Neighborhoods(np.arange(count + 1) * size, rows, distances.reshape(-1)).passing(request.filter)
    return nearest_of(scored.starts, scored.sizes, scored.rows, scored.distances, request)


_CELLS_PER_BLOCK = 2**23
STORED_TYPES = (np.uint8, np.float16, np.float32, np.float64)


def row_blocks(points: AnyArray) -> list[slice]:
    return blocks(len(points), _CELLS_PER_BLOCK // points.shape[1])


def is_searchable(points: Points) -> bool:
    """Whether the compiled code can read the rows where they lie."""
    return (
        isinstance(points, np.ndarray)
        and points.dtype in STORED_TYPES
        and points.flags.c_contiguous
        and points.flags.aligned
    )


def searchable(block: AnyArray, metric: Metric) -> AnyArray:
    """The block itself if the compiled code can read it, otherwise a converted copy. It reads no NaN in float16."""
    readable = block.dtype in STORED_TYPES and (block.dtype != np.float16 or metric.name != "nan_euclidean")
    return np.require(block, None if readable else np.float32 if block.itemsize <= 2 else np.float64, ["C", "E", "A"])


class InPlace(Index):
    """Indexes one block of rows at a time, for the length of one search. Each block narrows the radius for the next."""

    def __init__(
        self, points: AnyArray, metric: Metric, build: Callable[[AnyArray, Metric, int | None], Index]
    ) -> None:
        super().__init__(points, metric)
        self._build = build

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        queries, best = searchable(queries, self.metric), None
        for span in row_blocks(self.points):
            asked = replace(request, allowance=Allowance(request.allowance.left), filter=request.filter.of_rows(span))
            found = self._build(searchable(self.points[span], self.metric), self.metric, n_jobs).search(
                queries, asked, n_jobs
            )
            found = found.with_rows(found.rows + span.start)
            best = found if best is None else merge([best, found], request)
            request.allowance.check(len(best.rows))
            request = replace(request, radii=np.minimum(request.radii, best.kth_distances(request.k)))
        assert best is not None
        request.allowance.spend(len(best.rows))
        return best
