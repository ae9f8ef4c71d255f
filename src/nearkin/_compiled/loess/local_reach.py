"""Which rows a local fit reaches: the bandwidth at a query, and the candidates that a group of queries shares."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.kernels import GAUSSIAN
from nearkin._compiled.loess.local_solve import ZERO
from nearkin._compiled.search.selection import select
from nearkin._compiled.simd import at_most, count_bits, load, trailing_zeros

# Rows within this share of the bandwidth from its end count as lying on it, so that rounding cannot let them in.
EDGE = 1e-10
# A Gaussian weight under exp(-GAUSSIAN_REACH / 2), or 1e-26, of the nearest row's counts as zero.
GAUSSIAN_REACH = 120.0
# Arrays of squared distances are padded with NaN to whole vectors of this width.
WIDTH = 16


class Window(NamedTuple):
    """How a neighbourhood is chosen and weighed."""

    kernel: int
    size: int  # Rows in the neighbourhood, or 0 for no limit.
    bandwidth: float  # Or 0 for the distance to the last row of the neighbourhood, times the inflation.
    inflation: float


@subroutine(inline=True)
def squared_distances(
    table: FloatArray, count: int, query: FloatArray, stretch: FloatArray, squared: FloatArray
) -> None:
    """From a query to the first ``count`` rows of a feature-major table, with each difference stretched."""
    for i in range(count):
        squared[i] = 0.0
    for feature in range(len(query)):
        column, at, factor = table[feature], query[feature], stretch[feature]
        for i in range(count):
            difference = (column[i] - at) * factor
            squared[i] += difference * difference
    for i in range(count, count + WIDTH):
        squared[i] = np.nan


@subroutine()
def keep_within(squared: FloatArray, count: int, limit: float, places: IntArray, kept: FloatArray) -> int:
    """Copy out the squared distances of at most ``limit``, and their places. Returns how many there are."""
    found = np.uint64(0)
    for i in range(count):
        value = squared[i]
        places[found], kept[found] = i, value
        found += np.uint64(value <= limit)
    return np.int64(found)  # type: ignore[return-value]


@subroutine()
def _smallest(squared: FloatArray, count: int, rank: int, guess: float, keys: FloatArray, items: IntArray) -> float:
    """The ``rank``-th smallest value, counting from 1, or else the largest. A good guess only makes it quicker."""
    # Counting is ten times quicker than partitioning, so first close in on the value by secant steps.
    low, high, below, upto, trial = -1.0, np.inf, 0, count, guess
    for _ in range(8):
        if upto - below <= 16 or not low < trial < high:
            break
        inside = 0
        for i in range(0, count, WIDTH):
            inside += count_bits(at_most(load(squared, i, WIDTH), trial))
        if inside < rank:
            low, below = trial, inside
        else:
            high, upto = trial, inside
        aim = rank + 4.0 if upto - rank > rank - below else max(rank - 4.0, 0.5 * rank)
        if high == np.inf:
            trial = low * min(4.0, (rank + 4.0) / (below + 0.5))
        else:
            trial = max(low, 0.0) + (high - max(low, 0.0)) * (aim - below) / (upto - below)
    found = ZERO
    for _ in range(2):
        for i in range(0, count, WIDTH):
            values = load(squared, i, WIDTH)
            between = at_most(values, high) & ~at_most(values, low)
            while between:
                keys[found] = squared[i + trailing_zeros(between)]
                found, between = found + 1, between & (between - 1)
        if found:
            break
        low, below = -1.0, 0  # There are fewer than ``rank`` values, and the search has passed them all.
    place = min(rank - below, found) - 1
    if place < 0:
        return 0.0
    select(keys, items, ZERO, found, place)
    return keys[place]


@subroutine()
def squared_reach(
    squared: FloatArray, count: int, window: Window, spare: int, guess: float, keys: FloatArray, items: IntArray
) -> float:
    """The squared distance beyond which no row has weight, even if ``spare`` rows are left out.

    Its root changes no faster than the query moves. ``keys`` and ``items`` are scratch space.
    """
    if not window.size and window.kernel != GAUSSIAN:
        return window.bandwidth * window.bandwidth * (1.0 + 2.0 * EDGE)
    last = _smallest(squared, count, max(window.size, 1) + spare, guess, keys, items)
    return last if window.size else last + GAUSSIAN_REACH * window.bandwidth * window.bandwidth


@compiled(allocates=True)
def narrow(
    points: FloatArray, rows: IntArray, queries: FloatArray, group: int, window: Window, spare: int, slack: float
) -> tuple[IntArray, IntArray]:
    """For each ``group`` consecutive queries, those of ``rows`` that one of them may reach, as (starts, rows).

    A query's own distances may differ from the plain ones by a factor of up to ``slack``.
    """
    count, width = len(rows), points.shape[1]
    groups = (len(queries) + group - 1) // group
    table, squared, keys = np.empty((width, count)), np.empty(count + WIDTH), np.empty(count)
    centre, ones = np.empty(width), np.empty(width)
    items, starts, kept = np.empty(count, np.int64), np.empty(groups + 1, np.int64), np.empty(groups * count, np.int64)
    for feature in range(width):
        ones[feature] = 1.0
        for i in range(count):
            table[feature, i] = points[rows[i], feature]
    starts[0], found, reach = 0, 0, 1.0
    for part in range(groups):
        members, radius = queries[part * group : (part + 1) * group], 0.0
        for feature in range(width):
            least, most = _extent(members, feature)
            centre[feature] = 0.5 * (least + most)
            radius += max(most - centre[feature], centre[feature] - least) ** 2
        radius = math.sqrt(radius)
        squared_distances(table, count, centre, ones, squared)
        reach = squared_reach(squared, count, window, spare, reach, keys, items)
        limit = ((slack * (math.sqrt(reach) + radius) + radius) * (1.0 + EDGE)) ** 2
        for i in range(keep_within(squared, count, limit, items, keys)):
            kept[found] = rows[items[i]]
            found += 1
        starts[part + 1] = found
    return starts, kept[:found]


@compiled()
def sort_into_cells(queries: FloatArray, smallest: int, order: IntArray, keys: FloatArray) -> None:
    """Permute ``order`` so that each aligned run of ``smallest * 2**j`` queries lies in a compact cell."""
    count, half = len(order), smallest
    while 2 * half < count:
        half *= 2
    while half >= smallest:
        for low in range(0, count - half, 2 * half):
            high, widest, axis = min(low + 2 * half, count), -1.0, 0
            for feature in range(queries.shape[1]):
                least, most = np.inf, -np.inf
                for i in range(low, high, 1 + half // 32):
                    least, most = min(least, queries[order[i], feature]), max(most, queries[order[i], feature])
                if most - least > widest:
                    widest, axis = most - least, feature
            for i in range(low, high):
                keys[i] = queries[order[i], axis]
            select(keys, order, low, high, low + half)
        half //= 2


@subroutine(inline=True)
def _extent(queries: FloatArray, feature: int) -> tuple[float, float]:
    least, most = np.inf, -np.inf
    for i in range(len(queries)):
        least, most = min(least, queries[i, feature]), max(most, queries[i, feature])
    return least, most
