"""The whole int8 linear layer."""

import threading

import torch
from torch import Tensor

from .activations import launch_quantize, quantize_activations
from .matmul import int8_matmul, launch_matmul, packed_bytes

_KEPT_BYTES = 1 << 22
_CPU = torch.device("cpu")


class _Workspace(threading.local):
    """Allocating takes as long as a small layer's arithmetic, so each thread keeps some memory to work in."""

    def __init__(self) -> None:
        self.kept = torch.empty(_KEPT_BYTES, dtype=torch.uint8, device=_CPU)


_workspace = _Workspace()


def int8_linear(
    x: Tensor,
    smoothing: Tensor,
    rotation: int,
    input_scale: Tensor | None,
    zero_point: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
) -> Tensor:
    channels, depth = codes.shape
    if depth % 4 or not (codes.is_contiguous() and scale.is_contiguous() and smoothing.is_contiguous()):
        x_codes, x_scale = quantize_activations(x.reshape(-1, depth), smoothing, rotation, input_scale, zero_point)
        return int8_matmul(x_codes, x_scale, zero_point, codes, scale, bias, x.dtype).view(*x.shape[:-1], channels)

    x, tokens = x.contiguous(), x.numel() // depth
    output, packing = torch.empty(*x.shape[:-1], channels, dtype=x.dtype, device=_CPU), packed_bytes(tokens, depth)
    size = packing + tokens * (depth + 4)
    memory = _workspace.kept if size <= _KEPT_BYTES else x.new_empty(size, dtype=torch.uint8)
    packed = memory.data_ptr()
    x_codes_at, x_scale_at = packed + packing, packed + packing + tokens * depth
    launch_quantize(x, tokens, depth, smoothing, rotation, input_scale, zero_point, x_codes_at, x_scale_at)
    launch_matmul(x_codes_at, x_scale_at, packed, tokens, zero_point, codes, scale, bias, output)
    return output
