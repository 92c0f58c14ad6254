"""Running statistics of an input. Their size does not depend on the number of batches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE, row_chunks


class InputStatistics(NamedTuple):
    """Immutable per-channel statistics of a layer's input.

    A few tokens are hundreds of times as large as the rest, and would dominate a plain average. So the `unit_`
    fields are taken over tokens that are first normalized to an rms of 1.
    """

    low: Tensor
    high: Tensor
    unit_peak: Tensor
    unit_energy: Tensor  # a sum of squares
    log_rms: Tensor  # a scalar sum
    tokens: Tensor  # a scalar count, without tokens that are all zero
    log_moments: Tensor  # the logarithms of the sums of rms⁴ and of rms⁸

    @staticmethod
    def of(rows: Tensor) -> "InputStatistics":
        """Compute the statistics of a `[tokens, channels]` matrix, a chunk of rows at a time."""
        chunks = (InputStatistics._of_chunk(rows[chunk].float()) for chunk in row_chunks(*rows.shape))
        return functools.reduce(InputStatistics.merge, chunks)

    @staticmethod
    def _of_chunk(rows: Tensor) -> "InputStatistics":
        rms = torch.linalg.vector_norm(rows, dim=1, keepdim=True) * rows.shape[1] ** -0.5
        squares = (rows / rms.clamp(min=MIN_SCALE)).square_()
        live = rms > MIN_SCALE
        log_rms = torch.where(live, rms.log(), 0).sum()
        logs = rms.clamp(min=MIN_SCALE).log()
        log_moments = torch.cat([4 * logs, 8 * logs], dim=1).logsumexp(dim=0)
        unit_peak, unit_energy = squares.amax(0).sqrt(), squares.sum(0)
        return InputStatistics(rows.amin(0), rows.amax(0), unit_peak, unit_energy, log_rms, live.sum(), log_moments)

    def merge(self, other: "InputStatistics") -> "InputStatistics":
        return InputStatistics(
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
            torch.maximum(self.unit_peak, other.unit_peak),
            self.unit_energy + other.unit_energy,
            self.log_rms + other.log_rms,
            self.tokens + other.tokens,
            torch.logaddexp(self.log_moments, other.log_moments),
        )

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.high, -self.low)

    @property
    def large_tokens(self) -> Tensor:
        """The effective number of tokens that are large enough to set a peak. Often that is one for each sequence."""
        return (2 * self.log_moments[0] - self.log_moments[1]).exp()

    @property
    def typical_rms(self) -> Tensor:
        return (self.log_rms / self.tokens.clamp(min=1)).exp()

    @property
    def typical_energy(self) -> Tensor:
        """The mean square of each channel, in a token of typical size."""
        return self.unit_energy / self.tokens.clamp(min=1) * self.typical_rms**2
