"""Muon's orthogonalization, which must not lift the rounding noise of 8-bit momentum into an update.

The iteration multiplies small singular values by about 500. In the null space of a momentum of low rank, such as an
idle expert's, those are all noise. So partway through, when the large ones are near 1 and the noise is still small,
the small ones are dropped to the extent that noise explains their energy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDING_ENERGY = 8e-5  # of one rounding to the signed power table, as a share of a block's
_MOST_ROUNDINGS = 50  # a slower momentum changes by less than a code, and those errors add up more slowly
_FILTER_GAIN = 30  # how far small singular values have grown when they are told from the large ones
_LEAST_EIGENVALUE = 0.25


def rounding_noise(momentum: float) -> float:
    """The share of an 8-bit momentum's energy that the roundings of earlier steps account for."""
    kept = momentum * momentum
    return _ROUNDING_ENERGY * kept / max(1 - kept, 1 / _MOST_ROUNDINGS)


def newton_schulz(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float, noise: float) -> Tensor:
    """Push a matrix's singular values toward 1. It is overwritten, and a share `noise` of its energy may be noise."""
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    filter_step = next((step for step in range(steps) if a**step >= _FILTER_GAIN), None) if noise and c else None
    with torch.autocast(matrix.device.type, enabled=False):
        wide = matrix.T if is_tall else matrix  # so that the Gram matrix is the smaller one
        norm = wide.norm()
        divisor = norm.clamp(min=eps)
        wide.div_(divisor)
        for step in range(steps):
            gram = wide @ wide.T
            polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            if step == filter_step:
                noise_energy = noise * (a**step * (norm / divisor).float()).square()
                squared = torch.add(polynomial, gram, alpha=-b - 2 * c).div_(c)  # (1 − gram)², with no matmul
                squared.diagonal().add_(1)
                fourth = squared @ squared
                projector = fourth @ fourth  # near 1 for the small singular values, and near 0 for the converged
                polynomial.sub_(projector.mul_(_noise_weight(projector, gram, noise_energy, wide.shape[1])), alpha=a)
            wide = torch.addmm(wide, polynomial, wide, beta=a)
    return wide.T if is_tall else wide


def _noise_weight(projector: Tensor, gram: Tensor, noise_energy: Tensor, columns: int) -> Tensor:
    """Return the multiple of the projector that removes the small singular values as far as they are noise."""
    rows, small = len(gram), projector.diagonal().sum(dtype=torch.float32)
    # Noise along a large singular value's row or column only tilts it.
    expected = noise_energy * (small / rows) * ((columns - rows + small) / columns)
    found = _inner(projector, gram)
    share = torch.where(found > expected, (expected / found).square(), 1)
    mean_eigenvalue = (_inner(projector, projector) / small).nan_to_num(1.0)  # below 1, since the noise is not 0
    return share / mean_eigenvalue.clamp(_LEAST_EIGENVALUE, 1)


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=1).sum(dtype=torch.float32)
