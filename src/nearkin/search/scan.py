"""The brute-force index: every row passes through a float32 register tile."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.panels import ABSOLUTES, SQUARES
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES, panel_bases, scan
from nearkin._compiled.simd import LANES
from nearkin.search.embedding import Embedding, aligned_empty
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Request
from nearkin.search.screen import Margin, ScreenedIndex

_ROUNDING = 2.0**-24
_CACHED_QUERY_BYTES = 2**15


class Scan(ScreenedIndex):
    """Best where the data has many independent directions."""

    row_step = PANEL
    smallest_block = 8 * TILE_QUERIES

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self.embedding, self.loose = embedding, embedding.loose
        self._rows = scattered_rows(len(points))
        self.query_cost = scan_cost(len(points), embedding.width) * (20 if self.loose else 1)
        self.largest_block = min(1024, max(16 * TILE_QUERIES, _CACHED_QUERY_BYTES // (4 * embedding.width)))
        self._pack(n_jobs)

    def _pack(self, n_jobs: int | None) -> None:
        self._panels: AnyArray = self.embedding.pack(self.points, self._rows, PANEL, np.float32, n_jobs)
        self._bases = aligned_empty((len(self._rows),), np.float32)
        panel_bases(self.embedding.norm, self._panels, self._bases)

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        vectors, norms = self.embedding.queries(queries, np.float32)
        _, absolute, relative = self.embedding.margin(norms, np.float32)
        # A sum of n terms is off by at most n roundings of the sum of their sizes, and |x| <= |q| + D.
        rounding = 1.1 * (self.embedding.width + 2) * _ROUNDING
        if self.embedding.norm == SQUARES:
            # v = |x|² - 2 q.x. Both sums are off by rounding * (2 |x|² + 2 |q| |x|) <= rounding * (7 |q|² + 5 D²).
            offset = np.where(norms < np.inf, norms * norms, 0)
            return vectors * -2, Margin(offset, 2 * absolute + 7 * rounding * norms * norms, relative + 6 * rounding)
        if self.embedding.norm == ABSOLUTES:
            # v = sum(max(q, x) - x / 2) = (D + sum q) / 2, off by rounding * (2 |x| + |q|) <= rounding * (3 |q| + 2 D).
            offset = vectors.sum(axis=1, dtype=np.float64) / -2
            return vectors, Margin(offset, absolute + 3 * rounding * norms, relative + 5 * rounding)
        return vectors, Margin(np.zeros(len(norms)), absolute, relative)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * (0.5 if self.embedding.norm == ABSOLUTES else 1)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles = tiled(prepared)
        limits = self._narrow_limits(found, len(tiles) * TILE_QUERIES)
        spill = np.empty(TILE_QUERIES * PANEL, prepared.dtype)
        scan(self.embedding.norm, *self._part(part), tiles, limits, spill, found)

    def _part(self, part: slice) -> tuple[AnyArray, AnyArray, IntArray]:
        """The panels, bases and rows of a part. Parts divide the panels in the order that they are stored."""
        first, end = part.start // PANEL, -(-part.stop // PANEL)
        return (
            self._panels[first:end],
            self._bases[first * PANEL : end * PANEL],
            self._rows[first * PANEL : end * PANEL],
        )

    def _narrow_limits(self, found: Candidates, padded: int) -> AnyArray:
        """The limits in the panels' type. No row passes those of the queries that pad the last tile."""
        return float_limits(found, padded)


def float_limits(found: Candidates, padded: int) -> FloatArray:
    limits = np.full(padded, np.nan, np.float32)
    limits[: len(found.limits)] = np.minimum(found.limits, 3e38)
    return limits


def tiled(queries: AnyArray) -> AnyArray:
    """Queries in groups of shape (width, six), padded with zeros."""
    padded = np.zeros((-(-len(queries) // TILE_QUERIES) * TILE_QUERIES, queries.shape[1]), queries.dtype)
    padded[: len(queries)] = queries
    return np.ascontiguousarray(padded.reshape(-1, TILE_QUERIES, padded.shape[1]).transpose(0, 2, 1))


def scan_cost(rows: int, width: int) -> float:
    """Estimated nanoseconds for one query among many."""
    return rows * (width + 2) / (6 * LANES)


def scattered_rows(count: int) -> IntArray:
    """The rows, padded with -1, with their panels in golden-ratio order: sorted data then finds near rows early."""
    panels = -(-count // PANEL)
    step = round(panels * 0.618034)
    while math.gcd(step, panels) != 1:
        step += 1
    firsts = (np.arange(panels) * step % panels * PANEL).astype(np.int32)
    rows = np.add.outer(firsts, np.arange(PANEL, dtype=np.int32)).reshape(-1)
    rows[rows >= count] = -1
    return rows
