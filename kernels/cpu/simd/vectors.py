"""Explicit vectors for numba: a `Vector` of `LANES` elements, with operators and a few functions.

Arithmetic is never reordered, and fused only by `fma`, so results do not depend on the vector width.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import boolean, float32, int32, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .target import AVX512, LANES, REGISTER_LANES, VNNI, X86, cgutils

TypeOf = Any  # what an intrinsic is given: the numba type of an argument, not its value
Vec = Any  # a Vector, in the annotations of compiled functions


class Vector(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, lanes_of(manager.lookup(vector.element).get_value_type()))


FLOATS, INTS, MASK = Vector(float32), Vector(int32), Vector(boolean)
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
SIGN_BIT = 1 << 31


def lanes_of(element: ir.Type, count: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, count)


_WORDS = lanes_of(I16, 2 * LANES)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(lanes_of(I32, len(order)), order))


def _by_register(builder: ir.IRBuilder, name: str, element: ir.Type, *args: ir.Value) -> ir.Value:
    """Call a native instruction on each register of vectors that may span several."""
    if args[0].type.count * _bits(args[0].type.element) == 32 * REGISTER_LANES:
        return call(builder, name, lanes_of(element, 32 * REGISTER_LANES // _bits(element)), *args)
    half = args[0].type.count // 2
    halves = [[shuffle(builder, arg, arg, list(range(start, start + half))) for arg in args] for start in (0, half)]
    low, high = (_by_register(builder, name, element, *part) for part in halves)
    return shuffle(builder, low, high, list(range(2 * low.type.count)))


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else element.width


def repeat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(lanes_of(scalar.type), ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def _operands(context: Any, builder: ir.IRBuilder, arg_types: Any, values: Any) -> tuple[Vector, list[ir.Value]]:
    """Broadcast scalar operands to the type of the vector operand."""
    vector = next(arg_type for arg_type in arg_types if isinstance(arg_type, Vector))
    return vector, [
        value if arg_type == vector else repeat(builder, context.cast(builder, value, arg_type, vector.element))
        for arg_type, value in zip(arg_types, values, strict=True)
    ]


def _define_operator(op: Any, on_floats: Callable | None, on_ints: Callable | None, result: Any = None) -> None:
    @type_callable(op)
    def infer(context: Any) -> Callable:
        def typer(left: TypeOf, right: TypeOf) -> TypeOf:
            vectors = {arg_type for arg_type in (left, right) if isinstance(arg_type, Vector)}
            return (result or vectors.pop()) if len(vectors) == 1 else None

        return typer

    @lower_builtin(op, Vector, Vector)
    @lower_builtin(op, Vector, types.Number)
    @lower_builtin(op, types.Number, Vector)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector, operands = _operands(context, builder, signature.args, args)
        emit: Any = on_floats if vector == FLOATS else on_ints
        return emit(builder, *operands)


def _comparison(symbol: str) -> Callable:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_define_operator(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define_operator(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define_operator(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv, None)
_define_operator(operator.and_, None, ir.IRBuilder.and_)
_define_operator(operator.or_, None, ir.IRBuilder.or_)
_define_operator(operator.xor, None, ir.IRBuilder.xor)
_define_operator(operator.lshift, None, ir.IRBuilder.shl)
_define_operator(operator.rshift, None, ir.IRBuilder.lshr)  # shifts zeros in
_define_operator(operator.lt, _comparison("<"), None, MASK)
_define_operator(operator.gt, _comparison(">"), None, MASK)
_define_operator(operator.eq, _comparison("=="), None, MASK)


def _function(result: Any, emit: Callable) -> Any:
    """Define a unary intrinsic from the function that emits its IR."""

    def define(typing: Any, x: TypeOf) -> Any:
        return result(x), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(define)


def _llvm(name: str) -> Callable:
    return lambda builder, x: call(builder, f"llvm.{name}.v{LANES}f32", x.type, x)


def _reduction(name: str) -> Callable:
    return lambda builder, x: call(builder, f"llvm.vector.reduce.{name}.v{LANES}i32", I32, x)


def _emit_half_to_float(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.fpext(builder.bitcast(builder.trunc(x, lanes_of(I16)), lanes_of(ir.HalfType())), lanes_of(F32))


def _emit_float_to_half(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(builder.fptrunc(x, lanes_of(ir.HalfType())), lanes_of(I16)), lanes_of(I32))


absolute = _function(FLOATS, _llvm("fabs"))
sqrt = _function(FLOATS, _llvm("sqrt"))
round_even = _function(FLOATS, _llvm("rint"))
to_float = _function(FLOATS, lambda builder, x: builder.sitofp(x, lanes_of(F32)))
to_int = _function(INTS, lambda builder, x: builder.fptosi(x, lanes_of(I32)))
bits_of = _function(INTS, lambda builder, x: builder.bitcast(x, lanes_of(I32)))
from_bits = _function(FLOATS, lambda builder, x: builder.bitcast(x, lanes_of(F32)))
half_to_float = _function(FLOATS, _emit_half_to_float)
float_to_half = _function(INTS, _emit_float_to_half)
reduce_add = _function(int32, _reduction("add"))
# Non-negative floats are ordered like their bits, with inf and then NaN on top.
reduce_absmax = _function(float32, lambda builder, bits: builder.bitcast(_reduction("smax")(builder, bits), F32))


@intrinsic
def splat(typing: Any, scalar: TypeOf) -> Any:
    vector = FLOATS if isinstance(scalar, types.Float) else INTS
    return vector(vector.element), lambda context, builder, signature, args: repeat(builder, *args)


@intrinsic
def lane_ids(typing: Any) -> Any:
    return INTS(), lambda *_: ir.Constant(lanes_of(I32), list(range(LANES)))


@intrinsic
def where(typing: Any, mask: TypeOf, chosen: TypeOf, otherwise: TypeOf) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:])[1])

    return chosen(mask, chosen, otherwise), emit


@intrinsic
def keep_if(typing: Any, values: TypeOf, counts: TypeOf) -> Any:
    """Zero the integers whose count is zero. No count may be negative."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if X86 and not AVX512:  # which has no masks, and for which LLVM would take three instructions
            return _by_register(builder, "llvm.x86.avx2.psign.d", I32, *args)
        return builder.select(builder.icmp_signed("==", args[1], args[1].type(None)), args[1], args[0])

    return INTS(INTS, INTS), emit


