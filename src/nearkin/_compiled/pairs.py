"""Arithmetic on vectors of 32-bit cells that each hold two 16-bit integers, which doubles the work per instruction."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nearkin._compiled.simd import lanewise

_WORD = ir.IntType(32)


def _halves(builder: Any, cells: Any) -> Any:
    return builder.bitcast(cells, ir.VectorType(ir.IntType(16), 2 * cells.type.count))


def _repeated(cells: Any, value: int) -> Any:
    return ir.Constant(cells.type, [value] * cells.type.count)


@intrinsic
def add_pair_products(_: Any, totals: Any, a: Any, b: Any) -> Any:
    """Add the products of the signed halves to each cell. LLVM turns this into ``pmaddwd`` or ``vpdpwssd``."""

    def emit(builder: Any, totals: Any, a: Any, b: Any) -> Any:
        count = totals.type.count
        wide = ir.VectorType(_WORD, 2 * count)
        products = builder.mul(builder.sext(_halves(builder, a), wide), builder.sext(_halves(builder, b), wide))
        masks = (ir.Constant(totals.type, list(range(first, 2 * count, 2))) for first in (0, 1))
        return builder.add(totals, builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks)))

    return lanewise(emit, totals, a, b)


@intrinsic
def add_pair_excess(_: Any, totals: Any, a: Any, b: Any) -> Any:
    """Add ``max(a - b, 0)`` to each unsigned half. No half may reach 2**16."""

    def emit(builder: Any, totals: Any, a: Any, b: Any) -> Any:
        a, b = _halves(builder, a), _halves(builder, b)
        kind, name = ir.FunctionType(a.type, [a.type] * 2), f"llvm.usub.sat.v{a.type.count}i16"
        excess = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [a, b])
        return builder.add(totals, builder.bitcast(excess, totals.type))

    return lanewise(emit, totals, a, b)


@intrinsic
def add_halves(_: Any, totals: Any, cells: Any) -> Any:
    """Add both unsigned halves of each cell to ``totals``."""

    def emit(builder: Any, totals: Any, cells: Any) -> Any:
        low, high = builder.and_(cells, _repeated(cells, 0xFFFF)), builder.lshr(cells, _repeated(cells, 16))
        return builder.add(totals, builder.add(low, high))

    return lanewise(emit, totals, cells)
