"""A scan that abandons a tile as soon as a prefix of the columns rules out all its pairs."""

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.search.candidates import Candidates, settle
from nearkin._compiled.search.panels import SQUARES
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES, add_columns, any_within, offer_tile
from nearkin._compiled.simd import element, load, prefetch


@compiled()
def scan_in_stages(
    stops: IntArray,
    panels: FloatArray,
    bases: FloatArray,
    rows: IntArray,
    windows: IntArray,
    queries: FloatArray,
    limits: FloatArray,
    spill: FloatArray,
    found: Candidates,
) -> None:
    """As ``scan`` for the Euclidean norm, where the sum up to each of the ``stops`` is a lower bound.

    Each group of queries sees only the panels from ``windows[group, 0]`` to ``windows[group, 1]``.
    """
    count, width, _ = panels.shape
    for panel in range(count):
        at = panel * width * PANEL
        for group in range(len(queries)):
            if not element(windows, 2 * group) <= panel < element(windows, 2 * group + 1):
                continue
            if group < element(stops, 0):
                prefetch(panels, at + (width + group) * PANEL)
            start, first = load(bases, panel * PANEL, PANEL), group * TILE_QUERIES
            totals, done, alive = (start, start, start, start, start, start), 0, True
            for stage in range(len(stops)):
                stop, offset = element(stops, stage), first * width + done * TILE_QUERIES
                totals = add_columns(SQUARES, totals, panels, at + done * PANEL, stop - done, queries, offset)
                done, alive = stop, any_within(totals, limits, first)
                if not alive:
                    break
            if alive:
                offer_tile(totals, limits, first, spill, rows, panel, found)
    for q in range(len(found.counts)):
        settle(found, q)
