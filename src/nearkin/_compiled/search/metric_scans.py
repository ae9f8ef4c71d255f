"""The scans for metrics that are no norm: counts of bits, gaps over missing cells, and any Minkowski power."""

import math

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy import exp2, log2
from numpy.polynomial import Chebyshev, Polynomial

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.candidates import Candidates, offer, settle
from nearkin._compiled.search.scan import PANEL
from nearkin._compiled.simd import (
    Lanes,
    Lowering,
    Operands,
    at_most,
    element,
    greater,
    lane,
    lanewise,
    lesser,
    load,
    magnitude,
    multiply_add,
    store,
    trailing_zeros,
    zeros,
)

# Yes/no vectors are screened by counting bits.

BIT_PANEL = 16
_CACHED_WORDS = 2048


@intrinsic
def _add_differing_bits(_: object, totals: types.Type, a: types.Type, b: types.Type) -> Lowering:
    def emit(builder: ir.IRBuilder, totals: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        kind = ir.FunctionType(a.type, [a.type])
        count = cgutils.get_or_insert_function(builder.module, kind, f"llvm.ctpop.v{a.type.count}i64")
        return builder.add(totals, builder.call(count, [builder.xor(a, b)]))

    return lanewise(emit, totals, a, b)


@intrinsic
def _as_floats(_: object, counts: types.Type, like: types.Type) -> Lowering:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        return builder.sitofp(builder.trunc(values[0], ir.VectorType(ir.IntType(32), BIT_PANEL)), values[1].type)

    return like(counts, like), generate


@compiled()
def scan_bits(
    jaccard: bool,
    panels: IntArray,
    sizes: FloatArray,
    first_row: int,
    queries: IntArray,
    query_sizes: IntArray,
    found: Candidates,
) -> None:
    """Offer rows by their number of differing bits or, for Jaccard, by its ratio to the size of the union.

    ``panels[panel, word, lane]`` holds the bits. ``sizes`` counts each row's set bits, and is NaN for padding.
    """
    count, width, _ = panels.shape
    step = max(1, _CACHED_WORDS // (width * BIT_PANEL))
    for first in range(0, count, step):
        for q in range(len(queries)):
            limit = found.limits[q]
            for panel in range(first, min(first + step, count)):
                counts, own = zeros(panels, BIT_PANEL), load(sizes, panel * BIT_PANEL, BIT_PANEL)
                for j in range(width):
                    words = load(panels, (panel * width + j) * BIT_PANEL, BIT_PANEL)
                    counts = _add_differing_bits(counts, words, element(queries, q * width + j))
                values = _as_floats(counts, own) + own * 0.0
                if jaccard:
                    values = 2.0 * values / greater(1.0, own + element(query_sizes, q) + values)
                lanes = at_most(values, limit)
                while lanes:
                    at = trailing_zeros(lanes)
                    limit = offer(found, q, lane(values, at), first_row + panel * BIT_PANEL + at)
                    lanes &= (lanes - 1) & at_most(values, limit)
    for q in range(len(queries)):
        settle(found, q)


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


# A power is within a relative (1 + p) * POWER_ERROR of the truth, unless its exponent is clamped to this range.
POWER_ERROR = 1e-4
LEAST_EXPONENT, GREATEST_EXPONENT = -126.0, 106.0

_LOG2 = tuple(Chebyshev.interpolate(lambda t: log2(1 + t), 5, (0, 1)).convert(kind=Polynomial).coef)
_EXP2 = tuple(Chebyshev.interpolate(exp2, 4, (0, 1)).convert(kind=Polynomial).coef)
_FRACTION_BITS = 23


def _integers(like: ir.Value, value: int) -> ir.Value:
    return ir.Constant(ir.VectorType(ir.IntType(32), like.type.count), [value] * like.type.count)


@intrinsic
def _biased_exponent(_: object, values: types.Type) -> Lowering:
    """127 + floor(log2), for positive floats."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        shift = _integers(x, _FRACTION_BITS)
        return builder.sitofp(builder.lshr(builder.bitcast(x, shift.type), shift), x.type)

    return lanewise(emit, values)


@intrinsic
def _significand(_: object, values: types.Type) -> Lowering:
    """The same digits, between 1 and 2."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        digits, one = _integers(x, (1 << _FRACTION_BITS) - 1), _integers(x, 127 << _FRACTION_BITS)
        return builder.bitcast(builder.or_(builder.and_(builder.bitcast(x, one.type), digits), one), x.type)

    return lanewise(emit, values)


@intrinsic
def _truncated(_: object, values: types.Type) -> Lowering:
    return lanewise(lambda builder, x: builder.sitofp(builder.fptosi(x, _integers(x, 0).type), x.type), values)


@intrinsic
def _from_biased_exponent(_: object, values: types.Type) -> Lowering:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        shift = _integers(x, _FRACTION_BITS)
        return builder.bitcast(builder.shl(builder.fptosi(x, shift.type), shift), x.type)

    return lanewise(emit, values)


@subroutine(inline=True)
def _power(gaps: Lanes, p: float, shift: float) -> Lanes:
    """``(gaps / 2**shift) ** p``"""
    t = _significand(gaps) - 1.0
    high = multiply_add(multiply_add(multiply_add(t, _LOG2[5], _LOG2[4]), t, _LOG2[3]), t, _LOG2[2])
    logs = multiply_add(multiply_add(high, t, _LOG2[1]), t, _LOG2[0]) + (_biased_exponent(gaps) - (127 + shift))
    biased = lesser(greater(multiply_add(logs, p, 127.0), 127 + LEAST_EXPONENT), 127 + GREATEST_EXPONENT)
    t = biased - _truncated(biased)
    high = multiply_add(multiply_add(t, _EXP2[4], _EXP2[3]), t, _EXP2[2])
    return multiply_add(multiply_add(high, t, _EXP2[1]), t, _EXP2[0]) * _from_biased_exponent(biased)


@compiled()
def scan_powers(
    p: float, shift: int, panels: FloatArray, bases: FloatArray, rows: IntArray, queries: FloatArray, found: Candidates
) -> None:
    """Offer each query the rows whose sum of powers passes its limit. ``bases`` is zero, or NaN for padding."""
    count, width, _ = panels.shape
    for panel in range(count):
        for q in range(len(queries)):
            totals, limit = load(bases, panel * PANEL, PANEL), element(found.limits, q)
            for j in range(width):
                gaps = load(panels, (panel * width + j) * PANEL, PANEL) - element(queries, q * width + j)
                totals += _power(magnitude(gaps), p, shift)
            lanes = at_most(totals, limit)
            while lanes:
                at = trailing_zeros(lanes)
                limit = offer(found, q, lane(totals, at), element(rows, panel * PANEL + at))
                lanes &= (lanes - 1) & at_most(totals, limit)
    for q in range(len(queries)):
        settle(found, q)
