"""The register-tiled scan: several queries against a panel of rows, compared with their limits while in registers."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, offer, settle
from nearkin._compiled.search.panels import ABSOLUTES, LARGEST, SQUARES
from nearkin._compiled.simd import (
    LANES,
    REGISTERS,
    Lanes,
    Lowering,
    any_at_most,
    at_most,
    by_precision,
    element,
    greater,
    lane,
    lanewise,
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
# Long sums are taken this many columns at a time. So much of a panel fits the nearest cache.
CHUNK = 4096 // PANEL

# A 32-bit cell can hold two 16-bit integers, which doubles the work per instruction.
_WORD = ir.IntType(32)


def _halves(builder: ir.IRBuilder, cells: ir.Value) -> ir.Value:
    return builder.bitcast(cells, ir.VectorType(ir.IntType(16), 2 * cells.type.count))


def _repeated(cells: ir.Value, value: int) -> ir.Value:
    return ir.Constant(cells.type, [value] * cells.type.count)


@intrinsic
def add_pair_products(_: object, totals: types.Type, a: types.Type, b: types.Type) -> Lowering:
    """Add the products of the signed halves to each cell. LLVM turns this into ``pmaddwd`` or ``vpdpwssd``."""

    def emit(builder: ir.IRBuilder, totals: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        count = totals.type.count
        wide = ir.VectorType(_WORD, 2 * count)
        products = builder.mul(builder.sext(_halves(builder, a), wide), builder.sext(_halves(builder, b), wide))
        masks = (ir.Constant(totals.type, list(range(first, 2 * count, 2))) for first in (0, 1))
        return builder.add(totals, builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks)))

    return lanewise(emit, totals, a, b)


@intrinsic
def add_pair_maxima(_: object, totals: types.Type, a: types.Type, b: types.Type) -> Lowering:
    """Add the larger of the signed halves to each half, modulo 2**16."""

    def emit(builder: ir.IRBuilder, totals: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        a, b = _halves(builder, a), _halves(builder, b)
        larger = builder.select(builder.icmp_signed(">", a, b), a, b)
        return builder.bitcast(builder.add(_halves(builder, totals), larger), totals.type)

    return lanewise(emit, totals, a, b)


@intrinsic
def add_halves(_: object, totals: types.Type, cells: types.Type) -> Lowering:
    """Add both halves of each cell to the low half of ``totals``, modulo 2**16. Its high half stays."""

    def emit(builder: ir.IRBuilder, totals: ir.Value, cells: ir.Value) -> ir.Value:
        summed = builder.add(totals, builder.add(cells, builder.lshr(cells, _repeated(cells, 16))))
        low, high = builder.and_(summed, _repeated(cells, 0xFFFF)), builder.and_(totals, _repeated(cells, -0x10000))
        return builder.or_(low, high)

    return lanewise(emit, totals, cells)


@subroutine(inline=True)
def _pair_step(norm: int, totals: Lanes, coordinate: int, column: Lanes) -> Lanes:
    if norm == SQUARES:
        return add_pair_products(totals, coordinate, column)
    return add_pair_maxima(totals, coordinate, column)


@subroutine(inline=True)
def float_step(norm: int, totals: Lanes, coordinate: float, column: Lanes) -> Lanes:
    if norm == SQUARES:
        return multiply_add(coordinate, column, totals)
    if norm == ABSOLUTES:  # |a - b| = 2 max(a, b) - a - b takes one operation fewer.
        return totals + greater(column, coordinate)
    return greater(totals, magnitude(column - coordinate))


@subroutine(inline=True)
def _pair_finish(norm: int, start: Lanes, totals: Lanes) -> Lanes:
    return totals if norm == SQUARES else add_halves(start, totals)


@subroutine(inline=True)
def _float_finish(norm: int, start: Lanes, totals: Lanes) -> Lanes:
    return start + totals if norm == ABSOLUTES else totals


_step = by_precision(2, floats=float_step, integers=_pair_step)
_finish = by_precision(2, floats=_float_finish, integers=_pair_finish)


@subroutine(inline=True)
def add_columns(
    norm: int, totals: Lanes, panels: AnyArray, at: int, count: int, queries: AnyArray, first: int
) -> Lanes:
    """Add some columns to the totals of six queries against a panel, each read from a flat offset."""
    a, b, c, d, e, f = totals
    for j in range(count):
        column, base = load(panels, at + j * PANEL, PANEL), first + j * TILE_QUERIES
        a = _step(norm, a, element(queries, base), column)
        b = _step(norm, b, element(queries, base + 1), column)
        c = _step(norm, c, element(queries, base + 2), column)
        d = _step(norm, d, element(queries, base + 3), column)
        e = _step(norm, e, element(queries, base + 4), column)
        f = _step(norm, f, element(queries, base + 5), column)
    return a, b, c, d, e, f


@subroutine(inline=True)
def any_within(totals: Lanes, limits: AnyArray, q: int) -> bool:
    """Whether any pair of a tile is within its query's limit."""
    a, b = any_at_most(totals[0], element(limits, q)), any_at_most(totals[1], element(limits, q + 1))
    c, d = any_at_most(totals[2], element(limits, q + 2)), any_at_most(totals[3], element(limits, q + 3))
    e, f = any_at_most(totals[4], element(limits, q + 4)), any_at_most(totals[5], element(limits, q + 5))
    return (a | b | c | d | e | f) != 0


