"""Local polynomials in one predictor from sliding power sums, in time that does not grow with the neighbourhood."""

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.kernels import BIWEIGHT, EPANECHNIKOV, GAUSSIAN, TRIANGULAR, TRICUBE, UNIFORM
from nearkin._compiled.local_fit import Stored
from nearkin._compiled.local_reach import EDGE, Window
from nearkin._compiled.sliding_moments import CHANNELS, add_side_moments, first_beyond, nearest_widths
from nearkin.learn.local_polynomial import LocalFit, Want, frozen
from nearkin.search.threads import blocks, run

# Each compact kernel's coefficients in |u|, lowest power first.
POLYNOMIALS = {
    UNIFORM: (1,),
    TRIANGULAR: (1, -1),
    EPANECHNIKOV: (1, 0, -1),
    BIWEIGHT: (1, 0, -2, 0, 1),
    TRICUBE: (1, 0, 0, -3, 0, 0, 3, 0, 0, -1),
}
# Power sums are good to about 1e-15 of a window's total row weight. A fit must not hinge on a smaller share than this.
LEAST_PIVOT = 1e-5


class Windows:
    """The windows of sorted queries over sorted x."""

    def __init__(self, x: FloatArray, queries: FloatArray, window: Window) -> None:
        self.x, self.queries = frozen(x), frozen(queries)
        self._middle = int(np.searchsorted(x, queries[0]))
        widths = np.full(len(queries), window.bandwidth)
        if window.size:
            nearest_widths(self.x, self.queries, window.size, max(0, self._middle - window.size), widths)
        self.widths = frozen(widths * window.inflation)

    def edge(self, share: float) -> IntArray:
        """For each query, the first row further to its right than ``share`` of its bandwidth."""
        return self.beyond(share * self.widths)

    def beyond(self, offsets: FloatArray) -> IntArray:
        """For each query, the first row further to its right than its offset."""
        places = np.empty(len(self.queries), np.int64)
        first_beyond(self.x, self.queries, frozen(offsets), self._middle, places)
        return places

    def moments(
        self, channels: FloatArray, orders: int, *pieces: tuple[IntArray, IntArray, int, tuple[float, ...]]
    ) -> FloatArray:
        """Sums of channel x kernel x u**order, as (order, query, channel). A piece is (inner, outer, side, kernel)."""
        moments = np.zeros((orders, len(self.queries), CHANNELS))
        for inner, outer, side, polynomial in pieces:
            sums = np.empty(2 * (orders + len(polynomial)) * CHANNELS)
            add_side_moments(
                self.x, channels, self.queries, self.widths, inner, outer, side, frozen(polynomial), sums, moments
            )
        return moments


