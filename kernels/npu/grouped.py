"""The grouped int8 linear layer, on `npu_grouped_matmul`. Nothing here waits for the device."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from .. import reference
from ..activations import ActivationQuantizer
from ..groups import looped_linear, sorting_linear
from ..prepared import prepared
from .chips import is_310p
from .linear import int8_linear
from .matmul import MAX_LENGTH, sum_rows, to_nz
from .rotation import rotate

_MAX_GROUPS = 1024
_BY_ROWS = {"split_item": 2, "group_type": 0, "group_list_type": 0}  # one output, grouped along M, by cumulative ends


class _PackedExperts(NamedTuple):
    matrices: Tensor  # [E, K, N], in the NZ format
    row_sums: Tensor


def int8_grouped_linear(
    x: Tensor, offsets: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor
) -> Tensor:
    M, (E, N, K) = len(x), codes.shape
    if is_310p(x.device) or max(N, K) > MAX_LENGTH or E > _MAX_GROUPS or not M * E * N:
        return looped_linear(int8_linear)(x, offsets, quantizer, codes, scale)

    # The operator wants ends that never decrease, and that stop at M. So the last expert also takes the unused rows.
    ends = (offsets.clamp(0, M).expand(E, E).tril()).amax(dim=1).long()
    rows = torch.arange(M, device=x.device)
    is_unused, ends = rows >= ends[-1], torch.cat([ends[:-1], ends.new_full((1,), M)])
    expert = (rows[:, None] >= ends).sum(dim=1)

    smoothing, rotation, input_scale, zero_point = quantizer
    static = (
        None if input_scale is None else input_scale[expert],
        None if zero_point is None else zero_point[expert, None],
    )
    smoothed = x * smoothing[expert]
    rotated = rotate(smoothed, rotation) if rotation > 1 else smoothed
    x_codes, x_scale = reference.quantize_activations(rotated, ActivationQuantizer(smoothing.new_ones(K), 1, *static))
    matrices, row_sums = prepared(_pack, codes)
    if zero_point is None and x.dtype != torch.float32:
        # bf16 output takes bf16 scales, and fp16 output fp32 ones.
        scales = {"scale": [scale.to(x.dtype if x.dtype == torch.bfloat16 else scale.dtype).contiguous()]}
        scales["per_token_scale"] = [x_scale]
        (output,) = torch_npu.npu_grouped_matmul(
            [x_codes], [matrices], **scales, group_list=ends, output_dtype=x.dtype, **_BY_ROWS
        )
    else:
        (sums,) = torch_npu.npu_grouped_matmul(
            [x_codes], [matrices], group_list=ends, output_dtype=torch.int32, **_BY_ROWS
        )
        if zero_point is not None:
            sums -= (zero_point[:, None] * row_sums)[expert]
        output = (sums.float() * (x_scale[:, None] * scale[expert])).to(x.dtype)
    return output.masked_fill_(is_unused[:, None], 0)


int8_routed_linear = sorting_linear(int8_grouped_linear)


def _pack(codes: Tensor) -> _PackedExperts:
    return _PackedExperts(to_nz(codes.mT), torch.stack([*map(sum_rows, codes)]))
