"""The approximate search: each query walks the cells from the nearest outwards, and queries share passes over them."""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import SORTED_K, Candidates, offer, settle
from nearkin._compiled.search.codes import CODE_PANEL, CODE_TILE, CodePanels, Tile, estimate, least_lane, round_query
from nearkin._compiled.search.selection import select
from nearkin._compiled.simd import at_most, element, greater, lesser, load, multiply_add, total, trailing_zeros, zeros

# A long cell is estimated this many panels at a time.
PANELS_AT_ONCE = 64
_LIGHTEST = 1 / 6


class Cells(NamedTuple):
    """Cell c has the panels ``starts[c]:starts[c + 1]``, whose lanes hold ``rows``. Row r is in ``homes[r]``."""

    centres: FloatArray
    starts: IntArray
    panels: CodePanels
    rows: IntArray
    homes: IntArray


class Walk(NamedTuple):
    """Query q meets the cells by rising ``remoteness[q]``, and passes ``sizes`` rows in each.

    Its first stretch ends after ``budget`` rows, each of which counts as ``(rise / usual_rise)**3``, up to
    ``heaviest``. The rise is that of the squared distance to the cells, as a share of the first, or of ``floor`` if
    that is more. So a query for which many cells are about as near as the first walks farther.

    The budget then doubles for as long as over ``most_late`` of the ``k`` best rows come from the later half, which
    lies between ``halfway[q]`` and ``reached[q]``. Bit q of a cell's row of ``visitors`` says that q is due there.
    """

    remoteness: FloatArray
    sizes: FloatArray
    budget: float
    usual_rise: float
    heaviest: float
    floor: float
    k: int
    most_late: int
    halfway: FloatArray
    reached: FloatArray
    visitors: IntArray


@subroutine(reorder_sums=True)
def _bound(walk: Walk, q: int, start: float, usual: float, budget: float) -> float:
    """By bisection, about the least remoteness that takes in the budget. It usually lies ``usual`` beyond the start."""
    remoteness, sizes = walk.remoteness[q], walk.sizes
    low, high, step, below, above = start, math.inf, usual, 0.0, math.inf
    for _ in range(200):
        middle = np.float32(low + step if high == math.inf else (low + high) / 2)
        rows = cells = np.float32(0)
        for cell in range(len(sizes)):
            inside = np.float32(remoteness[cell] <= middle)
            rows, cells = rows + inside * sizes[cell], cells + inside
        if rows * min(max(((float(middle) - start) / usual) ** 3, _LIGHTEST), walk.heaviest) >= budget:
            high, above = float(middle), float(cells)
        else:
            low, below, step = float(middle), float(cells), 2 * step
        if above - below <= below / 32 or high - low < usual / 64:
            break
    return high


@subroutine(inline=True)
def _announce(walk: Walk, vectors: FloatArray, q: int, budget: float, everything: float) -> None:
    """Make the query due at the cells of its next stretch."""
    remoteness, low = walk.remoteness, walk.reached[q]
    firsts, squares = zeros(remoteness, CODE_PANEL) + math.inf, zeros(vectors, CODE_PANEL)
    for at in range(0, len(walk.sizes), CODE_PANEL):
        if_empty = (0.5 - load(walk.sizes, at, CODE_PANEL)) * 1e25
        firsts = lesser(greater(load(remoteness, q * len(walk.sizes) + at, CODE_PANEL), if_empty), firsts)
    for j in range(q * vectors.shape[1], (q + 1) * vectors.shape[1], CODE_PANEL):
        squares = multiply_add(load(vectors, j, CODE_PANEL), load(vectors, j, CODE_PANEL), squares)
    start = least_lane(firsts)
    usual = walk.usual_rise * max(start + total(squares), walk.floor)
    walk.halfway[q] = low if low > -math.inf else _bound(walk, q, start, usual, budget / 2)
    high = _bound(walk, q, start, usual, budget) if budget < everything * min(walk.heaviest, 1.0) else math.inf
    walk.reached[q] = high = max(high, low)
    for at in range(0, len(walk.sizes), CODE_PANEL):
        values = load(remoteness, q * len(walk.sizes) + at, CODE_PANEL)
        lanes = at_most(values, high) & ~at_most(values, low)
        while lanes:
            cell = at + trailing_zeros(lanes)
            lanes &= lanes - 1
            walk.visitors[cell, q >> 6] |= np.int64(walk.sizes[cell] > 0) << (q & 63)


@subroutine(inline=True)
def _take_due(visitors: IntArray, queries: IntArray) -> int:
    """Move up to a tile of queries from a cell's bits to a list. Returns how many."""
    count = 0
    for word in range(len(visitors)):
        while visitors[word] and count < CODE_TILE:
            queries[count] = 64 * word + trailing_zeros(visitors[word])
            visitors[word] &= visitors[word] - 1
            count += 1
    return count


@subroutine(inline=True)
def _scan_cell(cells: Cells, cell: int, tile: Tile, count: int, found: Candidates) -> None:
    """Offer the first ``count`` queries of the tile the rows whose estimates are within their limits."""
    estimates = tile.estimates
    for first in range(cells.starts[cell], cells.starts[cell + 1], PANELS_AT_ONCE):
        end = min(first + PANELS_AT_ONCE, cells.starts[cell + 1])
        estimate(cells.panels, first, end, tile)
        for slot in range(count):
            q, start = tile.queries[slot], slot * estimates.shape[1]
            limit = element(found.limits, q)
            for at in range(0, (end - first) * CODE_PANEL, CODE_PANEL):
                lanes = at_most(load(estimates, start + at, CODE_PANEL), limit)
                while lanes:
                    place = at + trailing_zeros(lanes)
                    lanes &= lanes - 1
                    value = element(estimates, start + place)
                    if value <= limit:
                        limit = offer(found, q, value, element(cells.rows, first * CODE_PANEL + place))


@subroutine(inline=True)
def _goes_on(cells: Cells, walk: Walk, q: int, found: Candidates) -> bool:
    settle(found, q)
    if walk.reached[q] == math.inf or found.counts[q] < walk.k:
        return walk.reached[q] < math.inf
    first, late = found.starts[q], 0
    if found.k > SORTED_K:
        select(found.values, found.rows, first, first + found.counts[q], first + walk.k - 1)
    for entry in range(first, first + walk.k):
        late += walk.remoteness[q, cells.homes[found.rows[entry]]] > walk.halfway[q]
    return late > walk.most_late


@compiled()
def walk_cells(cells: Cells, vectors: FloatArray, walk: Walk, going: IntArray, tile: Tile, found: Candidates) -> None:
    """Walk for the queries in ``going``. Each meets its cells in the order of their numbers, whatever its company."""
    budget, count, everything = walk.budget, len(going), 0.0
    for size in walk.sizes:
        everything += size
    for q in going:
        walk.reached[q] = -math.inf
    while count:
        for at in range(count):
            _announce(walk, vectors, going[at], budget, everything)
        for cell in range(len(cells.centres)):
            filled = CODE_TILE
            while filled == CODE_TILE:
                filled = _take_due(walk.visitors[cell], tile.queries)
                for slot in range(filled):
                    round_query(vectors, tile.queries[slot], cells.centres, cell, tile, slot)
                if filled:
                    _scan_cell(cells, cell, tile, filled, found)
        asked, count, budget = count, 0, 2 * budget
        for at in range(asked):
            going[count] = going[at]
            count += _goes_on(cells, walk, going[at], found)
