"""Muon's orthogonalization, which must not lift the rounding noise of 8-bit momentum into an update.

The iteration multiplies small singular values by about 500. In the null space of a momentum of low rank, such as an
idle expert's, those are all noise. So partway through, when the large ones are near 1 and the noise is still small,
the small ones are dropped to the extent that noise explains their energy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDING_VARIANCE = 3.5e-5  # of one rounding to the signed power table, over |value| × its block's largest
_MOST_ROUNDINGS = 50  # a slower momentum changes by less than a code, and those errors add up more slowly
_FILTER_GAIN = 30  # how far small singular values have grown when they are told from the large ones
_ROOTS = 0.6, 1.3  # of the quadratic that is least between 0.46 and 1.44, where the large ones' squares then lie
_LEAST_CONVERGED = 0.4
_LEAST_EIGENVALUE = 0.25


def rounding_noise(momentum: float) -> float:
    """The variance that earlier steps' roundings leave in an 8-bit momentum, over |value| × its block's largest."""
    kept = momentum * momentum
    return _ROUNDING_VARIANCE * kept / max(1 - kept, 1 / _MOST_ROUNDINGS)


def newton_schulz(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float, noise: float) -> Tensor:
    """Push a matrix's singular values toward 1. It is overwritten. `noise` is its `rounding_noise`, or 0."""
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    filter_step = next((step for step in range(steps) if a**step >= _FILTER_GAIN), None) if noise and c else None
    with torch.autocast(matrix.device.type, enabled=False):
        wide = matrix.T if is_tall else matrix  # so that the Gram matrix is the smaller one
        wide.div_(wide.norm().clamp(min=eps))
        for step in range(steps):
            gram = wide @ wide.T
            polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            if step == filter_step:
                projector = _small_projector(gram, polynomial, b, c)
                short, long = projector.diagonal(), _small_share_of_columns(wide)
                expected = _noise_between(matrix, *((long, short) if is_tall else (short, long)))
                weight = _noise_weight(projector, gram, expected * (noise * a ** (2 * step)))
                polynomial.sub_(projector.mul_(weight), alpha=a)
            wide = torch.addmm(wide, polynomial, wide, beta=a)
    return wide.T if is_tall else wide


def _small_projector(gram: Tensor, polynomial: Tensor, b: float, c: float) -> Tensor:
    """Return a matrix that is near 1 for the small singular values, and near 0 for the converged, by one matmul."""
    low, high = _ROOTS
    # (1 − gram / low)(1 − gram / high), from polynomial = b gram + c gram²
    quadratic = torch.add(polynomial, gram, alpha=-b - c * (low + high)).div_(c * low * high)
    quadratic.diagonal().add_(1)
    return quadratic @ quadratic


def _small_share_of_columns(wide: Tensor) -> Tensor:
    """How much of each column lies outside the converged singular vectors. One may be such a vector by itself."""
    converged = wide.square().sum(dim=0)
    return torch.where(converged < _LEAST_CONVERGED, 1 - converged, 0)


def _noise_between(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sum |value| × its row's largest over these shares of the rows and columns. Other noise only tilts a vector."""
    sizes = matrix.abs()
    largest = sizes.amax(dim=1).float()
    return (sizes.mul_(columns).sum(dim=1) * largest * rows).sum()


def _noise_weight(projector: Tensor, gram: Tensor, expected: Tensor) -> Tensor:
    """Return the multiple of the projector that removes the small singular values as far as they are noise."""
    found = _inner(projector, gram)
    share = torch.where(found > expected, (expected / found).square(), 1)
    small = projector.diagonal().sum(dtype=torch.float32)
    mean_eigenvalue = (_inner(projector, projector) / small).nan_to_num(1.0)  # below 1, since the noise is not 0
    return share / mean_eigenvalue.clamp(_LEAST_EIGENVALUE, 1)


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=1).sum(dtype=torch.float32)
