"""The scan on rounded integers, which does more arithmetic per instruction than float32 does.

`CoarseScan` has 16 bits per cell, and serves the Euclidean and the Manhattan norm. `ByteScan` has 8 bits, and serves
the Manhattan norm on data that fills its range.
"""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.bytes import pack_bytes, scan_bytes, widen_ranges
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.panels import PADDING_BASE, SQUARES, round_panels, round_queries
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES
from nearkin.search.embedding import Embedding, aligned_empty
from nearkin.search.metric import Metric, as_float64, read_only
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble
from nearkin.search.scan import Scan, tiled
from nearkin.search.screen import Block, Margin, empty_candidates
from nearkin.search.threads import Lock, blocks, run

# These are the largest norms of a rounded row and query. Euclidean screen values stay below |x|²/2 + |q||x| < 2**30.
# Manhattan's lie between -|q|/2 and |q| + |x|/2, a range that starts above -2**14 and is shorter than 2**16.
_EUCLIDEAN_ROW_NORM = 20_000
_MANHATTAN_ROW_NORM = 25_000
_QUERY_NORM = 32_000.0
# The grid is set from a sample of the rows, with this much room for longer ones.
_HEADROOM = 1.3

_LARGEST_BYTE = 255
# Near rows must differ by this many steps of the byte grid on average, or rounding would leave too many in doubt.
_FEWEST_STEPS = 10
_CELLS_PER_TASK = 2**19


