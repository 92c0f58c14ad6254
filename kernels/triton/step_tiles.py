"""What every fused step does with a tile of blocks: finding it, and loading and storing its parameter and moments."""

import triton
import triton.language as tl

from .. import optim
from . import step_table as fields
from .block_codes import SIGNED_ZERO, block_scales, decode, encode, locate
from .floats import narrow, round_stochastically, widen
from .master_weights import load_master, store_correction
from .step_table import pointer_at

TILES_PER_PROGRAM = tl.constexpr(8)  # they share the cost of searching the table
DITHER_PER_NOISE = tl.constexpr(optim.DITHER_PER_NOISE)
_INDEX_STRIDE, _STEP_STRIDE = tl.constexpr(optim.INDEX_STRIDE), tl.constexpr(optim.STEP_STRIDE)


@triton.jit
def shape_of(entry: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    rows, columns = tl.load(entry + fields.ROWS), tl.load(entry + fields.COLUMNS)
    if ALIGNED:
        columns = tl.multiple_of(columns, 16)
    return rows, columns


@triton.jit
def moment_pointers(entry: tl.tensor, INDEX: tl.constexpr, QUANTIZED: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    values = pointer_at(entry + fields.MOMENTS + INDEX, tl.uint8 if QUANTIZED else tl.float32, ALIGNED)
    return values, pointer_at(entry + fields.SCALES + INDEX, tl.float32, False)


@triton.jit
def correction_pointers(entry: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    highs = pointer_at(entry + fields.CORRECTIONS, tl.int8, ALIGNED)
    return highs, pointer_at(entry + fields.CORRECTIONS + 1, tl.int8, ALIGNED)


@triton.jit
def noise_of(entry: tl.tensor, step: tl.tensor) -> tl.tuple:
    """The rounding noise of a tensor's first element, and what each row adds to it."""
    first = tl.load(entry + fields.NOISE).to(tl.uint32) + step.to(tl.uint32) * _STEP_STRIDE
    return first, tl.load(entry + fields.ROW_NOISE).to(tl.uint32)


@triton.jit
def later_noise(noise: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return noise + (steps.to(tl.uint32) * _STEP_STRIDE).to(tl.int32, bitcast=True)


@triton.jit
def block_range(entry: tl.tensor, HEIGHT: tl.constexpr, BLOCK_DTYPE: tl.constexpr) -> tl.tuple:
    """The start and the end of this program's blocks."""
    start = (tl.program_id(0) - tl.load(entry + fields.FIRST_PROGRAM)) * (HEIGHT * TILES_PER_PROGRAM)
    end = tl.minimum(start + HEIGHT * TILES_PER_PROGRAM, tl.load(entry + fields.BLOCKS))
    return start.to(BLOCK_DTYPE), end.to(BLOCK_DTYPE)


@triton.jit
def locate_tile(block: tl.tensor, shape: tl.tuple, noises: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the tile of a column of block indices, and its elements' rounding noise.

    A tile is the elements' offsets and their mask, and then the blocks' indices and theirs.
    """
    rows, columns = shape
    row, column, mask = locate(block, rows, columns, WIDTH)
    tile = row * columns + column, mask, block, row < rows
    noise = noises[0] + row.to(tl.uint32) * noises[1] + column.to(tl.uint32) * _INDEX_STRIDE
    return tile, noise.to(tl.int32, bitcast=True)


@triton.jit
def widen_param(param: tl.tensor, corrections: tl.tuple, tile: tl.tuple, BYTES: tl.constexpr) -> tl.tensor:
    """The parameter in fp32, with its master-weight correction if it has one."""
    if BYTES:
        return load_master(param, (corrections[0] + tile[0], corrections[1] + tile[0]), tile[1], BYTES)
    else:
        return widen(param)


@triton.jit
def store_param(
    params: tl.tensor,
    corrections: tl.tuple,
    tile: tl.tuple,
    master: tl.tensor,
    noise: tl.tensor,
    STOCHASTIC: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    offsets, mask = tile[0], tile[1]
    dtype: tl.constexpr = params.dtype.element_ty
    param = round_stochastically(master, noise & 0xFFFF, dtype) if STOCHASTIC else narrow(master, dtype)
    tl.store(params + offsets, param, mask)
    if BYTES:
        store_correction(master, param, noise, (corrections[0] + offsets, corrections[1] + offsets), mask, BYTES)


@triton.jit
def load_moment(pointers: tl.tuple, tile: tl.tuple, factor: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        codes = tl.load(values + offsets, mask, other=SIGNED_ZERO if SIGNED else 0)
        return decode(codes, tl.load(scales + block, block_mask, other=0.0) * factor, SIGNED)
    else:
        return tl.load(values + offsets, mask, other=0.0) * factor


@triton.jit
def store_moment(
    pointers: tl.tuple, tile: tl.tuple, moment: tl.tensor, keep: tl.tensor, dither: tl.tensor, SIGNED: tl.constexpr
) -> None:
    values, scales = pointers
    offsets, mask, block, block_mask = tile
    if values.dtype.element_ty == tl.uint8:
        kept = tl.where(keep, moment, 0.0)
        scale = block_scales(kept)
        tl.store(scales + block, scale, block_mask)
        tl.store(values + offsets, encode(kept, scale, dither, SIGNED), mask)
    else:
        tl.store(values + offsets, moment, mask)
