"""Pictures of how a model fits its rows: a curve, an RBF network's units, and the rows that answer one query."""

import inspect
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from matplotlib.colors import CenteredNorm, to_rgba
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from nearkin._arrays import Data, FloatArray
from nearkin.base.conversion import DAY
from nearkin.base.targets import answering_in_numbers, codec_of
from nearkin.base.validation import check_choice, check_level
from nearkin.data.inference import holds_classes
from nearkin.data.table import read_column
from nearkin.diagnostics._trials import innermost
from nearkin.loess.regressor import LoessRegressor
from nearkin.neighbors.nearest import NearestNeighbors
from nearkin.plots import _style as style
from nearkin.plots._slice import Slice, drawn_values, is_date, slice_of, target_of
from nearkin.rbf.network import RBFNetwork

_CURVE_POINTS = 300
# Without examples, a plot of units extends this many widths beyond their centres.
_UNIT_REACH = 2.0
_MOST_RINGS = 20
_NAMED_DISTANCES = {1: "Manhattan", 2: "Euclidean", np.inf: "Chebyshev"}
# The kernel is drawn along the bottom of the axes, in this share of their height.
_KERNEL_HEIGHT = 0.16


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
    view = slice_of(model, X, None if column is None else [column], count=1)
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
        y = pd.Series(np.asarray(codec.encode(y)).ravel(), name=getattr(y, "name", None))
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
    view = slice_of(model, around if X is None else X, columns=None, count=min(2, centers.shape[1]))
    ax = style.axes(ax)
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


def neighborhood(
    X: Data, y: Data, query: ArrayLike, *, n_neighbors: int = 5, p: float = 2, ax: Axes | None = None
) -> Axes:
    """A query among the examples, with its k nearest neighbours ringed.

    The outline joins all the points that are as far from the query as its k-th neighbour. It is a circle for p = 2, a
    diamond for p = 1 and a square for infinite p.

    Parameters
    ----------
    X : table or array of shape (rows, 2)
        The examples. Distances are in the columns' own units, so standardise columns whose units differ.
    y : labels or numbers of shape (rows,), or None
        Their targets, which colour them.
    query : two numbers
    n_neighbors : int, default=5
    p : float, default=2
        The power of the Minkowski distance: any positive number, or infinity.
    ax : Axes, optional
    """
    view = slice_of(None, X, columns=None, count=2)
    points, centre = view.points, np.asarray(query, dtype=np.float64).reshape(-1)
    if len(view.table.columns) != 2 or len(centre) != 2:
        raise ValueError(f"X and query must have 2 columns each; got {len(view.table.columns)} and {len(centre)}.")
    distances, rows = NearestNeighbors(n_neighbors=n_neighbors, p=p).fit(points).kneighbors(centre[None])

    ax = style.axes(ax)
    outline = centre + distances[0, -1] * _unit_ball(p)
    ax.fill(*outline.T, facecolor=(style.GREY, 0.12), edgecolor=style.GREY, linestyle="--")
    target = None if y is None else target_of(y, len(points))
    entries: list[style.Entry] = []
    if target is None:
        ax.scatter(*points.T, color=style.BLUE, **style.dots(len(points)))
    elif holds_classes(target):
        entries = style.scatter_classes(ax, points, target.values, np.unique(target.values[~target.missing]))
    else:
        dots = ax.scatter(
            points[:, 0], points[:, 1], c=target.numbers(), cmap=style.SEQUENTIAL, **style.dots(len(points))
        )
        style.colour_bar(ax, dots, target.name)
    ringed = points[rows[0]]
    rings = ax.scatter(
        ringed[:, 0], ringed[:, 1], s=130, facecolors="none", edgecolors=style.INK, linewidths=1, zorder=3
    )
    star = ax.scatter(centre[0], centre[1], s=130, marker="*", color=style.RED, zorder=4)
    style.legend(ax, [*entries, (star, "query"), (rings, "neighbour")], outside=bool(entries))
    ax.set_aspect("equal")
    distance = _NAMED_DISTANCES.get(p, "Minkowski")
    return style.label(ax, view.names[0], view.names[1], f"k = {n_neighbors}, {distance} distance (p = {p:g})")


def local_fit(model: LoessRegressor, X: Data, y: Data, query: Data, *, ax: Axes | None = None) -> Axes:
    """How LOESS answers one query: the kernel, the rows that it weighs, and the polynomial that is fitted to them.

    Each neighbour's dot is sized by its weight.

    Parameters
    ----------
    model : LoessRegressor
        Fitted on one predictor and one numeric target.
    X : table, series or array
        The predictor.
    y : array of shape (rows,)
    query : number or date
        The value of the predictor to answer for.
    ax : Axes, optional
    """
    if not isinstance(model, LoessRegressor) or model.n_features_in_ != 1:
        raise ValueError(f"local_fit needs a LoessRegressor that was fitted on one predictor; got {model!r}.")
    view = slice_of(model, X, columns=None, count=1)
    at = drawn_values(read_column("query", np.array([query])))
    queries = view.queries(at[:, None])
    points, targets, weights = model._weighted_neighbors(queries)
    if not len(weights):
        raise ValueError(f"No row is in reach of {query!s}. Widen the bandwidth.")
    order = np.argsort(points[:, 0])
    x, targets, weights = points[order, 0], targets[order], weights[order] / weights.max()
    if is_date(view.table[view.names[0]]):
        x = x / DAY

    ax = smooth(model, X, y, level=None, label="all fits", ax=ax)
    # The neighbours may have too few distinct values to support every term.
    degree = min(model.degree, len(np.unique(x)) - 1)
    polynomial = np.polynomial.Polynomial.fit(x, targets, degree, w=np.sqrt(weights))
    # A Gaussian kernel reaches nearly every row, so the polynomial is drawn only where the weights matter.
    near = np.append(x[weights > 0.01], at)
    window = np.linspace(near.min(), near.max())
    neighbours = ax.scatter(x, targets, s=4 + 60 * weights, color=style.ORANGE, alpha=0.7, linewidths=0, zorder=2)
    (curve,) = ax.plot(window, polynomial(window), color=style.RED, linestyle="--", zorder=4)
    (answer,) = ax.plot(at, model.predict(queries), "D", color=style.INK, zorder=5)
    heights = _KERNEL_HEIGHT * weights
    kernel = ax.fill_between(x, heights, transform=ax.get_xaxis_transform(), color=style.ORANGE, alpha=0.3, linewidth=0)

    # Room is made below the examples for the kernel, and above them for the legend.
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom - 0.25 * (top - bottom), top + 0.4 * (top - bottom))
    entries: list[style.Entry] = [(curve, "this fit"), (answer, "prediction")]
    entries += [(neighbours, "neighbours"), (kernel, "kernel")]
    style.legend(ax, [*style.legend_entries(ax), *entries], columns=2)
    return ax


def _unit_ball(p: float) -> FloatArray:
    """Points all round the origin whose Minkowski distance from it is 1."""
    angles = np.radians(np.arange(361))
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    # With the larger coordinate scaled to 1, a high power cannot underflow.
    directions /= np.abs(directions).max(axis=1, keepdims=True)
    return directions / np.linalg.norm(directions, ord=p, axis=1, keepdims=True)
