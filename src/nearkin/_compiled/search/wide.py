"""The float32 scan for thousands of columns. Summing them a chunk at a time keeps the rounding small."""

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, settle
from nearkin._compiled.search.panels import ABSOLUTES, SQUARES
from nearkin._compiled.search.scan import CHUNK, PANEL, TILE_QUERIES, float_step, offer_spilled
from nearkin._compiled.simd import element, load, prefetch, store, zeros


@subroutine(inline=True)
def _add_chunk(
    norm: int, panels: FloatArray, panel: int, first: int, queries: FloatArray, q: int, sums: FloatArray
) -> None:
    """Add the columns from ``first`` to the sums of the six queries from ``q``. The last query pads a short tile."""
    width, last = queries.shape[1], len(queries) - 1
    a = b = c = d = e = f = zeros(panels, PANEL)
    for j in range(first, min(first + CHUNK, width)):
        # The CPU cannot foresee so many streams. Each step fetches a line of the next chunk: of a query, and the panel.
        step = j - first
        prefetch(queries, (q + (step & 7)) * width + first + CHUNK + (step >> 3) * 16)
        prefetch(panels, (panel * width + first + CHUNK) * PANEL + ((q // TILE_QUERIES * CHUNK + step) & 255) * 16)
        column = load(panels, (panel * width + j) * PANEL, PANEL)
        a = float_step(norm, a, element(queries, q * width + j), column)
        b = float_step(norm, b, element(queries, min(q + 1, last) * width + j), column)
        c = float_step(norm, c, element(queries, min(q + 2, last) * width + j), column)
        d = float_step(norm, d, element(queries, min(q + 3, last) * width + j), column)
        e = float_step(norm, e, element(queries, min(q + 4, last) * width + j), column)
        f = float_step(norm, f, element(queries, min(q + 5, last) * width + j), column)
    for i, part in enumerate((a, b, c, d, e, f)):
        store(sums, (q + i) * PANEL, load(sums, (q + i) * PANEL, PANEL) + part)


@compiled()
def scan_wide(
    norm: int,
    panels: FloatArray,
    bases: FloatArray,
    rows: IntArray,
    queries: FloatArray,
    limits: FloatArray,
    sums: FloatArray,
    found: Candidates,
) -> None:
    """As ``scan``, for the two norms that sum. ``queries`` has a row for each, and ``sums`` one for each tile."""
    for panel in range(len(panels)):
        for q in range(len(limits)):
            store(sums, q * PANEL, load(bases, panel * PANEL, PANEL))
        for first in range(0, panels.shape[1], CHUNK):
            for q in range(0, len(queries), TILE_QUERIES):
                if norm == SQUARES:
                    _add_chunk(SQUARES, panels, panel, first, queries, q, sums)
                else:
                    _add_chunk(ABSOLUTES, panels, panel, first, queries, q, sums)
        for group in range(len(sums)):
            offer_spilled(sums[group], limits, group * TILE_QUERIES, rows, panel, found)
    for q in range(len(queries)):
        settle(found, q)
