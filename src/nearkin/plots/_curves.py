"""Pictures of how a score or a distance changes with a setting, the sample or the dimension."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.base import is_classifier

from nearkin._arrays import FloatArray
from nearkin.base.validation import check_choice
from nearkin.diagnostics import BiasVariance, Dimensionality, LearningCurve
from nearkin.plots import _style as style
from nearkin.tuning import LeaveOneOutSearch

_MOST_CURVES = 8
_BINS = 50


def leave_one_out_curve(search: LeaveOneOutSearch, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A search's score against one parameter, with a curve for each setting of the others (at most the best eight).

    The best setting and the one-standard-error choice are marked.

    Parameters
    ----------
    search : fitted LeaveOneOutSearch
    parameter : str, optional
        By default the one with the most values.
    ax : Axes, optional
    """
    results = search.cv_results_
    settings, scores = list(results["params"]), np.asarray(results["mean_test_score"])
    counts = {name: len({repr(each.get(name)) for each in settings}) for setting in settings for name in setting}
    name = check_choice("parameter", parameter or max(counts, key=counts.__getitem__, default=None), counts)
    ax, curves = style.axes(ax), dict[str, list[int]]()
    places = _positions(ax, [setting.get(name) for setting in settings])
    for at in np.argsort(places, kind="stable"):
        parts = [f"{key}={value}" for key, value in settings[at].items() if key != name and counts[key] > 1]
        curves.setdefault(", ".join(parts), []).append(int(at))
    entries: list[style.Entry] = []
    ranked = sorted(curves, key=lambda others: -np.fmax.reduce(scores[curves[others]]))
    for position, others in enumerate(ranked[:_MOST_CURVES]):
        (line,) = ax.plot(places[curves[others]], scores[curves[others]], markersize=4, **style.class_style(position))
        entries += [(line, others)] if others else []
    for chosen, called, marker in (
        (search.best_params_, "best", "o"),
        (search.one_se_params_, "one standard error", "s"),
    ):
        at = settings.index(chosen)
        ring = ax.plot(places[at], scores[at], marker, markersize=12, markerfacecolor="none", color=style.INK)[0]
        entries.append((ring, f"{called}: {name}={chosen.get(name)}"))
    style.legend(ax, entries)
    usual = "accuracy" if is_classifier(search.estimator) else "R²"
    scoring = usual if search.scoring is None else search.scoring if isinstance(search.scoring, str) else "score"
    return style.label(ax, name, f"leave-one-out {scoring}")


def bias_variance(result: BiasVariance, *, ax: Axes | None = None) -> Axes:
    """The squared error and its three parts against the parameter.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.bias_variance`
    ax : Axes, optional
    """
    ax = style.axes(ax)
    places, best = _positions(ax, result.values), int(result.error.argmin())
    order = np.argsort(places)
    entries = [(ax.plot(places[order], result.error[order], color=style.INK, linewidth=2)[0], "error")]
    for position, (values, name) in enumerate([(result.bias_squared, "bias²"), (result.variance, "variance")]):
        entries.append((ax.plot(places[order], values[order], markersize=4, **style.class_style(position))[0], name))
    entries.append((ax.axhline(result.noise, color=style.GREY, linestyle="--"), "noise"))
    ring = ax.plot(places[best], result.error[best], "o", markersize=11, markerfacecolor="none", color=style.INK)[0]
    style.legend(ax, [*entries, (ring, f"best: {result.best}")], columns=3)
    ax.set_ylim(0, 1.25 * max(result.error.max(), result.noise) or 1)
    measure = "Brier score" if result.task == "classification" else f"squared error of {result.target}"
    return style.label(ax, result.parameter, measure)


def learning_curve(result: LearningCurve, *, ax: Axes | None = None) -> Axes:
    """The held-out score against the number of training rows, with a band of one standard error.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.learning_curve`
    ax : Axes, optional
    """
    ax, sizes, scores, errors = style.axes(ax), result.sizes, result.scores, result.standard_errors
    band = ax.fill_between(sizes, scores - errors, np.minimum(scores + errors, 1), color=style.SKY, alpha=0.4, lw=0)
    style.legend(ax, [(ax.plot(sizes, scores, "o-", color=style.BLUE)[0], "score"), (band, "± one standard error")])
    style.log_ticks(ax)
    return style.label(ax, "training rows", f"held-out {result.scoring}")


def distance_concentration(result: Dimensionality | Mapping[Any, Dimensionality], *, ax: Axes | None = None) -> Axes:
    """The distances to the nearest row beside those to any row. The more they overlap, the less "nearest" means.

    Parameters
    ----------
    result : from :func:`nearkin.diagnostics.dimensionality`, or a dict of such results by name
        Of several, only the distances to the nearest row are drawn.
    ax : Axes, optional
    """
    if isinstance(result, Mapping):
        samples = {name: each.nearest_distances / np.median(each.pair_distances) for name, each in result.items()}
        title = "Distances to the nearest row"
    else:
        typical = np.median(result.pair_distances)
        samples = {
            "to the nearest row": result.nearest_distances / typical,
            "to any row": result.pair_distances / typical,
        }
        title = f"Contrast {result.contrast:.3g}, intrinsic dimension {result.intrinsic:.1f}"
    ax, entries = style.axes(ax), []
    edges = np.linspace(0, 1.05 * max(1, *(np.quantile(each, 0.99) for each in samples.values())), _BINS + 1)
    for position, (name, values) in enumerate(samples.items()):
        shares, colour = 100 * np.histogram(values, edges)[0] / len(values), style.class_style(position)["color"]
        entries.append((ax.stairs(shares, edges, fill=True, facecolor=(colour, 0.55), edgecolor=colour, lw=1), name))
    style.legend(ax, entries)
    ax.set_xlim(0, edges[-1])
    return style.label(ax, "distance / typical distance between two rows", "% of distances", title)


def _positions(ax: Axes, values: Sequence[object]) -> FloatArray:
    """Places on the horizontal axis: numbers as they are, on a log scale if they span much; anything else by name."""
    if all(isinstance(value, numbers.Real) and np.isfinite(float(value)) for value in values):
        places = np.array(values, dtype=np.float64)
        if 0 < 20 * places.min() <= places.max() and np.median(places) < 0.3 * places.max():
            ax.set_xlim(places.min() / 1.2, places.max() * 1.2)
            style.log_ticks(ax)
        elif not (places % 1).any():
            ax.locator_params(axis="x", integer=True)
        return places
    names = list(dict.fromkeys(map(str, values)))
    style.name_ticks(ax.xaxis, names, 14)
    return np.array([names.index(str(value)) for value in values], dtype=np.float64)
