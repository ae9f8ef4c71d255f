"""Arithmetic on vectors of 32-bit cells that each hold two 16-bit integers, which doubles the work per instruction."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nearkin._compiled.simd import Lowering, lanewise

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
