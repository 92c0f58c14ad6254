"""What every optimizer's step shares: master weights, stochastic rounding and its noise."""

import torch
from torch import Tensor

from ..optim import EXPONENT_BITS, INDEX_STRIDE, SEED_STRIDE, STEP_STRIDE, ULP, StepOperands


def _ulp(param: Tensor) -> Tensor:
    ulp_at_one, floor = ULP[param.dtype]
    return (param.float().view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp(min=floor) * ulp_at_one


def load_param(tensors: StepOperands) -> Tensor:
    """The parameter in fp32, with its master-weight correction if it has one."""
    if not tensors.corrections:
        return tensors.param.float()
    high, *low = (correction.int() for correction in tensors.corrections)
    correction = high * 256 + (low[0] & 0xFF if low else 0)
    return tensors.param.float() + correction * 2.0**-16 * _ulp(tensors.param)


def store_param(tensors: StepOperands, values: Tensor, noise: Tensor, stochastic_round: bool) -> None:
    """Round fp32 `values` into the parameter, and store the rounding error in its corrections, if any."""
    if tensors.param.dtype == torch.bfloat16 and stochastic_round and not tensors.corrections:
        truncated = (values.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF
        values = torch.where(values.isnan(), values, truncated.view(torch.float32))
    tensors.param.copy_(values)
    if not tensors.corrections:
        return
    correction = ((values - tensors.param) / _ulp(tensors.param) * 2.0**16).nan_to_num(0.0).round().int()
    if len(tensors.corrections) == 1:
        correction = correction + ((noise >> 8) & 0xFF)  # the low byte is dropped, so round stochastically
    correction = correction.clamp(-(2**15), 2**15 - 1)
    for destination, byte in zip(tensors.corrections, [correction >> 8, (correction << 24) >> 24], strict=False):
        destination.copy_(byte)


def rounding_noise(tensors: StepOperands, rows: int, columns: int) -> Tensor:
    """int32 noise for each element. It depends on the index in the full parameter, and so not on the sharding."""
    device = tensors.param.device
    row_starts = torch.arange(rows, device=device)[:, None] * tensors.index_stride + tensors.first_index
    index = row_starts + torch.arange(columns, device=device)
    noise = tensors.seed * SEED_STRIDE + index * INDEX_STRIDE + tensors.step.long() * STEP_STRIDE
    return (((noise + 2**31) & 0xFFFF_FFFF) - 2**31).int()