class CoarseScan(Scan):
    """Integer sums are exact, so the only error is the rounding of the vectors, which is measured as they are packed.

    Queries for which the grid is too small or too coarse go to a finer scan, which is built when it is first needed.
    """

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric, embedding, n_jobs)
        self._lock = Lock()
        self._fine: Scan | None = None
        self._is_tried = False
        self._is_too_coarse = False

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        if not self._is_tried and len(queries) > 200:
            # If the grid is too coarse, one tile of queries shows that more cheaply than a whole block.
            self._is_tried = True
            few = slice(None, None, math.ceil(len(queries) / TILE_QUERIES))
            super().search(queries[few], Request(request.radii[few].copy(), request.k), n_jobs)
        if self._is_too_coarse:
            return self._fine_scan(n_jobs).search(queries, request, n_jobs)
        return super().search(queries, request, n_jobs)

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        # Each 32-bit word holds two rounded cells, as its 16-bit halves.
        halves = np.zeros((len(queries), 2 * self._panels.shape[1]), np.int16)
        measures = np.empty((3, len(queries)))
        lifted = as_float64(self.embedding.lift_queries(queries))
        scale = self.embedding.scale * self._gain
        round_queries(self._is_euclidean, lifted, self.embedding.centre, scale, _QUERY_NORM, halves, measures)
        norms, errors, offset = measures
        rounding = (errors + (self._row_error + 1e-6)) / self._gain
        _, absolute, relative = self.embedding.margin(norms / self._gain, np.float64, rounding)
        # The rows' bases were halved, which rounded them by up to a half.
        return halves.view(np.int32), Margin(offset, absolute * self._score_unit + 1, relative)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * self._score_unit

    @property
    def _score_unit(self) -> float:
        return (self._gain * self._gain if self._is_euclidean else self._gain) / 2

    def _pack(self, n_jobs: int | None) -> None:
        self._is_euclidean = self.embedding.norm == SQUARES
        self._panels = aligned_empty((len(self._rows) // PANEL, math.ceil(self.embedding.width / 2), PANEL), np.int32)
        self._bases = aligned_empty((len(self._rows),), np.int32)
        sample = self.points[:: math.ceil(len(self.points) / 1024)]
        longest = float(self.embedding.norms(self.embedding.vectors(sample)).max())
        allowed = _EUCLIDEAN_ROW_NORM if self._is_euclidean else _MANHATTAN_ROW_NORM
        # The gain multiplies the vectors before they are rounded. A row far beyond the sample costs one more pass.
        self._gain = allowed / (_HEADROOM * max(longest, 1e-100))
        while (norm := self._round_rows(n_jobs)) > allowed:
            self._gain *= 0.95 * allowed / norm
        self.query_cost /= 2

    def _round_rows(self, n_jobs: int | None) -> float:
        """Fill the panels, and record the largest rounding error of any row. Returns the largest norm."""
        centre, scale = self.embedding.centre, self.embedding.scale * self._gain

        def fill(span: slice, source: AnyArray, rows: IntArray) -> tuple[float, float]:
            cells, bases = self._panels[span], self._bases[span.start * PANEL : span.stop * PANEL]
            halves = np.zeros(2 * cells.shape[1], np.int16)
            return round_panels(self._is_euclidean, source, rows, centre, scale, cells, bases, halves)

        sizes = np.max(self.embedding.for_panels(fill, self.points, self._rows, PANEL, n_jobs), axis=0)
        norm, self._row_error = np.sqrt(sizes) if self._is_euclidean else sizes
        return float(norm)

    def _limits_for_panels(self, found: Candidates, padded: int) -> AnyArray:
        """A query that does not fit the grid finds nothing, just like those that pad the last tile."""
        count = len(found.limits)
        limits = np.empty(padded, np.int32)
        limits[:count] = np.minimum(found.limits, PADDING_BASE - 1)
        limits[:count][found.slack == np.inf] = -2 * PADDING_BASE
        limits[count:] = -2 * PADDING_BASE
        return limits

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        # Scoring more than one row in a hundred would cost more than the finer scan does.
        affordable = (block.part.stop - block.part.start) // 100 + 4 * min(block.request.k, 256)
        hopeless = ((found.dropped > affordable) | (found.slack == np.inf)).nonzero()[0]
        if not len(hopeless):
            return super()._finish(block, found)
        if len(hopeless) > max(2, len(block.queries) / 3):
            self._is_too_coarse = True
        return self._finish_with(self._fine_scan(None), hopeless, block, found)

    def _fine_scan(self, n_jobs: int | None) -> Scan:
        with self._lock:
            if self._fine is None:
                self._fine = self._new_fine_scan(n_jobs)
            return self._fine

    def _new_fine_scan(self, n_jobs: int | None) -> Scan:
        return Scan(self.points, self.metric, self.embedding, n_jobs)


class ByteScan(CoarseScan):
    """A screen value is the sum of the gaps less the row's rounding error, so only the query's error can raise it.

    A margin that held both ways would let too many rows through. So the limit that follows from the k-th value is only
    a likely one. It is checked against the k-th exact distance, and a query that fails the check is screened again.
    """

    @staticmethod
    def resolves(points: AnyArray, embedding: Embedding) -> bool:
        """Tell from a sample whether 8 bits can tell near rows apart."""
        if not (16 <= embedding.width <= 2048 and embedding.largest_cell < 1e300):
            return False
        sample = embedding.vectors(points[:: len(points) // 128])
        mean_gaps = np.sort([np.abs(sample - each).mean(axis=1) for each in sample[::32]])
        step = np.ptp(sample, axis=0).max() / _LARGEST_BYTE
        return bool(np.median(mean_gaps[:, 1]) > _FEWEST_STEPS * step > 0)

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        """A query outside the grid is moved onto its edge, which brings it equally nearer to all rows."""
        vectors, norms = self.embedding.queries(queries, np.float64)
        steps = (vectors - self._corners[0]) * self._gain
        inside = steps.clip(0, _LARGEST_BYTE)
        rounded = np.rint(inside)
        octets = np.zeros((len(queries), 4 * self._panels.shape[1]), np.uint8)
        octets[:, : steps.shape[1]] = rounded
        radius = float(np.abs(self._corners).sum())
        absolute = self._gain * self.embedding.far_error(norms, radius, np.float64)
        absolute += np.abs(inside - rounded).sum(axis=1)
        return octets.view(np.int64), Margin(np.abs(steps - inside).sum(axis=1), absolute, 0.0)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * self._gain

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles = tiled(prepared)
        limits = self._limits_for_panels(found, len(tiles) * TILE_QUERIES)
        spill = np.empty(TILE_QUERIES * PANEL, np.int32)
        scan_bytes(*self._panels_of(part, found), tiles, limits, spill, found)

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def search_block(self, queries: AnyArray, request: Request, part: slice) -> Neighborhoods:
        block = Block(queries, request, part, *self.prepare(queries))
        k = request.k if request.k < part.stop - part.start else 0
        answer, used = self._search_within(block, k, block.margin.limits(self.scores(request.radii)))
        needed = block.margin.limits(self.scores(np.minimum(request.radii, answer.kth_distances(request.k))))
        is_unsure = needed > used
        if not is_unsure.any():
            return answer
        unsure = np.flatnonzero(is_unsure)
        again = self._search_within(block.only(unsure), 0, needed[unsure])[0]
        return assemble([(slice(None), answer.where(~is_unsure[answer.queries])), (unsure, again)], len(queries))

    def _search_within(self, block: Block, k: int, limits: FloatArray) -> tuple[Neighborhoods, FloatArray]:
        """Find the nearest rows within the limits, which fall as k rows are found. Also returns where they fell to."""
        places = np.full(len(limits), 4 * k + 64) if k else None
        found = empty_candidates(block, k, 1.0, block.margin.absolute + self._likely_shortfall, limits, places)
        first, end = block.part.start, block.part.stop
        # Among the first sixteenth of the rows the k-th value is far above its final size, so it needs no slack.
        early = (end - first) // (16 * PANEL) * PANEL if k >= 4 else 0
        if early:
            without_slack = found._replace(slack=np.where(found.slack < np.inf, 0.0, np.inf))
            self.collect(block.prepared, block.request, slice(first, first + early), without_slack)
        self.collect(block.prepared, block.request, slice(first + early, end), found)
        return self._finish(block, found), found.limits

    def _pack(self, n_jobs: int | None) -> None:
        points, embedding = self.points, self.embedding
        depth = math.ceil(embedding.width / 8)

        def column_ranges(span: slice) -> AnyArray:
            bounds = points[[span.start, span.start]].astype(np.result_type(points, np.float32))
            widen_ranges(read_only(points[span]), *bounds)
            return bounds

        spans = blocks(len(points), _CELLS_PER_TASK // embedding.width, n_jobs)
        bounds = np.concatenate(run(column_ranges, spans, n_jobs))
        lows, highs = bounds.min(axis=0).astype(np.float64), bounds.max(axis=0)
        self._corners = embedding.vectors(np.array([lows, highs]))
        self._gain = _LARGEST_BYTE / float((embedding.scale * (highs - lows)).max())
        self._panels = aligned_empty((len(self._rows) // PANEL, 2 * depth, PANEL), np.int32)
        self._bases = aligned_empty((len(self._rows),), np.int32)

        def fill(span: slice, source: AnyArray, rows: IntArray) -> None:
            cells, bases = self._panels[span].view(np.int64), self._bases[span.start * PANEL : span.stop * PANEL]
            pack_bytes(source, rows, lows, embedding.scale * self._gain, cells, bases, np.zeros(depth, np.int64))

        embedding.for_panels(fill, points, self._rows, PANEL, n_jobs)
        # Rounding errors mostly cancel. What is left of a pair's has a variance of a sixth in each column.
        self._likely_shortfall = 2 * math.sqrt(embedding.width / 6) - float(self._bases[self._rows >= 0].mean())
        self.query_cost /= 4
        self.largest_block = min(1024, 2 * self.largest_block)

    def _new_fine_scan(self, n_jobs: int | None) -> Scan:
        return CoarseScan(self.points, self.metric, self.embedding, n_jobs)
