"""Every kernel in plain torch. This defines the right answer, and runs on any device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import ActivationQuantizer, unfused_linear
from ..adam import AdamOptions
from ..blocks import MIN_SCALE, SIGNED_LEVELS, SIGNED_ZERO, UNSIGNED_LEVELS, code_table, matrix_shape, row_chunks, scale_shape
from ..optim import DITHER_PER_NOISE, EXPONENT_BITS, INDEX_STRIDE, LAST_PLACE, SEED_STRIDE, STEP_STRIDE, StepOperands

# 512 × 255 × 128 < 2²⁴, so fp32 sums this many integer products exactly. Few devices have an integer matmul.
_EXACT_DEPTH = 512


def quantize_blocks(values: Tensor, qmap: str, signed: bool, block_size: int) -> tuple[Tensor, Tensor]:
    """Codes and scales for a matrix, rounded to nearest. Values that are not finite become zero."""
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    scale = values.new_empty(scale_shape(values.shape, block_size), dtype=torch.float32)
    for rows in row_chunks(*values.shape):
        finite = values[rows].float().nan_to_num(0.0, 0.0, 0.0)
        codes[rows], scale[rows] = _encode(finite, qmap, signed, block_size, 0.0)
    return codes, scale


def dequantize_blocks(codes: Tensor, scale: Tensor, qmap: str, signed: bool, block_size: int) -> Tensor:
    table = code_table(qmap, signed, codes.device)
    values = scale.new_empty(codes.shape)
    for rows in row_chunks(*codes.shape):
        values[rows] = table[codes[rows].int()] * _per_element(scale[rows], block_size, codes.shape[1])
    return values


def _per_element(per_block: Tensor, block_size: int, columns: int) -> Tensor:
    return per_block.repeat_interleave(min(block_size, columns), dim=1)[:, :columns]


def _encode(values: Tensor, qmap: str, signed: bool, block_size: int, dither: Tensor | float) -> tuple[Tensor, Tensor]:
    """The power tables round a magnitude's root to the nearest code, after adding `dither` to it."""
    columns = values.shape[1]
    magnitudes = values.abs() if signed else values.clamp(min=0)
    blocks = F.pad(magnitudes, (0, -columns % block_size)).view(*scale_shape(values.shape, block_size), block_size)
    scale = blocks.amax(dim=2).clamp(min=MIN_SCALE)
    scales = _per_element(scale, block_size, columns)
    if qmap == "dynamic":
        table = code_table(qmap, signed, values.device)
        codes = torch.bucketize((values / scales).contiguous(), (table[:-1] + table[1:]) / 2, right=True)
    elif signed:
        levels = ((magnitudes / scales).sqrt() * SIGNED_LEVELS + dither).round()
        codes = SIGNED_ZERO + levels * values.sign()
    else:
        levels = ((magnitudes / scales).sqrt().sqrt().sqrt() * UNSIGNED_LEVELS + dither).round()
        codes = levels.clamp(1, UNSIGNED_LEVELS) * magnitudes.sign()  # Adam divides by this, so only zero becomes zero
    return codes.to(torch.uint8), scale


def adam_step(batch: Sequence[StepOperands], options: AdamOptions) -> None:
    for tensors in batch:
        if tensors.param.numel():
            for slab in tensors.slabs():
                _adam_step_slab(slab, options)


def _adam_step_slab(tensors: StepOperands, options: AdamOptions) -> None:
    shape = matrix_shape(tensors.param.shape)
    param, grad = _load_param(tensors).reshape(shape), tensors.grad.reshape(shape).float()
    stored = [moment.view(shape) for moment in tensors.moments]
    moments = [
        dequantize_blocks(moment, tensors.scales[i], "power", i == 0, options.block_size) if tensors.scales else moment
        for i, moment in enumerate(stored)
    ]
    lr, step = options.lr.double().reshape(()), tensors.step.double()

    if options.maximize:
        grad = -grad
    if options.decoupled_weight_decay:
        param = param * (1 - lr * options.weight_decay).float()
    elif options.weight_decay:
        grad = grad + param * options.weight_decay
    moments[0] = moments[0] + (grad - moments[0]) * (1 - options.beta1)
    moments[1] = moments[1] * options.beta2 + grad * (1 - options.beta2) * grad
    if len(moments) == 3:
        moments[2] = torch.maximum(moments[2], moments[1])
    denominator = moments[-1].sqrt() * (1 - options.beta2**step).rsqrt().float() + options.eps
    param = param - moments[0] * (lr / (1 - options.beta1**step)).float() / denominator

    noise = _rounding_noise(tensors, *shape)
    _store_param(tensors, param.view(tensors.param.shape), noise.view(tensors.param.shape), options.stochastic_round)

    if not tensors.scales:
        for destination, moment in zip(stored, moments, strict=True):
            destination.copy_(moment)
        return
    # An element whose second moment has overflowed starts afresh, or it would set its whole block's scale.
    finite = moments[1].isfinite()
    dither = noise.float() * DITHER_PER_NOISE
    # Rounding to nearest would hold a small first moment in place after its gradient has gone, and the weight would
    # drift for ever. There noise decides instead, but never away from zero, which would throw small weights about.
    toward_zero = torch.where(grad.abs() < moments[0].abs(), dither.clamp(max=0), 0.0)
    for i, moment in enumerate(moments):
        kept = torch.where(finite, moment, 0.0)
        codes, scale = _encode(kept, "power", i == 0, options.block_size, toward_zero if i == 0 else dither)
        stored[i].copy_(codes)
        tensors.scales[i].copy_(scale)


