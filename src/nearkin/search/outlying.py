"""Keep rows with huge cells, such as a fill value of 3e38, in an index of their own.

A screen's precision is set by its largest row, so one such cell would blur all the others.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.panels import SQUARES
from nearkin.search.embedding import Embedding
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble
from nearkin.search.threads import blocks, run

_FEWEST_ROWS = 1024
# A cell is huge if it is this many times the largest in three rows out of four.
_HUGE = 256
_CELLS_PER_TASK = 2**18


def bound_on_ordinary_cells(points: AnyArray, embedding: Embedding) -> float | None:
    """The size beyond which a cell is huge, if any is."""
    if len(points) < _FEWEST_ROWS or embedding.is_lifted:
        return None
    sizes = np.sort(np.abs(points[:: len(points) // 64]).max(axis=1))
    bound = _HUGE * float(sizes[3 * len(sizes) // 4])
    return bound if 0 < bound < embedding.largest_cell else None


@dataclass(frozen=True)
class _Shell:
    """Some of the rows, with bounds on the norms of their vectors."""

    index: Index
    rows: IntArray
    least: float
    most: float


class OutlyingRowsApart(Index):
    """A query searches the rows of its own size first, and then the others only if they may be as near."""

    def __init__(
        self,
        points: AnyArray,
        metric: Metric,
        embedding: Embedding,
        bound: float,
        build: Callable[[AnyArray, Metric, int | None], Index],
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(points, metric)
        self._embedding = embedding

        def has_huge_cell(span: slice) -> BoolArray:
            marks = np.zeros(span.stop - span.start, dtype=bool)
            marks[np.flatnonzero(np.abs(points[span]) > bound) // embedding.width] = True
            return marks

        is_outlying = np.concatenate(run(has_huge_cell, self._spans(points), n_jobs))
        inner, outer = np.flatnonzero(~is_outlying), np.flatnonzero(is_outlying)
        corner, norms = (bound + np.abs(embedding.centre)) * embedding.scale, self._norms(points[outer])
        self._inner = _Shell(build(points.take(inner, 0), metric, n_jobs), inner, 0, embedding.norms(corner[None])[0])
        self._outer = _Shell(build(points.take(outer, 0), metric, n_jobs), outer, norms.min(), norms.max())

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        norms, radii = self._norms(queries), request.radii.copy()
        is_outlying = norms > self._inner.most
        pieces: list[tuple[slice | IntArray, Neighborhoods]] = []
        for shell, asks in ((self._outer, is_outlying), (self._inner, True), (self._outer, ~is_outlying)):
            if len(which := np.flatnonzero(asks & self._may_reach(shell, norms, radii))):
                asking = slice(None) if len(which) == len(queries) else which
                part = replace(request, radii=radii, filter=request.filter.of_chosen_rows(shell.rows)).part(asking)
                found = shell.index.search(queries[asking], part, n_jobs)
                radii[asking] = np.minimum(part.radii, found.kth_distances(request.k))
                pieces.append((asking, found.with_rows(shell.rows[found.rows])))
        joined = assemble(pieces, len(queries))
        return joined.cut(request) if len(pieces) > 1 else joined

    @np.errstate(all="ignore")
    def _may_reach(self, shell: _Shell, norms: FloatArray, radii: FloatArray) -> BoolArray:
        """By the triangle inequality, with half the gap left for the rounding of the norms."""
        gaps = np.maximum(np.maximum(shell.least / 2 - norms, norms / 2 - shell.most), 0)
        limits = self._embedding.margin(norms, np.float64).limits(self._embedding.scores(radii))
        return ~((gaps * gaps if self._embedding.norm == SQUARES else gaps) > limits)

    @np.errstate(all="ignore")
    def _norms(self, points: AnyArray) -> FloatArray:
        norms = np.empty(len(points))
        for span in self._spans(points):
            norms[span] = self._embedding.queries(points[span], np.float64)[1]
        return norms

    @staticmethod
    def _spans(points: AnyArray) -> list[slice]:
        return blocks(len(points), _CELLS_PER_TASK // points.shape[1])
