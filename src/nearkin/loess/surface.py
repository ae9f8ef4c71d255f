"""LOESS on a grid that is refined until interpolation is within a tolerance, and exact wherever it is not."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.ndimage import maximum_filter1d

from nearkin._arrays import FloatArray, IntArray
from nearkin.loess.local_polynomial import LocalFit, Want
from nearkin.loess.smoother import Smoother

MOST_FEATURES = 3
# How well a cell interpolates along one axis. It is settled by a midpoint within the tolerance, but only if the
# midpoint before that was close, since one can be right by chance.
_ROUGH, _CLOSE, _SETTLED = range(3)
# The grid is laid out from a sample of this many rows.
_SAMPLE = 20_000
# With one predictor, midpoints must be within this share of the tolerance. The fit is most jagged there, so a kink can
# put the worst error elsewhere in a cell, and more knots cost least.
_MARGIN_ON_A_LINE = 0.15
# A midpoint counts as close if its error is at most this many times what is allowed.
_CLOSE_RATIO = 6
# The grid holds this many numbers of ``LocalFit.spread`` after each crossing's values.
_SPREAD_COLUMNS = 3


@dataclass
class _Grid:
    """Exact fits at every crossing of the knots. The last axis of ``table`` holds the values and then the spread."""

    knots: list[FloatArray]
    table: FloatArray
    states: IntArray  # For each cell and axis.

    def locate(self, points: FloatArray) -> tuple[IntArray, ...]:
        """The cell of each point; the nearest cell, for a point outside the grid."""
        return tuple(np.searchsorted(knots[1:-1], values) for knots, values in zip(self.knots, points.T, strict=True))

    def corners(self, points: FloatArray, cells: tuple[IntArray, ...]) -> Iterator[tuple[IntArray, FloatArray]]:
        """For each corner of the points' cells, its flat place in the grid and its multilinear weight."""
        shares = [
            (values - knots[cell]) / np.diff(knots)[cell]
            for knots, values, cell in zip(self.knots, points.T, cells, strict=True)
        ]
        for corner in itertools.product((0, 1), repeat=len(cells)):
            places = [cell + step for cell, step in zip(cells, corner, strict=True)]
            weight = math.prod(share if step else 1 - share for share, step in zip(shares, corner, strict=True))
            yield np.ravel_multi_index(places, self.table.shape[:-1]), np.asarray(weight)