@subroutine(inline=True)
def offer_tile(
    totals: Lanes, limits: AnyArray, first: int, spill: AnyArray, rows: IntArray, panel: int, found: Candidates
) -> None:
    """Offer the pairs of a tile that are within their limits, and bring the limits up to date."""
    store(spill, 0, totals[0])
    store(spill, PANEL, totals[1])
    store(spill, 2 * PANEL, totals[2])
    store(spill, 3 * PANEL, totals[3])
    store(spill, 4 * PANEL, totals[4])
    store(spill, 5 * PANEL, totals[5])
    offer_spilled(spill, limits, first, rows, panel, found)


@subroutine(inline=True)
def offer_spilled(spill: AnyArray, limits: AnyArray, first: int, rows: IntArray, panel: int, found: Candidates) -> None:
    hits = 0
    for i in range(TILE_QUERIES):
        hits |= (any_at_most(load(spill, i * PANEL, PANEL), element(limits, first + i)) != 0) << i
    while hits:
        i = trailing_zeros(hits)
        hits &= hits - 1
        q = first + i
        lanes, limit = at_most(load(spill, i * PANEL, PANEL), element(limits, q)), element(found.limits, q)
        while lanes:
            at = trailing_zeros(lanes)
            lanes &= lanes - 1
            value = element(spill, i * PANEL + at)
            if value <= limit:
                limit = offer(found, q, value, element(rows, panel * PANEL + at))
        limits[q] = min(limit, element(limits, q))


@subroutine(inline=True)
def _scan_panel(
    norm: int, panel: int, panels: AnyArray, bases: AnyArray, queries: AnyArray, group: int, limits: AnyArray
) -> tuple[int, Lanes]:
    """Go through the groups of queries from ``group`` until one has a hit. Returns that group and its totals."""
    width = panels.shape[1]
    at, start = panel * width * PANEL, load(bases, panel * PANEL, PANEL)
    a = zeros(panels, PANEL) if norm == ABSOLUTES else start
    fresh = totals = a, a, a, a, a, a
    while group < len(queries):
        if group < width:  # The next panel is fetched a column with each tile.
            prefetch(panels, at + (width + group) * PANEL)
        a, b, c, d, e, f = add_columns(norm, fresh, panels, at, width, queries, group * TILE_QUERIES * width)
        a, b, c = _finish(norm, start, a), _finish(norm, start, b), _finish(norm, start, c)
        totals = a, b, c, _finish(norm, start, d), _finish(norm, start, e), _finish(norm, start, f)
        if any_within(totals, limits, group * TILE_QUERIES):
            break
        group += 1
    return group, totals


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

    ``queries`` is packed in panels of six. ``limits`` mirrors the candidates' limits in the panels' type: float32,
    or pairs of integers. Rounding a limit to that type loses no value of the type that is within it.
    """
    for panel in range(len(panels)):
        group = 0
        while group < len(queries):
            if norm == SQUARES:
                group, totals = _scan_panel(SQUARES, panel, panels, bases, queries, group, limits)
            elif norm == ABSOLUTES:
                group, totals = _scan_panel(ABSOLUTES, panel, panels, bases, queries, group, limits)
            else:
                group, totals = _scan_panel(LARGEST, panel, panels, bases, queries, group, limits)
            if group < len(queries):
                offer_tile(totals, limits, group * TILE_QUERIES, spill, rows, panel, found)
            group += 1
    for q in range(len(found.counts)):
        settle(found, q)


@compiled()
def panel_bases(norm: int, panels: FloatArray, bases: FloatArray) -> float:
    """What each row's screen value starts from: its squared length, or minus half its sum, or zero.

    Returns the largest squared length or, under the other norms, the largest coordinate.
    """
    count, width, _ = panels.shape
    largest = zeros(panels, PANEL)
    for panel in range(count):
        totals = load(panels, panel * width * PANEL, PANEL) * 0.0
        for first in range(0, width, CHUNK):
            part = zeros(panels, PANEL)
            for j in range(first, min(first + CHUNK, width)):
                column = load(panels, (panel * width + j) * PANEL, PANEL)
                if norm == SQUARES:
                    part += column * column
                else:
                    part, largest = part + column * -0.5, greater(magnitude(column), largest)
            totals = totals if norm == LARGEST else totals + part
        store(bases, panel * PANEL, totals)
        largest = greater(totals, largest) if norm == SQUARES else largest
    result = 0.0
    for at in range(PANEL):
        result = max(result, lane(largest, at))
    return result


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
