"""Keep rows with huge cells, such as a fill value of 3e38, in an index of their own.

A screen's precision is set by its largest row. One such cell would blur all the other rows, so that every query had to
score them all.
"""

from dataclasses import dataclass

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.panels import SQUARES
from nearkin.search.embedding import Embedding
from nearkin.search.index import BuildIndex, Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble
from nearkin.search.threads import blocks, run

_FEWEST_ROWS = 1024
# A cell is huge if it is this many times as large as every cell of three rows out of four.
_HUGE = 256
_CELLS_PER_TASK = 2**18


def bound_on_ordinary_cells(points: AnyArray, embedding: Embedding) -> float | None:
    """Find the size beyond which a cell is huge, or return ``None`` if no cell is."""
    if len(points) < _FEWEST_ROWS or embedding.is_lifted:
        return None
    sizes = np.sort(np.abs(points[:: len(points) // 64]).max(axis=1))
    bound = _HUGE * float(sizes[3 * len(sizes) // 4])
    return bound if 0 < bound < embedding.largest_cell else None


@dataclass(frozen=True)
class _Group:
    """Some of the rows, with their index and with bounds on the norms of their vectors."""

    index: Index
    rows: IntArray
    shortest: float
    longest: float


class OutlyingRowsApart(Index):
    """A query first searches the rows of its own size, and then the others only if they could be as near."""

    def __init__(
        self,
        points: AnyArray,
        metric: Metric,
        embedding: Embedding,
        bound: float,
        build: BuildIndex,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(points, metric)
        self._embedding = embedding

        def has_huge_cell(span: slice) -> BoolArray:
            marks = np.zeros(span.stop - span.start, dtype=bool)
            marks[np.flatnonzero(np.abs(points[span]) > bound) // embedding.width] = True
            return marks

        is_outlying = np.concatenate(run(has_huge_cell, _spans(points), n_jobs))
        ordinary, outlying = np.flatnonzero(~is_outlying), np.flatnonzero(is_outlying)
        corner = (bound + np.abs(embedding.centre)) * embedding.scale
        longest_ordinary = embedding.norms(corner[None])[0]
        norms = self._norms(points[outlying])
        self._ordinary = _Group(build(points.take(ordinary, 0), metric, n_jobs), ordinary, 0, longest_ordinary)
        self._outlying = _Group(build(points.take(outlying, 0), metric, n_jobs), outlying, norms.min(), norms.max())

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        norms, radii = self._norms(queries), request.radii.copy()
        is_outlying = norms > self._ordinary.longest
        pieces: list[tuple[slice | IntArray, Neighborhoods]] = []
        for group, is_due in ((self._outlying, is_outlying), (self._ordinary, True), (self._outlying, ~is_outlying)):
            which = np.flatnonzero(is_due & self._may_reach(group, norms, radii))
            if not len(which):
                continue
            chosen = slice(None) if len(which) == len(queries) else which
            row_filter = request.filter.of_chosen_rows(group.rows)
            for_group = Request(radii, request.k, request.ties, request.allowance, row_filter).part(chosen)
            found = group.index.search(queries[chosen], for_group, n_jobs)
            radii[chosen] = np.minimum(for_group.radii, found.kth_distances(request.k))
            pieces.append((chosen, found.with_rows(group.rows[found.rows])))
        joined = assemble(pieces, len(queries))
        return joined.cut(request) if len(pieces) > 1 else joined

    @np.errstate(all="ignore")
    def _may_reach(self, group: _Group, norms: FloatArray, radii: FloatArray) -> BoolArray:
        """Apply the triangle inequality. The longer norm is halved, which leaves ample room for its rounding."""
        gaps = np.maximum(np.maximum(group.shortest / 2 - norms, norms / 2 - group.longest), 0)
        limits = self._embedding.margin(norms, np.float64).limits(self._embedding.scores(radii))
        least_scores = gaps * gaps if self._embedding.norm == SQUARES else gaps
        # Written this way, NaN counts as within reach.
        return ~(least_scores > limits)

    @np.errstate(all="ignore")
    def _norms(self, points: AnyArray) -> FloatArray:
        norms = np.empty(len(points))
        for span in _spans(points):
            norms[span] = self._embedding.queries(points[span], np.float64)[1]
        return norms


def _spans(points: AnyArray) -> list[slice]:
    return blocks(len(points), _CELLS_PER_TASK // points.shape[1])
