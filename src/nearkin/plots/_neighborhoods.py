"""Pictures of one query and the rows that answer it: its k nearest neighbours, or its local fit."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from nearkin._arrays import Data, FloatArray
from nearkin.base.conversion import DAY
from nearkin.data.inference import holds_classes
from nearkin.data.table import read_column
from nearkin.loess.regressor import LoessRegressor
from nearkin.neighbors.nearest import NearestNeighbors
from nearkin.plots import _style as style
from nearkin.plots._fits import smooth
from nearkin.plots._slice import drawn_values, is_date, slice_of, target_of

_NAMED_DISTANCES = {1: "Manhattan", 2: "Euclidean", np.inf: "Chebyshev"}
# The kernel is drawn along the bottom of the axes, in this share of their height.
_KERNEL_HEIGHT = 0.16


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
    view = slice_of(None, X, None, 2)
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
        dots = ax.scatter(*points.T, c=target.numbers(), cmap=style.SEQUENTIAL, **style.dots(len(points)))
        style.colour_bar(ax, dots, target.name)
    rings = ax.scatter(*points[rows[0]].T, s=130, facecolors="none", edgecolors=style.INK, linewidths=1, zorder=3)
    star = ax.scatter(*centre, s=130, marker="*", color=style.RED, zorder=4)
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
    view = slice_of(model, X, None, 1)
    at = drawn_values(read_column("query", np.array([query])))
    queries = view.queries(at[:, None])
    points, targets, weights = model._weighted_neighbors(queries)
    if not len(weights):
        raise ValueError(f"No row is in reach of {query}. Widen the bandwidth.")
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
