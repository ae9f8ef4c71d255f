"""Pictures of the plane: Voronoi cells, decision surfaces, and maps with their variograms."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, LogNorm, Normalize, SymLogNorm
from matplotlib.ticker import NullLocator, StrMethodFormatter
from numpy.typing import ArrayLike
from scipy import stats
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator, is_classifier

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.base.validation import check_count
from nearkin.data.inference import holds_classes, infer_types
from nearkin.data.table import Column, Table
from nearkin.diagnostics import voronoi_cells
from nearkin.diagnostics._voronoi import box_around, checked_box
from nearkin.encoding.covariates import covariate_table
from nearkin.io.geography import unwrapped
from nearkin.plots import _style as style
from nearkin.plots._slice import Slice, is_date, slice_of, target_of
from nearkin.rbf.kriging import KrigingRegressor

CovariateSource = Data | Callable[[FloatArray], Data]

_MOST_CLASSES_IN_A_LEGEND = 32
_MANY_CELLS = 2000
# More dots than this would hide the map beneath them.
_MOST_SMALL_DOTS = 10_000
_ERROR_COLOURS = "YlOrBr"
_CHANCE_COLOURS = "Reds"
# Neither of these occurs in the colour scales.
_BELOW_THE_SCALE = "#e377c2"
_ABOVE_THE_SCALE = "#d7191c"
# Amounts get a logarithmic scale if they are this skewed, and the greatest is this many times the least.
_LEAST_SKEWNESS = 1.0
_LEAST_RATIO = 5.0
# The scale grows by up to this share of its length to hold a map that overshoots the measured values.
_MOST_GROWTH = 0.35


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
    known = _rows_with_a_place(view.points)
    sites = view.points[known]
    units = np.ones(2)
    if standardize:
        units = np.where(np.ptp(sites, axis=0) > 0, sites.std(axis=0), 1)
    cells = voronoi_cells(sites / units, None if box is None else checked_box(box) / units)
    low, high = np.reshape(cells.box, (2, 2)) * units
    are_many = len(cells) > _MANY_CELLS
    outlines = [cell * units for cell in cells]
    tiles = PolyCollection(outlines, edgecolors=style.GREY, linewidths=0.1 if are_many else 0.5, rasterized=are_many)
    ax = style.axes(ax)
    target = None if y is None else target_of(y, view.table.rows).take(known)
    if target is None:
        tiles.set_facecolor("none")
        ax.scatter(*sites.T, color=style.BLUE, **style.dots(len(cells)), zorder=2)
    elif holds_classes(target):
        classes = np.unique(target.values[~target.missing])
        tiles.set(facecolor=_tinted(target.values, classes))
        _draw_classes(ax, sites, target, classes)
    else:
        tiles.set(array=target.numbers(), cmap=style.SEQUENTIAL)
        ax.scatter(*sites.T, color=style.INK, **style.dots(len(cells)), zorder=2)
        style.colour_bar(ax, tiles, target.name)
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
    covariates: CovariateSource = None,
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
    covariates : table, array or function, optional
        As in :func:`interpolated_map`.
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    plane = _Plane.of(slice_of(model, X, columns, 2), box, resolution, covariates, on_globe=False)
    ax = style.axes(ax)
    _draw_predictions(ax, plane, y)
    return plane.label(ax)


def interpolated_map(
    model: BaseEstimator,
    X: Data,
    y: Data = None,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    covariates: CovariateSource = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """A map of a fitted model's values, with the measured sites on the same colour scale.

    Unlike :func:`decision_surface`, it draws distances true to scale. Latitude runs upwards whichever column holds
    it, and sites on both sides of the date line stay together. Places out of reach are blank. Skewed values get a
    logarithmic scale, and whatever lies beyond the scale gets a colour of its own.

    Parameters
    ----------
    model : regressor or classifier
    X : table or array
        The sites. Columns that are not drawn are held at their median or commonest value.
    y : numbers or labels of shape (rows,), optional
    columns : two names or positions, optional
        By default the two numeric columns that the model weighs most, or the first two.
    box : (x min, y min, x max, y max), optional
    covariates : table, array or function, optional
        For kriging with covariates: a function that gives them for an array of places, whose columns are those of X.
        Given those of the sites instead, each place takes the nearest site's.
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    plane = _Plane.of_map(slice_of(model, X, columns, 2), box, resolution, covariates)
    ax = style.axes(ax)
    _draw_predictions(ax, plane, y)
    return plane.label_as_map(ax)


