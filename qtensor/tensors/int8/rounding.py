"""Rounding an update into existing codes, so that one far smaller than a code is kept on average.

All tensors here are `[out, in]`. `steps` is an update in units of its row's scale, after smoothing and rotation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE

_HASH_FACTORS = 0x2C1B_3C6D, 0x297A_2D39, 0x7FEB_352D
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly over [0, 1)
_DITHER_RANGE = 1 - 2**-11  # short of 1, so that fp32 error in a whole number of steps moves no code
_NEW_PEAK = 120  # of a row that gets a new scale. The headroom spares a growing adapter many more.
_LEAST_GAIN = 2**-4
_USEFUL_GAIN = 0.9  # the most of a row's update that may remain after its factor
_LARGEST_UPDATE = 2  # in codes, rms. A row that changes more is quantized afresh.
_NEGLIGIBLE_LOSS = 0.03  # the fraction of a row's update that rounding to nearest may lose


class Rows(NamedTuple):
    """Some output channels of a weight."""

    ids: Tensor  # their places in the weight
    codes: Tensor
    scale: Tensor
    clipped: Tensor  # the steps that earlier updates could not take, because a code was at ±127

    def select(self, mask: Tensor) -> "Rows":
        return Rows(*(field[mask] for field in self))


def add_steps(rows: Rows, steps: Tensor) -> Rows:
    """Return the rows after an update. Adding `-steps` next restores them, if they stay in range."""
    scale, dither = _next_dither(rows.scale, steps, _dither(rows))
    return _round(rows._replace(scale=scale), steps, dither)


def merge_steps(rows: Rows, steps: Tensor) -> tuple[Tensor, Rows]:
    """Like `add_steps`, for an update that may also multiply each row by a factor, which the row's scale takes over.

    Returns:
        A mask of the rows whose update is small, and those rows after it.
    """
    scale = rows.scale
    values = rows.codes.float()
    gain = 1 + (steps * values).sum(dim=1) / values.square().sum(dim=1).clamp(min=1)
    rest = (steps - (gain[:, None] - 1) * values) / gain[:, None]
    is_useful = rest.abs().sum(dim=1) < _USEFUL_GAIN * steps.abs().sum(dim=1)
    is_rescaled = is_useful & (gain > _LEAST_GAIN) & (gain * scale.abs() > MIN_SCALE)
    steps = torch.where(is_rescaled[:, None], rest, steps)

    fixed_dither = _dither(rows)
    moved, dither = _next_dither(scale, steps, fixed_dither)
    scale = torch.where(is_rescaled, scale * gain, moved)
    # The inverse update needs the same dither, and a scale that took a factor can no longer select it.
    dither[is_rescaled] = fixed_dither[is_rescaled]
    loss = ((steps - steps.round()) * steps).sum(dim=1).abs()
    dither[loss < _NEGLIGIBLE_LOSS * steps.square().sum(dim=1)] = 0.5  # to nearest, which adds less noise

    is_small = steps.square().mean(dim=1) < (values.square().mean(dim=1) / 4).clamp(max=_LARGEST_UPDATE**2)
    return is_small, _round(rows._replace(scale=scale).select(is_small), steps[is_small], dither[is_small])


def _next_dither(scale: Tensor, steps: Tensor, dither: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales after an update, and its dither.

    Repeated updates need different dithers, or the same few codes would move every time. An update and its inverse
    need the same one. So each moves its row's scale by one ULP, in a direction that flips with the update's sign,
    and the lower of the two scales selects the dither. Copies and checkpoints then need no other state.
    """
    direction = (steps * dither).sum(dim=1).sign()
    moved = torch.nextafter(scale, scale * 2**direction)
    lower = torch.minimum(scale, moved)
    phase = ((lower.view(torch.int32) % 2**12) * _GOLDEN_RATIO).frac()
    return moved, (dither + phase[:, None]).frac_()


def _dither(rows: Rows) -> Tensor:
    """Uniform values in [0, 1): a hash of each code's place, which is the same on every rank and device."""
    columns = torch.arange(rows.codes.shape[1], dtype=torch.int32, device=rows.codes.device)
    bits = rows.ids.int()[:, None] * _HASH_FACTORS[0] + columns
    for factor in _HASH_FACTORS:
        bits *= factor
        bits ^= (bits >> 16) & 0xFFFF
    return (bits & 0xFF_FFFF).float() / 2**24


def _round(rows: Rows, steps: Tensor, dither: Tensor) -> Rows:
    is_updated = steps.any(dim=1)
    steps = steps + rows.clipped
    new = rows.codes + steps.sign() * (steps.abs() + 0.5 + (dither - 0.5) * _DITHER_RANGE).floor_()
    exact = rows.codes + steps
    peak = exact.abs().amax(dim=1)
    clipped = exact - exact.clamp(-127, 127)
    # A new scale rounds the whole row again, which costs more than putting off up to one code.
    refit = ((clipped.abs().sum(dim=1) > 1) | (peak < 64)) & is_updated
    scale = torch.where(refit, (rows.scale.abs() * peak / _NEW_PEAK).clamp(min=MIN_SCALE), rows.scale)
    new[refit] = (exact[refit] * (rows.scale / scale)[refit, None]).round_()
    clipped[refit] = 0
    return Rows(rows.ids, new.clamp_(-127, 127).to(torch.int8), scale, clipped)
