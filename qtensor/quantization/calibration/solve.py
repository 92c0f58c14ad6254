"""The solve stage: from statistics to smoothing, scales and zero points, with headroom for unseen data.

Everything here is a pure function of tensors and options. It never sees the model.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithms.smoothing import InputChannels, balance, balance_rotated, smoothquant
from ..attention_scales import SMALLEST_SCALE, AttentionScales
from ..config import Int8Config
from ..layer_scales import LayerScales
from .statistics import InputStatistics

_BASE_CREST = 5  # the crest factor (peak / rms) at which the headroom is one median channel's range
_HEADROOM_POWER = 1.5
_FLOOR_QUANTILE = 0.95  # the headroom is at most this quantile of the channels' ranges
_ENOUGH_TOKENS = 256  # the peaks of fewer are extrapolated to this many
_ROTATED_HEADROOM = 1.1
_ATTENTION_HEADROOM = 0.5  # each channel's range grows by this fraction of the median range in its head
_SMALLEST_RANGE = 2.0**-40
_ZERO_POINTS = 32  # how many are tried


class ScaleSolver(NamedTuple):
    """Chooses the scales of one input.

    Attributes:
        statistics: The input's statistics.
        weight: `[N, K]`, a sample of the rows of all layers that read the input.
        groups: `[K]`. Channels with the same number get the same smoothing.
        config: The options.
    """

    statistics: InputStatistics
    weight: Tensor
    groups: Tensor
    config: Int8Config

    def static(self) -> LayerScales:
        """Per-tensor scales. With a rotation, the input scale is an estimate until `fit_rotated` replaces it."""
        rotation, symmetric = self.config._rotation, self.config.symmetric
        if rotation > 1:
            peaks = _raised(self.statistics.peak)
            smoothing = self._smooth(peaks)
            blocks = [block.square().mean().sqrt() for block in (peaks * smoothing).split(rotation)]
            return LayerScales(smoothing, rotation, float(torch.stack(blocks).max() / 127))
        below, above = _widened(self.statistics)
        # The range that each channel needs, for each fraction of the codes that might lie above zero.
        fractions = (
            torch.tensor([[0.5]], device="cpu")
            if symmetric
            else torch.arange(1, _ZERO_POINTS, device="cpu")[:, None] / _ZERO_POINTS
        )
        ranges = torch.maximum(above / fractions, below / (1 - fractions))
        # Every channel has the same say. A massive one-sided one would otherwise leave the rest no codes below zero.
        smoothing = self._smooth(ranges[ranges.clamp(min=_SMALLEST_RANGE).log().sum(dim=1).argmin()])
        return LayerScales(smoothing, 1, *_scale_and_zero_point(below * smoothing, above * smoothing, symmetric))

    def dynamic(self) -> LayerScales:
        """Smoothing for per-token scales.

        Those call for the peaks of typical tokens. But the few outlier tokens depend on the weights of their own
        channels, which the true peaks keep precise. The geometric mean of the two serves both.
        """
        if self.config._rotation > 1:
            return LayerScales(self._smooth(_raised(self.statistics.peak)), self.config._rotation)
        ranges = (self.statistics.unit_peak * self.statistics.typical_rms).sqrt() * self.statistics.peak.sqrt()
        return LayerScales(self._smooth(2 * _raised(ranges)))  # a symmetric scale spans both signs

    def _smooth(self, ranges: Tensor) -> Tensor:
        smooth = self.config.smooth
        if smooth is False or not ranges.any():
            return torch.ones_like(ranges)
        floor = torch.clamp(ranges.max() * 2.0**-16, min=_SMALLEST_RANGE)
        channels = InputChannels(ranges.clamp(min=floor), self.statistics.typical_energy, self.groups)
        if smooth is not True:
            smoothing = smoothquant(channels, self.weight, smooth)
        elif self.config._rotation > 1:
            smoothing = balance_rotated(channels, self.weight, self.config._rotation)
        else:
            smoothing = balance(channels, self.weight)
        return _round_up(smoothing / smoothing.median(), 5)  # near 1, so that it can be folded into an fp16 norm


def fit_rotated(scales: LayerScales, rotated: InputStatistics, symmetric: bool) -> LayerScales:
    """Return `scales` with the input scale and zero point that the statistics of the rotated input call for."""
    below, above = -rotated.low * _ROTATED_HEADROOM, rotated.high * _ROTATED_HEADROOM
    return LayerScales(scales.smoothing, scales.rotation, *_scale_and_zero_point(below, above, symmetric))


def solve_attention(peaks: list[Tensor], partners: Tensor) -> AttentionScales:
    """Choose one layer's scales from the `[heads, head dim]` maxima of its queries, keys and values.

    A rotary embedding rotates pairs of channels, some so slowly that calibration sees a single angle. So both
    channels of a key's pair get the pair's radius as their range. `partners` comes from `watch_rotary`.
    """
    query, key, value = peaks
    key = torch.where(partners == torch.arange(len(partners), device="cpu"), key, key.hypot(key[:, partners]))
    return AttentionScales(_attention_scale(query).amax(dim=1), _attention_scale(key), _attention_scale(value))


def _attention_scale(peak: Tensor) -> Tensor:
    widened = peak + _ATTENTION_HEADROOM * peak.median(dim=1, keepdim=True).values
    return _round_up(widened / 127, 6).clamp(min=SMALLEST_SCALE)


def _raised(peaks: Tensor) -> Tensor:
    """Add the median live channel's peak, in quadrature.

    A ReLU's channel may be silent throughout calibration. Smoothing would magnify it without bound, and on the first
    token where it fires, a rotation would spread that over its block.
    """
    return peaks.hypot(peaks[peaks > 0].median()) if peaks.any() else peaks


def _widened(statistics: InputStatistics) -> tuple[Tensor, Tensor]:
    """Each channel's range below zero and above it, widened in quadrature by a multiple of the median channel's.

    That costs little: the largest channels set the noise, and they are steady from one text to the next. The multiple
    grows with the median crest factor: the rarer large values are, the likelier that other text has far larger ones.
    """
    below, above = (-statistics.low).clamp(min=0), statistics.high.clamp(min=0)
    live = statistics.unit_energy > 0
    if not live.any():
        return below, above
    crest = (statistics.unit_peak / (statistics.unit_energy / statistics.tokens).sqrt())[live].median()
    headroom = (crest / _BASE_CREST) ** _HEADROOM_POWER
    # A few tokens cannot show how large values get. If only a few are large, any channel may be the next one's peak.
    margin, unseen = _shortfall(statistics.tokens), math.sqrt(_shortfall(statistics.large_tokens) ** 2 - 1)

    def widen(side: Tensor) -> Tensor:
        floor = torch.minimum(headroom * side[live].median(), side[live].quantile(_FLOOR_QUANTILE))
        typical_peak = torch.minimum(statistics.peak[live].median(), side.max())  # a ReLU has nothing below zero
        return margin * side.hypot(torch.maximum(floor, unseen * typical_peak))

    return widen(below), widen(above)


def _shortfall(tokens: Tensor) -> float:
    """The median peak of enough tokens over that of these, for values with an exponential tail. It is at least 1."""
    seen, enough = (-math.log1p(-(0.5 ** (1 / count))) for count in (max(1.0, float(tokens)), _ENOUGH_TOKENS))
    return max(1.0, enough / seen)


def _scale_and_zero_point(below: Tensor, above: Tensor, symmetric: bool) -> tuple[float, int]:
    low, high = max(float(below.max()), 0.0), max(float(above.max()), 0.0)
    if low + high < _SMALLEST_RANGE:  # only zeros were seen, so any scale will do
        return 1 / 127, 0
    scale = float(_round_up(torch.tensor(max(low, high) / 127 if symmetric else (low + high) / 255, device="cpu"), 8))
    return scale, 0 if symmetric else round(low / scale) - 128


def _round_up(values: Tensor, bits: int) -> Tensor:
    """Round up to `bits` significant bits, of which bf16 holds 8.

    Activations differ by a few ULPs from one sharding or machine to another. Scales should not.
    """
    mantissa, exponent = values.frexp()
    return torch.ldexp((mantissa * 2**bits - 2**-6).ceil(), exponent - bits)
