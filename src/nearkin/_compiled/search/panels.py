"""Lay rows out for SIMD: in panels of a few rows each, stored column after column."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element, prefetch

# The norms that screens can compute. The Euclidean one is computed without its root.
SQUARES, ABSOLUTES, LARGEST = range(3)
# In integer panels, padding starts from a value beyond every limit.
PADDING_BASE = 2**30
# Manhattan's screen values are summed modulo 2**16. This lifts the least of them above zero.
_LIFT = 2**14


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


@subroutine(inline=True, reorder_sums=True)
def _round_row(
    squares: bool, sign: float, points: AnyArray, first: int, centre: FloatArray, scale: FloatArray, halves: IntArray
) -> tuple[float, float, float]:
    """Round one vector to 16 bits. Returns its size, its error's, and its sum."""
    size = error = total = 0.0
    for j in range(len(centre)):
        exact = (element(points, first + j) - centre[j]) * scale[j]
        rounded = np.rint(exact)
        size += rounded * rounded if squares else abs(rounded)
        error += (exact - rounded) ** 2 if squares else abs(exact - rounded)
        total += rounded
        halves[j] = np.int32(min(32767.0, max(-32767.0, sign * rounded)))
    return size, error, total


@compiled(reorder_sums=True)
def round_queries(
    squares: bool,
    queries: FloatArray,
    centre: FloatArray,
    scale: FloatArray,
    longest: float,
    halves: IntArray,
    measures: FloatArray,
) -> None:
    """Round queries for the integer scan. ``measures`` gets rows of their norms, errors and offsets.

    A query whose norm exceeds ``longest`` gets an infinite one.
    """
    for q in range(len(queries)):
        size, error, total = _round_row(
            squares, -1.0 if squares else 1.0, queries, q * len(centre), centre, scale, halves[q]
        )
        if squares:  # v = |x|²/2 - q.x = (D² - |q|²) / 2
            size, error, offset = math.sqrt(size), math.sqrt(error), size / 2
        else:  # v = lift + sum(max(q, x) - x/2) = lift + (D + sum q) / 2
            offset = -total / 2 - _LIFT
        fits = size <= longest
        measures[0, q] = size + error if fits else math.inf
        measures[1, q], measures[2, q] = (error, offset) if fits else (0.0, 0.0)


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

    A row's base is half its squared length or, without ``squares``, minus half its sum. ``halves`` and ``pairs`` view
    one zeroed row of cells. Returns the largest norm of any row and of any row's error. Euclidean norms come squared.
    """
    count, depth, lanes = cells.shape
    largest = coarsest = 0.0
    for at in range(count * lanes):
        size, error, total = _round_row(squares, 1.0, points, max(rows[at], 0) * len(centre), centre, scale, halves)
        largest, coarsest = max(largest, size), max(coarsest, error)
        base = size // 2 if squares else (_LIFT - total // 2) % 2**16
        bases[at] = min(base, PADDING_BASE) if rows[at] >= 0 else PADDING_BASE
        panel, lane = at // lanes, at % lanes
        for j in range(depth):
            cells[panel, j, lane] = pairs[j] if rows[at] >= 0 else 0
    return largest, coarsest
