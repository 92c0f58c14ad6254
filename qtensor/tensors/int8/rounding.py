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
_USEFUL_GAIN = 0.9  # the most of a row's update that may remain after its factor
_LARGEST_UPDATE = 2  # in codes, rms. A row that changes more is quantized afresh.
_NEGLIGIBLE_LOSS = 0.03  # the fraction of a row's update that rounding to nearest may lose


def add_steps(codes: Tensor, scale: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and scales after an update. Adding `-steps` next restores both, in rows that stay in range."""
    return _round(codes, steps, *_next_dither(scale, steps))


def merge_steps(codes: Tensor, scale: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Like `add_steps`, for an update that may also multiply each row by a factor, which the row's scale takes over.

    Returns:
        A mask of the rows whose update is small, with their codes and scales.
    """
    values = codes.float()
    gain = 1 + (steps * values).sum(dim=1) / values.square().sum(dim=1).clamp(min=1)
    rest = (steps - (gain[:, None] - 1) * values) / gain[:, None]
    is_useful = rest.abs().sum(dim=1) < _USEFUL_GAIN * steps.abs().sum(dim=1)
    is_rescaled = is_useful & (gain > _LEAST_GAIN) & (gain * scale > MIN_SCALE)
    steps = torch.where(is_rescaled[:, None], rest, steps)

    moved, dither = _next_dither(scale, steps)
    scale = torch.where(is_rescaled, scale * gain, moved)
    # The inverse update needs the same dither, and a scale that took a factor can no longer select it.
    dither[is_rescaled] = _dither(steps)[is_rescaled]
    loss = ((steps - steps.round()) * steps).sum(dim=1).abs()
    dither[loss < _NEGLIGIBLE_LOSS * steps.square().sum(dim=1)] = 0.5  # to nearest, which adds less noise

    rows = steps.square().mean(dim=1) < (values.square().mean(dim=1) / 4).clamp(max=_LARGEST_UPDATE**2)
    return rows, *_round(codes[rows], steps[rows], scale[rows], dither[rows])


def _next_dither(scale: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales after an update, and its dither.

    Repeated updates need different dithers, or the same few codes would move every time. An update and its inverse
    need the same one. So each moves its row's scale by one ULP, in a direction that flips with the update's sign,
    and the lower of the two scales selects the dither. Copies and checkpoints then need no other state.
    """
    dither = _dither(steps)
    direction = (steps * dither).sum(dim=1).sign()
    moved = torch.nextafter(scale, scale * 2**direction)
    lower = torch.minimum(scale, moved)
    phase = ((lower.view(torch.int32) % 2**12) * _GOLDEN_RATIO).frac()
    return moved, (dither + phase[:, None]).frac_()


def _dither(like: Tensor) -> Tensor:
    """Uniform values in [0, 1) that are the same in every call, on every rank and device."""
    generator = torch.Generator().manual_seed(_SEED)
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device)


def _round(codes: Tensor, steps: Tensor, scale: Tensor, dither: Tensor) -> tuple[Tensor, Tensor]:
    new = codes + steps.sign() * (steps.abs() + 0.5 + (dither - 0.5) * _DITHER_RANGE).floor_()
    exact = codes + steps
    peak = exact.abs().amax(dim=1)
    # A new scale rounds the whole row again, which costs more than clipping its peak by one code.
    refit = ((peak > 128) | (peak < 64)) & steps.any(dim=1)
    new_scale = torch.where(refit, (scale * peak / _NEW_PEAK).clamp(min=MIN_SCALE), scale)
    new[refit] = (exact[refit] * (scale / new_scale)[refit, None]).round_()
    return new.clamp_(-127, 127).to(torch.int8), new_scale
