"""The op of a mixture of experts: one int8 linear layer for each group of consecutive rows."""

from typing import Any

import torch
from torch import Tensor

from ..backend import kernel
from ..kernels.activations import ActivationQuantizer
from .library import FLOAT_DTYPES, FP32, INT8, INT32, define
from .linear import QUANTIZER_SCHEMA, check_in_features, check_rotation
from .validation import readable, readable_or_none


@define(
    f"int8_grouped_linear(Tensor x, Tensor offsets, {QUANTIZER_SCHEMA}, Tensor codes, Tensor scale) -> Tensor",
    lambda x, *operands: x.new_empty((x.shape[0], operands[-2].shape[1])),
)
def int8_grouped_linear(x: Tensor, offsets: Tensor, *operands: Any) -> Tensor:
    """Apply expert `e` to the rows from `offsets[e - 1]` to `offsets[e]`, and give the remaining rows zeros.

    Every tensor but `x` has a leading dimension of experts. Bad offsets are refused on the CPU. Elsewhere that would
    synchronize, so the kernels clamp them.
    """
    smoothing, rotation, input_scale, zero_point, codes, scale = operands
    if x.ndim != 2 or codes.ndim != 3:
        raise ValueError(f"A grouped matmul takes a 2-D input and a 3-D weight, not {x.ndim}-D and {codes.ndim}-D.")
    M, (E, N, K), device = x.size(0), codes.shape, x.device
    check_rotation(rotation)
    check_in_features(K)
    x = readable("the input", x, (M, K), FLOAT_DTYPES, device)
    offsets = readable("offsets", offsets, (E,), INT32, device)
    quantizer = ActivationQuantizer(
        readable("smoothing", smoothing, (E, K), FP32, device),
        rotation,
        readable_or_none("input_scale", input_scale, (E,), FP32, device),
        readable_or_none("zero_point", zero_point, (E,), INT32, device),
    )
    codes = readable("the weight", codes, (E, N, K), INT8, device)
    scale = readable("the weight's scale", scale, (E, N), FP32, device)
    check_offsets(offsets, M)
    with torch.no_grad():
        return kernel("int8_grouped_linear", device.type)(x, offsets, quantizer, codes, scale)


def check_offsets(offsets: Tensor, rows: int) -> None:
    ends = offsets.tolist() if offsets.is_cpu else []
    bounds = [0, *ends, rows]
    if bounds != sorted(bounds):
        raise ValueError(
            f"offsets must be the groups' cumulative ends, which never decrease and lie between 0 and the input's "
            f"{rows} rows, but are {ends}. Pass counts.cumsum(0)."
        )
