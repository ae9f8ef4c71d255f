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
    settings, scores = list(search.cv_results_["params"]), np.asarray(search.cv_results_["mean_test_score"])
    names = dict.fromkeys(name for setting in settings for name in setting)
    n_values = {name: len({repr(setting.get(name)) for setting in settings}) for name in names}
    name = check_choice("parameter", parameter or max(n_values, key=n_values.__getitem__, default=None), n_values)
    ax = style.axes(ax)
    places = _positions(ax, [setting.get(name) for setting in settings])

    # A curve joins the settings that agree on all the other parameters, and is named after those that vary.
    curves: dict[str, list[int]] = {}
    for at in np.argsort(places, kind="stable"):
        others = [f"{key}={value}" for key, value in settings[at].items() if key != name and n_values[key] > 1]
        curves.setdefault(", ".join(others), []).append(int(at))
    best_first = sorted(curves, key=lambda label: -np.fmax.reduce(scores[curves[label]]))
    entries: list[style.Entry] = []
    for position, label in enumerate(best_first[:_MOST_CURVES]):
        (line,) = ax.plot(places[curves[label]], scores[curves[label]], markersize=4, **style.class_style(position))
        if label:
            entries.append((line, label))

    choices = [(search.best_params_, "best", "o"), (search.one_se_params_, "one standard error", "s")]
    for chosen, called, marker in choices:
        at = settings.index(chosen)
        (ring,) = ax.plot(places[at], scores[at], marker, markersize=12, markerfacecolor="none", color=style.INK)
        entries.append((ring, f"{called}: {name}={chosen.get(name)}"))
    style.legend(ax, entries)
    return style.label(ax, name, f"leave-one-out {_scoring_name(search)}")


def _scoring_name(search: LeaveOneOutSearch) -> str:
    if search.scoring is None:
        return "accuracy" if is_classifier(search.estimator) else "R²"
    return search.scoring if isinstance(search.scoring, str) else "score"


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
    (error,) = ax.plot(places[order], result.error[order], color=style.INK, linewidth=2)
    (bias,) = ax.plot(places[order], result.bias_squared[order], markersize=4, **style.class_style(0))
    (variance,) = ax.plot(places[order], result.variance[order], markersize=4, **style.class_style(1))
    noise = ax.axhline(result.noise, color=style.GREY, linestyle="--")
    (ring,) = ax.plot(places[best], result.error[best], "o", markersize=11, markerfacecolor="none", color=style.INK)
    entries = [(error, "error"), (bias, "bias²"), (variance, "variance"), (noise, "noise")]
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
    (line,) = ax.plot(sizes, scores, "o-", color=style.BLUE)
    style.legend(ax, [(line, "score"), (band, "± one standard error")])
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
    farthest = max(1, *(np.quantile(each, 0.99) for each in samples.values()))
    edges = np.linspace(0, 1.05 * farthest, _BINS + 1)
    for position, (name, values) in enumerate(samples.items()):
        shares = 100 * np.histogram(values, edges)[0] / len(values)
        colour = style.class_style(position)["color"]
        entries.append((ax.stairs(shares, edges, fill=True, facecolor=(colour, 0.55), edgecolor=colour, lw=1), name))
    style.legend(ax, entries)
    ax.set_xlim(0, edges[-1])
    return style.label(ax, "distance / typical distance between two rows", "% of distances", title)


def _positions(ax: Axes, values: Sequence[object]) -> FloatArray:
    """Set up the horizontal axis, and return the values' places on it. Values other than numbers are put by name."""
    if all(isinstance(value, numbers.Real) and np.isfinite(float(value)) for value in values):
        places = np.array(values, dtype=np.float64)
        has_wide_range = places.min() > 0 and places.max() >= 20 * places.min()
        crowds_at_the_low_end = np.median(places) < 0.3 * places.max()
        if has_wide_range and crowds_at_the_low_end:
            ax.set_xlim(places.min() / 1.2, places.max() * 1.2)
            style.log_ticks(ax)
        elif not (places % 1).any():
            ax.locator_params(axis="x", integer=True)
        return places
    names = list(dict.fromkeys(map(str, values)))
    style.name_ticks(ax.xaxis, names, width=14)
    return np.array([names.index(str(value)) for value in values], dtype=np.float64)