def error_map(
    model: BaseEstimator,
    X: Data,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    covariates: CovariateSource = None,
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
    covariates : table, array or function, optional
        As in :func:`interpolated_map`.
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    model = _best_of(model)
    if "return_std" not in inspect.signature(model.predict).parameters:
        raise ValueError(f"{type(model).__name__} gives no standard errors. KrigingRegressor does.")
    plane = _Plane.of_map(slice_of(model, X, columns, 2), box, resolution, covariates)
    errors = plane.as_picture(model.predict(plane.queries, return_std=True, **plane.arguments)[1])
    ax = style.axes(ax)
    style.colour_bar(ax, ax.imshow(errors, cmap=_ERROR_COLOURS, **plane.placement), "standard error")
    _draw_small_dots(ax, plane.sites)
    return plane.label_as_map(ax)


def exceedance_map(
    model: BaseEstimator,
    X: Data,
    threshold: float,
    *,
    columns: Sequence[str | int] | None = None,
    box: ArrayLike | None = None,
    covariates: CovariateSource = None,
    resolution: int = 200,
    ax: Axes | None = None,
) -> Axes:
    """A map of the chance that a measurement is above a threshold, with the measured sites as dots.

    Parameters
    ----------
    model : KrigingRegressor
    X : table or array
    threshold : float
    columns : two names or positions, optional
    box : (x min, y min, x max, y max), optional
    covariates : table, array or function, optional
        As in :func:`interpolated_map`.
    resolution : int
        The points along each side.
    ax : Axes, optional
    """
    model = _best_of(model)
    if not hasattr(model, "predict_exceedance"):
        raise ValueError(f"{type(model).__name__} gives no chance of exceeding a value. KrigingRegressor does.")
    plane = _Plane.of_map(slice_of(model, X, columns, 2), box, resolution, covariates)
    chances = plane.as_picture(model.predict_exceedance(plane.queries, threshold, **plane.arguments))
    # The palest red would look like a blank cell.
    colours = ListedColormap(colormaps[_CHANCE_COLOURS](np.linspace(0.06, 1, 256)))
    ax = style.axes(ax)
    image = ax.imshow(chances, cmap=colours, vmin=0, vmax=1, **plane.placement)
    style.colour_bar(ax, image, f"chance of more than {threshold:,.7g}")
    _draw_small_dots(ax, plane.sites)
    return plane.label_as_map(ax)


def variogram(model: KrigingRegressor, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """A kriging model's variogram, with the semivariances of its sites' pairs. A larger dot holds more pairs.

    The curve is fitted by likelihood and only held near the dots, so it follows them most closely at the short
    distances that decide the predictions. On the log scale, both describe the logarithms.

    Parameters
    ----------
    model : KrigingRegressor
    bins : int
        The dots, which reach to half the greatest distance between sites.
    ax : Axes, optional
    """
    model = _best_of(model)
    if not hasattr(model, "empirical_variogram"):
        raise ValueError(f"variogram needs a fitted KrigingRegressor; got {model!r}.")
    lags, semivariances, pairs = model.empirical_variogram(bins).to_numpy().T
    distances = np.linspace(0, 1.05 * lags.max() or model.range_, 300)
    ax = style.axes(ax)
    (curve,) = ax.plot(distances, model.semivariance(distances), color=style.BLUE, linewidth=2)
    sizes = 12 + 50 * pairs / pairs.max()
    dots = ax.scatter(lags, semivariances, s=sizes, color=style.ORANGE, zorder=3, clip_on=False)
    ax.set(xlim=(0, distances[-1]), ylim=(0, None))
    style.legend(ax, [(curve, f"{model.variogram_} variogram"), (dots, "pairs of sites")])
    x_label = f"distance along {model.anisotropy_[1]:.0f}°" if model.anisotropy_ else "distance"
    if model.metric == "great_circle":
        x_label += " (km)"
    y_label = "semivariance of the logarithms" if model.target_scale_ == "log" else "semivariance"
    rounded = (float(f"{each:.3g}") for each in (model.nugget_, model.partial_sill_, model.range_))
    return style.label(ax, x_label, y_label, "Nugget {:,g}; partial sill {:,g}; range {:,g}".format(*rounded))


@dataclass(frozen=True)
class _Plane:
    """A box over two columns, cut into pixels, with the queries and the arguments that ask a model about each."""

    view: Slice
    known: IntArray  # These rows have both columns.
    sites: FloatArray
    low: FloatArray
    high: FloatArray
    centres: FloatArray  # (pixels along a side, 2): where the columns and the rows of pixels lie.
    queries: Data
    arguments: dict[str, Any]
    note: str | None
    on_globe: bool

    @classmethod
    def of_map(cls, view: Slice, box: ArrayLike | None, resolution: int, covariates: CovariateSource) -> "_Plane":
        """If the columns are a latitude and a longitude, the longitude runs across."""
        places = infer_types(Table({name: view.table[name] for name in view.names}, view.table.rows)).places
        if not places and getattr(_best_of(view.model), "metric", None) == "great_circle":
            places = [(view.names[0], view.names[1])]
        if places:
            latitude, longitude = places[0]
            view = Slice(view.model, view.table, [longitude, latitude])
        return cls.of(view, box, resolution, covariates, on_globe=bool(places))

    @classmethod
    def of(
        cls, view: Slice, box: ArrayLike | None, resolution: int, covariates: CovariateSource, *, on_globe: bool
    ) -> "_Plane":
        known, size = _rows_with_a_place(view.points), check_count("resolution", resolution, 2)
        sites = view.points[known]
        # The model is asked in the longitudes that the sites came in: from 0 to 360, or from -180 to 180.
        west = 0 if sites[:, 0].max() > 180 else -180
        if on_globe and box is None:
            sites[:, 0] = unwrapped(sites[:, 0])
        low, high = box_around(sites) if box is None else checked_box(box)
        if on_globe:
            low[1], high[1] = max(low[1], -90), min(high[1], 90)
        centres = low + (np.arange(size)[:, None] + 0.5) / size * (high - low)
        pixels = np.stack(np.meshgrid(*centres.T), axis=-1).reshape(-1, 2)
        asked = pixels.copy()
        if on_globe:
            asked[:, 0] = (asked[:, 0] - west) % 360 + west
        queries, arguments, note = view.queries(asked), {}, view.note
        if callable(covariates):
            arguments["covariates"] = covariates(np.asarray(queries))
        elif covariates is not None:
            nearest = known[KDTree(sites).query(pixels)[1]]
            arguments["covariates"] = covariate_table(covariates, view.table.rows).take(nearest)
            note = "Covariates as at the nearest site"
        return cls(view, known, sites, low, high, centres, queries, arguments, note, on_globe)

    @property
    def placement(self) -> dict[str, Any]:
        """The arguments that put an image in the box."""
        return {"extent": (self.low[0], self.high[0], self.low[1], self.high[1]), "origin": "lower", "aspect": "auto"}

    def as_picture(self, answers: AnyArray) -> AnyArray:
        answers, side = np.asarray(answers), len(self.centres)
        if answers.size != side**2:
            raise ValueError(f"This plot shows one output, but the model has {answers.size // side**2}.")
        return answers.reshape(side, side)

    def label(self, ax: Axes) -> Axes:
        ax.set(xlim=(self.low[0], self.high[0]), ylim=(self.low[1], self.high[1]))
        for name, axis in zip(self.view.names, (ax.xaxis, ax.yaxis), strict=True):
            if is_date(self.view.table[name]):
                style.date_ticks(axis)
        return style.label(ax, self.view.names[0], self.view.names[1], self.note)

    def label_as_map(self, ax: Axes) -> Axes:
        """Also draw distances true to scale. On the globe, a degree of longitude is shorter than one of latitude."""
        middle_latitude = np.radians(self.low[1] / 2 + self.high[1] / 2)
        ax.set_aspect(1 / max(0.2, np.cos(middle_latitude)) if self.on_globe else "equal")
        return self.label(ax)


def _best_of(model: BaseEstimator) -> Any:
    """A search's best estimator, or else the model itself."""
    return getattr(model, "best_estimator_", model)


def _draw_predictions(ax: Axes, plane: _Plane, y: Data) -> None:
    model = plane.view.model
    predicted = plane.as_picture(model.predict(plane.queries, **plane.arguments))
    target = None if y is None else target_of(y, plane.view.table.rows).take(plane.known)
    if is_classifier(model):
        ax.imshow(_tinted(predicted.ravel(), model.classes_).reshape(*predicted.shape, 3), **plane.placement)
        _draw_classes(ax, plane.sites, target, model.classes_)
    else:
        _draw_values(ax, plane, predicted.astype(np.float64), target)


def _draw_values(ax: Axes, plane: _Plane, values: FloatArray, target: Column | None) -> None:
    measured = np.zeros(0) if target is None else target.numbers()
    mapped = values[np.isfinite(values)]
    # The measured values set the scale, which a model's overshoot in empty corners would otherwise wash out.
    norm = _colour_scale(measured[np.isfinite(measured)] if np.isfinite(measured).any() else mapped, mapped)
    low, high = _ends(norm)
    if isinstance(norm, LogNorm):
        # Matplotlib leaves a value without a logarithm blank, but it belongs below the scale.
        values = np.where(values <= 0, low / 2, values)
    colours = colormaps[style.SEQUENTIAL].with_extremes(under=_BELOW_THE_SCALE, over=_ABOVE_THE_SCALE)
    image = ax.imshow(values, cmap=colours, norm=norm, interpolation="nearest", **plane.placement)
    if len(mapped) and np.ptp(mapped) > 0 and low < high:
        levels = np.asarray(norm.inverse(np.linspace(0, 1, 9)))
        ax.contour(*plane.centres.T, values, levels=np.unique(levels), colors="white", linewidths=0.3)
    xs, ys = plane.sites.T
    if target is None:
        ax.scatter(xs, ys, color=style.INK, **style.dots(len(xs)), zorder=3)
    else:
        ax.scatter(xs, ys, c=measured, cmap=colours, norm=norm, **style.dots(len(xs), style.INK), zorder=3)
    drawn = np.append(mapped, measured)
    is_below, is_above = bool((drawn < low).any()), bool((drawn > high).any())
    extend = {(True, True): "both", (True, False): "min", (False, True): "max"}.get((is_below, is_above), "neither")
    style.colour_bar(ax, image, "prediction" if target is None else target.name, extend=extend)
    if isinstance(norm, LogNorm | SymLogNorm) and image.colorbar is not None:
        image.colorbar.set_ticks(_round_numbers(norm), minor=False)
        image.colorbar.ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
        image.colorbar.ax.yaxis.set_minor_locator(NullLocator())


def _colour_scale(values: FloatArray, mapped: FloatArray) -> Normalize:
    """A scale that spans the values, except a few that lie far from the rest, and any slight overshoot of the map."""
    if not len(values):
        return Normalize(0, 1)
    if not np.ptp(values):
        return Normalize(values[0], values[0])
    places = np.asarray(_scale_spanning(values)(values))
    lower, upper = np.quantile(places, [0.05, 0.95])
    if upper > lower:
        values = values[(places >= lower - (upper - lower)) & (places <= upper + (upper - lower))]
    norm = _scale_spanning(values)
    if len(mapped):
        least, greatest = np.asarray(norm.inverse(np.array([-_MOST_GROWTH, 1 + _MOST_GROWTH])))
        # A negative amount must stand out, however slight.
        if least <= mapped.min() < values.min() and not mapped.min() < 0 <= values.min():
            norm.vmin = mapped.min()
        if values.max() < mapped.max() <= greatest:
            norm.vmax = mapped.max()
    return norm


def _scale_spanning(values: FloatArray) -> Normalize:
    """Skewed amounts get a logarithmic scale. If some are zero, its lowest part is linear."""
    low, high = values.min(), values.max()
    is_wide = low >= 0 and high > _LEAST_RATIO * low and len(np.unique(values)) > 2
    if not (is_wide and stats.skew(values / high) > _LEAST_SKEWNESS):
        return Normalize(low, high)
    if low > 0:
        return LogNorm(low, high)
    return SymLogNorm(float(np.quantile(values[values > 0], 0.25)), vmin=0, vmax=high)


def _ends(norm: Normalize) -> tuple[float, float]:
    assert norm.vmin is not None
    assert norm.vmax is not None
    return norm.vmin, norm.vmax


def _round_numbers(norm: LogNorm | SymLogNorm) -> list[float]:
    """Ticks for a logarithmic scale: 1, 2 and 5 times the powers of ten, or only those powers on a long scale."""
    low, high = _ends(norm)
    if isinstance(norm, SymLogNorm):
        low = norm.linthresh
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
    ticks = np.outer(powers, [1, 2, 5] if len(powers) < 6 else [1]).ravel()
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    return [0.0, *ticks] if isinstance(norm, SymLogNorm) else ticks.tolist()


def _draw_small_dots(ax: Axes, sites: FloatArray) -> None:
    if len(sites) > _MOST_SMALL_DOTS:
        return
    dots = style.dots(len(sites))
    dots |= {"s": dots["s"] / 4, "linewidths": 0}
    ax.scatter(*sites.T, color=style.INK, zorder=3, **dots)


def _draw_classes(ax: Axes, points: FloatArray, target: Column | None, classes: AnyArray) -> None:
    if target is None:
        ax.scatter(*points.T, color=style.INK, **style.dots(len(points)), zorder=2)
    # Without a target no point has a class, but the legend still names the regions' colours.
    labels = np.full(len(points), None) if target is None else target.values
    entries = style.scatter_classes(ax, points, labels, classes)
    if len(classes) <= _MOST_CLASSES_IN_A_LEGEND:
        style.legend(ax, entries, None if target is None else target.name, outside=True)


def _rows_with_a_place(points: FloatArray) -> IntArray:
    return np.flatnonzero(~np.isnan(points).any(axis=1))


def _tinted(labels: AnyArray, classes: AnyArray) -> FloatArray:
    """Each label's pale colour; white for one that is not among the classes."""
    colours = np.ones((len(labels), 3))
    for name, tint in zip(classes, style.class_tints(len(classes)), strict=True):
        colours[labels == name] = tint
    return colours
