"""Skip most of the arithmetic on wide data that has few strong directions.

Split each vector into its coordinates y on the first r principal axes and a remainder of length z. By Cauchy-Schwarz,
``|x - q|² >= |x|² + |q|² - 2 (y.y' + z z')``. The scan tests this bound at growing r, and leaves a tile once it fails.
Rows and queries are grouped by their leading coordinates, so that most tiles fail at the first test.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.kdtree import LEAF
from nearkin._compiled.search.panels import SQUARES
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES, scan_in_stages
from nearkin.search.embedding import aligned_empty
from nearkin.search.kdtree import Splits
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.scan import Scan, float_limits, scan_cost, tiled
from nearkin.search.screen import Block, Margin, ScreenedIndex
from nearkin.search.threads import blocks, run, serial_blas

_NARROWEST, _WIDEST = 96, 8192
_STAGES = (10, 24, 56, 112, 192)
_GROUPING_AXES = 8
_SAMPLE = 2048
_CELLS_PER_TASK = 2**18
# The first radius comes from this share of the rows, around the query.
_WINDOW_SHARE = 1 / 16
# A tile holds about this many independent chances for a pair to pass, since its rows and queries are alike.
_CHANCES_PER_TILE = 12
_ROUNDING = 2.0**-24


class Axes(NamedTuple):
    """Nearly orthonormal float32 columns, strongest first, and how many of them each stage has used."""

    columns: FloatArray
    stages: tuple[int, ...]
    # Computed coordinates are within error * |x| of those on exactly orthonormal axes.
    error: float

    @property
    def stops(self) -> IntArray:
        return np.array(self.stages) + 2 * np.arange(len(self.stages)) + 1

    def sketches(self, vectors: FloatArray, is_query: bool) -> tuple[FloatArray, FloatArray]:
        """Rows whose product with a query's, up to each stop, is ``y.y' + z z'``; and the squared lengths.

        Each stage repeats the last one's z, negated for queries, to take its product out again. The z are rounded up.
        """
        coordinates = vectors @ self.columns
        squares = np.einsum("ij,ij->i", vectors, vectors).astype(np.float64)
        remaining, done = squares * (1 + 3 * self.error), 0
        columns: list[FloatArray] = []
        for stage in self.stages:
            new = coordinates[:, done:stage]
            remaining, done = remaining - np.einsum("ij,ij->i", new, new), stage
            undo = [-columns[-1] if is_query else columns[-1]] if columns else []
            columns += [*undo, new, np.sqrt(np.maximum(remaining, 0)).astype(np.float32)[:, None]]
        return np.hstack(columns), squares

    @property
    def product_error(self) -> float:
        """Bounds the error of a product of sketches or of a squared length, over ``|x|² + |q|²``."""
        return 1.1 * self.error + 2 * len(self.stages) * (self.stops[-1] + 2) * _ROUNDING


def could_pay(scan: Scan, queries: int) -> bool:
    """Whether scanning for this many queries takes several times as long as sketching the rows."""
    rows, width = len(scan.points), scan.embedding.width
    if scan.embedding.norm != SQUARES or scan.loose or not _NARROWEST <= width <= _WIDEST or rows < 2 * _SAMPLE:
        return False
    return queries * scan.query_cost > 2 * _sketching_cost(rows, width)


def useful_axes(scan: Scan, pilot: AnyArray, request: Request, queries: int) -> Axes | None:
    """Axes for the rows, if they promise to beat the scan clearly over this many queries like the pilot."""
    embedding, rows = scan.embedding, len(scan.points)
    chosen = np.random.default_rng(0).choice(rows, 2 * _SAMPLE, replace=False)
    with serial_blas():
        if not _is_concentrated(embedding.vectors(scan.points[chosen[:192]])):
            return None
        axes = _strongest_axes(embedding.vectors(scan.points[chosen[:_SAMPLE]]))
        radii = np.minimum(request.radii, scan.search(pilot, request, 1).kth_distances(min(request.k, rows)))
        stored, lengths = axes.sketches(embedding.vectors(scan.points[chosen[_SAMPLE:]]).astype(np.float32), False)
        asked, asked_lengths = axes.sketches(embedding.queries(pilot, np.float32)[0], True)
        room = embedding.scores(radii)[:, None] - (asked_lengths[:, None] + lengths) * (1 - 4 * axes.product_error)
        passing = np.array([(-2 * asked[:, :stop] @ stored[:, :stop].T <= room).mean() for stop in axes.stops])
    alive = np.concatenate([[1], 1 - (1 - passing[:-1]) ** _CHANCES_PER_TILE])
    scanning = scan_cost(rows, int(alive @ (np.diff(axes.stops, prepend=0) + 3)))
    scoring = passing[-1] * rows * (100 + embedding.width * 0.4)
    cost = scanning + scoring + _sketching_cost(rows, embedding.width) / queries
    return axes if cost < 0.8 * scan.query_cost else None


class PrincipalAxes(ScreenedIndex):
    """Ranks nearby rows by the bound to find a tight radius, and then scans all rows for those within it."""

    loose = True
    smallest_block, largest_block = 24, 192

    def __init__(self, scan: Scan, axes: Axes, n_jobs: int | None = None) -> None:
        super().__init__(scan.points, scan.metric)
        self._axes, self._embedding, count = axes, scan.embedding, len(scan.points)
        self._scan, self.query_cost = scan, scan.query_cost / 2
        self.largest_cell = scan.largest_cell
        self._rows = np.arange(-(-count // PANEL) * PANEL, dtype=np.int32)
        self._rows[count:] = -1
        self._panels = aligned_empty((len(self._rows) // PANEL, int(axes.stops[-1]), PANEL), np.float32)
        self._bases = aligned_empty((len(self._rows),), np.float32)

        def fill(span: slice, vectors: FloatArray) -> None:
            sketches, self._bases[span.start * PANEL : span.stop * PANEL] = axes.sketches(vectors, False)
            self._panels[span] = sketches.reshape(-1, PANEL, sketches.shape[1]).transpose(0, 2, 1)

        with serial_blas():
            leading = self._leading(self.points, n_jobs)
            self._splits = Splits(leading, np.ones(_GROUPING_AXES), self._rows[:count], n_jobs)
            spans = blocks(len(self._panels), _CELLS_PER_TASK // (PANEL * self._embedding.width) + 1, n_jobs)
            run(
                lambda span: fill(span, self._vectors(self._rows[span.start * PANEL : span.stop * PANEL])),
                spans,
                n_jobs,
            )

    def _vectors(self, rows: IntArray) -> FloatArray:
        return self._embedding.pack(self.points, rows, 1, np.float32, 1)[:, :, 0]

    def _leading(self, points: AnyArray, n_jobs: int | None) -> FloatArray:
        """The first coordinates, up to a shift. They only group the rows, so their rounding does not matter."""
        weights = self._axes.columns[:, :_GROUPING_AXES] * self._embedding.scale[:, None]
        weights = (weights / np.abs(weights).max()).astype(np.result_type(self.points.dtype, np.float32))

        def project(span: slice) -> FloatArray:
            with np.errstate(all="ignore"):
                return np.nan_to_num(self._embedding.lift(points[span]) @ weights).astype(np.float64)

        return np.concatenate(run(project, blocks(len(points), _CELLS_PER_TASK // len(weights), n_jobs), n_jobs))

    def visiting_order(self, queries: AnyArray, n_jobs: int | None) -> IntArray:
        return self._splits.order_of(self._splits.leaves_of(self._leading(queries, n_jobs)))

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        with serial_blas():
            return super().search(queries, request, n_jobs)

    def prepare(self, queries: AnyArray) -> tuple[AnyArray, Margin]:
        vectors, norms = self._embedding.queries(queries, np.float32)
        _, absolute, relative = self._embedding.margin(norms, np.float32)
        sketches, squares = self._axes.sketches(vectors, True)
        prepared = np.empty(len(queries), [("sketch", np.float32, sketches.shape[1:]), ("home", np.int64)])
        prepared["sketch"], prepared["home"] = -2 * sketches, self._splits.leaves_of(self._leading(queries, 1))
        # The product counts twice and the squared lengths once, and |x|² + |q|² <= 3 |q|² + 2 D².
        error = 3 * self._axes.product_error
        return prepared, Margin(squares, 2 * absolute + 3 * error * norms * norms, relative + 2.1 * error)

    def scores(self, distances: FloatArray) -> FloatArray:
        return self._embedding.scores(distances)

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        tiles, count = tiled(prepared["sketch"]), len(self._panels)
        reach = int(max(count * _WINDOW_SHARE, 16 * found.k / PANEL) / 2) + 2 if found.k else count
        windows = (prepared["home"][::TILE_QUERIES] * LEAF // PANEL)[:, None] + np.array([-reach, reach + 1])
        limits, spill = float_limits(found, len(tiles) * TILE_QUERIES), np.empty(TILE_QUERIES * PANEL, np.float32)
        scan_in_stages(self._axes.stops, self._panels, self._bases, self._rows, windows, tiles, limits, spill, found)

    def _finish(self, block: Block, found: Candidates) -> Neighborhoods:
        """The bound says little about a query that lies far off the axes."""
        affordable = len(self.points) // 16 + 4 * min(block.request.k, 256)
        hopeless = np.flatnonzero(found.counts + found.dropped > affordable)
        return self._finish_with(self._scan, hopeless, block, found) if len(hopeless) else super()._finish(block, found)


def _sketching_cost(rows: int, width: int) -> float:
    """Estimated nanoseconds to find the axes and project the rows."""
    return (rows + 10 * _SAMPLE) * width * (3 + min(_STAGES[-1], width // 3) / 32)


def _is_concentrated(vectors: FloatArray) -> bool:
    """A quick test that the variance lies in under a fifth as many directions as there are columns."""
    centred = vectors - vectors.mean(axis=0)
    centred /= max(np.abs(centred).max(), 1e-300)
    products = centred @ centred.T
    np.fill_diagonal(products, 0)
    # The mean squared product of two rows is the sum of the squared variances along the principal axes.
    return bool((centred**2).sum(axis=1).mean() ** 2 < (products**2).mean() * vectors.shape[1] / 5)


def _strongest_axes(vectors: FloatArray) -> Axes:
    """Any orthonormal axes give a true bound, so a few rounds of subspace iteration will do."""
    width = vectors.shape[1]
    count = min(_STAGES[-1], width // 3)
    sample = (vectors / max(np.abs(vectors).max(), 1e-300)).astype(np.float32)
    basis = sample[: count + 16].T
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    reduced = sample @ basis
    columns = (basis @ np.linalg.eigh((reduced.T @ reduced).astype(np.float64))[1][:, : -count - 1 : -1]).astype(
        np.float32
    )
    defect = np.linalg.norm(columns.T.astype(np.float64) @ columns - np.eye(count))
    # Each coordinate is a float32 sum of `width` products, whose sizes add up to at most |x|.
    error = float(defect) + (width + 2) * _ROUNDING * (math.sqrt(count) + 2)
    return Axes(columns, (*(stage for stage in _STAGES if stage < 0.75 * count), count), error)
