"""Intel's Advanced Matrix Extensions: eight tile registers, here each of 16 rows of 64 bytes.

A thread calls `configure` before it uses them, and `release` afterwards. A register is named by a literal number.
"""

from typing import Any

from llvmlite import ir
from numba import int32, int64, types
from numba.extending import intrinsic

from .memory import scratch, store, write
from .runtime import inline
from .target import LANES
from .vectors import I8, TypeOf, call, splat

ROWS, ROW_BYTES = 16, 64


def _emitter(name: str, *registers: TypeOf) -> Any:
    """Emit an instruction on these registers. Any further arguments are an address and the bytes between its rows."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        memory = list(args[len(registers) :])
        memory[:1] = [builder.inttoptr(address, I8.as_pointer()) for address in memory[:1]]
        call(builder, f"llvm.x86.{name}", ir.VoidType(), *(I8(each.literal_value) for each in registers), *memory)

    return emit


@intrinsic
def _load_configuration(typing: Any, address: TypeOf) -> Any:
    return types.void(int64), _emitter("ldtilecfg")


@inline
def configure() -> None:
    configuration = scratch(LANES)
    store(int32, configuration, 0, LANES, splat(0))
    write(int32, configuration, 0, 1)  # the palette
    store(int32, configuration, 4, 4, splat(ROW_BYTES * 0x0001_0001))
    store(int32, configuration, 12, 2, splat(ROWS * 0x0101_0101))
    _load_configuration(configuration)


@intrinsic
def release(typing: Any) -> Any:
    return types.void(), _emitter("tilerelease")


@intrinsic(prefer_literal=True)
def zero(typing: Any, tile: TypeOf) -> Any:
    return types.void(tile), _emitter("tilezero", tile)


@intrinsic(prefer_literal=True)
def load_tile(typing: Any, tile: TypeOf, address: TypeOf, stride: TypeOf) -> Any:
    return types.void(tile, int64, int64), _emitter("tileloadd64", tile)


@intrinsic(prefer_literal=True)
def stream_tile(typing: Any, tile: TypeOf, address: TypeOf, stride: TypeOf) -> Any:
    """Load rows that will not be read again soon, so that they evict less from the L1 cache."""
    return types.void(tile, int64, int64), _emitter("tileloaddt164", tile)


@intrinsic(prefer_literal=True)
def store_tile(typing: Any, tile: TypeOf, address: TypeOf, stride: TypeOf) -> Any:
    return types.void(tile, int64, int64), _emitter("tilestored64", tile)


@intrinsic(prefer_literal=True)
def dot(typing: Any, sums: TypeOf, signed: TypeOf, unsigned: TypeOf) -> Any:
    """Add the matmul of a tile of signed bytes and one of unsigned bytes, which has a column in each lane."""
    return types.void(sums, signed, unsigned), _emitter("tdpbsud", sums, signed, unsigned)
