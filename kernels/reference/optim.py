"""What every optimizer's step shares: master weights, stochastic rounding and its noise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..optim import EXPONENT_BITS, FP16_TINY, INDEX_STRIDE, SEED_STRIDE, STEP_STRIDE, ULP, StepOperands


def step_chunks(step_chunk: Callable[[StepOperands, Any], None], batch: Sequence[StepOperands], options: Any) -> None:
    """Step each chunk. A skipped step is taken and undone, since reading `found_inf` would wait for the device."""
    chunks = (chunk for tensors in batch if tensors.param.numel() for chunk in tensors.chunks(options.block_size))
    for chunk in chunks:
        written = chunk._replace(step=None).written()
        backups = [] if options.found_inf is None else [tensor.clone() for tensor in written]
        step_chunk(chunk, options)
        for tensor, backup in zip(written, backups, strict=False):
            tensor.copy_(torch.where(options.found_inf.reshape(()) != 0, backup, tensor))


def load_grad(tensors: StepOperands, grad_scale: Tensor | None) -> Tensor:
    grad = tensors.grad.float()
    return grad if grad_scale is None else grad * grad_scale.to(grad).reshape(()).reciprocal()


def _ulp(param: Tensor) -> Tensor:
    ulp_at_one, floor = ULP[param.dtype]
    return (param.float().view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp(min=floor) * ulp_at_one


def join_master(param: Tensor, corrections: Sequence[Tensor]) -> Tensor:
    """The parameter in fp32, with its master-weight correction if it has one."""
    if not corrections:
        return param.float()
    high, *low = (correction.int() for correction in corrections)
    correction = high * 256 + (low[0] & 0xFF if low else 0)
    return param.float() + correction * 2.0**-16 * _ulp(param)


def split_master(values: Tensor, param: Tensor, corrections: Sequence[Tensor], carry: Tensor | int) -> None:
    """Round fp32 `values` into the parameter, and store the error. `carry` is added to a low byte that is dropped."""
    param.copy_(values)
    correction = ((values - param) / _ulp(param) * 2.0**16).nan_to_num(0.0).round().int()
    if len(corrections) == 1:
        correction = correction + carry
    correction = correction.clamp(-(2**15), 2**15 - 1)
    for destination, byte in zip(corrections, [correction >> 8, (correction << 24) >> 24], strict=False):
        destination.copy_(byte)


def load_param(tensors: StepOperands) -> Tensor:
    return join_master(tensors.param, tensors.corrections)


def store_param(tensors: StepOperands, values: Tensor, noise: Tensor, stochastic_round: bool) -> None:
    """Round fp32 `values` into the parameter, and store the rounding error in its corrections, if any."""
    if tensors.corrections:
        split_master(values, tensors.param, tensors.corrections, carry=(noise >> 8) & 0xFF)
        return
    if tensors.param.dtype == torch.bfloat16 and stochastic_round:
        values = _truncate(values, noise & 0xFFFF, 16)
    elif tensors.param.dtype == torch.float16 and stochastic_round:
        # Adding the least normal number gives a subnormal one that number's exponent, and so fp16's spacing.
        shift = torch.where(values.abs() < FP16_TINY, FP16_TINY, 0.0).copysign(values)
        values = _truncate(values + shift, (noise & 0xFFFF) >> 3, 13) - shift
    tensors.param.copy_(values)


def _truncate(values: Tensor, carry: Tensor, dropped_bits: int) -> Tensor:
    truncated = (values.view(torch.int32) + carry) & -(1 << dropped_bits)
    return torch.where(values.isnan(), values, truncated.view(torch.float32))


def rounding_noise(tensors: StepOperands, rows: int, columns: int) -> Tensor:
    """int32 noise for each element. It depends on the index in the full parameter, and so not on the sharding."""
    device = tensors.param.device
    step = 0 if tensors.step is None else tensors.step.long()
    row_starts = torch.arange(rows, device=device)[:, None] * tensors.index_stride + tensors.first_index
    by_row = row_starts * INDEX_STRIDE + (tensors.seed * SEED_STRIDE + step * STEP_STRIDE)
    return wrap_to_int32(by_row + torch.arange(columns, device=device) * INDEX_STRIDE)


def wrap_to_int32(values: Tensor) -> Tensor:
    """Reduce int64 values modulo 2³², overwriting them. Some devices' own conversion saturates."""
    return values.add_(2**31).bitwise_and_(0xFFFF_FFFF).sub_(2**31).int()
