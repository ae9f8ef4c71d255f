"""Which region does each example own? These are the Voronoi cells, which are the regions of the 1-NN rule.

Each cell starts as the whole box, and is cut along the bisector between its site and one rival site after another.
Unlike Qhull, this copes with sites that lie on a line or very close together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin._arrays import BoolArray, Data, FloatArray, IntArray
from nearkin.base.validation import check_finite
from nearkin.data.table import to_table
from nearkin.diagnostics._problem import euclidean_index

_MARGIN = 0.05
_FIRST_CUTS = 10
# A corner this near to a bisector, as a share of the figure's size, counts as lying on it. That is well above the
# rounding error of a cut, so no bisector cuts a cell twice.
_TOLERANCE = 2e-14
_UNCHECKED = -1


@dataclass(frozen=True, eq=False, repr=False)
class VoronoiCells:
    """The result of :func:`voronoi_cells`. Indexing and iterating give the polygons.

    Attributes
    ----------
    polygons : list of ndarray of shape (corners, 2)
        Each row's cell, anticlockwise. It has no corners if it misses the box, or if an earlier row has the same site.
    areas : ndarray of shape (rows,)
    owners : ndarray of shape (rows,)
        The first row at each row's site, which holds the cell.
    sites : ndarray of shape (rows, 2)
    box : tuple
        (x min, y min, x max, y max).
    """

    polygons: list[FloatArray]
    areas: FloatArray
    owners: IntArray
    sites: FloatArray
    box: tuple[float, ...]

    def __len__(self) -> int:
        return len(self.polygons)

    def __getitem__(self, row: int) -> FloatArray:
        return self.polygons[row]

    def __iter__(self) -> Iterator[FloatArray]:
        return iter(self.polygons)

    def __repr__(self) -> str:
        left, bottom, right, top = self.box
        cells = sum(len(polygon) > 0 for polygon in self)
        return f"{cells:,} Voronoi cells for {len(self):,} rows, tiling [{left:g}, {right:g}] x [{bottom:g}, {top:g}]"


def voronoi_cells(X: Data, box: ArrayLike | None = None) -> VoronoiCells:
    """The part of a box in which each site is the nearest: the regions of the 1-NN rule.

    Parameters
    ----------
    X : array or table of shape (rows, 2)
        The sites, in their own units. They may repeat, lie on a line, or lie outside the box.
    box : (x min, y min, x max, y max) or ((x min, y min), (x max, y max)), optional
        By default, the sites' own with a margin of 5%.

    Examples
    --------
    >>> from nearkin.diagnostics import voronoi_cells
    >>> voronoi_cells([[1, 1], [2, 1], [1, 1]], box=(0, 0, 4, 2)).areas
    array([3., 5., 0.])
    """
    table = to_table(X)
    if len(table.columns) != 2 or not table.rows:
        raise ValueError(f"Voronoi cells need two columns and some rows; got shape {table.rows, len(table.columns)}.")
    sites = np.column_stack([column.numbers() for column in table.columns.values()])
    check_finite(sites, "X", columns=np.array(list(table.columns), object) if table.named else None)
    low, high = box_around(sites) if box is None else checked_box(box)
    distinct, first, site_of_row = np.unique(sites, axis=0, return_index=True, return_inverse=True)
    cells, owners = clipped_cells(distinct, low, high), first[site_of_row]
    polygons = [cells[site] if owners[row] == row else np.empty((0, 2)) for row, site in enumerate(site_of_row)]
    areas = np.array([polygon_area(polygon) for polygon in polygons])
    return VoronoiCells(polygons, areas, owners, sites, (*low.tolist(), *high.tolist()))


def box_around(points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The corners of a box with a margin around the points, which has room even if they lie on a line."""
    low, high = points.min(axis=0), points.max(axis=0)
    size_of_flat_side = (high - low).max() or np.abs(high).max() or 1.0
    sizes = np.where(high > low, high - low, size_of_flat_side)
    margin = np.maximum(_MARGIN * sizes, np.spacing(np.abs(high)))
    return low - margin, high + margin


def checked_box(box: ArrayLike | None) -> tuple[FloatArray, FloatArray]:
    ends = np.asarray(box, dtype=np.float64).ravel()
    if ends.shape != (4,) or not np.isfinite(ends).all() or not (ends[:2] < ends[2:]).all():
        raise ValueError(f"box must be (x min, y min, x max, y max), each minimum below its maximum; got {box!r}.")
    return ends[:2], ends[2:]


class _Corners(NamedTuple):
    """The corners of many polygons. Those of one polygon follow one another, anticlockwise."""

    # The site whose polygon the corner belongs to.
    site: IntArray
    # The corner's position, measured from that site.
    offset: FloatArray
    # The site that is nearest to the corner, or _UNCHECKED.
    nearest: IntArray

    def where(self, keep: BoolArray) -> "_Corners":
        return _Corners(self.site[keep], self.offset[keep], self.nearest[keep])


