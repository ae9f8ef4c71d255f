"""Manhattan's scan on 8-bit integers: twice as quick again as 16, for data that fills its range."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.bytes import HAS_BYTE_GAPS, pack_bytes, scan_bytes, widen_ranges
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.panels import ABSOLUTES
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES
from nearkin.search.coarse import CoarseScan
from nearkin.search.embedding import Embedding, aligned_empty
from nearkin.search.metric import read_only
from nearkin.search.neighborhoods import Neighborhoods, Request, assemble
from nearkin.search.scan import Scan, tiled
from nearkin.search.screen import Block, Margin, empty_candidates
from nearkin.search.threads import blocks, run

_NARROWEST, _WIDEST = 16, 2048
_TOP = 255
# The least mean gap between near rows of a sample, in steps of the grid, at which rounding leaves few rows in doubt.
_FEWEST_STEPS = 10
_CELLS_PER_TASK = 2**19


class ByteScan(CoarseScan):
    """v is the sum of the gaps less the row's own error, so it lies below the score but for the query's error.

    A margin that held both ways would let too many rows through. So the limit that follows from the k-th value is only
    a likely one. It is checked against the k-th distance, and a query that fails the check is screened again.
    """

    @staticmethod
    def serves(points: AnyArray, embedding: Embedding) -> bool:
        is_suited = HAS_BYTE_GAPS and embedding.norm == ABSOLUTES and _NARROWEST <= embedding.width <= _WIDEST
        if not (is_suited and CoarseScan.serves(points, embedding) and embedding.largest_cell < 1e300):
            return False
        sample = embedding.vectors(points[:: len(points) // 128])
        nearest = np.sort([np.abs(sample - each).mean(axis=1) for each in sample[::32]])[:, 1]
        return bool(np.median(nearest) * _TOP > _FEWEST_STEPS * np.ptp(sample, axis=0).max() > 0)

    def _pack(self, n_jobs: int | None) -> None:
        points, embedding, depth = self.points, self.embedding, -(-self.embedding.width // 8)

        def ranges(span: slice) -> AnyArray:
            bounds = points[[span.start] * 2].astype(np.result_type(points, np.float32))
            widen_ranges(read_only(points[span]), *bounds)
            return bounds

        bounds = np.concatenate(run(ranges, blocks(len(points), _CELLS_PER_TASK // embedding.width, n_jobs), n_jobs))
        lows = bounds.min(axis=0).astype(np.float64)
        self._corners = embedding.vectors(np.array([lows, bounds.max(axis=0)]))
        self._gain = _TOP / float((embedding.scale * (bounds.max(axis=0) - lows)).max())
        self._panels = aligned_empty((len(self._rows) // PANEL, 2 * depth, PANEL), np.int32)
        self._bases = aligned_empty((len(self._rows),), np.int32)

        def fill(span: slice, source: AnyArray, rows: IntArray) -> None:
            cells, bases = self._panels[span].view(np.int64), self._bases[span.start * PANEL : span.stop * PANEL]
            pack_bytes(source, rows, lows, embedding.scale * self._gain, cells, bases, np.zeros(depth, np.int64))

        embedding.for_panels(fill, points, self._rows, PANEL, n_jobs)
        # Errors mostly cancel: what is left of a pair's has a variance of a sixth in each column.
        self._likely_shortfall = 2 * math.sqrt(embedding.width / 6) - float(self._bases[self._rows >= 0].mean())
        self.query_cost /= 4
        self.largest_block = min(1024, 2 * self.largest_block)

    def _new_fine_scan(self, n_jobs: int | None) -> Scan:
        return CoarseScan(self.points, self.metric, self.embedding, n_jobs)

    def prepare(self, queries: AnyArray) -> tuple[IntArray, Margin]:
        """A query outside the grid is drawn in, which nears all rows alike."""
        vectors, norms = self.embedding.queries(queries, np.float64)
        steps = (vectors - self._corners[0]) * self._gain
        inside, octets = steps.clip(0, _TOP), np.zeros((len(queries), 4 * self._panels.shape[1]), np.uint8)
        octets[:, : steps.shape[1]] = rounded = np.rint(inside)
        radius = float(np.abs(self._corners).sum())
        absolute = self._gain * self.embedding.far_error(norms, radius, np.float64)
        absolute += np.abs(inside - rounded).sum(axis=1)
        return octets.view(np.int64), Margin(np.abs(steps - inside).sum(axis=1), absolute, 0.0)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * self._gain

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles, spill = tiled(prepared), np.empty(TILE_QUERIES * PANEL, np.int32)
        limits = self._narrow_limits(found, len(tiles) * TILE_QUERIES)
        scan_bytes(*self._part(part, found), tiles, limits, spill, found)

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def search_block(self, queries: AnyArray, request: Request, part: slice) -> Neighborhoods:
        block = Block(queries, request, part, *self.prepare(queries))
        k = request.k if request.k < part.stop - part.start else 0
        answer, used = self._search_within(block, k, block.margin.limits(self.scores(request.radii)))
        needed = block.margin.limits(self.scores(np.minimum(request.radii, answer.kth_distances(request.k))))
        if not len(unsure := np.flatnonzero(is_unsure := needed > used)):
            return answer
        again = self._search_within(block.only(unsure), 0, needed[unsure])[0]
        return assemble([(slice(None), answer.where(~is_unsure[answer.queries])), (unsure, again)], len(queries))

    def _search_within(self, block: Block, k: int, limits: FloatArray) -> tuple[Neighborhoods, FloatArray]:
        """The nearest of the rows within the limits, which fall as k rows are found; and where they fell to."""
        places = np.full(len(limits), 4 * k + 64) if k else None
        found = empty_candidates(block, k, 1.0, block.margin.absolute + self._likely_shortfall, limits, places)
        first, end = block.part.start, block.part.stop
        # Among a sixteenth of the rows the k-th value is far above the last, and slack would only let more rows in.
        if early := (k >= 4) * (end - first) // (16 * PANEL) * PANEL:
            hasty = found._replace(slack=np.where(found.slack < np.inf, 0.0, np.inf))
            self.collect(block.prepared, block.request, slice(first, first + early), hasty)
        self.collect(block.prepared, block.request, slice(first + early, end), found)
        return self._finish(block, found), found.limits
