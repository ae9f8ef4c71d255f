"""Indexes that consider every row: for tiny jobs, rare metrics, callables and precomputed distances."""

import numpy as np
from scipy import sparse

from nearkin._arrays import Points
from nearkin.search.exact import all_distances, formula_of
from nearkin.search.index import BlockIndex
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, merge, nearest_of
from nearkin.search.threads import blocks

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
