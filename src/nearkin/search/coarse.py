"""The scan on 16-bit integers: twice the arithmetic per instruction, for data that this resolution can tell apart."""

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.panels import LARGEST, PADDING_BASE, SQUARES, round_panels, round_queries
from nearkin._compiled.search.scan import PANEL
from nearkin._compiled.simd import HAS_PAIR_PRODUCTS
from nearkin._locks import Lock
from nearkin.search.embedding import Embedding, aligned_empty
from nearkin.search.metric import Metric, as_float64
from nearkin.search.neighborhoods import Allowance, Neighborhoods, Request
from nearkin.search.scan import Scan
from nearkin.search.screen import Block, Margin

_FEWEST_ROWS, _FEWEST_WIDE_ROWS, _WIDE = 4096, 2048, 128
_NARROWEST = 6
# The largest norms of a row and of a query. Euclidean values stay below |x|²/2 + |q||x| < 2**30.
# Manhattan's lie between -|q|/2 and |q| + |x|/2, a range that starts above -2**14 and is shorter than 2**16.
_ROW_NORM = {True: 20_000, False: 25_000}
_QUERY_NORM = 32_000.0
_HEADROOM = 1.3


class CoarseScan(Scan):
    """Integer sums are exact, so the only error is the rounding of the vectors, which is measured as they are packed.

    Queries that the grid is too small or too coarse for go to a float32 scan, built on first need.
    """

    _fine: Scan | None = None
    _is_tried = _is_too_coarse = False

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric, embedding, n_jobs)
        self._lock = Lock()

    @staticmethod
    def serves(points: AnyArray, embedding: Embedding) -> bool:
        fewest = _FEWEST_WIDE_ROWS if embedding.width >= _WIDE else _FEWEST_ROWS
        is_large = len(points) >= fewest and embedding.width >= _NARROWEST
        return HAS_PAIR_PRODUCTS and is_large and embedding.norm != LARGEST and not embedding.loose

    def _pack(self, n_jobs: int | None) -> None:
        self._squares = self.embedding.norm == SQUARES
        self._panels = aligned_empty((len(self._rows) // PANEL, -(-self.embedding.width // 2), PANEL), np.int32)
        self._bases = aligned_empty((len(self._rows),), np.int32)
        sample = self.points[:: -(-len(self.points) // 1024)]
        largest = float(self.embedding.norms(self.embedding.vectors(sample)).max())
        # Coordinates are at most 2**30, so no norm overflows, and a row beyond the sample costs one more pass.
        self._gain = _ROW_NORM[self._squares] / (_HEADROOM * max(largest, 1e-100))
        while (norm := self._round(n_jobs)) > _ROW_NORM[self._squares]:
            self._gain *= 0.95 * _ROW_NORM[self._squares] / norm
        self.query_cost /= 2

    def _round(self, n_jobs: int | None) -> float:
        centre, scale = self.embedding.centre, self.embedding.scale * self._gain

        def fill(span: slice, source: AnyArray, rows: IntArray) -> tuple[float, float]:
            cells, bases = self._panels[span], self._bases[span.start * PANEL : span.stop * PANEL]
            halves = np.zeros(2 * cells.shape[1], np.int16)
            return round_panels(self._squares, source, rows, centre, scale, cells, bases, halves)

        sizes = np.max(self.embedding.for_panels(fill, self.points, self._rows, PANEL, n_jobs), axis=0)
        norm, self._grain = np.sqrt(sizes) if self._squares else sizes
        return float(norm)

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        if not self._is_tried and len(queries) > 200:  # Six queries show cheaply what a whole block would show dearly.
            self._is_tried, few = True, slice(None, None, -(-len(queries) // 6))
            super().search(queries[few], Request(request.radii[few], request.k, False, Allowance()), n_jobs)
        if self._is_too_coarse:
            return self._fine_scan(n_jobs).search(queries, request, n_jobs)
        return super().search(queries, request, n_jobs)

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        halves, measures = np.zeros((len(queries), 2 * self._panels.shape[1]), np.int16), np.empty((3, len(queries)))
        lifted, scale = as_float64(self.embedding.lift_queries(queries)), self.embedding.scale * self._gain
        round_queries(self._squares, lifted, self.embedding.centre, scale, _QUERY_NORM, halves, measures)
        norms, errors, offset = measures
        grain = (errors + (self._grain + 1e-6)) / self._gain
        _, absolute, relative = self.embedding.margin(norms / self._gain, np.float64, grain)
        # Halving the bases rounds them by a half.
        return halves.view(np.int32), Margin(offset, absolute * self._score_unit + 1, relative)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * self._score_unit

    @property
    def _score_unit(self) -> float:
        return (self._gain * self._gain if self._squares else self._gain) / 2

    def _narrow_limits(self, found: Candidates, padded: int) -> AnyArray:
        """A query that does not fit finds nothing, like those that pad the last tile."""
        limits, count = np.empty(padded, np.int32), len(found.limits)
        limits[:count] = np.minimum(found.limits, PADDING_BASE - 1)
        limits[:count][found.slack == np.inf] = -2 * PADDING_BASE
        limits[count:] = -2 * PADDING_BASE
        return limits

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        """Scoring more than a row in a hundred would cost more than the finer scan does."""
        queries, request, part = block[:3]
        affordable = (part.stop - part.start) // 100 + 4 * min(request.k, 256)
        hopeless = ((found.dropped > affordable) | (found.slack == np.inf)).nonzero()[0]
        if not len(hopeless):
            return super()._finish(block, found)
        self._is_too_coarse |= len(hopeless) > max(2, len(queries) / 3)
        return self._finish_with(self._fine_scan(None), hopeless, block, found)

    def _fine_scan(self, n_jobs: int | None) -> Scan:
        with self._lock:
            if self._fine is None:
                self._fine = self._new_fine_scan(n_jobs)
            return self._fine

    def _new_fine_scan(self, n_jobs: int | None) -> Scan:
        return Scan(self.points, self.metric, self.embedding, n_jobs)
