"""The whole int8 linear layer, which can prefetch its weight into the L2 cache while it quantizes its input."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ..activations import ActivationQuantizer, Int8Input
from .activations import quantize_per_token, quantize_statically
from .chips import is_310p
from .matmul import MAX_LENGTH, int8_matmul, packed_weight


def int8_linear(x: Tensor, quantizer: ActivationQuantizer, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    with _prefetching(codes, rows):
        if quantizer.input_scale is None:
            x_codes, x_scale = quantize_per_token(rows, quantizer)
        else:
            x_codes = quantize_statically(rows, quantizer)
            x_scale = quantizer.input_scale.expand(len(rows))
    output = int8_matmul(Int8Input(x_codes, x_scale, quantizer.zero_point), codes, scale, bias, x.dtype)
    return output.view(*x.shape[:-1], len(codes))


@contextlib.contextmanager
def _prefetching(codes: Tensor, x: Tensor) -> Iterator[None]:
    size = min(_prefetch_limit(), codes.numel())
    if not size or is_310p(codes.device) or max(codes.shape) > MAX_LENGTH:
        yield
        return
    matrix = packed_weight(codes).matrix
    main, side = torch_npu.npu.current_stream(codes.device), _side_stream(codes.device)
    side.wait_stream(main)
    with torch_npu.npu.stream(side):
        torch_npu.npu_prefetch(matrix, x, size)
    yield
    main.wait_stream(side)


def _prefetch_limit() -> int:
    mebibytes = os.environ.get("QTENSOR_NPU_PREFETCH_MB", "").strip() or "0"
    if not mebibytes.isdecimal():
        raise ValueError(f"QTENSOR_NPU_PREFETCH_MB={mebibytes} is not a size. Set it to a whole number, or unset it.")
    return int(mebibytes) << 20


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch_npu.npu.Stream(device)
