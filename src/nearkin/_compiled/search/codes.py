"""The approximate index's view of the rows: short vectors, their cells, and their codes.

A row's offset r from the centre c of its cell becomes digits u from 0 to 15, with ``r ~ step * (u - 7.5)``. For a query
q, ``|q - c - r|² = |q - c|² + |r|² + 2 c.r - 2 q.r``, and only the products with r are estimated. The top bit of each
digit is the offset's sign, and the signs alone give a rougher estimate from a quarter of the bytes. Both steps make the
code's product with r itself exact, which leaves the estimates without bias, as in RaBitQ (arXiv 2405.12497).

Matrix products are taken in 16-bit integers. Their sums are exact, so a row gets the same bits in a batch of any size.
"""

import math
from typing import NamedTuple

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
from nearkin._compiled.search.scan import add_pair_products
from nearkin._compiled.simd import (
    LANES,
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
    multiply_add,
    prefetch,
    rounded,
    store,
    total,
    trailing_zeros,
    word,
    zeros,
)

# Typical vectors have length 1. Coordinates are clipped here, so that no square overflows.
FARTHEST = 1e6
# The widths of vectors and of matrices are multiples of this.
GROUP = 32
MATRIX_PANEL = max(16, 2 * LANES)
# Vectors are rounded to this length, so that no sum of their products overflows 32 bits.
ROUNDED_LENGTH = 32_000.0
# In standard deviations of a normal coordinate: the best spacing of 16 even levels, and the error that it leaves.
SPACING, CODE_ERROR = 0.335, 0.107
# A row's record has these float32 terms, and then its digits, two to a byte. REST is the length that the projection
# has dropped. A base is the part of an estimate that does not depend on the query.
STEP, BASE, SIGN_STEP, SIGN_BASE, REST, TERMS = range(6)
# A panel has 16 rows. It starts with these four vectors, and then has one vector of signs for each group of columns.
CODE_PANEL = 16
PANEL_BASES, PANEL_STEPS, PANEL_RESTS, PANEL_ROWS, PANEL_SIGNS = range(0, 5 * CODE_PANEL, CODE_PANEL)

ROWS_AT_ONCE = 48
# Lane m of vector i is bit i of m.
_BITS = ((np.arange(16) >> np.arange(4)[:, None]) & 1).astype(np.float32)
# For each length of a vector of bytes, these are the CPU's feature and the instruction that looks its bytes up.
_X86_LOOKUPS = {
    64: ("+avx512bw", "x86.avx512.pshuf.b.512"),
    32: ("+avx2", "x86.avx2.pshuf.b"),
    16: ("+ssse3", "x86.ssse3.pshuf.b.128"),
}
_BYTE, _HALF, _WORD = ir.IntType(8), ir.IntType(16), ir.IntType(32)


class Matrix(NamedTuple):
    """``panels[panel, j, lane]`` holds rows 2j and 2j + 1 of a column, as 16-bit multiples of ``unit``."""

    panels: IntArray
    unit: float


class Placing(NamedTuple):
    """A row x is placed at ``(x - origin) * scale``. It may first be ``centred``, and made a ``unit`` vector."""

    centred: bool
    unit: bool
    origin: FloatArray
    scale: FloatArray


def _recast(builder: ir.IRBuilder, vector: ir.Value, kind: ir.IntType) -> ir.Value:
    bits = getattr(vector.type.element, "width", 32) * vector.type.count
    return builder.bitcast(vector, ir.VectorType(kind, bits // kind.width))


def _lanes(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, positions: range) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_WORD, len(positions)), list(positions)))


