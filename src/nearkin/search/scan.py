"""The brute-force indexes, in which every row passes through a tile of float32 registers."""

import math
from dataclasses import replace

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.metric_scans import GREATEST_EXPONENT, LEAST_EXPONENT, POWER_ERROR, scan_powers
from nearkin._compiled.search.panels import ABSOLUTES, LARGEST, PADDING_BASE, SQUARES
from nearkin._compiled.search.scan import CHUNK, PANEL, TILE_QUERIES, panel_bases, scan, scan_wide
from nearkin._compiled.simd import LANES
from nearkin.search.embedding import TOP_EXPONENT, Embedding, aligned_empty
from nearkin.search.index import SCREEN_OVERHEAD, Exhaustive, Index
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.screen import Margin, ScreenedIndex

# Beyond this p, float32 has too little range for the powers, and the largest gap alone is a good bound.
LARGEST_P = 16

# This is the relative error of one operation in float32.
_ROUNDING = 2.0**-24
_CACHED_QUERY_BYTES = 2**15
# Beyond this width a panel outgrows the cache, and one running sum would round away the differences between rows.
_WIDE = 2048
# The product of a longer query with a row could overflow.
_LONGEST_QUERY = 2.0**84


class Scan(ScreenedIndex):
    """The best index where the data has many independent directions.

    The rows lie in *panels*, which hold ``PANEL`` rows column by column. A row's screen value starts from its *base*,
    which is the part that does not depend on the query.
    """

    row_step = PANEL
    smallest_block = 8 * TILE_QUERIES

    def __init__(self, points: AnyArray, metric: Metric, embedding: Embedding, n_jobs: int | None = None) -> None:
        super().__init__(points, metric)
        self.embedding = embedding
        self.loose = embedding.loose
        self.largest_cell = math.inf if embedding.is_lifted else embedding.largest_cell
        self.query_cost = scan_cost(len(points), embedding.width) * (20 if self.loose else 1)
        self.largest_block = min(1024, max(16 * TILE_QUERIES, _CACHED_QUERY_BYTES // (4 * embedding.width)))
        self._rows = scattered_rows(len(points))
        self._is_wide = False
        self._last_masked: tuple[BoolArray, AnyArray] | None = None
        self._pack(n_jobs)

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        if self.embedding.norm == SQUARES:
            return self._for_products(*self.embedding.queries(queries, np.float64, _LONGEST_QUERY))
        return self._for_gaps(*self.embedding.queries(queries, np.float64))

    def scores(self, distances: FloatArray) -> FloatArray:
        return self.embedding.scores(distances) * (0.5 if self.embedding.norm == ABSOLUTES else 1)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles = math.ceil(len(prepared) / TILE_QUERIES)
        limits = self._limits_for_panels(found, tiles * TILE_QUERIES)
        panels = self._panels_of(part, found)
        if self._is_wide:
            sums = np.empty((tiles, TILE_QUERIES * PANEL), np.float32)
            scan_wide(self.embedding.norm, *panels, np.ascontiguousarray(prepared), limits, sums, found)
        else:
            spill = np.empty(TILE_QUERIES * PANEL, prepared.dtype)
            scan(self.embedding.norm, *panels, tiled(prepared), limits, spill, found)

    def _pack(self, n_jobs: int | None) -> None:
        width = self.embedding.width
        self._panels: AnyArray = self.embedding.pack(self.points, self._rows, PANEL, np.float32, n_jobs)
        self._bases = aligned_empty((len(self._rows),), np.float32)
        self._extent = panel_bases(self.embedding.norm, self._panels, self._bases)
        self._is_wide = width > _WIDE and self.embedding.norm != LARGEST
        # A sum of n terms is off by at most n roundings of the sum of their sizes.
        terms = (CHUNK if self._is_wide else width) + width // CHUNK + 4
        self._rounding = 1.1 * terms * _ROUNDING

    def _for_products(self, vectors: FloatArray, norms: FloatArray) -> tuple[FloatArray, Margin]:
        """Prepare for the screen value |x|² - 2 q.x.

        That is off by at most ``rounding * (2 |x|² + 2 |q| |x|)``. For a row at the distance D, |x| is at most |q| + D.
        For a query that lies far off, the length of the longest row is the better bound.
        """
        _, absolute, relative = self.embedding.margin(norms, np.float32, sums=False)
        rounding = self._rounding
        longest_row = 1.01 * math.sqrt(self._extent + 2.0**-100)
        offset = np.where(norms < np.inf, norms * norms, 0)
        margin = Margin(offset, 2 * absolute + 7 * rounding * norms * norms, relative + 6 * rounding)
        is_far = norms > 2 * longest_row
        if is_far.any():
            error = self.embedding.far_error(norms, longest_row, np.float32)
            margin = margin.fixed_at(is_far, error + 2 * rounding * longest_row * (longest_row + norms))
        return np.multiply(vectors, -2, dtype=np.float32), margin

    def _for_gaps(self, vectors: FloatArray, norms: FloatArray) -> tuple[FloatArray, Margin]:
        """Prepare for the Manhattan or the Chebyshev norm.

        A query far outside the cube that holds the rows is moved in, along a path that nears all rows equally.
        """
        _, absolute, relative = self.embedding.margin(norms, np.float32, sums=False)
        is_manhattan = self.embedding.norm == ABSOLUTES
        rounding, side = self._rounding, 3 * self._extent
        offset = np.zeros(len(norms))
        is_far = np.abs(vectors).max(axis=1) > side
        if is_far.any():
            far = vectors[is_far]
            if is_manhattan:
                offset[is_far] = np.maximum(np.abs(far) - side, 0).sum(axis=1)
                vectors[is_far] = far.clip(-side, side)
            else:
                offset[is_far] = norms[is_far] - side
                vectors[is_far] = np.copysign(np.maximum(np.abs(far) - offset[is_far, None], 0), far)
        vectors = vectors.astype(np.float32)
        if is_manhattan:
            # The screen value sum(max(q, x) - x / 2) is (D + sum q) / 2. It is off by at most
            # rounding * (2 |x| + |q|), which is at most rounding * (3 |q| + 2 D).
            offset = (offset - vectors.sum(axis=1, dtype=np.float64)) / 2
            absolute = absolute + 3 * rounding * norms
            relative = relative + 5 * rounding
        margin = Margin(offset, absolute, relative)
        if is_far.any():
            longest_row = self._extent * (self.embedding.width if is_manhattan else 1)
            error = self.embedding.far_error(norms, longest_row, np.float32)
            margin = margin.fixed_at(is_far, error + 5 * rounding * longest_row)
        return vectors, margin

    def _panels_of(self, part: slice, found: Candidates) -> tuple[AnyArray, AnyArray, IntArray]:
        """Return the panels, bases and rows of a part. Parts divide the panels in the order that they are stored."""
        first, end = part.start // PANEL, math.ceil(part.stop / PANEL)
        is_masked = len(found.allowed) and len(found.limits) >= self.smallest_block
        bases = self._bases_under(found.allowed) if is_masked else self._bases
        return self._panels[first:end], bases[first * PANEL : end * PANEL], self._rows[first * PANEL : end * PANEL]

    def _bases_under(self, allowed: BoolArray) -> AnyArray:
        """Let refused rows start beyond every limit. If they were the nearest, each would be offered to every query."""
        last = self._last_masked
        if last is None or last[0] is not allowed:
            beyond = self._bases.dtype.type(np.inf if self._bases.dtype.kind == "f" else PADDING_BASE)
            last = self._last_masked = allowed, np.where(allowed.take(self._rows), self._bases, beyond)
        return last[1]

    def _limits_for_panels(self, found: Candidates, padded: int) -> AnyArray:
        return float_limits(found, padded)


class PowerScan(Scan):
    """The scan for a Minkowski p other than 1, 2 and infinity.

    It sums approximate powers of the gaps. Clamping those can only lower a sum, which a loose screen may do.
    """

    smallest_block = 1

    def prepare(self, queries: AnyArray) -> tuple[FloatArray, Margin]:
        """Each gap g is off by at most ``error * (2 |q| + |g|)``, and by what underflow loses."""
        p, width = self.metric.p, self.embedding.width
        vectors, norms = self.embedding.queries(queries, np.float32)
        error = 4 * _ROUNDING
        underflow = 2.0**-120 + 2.0**-1070 * self.embedding.scale.max()
        gap_errors = (2 * error * np.abs(vectors, dtype=np.float64) + underflow) / 2.0**self._shift
        # Below p = 1, (a + b)^p is at most a^p + b^p. Above, it is at most (1 + s)^(p-1) a^p + (1 + 1/s)^(p-1) b^p,
        # for any share s.
        share, excess = 2.0**-10, max(p - 1, 0)
        rounding = 1 + (1 + p) * POWER_ERROR + (width + 8) * 2 * _ROUNDING
        absolute = (1 + 1 / share) ** excess * (gap_errors**p).sum(axis=1) + width * 2.0 ** (LEAST_EXPONENT + 1)
        growth = (1 + share) ** excess * (1 + 2 * error) ** p * rounding
        return vectors, Margin(np.zeros(len(norms)), np.where(np.isinf(norms), np.inf, absolute * rounding), growth - 1)

    def scores(self, distances: FloatArray) -> FloatArray:
        return (self.embedding.embedded_distances(distances) / 2.0**self._shift) ** self.metric.p

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        scan_powers(self.metric.p, self._shift, *self._panels_of(part, found), prepared, found)

    def _pack(self, n_jobs: int | None) -> None:
        super()._pack(n_jobs)
        # The bases must be zero. Multiplying by zero keeps the NaN of the rows that pad the last panel.
        self._bases *= 0
        # Gaps are divided by two to this power, so that their powers stay within float32.
        self._shift = max(0, math.ceil(TOP_EXPONENT + 1 - GREATEST_EXPONENT / self.metric.p))
        self.query_cost *= 2


class ProductScan(Index):
    """Finds the largest inner products, by a Euclidean scan of lifted vectors.

    That needs queries just shorter than 1. They are scaled by a power of two, which changes no digit of a product.
    """

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan.points, scan.metric)
        self._scan = scan
        self._exhaustive = Exhaustive(scan.points, scan.metric)

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        queries = queries.astype(np.float64)
        exponents = np.frexp(np.abs(queries).max(axis=1))[1]
        exponents += np.frexp(np.linalg.norm(np.ldexp(queries, -exponents[:, None]), axis=1))[1]
        with np.errstate(over="ignore"):
            request = replace(request, radii=np.ldexp(request.radii, -exponents))
        scanning = SCREEN_OVERHEAD + self._scan.cost(len(queries), request)
        is_filtered = len(request.filter.allowed) > 0
        scores_all = is_filtered and self._exhaustive.cost(len(queries), request) < scanning
        index = self._exhaustive if scores_all else self._scan
        found = index.search(np.ldexp(queries, -exponents[:, None], out=queries), request, n_jobs)
        return replace(found, distances=np.ldexp(found.distances, np.repeat(exponents, found.sizes)))


def float_limits(found: Candidates, padded: int) -> FloatArray:
    """Copy the limits as float32. The queries that pad the last tile get NaN, which no row passes."""
    limits = np.full(padded, np.nan, np.float32)
    limits[: len(found.limits)] = np.minimum(found.limits, 3e38)
    return limits


def tiled(queries: AnyArray) -> AnyArray:
    """Lay queries out in tiles of shape (width, ``TILE_QUERIES``), padded with zeros."""
    tiles, width = math.ceil(len(queries) / TILE_QUERIES), queries.shape[1]
    padded = np.zeros((tiles * TILE_QUERIES, width), queries.dtype)
    padded[: len(queries)] = queries
    return np.ascontiguousarray(padded.reshape(tiles, TILE_QUERIES, width).transpose(0, 2, 1))


def scan_cost(rows: int, width: int) -> float:
    """Estimate the nanoseconds for one query among many."""
    return rows * (width + 2) / (6 * LANES)


def scattered_rows(count: int) -> IntArray:
    """Number the rows for the panels, padded with -1.

    The panels come in golden-ratio order, so that a query meets near rows early even if the data is sorted.
    """
    panels = math.ceil(count / PANEL)
    step = round(panels * 0.618034)
    while math.gcd(step, panels) != 1:
        step += 1
    firsts = (np.arange(panels) * step % panels * PANEL).astype(np.int32)
    rows = np.add.outer(firsts, np.arange(PANEL, dtype=np.int32)).reshape(-1)
    rows[rows >= count] = -1
    return rows
