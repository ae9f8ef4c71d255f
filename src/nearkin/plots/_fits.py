"""Pictures of a fitted curve and of an RBF network's units."""

import inspect
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import CenteredNorm, to_rgba
from matplotlib.typing import ColorType
from sklearn.base import BaseEstimator

from nearkin._arrays import Data, FloatArray
from nearkin.base.targets import answering_in_numbers, codec_of
from nearkin.base.validation import check_choice, check_level
from nearkin.diagnostics._trials import innermost
from nearkin.plots import _style as style
from nearkin.plots._slice import Slice, is_date, slice_of, target_of
from nearkin.rbf.network import RBFNetwork

_CURVE_POINTS = 300
# Without examples, a plot of units extends this many widths beyond their centres.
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
    color: ColorType | None = None,
    label: str | None = None,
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
    color : matplotlib colour, optional
        One colour for the curve, the band and the examples, so that several groups can share the axes.
    label : str, optional
        The curve's name in the legend, which keeps the entries of earlier curves.
    ax : Axes, optional
    """
    check_choice("kind", kind, ("confidence", "prediction"))
    view = slice_of(model, X, None if column is None else [column], 1)
    grid = _grid_along(view)
    predictor, queries = innermost(model, view.queries(grid[:, None]))
    # A regressor of dates is drawn in days since 1970, which the axis then shows as dates.
    codec, predictor = codec_of(predictor), answering_in_numbers(predictor)
    fitted = np.asarray(predictor.predict(queries), dtype=np.float64)
    ax = style.axes(ax)
    curves = ax.plot(grid, fitted, color=style.BLUE if color is None else color, linewidth=2, zorder=3)
    entries = [*style.legend_entries(ax), (curves[0], "fit" if label is None else label)]
    if level is not None and hasattr(predictor, "predict_interval") and fitted.size == len(grid):
        options = {"kind": kind} if "kind" in inspect.signature(predictor.predict_interval).parameters else {}
        ends = predictor.predict_interval(queries, check_level(level), **options).reshape(-1, 2)
        shade = (style.SKY, 0.4) if color is None else to_rgba(color, 0.2)
        band = ax.fill_between(grid, *ends.T, color=shade, linewidth=0, zorder=2)
        band_name = f"{100 * level:g}% {options.get('kind', 'prediction')} band"
        # Several curves share one entry for their bands.
        entries = [entry for entry in entries if entry[1] != band_name] + [(band, band_name)]
    style.legend(ax, entries)
    if codec.form is not None and y is not None:
        y = pd.Series(np.ravel(codec.encode(y)), name=getattr(y, "name", None))
    if codec.form is not None and codec.form["kind"] == "date":
        style.date_ticks(ax.yaxis)
    return _with_examples(ax, view, y, style.GREY if color is None else to_rgba(color, 0.6))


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
    # With several outputs, a unit is coloured by the largest of its weights.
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
    widths, heights = 2 * radii[ringed, :2].T
    places: dict[str, Any] = {"offsets": centers[ringed, :2], "offset_transform": ax.transData}
    rings = EllipseCollection(widths, heights, 0, units="xy", facecolors="none", linewidths=0.8, **places)
    colours |= {"c": weights, "edgecolors": style.INK, "linewidths": 0.6}
    dots = ax.scatter(centers[:, 0], centers[:, 1], s=45, zorder=3, **colours)
    # A ring is a darker shade of its centre, so that pale ones stay visible.
    rings.set_edgecolor(dots.to_rgba(weights[ringed]) * [0.85, 0.85, 0.85, 0.8])
    ax.add_collection(rings, autolim=False)
    style.colour_bar(ax, dots, "unit's weight")
    title = "Centres, with rings one width away"
    if len(ringed) < len(weights):
        title += f" (the {len(ringed)} heaviest)"
    return style.label(ax, view.names[0], view.names[1], title)


def _grid_along(view: Slice) -> FloatArray:
    return np.linspace(np.nanmin(view.points), np.nanmax(view.points), _CURVE_POINTS)


def _with_examples(ax: Axes, view: Slice, y: Data, color: ColorType = style.GREY) -> Axes:
    target = None if y is None else target_of(y, view.table.rows)
    if target is not None and target.values.dtype.kind in "biuf":
        ax.scatter(view.points[:, 0], target.numbers(), color=color, **style.dots(view.table.rows), zorder=1)
    if is_date(view.table[view.names[0]]):
        style.date_ticks(ax.xaxis)
    return style.label(ax, view.names[0], "prediction" if target is None else target.name, view.note)
