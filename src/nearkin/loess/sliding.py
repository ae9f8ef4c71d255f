"""Local polynomials in one predictor, in time that does not grow with the size of the neighbourhood.

On each side of a query, a compact kernel is a polynomial in x. So the normal equations need only sums of powers of x
over a window, and those can be updated as the window slides along the sorted rows. A "channel" is a column whose
products with those powers are summed: the row weights, or the weighted targets of one output.
"""

from functools import cached_property

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._compiled.kernels import BIWEIGHT, EPANECHNIKOV, GAUSSIAN, TRIANGULAR, TRICUBE, UNIFORM
from nearkin._compiled.loess.local_fit import Stored
from nearkin._compiled.loess.local_reach import EDGE, Window
from nearkin._compiled.loess.sliding_moments import CHANNELS, add_side_moments, first_beyond, nearest_widths
from nearkin.loess.local_polynomial import LocalFit, Want, frozen
from nearkin.search.threads import blocks, run

# Each compact kernel's coefficients in |u|, lowest power first.
POLYNOMIALS = {
    UNIFORM: (1,),
    TRIANGULAR: (1, -1),
    EPANECHNIKOV: (1, 0, -1),
    BIWEIGHT: (1, 0, -2, 0, 1),
    TRICUBE: (1, 0, 0, -3, 0, 0, 3, 0, 0, -1),
}
# Power sums are accurate to about 1e-15 of a window's total weight. A fit with a pivot below this share of that weight
# would lose too many digits, so it is computed row by row instead.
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
        """The sums of channel x kernel x u**order, of shape (orders, queries, channels), where u = offset / bandwidth.

        Each piece is a stretch of the window on which the kernel is one polynomial. It gives each query's inner and
        outer row, the side (-1 for left and 1 for right), and the polynomial's coefficients.
        """
        moments = np.zeros((orders, len(self.queries), CHANNELS))
        for inner, outer, side, polynomial in pieces:
            sums = np.empty(2 * (orders + len(polynomial)) * CHANNELS)
            add_side_moments(
                self.x, channels, self.queries, self.widths, inner, outer, side, frozen(polynomial), sums, moments
            )
        return moments


