"""Lay rows out for SIMD: in panels of a few rows each, stored column after column."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import (
    element,
    greater,
    lesser,
    load,
    magnitude,
    multiply_add,
    prefetch,
    rounded,
    store,
    total,
    word,
    zeros,
)

# The norms that screens can compute. The Euclidean one is computed without its root.
SQUARES, ABSOLUTES, LARGEST = range(3)
# In integer panels, padding starts from a value beyond every limit.
PADDING_BASE = 2**30
# Manhattan's screen values are summed modulo 2**16. This lifts the least of them above zero.
_LIFT = 2**14
_ROWS_AHEAD = 8


@compiled()
def pack_panels(points: AnyArray, rows: IntArray, centre: FloatArray, scale: FloatArray, panels: FloatArray) -> None:
    """Fill ``panels[panel, column, lane]`` with the centred, scaled rows. Row -1 is NaN, which passes no screen."""
    count, width, lanes = panels.shape
    for panel in range(count):
        for lane in range(lanes):
            at = panel * lanes + lane
            first = np.int64(rows[at]) * width
            prefetch(points, np.int64(rows[min(at + _ROWS_AHEAD, len(rows) - 1)]) * width)
            for j in range(width):
                panels[panel, j, lane] = (element(points, first + j) - centre[j]) * scale[j] if first >= 0 else math.nan


@subroutine(inline=True)
def _round_row(
    squares: bool, sign: float, points: AnyArray, first: int, centre: FloatArray, scale: FloatArray, halves: IntArray
) -> tuple[float, float, float]:
    """Round one vector to 16 bits. Returns its size, its error's, and its sum."""
    sizes = errors = sums = zeros(0.0, 8)
    for j in range(0, len(centre) - 7, 8):
        exacts = (load(points, first + j, 8) - load(centre, j, 8)) * load(scale, j, 8)
        wholes = rounded(exacts)
        if squares:
            sizes, errors = multiply_add(wholes, wholes, sizes), multiply_add(exacts - wholes, exacts - wholes, errors)
        else:
            sizes, errors, sums = sizes + magnitude(wholes), errors + magnitude(exacts - wholes), sums + wholes
        store(halves, j, lesser(greater(wholes * sign, -32767.0), 32767.0))
    size, error, summed = total(sizes), total(errors), 0.0 if squares else total(sums)
    for j in range(len(centre) & -8, len(centre)):
        exact = (element(points, first + j) - centre[j]) * scale[j]
        whole = np.rint(exact)
        size += whole * whole if squares else abs(whole)
        error += (exact - whole) ** 2 if squares else abs(exact - whole)
        summed += whole
        halves[j] = np.int32(min(32767.0, max(-32767.0, sign * whole)))
    return size, error, summed


@compiled()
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
        size, error, summed = _round_row(
            squares, -1.0 if squares else 1.0, queries, q * len(centre), centre, scale, halves[q]
        )
        if squares:  # v = |x|²/2 - q.x = (D² - |q|²) / 2
            size, error, offset = math.sqrt(size), math.sqrt(error), size / 2
        else:  # v = lift + sum(max(q, x) - x/2) = lift + (D + sum q) / 2
            offset = -summed / 2 - _LIFT
        fits = size <= longest
        measures[0, q] = size + error if fits else math.inf
        measures[1, q], measures[2, q] = (error, offset) if fits else (0.0, 0.0)


@compiled()
def round_panels(
    squares: bool,
    points: AnyArray,
    rows: IntArray,
    centre: FloatArray,
    scale: FloatArray,
    cells: IntArray,
    bases: IntArray,
    halves: IntArray,
) -> tuple[float, float]:
    """As ``pack_panels``, but rounded to 16 bits, with two columns in each 32-bit cell.

    A row's base is half its squared length or, without ``squares``, minus half its sum. ``halves`` is room
    for one row, zeroed. Returns the largest norm of any row and of any row's error. Euclidean norms come squared.
    """
    count, depth, lanes = cells.shape
    largest = coarsest = 0.0
    for at in range(count * lanes):
        ahead = np.int64(rows[min(at + _ROWS_AHEAD, len(rows) - 1)]) * len(centre)
        for j in range(0, min(len(centre), 64), 16):
            prefetch(points, ahead + j)
        size, error, summed = _round_row(squares, 1.0, points, max(rows[at], 0) * len(centre), centre, scale, halves)
        largest, coarsest = max(largest, size), max(coarsest, error)
        base = np.floor(size / 2) if squares else (_LIFT - np.int64(np.floor(summed / 2))) & 0xFFFF
        bases[at] = min(base, PADDING_BASE) if rows[at] >= 0 else PADDING_BASE
        panel, lane, is_row = np.uint32(at) // np.uint32(lanes), np.uint32(at) % np.uint32(lanes), rows[at] >= 0
        for j in range(depth):
            cells[panel, j, lane] = word(halves, 2 * j) if is_row else 0
    return largest, coarsest


@compiled(reorder_sums=True)
def unit_rows(points: AnyArray, vectors: FloatArray, squares: FloatArray) -> None:
    """Write each row over its length, with a zero after it, and the row's squared length."""
    width = points.shape[1]
    for row in range(len(points)):
        square = 0.0
        for j in range(width):
            value = np.float64(element(points, row * width + j))
            square += value * value
        squares[row], vectors[row, width], factor = square, 0.0, 1 / math.sqrt(square)
        for j in range(width):
            vectors[row, j] = element(points, row * width + j) * factor
