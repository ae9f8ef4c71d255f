"""Explicit SIMD for Numba.

A vector may be wider than a register: LLVM splits it. Vectors support ``+ - * /``, and a scalar operand
of any operation here is repeated across the lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from nearkin._compiled.cpus import current_target, register_file

LANES, REGISTERS, HAS_PAIR_PRODUCTS = register_file(current_target())

# A vector, or a tuple of vectors, in compiled code. Python has no type for it.
Lanes = Any
# An intrinsic's answer: its signature, and the function that emits its code from the operands.
Lowering = tuple[Signature, Callable[..., ir.Value]]
Operands = tuple[ir.Value, ...]


class _Vector(types.Type):
    def __init__(self, dtype: types.Number, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(name=f"{dtype}x{width}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


def _address(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    offset: ir.Value,
    pointee: ir.Type,
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee.as_pointer())


def _read(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, values: Operands, wanted: ir.Type
) -> ir.Value:
    """A scalar or vector at a flat offset. Numba has no float16, so such arrays come as records of their bits."""
    if not isinstance(array_type.dtype, types.Record):
        address = _address(context, builder, array_type, values[0], values[1], wanted)
        return builder.load(address, align=max(1, array_type.dtype.bitwidth // 8))

    def kind(scalar: ir.Type) -> ir.Type:
        return ir.VectorType(scalar, wanted.count) if isinstance(wanted, ir.VectorType) else scalar

    # Not every CPU converts halves. Moving their fields into place and mending the exponent's bias works on all.
    halves = builder.load(_address(context, builder, array_type, values[0], values[1], kind(ir.IntType(16))), align=2)
    words = kind(ir.IntType(32))
    fields = builder.and_(builder.shl(builder.sext(halves, words), words(13)), words(-0x70002000))
    return builder.fmul(builder.bitcast(fields, wanted), wanted(2.0**112))


def _value_type(array: types.Type) -> types.Type:
    return types.float32 if isinstance(array.dtype, types.Record) else array.dtype


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, given: types.Type, vector: _Vector
) -> ir.Value:
    """Convert a scalar, or a vector of another precision, to the vector type."""
    wanted = context.get_value_type(vector)
    if given == vector:
        return value
    if isinstance(given, _Vector) and isinstance(given.dtype, types.Integer):
        return builder.uitofp(value, wanted)
    if isinstance(given, _Vector) and isinstance(vector.dtype, types.Integer):  # By way of 32 bits, which CPUs offer.
        return builder.trunc(builder.fptosi(value, ir.VectorType(ir.IntType(32), vector.width)), wanted)
    if isinstance(given, _Vector):
        return (builder.fpext if given.dtype.bitwidth < vector.dtype.bitwidth else builder.fptrunc)(value, wanted)
    scalar = context.cast(builder, value, given, vector.dtype)
    first = builder.insert_element(ir.Constant(wanted, ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), vector.width), None))


def lanewise(emit: Callable[..., ir.Value], *operands: types.Type, result: types.Type | None = None) -> Lowering:
    """Signature and code of an operation in the precision of its widest vector operand."""
    vector = max((each for each in operands if isinstance(each, _Vector)), key=lambda each: each.dtype.bitwidth)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, given, vector) for value, given in pairs))

    return (result or vector)(*operands), generate


def _llvm(name: str) -> Callable[..., ir.Value]:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        kind = values[0].type
        full_name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(kind, [kind] * len(values)), full_name
        )
        return builder.call(function, values)

    return emit


@intrinsic(prefer_literal=True)
def load(_: object, array: types.Type, offset: types.Type, width: types.Type) -> Lowering | None:
    """``width`` elements of a contiguous array from a flat offset. ``width`` must be a constant."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = _Vector(_value_type(array), width.literal_value)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        return _read(context, builder, array, values, context.get_value_type(vector))

    return vector(array, types.intp, width), generate


@intrinsic(prefer_literal=True)
def zeros(_: object, like: types.Type, width: types.Type) -> Lowering | None:
    """A vector of zeros in the precision of an array or scalar."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = _Vector(getattr(like, "dtype", like), width.literal_value)
    return vector(like, width), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def store(_: object, array: types.Type, offset: types.Type, vector: types.Type) -> Lowering:
    """Write a vector at a flat offset, in the array's precision. Whole floats that fit go into signed integers."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        value = _as_vector(context, builder, values[2], vector, _Vector(array.dtype, vector.width))
        address = _address(context, builder, array, values[0], values[1], value.type)
        builder.store(value, address, align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), generate


@intrinsic
def element(_: object, array: types.Type, offset: types.Type) -> Lowering:
    """One element at a flat offset, without the test for a negative index."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        return _read(context, builder, array, values, context.get_data_type(_value_type(array)))

    return _value_type(array)(array, types.intp), generate


@intrinsic
def word(_: object, array: types.Type, offset: types.Type) -> Lowering:
    """The 32 bits from a flat offset in an array of narrower integers."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        return _read(context, builder, array, values, ir.IntType(32))

    return types.int32(array, types.intp), generate


