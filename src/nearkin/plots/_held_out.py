"""Pictures of a model's answers for held-out rows."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from scipy.stats import binomtest

from nearkin.diagnostics import Evaluation
from nearkin.plots import _style as style

_MOST_CLASSES = 30
_MOST_COUNTED_CLASSES = 12
_ROWS_PER_BIN = 30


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
    shares, ax, names = counts / np.maximum(sizes[shown, None], 1), style.axes(ax), result.classes[shown].tolist()
    is_small = len(shown) <= _MOST_COUNTED_CLASSES
    # The root keeps rare confusions visible beside a strong diagonal.
    cells = ax.pcolormesh(*[np.arange(len(shown))] * 2, 100 * shares, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    if is_small:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.4 else style.INK
            ax.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour, size=9)
    else:
        style.colour_bar(ax, cells, "% of the class's rows")
    is_crowded = len(names) * max(len(str(name)) for name in names) > 40
    slant = {"rotation": 35 if is_small else 90, "ha": "right" if is_small else "center"} if is_crowded else {}
    style.name_ticks(ax.xaxis, names, 18, size=9 if is_small else 7, **slant)
    style.name_ticks(ax.yaxis, names, 18, size=9 if is_small else 7)
    ax.invert_yaxis()
    title = f"The {len(shown)} commonest of {len(sizes):,} classes" if len(shown) < len(sizes) else None
    return style.label(ax, f"predicted {result.target}", f"actual {result.target}", title)


def residuals(result: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Each held-out row's error against its prediction.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`, for a regressor
    ax : Axes, optional
    """
    if result.classes is not None:
        raise ValueError("Residuals need a numeric target. For classes, plot the confusion matrix.")
    ax = style.axes(ax)
    ax.scatter(result.predicted, result.actual - result.predicted, color=style.BLUE, **style.dots(len(result.rows)))
    ax.axhline(0, color=style.INK, linewidth=1)
    return style.label(ax, f"predicted {result.target}", "actual − predicted")


def calibration(result: Evaluation, *, ax: Axes | None = None) -> Axes:
    """What the model said against what happened, in groups of held-out rows, with 95% intervals.

    For classes, the probability of the predicted class against how often it was right. For numbers, the mean
    prediction against the mean target.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.evaluate`
    ax : Axes, optional
    """
    if result.classes is None:
        said, happened = result.predicted, result.actual
        names = f"predicted {result.target}", f"mean actual {result.target}"
    elif result.probabilities is not None:
        said, happened = result.probabilities.max(axis=1), result.predicted == result.actual
        names = "probability given to the predicted class", "share of predictions that were right"
    else:
        raise ValueError("Calibration needs a classifier with predict_proba.")
    edges = np.quantile(said, np.linspace(0, 1, np.clip(len(said) // _ROWS_PER_BIN, 2, 10) + 1)[1:-1])
    if result.classes is not None:
        # Most rows of a good classifier are near 1, so groups of equal size would hide the doubtful ones.
        edges = np.array([0.4, 0.6, 0.7, 0.8, 0.9, 0.97] if len(said) >= 1000 else [0.6, 0.8, 0.95])
    bins = np.searchsorted(edges, said)
    groups = [bins == each for each in np.unique(bins)]
    x, y = (np.array([values[group].mean() for group in groups]) for values in (said, happened))
    if result.classes is None:
        bars = np.array([1.96 * happened[group].std() / np.sqrt(group.sum()) for group in groups])
    else:
        ends = [
            binomtest(int(happened[group].sum()), int(group.sum())).proportion_ci(method="wilson") for group in groups
        ]
        bars = np.abs(np.transpose(ends) - y)
    ax = style.axes(ax)
    points = ax.errorbar(x, y, bars, fmt="o", color=style.BLUE, capsize=3)
    line = ax.axline((x.mean(), x.mean()), slope=1, color=style.GREY, linestyle="--")
    style.legend(ax, [(points, "a group of rows, with its 95% interval"), (line, "perfect calibration")])
    return style.label(ax, *names)