def query_blocks(queries: int, size: int) -> list[slice]:
    """Tasks that repay summing a window afresh. They ignore the threads, which so cannot change the rounding."""
    return blocks(queries, int(np.clip(size // 2, 10_000, 100_000)))


def as_channels(*columns: FloatArray) -> FloatArray:
    """Up to ``CHANNELS`` columns side by side, padded with zeros."""
    channels = np.zeros((len(columns[0]), CHANNELS))
    for place, column in enumerate(columns):
        channels[:, place] = column
    return channels


def offset_of(targets: FloatArray) -> FloatArray:
    """What to subtract from targets that all lie far from zero, so that their sums keep their digits."""
    return np.clip(0.0, *np.quantile(targets[:: 1 + len(targets) // 200], [0.1, 0.9], axis=0))


def can_slide(window: Window, features: int, want: Want) -> bool:
    """Whether ``fit_sliding`` serves this kind of fit."""
    mixed = window.size > 0 and window.bandwidth > 0
    return features == 1 and window.kernel != GAUSSIAN and not mixed and Want.INFLUENCE not in want


def fit_sliding(
    stored: Stored,
    rows: IntArray,
    queries: FloatArray,
    window: Window,
    degree: int,
    want: Want,
    left_out: IntArray | None,
    n_jobs: int | None,
) -> LocalFit:
    """Fit at sorted ``queries`` from ``rows``, which are in order of x. Values are NaN where the sums are too coarse.

    A row that is left out must lie at its query.
    """
    x, targets = stored.points[rows, 0], stored.targets[rows]
    prior = stored.weights if len(stored.weights) else np.ones(len(stored.points))
    robustness = stored.robustness if len(stored.robustness) else np.ones(len(stored.points))
    every_weight, offset = prior * robustness, offset_of(targets)
    weights, outputs = every_weight[rows], targets.shape[1]
    columns = [weights, *((targets - offset) * weights[:, None]).T]
    channels = [as_channels(*columns[first : first + CHANNELS]) for first in range(0, len(columns), CHANNELS)]
    squares = as_channels(weights**2, weights * robustness[rows]) if Want.SPREAD in want else None
    running_weight = np.concatenate([[0.0], np.cumsum(weights)])
    if left_out is not None and window.size:
        window = window._replace(size=window.size + 1)
    kernel = POLYNOMIALS[window.kernel]

    @np.errstate(all="ignore")  # Whatever overflows or divides by zero fails the test of the pivots.
    def fit(part: slice) -> LocalFit:
        windows = Windows(x, queries[part], window)
        reach = windows.widths * (1 - EDGE if window.kernel != UNIFORM else 1 if window.size else 1 + EDGE)
        low, middle, high = windows.beyond(np.nextafter(-reach, -np.inf)), windows.edge(0.0), windows.beyond(reach)
        sides = [(middle, low, -1), (middle, high, 1)]
        parts = [windows.moments(each, 2 * degree + 1, *((*side, kernel) for side in sides)) for each in channels]
        moments = [each[:, :, channel] for each in parts for channel in range(CHANNELS)][: 1 + outputs]
        if left_out is not None:
            own = every_weight[left_out[part]]
            moments[0][0] -= own
            for output in range(outputs):
                moments[1 + output][0] -= own * (stored.targets[left_out[part], output] - offset[output])
        mass = running_weight[high] - running_weight[low] + 1e-9 * running_weight[high]
        inverse, trusted = _invert(moments[0], degree + 1, LEAST_PIVOT * mass)
        if window.kernel == UNIFORM and window.size:
            trusted &= high - low == window.size  # Rows tied for the last places would share them.

        result = LocalFit.blank(len(low), outputs, 1, want)
        for output, sums in enumerate(moments[1:]):
            result.values[:, output] = offset[output] + (inverse[0] * sums[: degree + 1]).sum(axis=0)
            if Want.GRADIENTS in want:
                slopes = (inverse[1] * sums[: degree + 1]).sum(axis=0) / windows.widths if degree else 0.0
                result.gradients[:, output, 0] = slopes
        if squares is not None:
            squared = tuple(np.convolve(kernel, kernel).tolist())
            sums = windows.moments(squares, 2 * degree + 1, *((*side, squared) for side in sides))
            result.spread[:, 0] = inverse[0, 0]
            result.spread[:, 1:] = sum(
                (inverse[0, i] * inverse[0, j])[:, None] * sums[i + j, :, :2] for i, j in np.ndindex(inverse.shape[:2])
            )
            trusted &= (result.spread > 0).all(axis=1) & np.isfinite(result.spread).all(axis=1)
        result.values[~trusted] = np.nan
        return result

    return LocalFit.join(run(fit, query_blocks(len(queries), window.size), n_jobs))


def _invert(moments: FloatArray, size: int, least: FloatArray) -> tuple[FloatArray, BoolArray]:
    """The inverse of each query's matrix ``moments[i + j]``, as (i, j, query), and whether its pivots were sound."""
    matrix = moments[np.add.outer(np.arange(size), np.arange(size))]
    trusted = np.ones(moments.shape[1], bool)
    for step in range(size):  # Gauss-Jordan elimination in place, for all queries at once.
        trusted &= matrix[step, step] > least
        scale, matrix[step, step] = 1 / matrix[step, step], 1.0
        matrix[step] *= scale
        for row in set(range(size)) - {step}:
            multiple, matrix[row, step] = matrix[row, step].copy(), 0.0
            matrix[row] -= multiple * matrix[step]
    return matrix, trusted
