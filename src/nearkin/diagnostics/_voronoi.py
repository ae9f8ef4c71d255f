"""Which region does each example own?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nearkin._arrays import Data, FloatArray, IntArray
from nearkin.estimators.base.validation import check_finite
from nearkin.learn.neighbors.voronoi import clipped_cells, polygon_area
from nearkin.tables.columns.table import read_table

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
    table = read_table(X)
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
