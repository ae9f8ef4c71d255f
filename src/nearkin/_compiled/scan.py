"""The register-tiled scan: several queries against a panel of rows, compared with their limits while in registers."""

from typing import Any

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.candidates import Candidates, offer, settle
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.pairs import add_halves, add_pair_excess, add_pair_products
from nearkin._compiled.panels import ABSOLUTES, LARGEST, SQUARES
from nearkin._compiled.simd import (
    LANES,
    REGISTERS,
    at_most,
    by_precision,
    element,
    greater,
    load,
    magnitude,
    multiply_add,
    prefetch,
    store,
    trailing_zeros,
    zeros,
)

# Six queries by four registers on AVX-512 and NEON, and by two on AVX2 and SSE, leave room for the operands.
TILE_QUERIES = 6
PANEL = LANES * (4 if REGISTERS >= 32 else 2)


@subroutine(inline=True)
def _pair_step(norm: int, totals: Any, coordinate: int, column: Any) -> Any:
    if norm == SQUARES:
        return add_pair_products(totals, coordinate, column)
    return add_pair_excess(totals, coordinate, column)


@subroutine(inline=True)
def _float_step(norm: int, totals: Any, coordinate: float, column: Any) -> Any:
    if norm == SQUARES:
        return multiply_add(coordinate, column, totals)
    if norm == ABSOLUTES:  # |a - b| = 2 max(a, b) - a - b takes one operation fewer.
        return totals + greater(column, coordinate)
    return greater(totals, magnitude(column - coordinate))


@subroutine(inline=True)
def _pair_finish(norm: int, start: Any, totals: Any) -> Any:
    return totals if norm == SQUARES else add_halves(start, totals)


@subroutine(inline=True)
def _float_finish(norm: int, start: Any, totals: Any) -> Any:
    return start + totals if norm == ABSOLUTES else totals


_step = by_precision(2, floats=_float_step, integers=_pair_step)
_finish = by_precision(2, floats=_float_finish, integers=_pair_finish)


@subroutine(inline=True)
def tile(norm: int, start: Any, panels: FloatArray, at: int, width: int, queries: FloatArray, first: int) -> Any:
    """Screen values of six queries, from a flat offset, against the panel at another."""
    a = b = c = d = e = f = zeros(panels, PANEL) if norm == ABSOLUTES else start
    for j in range(width):
        column, base = load(panels, at + j * PANEL, PANEL), first + j * TILE_QUERIES
        a = _step(norm, a, element(queries, base), column)
        b = _step(norm, b, element(queries, base + 1), column)
        c = _step(norm, c, element(queries, base + 2), column)
        d = _step(norm, d, element(queries, base + 3), column)
        e = _step(norm, e, element(queries, base + 4), column)
        f = _step(norm, f, element(queries, base + 5), column)
    a, b, c = _finish(norm, start, a), _finish(norm, start, b), _finish(norm, start, c)
    return a, b, c, _finish(norm, start, d), _finish(norm, start, e), _finish(norm, start, f)


@subroutine(inline=True)
def spill_hits(totals: Any, limits: FloatArray, q: int, spill: FloatArray) -> int:
    """A bit for each query of a tile that has a row within its limit. If there is any, the tile goes to ``spill``."""
    a, b = at_most(totals[0], element(limits, q)), at_most(totals[1], element(limits, q + 1))
    c, d = at_most(totals[2], element(limits, q + 2)), at_most(totals[3], element(limits, q + 3))
    e, f = at_most(totals[4], element(limits, q + 4)), at_most(totals[5], element(limits, q + 5))
    if not a | b | c | d | e | f:
        return 0
    store(spill, 0, totals[0])
    store(spill, PANEL, totals[1])
    store(spill, 2 * PANEL, totals[2])
    store(spill, 3 * PANEL, totals[3])
    store(spill, 4 * PANEL, totals[4])
    store(spill, 5 * PANEL, totals[5])
    hits = 0
    for i in range(TILE_QUERIES):
        hits |= (at_most(load(spill, i * PANEL, PANEL), element(limits, q + i)) != 0) << i
    return hits


@compiled()
def scan(
    norm: int,
    panels: AnyArray,
    bases: AnyArray,
    rows: IntArray,
    queries: AnyArray,
    limits: AnyArray,
    spill: AnyArray,
    found: Candidates,
) -> None:
    """Offer each query the rows that pass its limit.

    ``queries`` is packed in panels of six. ``limits`` mirrors the candidates' limits in the panels' type, which is float32
    or pairs of integers. Rounding a limit to that type loses no value of the type that is within it.
    """
    count, width, _ = panels.shape
    size = width * PANEL
    # The next panel is fetched a little with each tile.
    share = -(-size // (16 * len(queries))) * 16 if len(queries) > 4 else 0
    for panel in range(count):
        at = panel * size
        for group in range(len(queries)):
            for ahead in range(group * share, min(group * share + share, size), 16):
                prefetch(panels, at + size + ahead)
            start, first = load(bases, panel * PANEL, PANEL), group * TILE_QUERIES
            if norm == SQUARES:
                hits = spill_hits(tile(SQUARES, start, panels, at, width, queries, first * width), limits, first, spill)
            elif norm == ABSOLUTES:
                totals = tile(ABSOLUTES, start, panels, at, width, queries, first * width)
                hits = spill_hits(totals, limits, first, spill)
            else:
                hits = spill_hits(tile(LARGEST, start, panels, at, width, queries, first * width), limits, first, spill)
            while hits:
                i = trailing_zeros(hits)
                hits &= hits - 1
                q = first + i
                lanes, limit = at_most(load(spill, i * PANEL, PANEL), element(limits, q)), element(found.limits, q)
                while lanes:
                    lane = trailing_zeros(lanes)
                    lanes &= lanes - 1
                    value = element(spill, i * PANEL + lane)
                    if value <= limit:
                        limit = offer(found, q, value, element(rows, panel * PANEL + lane))
                limits[q] = min(limit, element(limits, q))
    for q in range(len(found.counts)):
        settle(found, q)


@compiled()
def panel_bases(norm: int, panels: FloatArray, bases: FloatArray) -> None:
    """What each row's screen value starts from: its squared length, or minus half its sum, or zero."""
    count, width, _ = panels.shape
    for panel in range(count):
        totals = load(panels, panel * width * PANEL, PANEL) * 0.0
        for j in range(width if norm != LARGEST else 0):
            column = load(panels, (panel * width + j) * PANEL, PANEL)
            totals += column * column if norm == SQUARES else column * -0.5
        store(bases, panel * PANEL, totals)
