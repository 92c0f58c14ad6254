"""The int8 matmul. `npu_quant_matmul` computes `(x.codes @ weight + quant_bias) × deq_scale × pertoken_scale`."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from ..._compat import private
from .. import reference
from ..activations import Int8Input
from ..blocks import row_chunks
from ..prepared import prepared
from .chips import check_dtype, is_310p

MAX_LENGTH = 65_535  # of an operand's last dimension
_CHUNK_N = 32_768  # a layer with a longer N, such as an LM head, is multiplied in chunks

_FRACTAL_NZ = 29
_DROPPED_BITS = 13  # the int64 encoding drops this many low bits of each fp32 scale
_FP16_SUM_SCALE = 2.0**-15  # brings any sum of MAX_LENGTH products within fp16, which still tells 1 from 0

_get_option = private("torch_npu._C:_npu_getOption")  # `npu.config` can only be written


class PackedWeight(NamedTuple):
    matrix: Tensor  # [K, N], in the NZ format
    row_sums: Tensor


def int8_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    (M, K), N = x.codes.shape, len(codes)
    check_dtype(dtype, codes.device)
    static = x.zero_point is not None and (M == 1 or x.scale.stride(0) == 0)
    if (is_310p(codes.device) and dtype == torch.float32) or K > MAX_LENGTH or not M * N:
        return reference.int8_matmul(x, codes, scale, bias, dtype)

    if N > MAX_LENGTH:
        chunks = [slice(start, start + _CHUNK_N) for start in range(0, N, _CHUNK_N)]
        weights = [(codes[rows], scale[rows], None if bias is None else bias[rows]) for rows in chunks]
        return torch.cat([int8_matmul(x, *weight, dtype) for weight in weights], dim=1)
    if static and dtype != torch.float32:
        return _static_matmul(x, codes, scale, bias, dtype)
    return _per_token_matmul(x, codes, scale, bias, dtype)


def packed_weight(codes: Tensor) -> PackedWeight:
    return prepared(_pack, codes)


def _pack(codes: Tensor) -> PackedWeight:
    return PackedWeight(to_nz(codes).T if is_310p(codes.device) else to_nz(codes.T), sum_rows(codes))


def to_nz(codes: Tensor) -> Tensor:
    """Copy to the NZ format, which the cast ignores while internal formats are off, as they are by default on A3."""
    copy = codes.clone(memory_format=torch.contiguous_format)
    were_allowed = _get_option("ALLOW_INTERNAL_FORMAT") != b"disable"
    torch_npu.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(copy, _FRACTAL_NZ)
    finally:
        torch_npu.npu.config.allow_internal_format = were_allowed


def sum_rows(codes: Tensor) -> Tensor:
    return torch.cat([codes[rows].sum(dim=1, dtype=torch.int32) for rows in row_chunks(*codes.shape)])


def _static_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    deq_scale, quant_bias = prepared(_static_operands, codes, scale, x.scale[:1], x.zero_point, dtype)
    matrix = packed_weight(codes).matrix
    output = torch_npu.npu_quant_matmul(x.codes, matrix, deq_scale, bias=quant_bias, output_dtype=dtype)
    # The bias is no part of the prepared operands, since an optimizer may write it through `.data`, with no sign.
    return output if bias is None else output.add_(bias)


def _static_operands(
    codes: Tensor, scale: Tensor, input_scale: Tensor, zero_point: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    deq_scale = input_scale * scale
    if dtype == torch.float16:
        # The encoding truncates. Round first, so that outputs are not all a little too small.
        bits = (deq_scale.view(torch.int32) + 2 ** (_DROPPED_BITS - 1)) & -(2**_DROPPED_BITS)
        deq_scale = torch_npu.npu_trans_quant_param(bits.view(torch.float32))
    return deq_scale, _zero_point_terms(packed_weight(codes).row_sums, zero_point)


def _per_token_matmul(x: Int8Input, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    matrix, row_sums = packed_weight(codes)
    quant_bias = None if x.zero_point is None else prepared(_zero_point_terms, row_sums, x.zero_point)
    # The operator cannot output fp32, and on a 310P it takes no per-token scale and no float bias.
    if dtype == torch.float32 or is_310p(codes.device):
        output = _sums(x.codes, matrix, quant_bias) * (x.scale[:, None] * scale)
        return (output if bias is None else output.add_(bias)).to(dtype)
    # The operator takes one bias: int32 before the scales, or float after them.
    fused = quant_bias is None and bias is not None and bias.dtype in (dtype, torch.float32)
    output = torch_npu.npu_quant_matmul(
        x.codes,
        matrix,
        scale.contiguous(),
        pertoken_scale=x.scale.contiguous(),
        bias=bias if fused else quant_bias,
        output_dtype=dtype,
    )
    return output if bias is None or fused else output.add_(bias)


def _sums(x_codes: Tensor, matrix: Tensor, quant_bias: Tensor | None) -> Tensor:
    """The integer sums, in fp32. A 310P has no int32 output, so there they pass through fp16 and keep 11 bits."""
    dtype, factor = (torch.float16, _FP16_SUM_SCALE) if is_310p(matrix.device) else (torch.int32, 1)
    deq_scale = prepared(_uniform_scale, matrix, factor, dtype)
    sums = torch_npu.npu_quant_matmul(x_codes, matrix, deq_scale, bias=quant_bias, output_dtype=dtype).float()
    return sums if factor == 1 else sums.div_(factor)


def _uniform_scale(matrix: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    scale = torch.full(matrix.shape[1:], factor, dtype=torch.float32, device=matrix.device)
    return torch_npu.npu_trans_quant_param(scale) if dtype == torch.float16 else scale


def _zero_point_terms(row_sums: Tensor, zero_point: Tensor) -> Tensor:
    """The zero-point correction. It covers this rank's own columns, so the ranks' terms add up to the layer's."""
    return -zero_point * row_sums
