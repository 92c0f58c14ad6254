"""Choosing the smoothing factor of each input channel.

Multiplying a channel by `s`, and dividing its weights by `s`, leaves a layer's output unchanged but moves rounding
noise between the two. With the input's range held at 1, the variance that the noise adds to the output is

    input step² / 12 × Σₖ ‖weight[:, k]‖² / sₖ²  +  Σₙ row step[n]² / 12 × Σₖ sₖ² × mean(xₖ²)

where a row's step follows its largest smoothed weight. `balance` minimizes that, with one correction: a row's noise
levels off at its signal, once its other weights all round to zero. Massive activations are read by a few such rows,
which would otherwise keep their channels large and every other channel coarse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ITERATIONS = 30
_SOFT_MAX_POWER = 16  # a row's maximum is approximated by this p-norm, so that an iteration is two GEMVs
_WEIGHT_CREST = 6  # a row's largest weight over its rms. Blocks differ in size, so it is twice that of normal values.
_MIN_DUAL = 0.1  # relative to uniform. It keeps headroom in the blocks that were quiet during calibration.
_MAX_SHRINK = 256  # no channel is shrunk below the range divided by this, even if no weight reads it


class InputChannels(NamedTuple):
    """The per-channel quantities of an input that smoothing depends on."""

    range: Tensor  # smoothing must keep this at or below 1
    energy: Tensor  # the mean square
    groups: Tensor  # channels with the same number must get the same factor


def smoothquant(channels: InputChannels, weight: Tensor, strength: float) -> Tensor:
    """Return the factors of SmoothQuant (arXiv 2211.10438), where `strength` is α."""
    columns = _reduce_groups(weight.abs().amax(dim=0), channels.groups, "amax")
    columns = columns.clamp(min=columns.max() / _MAX_SHRINK**2) if columns.any() else columns + 1
    return columns ** (1 - strength) / _reduce_groups(channels.range, channels.groups, "amax") ** strength


def balance(channels: InputChannels, weight: Tensor) -> Tensor:
    """Return the factors that minimize the noise, where a range of 1 spans all 255 steps."""
    limit = 1 / _reduce_groups(channels.range, channels.groups, "amax").double()
    # From here on each factor is a fraction of its limit, and the weights have a largest magnitude of 1.
    weight = weight.abs() / limit
    energy = channels.energy * limit**2
    if not (weight.any() and energy.any()):
        return limit.float()
    weight /= weight.max()
    squares = weight.square()
    peaks, columns = weight.max(dim=1)
    row_signal = (squares @ energy - peaks.square() * energy[columns]).clamp(min=0)  # a row's peak is stored exactly
    column_energy = squares.sum(dim=0)
    powers = weight.pow_(_SOFT_MAX_POWER)
    fraction = torch.ones_like(limit)
    for _ in range(_ITERATIONS):
        gains = fraction**-_SOFT_MAX_POWER
        row_sums = (powers @ gains).clamp(min=torch.finfo(powers.dtype).tiny)
        row_steps = row_sums ** (2 / _SOFT_MAX_POWER) / 127**2
        signal = energy * fraction**2
        row_steps *= (row_signal / (row_signal + row_steps * signal.sum() / 12)).nan_to_num(0.0) ** 2  # its slope
        upward = column_energy / (fraction * 255) ** 2 + (row_steps / row_sums) @ powers * gains * signal.sum()
        downward = signal * row_steps.sum()
        ratio = _reduce_groups(upward, channels.groups, "sum") / _reduce_groups(downward, channels.groups, "sum")
        fraction = (fraction * ratio.nan_to_num(1.0) ** (2 / _SOFT_MAX_POWER)).clamp(1 / _MAX_SHRINK, 1)
    return (limit * fraction).float()


def balance_rotated(channels: InputChannels, weight: Tensor, block: int) -> Tensor:
    """Return the factors that minimize the noise of a rotated layer, where a block's channels add up in energy.

    Both terms of the noise are then proportional to Σₖ ‖weight[:, k]‖² / sₖ². Given a dual variable for each
    block's bound on the input's range, the best factors have a closed form, so the duals are iterated.
    """
    blocks = torch.arange(weight.shape[1], device="cpu") // block
    columns = weight.double().square().sum(dim=0)
    columns = columns.clamp(min=columns.max() / _MAX_SHRINK**4) if columns.any() else columns + 1
    peaks = channels.range.double().square() / block
    energy = channels.energy * _WEIGHT_CREST**2 / len(blocks)
    duals = torch.ones(int(blocks[-1]) + 1, dtype=torch.float64, device="cpu")
    for _ in range(_ITERATIONS):
        squares = (columns / (duals[blocks] / duals.sum() * peaks + energy)).sqrt()
        ranges = torch.zeros_like(duals).index_add_(0, blocks, peaks * squares)
        duals = (duals * ranges / (duals @ ranges)).clamp(min=_MIN_DUAL / len(duals))
    return squares.sqrt().float()


def _reduce_groups(values: Tensor, groups: Tensor, reduction: str) -> Tensor:
    """Give each channel the reduction over its group."""
    return torch.zeros_like(values).scatter_reduce(0, groups, values, reduction)[groups]