@intrinsic
def prefetch(_: object, array: types.Type, offset: types.Type) -> Lowering:
    """Start to fetch the cache line at a flat offset, which need not lie inside the array."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        address, flag = _address(context, builder, array, values[0], values[1], ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), generate


@intrinsic
def lane(_: object, vector: types.Type, position: types.Type) -> Lowering:
    """The value in one lane."""
    return vector.dtype(vector, types.intp), lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def widen(_: object, vector: types.Type) -> Lowering:
    """The same values in float64."""
    wide = _Vector(types.float64, vector.width)
    return wide(vector), lambda context, builder, _, values: _as_vector(context, builder, values[0], vector, wide)


@intrinsic
def total(_: object, vector: types.Type) -> Lowering:
    """Sum of the lanes, adding neighbours pairwise. The width must be a power of two."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        parts = [builder.extract_element(value, ir.IntType(32)(position)) for position in range(vector.width)]
        while len(parts) > 1:
            parts = [builder.fadd(left, right) for left, right in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return lanewise(emit, vector, result=vector.dtype)


@intrinsic
def multiply_add(_: object, a: types.Type, b: types.Type, c: types.Type) -> Lowering:
    """``a * b + c``, fused where the CPU can."""
    return lanewise(_llvm("fmuladd"), a, b, c)


@intrinsic
def magnitude(_: object, a: types.Type) -> Lowering:
    """Absolute value of each lane."""
    return lanewise(_llvm("fabs"), a)


@intrinsic
def rounded(_: object, a: types.Type) -> Lowering:
    """The nearest whole number in each lane."""
    return lanewise(_llvm("rint"), a)


@intrinsic
def root(_: object, a: types.Type) -> Lowering:
    """Square root of each lane."""
    return lanewise(_llvm("sqrt"), a)


@intrinsic
def greater(_: object, a: types.Type, b: types.Type) -> Lowering:
    """The larger value in each lane; ``b`` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), a, b)


@intrinsic
def lesser(_: object, a: types.Type, b: types.Type) -> Lowering:
    """The smaller value in each lane; ``b`` where either is NaN."""
    return lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y), a, b)


@intrinsic
def at_most(_: object, a: types.Type, b: types.Type) -> Lowering:
    """A mask whose bit i is set where ``a[i] <= b[i]``. The width must not exceed 64."""

    return lanewise(lambda builder, x, y: _as_mask(builder, _compared(builder, "<=", x, y)), a, b, result=types.int64)


@intrinsic
def any_at_most(_: object, a: types.Type, b: types.Type) -> Lowering:
    """Non-zero if any lane of ``a`` is at most the scalar ``b``. Lanes that hold NaN must come last."""

    def emit(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        def register(vector: ir.Value, first: int) -> ir.Value:
            positions = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(range(first, first + LANES)))
            return builder.shuffle_vector(vector, vector, positions)

        least = register(x, 0)
        for first in range(LANES, x.type.count, LANES):
            other = register(x, first)
            least = builder.select(_compared(builder, "<", other, least), other, least)
        return _as_mask(builder, _compared(builder, "<=", least, register(y, 0)))

    return lanewise(emit, a, b, result=types.int64)


def _compared(builder: ir.IRBuilder, relation: str, x: ir.Value, y: ir.Value) -> ir.Value:
    return (builder.icmp_signed if isinstance(x.type.element, ir.IntType) else builder.fcmp_ordered)(relation, x, y)


def _as_mask(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


@intrinsic
def count_bits(_: object, bits: types.Type) -> Lowering:
    """Number of set bits in a 64-bit integer."""
    return types.int64(bits), lambda context, builder, _, values: builder.ctpop(values[0])


def by_precision(position: int, *, floats: Any, integers: Any) -> Callable[..., Any]:
    """A function for compiled code that calls one of two subroutines, by the type of the argument at ``position``."""

    def choose(*arguments: Any) -> Any:
        raise TypeError("Only compiled code can call this function.")

    def select(*arguments):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's.
        given = arguments[0].types[position] if len(arguments) == 1 else arguments[position]
        chosen = integers if isinstance(getattr(given, "dtype", given), types.Integer) else floats
        return lambda *arguments: chosen(*arguments)

    overload(choose, jit_options={"forceinline": True, "_nrt": False})(select)
    return choose


def _define_operator(instruction: str, *symbols: Any) -> None:
    """Emitted in place: as an ``overload``, each use with new types would be a function to compile."""

    def operation(a: types.Type, b: types.Type) -> Lowering:
        return lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    def typer(a: types.Type, b: types.Type) -> Signature | None:
        return operation(a, b)[0] if isinstance(a, _Vector) or isinstance(b, _Vector) else None

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Operands) -> ir.Value:
        return operation(*signature.args)[1](context, builder, signature, values)

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        for operands in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
            lower_builtin(symbol, *operands)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
