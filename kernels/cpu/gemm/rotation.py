"""The block Hadamard rotation of a chunk of a row: first the stages within each vector, and then those between them."""

from numba import float32

from ...hadamard import BUTTERFLY_GAIN
from ..simd.memory import load, store, store_float
from ..simd.runtime import inline
from ..simd.target import LANES
from ..simd.vectors import Vec, fma, lane_ids, swap_lanes, to_float, where


@inline
def _butterfly(values: Vec, partners: Vec, half: int, rotation: int, count: int) -> Vec:
    if half >= min(rotation, LANES):
        return values
    mixed = fma(values, 1 - to_float(lane_ids() & half) * (2 / half), partners) * BUTTERFLY_GAIN
    return mixed if count >= LANES else where(to_float(lane_ids()) < count - count % (2 * half), mixed, values)


@inline
def rotate_lanes(values: Vec, rotation: int, count: int) -> Vec:
    """Apply the stages within a vector that starts `count` elements before the row ends."""
    if rotation > 1:
        values = _butterfly(values, swap_lanes(values, 1), 1, rotation, count)
        values = _butterfly(values, swap_lanes(values, 2), 2, rotation, count)
        values = _butterfly(values, swap_lanes(values, 4), 4, rotation, count)
        values = _butterfly(values, swap_lanes(values, 8), 8, rotation, count)
    return values


@inline
def rotate_vectors(chunk: int, width: int, rotation: int) -> None:
    """Apply the stages between vectors, in place."""
    half = LANES
    while half < rotation:
        for group in range(0, width - 2 * half + 1, 2 * half):
            for k in range(group, group + half, LANES):
                low, high = load(float32, chunk, k, LANES), load(float32, chunk, k + half, LANES)
                store(float32, chunk, k, LANES, (low + high) * BUTTERFLY_GAIN)
                store(float32, chunk, k + half, LANES, (low - high) * BUTTERFLY_GAIN)
        half *= 2


@inline
def store_unrotated(chunk: int, width: int, rotation: int, smoothing: int, dtype_id: int, output: int) -> None:
    """Undo the rotation of a chunk in place, and store it times the smoothing."""
    for k in range(0, width if rotation > 1 else 0, LANES):
        store(float32, chunk, k, LANES, rotate_lanes(load(float32, chunk, k, LANES), rotation, width - k))
    rotate_vectors(chunk, width, rotation)
    for k in range(0, width, LANES):
        values = load(float32, chunk, k, LANES) * load(float32, smoothing, k, width - k)
        store_float(dtype_id, output, k, width - k, values)