@dataclass(frozen=True)
class Surface:
    """A smoother that interpolates exact fits. Its error is within about ``tolerance`` times the targets' deviation."""

    exact: Smoother
    tolerance: float

    def refitted(self, targets: FloatArray, robustness: FloatArray | None = None) -> "Surface":
        """The same neighbourhoods, with other targets and robustness weights."""
        return Surface(self.exact.refitted(targets, robustness), self.tolerance)

    def evaluate(self, queries: FloatArray, want: Want = Want.VALUES) -> LocalFit:
        """As ``Smoother.evaluate``. Gradients come from exact fits."""
        if Want.GRADIENTS in want or (grid := self._grid) is None:
            return self.exact.evaluate(queries, want)
        cells = grid.locate(queries)
        lowest, highest = ([knots[end] for knots in grid.knots] for end in (0, -1))
        is_settled = (grid.states == _SETTLED).all(axis=-1)[cells]
        is_inside = ((lowest <= queries) & (queries <= highest)).all(axis=1)
        corners = list(grid.corners(queries.clip(lowest, highest), cells))
        outputs = grid.table.shape[-1] - _SPREAD_COLUMNS
        table = grid.table.reshape(-1, grid.table.shape[-1])
        if Want.SPREAD not in want:
            table = table[:, :outputs]
        blend = np.asarray(sum(table.take(places, axis=0) * weights[:, None] for places, weights in corners))
        fit = LocalFit.blank(len(queries), outputs, queries.shape[1], want)
        fit.values = blend[:, :outputs]
        if Want.SPREAD in want:
            fit.spread = blend[:, outputs:]
        if Want.INFLUENCE in want:
            self._blend_influence(grid, queries, corners, fit)
        rough = np.flatnonzero(~(is_settled & is_inside))
        return fit.patched(rough, self.exact.evaluate(queries[rough], want)) if len(rough) else fit

    def _blend_influence(
        self, grid: _Grid, queries: FloatArray, corners: list[tuple[IntArray, FloatArray]], fit: LocalFit
    ) -> None:
        """Interpolation is linear in the fits at the corners, so their influences blend as their values do."""
        points = self.exact.stored.points
        blend = sparse.csr_array((len(queries), len(points)))
        for places, weights in corners:
            steps = np.unravel_index(places, grid.table.shape[:-1])
            vertices = np.column_stack([knots[step] for knots, step in zip(grid.knots, steps, strict=True)])
            corner = self.exact.evaluate(vertices, Want.INFLUENCE)
            blend += sparse.csr_array(
                (corner.influence * weights[corner.query_of_entry], corner.rows, corner.starts), blend.shape
            )
        fit.starts, fit.rows, fit.influence = blend.indptr.astype(np.int64), blend.indices.astype(np.int64), blend.data
        fit.distances = np.linalg.norm(points[fit.rows] - queries[fit.query_of_entry], axis=1)

    @functools.cached_property
    def _grid(self) -> _Grid | None:
        """The refined grid, or ``None`` if even the coarsest would cost about as much as fitting at every row."""
        points, targets, rows = self.exact.stored.points, self.exact.stored.targets, len(self.exact.store)
        sample = points[np.random.default_rng(0).choice(rows, min(rows, _SAMPLE), replace=False)]
        neighborhoods_per_axis = (rows / self.exact.rows_per_query) ** (1 / points.shape[1])
        intervals = math.ceil(4 * neighborhoods_per_axis) + 4
        # Each interval must be halved twice before it can be settled.
        if (4 * intervals) ** points.shape[1] > rows:
            return None
        inner = np.quantile(sample, np.linspace(0, 1, intervals + 1)[1:-1], axis=0)
        knots = [
            np.unique([values.min(), *middle, values.max()]) for values, middle in zip(points.T, inner.T, strict=True)
        ]
        # A constant column gets a second knot, so that it has a cell.
        knots = [each if len(each) > 1 else np.append(each, each + max(1.0, abs(each[0]))) for each in knots]
        grid = _Grid(
            knots, self._fit_crossings(knots), np.full([*(len(each) - 1 for each in knots), len(knots)], _ROUGH)
        )
        size = np.abs(targets).max(axis=0) + 1e-300
        margin = 1.0 if len(knots) > 1 else _MARGIN_ON_A_LINE
        allowed = size * (margin * self.tolerance * (targets / size).std(axis=0) + 1e-13)
        # The axes are refined in turn, until none of them gains a knot.
        axes = itertools.cycle(range(len(knots)))
        unchanged = 0
        while unchanged < len(knots):
            has_grown = self._refine(grid, next(axes), sample, rows / len(sample), allowed)
            unchanged = 0 if has_grown else unchanged + 1
        return grid

    def _refine(self, grid: _Grid, axis: int, sample: FloatArray, rows_each: float, allowed: FloatArray) -> bool:
        """Halve some intervals of one axis, and say whether there were any.

        Queries in a cell that is not settled are fitted exactly. So an interval is worth halving if its unsettled cells
        hold more rows than the new knot needs fits. Each row of the sample stands for ``rows_each`` stored rows.
        """
        knots, cells = grid.knots[axis], grid.locate(sample)
        unsettled = grid.states[(*cells, axis)] != _SETTLED
        unsettled_rows = rows_each * np.bincount(cells[axis][unsettled], minlength=len(knots) - 1)
        middles = knots[:-1] / 2 + knots[1:] / 2
        fits_per_knot = math.prod(map(len, grid.knots)) / len(knots)
        split = np.flatnonzero((unsettled_rows > 2 * fits_per_knot) & (knots[:-1] < middles) & (middles < knots[1:]))
        if not len(split):
            return False
        fits = self._fit_crossings([middles[split] if each == axis else other for each, other in enumerate(grid.knots)])
        errors = np.abs(grid.table.take(split, axis) / 2 + grid.table.take(split + 1, axis) / 2 - fits)
        errors[..., :-_SPREAD_COLUMNS] /= allowed
        # A standard error may be off by ten times the tolerance, which is twenty times for a variance.
        errors[..., -_SPREAD_COLUMNS:] /= 20 * self.tolerance * fits[..., -_SPREAD_COLUMNS:] + 1e-300
        worst = errors.max(axis=-1)
        for other in set(range(worst.ndim)) - {axis}:  # A cell's error is the worst on its edges.
            worst = np.maximum(np.delete(worst, 0, other), np.delete(worst, -1, other))
        # The bandwidth zigzags from row to row, and so does the fit. The adjacent intervals must therefore pass too.
        worst = maximum_filter1d(np.nan_to_num(worst, nan=np.inf), 3, axis)
        was_close = grid.states[..., axis].take(split, axis) != _ROUGH
        states = np.where(worst <= _CLOSE_RATIO, _CLOSE, _ROUGH)
        states[(worst <= 1) & was_close] = _SETTLED
        split_cells = (slice(None),) * axis + (split,)
        grid.states[..., axis][split_cells] = states
        grid.states = np.insert(grid.states, split, grid.states.take(split, axis), axis)
        grid.table = np.insert(grid.table, split + 1, fits, axis)
        grid.knots[axis] = np.insert(knots, split + 1, middles[split])
        return True

    def _fit_crossings(self, knots: list[FloatArray]) -> FloatArray:
        crossings = np.stack(np.meshgrid(*knots, indexing="ij"), axis=-1)
        fit = self.exact.evaluate(crossings.reshape(-1, len(knots)), Want.SPREAD)
        return np.hstack([fit.values, fit.spread]).reshape(*crossings.shape[:-1], -1)
