"""Vectors of 16 floats for Numba, which LLVM maps onto the registers that the CPU has.

The kernels say where they vectorise, since the loop vectoriser gives up on rows as short as a head. Nothing is
reordered either, so a row's result never depends on its place in memory or on the rows beside it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from kinetrope.runtime.cpu.launch import WORD, Buffer

LANES = 16

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_STORED = {"float16": ir.HalfType(), "bfloat16": ir.IntType(16), "float32": ir.FloatType(), "float64": ir.DoubleType()}
_STORED |= dict.fromkeys(("int8", "float8_e4m3fn"), ir.IntType(8))
# 2^x on [-1/2, 1/2] as a polynomial, highest power first, to a relative error of 2e-8.
_EXP2 = (1.5353362e-4, 1.3398874e-3, 9.6184374e-3, 5.5503325e-2, 2.4022648e-1, 6.9314720e-1, 1.0)

helper = register_jitable(error_model="numpy", forceinline=True)


class Floats(types.Type):
    def __init__(self) -> None:
        super().__init__("Floats")


floats = Floats()


@register_model(Floats)
class _Vector(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from a kernel. A number spreads to every lane where a vector is due.

    A parameter of kind `Buffer` arrives with its type, as a pair. Where that is None the call does nothing, since
    Numba also compiles the branches that the arguments rule out.
    """

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            given = list(zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), parameters, strict=True))
            if any(kind == types.none for kind, _, _ in given):
                return context.get_constant_null(result)
            value = emit(builder, *(_convert(context, builder, *each) for each in given))
            return context.get_dummy_value() if value is None else value

        def resolve(typing: Any, *kinds: Any) -> Any:
            return result(types.StarArgTuple.from_types(kinds)), generate

        resolve.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(resolve)

    return declare


def _convert(context: Any, builder: Any, kind: Any, value: Any, wanted: Any) -> Any:
    if wanted is Buffer:
        return kind, value
    if wanted is types.Literal:
        return kind.literal_value
    if wanted is not floats:
        return context.cast(builder, value, kind, wanted)
    return value if kind == floats else _spread(builder, context.cast(builder, value, kind, types.float32))


def _define(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def resolve(context: Any) -> Any:
        return lambda a, b: floats if floats in (a, b) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_convert(context, builder, *each, floats) for each in zip(signature.args, values, strict=True))
        return getattr(builder, instruction)(*operands)

    for kinds in ((Floats, Floats), (Floats, types.Number), (types.Number, Floats)):
        lower_builtin(function, *kinds)(generate)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}")
    _define(getattr(operator, f"i{_name}"), f"f{_name}")
_define(operator.truediv, "fdiv")


def shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(lanes))


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return shuffle(builder, first, first, [0] * LANES)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def address(builder: Any, buffer: Any, offset: Any, kind: Any) -> Any:
    """Of a buffer's element, as a pointer to `kind`."""
    return builder.bitcast(builder.gep(buffer[1], [builder.mul(offset, WORD(buffer[0].itemsize))]), kind.as_pointer())


def _widen(builder: Any, stored: Any, element: str) -> Any:
    if element == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _INTS(16)), _FLOATS)
    if element == "int8":
        return builder.sitofp(stored, _FLOATS)
    if element == "float8_e4m3fn":
        # Read as a float16 it is 256 times too small. Only NaN's bits carry into the exponent's top one.
        half = builder.and_(builder.shl(builder.sext(stored, _SHORTS), _SHORTS(7)), _SHORTS(~0x407F))
        half = builder.or_(half, builder.and_(builder.add(half, _SHORTS(0x80)), _SHORTS(0x4000)))
        small = builder.fpext(builder.bitcast(half, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        return builder.fmul(small, _FLOATS(256))
    return builder.fptrunc(stored, _FLOATS) if element == "float64" else builder.fpext(stored, _FLOATS)


def _narrow(builder: Any, values: Any, element: str) -> Any:
    kind = ir.VectorType(_STORED[element], LANES)
    if element == "int8":  # adding 1.5 · 2²³ leaves the nearest integer in the low bits
        return builder.trunc(builder.bitcast(builder.fadd(values, _FLOATS(1.5 * 2**23)), _INTS), kind)
    if element == "float8_e4m3fn":
        return builder.trunc(_fp8_bits(builder, values), kind)
    if element != "bfloat16":
        return builder.fptrunc(values, kind)
    # To nearest even. Few CPUs have an instruction for it, and that one flushes subnormals.
    bits = builder.bitcast(values, _INTS)
    half = builder.add(builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1)), _INTS(0x7FFF))
    rounded = builder.select(builder.fcmp_unordered("uno", values, values), _INTS(-1), builder.add(bits, half))
    return builder.trunc(builder.lshr(rounded, _INTS(16)), kind)


