"""The one seam between the methods and every way of finding neighbours."""

from abc import ABC, abstractmethod

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble, merge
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
