"""Pictures of the plane: Voronoi cells, decision surfaces and maps."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.validation import check_count
from nearkin.data.inference import holds_classes, infer_types
from nearkin.data.table import Column, Table
from nearkin.diagnostics import voronoi_cells
from nearkin.diagnostics._voronoi import box_around, checked_box
from nearkin.plots import _style as style
from nearkin.plots._slice import Slice, is_date, slice_of, target_of

_MOST_CLASSES = 32
_ERROR_COLOURS = "YlOrBr"


def voronoi(
    X: Data,
    y: Data = None,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    standardize: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The region that each example owns under the 1-NN rule, coloured by its target.

    Parameters
    ----------
    X : table or array
        Rows that lack a drawn column are left out.
    y : labels or numbers of shape (rows,), optional
    columns : two names or positions, optional
        By default the first two numeric columns.
    box : (x min, y min, x max, y max), optional
    standardize : bool
        Measure distances in each column's standard deviations, for columns in different units.
    ax : Axes, optional
    """
    view = slice_of(None, X, columns, 2)
    known = np.flatnonzero(~np.isnan(view.points).any(axis=1))
    sites = view.points[known]
    units = np.where(np.ptp(sites, axis=0) > 0, sites.std(axis=0), 1) if standardize else np.ones(2)
    cells, ax = voronoi_cells(sites / units, None if box is None else checked_box(box) / units), style.axes(ax)
    many, (low, high) = len(cells) > 2000, np.reshape(cells.box, (2, 2)) * units
    tiles = PolyCollection(
        [cell * units for cell in cells], edgecolors=style.GREY, linewidths=0.1 if many else 0.5, rasterized=many
    )
    target = None if y is None else target_of(y, view.table.rows).take(known)
    if target is None:
        tiles.set_facecolor("none")
        ax.scatter(*sites.T, color=style.BLUE, **style.dots(len(cells)), zorder=2)
    elif not holds_classes(target):
        tiles.set(array=target.numbers(), cmap=style.SEQUENTIAL)
        ax.scatter(*sites.T, color=style.INK, **style.dots(len(cells)), zorder=2)
        style.colour_bar(ax, tiles, target.name)
    else:
        classes = np.unique(target.values[~target.missing])
        tiles.set(facecolor=_tinted(target.values, classes))
        _draw_classes(ax, sites, target, classes)
    ax.add_collection(tiles)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect=units[0] / units[1])
    return style.label(ax, *view.names)


def decision_surface(
    model: BaseEstimator,
    X: Data,
    y: Data = None,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    resolution: int = 250,
    ax: Axes | None = None,
) -> Axes:
    """What a fitted model predicts over two columns, with the examples on top.

    Parameters
    ----------
    model : classifier or regressor
    X : table or array
        With all the columns that the model takes. Those not drawn are held at their median or commonest value.
    y : labels or numbers of shape (rows,), optional
    columns : two names or positions, optional
        By default the two numeric columns that the model weighs most, or the first two.
    box : (x min, y min, x max, y max), optional
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    return _surface(slice_of(model, X, columns, 2), y, box, resolution, ax)


def interpolated_map(
    model: BaseEstimator,
    X: Data,
    y: Data = None,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """A map of a fitted model's values, with the measured sites on the same colour scale.

    Unlike :func:`decision_surface`, it draws distances true to scale. Latitude runs upwards whichever column holds
    it, and sites on both sides of the date line stay together. Places out of reach are blank.

    Parameters
    ----------
    model : regressor or classifier
    X : table or array
        The sites. Columns that are not drawn are held at their median or commonest value.
    y : numbers or labels of shape (rows,), optional
    columns : two names or positions, optional
        By default the two numeric columns that the model weighs most, or the first two.
    box : (x min, y min, x max, y max), optional
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    return _map(slice_of(model, X, columns, 2), y, box, resolution, ax, errors=False)


