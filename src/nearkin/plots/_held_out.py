"""Pictures of a model's answers for held-out rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import PercentFormatter
from scipy.stats import binomtest

from nearkin._arrays import FloatArray, IntArray
from nearkin.diagnostics import Evaluation
from nearkin.plots import _style as style

_MOST_CLASSES = 30
# With more classes than this, the cells are too small for their counts.
_MOST_COUNTED_CLASSES = 12
_ROWS_PER_BIN = 30
_MOST_BINS = 10
_THRESHOLDS_DRAWN = 200


def confusion(result: Evaluation, *, ax: Axes | None = None) -> Axes:
    """How each class was predicted, shaded by the share of its rows. Of more than 30 classes, the commonest are shown.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`, for a classifier
    ax : Axes, optional
    """
    if result.classes is None:
        raise ValueError("A confusion matrix needs classes. For numbers, plot the residuals.")
    actual, predicted = np.searchsorted(result.classes, [result.actual, result.predicted])
    sizes = np.bincount(actual, minlength=len(result.classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    counts = np.array([np.bincount(predicted[actual == each], minlength=len(sizes))[shown] for each in shown])
    shares = counts / np.maximum(sizes[shown, None], 1)

    ax, names, places = style.axes(ax), result.classes[shown].tolist(), np.arange(len(shown))
    # The shade follows the square root of the share, which keeps rare confusions visible beside a strong diagonal.
    cells = ax.pcolormesh(places, places, 100 * shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    shows_counts = len(shown) <= _MOST_COUNTED_CLASSES
    if shows_counts:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.4 else style.INK
            ax.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, size=9)
    else:
        style.colour_bar(ax, cells, "% of the class's rows")

    slant: dict[str, Any] = {}
    # Names that would not fit side by side are turned.
    if len(names) * max(len(str(name)) for name in names) > 40:
        slant = {"rotation": 35, "ha": "right"} if shows_counts else {"rotation": 90}
    style.name_ticks(ax.xaxis, names, 18, size=9 if shows_counts else 7, **slant)
    style.name_ticks(ax.yaxis, names, 18, size=9 if shows_counts else 7)
    ax.invert_yaxis()
    title = f"The {len(shown)} commonest of {len(sizes):,} classes" if len(shown) < len(sizes) else None
    return style.label(ax, f"predicted {result.target}", f"actual {result.target}", title)


def precision_recall(result: Evaluation, of: object = None, *, ax: Axes | None = None) -> Axes:
    """Precision and recall against the probability from which a row is flagged as one class.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`, for a classifier with ``predict_proba``
    of : label, optional
        The class to flag. By default, the rarest.
    ax : Axes, optional
    """
    of, _, probability = result._of_class(of)
    # The precision of the last few flags is mostly noise, so the curves stop before them.
    highest = np.sort(probability)[-min(5, len(probability))] or 1.0
    table = result.by_threshold(of, np.linspace(0, highest, _THRESHOLDS_DRAWN))
    ax = style.axes(ax)
    (precision,) = ax.plot(table["threshold"], table["precision"], color=style.BLUE, linewidth=2)
    (recall,) = ax.plot(table["threshold"], table["recall"], color=style.ORANGE, linewidth=2, linestyle="--")
    ax.set(xlim=(0, highest), ylim=(0, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.legend(ax, [(precision, "precision"), (recall, "recall")])
    return style.label(ax, f"threshold on the probability of {of}")


def residuals(result: Evaluation, *, show_rows: bool = True, ax: Axes | None = None) -> Axes:
    """The held-out rows' errors against their predictions.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`, for a regressor
    show_rows : bool, default=True
        Whether to draw a point for each row. Otherwise bands show the errors' quantiles in groups of rows, and no
        row's target can be read from the picture.
    ax : Axes, optional
    """
    if result.classes is not None:
        raise ValueError("Residuals need a numeric target. For classes, plot the confusion matrix.")
    ax, errors = style.axes(ax), result.actual - result.predicted
    if show_rows:
        ax.scatter(result.predicted, errors, color=style.BLUE, **style.dots(len(errors)))
    else:
        bins = _equal_bins(result.predicted)
        centres = [result.predicted[rows].mean() for rows in bins]
        q5, q25, q50, q75, q95 = np.transpose(
            [np.quantile(errors[rows], [0.05, 0.25, 0.5, 0.75, 0.95]) for rows in bins]
        )
        outer = ax.fill_between(centres, q5, q95, color=style.SKY, alpha=0.3, linewidth=0)
        inner = ax.fill_between(centres, q25, q75, color=style.SKY, alpha=0.7, linewidth=0)
        (median,) = ax.plot(centres, q50, "o-", color=style.BLUE, markersize=4)
        ax.margins(y=0.15)
        style.legend(ax, [(median, "median"), (inner, "50% of rows"), (outer, "90% of rows")], columns=3)
    ax.axhline(0, color=style.INK, linewidth=1)
    return style.label(ax, f"predicted {result.target}", "actual − predicted")


def calibration(result: Evaluation, of: object = None, *, ax: Axes | None = None) -> Axes:
    """What the model said against what happened, in groups of held-out rows, with 95% intervals.

    For classes, the probability of the predicted class against how often it was right. For numbers, the mean
    prediction against the mean target.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`
    of : label, optional
        Draw the probability of this class instead, against how often it occurred. That says more about a rare class.
    ax : Axes, optional
    """
    if result.classes is None:
        forecasts, outcomes = result.predicted, result.actual
        bins = _equal_bins(forecasts)
        names = f"predicted {result.target}", f"mean actual {result.target}"
    elif result.probabilities is None:
        raise ValueError("Calibration needs a classifier with predict_proba.")
    elif of is None:
        forecasts, outcomes = result.probabilities.max(axis=1), result.predicted == result.actual
        # Most rows of a good classifier are near 1, so groups of equal size would hide the doubtful ones.
        bins = _bins_between(forecasts, [0.4, 0.6, 0.7, 0.8, 0.9, 0.97] if len(forecasts) >= 1000 else [0.6, 0.8, 0.95])
        names = "probability given to the predicted class", "share of predictions that were right"
    else:
        _, outcomes, forecasts = result._of_class(of)
        bins = _bins_between(forecasts, [0.01, 0.03, 0.1, 0.2, 0.4, 0.7])
        names = f"probability given to {of}", "share of rows that were of it"

    x = np.array([forecasts[rows].mean() for rows in bins])
    y = np.array([outcomes[rows].mean() for rows in bins])
    if result.classes is None:
        bars = np.array([1.96 * outcomes[rows].std() / np.sqrt(len(rows)) for rows in bins])
    else:
        ends = [binomtest(int(outcomes[rows].sum()), len(rows)).proportion_ci(method="wilson") for rows in bins]
        bars = np.abs(np.transpose(ends) - y)
    ax = style.axes(ax)
    points = ax.errorbar(x, y, bars, fmt="o", color=style.BLUE, capsize=3)
    line = ax.axline((x.mean(), x.mean()), slope=1, color=style.GREY, linestyle="--")
    style.legend(ax, [(points, "a group of rows, with its 95% interval"), (line, "perfect calibration")])
    return style.label(ax, *names)


def _equal_bins(values: FloatArray) -> list[IntArray]:
    """The rows in groups of equal size, from the lowest values to the highest."""
    count = int(np.clip(len(values) // _ROWS_PER_BIN, 2, _MOST_BINS))
    return np.array_split(np.argsort(values, kind="stable"), min(count, len(values)))


def _bins_between(values: FloatArray, edges: list[float]) -> list[IntArray]:
    """The rows in each stretch between the edges that has any."""
    stretches = np.searchsorted(edges, values)
    return [np.flatnonzero(stretches == each) for each in np.unique(stretches)]