@intrinsic
def fma(typing: Any, left: TypeOf, right: TypeOf, addend: TypeOf) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return call(
            builder, f"llvm.fma.v{LANES}f32", lanes_of(F32), *_operands(context, builder, signature.args, args)[1]
        )

    return FLOATS(left, right, addend), emit


def _extremum(symbol: str) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector, (left, right) = _operands(context, builder, signature.args, args)
        compare = builder.fcmp_ordered if vector == FLOATS else builder.icmp_signed
        return builder.select(compare(symbol, left, right), left, right)

    def define(typing: Any, left: TypeOf, right: TypeOf) -> Any:
        return left(left, right), emit

    return intrinsic(define)


maximum, minimum = _extremum(">"), _extremum("<")  # both return the second argument if either is NaN


@intrinsic(prefer_literal=True)
def swap_lanes(typing: Any, values: TypeOf, distance: TypeOf) -> Any:
    """Give each lane `i` the value of lane `i ^ distance`."""
    order = [(lane ^ distance.literal_value) % LANES for lane in range(LANES)]
    return values(values, distance), lambda context, builder, signature, args: shuffle(builder, args[0], args[0], order)


@intrinsic
def dot4(typing: Any, sums: TypeOf, unsigned: TypeOf, signed: TypeOf) -> Any:
    """Add to each lane the dot product of its four unsigned bytes and its four signed ones. Never saturates."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if VNNI:
            return _by_register(builder, f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}", I32, *args)
        # Emulate VNNI, so that any machine can test the kernels that use it.
        even, odd = ([_words(builder, args[1], odd, False), _words(builder, args[2], odd, True)] for odd in (0, 1))
        return builder.add(args[0], builder.add(_dot2(builder, *even), _dot2(builder, *odd)))

    return INTS(INTS, INTS, INTS), emit


@intrinsic
def dot4_saturating(typing: Any, sums: TypeOf, unsigned: TypeOf, signed: TypeOf) -> Any:
    """`dot4` for x86 without VNNI. It is exact only if each pair of products sums to a value that fits in int16."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = _by_register(builder, name, I16, *(builder.bitcast(arg, lanes_of(I8, 4 * LANES)) for arg in args[1:]))
        return builder.add(args[0], _dot2(builder, pairs, _WORDS([1] * 2 * LANES)))

    return INTS(INTS, INTS, INTS), emit


@intrinsic
def dot2(typing: Any, sums: TypeOf, left: TypeOf, right: TypeOf) -> Any:
    """Add to each lane the dot product of its two signed 16-bit words in `left` and its two in `right`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.add(args[0], _dot2(builder, *(builder.bitcast(arg, _WORDS) for arg in args[1:])))

    return INTS(INTS, INTS, INTS), emit


@intrinsic
def subtract_words(typing: Any, left: TypeOf, right: TypeOf) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.bitcast(builder.sub(*(builder.bitcast(arg, _WORDS) for arg in args)), lanes_of(I32))

    return INTS(INTS, INTS), emit


def _words(builder: ir.IRBuilder, values: ir.Value, odd: int, signed: bool) -> ir.Value:
    words, eight = builder.bitcast(values, _WORDS), _WORDS([8] * 2 * LANES)
    return (builder.ashr if signed else builder.lshr)(words if odd else builder.shl(words, eight), eight)


# Each lane's signed bytes 0 and 2, or 1 and 3, as two words.
even_bytes = _function(INTS, lambda builder, x: builder.bitcast(_words(builder, x, 0, True), x.type))
odd_bytes = _function(INTS, lambda builder, x: builder.bitcast(_words(builder, x, 1, True), x.type))


def _dot2(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    if X86:
        name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
        return _by_register(builder, name, I32, left, right)
    wide = lanes_of(I32, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (shuffle(builder, products, products, list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.add(even, odd)


@intrinsic(prefer_literal=True)
def registers(typing: Any, count: TypeOf) -> Any:
    """Allocate an array of integer vectors. LLVM keeps it in registers once the loops that index it are unrolled."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return cgutils.alloca_once(builder, lanes_of(I32), size=count.literal_value)

    return types.CPointer(INTS)(count), emit
