"""Manhattan's scan on 8-bit integers, of which one x86 instruction sums the gaps of eight at a time.

A cell is 64 bits: eight columns of one row. A panel holds its odd rows, and then its even ones. Each half gives sums of
64 bits, and the first are shifted up, so that the two interleave as the 32-bit lanes of the other integer scans.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.cpus import current_target
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, settle
from nearkin._compiled.search.panels import PADDING_BASE
from nearkin._compiled.search.scan import PANEL, TILE_QUERIES, any_within, offer_tile
from nearkin._compiled.simd import Lanes, Lowering, Operands, element, load, prefetch, zeros

_FEATURES = current_target().features.split(",")
HAS_BYTE_GAPS = "+avx2" in _FEATURES
_INSTRUCTION, _CELLS = ("avx512.psad.bw.512", 8) if "+avx512bw" in _FEATURES and PANEL > 8 else ("avx2.psad.bw", 4)
_WORD, _CELL = ir.IntType(32), ir.IntType(64)


def _lanes(builder: ir.IRBuilder, vector: ir.Value, other: ir.Value, positions: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(vector, other, ir.Constant(ir.VectorType(_WORD, len(positions)), list(positions)))


@intrinsic
def _add_gaps(_: object, totals: types.Type, query: types.Type, column: types.Type) -> Lowering:
    """Add to each cell of the totals the absolute differences between the bytes of the query's cell and the row's."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        cells, octets = ir.VectorType(_CELL, _CELLS), ir.VectorType(ir.IntType(8), 8 * _CELLS)
        kind = ir.FunctionType(cells, [octets, octets])
        instruction = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{_INSTRUCTION}")
        first = builder.insert_element(ir.Constant(cells, ir.Undefined), values[1], _WORD(0))
        repeated = builder.bitcast(_lanes(builder, first, first, [0] * _CELLS), octets)
        rows = builder.bitcast(values[2], ir.VectorType(_CELL, PANEL // 2))
        registers = (_lanes(builder, rows, rows, range(at, at + _CELLS)) for at in range(0, PANEL // 2, _CELLS))
        sums = [builder.call(instruction, [builder.bitcast(each, octets), repeated]) for each in registers]
        while len(sums) > 1:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [_lanes(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
        return builder.add(values[0], builder.bitcast(sums[0], values[0].type))

    return totals(totals, types.int64, column), generate


@intrinsic
def _to_odd_lanes(_: object, totals: types.Type, start: types.Type) -> Lowering:
    """Move the sums to the high halves of their cells, and add ``start`` to all the lanes."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        cells = ir.VectorType(_CELL, PANEL // 2)
        shifted = builder.shl(builder.bitcast(values[0], cells), ir.Constant(cells, [32] * cells.count))
        return builder.add(builder.bitcast(shifted, values[0].type), values[1])

    return totals(totals, start), generate


@subroutine(inline=True)
def _add_half(totals: Lanes, panels: IntArray, at: int, queries: IntArray, group: int) -> Lanes:
    (a, b, c, d, e, f), depth = totals, queries.shape[1]
    for j in range(depth):
        column, base = load(panels, at + j * PANEL, PANEL), (group * depth + j) * TILE_QUERIES
        a = _add_gaps(a, element(queries, base), column)
        b = _add_gaps(b, element(queries, base + 1), column)
        c = _add_gaps(c, element(queries, base + 2), column)
        d = _add_gaps(d, element(queries, base + 3), column)
        e = _add_gaps(e, element(queries, base + 4), column)
        f = _add_gaps(f, element(queries, base + 5), column)
    return a, b, c, d, e, f


@compiled()
def scan_bytes(
    panels: IntArray,
    bases: IntArray,
    rows: IntArray,
    queries: IntArray,
    limits: IntArray,
    spill: IntArray,
    found: Candidates,
) -> None:
    """As ``scan``. ``panels`` is viewed as 32-bit integers, and ``queries`` as cells."""
    size, none = panels.shape[1] * PANEL, zeros(panels, PANEL)
    for panel in range(len(panels)):
        for group in range(len(queries)):
            prefetch(panels, (panel + 1) * size + min(16 * group, size))
            a, b, c, d, e, f = _add_half((none, none, none, none, none, none), panels, panel * size, queries, group)
            start = load(bases, panel * PANEL, PANEL)
            a, b, c = _to_odd_lanes(a, start), _to_odd_lanes(b, start), _to_odd_lanes(c, start)
            d, e, f = _to_odd_lanes(d, start), _to_odd_lanes(e, start), _to_odd_lanes(f, start)
            totals = _add_half((a, b, c, d, e, f), panels, panel * size + size // 2, queries, group)
            if any_within(totals, limits, group * TILE_QUERIES):
                offer_tile(totals, limits, group * TILE_QUERIES, spill, rows, panel, found)
    for q in range(len(found.counts)):
        settle(found, q)


@compiled()
def widen_ranges(points: AnyArray, lows: AnyArray, highs: AnyArray) -> None:
    """Lower ``lows`` and raise ``highs`` until they hold each column."""
    width = len(lows)
    for row in range(len(points)):
        for j in range(width):
            value = element(points, row * width + j)
            lows[j], highs[j] = value if value < lows[j] else lows[j], value if value > highs[j] else highs[j]


@compiled(reorder_sums=True)
def pack_bytes(
    points: AnyArray,
    rows: IntArray,
    lows: FloatArray,
    scale: FloatArray,
    cells: IntArray,
    bases: IntArray,
    row: IntArray,
) -> None:
    """Round ``(points - lows) * scale``, which must fit, to bytes. A row's base is minus its error, rounded up.

    ``row`` is zeroed space for the cells of one row.
    """
    (count, halves, _), width, octets = cells.shape, len(lows), row.view(np.uint8)
    for at in range(count * PANEL):
        first, error = np.int64(max(rows[at], 0)) * width, 0.0
        for j in range(width):
            exact = (element(points, first + j) - lows[j]) * scale[j]
            rounded = np.rint(exact)
            error += abs(exact - rounded)
            octets[j] = np.int32(rounded)
        bases[at] = -1 - np.int32(error) if rows[at] >= 0 else PADDING_BASE
        for j in range(len(row)):
            cells[at // PANEL, (1 - at % 2) * (halves // 2) + j, at % PANEL // 2] = row[j]
