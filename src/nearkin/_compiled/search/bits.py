"""Screen yes/no vectors by counting bits."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.search.candidates import Candidates, offer, settle
from nearkin._compiled.simd import (
    Lowering,
    Operands,
    at_most,
    element,
    greater,
    lane,
    lanewise,
    load,
    trailing_zeros,
    zeros,
)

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
