"""Cleveland's LOWESS of 1979: robust local lines in one predictor, by the rules of R's ``lowess``."""

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.kernels import TRICUBE, UNIFORM
from nearkin._compiled.loess.local_reach import Window
from nearkin._compiled.loess.sliding_moments import fit_lines
from nearkin.learn.loess.robustness import bisquare_weights, residual_bound
from nearkin.learn.loess.scales import binary_unit, taming_exponents, unscaled
from nearkin.learn.loess.sliding import LEAST_PIVOT, POLYNOMIALS, Windows, as_channels, offset_of, query_blocks
from nearkin.search.threads import blocks, run

# Rows within these shares of the bandwidth have a kernel weight of exactly 1, and any at all.
_FLAT, _END = 0.001, 0.999
# A neighbourhood whose weighted deviation is at most this share of the range of x is given no slope.
_LEAST_SPREAD = 0.001


def smooth(
    x: FloatArray, y: FloatArray, at: FloatArray | None, fraction: float, passes: int, delta: float, n_jobs: int | None
) -> FloatArray:
    """The smooth of ``y`` on sorted ``x``, at ``x`` or at the sorted values ``at``, after ``passes`` reweightings."""
    y = np.ldexp(y, exponent) if (exponent := taming_exponents(np.abs(y).max())) else y
    unit, offset = binary_unit(x), offset_of(y)
    x, centred = x / unit, y - offset
    size = min(len(x), max(2, int(fraction * len(x) + 1e-7)))
    anchors = x[_anchors(x, delta / unit)]
    lines = _Lines(x, anchors, size, n_jobs)
    robustness: FloatArray = np.ones(len(x))

    def fitted() -> FloatArray:
        values = lines.fit(centred, robustness)
        return values if len(anchors) == len(x) else np.interp(x, anchors, values)

    for _ in range(passes):
        residuals = centred - fitted()
        robustness = bisquare_weights(residuals, residual_bound(residuals, y))
    values = fitted() if at is None else _Lines(x, at / unit, size, n_jobs).fit(centred, robustness)
    return unscaled(offset + values, exponent)


def _anchors(x: FloatArray, delta: float) -> IntArray:
    """The rows at which lines are fitted: each the last within ``delta`` of the one before, or else the next x."""
    if not delta:
        return np.flatnonzero(np.concatenate([[True], x[1:] > x[:-1]]))
    following = np.maximum(np.searchsorted(x, x + delta, "right") - 1, np.searchsorted(x, x, "right"))
    rows = [0]
    while x[rows[-1]] < x[-1]:
        row = following[rows[-1]]
        rows.append(row if x[row] > x[rows[-1]] else row + 1)
    return np.array(rows)


class _Lines:
    """Local lines at sorted queries. Their windows are found once and serve every pass."""

    def __init__(self, x: FloatArray, queries: FloatArray, size: int, n_jobs: int | None) -> None:
        def find(part: slice) -> tuple[Windows, list[IntArray]]:
            windows = Windows(x, queries[part], Window(TRICUBE, size, 0.0, 1.0))
            return windows, [windows.edge(share) for share in (-_END, -_FLAT, _FLAT, _END)]

        self._x, self._queries, self._size, self._n_jobs = x, queries, size, n_jobs
        self._least_spread = _LEAST_SPREAD * (x[-1] - x[0])
        self._parts = run(find, query_blocks(len(queries), size), n_jobs)

    def fit(self, y: FloatArray, robustness: FloatArray) -> FloatArray:
        channels = as_channels(robustness, robustness * y, y)
        values = np.concatenate(run(lambda part: self._from_sums(*part, channels), self._parts, self._n_jobs))
        if len(coarse := np.flatnonzero(~np.isfinite(values))):
            parts = [coarse[part] for part in blocks(len(coarse), 10_000_000 // self._size)]
            values[coarse] = np.concatenate(run(lambda part: self._directly(part, channels), parts, self._n_jobs))
        return values

    @np.errstate(all="ignore")
    def _from_sums(self, windows: Windows, edges: list[IntArray], channels: FloatArray) -> FloatArray:
        """NaN where the power sums are too coarse."""
        (low, left, right, high), tricube = edges, POLYNOMIALS[TRICUBE]
        pieces = (left, low, -1, tricube), (left, right, 1, POLYNOMIALS[UNIFORM]), (right, high, 1, tricube)
        moments = windows.moments(channels, 3, *pieces)
        total = moments[0, :, 0]
        centre, mean = moments[1, :, 0] / total, moments[0, :, 1] / total
        variance = moments[2, :, 0] / total - centre**2
        slope = (moments[1, :, 1] / total - centre * mean) / variance
        least_variance = (self._least_spread / windows.widths) ** 2
        values = np.where(variance > least_variance, mean - centre * slope, mean)
        # A variance below the least that gives a slope need not be accurate.
        pivot = total * np.minimum(1, np.maximum(variance, least_variance) * 100)
        return np.where(pivot > LEAST_PIVOT * (high - low), values, np.nan)

    def _directly(self, which: IntArray, channels: FloatArray) -> FloatArray:
        windows = Windows(self._x, self._queries[which], Window(TRICUBE, self._size, 0.0, 1.0))
        x, queries, widths, values = windows.x, windows.queries, windows.widths, np.empty(len(which))
        first, last = windows.beyond(np.nextafter(-widths, -np.inf)), windows.beyond(widths)
        fit_lines(x, channels, queries, widths, first, last, _FLAT, _END, self._least_spread, values)
        return values
