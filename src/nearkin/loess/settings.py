"""Turn a span, a count or a bandwidth into a neighbourhood, and choose the span by leave-one-out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nearkin._arrays import FloatArray
from nearkin._compiled.kernels import KERNEL_CODES
from nearkin._compiled.loess.local_reach import Window
from nearkin.linear.monomials import count_terms
from nearkin.loess.model import Loess
from nearkin.loess.smoother import Queries, Smoother

# Spans are compared on at most this many rows, each predicted from all the others.
SCORED_ROWS = 5000
# With one predictor a fit is so cheap that more rows can be scored.
SCORED_ROWS_ON_A_LINE = 100_000
_WIDEST_SPAN = 2.0
# The first spans that are tried grow by this factor.
_COARSE_STEP = 1.35


@dataclass(frozen=True)
class Settings:
    """An estimator's checked parameters. ``span`` is ``None`` where a count, a bandwidth or both take its place."""

    span: float | None
    n_neighbors: int | None
    bandwidth: float | None
    kernel: str
    degree: int
    passes: int = 0  # The regressor's robust iterations.
    tolerance: float | None = None  # The error that an interpolated surface may have, or None for exact fits.
    alpha: float = 0.0  # The classifier's ridge.

    def window(self, rows: int, unit: float) -> Window:
        """The window among this many rows, whose coordinates have been divided by ``unit``."""
        kernel = KERNEL_CODES[self.kernel]
        if self.span is None:
            # A window takes 0 for a count or a bandwidth that is not given.
            size = self.n_neighbors or 0
            if size > rows:
                raise ValueError(f"n_neighbors={size} exceeds the number of stored rows, n_samples={rows}.")
            # The bounds keep the bandwidth's square within the range of float64.
            bandwidth = min(max(self.bandwidth / unit, 1e-150), 1e150) if self.bandwidth else 0.0
            return Window(kernel, size, bandwidth, 1.0)
        # R adds this small amount too, since in floating point 50 * 0.58 is just under 29.
        size = int(min(rows * self.span + 1e-5, rows))
        if size < 1 and rows > 1:
            raise ValueError(
                f"span={self.span} holds none of {rows} rows: the smallest span is 1/{rows} = {1 / rows:.6g}."
            )
        return Window(kernel, max(size, 1), 0.0, math.sqrt(max(1.0, self.span)))


def best_span(rows: int, terms: int, loss: Callable[[float], float]) -> float:
    """The span of least loss. Spans are tried on a coarse geometric grid, and then in finer steps beside the best."""
    losses: dict[float, float] = {}

    def consider(span: float) -> float:
        if span not in losses:
            value = loss(span)
            losses[span] = value if math.isfinite(value) else math.inf
        return losses[span]

    def best() -> float:
        """Of spans whose losses differ only by rounding, the widest wins."""
        return max(span for span, value in losses.items() if value <= min(losses.values()) * (1 + 1e-9) + 1e-24)

    # The narrowest span holds two rows more than the polynomial has terms, once a row is left out.
    least = min(1.0, (terms + 2) / (rows - 1))
    for span in np.geomspace(least, _WIDEST_SPAN, 2 + int(math.log(_WIDEST_SPAN / least, _COARSE_STEP))):
        # Wide spans are the costly ones, and a loss that has risen this far does not come down again.
        if consider(float(span)) > 1.15 * min(losses.values()) + 1e-24 and rows > 1000:
            break
    for step in (_COARSE_STEP**0.5, _COARSE_STEP**0.25, _COARSE_STEP**0.125):
        centre = best()
        consider(max(least, centre / step))
        consider(min(_WIDEST_SPAN, centre * step))
    return best()


def best_regression_span(smoother: Smoother, settings: Settings, queries: Queries) -> float:
    """The span with the least weighted squared error in leave-one-out, each output in units of its deviation.

    With robust passes, a first choice by absolute error finds the outliers, and a second gives them less weight.
    """
    rows, stored = len(smoother.store), smoother.stored
    scored = np.asarray(queries.left_out)
    terms = 1 + count_terms(stored.points.shape[1], settings.degree)
    # The targets are first brought within 1, so that their squares cannot overflow.
    targets = stored.targets / (np.abs(stored.targets).max(axis=0) + 1e-300)
    deviations = targets.std(axis=0)
    targets = targets / np.where(deviations > 1e-14, deviations, 1.0)
    weights = stored.weights[scored] / (stored.weights.max() or 1.0) if len(stored.weights) else np.ones(len(queries))

    def smoother_with(span: float, count: int) -> Smoother:
        windows = partial(replace(settings, span=span).window, unit=1.0)
        return replace(smoother, window=windows(count), windows=windows)

    def loss(span: float, values: FloatArray, power: int, robustness: FloatArray | None = None) -> float:
        predictions = smoother_with(span, rows - 1).refitted(values, robustness).evaluate(queries).values
        errors = np.abs(predictions - values[scored])
        row_weights = weights if robustness is None else weights * robustness[scored]
        return float(np.mean(row_weights @ errors**power) / (row_weights.sum() + 1e-300))

    pilot = best_span(rows, terms, lambda span: loss(span, targets, 1 if settings.passes else 2))
    if not settings.passes:
        return pilot
    robustness = Loess(smoother_with(pilot, rows), settings.passes, settings.tolerance).robustness
    outputs = [(targets[:, [output]], robustness[:, output]) for output in range(targets.shape[1])]
    return best_span(rows, terms, lambda span: sum(loss(span, values, 2, kept) for values, kept in outputs))