def clipped_cells(sites: FloatArray, low: FloatArray, high: FloatArray) -> list[FloatArray]:
    """The anticlockwise corners of each distinct site's cell within a box. A cell that misses the box has none."""
    centre, count = low / 2 + high / 2, len(sites)
    extent = max(np.abs(sites - centre).max(), (high - centre).max())
    # Dividing by a power of two is exact, and the points are not centred, so distinct sites stay distinct.
    unit = 2.0 ** np.frexp(extent)[1]
    points = sites / unit
    box = np.array([low, [high[0], low[1]], high, [low[0], high[1]]]) / unit
    offsets = (box - points[:, None]).reshape(-1, 2)
    corners = _Corners(np.repeat(np.arange(count), 4), offsets, np.full(4 * count, _UNCHECKED))

    # A site's nearest few rivals leave little of its cell to cut.
    _, neighbors = euclidean_index(points).nearest(points, min(count, _FIRST_CUTS + 1)).as_matrices()
    for rivals in neighbors.T[1:]:
        corners = _cut(corners, _overshoot(corners, points, rivals[corners.site]))
    corners = _cut_until_exact(corners, points, points - centre / unit)

    order = np.argsort(corners.site, kind="stable")
    places = np.clip(sites[corners.site] + corners.offset * unit, low, high)
    cells = np.split(places[order], np.searchsorted(corners.site[order], np.arange(1, count)))
    return [cell if len(cell) >= 3 else cell[:0] for cell in cells]


def _cut_until_exact(corners: _Corners, points: FloatArray, centred: FloatArray) -> _Corners:
    """Go on cutting each polygon until no other site is nearer to any of its corners than its own site is."""
    index = euclidean_index(centred)
    finished = [corners.where(np.zeros(len(corners.site), bool))]  # This empty part serves if no corner is left.
    while len(corners.site):
        is_new = corners.nearest == _UNCHECKED
        if is_new.any():
            corners.nearest[is_new] = index.nearest(centred[corners.site[is_new]] + corners.offset[is_new], 1).rows
        overshoot = _overshoot(corners, points, corners.nearest)
        beyond = np.flatnonzero(overshoot > 0)
        # The rivals are written in rising order of their cuts, so each site is left with the one that cuts deepest.
        beyond = beyond[np.argsort(overshoot[beyond], kind="stable")]
        rivals = np.arange(len(points))  # A site that no other cuts stays its own rival.
        rivals[corners.site[beyond]] = corners.nearest[beyond]
        is_done = rivals[corners.site] == corners.site
        finished.append(corners.where(is_done))
        corners = corners.where(~is_done)
        corners = _cut(corners, _overshoot(corners, points, rivals[corners.site]))
    return _Corners(*(np.concatenate(field) for field in zip(*finished, strict=True)))


def polygon_area(corners: FloatArray) -> float:
    """The area within anticlockwise corners."""
    x, y = (corners - corners[:1]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _overshoot(corners: _Corners, points: FloatArray, rivals: IntArray) -> FloatArray:
    """How far each corner lies beyond the bisector between its own site and a rival site."""
    towards = points[rivals] - points[corners.site]
    length = np.hypot(*towards.T)
    direction = towards / np.where(length > 0, length, 1)[:, None]
    beyond = np.einsum("ij,ij->i", corners.offset, direction) - length / 2
    return np.where(np.abs(beyond) > _TOLERANCE, beyond, 0.0)


def _cut(corners: _Corners, overshoot: FloatArray) -> _Corners:
    """Sutherland and Hodgman's step: drop the corners beyond the line, and add one where an edge crosses it."""
    site, offset, nearest = corners
    # Each corner is followed by the next, except that a polygon's last corner is followed by its first.
    following = np.arange(1, len(site) + 1)
    firsts = np.flatnonzero(np.diff(site, prepend=-1))
    lasts = np.flatnonzero(np.diff(site, append=-1))
    following[lasts] = firsts
    crosses = np.sign(overshoot) * np.sign(overshoot[following]) < 0
    share_of_edge = np.divide(overshoot, overshoot - overshoot[following], out=np.zeros(len(site)), where=crosses)
    crossing = offset + share_of_edge[:, None] * (offset[following] - offset)
    # Each corner has two slots, for itself and for the crossing after it, so the kept ones stay in order.
    keep = np.column_stack([overshoot <= 0, crosses])
    return _Corners(
        np.column_stack([site, site])[keep],
        np.stack([offset, crossing], axis=1)[keep],
        np.column_stack([nearest, np.full_like(nearest, _UNCHECKED)])[keep],
    )
