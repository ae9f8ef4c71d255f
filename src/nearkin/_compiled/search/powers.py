"""The scan for any Minkowski p, with each power taken in SIMD as 2^(p log2 gap)."""

from llvmlite import ir
from numba import types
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
    at_most,
    element,
    greater,
    lane,
    lanewise,
    lesser,
    load,
    magnitude,
    multiply_add,
    trailing_zeros,
)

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