def _last_place(param: Tensor) -> Tensor:
    share, floor = LAST_PLACE[param.dtype]
    return (param.float().view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp(min=floor) * share


def _load_param(tensors: StepOperands) -> Tensor:
    if not tensors.corrections:
        return tensors.param.float()
    high, *low = (correction.int() for correction in tensors.corrections)
    correction = high * 256 + (low[0] & 0xFF if low else 0)
    return tensors.param.float() + correction * 2.0**-16 * _last_place(tensors.param)


def _store_param(tensors: StepOperands, values: Tensor, noise: Tensor, stochastic_round: bool) -> None:
    if tensors.param.dtype == torch.bfloat16 and stochastic_round and not tensors.corrections:
        truncated = (values.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF
        values = torch.where(values.isnan(), values, truncated.view(torch.float32))
    tensors.param.copy_(values)
    if not tensors.corrections:
        return
    correction = ((values - tensors.param) / _last_place(tensors.param) * 2.0**16).nan_to_num(0.0).round().int()
    if len(tensors.corrections) == 1:
        correction = correction + ((noise >> 8) & 0xFF)  # the low byte is dropped, so round stochastically
    correction = correction.clamp(-(2**15), 2**15 - 1)
    for destination, byte in zip(tensors.corrections, [correction >> 8, (correction << 24) >> 24], strict=False):
        destination.copy_(byte)


def _rounding_noise(tensors: StepOperands, rows: int, columns: int) -> Tensor:
    device = tensors.param.device
    row_starts = torch.arange(rows, device=device)[:, None] * tensors.index_stride + tensors.first_index
    index = row_starts + torch.arange(columns, device=device)
    noise = tensors.seed * SEED_STRIDE + index * INDEX_STRIDE + tensors.step.long() * STEP_STRIDE
    return (((noise + 2**31) & 0xFFFF_FFFF) - 2**31).int()


def quantize_activations(
    x: Tensor, quantizer: ActivationQuantizer, all_reduce_max: Callable[[Tensor], Tensor] = lambda absmax: absmax
) -> tuple[Tensor, Tensor]:
    """int8 codes for `x × smoothing`, rotated, and a scale for each row: `input_scale`, or else the row's absmax / 127.

    A row that holds an inf or a NaN gets a NaN scale, so that the fault shows in the output as it would in float.
    If other ranks hold the rest of each row, `all_reduce_max` combines their maxima with this rank's.
    """
    smoothed, (_, _, input_scale, zero_point) = quantizer.transform(x), quantizer
    absmax = all_reduce_max(smoothed.abs().amax(dim=1) if x.shape[1] else smoothed.new_zeros(len(x)))
    scale = (absmax * (1 / 127)).clamp(min=MIN_SCALE) if input_scale is None else input_scale
    scale = torch.where(absmax.isfinite(), scale, torch.nan)
    codes = (smoothed * scale.reciprocal()[:, None]).round().nan_to_num(0.0)
    if zero_point is not None:
        codes = codes + zero_point
    return codes.clamp(-128, 127).to(torch.int8).contiguous(), scale


def int8_matmul(
    x_codes: Tensor,
    x_scale: Tensor,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`(x_codes − zero_point) @ codes.T` in int32, then scaled by row and by column in fp32, plus the bias."""
    centered = x_codes.float() if zero_point is None else x_codes.float() - zero_point
    sums = x_codes.new_zeros((x_codes.shape[0], codes.shape[0]), dtype=torch.int32)
    with torch.autocast(x_codes.device.type, enabled=False):
        for left, right in zip(centered.split(_EXACT_DEPTH, 1), codes.split(_EXACT_DEPTH, 1), strict=True):
            sums += (left @ right.float().T).int()
    output = sums.float() * (x_scale[:, None] * scale)
    return (output if bias is None else output + bias.float()).to(dtype)


int8_linear = unfused_linear(quantize_activations, int8_matmul)
