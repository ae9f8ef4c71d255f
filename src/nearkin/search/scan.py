"""The brute-force index: every row passes through a float32 register tile."""

import math
from dataclasses import replace

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.panels import ABSOLUTES, LARGEST, PADDING_BASE, SQUARES
from nearkin._compiled.search.powers import GREATEST_EXPONENT, LEAST_EXPONENT, POWER_ERROR, scan_powers
from nearkin._compiled.search.scan import CHUNK, PANEL, TILE_QUERIES, panel_bases, scan, scan_wide
from nearkin._compiled.simd import LANES
from nearkin.search.embedding import TOP_EXPONENT, Embedding, aligned_empty
from nearkin.search.index import Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.screen import Margin, ScreenedIndex

_ROUNDING = 2.0**-24
_CACHED_QUERY_BYTES = 2**15
# Beyond this width a panel outgrows the cache, and one running sum would round away the differences between rows.
_WIDE = 2048
# The product of a longer query and a row could overflow.
_FARTHEST_FACTOR = 2.0**84


class Scan(ScreenedIndex):
    """Best where the data has many independent directions."""

    row_step = PANEL
    smallest_block = 8 * TILE_QUERIES
    _is_wide = False
    _last_masked: tuple[BoolArray, AnyArray] | None = None

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self.embedding, self.loose = embedding, embedding.loose
        self.largest_cell = math.inf if embedding.is_lifted else embedding.largest_cell
        self._rows = scattered_rows(len(points))
        self.query_cost = scan_cost(len(points), embedding.width) * (20 if self.loose else 1)
        self.largest_block = min(1024, max(16 * TILE_QUERIES, _CACHED_QUERY_BYTES // (4 * embedding.width)))
        self._pack(n_jobs)

    def _pack(self, n_jobs: int | None) -> None:
        self._panels: AnyArray = self.embedding.pack(self.points, self._rows, PANEL, np.float32, n_jobs)
        self._bases = aligned_empty((len(self._rows),), np.float32)
        self._extent = panel_bases(self.embedding.norm, self._panels, self._bases)
        width = self.embedding.width
        self._is_wide = width > _WIDE and self.embedding.norm != LARGEST
        # A sum of n terms is off by at most n roundings of the sum of their sizes.
        self._rounding = 1.1 * ((CHUNK if self._is_wide else width) + width // CHUNK + 4) * _ROUNDING

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        if self.embedding.norm == SQUARES:
            return self._for_products(*self.embedding.queries(queries, np.float64, _FARTHEST_FACTOR))
        return self._for_gaps(*self.embedding.queries(queries, np.float64))

    def _for_products(self, vectors: FloatArray, norms: FloatArray) -> tuple[FloatArray, Margin]:
        """v = |x|² - 2 q.x is off by rounding * (2 |x|² + 2 |q| |x|), where |x| is at most |q| + D, and the radius."""
        _, absolute, relative = self.embedding.margin(norms, np.float32, sums=False)
        rounding, radius = self._rounding, 1.01 * math.sqrt(self._extent + 2.0**-100)
        offset = np.where(norms < np.inf, norms * norms, 0)
        margin = Margin(offset, 2 * absolute + 7 * rounding * norms * norms, relative + 6 * rounding)
        if (far := norms > 2 * radius).any():
            error = self.embedding.far_error(norms, radius, np.float32) + 2 * rounding * radius * (radius + norms)
            margin = margin.fixed_at(far, error)
        return np.multiply(vectors, -2, dtype=np.float32), margin

    def _for_gaps(self, vectors: FloatArray, norms: FloatArray) -> tuple[FloatArray, Margin]:
        """A query outside the cube that holds the rows is drawn in, along a path that nears all rows alike."""
        _, absolute, relative = self.embedding.margin(norms, np.float32, sums=False)
        is_summed, rounding, side = self.embedding.norm == ABSOLUTES, self._rounding, 3 * self._extent
        offset = np.zeros(len(norms))
        if (far := np.abs(vectors).max(axis=1) > side).any():
            excess = np.maximum(np.abs(vectors) - (side if is_summed else norms[:, None] - side), 0)
            vectors[far] = (vectors.clip(-side, side) if is_summed else np.copysign(excess, vectors))[far]
            offset[far] = (excess.sum(axis=1) if is_summed else norms - side)[far]
        vectors = vectors.astype(np.float32)
        if is_summed:
            # v = sum(max(q, x) - x / 2) = (D + sum q) / 2, off by rounding * (2 |x| + |q|) <= rounding * (3 |q| + 2 D).
            offset = (offset - vectors.sum(axis=1, dtype=np.float64)) / 2
            absolute, relative = absolute + 3 * rounding * norms, relative + 5 * rounding
        margin = Margin(offset, absolute, relative)
        if far.any():
            radius = self._extent * (self.embedding.width if is_summed else 1)
            margin = margin.fixed_at(far, self.embedding.far_error(norms, radius, np.float32) + 5 * rounding * radius)
        return vectors, margin

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * (0.5 if self.embedding.norm == ABSOLUTES else 1)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        padded = -(-len(prepared) // TILE_QUERIES) * TILE_QUERIES
        limits = self._narrow_limits(found, padded)
        panels = self._part(part, found)
        if self._is_wide:
            sums = np.empty((padded // TILE_QUERIES, TILE_QUERIES * PANEL), np.float32)
            scan_wide(self.embedding.norm, *panels, np.ascontiguousarray(prepared), limits, sums, found)
        else:
            spill = np.empty(TILE_QUERIES * PANEL, prepared.dtype)
            scan(self.embedding.norm, *panels, tiled(prepared), limits, spill, found)

    def _part(self, part: slice, found: Candidates) -> tuple[AnyArray, AnyArray, IntArray]:
        """The panels, bases and rows of a part. Parts divide the panels in the order that they are stored."""
        first, end = part.start // PANEL, -(-part.stop // PANEL)
        is_masked = len(found.allowed) and len(found.limits) >= self.smallest_block
        bases = self._bases_under(found.allowed) if is_masked else self._bases
        return self._panels[first:end], bases[first * PANEL : end * PANEL], self._rows[first * PANEL : end * PANEL]

    def _bases_under(self, allowed: BoolArray) -> AnyArray:
        """Refused rows start beyond every limit. If they were the nearest, each would be offered to every query."""
        if (last := self._last_masked) is None or last[0] is not allowed:
            beyond = self._bases.dtype.type(np.inf if self._bases.dtype.kind == "f" else PADDING_BASE)
            last = self._last_masked = allowed, np.where(allowed.take(self._rows), self._bases, beyond)
        return last[1]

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


class ProductScan(Index):
    """The embedding needs queries just shorter than 1. Scaling by a power of two changes no digit of a product."""

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan.points, scan.metric)
        self._scan = scan

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        powers = np.frexp(np.abs(queries := queries.astype(np.float64)).max(axis=1))[1]
        powers += np.frexp(np.linalg.norm(np.ldexp(queries, -powers[:, None]), axis=1))[1]
        with np.errstate(over="ignore"):
            request = replace(request, radii=np.ldexp(request.radii, -powers))
        found = self._scan.search(np.ldexp(queries, -powers[:, None], out=queries), request, n_jobs)
        return replace(found, distances=np.ldexp(found.distances, np.repeat(powers, found.sizes)))


# Beyond this, float32 has too little range for the powers, and the largest gap alone is a good bound.
LARGEST_P = 16
# A coordinate's relative error, and the subtraction's.
_ERROR = 2.0**-22
_SHARE = 2.0**-10


class PowerScan(Scan):
    """Sums approximate powers of the gaps. Clamping them can only lower a sum, which a loose screen may do."""

    smallest_block = 1

    def _pack(self, n_jobs: int | None) -> None:
        super()._pack(n_jobs)
        self._bases *= 0
        self._shift = max(0, math.ceil(TOP_EXPONENT + 1 - GREATEST_EXPONENT / self.metric.p))
        self.query_cost *= 2

    def prepare(self, queries: AnyArray) -> tuple[FloatArray, Margin]:
        """Each gap g is off by at most ``error * (2 |q| + |g|)``, and by what underflow loses."""
        p, width = self.metric.p, self.embedding.width
        vectors, norms = self.embedding.queries(queries, np.float32)
        floor = 2.0**-120 + 2.0**-1070 * self.embedding.scale.max()
        errors = (((2 * _ERROR * np.abs(vectors, dtype=np.float64) + floor) / 2.0**self._shift) ** p).sum(axis=1)
        # (a + b)^p is at most a^p + b^p below p = 1, and (1 + s)^(p-1) a^p + (1 + 1/s)^(p-1) b^p above it, for any s.
        excess = max(p - 1, 0)
        rounding = 1 + (1 + p) * POWER_ERROR + (width + 8) * 2.0**-23
        absolute = (1 + 1 / _SHARE) ** excess * errors + width * 2.0 ** (LEAST_EXPONENT + 1)
        growth = (1 + _SHARE) ** excess * (1 + 2 * _ERROR) ** p * rounding
        return vectors, Margin(np.zeros(len(norms)), np.where(np.isinf(norms), np.inf, absolute * rounding), growth - 1)

    def scores(self, distances: FloatArray) -> FloatArray:
        return (self.embedding.reach(distances) / 2.0**self._shift) ** self.metric.p

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        scan_powers(self.metric.p, self._shift, *self._part(part, found), prepared, found)
