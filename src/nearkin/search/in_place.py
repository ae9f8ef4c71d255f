"""Search an array where it lies, such as a memory map larger than memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin._arrays import AnyArray, Points
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request, merge
from nearkin.search.threads import blocks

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
