"""Pictures of a fitted curve and of an RBF network's units."""

import inspect
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import CenteredNorm
from sklearn.base import BaseEstimator

from nearkin._arrays import Data, FloatArray
from nearkin.base.validation import check_choice, check_level
from nearkin.diagnostics._evaluate import innermost
from nearkin.plots import _style as style
from nearkin.plots._slice import Slice, is_date, slice_of, target_of
from nearkin.rbf.network import RBFNetwork

_CURVE_POINTS = 300
_UNIT_REACH = 2.0
_MOST_RINGS = 20


def smooth(
    model: BaseEstimator,
    X: Data,
    y: Data = None,
    *,
    column: str | int | None = None,
    level: float | None = 0.95,
    kind: str = "confidence",
    ax: Axes | None = None,
) -> Axes:
    """A fitted regressor's curve along one column, with its band and the examples.

    Parameters
    ----------
    model : regressor
    X : table, series or array
        With all the columns that the model takes. Those not drawn are held at their median or commonest value.
    y : array of shape (rows,), optional
    column : name or position, optional
        By default the numeric or date column that the model weighs most, or the first.
    level : float or None
        The band's coverage; None draws no band, and so does a model without ``predict_interval``.
    kind : {"confidence", "prediction"}
        Whether the band is for the curve or for new rows. Models other than LOESS have only the second.
    ax : Axes, optional
    """
    check_choice("kind", kind, ("confidence", "prediction"))
    view = slice_of(model, X, None if column is None else [column], 1)
    grid = _grid_along(view)
    predictor, queries = innermost(model, view.queries(grid[:, None]))
    fitted, ax = np.asarray(predictor.predict(queries), dtype=np.float64), style.axes(ax)
    entries: list[style.Entry] = [(ax.plot(grid, fitted, color=style.BLUE, linewidth=2, zorder=3)[0], "fit")]
    if level is not None and hasattr(predictor, "predict_interval") and fitted.size == len(grid):
        options = {"kind": kind} if "kind" in inspect.signature(predictor.predict_interval).parameters else {}
        ends = predictor.predict_interval(queries, check_level(level), **options).reshape(-1, 2)
        band = ax.fill_between(grid, *ends.T, color=style.SKY, alpha=0.4, linewidth=0, zorder=2)
        entries.append((band, f"{100 * level:g}% {options.get('kind', 'prediction')} band"))
    style.legend(ax, entries)
    return _with_examples(ax, view, y)


def rbf_units(model: RBFNetwork, X: Data = None, y: Data = None, *, ax: Axes | None = None) -> Axes:
    """An RBF network's units.

    With one column, each unit's weighted bump and their sum. With more, the first two columns: each centre, and the
    ellipse one width away, coloured by the unit's weight or, with several outputs, by its largest. Only the 20
    heaviest units get an ellipse.

    Parameters
    ----------
    model : RBFNetworkRegressor or RBFNetworkClassifier
    X : table or array, optional
        Examples to draw behind the units.
    y : array of shape (rows,), optional
        Their targets, for a network with one column.
    ax : Axes, optional
    """
    if not hasattr(model, "centers_"):
        raise ValueError(f"rbf_units needs a fitted RBF network; got {model!r}.")
    centers, radii = model.centers_, model.widths_[:, None] * model.scales_
    outputs = np.atleast_2d(model.coef_)
    weights = np.take_along_axis(outputs, np.abs(outputs).argmax(axis=0)[None], axis=0)[0]
    around = np.concatenate([centers - _UNIT_REACH * radii, centers + _UNIT_REACH * radii])
    view, ax = slice_of(model, around if X is None else X, None, min(2, centers.shape[1])), style.axes(ax)
    if centers.shape[1] == 1:
        grid = _grid_along(view)
        activations = np.asarray(model.transform(view.queries(grid[:, None])))
        bumps = ax.plot(grid, activations * outputs[0], color=style.ORANGE, linewidth=0.9)
        total = ax.plot(grid, activations @ outputs[0] + np.ravel(model.intercept_)[0], color=style.BLUE, linewidth=2)
        style.legend(ax, [(bumps[0], "unit × its weight"), (total[0], "their sum + intercept")])
        return _with_examples(ax, view, None if X is None else y)
    if X is not None:
        ax.scatter(*view.points.T, color=style.GREY, **style.dots(view.table.rows))
    colours: dict[str, Any] = {"cmap": style.DIVERGING, "norm": CenteredNorm(0, np.abs(weights).max() or 1)}
    ringed = np.argsort(-np.abs(weights))[:_MOST_RINGS]
    sizes, places = 2 * radii[ringed, :2].T, {"offsets": centers[ringed, :2], "offset_transform": ax.transData}
    rings = EllipseCollection(sizes[0], sizes[1], 0, units="xy", facecolors="none", linewidths=0.8, **places)
    colours |= {"c": weights, "edgecolors": style.INK, "linewidths": 0.6}
    dots = ax.scatter(centers[:, 0], centers[:, 1], s=45, zorder=3, **colours)
    rings.set_edgecolor(dots.to_rgba(weights[ringed]) * [0.85, 0.85, 0.85, 0.8])
    ax.add_collection(rings, autolim=False)
    style.colour_bar(ax, dots, "unit's weight")
    title = "Centres, with rings one width away" + f" (the {len(ringed)} heaviest)" * (len(ringed) < len(weights))
    return style.label(ax, view.names[0], view.names[1], title)


def _grid_along(view: Slice) -> FloatArray:
    return np.linspace(np.nanmin(view.points), np.nanmax(view.points), _CURVE_POINTS)


def _with_examples(ax: Axes, view: Slice, y: Data) -> Axes:
    target = None if y is None else target_of(y, view.table.rows)
    if target is not None and target.values.dtype.kind in "biuf":
        ax.scatter(view.points[:, 0], target.numbers(), color=style.GREY, **style.dots(view.table.rows), zorder=1)
    if is_date(view.table[view.names[0]]):
        style.date_ticks(ax.xaxis)
    return style.label(ax, view.names[0], "prediction" if target is None else target.name, view.note)
