"""Voronoi cells in the plane, by cutting a box with bisectors.

A convex polygon that contains a site's cell is that cell once no other site is nearer to any of its corners. So each
polygon is cut until a nearest-neighbour search clears all of its corners. No triangulation is built, which is why
collinear and cocircular sites need no special case.
"""

from typing import NamedTuple

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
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