def _magnitude_bits(builder: Any, values: Any) -> Any:
    """As integers they keep their order, with NaN above infinity."""
    return builder.and_(builder.bitcast(values, _INTS), _INTS(0x7FFFFFFF))


def _fp8_bits(builder: Any, values: Any) -> Any:
    """To nearest even, and NaN past the largest."""
    bits = _magnitude_bits(builder, values)
    half = builder.add(builder.and_(builder.lshr(bits, _INTS(20)), _INTS(1)), _INTS(0x7FFFF))
    normal = builder.sub(builder.lshr(builder.add(bits, half), _INTS(20)), _INTS((127 - 7) << 3))
    # Below 2⁻⁶ its step is 2⁻⁹, which is float32's at 2¹⁴.
    size = builder.bitcast(bits, _FLOATS)
    subnormal = builder.and_(builder.bitcast(builder.fadd(size, _FLOATS(2.0**14)), _INTS), _INTS(15))
    code = builder.select(builder.fcmp_ordered("<", size, _FLOATS(2.0**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(values, _INTS), _INTS(24)), _INTS(0x80))
    return builder.or_(sign, _call(builder, f"llvm.umin.v{LANES}i32", _INTS, code, _INTS(0x7F)))


def _bytes_of(builder: Any, buffer: Any, count: Any) -> Any:
    elements = builder.select(builder.icmp_signed(">", count, WORD(0)), count, WORD(0))
    return builder.mul(elements, WORD(buffer[0].itemsize))


def _load_or(builder: Any, buffer: Any, offset: Any, count: Any, fill: Any) -> Any:
    """The next `count` elements as far as they fit, in float32, and `fill` in the other lanes."""
    element = buffer[0].element
    kind = ir.VectorType(_STORED[element], LANES)
    source, result = address(builder, buffer, offset, kind), cgutils.alloca_once(builder, _FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(_widen(builder, builder.load(source, align=1), element), result)
        with part:  # AVX2 and NEON have no masked load of 16-bit elements
            scratch = cgutils.alloca_once(builder, kind)
            cgutils.raw_memcpy(builder, scratch, source, _bytes_of(builder, buffer, count), 1)
            present = builder.icmp_signed("<", _INTS(list(range(LANES))), _spread(builder, builder.trunc(count, _INT)))
            builder.store(builder.select(present, _widen(builder, builder.load(scratch), element), fill), result)
    return builder.load(result)


load_or = primitive(floats, Buffer, types.int64, types.int64, floats)(_load_or)


@primitive(floats, Buffer, types.int64, types.int64)
def load(builder: Any, buffer: Any, offset: Any, count: Any) -> Any:
    return _load_or(builder, buffer, offset, count, _FLOATS(None))


@primitive(floats, Buffer, types.int64, types.int64, floats)
def store(builder: Any, buffer: Any, offset: Any, count: Any, values: Any) -> Any:
    """Writes up to `count` lanes, and returns all as they were rounded."""
    stored = _narrow(builder, values, buffer[0].element)
    target = address(builder, buffer, offset, stored.type)
    with builder.if_else(builder.icmp_signed(">=", count, WORD(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(stored, target, align=1)
        with part:
            scratch = cgutils.alloca_once_value(builder, stored)
            cgutils.raw_memcpy(builder, target, scratch, _bytes_of(builder, buffer, count), 1)
    return _widen(builder, stored, buffer[0].element)


@primitive(Buffer("float32"), types.Literal)
def scratch(builder: Any, count: int) -> Any:
    """Floats on the thread's stack."""
    return builder.bitcast(cgutils.alloca_once(builder, _FLOATS, -(-count // LANES)), ir.IntType(8).as_pointer())


@primitive(types.float32, Buffer, types.int64)
def load_one(builder: Any, buffer: Any, offset: Any) -> Any:
    return builder.extract_element(_load_or(builder, buffer, offset, WORD(1), _FLOATS(None)), _INT(0))


@primitive(types.void, Buffer, types.int64, Buffer, types.int64, types.int64)
def copy(builder: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> None:
    byte = ir.IntType(8)
    places = address(builder, target, to, byte), address(builder, source, start, byte)
    cgutils.raw_memcpy(builder, *places, count, source[0].itemsize)


@primitive(types.int64, Buffer, types.int64)
def load_index(builder: Any, buffer: Any, offset: Any) -> Any:
    return builder.sext(builder.load(address(builder, buffer, offset, ir.IntType(8 * buffer[0].itemsize))), WORD)


@primitive(types.void, Buffer, types.int64, types.int64)
def store_index(builder: Any, buffer: Any, offset: Any, value: Any) -> None:
    builder.store(value, address(builder, buffer, offset, WORD))


@primitive(types.void, Buffer, types.int64)
def prefetch(builder: Any, buffer: Any, offset: Any) -> None:
    """Starts a line on its way to L2. Any address will do."""
    place = address(builder, buffer, offset, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(2), _INT(1))


@primitive(types.int64, types.int64, types.int64, types.int64)
def clamp(builder: Any, value: Any, least: Any, most: Any) -> Any:
    """Numba takes a tenth of a second to compile each of `min` and `max`."""
    return _call(builder, "llvm.smin.i64", WORD, _call(builder, "llvm.smax.i64", WORD, value, least), most)


@primitive(floats, floats)
def spread(builder: Any, values: Any) -> Any:
    return values


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """b where either is NaN, which makes it one x86 instruction."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _reduction(combine: Callable[..., Any]) -> Any:
    def reduce(builder: Any, values: Any) -> Any:
        while (half := values.type.count // 2) >= 1:
            values = combine(builder, *(shuffle(builder, values, values, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(values, _INT(0))

    return primitive(types.float32, floats)(reduce)


fma = primitive(floats, floats, floats, floats)(_fma)
larger = primitive(floats, floats, floats)(_larger)
smaller = primitive(floats, floats, floats)(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
total = _reduction(lambda builder, a, b: builder.fadd(a, b))
largest = _reduction(_larger)


@primitive(floats, floats, floats)
def larger_magnitude(builder: Any, a: Any, b: Any) -> Any:
    """NaN where either is."""
    bits = _call(builder, f"llvm.umax.v{LANES}i32", _INTS, _magnitude_bits(builder, a), _magnitude_bits(builder, b))
    return builder.bitcast(bits, _FLOATS)


@primitive(types.float32, floats)
def largest_magnitude(builder: Any, values: Any) -> Any:
    bits = _call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", _INT, _magnitude_bits(builder, values))
    return builder.bitcast(bits, ir.FloatType())


@primitive(types.float32, floats, types.int64)
def lane(builder: Any, values: Any, number: Any) -> Any:
    return builder.extract_element(values, number)


@primitive(types.float32, types.float32)
def rsqrt(builder: Any, value: Any) -> Any:
    return builder.fdiv(value.type(1), _call(builder, "llvm.sqrt.f32", value.type, value))


@primitive(floats, floats, floats, types.Literal)
def unzip(builder: Any, low: Any, high: Any, parity: int) -> Any:
    """The even or the odd elements of two vectors."""
    return shuffle(builder, low, high, range(parity, 2 * LANES, 2))


@primitive(floats, floats, floats, types.Literal)
def interleave(builder: Any, even: Any, odd: Any, half: int) -> Any:
    """The first or the second vector that `unzip` would take apart into these."""
    return shuffle(builder, even, odd, (half * LANES // 2 + i // 2 + i % 2 * LANES for i in range(LANES)))


@primitive(floats, floats)
def exp2(builder: Any, x: Any) -> Any:
    """For x up to 128, where it is infinite. It is 0 from −126.5 down, and NaN for NaN."""
    x = _larger(builder, _FLOATS(-127.0), x)
    # Adding 1.5 · 2²³ leaves the nearest integer in the low bits, from where a shift makes it an exponent.
    magic = _FLOATS(1.5 * 2**23 + 127)
    shifted = builder.fadd(x, magic)
    fraction, power = builder.fsub(x, builder.fsub(shifted, magic)), _FLOATS(_EXP2[0])
    for coefficient in _EXP2[1:]:
        power = _fma(builder, power, fraction, _FLOATS(coefficient))
    return builder.fmul(power, builder.bitcast(builder.shl(builder.bitcast(shifted, _INTS), _INTS(23)), _FLOATS))


@intrinsic
def either(typing: Any, first: Any, second: Any) -> Any:
    """The first buffer unless it is None."""
    chosen = int(first == types.none)
    return (first, second)[chosen](first, second), lambda context, builder, signature, values: values[chosen]