def error_map(
    model: BaseEstimator,
    X: Data,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """A map of a fitted model's standard errors, with the measured sites as dots.

    It is drawn as :func:`interpolated_map` is, so that the two can stand side by side.

    Parameters
    ----------
    model : KrigingRegressor or LoessRegressor
        Or any other whose ``predict`` takes ``return_std``.
    X : table or array
    columns : two names or positions, optional
    box : (x min, y min, x max, y max), optional
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    if "return_std" not in inspect.signature(model.predict).parameters:
        raise ValueError(f"{type(model).__name__} gives no standard errors. KrigingRegressor does.")
    return _map(slice_of(model, X, columns, 2), None, box, resolution, ax, errors=True)


def _map(view: Slice, y: Data, box: ArrayLike | None, resolution: int, ax: Axes | None, *, errors: bool) -> Axes:
    model, drawn = view.model, {name: view.table[name] for name in view.names}
    places = infer_types(Table(drawn, view.table.rows)).places
    if not places and getattr(getattr(model, "best_estimator_", model), "metric", None) == "great_circle":
        places = [(view.names[0], view.names[1])]
    if not places:
        ax = _surface(view, y, box, resolution, ax, errors=errors)
        ax.set_aspect("equal")
        return ax
    latitude, longitude = places[0]
    ax = _surface(Slice(model, view.table, [longitude, latitude]), y, box, resolution, ax, on_globe=True, errors=errors)
    ax.set_aspect(1 / max(0.2, np.cos(np.radians(np.mean(ax.get_ylim())))))
    return ax


def _surface(
    view: Slice,
    y: Data,
    box: ArrayLike | None,
    resolution: int,
    ax: Axes | None,
    on_globe: bool = False,
    errors: bool = False,
) -> Axes:
    points, size = view.points, check_count("resolution", resolution, 2)
    west = 0 if np.nanmax(points[:, 0]) > 180 else -180
    if on_globe and box is None and _span(points[:, 0] % 360) < _span(points[:, 0]) / 2:
        points[:, 0] %= 360
    known = np.flatnonzero(~np.isnan(points).any(axis=1))
    low, high = box_around(points[known]) if box is None else checked_box(box)
    if on_globe:
        low[1], high[1] = max(low[1], -90), min(high[1], 90)
    centres = low + (np.arange(size)[:, None] + 0.5) / size * (high - low)
    grid = np.stack(np.meshgrid(*centres.T), axis=-1).reshape(-1, 2)
    if on_globe:
        grid[:, 0] = (grid[:, 0] - west) % 360 + west
    queries = view.queries(grid)
    predicted = np.asarray(view.model.predict(queries, return_std=True)[1] if errors else view.model.predict(queries))
    if predicted.size != len(grid):
        raise ValueError(f"This plot shows one output, but the model has {predicted.size // len(grid)}.")

    ax, target = style.axes(ax), None if y is None else target_of(y, len(points)).take(known)
    image: dict[str, Any] = {"extent": (low[0], high[0], low[1], high[1]), "origin": "lower", "aspect": "auto"}
    if is_classifier(view.model):
        ax.imshow(_tinted(predicted.ravel(), view.model.classes_).reshape(size, size, 3), **image)
        _draw_classes(ax, points[known], target, view.model.classes_)
    elif errors:
        style.colour_bar(ax, ax.imshow(predicted.reshape(size, size), cmap=_ERROR_COLOURS, **image), "standard error")
        dots = style.dots(len(known))
        dots |= {"s": dots["s"] / 4, "linewidths": 0}
        ax.scatter(*points[known].T, color=style.INK, zorder=3, **dots)
    else:
        values = predicted.reshape(size, size).astype(np.float64)
        _draw_values(ax, centres, values, points[known], target, image)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    for name, axis in zip(view.names, (ax.xaxis, ax.yaxis), strict=True):
        if is_date(view.table[name]):
            style.date_ticks(axis)
    return style.label(ax, view.names[0], view.names[1], view.note)


def _draw_values(
    ax: Axes, centres: FloatArray, values: FloatArray, sites: FloatArray, target: Column | None, image: dict[str, Any]
) -> None:
    # The measured values set the scale, which a model's overshoot in empty corners would otherwise wash out.
    shown = np.ma.masked_invalid(values if target is None else target.numbers())
    norm = Normalize(float(shown.min()), float(shown.max()))
    colours = ax.imshow(values, cmap=style.SEQUENTIAL, norm=norm, **image)
    if _span(values) > 0:
        ax.contour(*centres.T, values, levels=np.linspace(shown.min(), shown.max(), 9), colors="white", linewidths=0.3)
    if target is None:
        ax.scatter(*sites.T, color=style.INK, **style.dots(len(sites)), zorder=3)
    else:
        look = {"c": target.numbers(), "cmap": style.SEQUENTIAL, "norm": norm, **style.dots(len(sites), style.INK)}
        ax.scatter(sites[:, 0], sites[:, 1], zorder=3, **look)
    beyond = int((values < shown.min()).any()) + 2 * int((values > shown.max()).any())
    name = "prediction" if target is None else target.name
    style.colour_bar(ax, colours, name, extend=("neither", "min", "max", "both")[beyond])


def _draw_classes(ax: Axes, points: FloatArray, target: Column | None, classes: AnyArray) -> None:
    entries = []
    if target is None:
        ax.scatter(*points.T, color=style.INK, **style.dots(len(points)), zorder=2)
    for position, name in enumerate(classes):
        own = points[:0] if target is None else points[target.values == name]
        look = style.class_style(position) | style.dots(len(points))
        entries.append((ax.scatter(own[:, 0], own[:, 1], zorder=2, **look), name))
    if len(classes) <= _MOST_CLASSES:
        style.legend(ax, entries, None if target is None else target.name, outside=True)


def _tinted(labels: AnyArray, classes: AnyArray) -> FloatArray:
    """Each label's pale colour; white for one that is not among the classes."""
    colours = np.ones((len(labels), 3))
    for name, tint in zip(classes, style.class_tints(len(classes)), strict=True):
        colours[labels == name] = tint
    return colours


def _span(values: FloatArray) -> float:
    return float(np.fmax.reduce(values, axis=None) - np.fmin.reduce(values, axis=None))