def _halves(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    count = vector.type.count
    return [_lanes(builder, vector, vector, half) for half in (range(count // 2), range(count // 2, count))]


def _repeated(vector: ir.Value, value: int) -> ir.Value:
    return ir.Constant(vector.type, [value] * vector.type.count)


def _nibbles(builder: ir.IRBuilder, words: ir.Value, kind: ir.IntType, shift: int) -> ir.Value:
    """Widen the low nibble of each of 16 bytes, or the high one if ``shift`` is 4."""
    octets = builder.zext(_recast(builder, words, _BYTE), ir.VectorType(kind, 16))
    return builder.lshr(octets, _repeated(octets, 4)) if shift else builder.and_(octets, _repeated(octets, 15))


def _look_up(builder: ir.IRBuilder, tables: ir.Value, places: ir.Value) -> ir.Value:
    """Each run of 16 bytes looks its places, from 0 to 15, up in its own run of the tables."""
    target, count = current_target(), tables.type.count
    if target.triple.startswith(("aarch64", "arm64")):
        instruction = "aarch64.neon.tbl1.v16i8" if count == 16 else None
    else:
        feature, instruction = _X86_LOOKUPS[count]
        instruction = instruction if feature in target.features.split(",") else None
    if instruction:
        kind = ir.FunctionType(tables.type, [tables.type, tables.type])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{instruction}")
        return builder.call(function, [tables, places])
    if count > 16:
        pairs = zip(_halves(builder, tables), _halves(builder, places), strict=True)
        return _lanes(builder, *(_look_up(builder, *pair) for pair in pairs), range(count))  # type: ignore[call-arg]
    found = ir.Constant(tables.type, ir.Undefined)
    for at in map(_WORD, range(count)):
        found = builder.insert_element(found, builder.extract_element(tables, builder.extract_element(places, at)), at)
    return found


@intrinsic
def add_table_entries(_: object, sums: types.Type, signs: types.Type, low: types.Type, high: types.Type) -> Lowering:
    """Look each byte's nibbles up in the tables ``low`` and ``high``, whose entries are below 128, and add them up.

    The sums are 32 words. Their first half adds pairs of bytes as they lie, and their second only the upper bytes.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Operands) -> ir.Value:
        sums, signs, low, high = values
        pairs, octets = _recast(builder, signs, _HALF), _recast(builder, signs, _BYTE)
        shifted = _recast(builder, builder.lshr(pairs, _repeated(pairs, 4)), _BYTE)
        entries = [
            _look_up(builder, _recast(builder, table, _BYTE), builder.and_(nibbles, _repeated(nibbles, 15)))
            for table, nibbles in ((low, octets), (high, shifted))
        ]
        both = _recast(builder, builder.add(*entries), _HALF)
        whole, upper = _halves(builder, _recast(builder, sums, _HALF))
        whole, upper = builder.add(whole, both), builder.add(upper, builder.lshr(both, _repeated(both, 8)))
        return _recast(builder, _lanes(builder, whole, upper, range(64)), _WORD)

    return sums(sums, signs, low, high), generate


@intrinsic
def summed_entries(_: object, sums: types.Type) -> Lowering:
    """Each of 16 rows' total from ``add_table_entries``, in float32: first the even bytes' rows, then the odd ones'."""

    def emit(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        whole, upper = (
            builder.add(*_halves(builder, builder.add(*_halves(builder, each))))
            for each in _halves(builder, _recast(builder, sums, _HALF))
        )
        lower = builder.sub(whole, builder.shl(upper, _repeated(upper, 8)))
        totals = builder.zext(_lanes(builder, lower, upper, range(16)), ir.VectorType(_WORD, 16))
        return builder.sitofp(totals, ir.VectorType(ir.FloatType(), 16))

    return lanewise(emit, sums, result=type(sums)(types.float32, 16))


@intrinsic(prefer_literal=True)
def digits_of(_: object, words: types.Type, shift: types.Type) -> Lowering:
    """The 16 low nibbles of four words in float32, or the high ones if ``shift`` is 4."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Operands) -> ir.Value:
        digits = _nibbles(builder, values[0], _WORD, shift.literal_value)
        return builder.sitofp(digits, ir.VectorType(ir.FloatType(), 16))

    return type(words)(types.float32, 16)(words, shift), generate


@intrinsic(prefer_literal=True)
def _digit_pairs(_: object, words: types.Type, shift: types.Type) -> Lowering:
    """As ``digits_of``, but in 16 bits, with two digits to a lane."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Operands) -> ir.Value:
        return _recast(builder, _nibbles(builder, values[0], _HALF, shift.literal_value), _WORD)

    return type(words)(types.int32, 8)(words, shift), generate


@intrinsic
def _sum_of_words(_: object, words: types.Type) -> Lowering:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while value.type.count > 1:
            value = builder.add(*_halves(builder, value))
        return builder.extract_element(value, _WORD(0))

    return lanewise(emit, words, result=types.int32)


@subroutine(inline=True)
def digit_product(records: FloatArray, row: int, pairs: IntArray, q: int) -> int:
    """Multiply a row's digits with a query's rounded vector, which has two coordinates to a word."""
    digits, first = row * records.shape[1] + TERMS, q * pairs.shape[1]
    sums = zeros(pairs, 8)
    for group in range(pairs.shape[1] >> 4):
        words = load(records, digits + 4 * group, 4)
        sums = add_pair_products(sums, _digit_pairs(words, 0), load(pairs, first + 16 * group, 8))
        sums = add_pair_products(sums, _digit_pairs(words, 4), load(pairs, first + 16 * group + 8, 8))
    return _sum_of_words(sums)


@subroutine()
def fill_tables(vector: FloatArray, tables: IntArray) -> tuple[float, float, float]:
    """For each four coordinates, tabulate the sum of each subset, less the least such sum, in steps of a unit.

    Returns the sum of all the coordinates, the sum of their sizes, and that unit.
    """
    widest, summed, sizes = np.float32(1e-20), 0.0, 0.0
    for j in range(0, len(vector), 4):
        a, b, c, d = element(vector, j), element(vector, j + 1), element(vector, j + 2), element(vector, j + 3)
        size = (abs(a) + abs(b)) + (abs(c) + abs(d))
        widest = max(widest, size)
        summed += (a + b) + (c + d)
        sizes += size
    gain = np.float32(127 / widest)
    for j in range(0, len(vector), 4):
        entries, lowest = zeros(vector, 16), np.float32(0)
        for i in range(4):
            entries = multiply_add(load(_BITS, 16 * i, 16), element(vector, j + i), entries)
            lowest += min(element(vector, j + i), np.float32(0))
        # A group's tables for the low nibbles come first, and each run of 16 bytes in a panel has its own.
        group, run, nibble = j >> 5, (j >> 3) & 3, (j >> 2) & 1
        store(tables, 128 * group + 64 * nibble + 16 * run, rounded((entries - lowest) * gain))
    return summed, sizes, float(widest) / 127


@intrinsic
def _add_words(_: object, a: types.Type, b: types.Type) -> Lowering:
    return lanewise(lambda builder, a, b: builder.add(a, b), a, b)


@intrinsic
def _as_floats(_: object, words: types.Type) -> Lowering:
    def emit(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
        return builder.sitofp(words, ir.VectorType(ir.FloatType(), words.type.count))

    return lanewise(emit, words, result=type(words)(types.float32, words.width))


@subroutine(inline=True)
def least_lane(lanes: Lanes) -> float:
    result = lane(lanes, 0)
    for j in range(1, 16):
        result = min(result, lane(lanes, j))
    return result


@subroutine(inline=True)
def squared_length(vectors: FloatArray, row: int) -> float:
    width, squares = vectors.shape[1], zeros(vectors, 16)
    for j in range(row * width, (row + 1) * width, 16):
        squares = multiply_add(load(vectors, j, 16), load(vectors, j, 16), squares)
    return total(squares)


@subroutine(reorder_sums=True)
def place_row(placing: Placing, points: AnyArray, row: int, placed: FloatArray, to: int) -> float:
    """Write a row into ``placed[to]``. Returns the factor that made it a unit vector, or 0 if it has no direction."""
    origin, scale, width = placing.origin, placing.scale, len(placing.origin)
    first, mean, factor = row * width, 0.0, 1.0
    if placing.centred:
        for j in range(width):
            mean += element(points, first + j)
        mean /= width
    if placing.unit:
        size = 0.0
        for j in range(width):
            size += (element(points, first + j) - mean) ** 2
        factor = 1 / math.sqrt(size) if 0 < size < math.inf else 0.0
    for j in range(width):
        value = ((element(points, first + j) - mean) * factor - origin[j]) * scale[j]
        placed[np.uint64(to), np.uint64(j)] = (
            (value if value < FARTHEST else FARTHEST) if value > -FARTHEST else -FARTHEST
        )
    for j in range(width, placed.shape[1]):
        placed[to, j] = 0
    return factor


@subroutine()
def multiply(
    vectors: FloatArray,
    first: int,
    count: int,
    matrix: Matrix,
    halves: IntArray,
    units: FloatArray,
    out: FloatArray,
    to: int,
) -> None:
    """Write the products of ``count`` vectors with the matrix into the rows of ``out`` from ``to``.

    ``halves`` and ``units`` are room for the rounded vectors.
    """
    panels, width, length = matrix.panels, vectors.shape[1], out.shape[1]
    for i in range(count):
        size = max(math.sqrt(squared_length(vectors, first + i)), 1e-18)
        units[i] = matrix.unit * size / ROUNDED_LENGTH
        for j in range(0, width, 16):
            store(halves, i * width + j, rounded(load(vectors, (first + i) * width + j, 16) * (ROUNDED_LENGTH / size)))
    for panel in range(len(panels)):
        start, at = panel * (width // 2) * MATRIX_PANEL, to * length + panel * MATRIX_PANEL
        for i in range(0, count - 5, 6):
            a = b = c = d = e = f = zeros(panels, MATRIX_PANEL)
            for j in range(0, width, 2):
                column = load(panels, start + j // 2 * MATRIX_PANEL, MATRIX_PANEL)
                a = add_pair_products(a, word(halves, i * width + j), column)
                b = add_pair_products(b, word(halves, (i + 1) * width + j), column)
                c = add_pair_products(c, word(halves, (i + 2) * width + j), column)
                d = add_pair_products(d, word(halves, (i + 3) * width + j), column)
                e = add_pair_products(e, word(halves, (i + 4) * width + j), column)
                f = add_pair_products(f, word(halves, (i + 5) * width + j), column)
            store(out, at + i * length, _as_floats(a) * units[i])
            store(out, at + (i + 1) * length, _as_floats(b) * units[i + 1])
            store(out, at + (i + 2) * length, _as_floats(c) * units[i + 2])
            store(out, at + (i + 3) * length, _as_floats(d) * units[i + 3])
            store(out, at + (i + 4) * length, _as_floats(e) * units[i + 4])
            store(out, at + (i + 5) * length, _as_floats(f) * units[i + 5])
        for i in range(count - count % 6, count):
            # A lone vector keeps four sums, since each addition must wait for the last.
            a = b = c = d = zeros(panels, MATRIX_PANEL)
            for j in range(0, width, 8):
                pair, its = start + j // 2 * MATRIX_PANEL, i * width + j
                a = add_pair_products(a, word(halves, its), load(panels, pair, MATRIX_PANEL))
                b = add_pair_products(b, word(halves, its + 2), load(panels, pair + MATRIX_PANEL, MATRIX_PANEL))
                c = add_pair_products(c, word(halves, its + 4), load(panels, pair + 2 * MATRIX_PANEL, MATRIX_PANEL))
                d = add_pair_products(d, word(halves, its + 6), load(panels, pair + 3 * MATRIX_PANEL, MATRIX_PANEL))
            store(out, at + i * length, _as_floats(_add_words(_add_words(a, b), _add_words(c, d))) * units[i])


@subroutine(allocates=True)
def project(
    placing: Placing, axes: Matrix, points: AnyArray, vectors: FloatArray, squares: FloatArray, factors: FloatArray
) -> None:
    """Write each row's vector, its squared length before any axis was dropped, and its ``place_row`` factor."""
    at_once, width = min(len(points), ROWS_AT_ONCE), 2 * axes.panels.shape[1]
    placed, halves = np.empty((at_once, width), np.float32), np.empty((at_once, width), np.int16)
    units = np.empty(at_once, np.float32)
    for first in range(0, len(points), ROWS_AT_ONCE):
        count = min(ROWS_AT_ONCE, len(points) - first)
        for i in range(count):
            factors[first + i] = place_row(placing, points, first + i, placed, i)
            squares[first + i] = squared_length(placed, i)
        multiply(placed, 0, count, axes, halves, units, vectors, first)


@compiled(allocates=True)
def project_rows(
    placing: Placing, axes: Matrix, points: AnyArray, vectors: FloatArray, squares: FloatArray, factors: FloatArray
) -> None:
    project(placing, axes, points, vectors, squares, factors)


@compiled(allocates=True)
def nearest_centres(vectors: FloatArray, centres: Matrix, centre_squares: FloatArray, cells: IntArray) -> None:
    """Write each vector's nearest centre. The centres that pad the matrix have a squared length of NaN."""
    halves, units = np.empty((ROWS_AT_ONCE, vectors.shape[1]), np.int16), np.empty(ROWS_AT_ONCE, np.float32)
    length = len(centre_squares)
    products = np.empty((ROWS_AT_ONCE, length), np.float32)
    for first in range(0, len(vectors), ROWS_AT_ONCE):
        count = min(ROWS_AT_ONCE, len(vectors) - first)
        multiply(vectors, first, count, centres, halves, units, products, 0)
        for i in range(count):
            cells[first + i] = cell_at(products, i, remoteness_from(products, i, centre_squares))


@subroutine(inline=True)
def cell_at(remoteness: FloatArray, row: int, least: float) -> int:
    """Find the first cell that has a row's least remoteness."""
    length = remoteness.shape[1]
    for at in range(0, length, 16):
        lanes = at_most(load(remoteness, row * length + at, 16), least)
        if lanes:
            return at + trailing_zeros(lanes)
    return 0


@subroutine(inline=True)
def remoteness_from(products: FloatArray, row: int, starts: FloatArray) -> float:
    """Replace a row of products by ``starts - 2 * products``. Returns the least."""
    least = zeros(products, 16) + math.inf
    for at in range(0, len(starts), 16):
        values = multiply_add(load(products, row * len(starts) + at, 16), -2.0, load(starts, at, 16))
        store(products, row * len(starts) + at, values)
        least = lesser(values, least)
    return least_lane(least)


@compiled(reorder_sums=True)
def encode(
    vectors: FloatArray,
    centres: FloatArray,
    cells: IntArray,
    extras: FloatArray,
    digits: FloatArray,
    records: FloatArray,
    octets: IntArray,
) -> None:
    """Write each vector's record but for its REST. ``octets`` is the same memory as bytes, and ``digits`` is room.

    ``extras`` are added to every estimate of a row's squared distance.
    """
    width = vectors.shape[1]
    for row in range(len(vectors)):
        vector, centre = vectors[row], centres[cells[row]]
        square = np.float32(0)
        for j in range(width):
            square += (vector[j] - centre[j]) * (vector[j] - centre[j])
        gain = np.float32(math.sqrt(width / max(square, 1e-30)) / SPACING)
        own = own_signs = central = central_signs = zeros(vectors, 16)
        for j in range(0, width, 16):
            middle = load(centre, j, 16)
            offsets = load(vector, j, 16) - middle
            levels = rounded(lesser(greater(offsets * gain, -7.5), 7.5) + 7.5) - 7.5
            signs = lesser(greater(levels * 2, -1.0), 1.0)
            store(digits, j, levels + 7.5)
            own, own_signs = multiply_add(levels, offsets, own), multiply_add(signs, offsets, own_signs)
            central, central_signs = multiply_add(levels, middle, central), multiply_add(signs, middle, central_signs)
        step = square / total(own) if total(own) > 0 else 0.0
        sign_step = square / total(own_signs) if total(own_signs) > 0 else 0.0
        records[row, STEP], records[row, BASE] = step, square + extras[row] + 2 * step * total(central)
        records[row, SIGN_STEP] = sign_step
        records[row, SIGN_BASE] = square + extras[row] + 2 * sign_step * total(central_signs)
        for j in range(0, width, GROUP):
            octet = (row * records.shape[1] + TERMS) * 4 + j // 2
            store(octets, octet, multiply_add(load(digits, j + 16, 16), 16.0, load(digits, j, 16)))


@compiled()
def lay_out(records: FloatArray, rows: IntArray, panels: FloatArray, words: IntArray, octets: IntArray) -> None:
    """Fill panels with the signs and terms of ``rows``. ``words`` and ``octets`` are the same memory.

    Row -1 pads, with a base of NaN, which is within no limit.
    """
    length, groups = records.shape[1], (records.shape[1] - TERMS) // 4
    for at in range(len(rows)):
        for j in range(0, length, 16):
            prefetch(records, np.int64(rows[min(at + 8, len(rows) - 1)]) * length + j)
        row, panel, place = np.int64(max(rows[at], 0)), at // CODE_PANEL, at % CODE_PANEL
        panels[panel, PANEL_BASES + place] = records[row, SIGN_BASE] if rows[at] >= 0 else math.nan
        panels[panel, PANEL_STEPS + place] = records[row, SIGN_STEP]
        panels[panel, PANEL_RESTS + place] = records[row, REST]
        words[panel, PANEL_ROWS + place] = row
        # The first eight rows have the even bytes of each run, since that is the order of ``summed_entries``.
        byte = 2 * (place % 8) + place // 8
        for group in range(groups):
            digits = load(records, row * length + TERMS + 4 * group, 4)
            signs = at_most(8.0, digits_of(digits, 0)) | at_most(8.0, digits_of(digits, 4)) << 16
            for run in range(4):
                octets[panel, 4 * PANEL_SIGNS + 64 * group + 16 * run + byte] = signs >> 8 * run
