"""Reading and writing raw memory from compiled code. Addresses are integers, and indices count elements."""

from typing import Any

import torch
from llvmlite import ir
from numba import float32, int64, types, uint16
from numba.extending import intrinsic

from .runtime import inline
from .target import LANES, cgutils
from .vectors import (
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    TypeOf,
    Vec,
    bits_of,
    call,
    float_to_half,
    from_bits,
    half_to_float,
    lanes_of,
    repeat,
    shuffle,
    where,
)

# A float tensor's dtype is a run-time value, so that one compiled kernel serves them all.
FP32, BF16, FP16 = range(3)
DTYPE_IDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pointer(builder: ir.IRBuilder, element: ir.Type, address: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index])


def _masked(builder: ir.IRBuilder, verb: str, vector: ir.VectorType, count: ir.Value) -> tuple[str, ir.Value]:
    """The name of LLVM's masked load or store, and a mask of the first `count` lanes."""
    mask = builder.icmp_signed("<", lanes_of(I32)(list(range(LANES))), repeat(builder, builder.trunc(count, I32)))
    return f"llvm.masked.{verb}.v{LANES}{vector.element.intrinsic_name}.p0", mask


def _emit_load(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    element = signature.args[0].instance_type
    vector = lanes_of(context.get_value_type(element))
    pointer = builder.bitcast(_pointer(builder, vector.element, args[1], args[2]), vector.as_pointer())
    padding = repeat(builder, args[4]) if len(args) == 5 else vector(None)
    slot = cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", args[3], I64(LANES)), likely=True) as (full, masked):
        with full:
            builder.store(builder.load(pointer, align=1), slot)
        with masked:
            name, mask = _masked(builder, "load", vector, args[3])
            builder.store(call(builder, name, vector, pointer, I32(1), mask, padding), slot)
    if element.bitwidth == 32:
        return builder.load(slot)
    return (builder.sext if element.signed else builder.zext)(builder.load(slot), lanes_of(I32))


@intrinsic
def load(typing: Any, dtype: TypeOf, address: TypeOf, index: TypeOf, count: TypeOf) -> Any:
    """Load up to `count` elements, and zero the remaining lanes. Narrow integers widen to int32."""
    return (FLOATS if dtype.instance_type == float32 else INTS)(dtype, int64, int64, int64), _emit_load


@intrinsic
def load_padded(typing: Any, dtype: TypeOf, address: TypeOf, index: TypeOf, count: TypeOf, pad: TypeOf) -> Any:
    """Load up to `count` integers, and fill the remaining lanes with `pad`."""
    return INTS(dtype, int64, int64, int64, dtype.instance_type), _emit_load


@intrinsic
def load_columns(typing: Any, address: TypeOf, row_bytes: TypeOf) -> Any:
    """Load four adjacent columns of an int32 matrix of `LANES` rows. Shuffles stay within groups of four lanes."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        def join(rows: range) -> ir.Value:
            if len(rows) == 1:
                start = builder.add(args[0], builder.mul(args[1], I64(rows[0])))
                return builder.load(builder.inttoptr(start, lanes_of(I32, 4).as_pointer()), align=1)
            half = len(rows) // 2
            return shuffle(builder, join(rows[:half]), join(rows[half:]), list(range(4 * len(rows))))

        vectors = [join(range(first, LANES, 4)) for first in range(4)]
        zips = [[lane // 4 * 4 + start + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, 2)]
        for _ in range(2):
            vectors = [shuffle(builder, vectors[i], vectors[i + 2], order) for i in range(2) for order in zips]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(INTS, 4)(int64, int64), emit


@intrinsic
def store(typing: Any, dtype: TypeOf, address: TypeOf, index: TypeOf, count: TypeOf, values: TypeOf) -> Any:
    """Store the first `count` lanes. Integers are truncated to the width of `dtype`."""
    element = dtype.instance_type

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vector = lanes_of(context.get_value_type(element))
        pointer = builder.bitcast(_pointer(builder, vector.element, args[1], args[2]), vector.as_pointer())
        narrowed = args[4] if element.bitwidth == 32 else builder.trunc(args[4], vector)
        with builder.if_else(builder.icmp_signed(">=", args[3], I64(LANES)), likely=True) as (full, masked):
            with full:
                builder.store(narrowed, pointer, align=1)
            with masked:
                name, mask = _masked(builder, "store", vector, args[3])
                call(builder, name, ir.VoidType(), narrowed, pointer, I32(1), mask)

    return types.void(dtype, int64, int64, int64, values), emit


@intrinsic
def read(typing: Any, dtype: TypeOf, address: TypeOf, index: TypeOf) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.load(_pointer(builder, context.get_value_type(signature.return_type), *args[1:]), align=1)

    return dtype.instance_type(dtype, int64, int64), emit


@intrinsic
def write(typing: Any, dtype: TypeOf, address: TypeOf, index: TypeOf, value: TypeOf) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.store(args[3], _pointer(builder, args[3].type, args[1], args[2]), align=1)

    return types.void(dtype, int64, int64, dtype.instance_type), emit


@intrinsic
def prefetch(typing: Any, address: TypeOf) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for_reading, into_l2, as_data = I32(0), I32(2), I32(1)
        pointer = builder.inttoptr(args[0], I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, as_data)

    return types.void(int64), emit


@intrinsic(prefer_literal=True)
def scratch(typing: Any, elements: TypeOf) -> Any:
    """Allocate stack space for that many 32-bit elements, and return its address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        space = cgutils.alloca_once(builder, lanes_of(I32), size=-(-elements.literal_value // LANES))
        return builder.ptrtoint(space, I64)

    return int64(elements), emit


@inline
def float_size(dtype_id: int) -> int:
    return 4 if dtype_id == FP32 else 2


@inline
def load_float(dtype_id: int, address: int, index: int, count: int) -> Vec:
    if dtype_id == FP32:
        return load(float32, address, index, count)
    halves = load(uint16, address, index, count)
    return from_bits(halves << 16) if dtype_id == BF16 else half_to_float(halves)


@inline
def store_bf16(address: int, index: int, count: int, values: Vec, offset: Vec) -> None:
    """Store as bf16, adding `offset` to the low 16 bits before truncating."""
    store(uint16, address, index, count, where(values == values, (bits_of(values) + offset) >> 16, 0x7FC0))


@inline
def store_float(dtype_id: int, address: int, index: int, count: int, values: Vec) -> None:
    """Store as a float dtype, rounding to nearest with ties to even."""
    if dtype_id == FP32:
        store(float32, address, index, count, values)
    elif dtype_id == BF16:
        store_bf16(address, index, count, values, ((bits_of(values) >> 16) & 1) + 0x7FFF)
    else:
        store(uint16, address, index, count, float_to_half(values))
