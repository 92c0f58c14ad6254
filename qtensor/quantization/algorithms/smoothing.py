"""Choosing the multiplier of each input channel.

Multiplying a channel by `s`, and dividing its weights by `s`, leaves a layer's output as it was but moves rounding
noise between the two. With the input's range held at 1, the variance that the noise adds to the output is

    input step² / 12 × Σₖ ‖weight[:, k]‖² / sₖ²  +  Σₙ row step[n]² / 12 × Σₖ sₖ² × mean(xₖ²)

where a row's step follows its largest smoothed weight. That is convex in log s, and `balance` descends it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDS = 30
_SOFT_MAX_POWER = 16  # a row's maximum is taken as this norm, which makes each round two matrix-vector products
_WEIGHT_CREST = 6  # a row's largest weight over its rms. Blocks differ in size, so it is twice that of normal values.
_LEAST_BLAME = 0.1  # of an equal share. It keeps room in the blocks that were quiet during calibration.
_LARGEST_SLACK = 256  # no channel is shrunk to less than this share of the range, even if no weight reads it


class Channels(NamedTuple):
    """The input of some layers, by channel."""

    reach: Tensor  # the multiplier must keep this at or below 1
    energy: Tensor  # the mean square
    groups: Tensor  # channels with the same number must get the same multiplier


def by_strength(channels: Channels, weight: Tensor, strength: float) -> Tensor:
    """SmoothQuant's rule (arXiv 2211.10438), in which `strength` is α."""
    columns = _shared(weight.abs().amax(dim=0), channels.groups, "amax")
    columns = columns.clamp(min=columns.max() / _LARGEST_SLACK**2) if columns.any() else columns + 1
    return columns ** (1 - strength) / _shared(channels.reach, channels.groups, "amax") ** strength


def balance(channels: Channels, weight: Tensor) -> Tensor:
    """The multipliers with the least noise, where a reach of 1 spans all 255 steps."""
    limit = 1 / _shared(channels.reach, channels.groups, "amax").double()
    # From here on each multiplier is a share of its limit, and the weights have a largest magnitude of 1.
    weight, energy = weight.abs() / limit, channels.energy * limit**2
    if not (weight.any() and energy.any()):
        return limit.float()
    weight /= weight.max()
    column_energy, powers = weight.square().sum(dim=0), weight.pow_(_SOFT_MAX_POWER)
    share = torch.ones_like(limit)
    for _ in range(_ROUNDS):
        gains = share**-_SOFT_MAX_POWER
        row_sums = (powers @ gains).clamp(min=torch.finfo(powers.dtype).tiny)
        row_steps = row_sums ** (2 / _SOFT_MAX_POWER) / 127**2
        signal = energy * share**2
        wants_more = column_energy / (share * 255) ** 2 + (row_steps / row_sums) @ powers * gains * signal.sum()
        wants_less = signal * row_steps.sum()
        pull = _shared(wants_more, channels.groups, "sum") / _shared(wants_less, channels.groups, "sum")
        share = (share * pull.nan_to_num(1.0) ** (2 / _SOFT_MAX_POWER)).clamp(1 / _LARGEST_SLACK, 1)
    return (limit * share).float()


def balance_rotated(channels: Channels, weight: Tensor, block: int) -> Tensor:
    """The same for a rotated layer, in which a block's channels add up in energy, on both sides.

    Both terms of the noise are then proportional to Σₖ ‖weight[:, k]‖² / sₖ². Given each block's share of the blame
    for the input's range, the best multipliers have a closed form, so it is the shares that are iterated.
    """
    columns, blocks = weight.double().square().sum(dim=0), torch.arange(weight.shape[1]) // block
    columns = columns.clamp(min=columns.max() / _LARGEST_SLACK**4) if columns.any() else columns + 1
    peaks, energy = channels.reach.double().square() / block, channels.energy * _WEIGHT_CREST**2 / len(blocks)
    blame = torch.ones(int(blocks[-1]) + 1, dtype=torch.float64)
    for _ in range(_ROUNDS):
        squares = (columns / (blame[blocks] / blame.sum() * peaks + energy)).sqrt()
        ranges = torch.zeros_like(blame).index_add_(0, blocks, peaks * squares)
        blame = (blame * ranges / (blame @ ranges)).clamp(min=_LEAST_BLAME / len(blame))
    return squares.sqrt().float()


def _shared(values: Tensor, groups: Tensor, reduction: str) -> Tensor:
    return torch.zeros_like(values).scatter_reduce(0, groups, values, reduction)[groups]
