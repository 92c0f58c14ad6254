"""What calibration remembers of a layer's input. Its size does not depend on the number of batches."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.blocks import MIN_SCALE, row_chunks


class InputStatistics(NamedTuple):
    """Of each channel, unless it is a scalar.

    A few tokens are hundreds of times as large as the rest, and would drown them in any plain average. So all but
    the range is taken over tokens that are first scaled to an rms of 1.
    """

    low: Tensor
    high: Tensor
    unit_peak: Tensor
    unit_energy: Tensor  # a sum of squares
    log_rms: Tensor  # a scalar sum
    tokens: Tensor  # a scalar, which leaves out tokens that are all zero

    @staticmethod
    def of(rows: Tensor) -> "InputStatistics":
        merged, *others = (InputStatistics._of_slab(rows[slab].float()) for slab in row_chunks(*rows.shape))
        for other in others:
            merged = merged.merge(other)
        return merged

    @staticmethod
    def _of_slab(rows: Tensor) -> "InputStatistics":
        rms = torch.linalg.vector_norm(rows, dim=1, keepdim=True) * rows.shape[1] ** -0.5
        squares, counted = (rows / rms.clamp(min=MIN_SCALE)).square_(), rms > MIN_SCALE
        log_rms, tokens = torch.where(counted, rms.log(), 0).sum(), counted.sum()
        return InputStatistics(rows.amin(0), rows.amax(0), squares.amax(0).sqrt(), squares.sum(0), log_rms, tokens)

    def merge(self, other: "InputStatistics") -> "InputStatistics":
        return InputStatistics(
            torch.minimum(self.low, other.low),
            torch.maximum(self.high, other.high),
            torch.maximum(self.unit_peak, other.unit_peak),
            self.unit_energy + other.unit_energy,
            self.log_rms + other.log_rms,
            self.tokens + other.tokens,
        )

    @property
    def is_finite(self) -> bool:
        return all(field.isfinite().all() for field in self)

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.high, -self.low)

    @property
    def typical_rms(self) -> Tensor:
        return (self.log_rms / self.tokens.clamp(min=1)).exp()

    @property
    def typical_energy(self) -> Tensor:
        """The mean square of each channel, in a token of typical size."""
        return self.unit_energy / self.tokens.clamp(min=1) * self.typical_rms**2


def coarse(values: Tensor, bits: int) -> Tensor:
    """Rounded up to that many significant bits, of which bf16 holds 8.

    Activations differ in their last bits from one sharding or machine to another. Scales should not.
    """
    mantissa, exponent = values.frexp()
    return torch.ldexp((mantissa * 2**bits - 2**-6).ceil(), exponent - bits)
