"""Products of 4-bit codes with 8-bit queries: four times the work per instruction of float32.

The sums must fit 16 bits. They are then exact, and the same on every CPU.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from nearkin._compiled.cpus import current_target
from nearkin._compiled.simd import HAS_PAIR_PRODUCTS, LANES, Lowering, Operands, lanewise

_HAS_QUAD_PRODUCTS = HAS_PAIR_PRODUCTS and "+avx512vnni" in current_target().features.split(",")
# The words that hold the sums of 16 rows. Where one instruction multiplies and adds, each nibble has a sum of its own,
# since the next addition to a sum must wait for the last.
SUM_WORDS = 32 if _HAS_QUAD_PRODUCTS else 16
_WORD = ir.IntType(32)


def _recast(builder: ir.IRBuilder, vector: ir.Value, bits: int) -> ir.Value:
    count = vector.type.count * vector.type.element.width // bits
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bits), count))


def _lanes(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, positions: range) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_WORD, len(positions)), list(positions)))


def _halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    count = vector.type.count
    return [_lanes(builder, vector, vector, half) for half in (range(count // 2), range(count // 2, count))]


def _repeated(vector: ir.Value, value: int) -> ir.Value:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _x86(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}"), operands)


def _byte_products(builder: ir.IRBuilder, codes: ir.Value, amounts: ir.Value) -> ir.Value:
    """For 64 unsigned and 64 signed bytes, the 32 sums of neighbouring products."""
    if HAS_PAIR_PRODUCTS:  # LLVM does not find this instruction by itself, since it saturates.
        operands, sums = [_recast(builder, each, 8) for each in (codes, amounts)], ir.IntType(16)
        if LANES == 16:
            return _x86(builder, "avx512.pmaddubs.w.512", ir.VectorType(sums, 32), *operands)
        pairs = zip(*(_halves(builder, each) for each in operands), strict=True)
        low, high = (_x86(builder, "avx2.pmadd.ub.sw", ir.VectorType(sums, 16), *pair) for pair in pairs)
        return _lanes(builder, low, high, range(32))
    codes, amounts = _recast(builder, codes, 16), _recast(builder, amounts, 16)
    eight = _repeated(codes, 8)
    low = builder.mul(builder.and_(codes, _repeated(codes, 0xFF)), builder.ashr(builder.shl(amounts, eight), eight))
    return builder.add(low, builder.mul(builder.lshr(codes, eight), builder.ashr(amounts, eight)))


@intrinsic
def add_nibble_products(_: object, sums: types.Type, codes: types.Type, low: types.Type, high: types.Type) -> Lowering:
    """For 16 words of codes, add the products of their low nibbles with the four signed bytes of ``low``, and of their
    high nibbles with those of ``high``. Only ``finished_sums`` can read the result."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, codes: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
        mask = _repeated(codes, 0x0F0F0F0F)
        if _HAS_QUAD_PRODUCTS:  # The high nibbles stay where they are, so their sums are 16 times too large.
            nibbles = builder.and_(codes, mask), builder.and_(codes, builder.not_(mask))
            triples = zip(_halves(builder, sums), nibbles, (low, high), strict=True)
            lower, upper = (_x86(builder, "avx512.vpdpbusd.512", codes.type, *each) for each in triples)
            return _lanes(builder, lower, upper, range(32))
        result = _recast(builder, sums, 16)
        for digits, amounts in ((codes, low), (builder.lshr(codes, _repeated(codes, 4)), high)):
            result = builder.add(result, _byte_products(builder, builder.and_(digits, mask), amounts))
        return _recast(builder, result, 32)

    signature, spread = lanewise(lambda _, *operands: operands, codes, low, high)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Operands) -> ir.Value:
        return emit(builder, values[0], *spread(context, builder, signature, values[1:]))

    return sums(sums, codes, low, high), generate


@intrinsic
def finished_sums(_: object, sums: types.Type, shift: types.Type) -> Lowering:
    """Each of 16 rows' sum plus ``shift``, in float32."""

    def emit(builder: ir.IRBuilder, sums: ir.Value, shift: ir.Value) -> ir.Value:
        if _HAS_QUAD_PRODUCTS:
            low, high = _halves(builder, sums)
            whole = builder.add(builder.add(low, builder.ashr(high, _repeated(high, 4))), _halves(builder, shift)[0])
        else:  # Each half of a word has taken half of the products, modulo 2**16.
            sixteen = _repeated(sums, 16)
            summed = builder.add(builder.add(sums, builder.shl(sums, sixteen)), builder.shl(shift, sixteen))
            whole = builder.ashr(summed, sixteen)
        return builder.sitofp(whole, ir.VectorType(ir.FloatType(), 16))

    return lanewise(emit, sums, shift, result=type(sums)(types.float32, 16))