def query_blocks(queries: int, size: int) -> list[slice]:
    """Blocks of queries, long enough to repay summing the first window of each from scratch.

    Their length does not depend on the number of threads, so neither does the rounding.
    """
    return blocks(queries, int(np.clip(size // 2, 10_000, 100_000)))


def as_channels(*columns: FloatArray) -> FloatArray:
    """Up to ``CHANNELS`` columns side by side, padded with zeros."""
    channels = np.zeros((len(columns[0]), CHANNELS))
    for place, column in enumerate(columns):
        channels[:, place] = column
    return channels


def offset_of(targets: FloatArray) -> FloatArray:
    """What to subtract from targets that all lie far from zero, so that their sums keep their digits."""
    sample = targets[:: 1 + len(targets) // 200]
    low, high = np.quantile(sample, [0.1, 0.9], axis=0)
    # This is the value nearest to zero among the bulk of the targets.
    return np.clip(0.0, low, high)


def can_slide(window: Window, features: int, want: Want) -> bool:
    """Whether ``SlidingSums`` serves this kind of fit."""
    has_count_and_bandwidth = window.size > 0 and window.bandwidth > 0
    return features == 1 and window.kernel != GAUSSIAN and not has_count_and_bandwidth and Want.INFLUENCE not in want


class SlidingSums:
    """The stored rows in order of x, as the channels whose sums a fit needs."""

    def __init__(self, stored: Stored, order: IntArray) -> None:
        self._stored = stored
        self._order = order
        self._x = stored.points[:, 0].take(order)
        self._offset = offset_of(stored.targets)
        self._weights = np.ones(len(order))
        for factor in (stored.weights, stored.robustness):
            if len(factor):
                self._weights *= factor
        weights = self._weights.take(order)
        columns = [weights, *((stored.targets.take(order, axis=0) - self._offset).T * weights)]
        self._channels = [as_channels(*columns[at : at + CHANNELS]) for at in range(0, len(columns), CHANNELS)]
        self._running_weight = np.concatenate([[0.0], np.cumsum(weights)])

    def fit(
        self, at: FloatArray, window: Window, degree: int, want: Want, left_out: IntArray | None, n_jobs: int | None
    ) -> LocalFit:
        """Fit at the sorted values ``at``. A result is NaN where the sums are not accurate enough for it.

        A row that a query leaves out must lie at that query.
        """
        if left_out is not None and window.size:
            window = window._replace(size=window.size + 1)
        squares = self._squares if Want.SPREAD in want else None

        def fit(part: slice) -> LocalFit:
            return self._fit_part(at[part], window, degree, want, None if left_out is None else left_out[part], squares)

        return LocalFit.join(run(fit, query_blocks(len(at), window.size), n_jobs))

    @cached_property
    def _squares(self) -> FloatArray:
        """The channels for sum(influence²) and sum(influence² / row weight)."""
        weights, robustness = self._channels[0][:, 0], self._stored.robustness
        return as_channels(weights**2, weights * robustness[self._order] if len(robustness) else weights)

    @np.errstate(all="ignore")  # Whatever overflows or divides by zero fails the test of the pivots.
    def _fit_part(
        self,
        at: FloatArray,
        window: Window,
        degree: int,
        want: Want,
        left_out: IntArray | None,
        squares: FloatArray | None,
    ) -> LocalFit:
        windows, kernel, outputs = Windows(self._x, at, window), POLYNOMIALS[window.kernel], len(self._offset)
        # A row at the very edge counts under the uniform kernel and under no other, whatever the rounding.
        if window.kernel != UNIFORM:
            reach = windows.widths * (1 - EDGE)
        elif window.size:
            reach = windows.widths
        else:
            reach = windows.widths * (1 + EDGE)
        # A query's rows run from `low` up to `high`, and those on its right start at `middle`.
        low = windows.beyond(np.nextafter(-reach, -np.inf))
        middle, high = windows.edge(0.0), windows.beyond(reach)

        def moments(channels: FloatArray, polynomial: tuple[float, ...]) -> FloatArray:
            sides = (middle, low, -1, polynomial), (middle, high, 1, polynomial)
            return np.moveaxis(windows.moments(channels, 2 * degree + 1, *sides), 2, 0)

        by_channel = [sums for each in self._channels for sums in moments(each, kernel)]
        weight_sums, target_sums = by_channel[0], by_channel[1 : 1 + outputs]  # Any further channels are padding.
        if left_out is not None:
            # The row lies at the query, where u is 0, so it counts only in the sums of order 0.
            weight_sums[0] -= self._weights[left_out]
            for sums, own in zip(target_sums, (self._stored.targets[left_out] - self._offset).T, strict=True):
                sums[0] -= self._weights[left_out] * own
        # The small factor keeps the rounding of the running sum from making a window's weight too low.
        window_weight = (1 + 1e-9) * self._running_weight[high] - self._running_weight[low]
        inverse, trusted = _invert(weight_sums, degree + 1, LEAST_PIVOT * window_weight)
        if window.kernel == UNIFORM and window.size:
            trusted &= high - low == window.size  # Sums cannot share the last places among tied rows.

        fit = LocalFit.blank(len(at), outputs, 1, want)
        for output, sums in enumerate(target_sums):
            fit.values[:, output] = self._offset[output] + (inverse[0] * sums[: degree + 1]).sum(axis=0)
            if Want.GRADIENTS in want:
                slopes = (inverse[1] * sums[: degree + 1]).sum(axis=0) / windows.widths if degree else 0.0
                fit.gradients[:, output, 0] = slopes
        if squares is not None:
            fit.spread[:, 0] = inverse[0, 0]
            pairs = list(np.ndindex(inverse.shape[:2]))
            squared_kernel = tuple(np.convolve(kernel, kernel).tolist())
            for column, sums in enumerate(moments(squares, squared_kernel)[:2], start=1):
                fit.spread[:, column] = sum(inverse[0, i] * inverse[0, j] * sums[i + j] for i, j in pairs)
            trusted &= ((fit.spread > 0) & (fit.spread < np.inf)).all(axis=1)
        fit.values[~trusted] = np.nan
        return fit


def _invert(moments: FloatArray, size: int, least: FloatArray) -> tuple[FloatArray, BoolArray]:
    """The inverse of each query's matrix ``moments[i + j]``, as (i, j, query), and whether its pivots were sound."""
    matrix = moments[np.add.outer(np.arange(size), np.arange(size))]
    trusted = np.ones(moments.shape[1], bool)
    for step in range(size):  # Gauss-Jordan elimination in place, for all queries at once.
        trusted &= matrix[step, step] > least
        scale = 1 / matrix[step, step]
        matrix[step, step] = 1.0
        matrix[step] *= scale
        for row in set(range(size)) - {step}:
            multiple = matrix[row, step].copy()
            matrix[row, step] = 0.0
            matrix[row] -= multiple * matrix[step]
    return matrix, trusted
