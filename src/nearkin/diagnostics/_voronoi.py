"""Which region does each example own?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nearkin._arrays import BoolArray, Data, FloatArray, IntArray
from nearkin.base.validation import check_finite
from nearkin.data.table import to_table
from nearkin.search.choice import build_index
from nearkin.search.metric import resolve_metric

_FIRST_CUTS = 10
# In units of the whole figure: well above the rounding of a cut, so that no bisector cuts twice.
_TOLERANCE = 2e-14
_UNCHECKED = -1


class _Corners(NamedTuple):
    """The corners of many polygons, each polygon's in one run and anticlockwise."""

    site: IntArray
    offset: FloatArray  # from the site
    nearest: IntArray  # the site nearest to the corner

    def where(self, keep: BoolArray) -> "_Corners":
        return _Corners(self.site[keep], self.offset[keep], self.nearest[keep])


def clipped_cells(sites: FloatArray, low: FloatArray, high: FloatArray) -> list[FloatArray]:
    """The anticlockwise corners of each distinct site's cell within a box; none where the cell misses the box."""
    centre = low / 2 + high / 2
    unit = 2.0 ** np.frexp(max(np.abs(sites - centre).max(), (high - centre).max()))[1]
    # A power of two scales exactly, and differences are taken before centring, so distinct sites stay distinct.
    points, count = sites / unit, len(sites)
    box = np.array([low, [high[0], low[1]], high, [low[0], high[1]]]) / unit
    corners = _Corners(
        np.repeat(np.arange(count), 4), (box - points[:, None]).reshape(-1, 2), np.full(4 * count, _UNCHECKED)
    )
    euclidean = resolve_metric("euclidean")
    close = build_index(points, euclidean).nearest(points, min(count, _FIRST_CUTS + 1)).rows.reshape(count, -1)
    for rivals in close.T[1:]:
        corners = _cut(corners, _overshoot(corners.offset, points[rivals[corners.site]] - points[corners.site]))

    centred = points - centre / unit
    index = build_index(centred, euclidean)
    finished = [corners.where(np.zeros(len(corners.site), bool))]
    rival = np.empty(count, np.intp)
    while len(corners.site):
        if (fresh := corners.nearest == _UNCHECKED).any():
            corners.nearest[fresh] = index.nearest(centred[corners.site[fresh]] + corners.offset[fresh], 1).rows
        overshoot = _overshoot(corners.offset, points[corners.nearest] - points[corners.site])
        rival[corners.site] = corners.site
        # Written in rising order, so that each polygon is left with the rival that cuts deepest.
        lost = np.flatnonzero(overshoot > 0)
        lost = lost[np.argsort(overshoot[lost], kind="stable")]
        rival[corners.site[lost]] = corners.nearest[lost]
        done = rival[corners.site] == corners.site
        finished.append(corners.where(done))
        corners = corners.where(~done)
        corners = _cut(corners, _overshoot(corners.offset, points[rival[corners.site]] - points[corners.site]))

    site = np.concatenate([part.site for part in finished])
    order = np.argsort(site, kind="stable")
    places = np.clip(sites[site] + np.concatenate([part.offset for part in finished]) * unit, low, high)
    cells = np.split(places[order], np.searchsorted(site[order], np.arange(1, count)))
    return [cell if len(cell) >= 3 else cell[:0] for cell in cells]


def polygon_area(corners: FloatArray) -> float:
    """The area within anticlockwise corners."""
    x, y = (corners - corners[:1]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _overshoot(offsets: FloatArray, rivals: FloatArray) -> FloatArray:
    """How far each corner lies beyond the bisector of its site and a rival, both given as offsets from the site."""
    length = np.hypot(*rivals.T)
    beyond = np.einsum("ij,ij->i", offsets, rivals / np.where(length > 0, length, 1)[:, None]) - length / 2
    return np.where(np.abs(beyond) > _TOLERANCE, beyond, 0.0)


def _cut(corners: _Corners, overshoot: FloatArray) -> _Corners:
    """Sutherland and Hodgman's step: drop the corners beyond the line, and add one where an edge crosses it."""
    site, offset, nearest = corners
    following = np.arange(1, len(site) + 1)
    following[np.flatnonzero(np.diff(site, append=-1))] = np.flatnonzero(np.diff(site, prepend=-1))
    crosses = np.sign(overshoot) * np.sign(overshoot[following]) < 0
    along = overshoot / np.where(crosses, overshoot - overshoot[following], np.inf)
    crossing = offset + along[:, None] * (offset[following] - offset)
    keep = np.column_stack([overshoot <= 0, crosses])
    return _Corners(
        np.column_stack([site, site])[keep],
        np.stack([offset, crossing], axis=1)[keep],
        np.column_stack([nearest, np.full_like(nearest, _UNCHECKED)])[keep],
    )


_MARGIN = 0.05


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
    sizes = np.where(high > low, high - low, (high - low).max() or np.abs(high).max() or 1.0)
    margin = np.maximum(_MARGIN * sizes, np.spacing(np.abs(high)))
    return low - margin, high + margin


def checked_box(box: ArrayLike | None) -> tuple[FloatArray, FloatArray]:
    ends = np.asarray(box, dtype=np.float64).ravel()
    if ends.shape != (4,) or not np.isfinite(ends).all() or not (ends[:2] < ends[2:]).all():
        raise ValueError(f"box must be (x min, y min, x max, y max), each minimum below its maximum; got {box!r}.")
    return ends[:2], ends[2:]
