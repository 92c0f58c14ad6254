"""Rounding an update into existing codes, so that one far smaller than a code is kept on average.

All tensors here are `[out, in]`. `steps` is an update in units of its row's scale, after smoothing and rotation.
"""

import math

import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE

_SEED = 0x5EED_D17E
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly over [0, 1)
_DITHER_RANGE = 1 - 2**-11  # short of 1, so that fp32 error in a whole number of steps moves no code
_NEW_PEAK = 120  # of a row that gets a new scale. The headroom spares a growing adapter many more.
_LEAST_GAIN = 2**-4
_RESCALING_REST = 2**-4  # the most of an edit that the rows' factors leave unexplained, if it only rescales
_LARGEST_EDIT = 2  # in codes, rms
_LEAST_ALIGNMENT = 0.015  # rounding to nearest loses about twice this fraction of an update


def add_steps(codes: Tensor, scale: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and scales after an update. Adding `-steps` next restores both, in rows that stay in range.

    Repeated updates need different dithers, or the same few codes would move every time. An update and its inverse
    need the same one. So each moves its row's scale by one ULP, in a direction that flips with the update's sign,
    and the lower of the two scales selects the dither. Copies and checkpoints then need no other state.
    """
    dither = _dither(steps)
    direction = (steps * dither).sum(dim=1).sign()
    moved = torch.nextafter(scale, scale * 2**direction)
    lower = torch.minimum(scale, moved)
    phase = ((lower.view(torch.int32) % 2**12) * _GOLDEN_RATIO).frac()
    return _round(codes, moved, steps, (dither + phase[:, None]).frac_())


def follow_edit(codes: Tensor, scale: Tensor, steps: Tensor, is_fp32: bool) -> tuple[Tensor, Tensor, Tensor] | None:
    """Like `add_steps`, if the new values were computed from these codes, so that nearest rounding would be biased.

    The edit may also multiply each row by a factor, as DoRA and IA3 do.

    Returns:
        A mask of the rows that were edited and not replaced, with their codes and scales. None for unrelated values.
    """
    values = codes.float()
    gain = 1 + (steps * values).sum(dim=1) / values.square().sum(dim=1).clamp(min=1)
    gain = torch.where((gain > _LEAST_GAIN) & (gain * scale > MIN_SCALE), gain, 1)
    rest = (steps - (gain[:, None] - 1) * values) / gain[:, None]
    rows = rest.square().mean(dim=1) < (values.square().mean(dim=1) / 4).clamp(max=_LARGEST_EDIT**2)
    # Unrelated weights have zeros in common, and a row's peak is a whole code by construction.
    telling = rows[:, None] & (steps != 0) & (codes != 0) & (values.abs() < 127)
    count = int(telling.sum())
    chance = max(_LEAST_ALIGNMENT * count, 5 * math.sqrt(count / 2))  # five standard deviations
    plain = _alignment(steps[telling], is_fp32)
    with_gain = _alignment(rest[telling], is_fp32) - 2 * int(rows.sum())  # a fitted gain aligns some by itself
    if max(plain, with_gain) <= chance:
        return None
    is_rescaling = rest[rows].norm() < _RESCALING_REST * steps[rows].norm()  # a factor such as 2 aligns both ways
    if plain >= with_gain and not is_rescaling:
        return rows, *add_steps(codes[rows], scale[rows], steps[rows])
    return rows, *_round(codes[rows], (scale * gain)[rows], rest[rows], _dither(rest)[rows])


def _alignment(steps: Tensor, is_fp32: bool) -> float:
    """How far the steps' fractional parts are from uniform, as a count. It is about 0 for unrelated values.

    A 16-bit float has a grid of its own, which leaves only one sign of an edit: a crowd around the old codes.
    """
    first, second = (float(torch.cos(2 * math.pi * harmonic * steps).sum()) for harmonic in (1, 2))
    return max(abs(first), abs(second)) if is_fp32 else first


def _dither(like: Tensor) -> Tensor:
    """Uniform values in [0, 1) that are the same in every call, on every rank and device."""
    generator = torch.Generator().manual_seed(_SEED)
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device)


def _round(codes: Tensor, scale: Tensor, steps: Tensor, dither: Tensor) -> tuple[Tensor, Tensor]:
    new = codes + steps.sign() * (steps.abs() + 0.5 + (dither - 0.5) * _DITHER_RANGE).floor_()
    exact = codes + steps
    peak = exact.abs().amax(dim=1)
    # A new scale rounds the whole row again, which costs more than clipping its peak by one code.
    refit = ((peak > 128) | (peak < 64)) & steps.any(dim=1)
    new_scale = torch.where(refit, (scale * peak / _NEW_PEAK).clamp(min=MIN_SCALE), scale)
    new[refit] = (exact[refit] * (scale / new_scale)[refit, None]).round_()
    return new.clamp_(-127, 127).to(torch.int8), new_scale
