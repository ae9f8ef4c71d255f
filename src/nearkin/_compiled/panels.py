"""Lay rows out for SIMD: in panels of a few rows each, stored column after column."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.simd import element, prefetch

# The norms that screens can compute. The Euclidean one is computed without its root.
SQUARES, ABSOLUTES, LARGEST = range(3)
# In integer panels, padding starts from a value beyond every limit.
PADDING_BASE = 2**30


@compiled()
def pack_panels(points: AnyArray, rows: IntArray, centre: FloatArray, scale: FloatArray, panels: FloatArray) -> None:
    """Fill ``panels[panel, column, lane]`` with the centred, scaled rows. Row -1 is NaN, which passes no screen."""
    count, width, lanes = panels.shape
    for panel in range(count):
        for lane in range(lanes):
            at = panel * lanes + lane
            first = np.int64(rows[at]) * width
            prefetch(points, np.int64(rows[min(at + 8, len(rows) - 1)]) * width)
            for j in range(width):
                panels[panel, j, lane] = (element(points, first + j) - centre[j]) * scale[j] if first >= 0 else math.nan


@compiled(reorder_sums=True)
def round_panels(
    squares: bool,
    points: AnyArray,
    rows: IntArray,
    centre: FloatArray,
    scale: FloatArray,
    cells: IntArray,
    bases: IntArray,
    halves: IntArray,
    pairs: IntArray,
) -> tuple[float, float]:
    """As ``pack_panels``, but rounded to 16 bits, with two columns in each 32-bit cell.

    A row's base is half its squared length or, without ``squares``, half its sum; its coordinates are then offset by
    2**15. ``halves`` and ``pairs`` view one zeroed row of cells. Returns the largest norm of any row and of any row's
    rounding errors, squared with ``squares``.
    """
    count, depth, lanes = cells.shape
    width, offset = points.shape[1], 0 if squares else 0x8000
    largest = coarsest = 0.0
    for at in range(count * lanes):
        first = np.int64(max(rows[at], 0)) * width
        size = error = base = 0.0
        for j in range(width):
            exact = (element(points, first + j) - centre[j]) * scale[j]
            rounded = np.rint(exact)
            size += rounded * rounded if squares else abs(rounded)
            error += (exact - rounded) ** 2 if squares else abs(exact - rounded)
            base += rounded
            halves[j] = np.int32(min(max(rounded, -32767.0), 32767.0)) ^ offset
        largest, coarsest = max(largest, size), max(coarsest, error)
        bases[at] = min(max(size if squares else base, -1e9), 1e9) // 2 if rows[at] >= 0 else PADDING_BASE
        panel, lane = at // lanes, at % lanes
        for j in range(depth):
            cells[panel, j, lane] = pairs[j] if rows[at] >= 0 else 0
    return largest, coarsest
