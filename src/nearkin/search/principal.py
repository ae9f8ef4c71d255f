"""Skip most of the arithmetic on wide data that has few strong directions.

Split each vector into its coordinates y on the first r principal axes, and a remainder of length z. By Cauchy-Schwarz,
``|x - q|² >= |x|² + |q|² - 2 (y.y' + z z')``. The scan tests this bound in *stages* of growing r, and leaves a tile as
soon as it fails. Rows and queries are grouped by their leading coordinates, so that most tiles fail the first test.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.kdtree import LEAF
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES, scan_in_stages
from nearkin.search.embedding import aligned_empty
from nearkin.search.kdtree import Splits
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.scan import Scan, float_limits, scan_cost, tiled
from nearkin.search.screen import Block, Margin, ScreenedIndex
from nearkin.search.threads import blocks, run, serial_blas

# The axes are tried only on rows whose width lies between these two bounds.
_NARROWEST = 96
_WIDEST = 8192
# The bound is tested after these numbers of axes.
_STAGES = (10, 24, 56, 112, 192)
_GROUPING_AXES = 8
# The axes are fitted to this many rows, and tested on as many others.
_SAMPLE = 2048
_CELLS_PER_TASK = 2**18
# The first radius comes from this share of the rows, which lie around the query.
_WINDOW_SHARE = 1 / 16
# A tile holds only about this many independent chances for a pair to pass, since its rows and its queries are alike.
_CHANCES_PER_TILE = 12
_ROUNDING = 2.0**-24


class Axes(NamedTuple):
    """Nearly orthonormal float32 columns, strongest first, and how many of them each stage has used."""

    columns: FloatArray
    stages: tuple[int, ...]
    # Computed coordinates lie within error * |x| of those on exactly orthonormal axes.
    error: float

    @property
    def stops(self) -> IntArray:
        """Where each stage ends in a sketch."""
        return np.array(self.stages) + 2 * np.arange(len(self.stages)) + 1

    @property
    def product_error(self) -> float:
        """A bound on the error of a product of sketches, or of a squared length, as a share of ``|x|² + |q|²``."""
        return 1.1 * self.error + 2 * len(self.stages) * (self.stops[-1] + 2) * _ROUNDING

    def sketches(self, vectors: FloatArray, is_query: bool) -> tuple[FloatArray, FloatArray]:
        """Return each vector's *sketch* and its squared length.

        Up to each stop, the product of a row's sketch with a query's is ``y.y' + z z'``. For that, each stage begins by
        repeating the last stage's z, negated for queries, which takes its product out again. Each z is rounded up.
        """
        coordinates = vectors @ self.columns
        squares = np.einsum("ij,ij->i", vectors, vectors).astype(np.float64)
        remaining = squares * (1 + 3 * self.error)
        columns: list[FloatArray] = []
        for done, stage in zip((0, *self.stages), self.stages, strict=False):
            if columns:
                columns.append(-columns[-1] if is_query else columns[-1])
            new = coordinates[:, done:stage]
            remaining = remaining - np.einsum("ij,ij->i", new, new)
            columns += [new, np.sqrt(np.maximum(remaining, 0)).astype(np.float32)[:, None]]
        return np.hstack(columns), squares


def could_pay(scan: Scan, queries: int) -> bool:
    """Tell whether scanning for so many queries takes at least twice as long as sketching the rows."""
    rows, width = len(scan.points), scan.embedding.width
    if not _NARROWEST <= width <= _WIDEST or rows < 2 * _SAMPLE:
        return False
    return queries * scan.query_cost > 2 * _sketching_cost(rows, width)


def useful_axes(scan: Scan, sample: AnyArray, request: Request, queries: int) -> Axes | None:
    """Find axes for the rows, if they promise to beat the scan clearly over so many queries like the ``sample``."""
    embedding, rows = scan.embedding, len(scan.points)
    chosen = np.random.default_rng(0).choice(rows, 2 * _SAMPLE, replace=False)
    with serial_blas():
        if not _is_concentrated(embedding.vectors(scan.points[chosen[:192]])):
            return None
        axes = _strongest_axes(embedding.vectors(scan.points[chosen[:_SAMPLE]]))
        radii = np.minimum(request.radii, scan.search(sample, request, 1).kth_distances(min(request.k, rows)))
        held_out = embedding.vectors(scan.points[chosen[_SAMPLE:]]).astype(np.float32)
        stored, stored_squares = axes.sketches(held_out, False)
        sketches, query_squares = axes.sketches(embedding.queries(sample, np.float32)[0], True)
        squares = (query_squares[:, None] + stored_squares) * (1 - 4 * axes.product_error)
        room = embedding.scores(radii)[:, None] - squares
        pairs_passing = np.array([(-2 * sketches[:, :stop] @ stored[:, :stop].T <= room).mean() for stop in axes.stops])
    tiles_reaching = np.concatenate([[1], 1 - (1 - pairs_passing[:-1]) ** _CHANCES_PER_TILE])
    scanning = scan_cost(rows, int(tiles_reaching @ (np.diff(axes.stops, prepend=0) + 3)))
    scoring = pairs_passing[-1] * rows * (100 + embedding.width * 0.4)
    cost = scanning + scoring + _sketching_cost(rows, embedding.width) / queries
    return axes if cost < 0.8 * scan.query_cost else None


class PrincipalAxes(ScreenedIndex):
    """Ranks the rows around a query by the bound to find a tight radius, then scans all rows for those within it."""

    loose = True
    smallest_block = 24
    largest_block = 192

    def __init__(self, scan: Scan, axes: Axes, n_jobs: int | None = None) -> None:
        super().__init__(scan.points, scan.metric)
        count = len(scan.points)
        self._scan = scan
        self._axes = axes
        self._embedding = scan.embedding
        self.query_cost = scan.query_cost / 2
        self.largest_cell = scan.largest_cell
        self._rows = np.arange(math.ceil(count / PANEL) * PANEL, dtype=np.int32)
        self._rows[count:] = -1
        self._panels = aligned_empty((len(self._rows) // PANEL, int(axes.stops[-1]), PANEL), np.float32)
        self._bases = aligned_empty((len(self._rows),), np.float32)

        def fill(panels: slice) -> None:
            places = slice(panels.start * PANEL, panels.stop * PANEL)
            vectors = self._embedding.pack(self.points, self._rows[places], 1, np.float32, 1)[:, :, 0]
            sketches, self._bases[places] = axes.sketches(vectors, False)
            self._panels[panels] = sketches.reshape(-1, PANEL, sketches.shape[1]).transpose(0, 2, 1)

        with serial_blas():
            leading = self._leading_coordinates(self.points, n_jobs)
            self._splits = Splits(leading, np.ones(_GROUPING_AXES), self._rows[:count], n_jobs)
            panels_per_task = _CELLS_PER_TASK // (PANEL * self._embedding.width) + 1
            run(fill, blocks(len(self._panels), panels_per_task, n_jobs), n_jobs)

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        with serial_blas():
            return super().search(queries, request, n_jobs)

    def visiting_order(self, queries: AnyArray, n_jobs: int | None) -> IntArray:
        return self._splits.order_of(self._splits.leaves_of(self._leading_coordinates(queries, n_jobs)))

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        vectors, norms = self._embedding.queries(queries, np.float32)
        _, absolute, relative = self._embedding.margin(norms, np.float32)
        sketches, squares = self._axes.sketches(vectors, True)
        prepared = np.empty(len(queries), [("sketch", np.float32, sketches.shape[1:]), ("leaf", np.int64)])
        prepared["sketch"] = -2 * sketches
        prepared["leaf"] = self._splits.leaves_of(self._leading_coordinates(queries, 1))
        # The product counts twice and the squared lengths once. At the distance D, |x|² + |q|² <= 3 |q|² + 2 D².
        error = 3 * self._axes.product_error
        return prepared, Margin(squares, 2 * absolute + 3 * error * norms * norms, relative + 2.1 * error)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles, panels = tiled(prepared["sketch"]), len(self._panels)
        # The first pass, which has a k, sees only a window of panels around each tile. The second sees them all.
        half_window = int(max(panels * _WINDOW_SHARE, 16 * found.k / PANEL) / 2) + 2 if found.k else panels
        middles = prepared["leaf"][::TILE_QUERIES] * LEAF // PANEL
        windows = middles[:, None] + np.array([-half_window, half_window + 1])
        limits = float_limits(found, len(tiles) * TILE_QUERIES)
        spill = np.empty(TILE_QUERIES * PANEL, np.float32)
        scan_in_stages(self._axes.stops, self._panels, self._bases, self._rows, windows, tiles, limits, spill, found)

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        """The bound says little about a query that lies far off the axes, so the plain scan answers such a query."""
        affordable = len(self.points) // 16 + 4 * min(block.request.k, 256)
        hopeless = np.flatnonzero(found.counts + found.dropped > affordable)
        return self._finish_with(self._scan, hopeless, block, found) if len(hopeless) else super()._finish(block, found)

    def _leading_coordinates(self, points: AnyArray, n_jobs: int | None) -> FloatArray:
        """Project rows on the first axes, up to a shift. This only groups them, so its rounding does not matter."""
        weights = self._axes.columns[:, :_GROUPING_AXES] * self._embedding.scale[:, None]
        weights = (weights / np.abs(weights).max()).astype(np.result_type(self.points.dtype, np.float32))

        def project(span: slice) -> FloatArray:
            with np.errstate(all="ignore"):
                return np.nan_to_num(self._embedding.lift(points[span]) @ weights).astype(np.float64)

        return np.concatenate(run(project, blocks(len(points), _CELLS_PER_TASK // len(weights), n_jobs), n_jobs))


def _sketching_cost(rows: int, width: int) -> float:
    """Estimate the nanoseconds to find the axes and project the rows."""
    return (rows + 10 * _SAMPLE) * width * (3 + min(_STAGES[-1], width // 3) / 32)


def _is_concentrated(vectors: FloatArray) -> bool:
    """Test quickly whether the variance lies in under a fifth as many directions as there are columns."""
    centred = vectors - vectors.mean(axis=0)
    centred /= max(np.abs(centred).max(), 1e-300)
    products = centred @ centred.T
    np.fill_diagonal(products, 0)
    # The mean squared product of two rows is the sum of the squared variances along the principal axes.
    total_variance = (centred**2).sum(axis=1).mean()
    return bool(total_variance**2 < (products**2).mean() * vectors.shape[1] / 5)


def _strongest_axes(vectors: FloatArray) -> Axes:
    """Approximate the principal axes. Any orthonormal axes give a true bound, so two subspace iterations will do."""
    width = vectors.shape[1]
    count = min(_STAGES[-1], width // 3)
    sample = (vectors / max(np.abs(vectors).max(), 1e-300)).astype(np.float32)
    basis = sample[: count + 16].T
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    reduced = sample @ basis
    eigenvectors = np.linalg.eigh((reduced.T @ reduced).astype(np.float64))[1]
    columns = (basis @ eigenvectors[:, ::-1][:, :count]).astype(np.float32)
    defect = np.linalg.norm(columns.T.astype(np.float64) @ columns - np.eye(count))
    # Each coordinate is a float32 sum of `width` products, whose sizes add up to at most |x|.
    error = float(defect) + (width + 2) * _ROUNDING * (math.sqrt(count) + 2)
    stages = [stage for stage in _STAGES if stage < 0.75 * count]
    return Axes(columns, (*stages, count), error)
