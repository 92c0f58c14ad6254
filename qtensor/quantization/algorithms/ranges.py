"""From an input's statistics to its smoothing, scale and zero point, with room for text that was not seen."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.hadamard import rotate
from ..calibration.statistics import InputStatistics, coarse
from ..config import Int8StaticConfig
from ..layer_scales import LayerScales
from .smoothing import Channels, balance, balance_rotated, by_strength

# Each channel's range is widened, in quadrature, by a multiple of the median channel's. That costs little: the largest
# channels set the noise, and they are steady from one text to the next. The multiple grows with the median channel's
# peak-to-rms ratio, since the rarer its large values, the likelier that other text has far larger ones.
_PLAIN_CREST = 5  # the ratio at which that multiple is 1
_HEADROOM_POWER = 1.5
_ROTATED_HEADROOM = 1.1
_SMALLEST_RANGE = 2.0**-40
_ZERO_POINTS = 32  # how many are tried


class Problem(NamedTuple):
    statistics: InputStatistics
    weight: Tensor  # [out, in]: some rows of all the layers that read this input
    groups: Tensor
    config: Int8StaticConfig

    def static(self) -> LayerScales:
        rotation, symmetric = self.config._rotation, self.config.symmetric
        if rotation > 1:
            peaks = self.statistics.peak
            smoothing = self._smooth(peaks)
            # The scale is a guess, until the rotated input is measured.
            blocks = [block.square().mean().sqrt() for block in (peaks * smoothing).split(rotation)]
            return LayerScales(smoothing, rotation, float(torch.stack(blocks).max() / 127))
        below, above = _widened(self.statistics)
        # For each share of the codes that might lie above zero, how far each channel would reach.
        shares = torch.tensor([[0.5]]) if symmetric else torch.arange(1, _ZERO_POINTS)[:, None] / _ZERO_POINTS
        reaches = torch.maximum(above / shares, below / (1 - shares))
        smoothing = self._smooth(reaches[(reaches.square() @ self.weight.square().sum(dim=0)).argmin()])
        return LayerScales(smoothing, 1, *_scale_and_zero_point(below * smoothing, above * smoothing, symmetric))

    def dynamic(self) -> LayerScales:
        # Per-token steps call for the peaks of typical tokens. But the few huge tokens depend on the weights of their
        # own channels, which the true peaks keep precise. The geometric mean serves both.
        reach = (self.statistics.unit_peak * self.statistics.typical_rms).sqrt() * self.statistics.peak.sqrt()
        return LayerScales(self._smooth(reach + reach.median()), self.config._rotation)

    def relief(self, static: LayerScales, dynamic: LayerScales) -> float:
        """The share of the noise that goes if `dynamic` takes the place of `static`."""
        before = 0.0 if dynamic is static else self.noise(static)
        return max(0.0, 1 - self.noise(dynamic) / before) if before else 0.0

    def noise(self, scales: LayerScales) -> float:
        """The variance that rounding is expected to add to the output, as a share of the output's own."""
        assert scales.smoothing is not None
        energy, weight = self.statistics.typical_energy, rotate(self.weight / scales.smoothing, scales.rotation)
        smoothed_energy = energy @ scales.smoothing.square()
        if scales.input_scale is None:
            peak = (self.statistics.unit_peak * scales.smoothing).median() * self.statistics.typical_rms
            step = peak / 127
        else:
            step = torch.tensor(scales.input_scale)
        noise = step**2 * weight.square().sum() + (weight.abs().amax(dim=1) / 127).square().sum() * smoothed_energy
        return float((noise / 12 / (self.weight.square().sum(dim=0) @ energy)).nan_to_num(0.0, 0.0))

    def _smooth(self, reach: Tensor) -> Tensor:
        smooth = self.config.smooth
        if smooth is False or not reach.any():
            return torch.ones_like(reach)
        floor = torch.clamp(reach.max() * 2.0**-16, min=_SMALLEST_RANGE)
        channels = Channels(reach.clamp(min=floor), self.statistics.typical_energy, self.groups)
        if smooth is not True:
            smoothing = by_strength(channels, self.weight, smooth)
        elif self.config._rotation > 1:
            smoothing = balance_rotated(channels, self.weight, self.config._rotation)
        else:
            smoothing = balance(channels, self.weight)
        return coarse(smoothing / smoothing.median(), 5)  # near 1, so that it can be folded into an fp16 norm


def fit_rotated(scales: LayerScales, rotated: InputStatistics, symmetric: bool) -> None:
    below, above = -rotated.low * _ROTATED_HEADROOM, rotated.high * _ROTATED_HEADROOM
    scales.input_scale, scales.zero_point = _scale_and_zero_point(below, above, symmetric)


def _widened(statistics: InputStatistics) -> tuple[Tensor, Tensor]:
    """How far each channel may go below zero and above it."""
    below, above = (-statistics.low).clamp(min=0), statistics.high.clamp(min=0)
    live = statistics.unit_energy > 0
    if not live.any():
        return below, above
    crest = (statistics.unit_peak / (statistics.unit_energy / statistics.tokens).sqrt())[live].median()
    headroom = (crest / _PLAIN_CREST) ** _HEADROOM_POWER
    return below.hypot(headroom * below[live].median()), above.hypot(headroom * above[live].median())


def _scale_and_zero_point(below: Tensor, above: Tensor, symmetric: bool) -> tuple[float, int]:
    low, high = max(float(below.max()), 0.0), max(float(above.max()), 0.0)
    if low + high < _SMALLEST_RANGE:  # nothing but zeros was seen, so any scale would do
        return 1 / 127, 0
    scale = float(coarse(torch.tensor(max(low, high) / 127 if symmetric else (low + high) / 255), 8))
    return scale, 0 if symmetric else round(low / scale) - 128
