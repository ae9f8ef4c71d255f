"""The scan for rows with missing cells: the mean squared gap over the columns that both rows have."""

import math

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.search.candidates import Candidates, offer, settle
from nearkin._compiled.search.scan import PANEL
from nearkin._compiled.simd import at_most, element, lesser, load, multiply_add, store, trailing_zeros, zeros

# The screen value of a pair with no column in common. It lies beyond all others.
_NO_DISTANCE = 3e38


@compiled()
def scan_incomplete(
    panels: FloatArray, rows: IntArray, queries: FloatArray, spill: FloatArray, found: Candidates
) -> None:
    """Offer each query the rows that pass its limit.

    ``panels[panel, column]`` holds the values, 0 where missing, and then -1 for each cell that is present.
    A query's missing cells are NaN.
    """
    width = queries.shape[1]
    for panel in range(len(panels)):
        for q in range(len(queries)):
            squares = shared = zeros(panels, PANEL)
            for j in range(width):
                coordinate, at = element(queries, q * width + j), (panel * width + j) * 2 * PANEL
                if not math.isnan(coordinate):
                    present = load(panels, at + PANEL, PANEL)
                    gaps = multiply_add(present, coordinate, load(panels, at, PANEL))
                    squares, shared = multiply_add(gaps, gaps, squares), shared - present
            values, limit = lesser(squares / shared, _NO_DISTANCE), element(found.limits, q)
            lanes = at_most(values, limit)
            if lanes:
                store(spill, 0, values)
            while lanes:
                lane = trailing_zeros(lanes)
                lanes &= lanes - 1
                row = element(rows, panel * PANEL + lane)
                if row >= 0 and element(spill, lane) <= limit:
                    limit = offer(found, q, element(spill, lane), row)
    for q in range(len(queries)):
        settle(found, q)
