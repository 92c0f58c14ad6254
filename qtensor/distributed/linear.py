"""An int8 linear layer under tensor parallelism.

Left to itself, DTensor would quantize the addends of a Partial input one by one, scale each token by only this
rank's channels, and send floats where int8 would do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import ops
from ..kernels.blocks import MIN_SCALE
from ..kernels.hadamard import rotate
from ..tensors.geometry import ViewGeometry
from ..tensors.int8.linear import linear
from .dtensor import local, shard_like


def sharded_linear(x: DTensor, weight: DTensor, bias: Tensor | None, tokens: Placement | None = None) -> Tensor:
    """Where the weight is replicated, the input's tokens stay where they are, or are moved to `tokens`."""
    if x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return _Product.apply(x.to(torch.get_autocast_dtype(x.device.type)), weight, bias, tokens)
    return _Product.apply(x, weight, bias, tokens)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: DTensor, weight: DTensor, bias: DTensor | None, tokens: Placement | None) -> DTensor:
        context.weight = weight
        inputs, outputs = _layouts(x, weight, tokens)
        product = _local_product(x, weight, None if bias is None else _local_bias(bias, weight), inputs)
        return _wrap(product, x, outputs, (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def backward(context: Any, grad: DTensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        weight, (to_input, _, to_bias, _) = context.weight, context.needs_input_grad
        bias_grad = grad.sum(dim=tuple(range(grad.ndim - 1))) if to_bias else None
        if not to_input:
            return None, None, bias_grad, None
        values = (
            shard_like(weight.full_tensor().dequantize(), weight)
            if _cuts_rotation(weight)
            else local(weight).dequantize()
        )
        return grad @ _wrap(values.to(grad.dtype), weight, weight.placements, weight.shape), None, bias_grad, None


def _local_bias(bias: DTensor, weight: DTensor) -> Tensor | None:
    """Of the ranks whose outputs are summed, only the first adds it."""
    shard = local(bias.redistribute(placements=_along(weight.placements, Shard(0))))
    summed = [dim for dim, placement in enumerate(weight.placements) if placement.is_shard(1)]
    return None if any(weight.device_mesh.get_local_rank(dim) for dim in summed) else shard


def _layouts(x: DTensor, weight: DTensor, tokens: Placement | None) -> tuple[list[Placement], list[Placement]]:
    """On each mesh dimension, the placement that the input needs and the one that the output gets."""
    channels, inputs, outputs = Shard(x.ndim - 1), [], []
    for given, held in zip(x.placements, weight.placements, strict=True):
        pair: tuple[Placement, Placement]
        if held.is_shard(0):
            pair = Replicate(), channels
        elif held.is_shard(1):
            pair = channels, Partial()
        elif tokens is not None:
            pair = tokens, tokens
        else:
            pair = (given, given) if given.is_shard() and given != channels else (Replicate(), Replicate())
        inputs.append(pair[0])
        outputs.append(pair[1])
    return inputs, outputs


def _local_product(x: DTensor, weight: DTensor, bias: Tensor | None, layout: list[Placement]) -> Tensor:
    shard = _shard(weight)
    split = any(placement.is_shard(1) for placement in weight.placements)
    stands_alone = not split or (shard.is_static and not _cuts_rotation(weight))
    if x.dtype == torch.int8 or (stands_alone and list(x.placements) == layout):
        return linear(local(x.redistribute(placements=layout)), shard, bias)

    sharded_codes, x_scale = _quantize_where_it_is(x, weight, layout)
    codes = local(sharded_codes.redistribute(placements=layout))
    tokens = codes.shape[:-1]
    if x_scale is None:
        scales = shard.input_scale.expand(tokens.numel())
    else:
        scales = local(x_scale.redistribute(placements=_without_channels(layout, x.ndim))).reshape(-1)
    if not codes.shape[-1]:
        return linear(codes.to(x.dtype), shard, bias)
    rows = codes.reshape(-1, codes.shape[-1])
    output = ops.int8_matmul(rows, scales, shard.zero_point, shard.codes, shard.scale, bias, x.dtype)
    return output.view(*tokens, len(shard.scale))


def _quantize_where_it_is(x: DTensor, weight: DTensor, layout: list[Placement]) -> tuple[DTensor, DTensor | None]:
    """The input's codes, and each token's scale if they are dynamic, having moved as few floats as possible."""
    shard, channels = _shard(weight), Shard(x.ndim - 1)
    # Addends must be summed before they are rounded, and a rotation needs whole blocks.
    here = [wanted if given.is_partial() else given for given, wanted in zip(x.placements, layout, strict=True)]
    if shard.rotation > 1 and _cuts_blocks(x.shape[-1], x, here, channels, shard.rotation):
        here = _without_channels(here, x.ndim)
    x = x.redistribute(placements=here)

    own, needed = _along(weight.placements, Shard(1)), _along(here, channels)
    smoothing = local(_wrap(shard.smoothing, x, own, x.shape[-1:]).redistribute(placements=needed))
    values = local(x)
    rows = values.reshape(values.shape[:-1].numel(), values.shape[-1])

    def as_codes(codes: Tensor) -> DTensor:
        return _wrap(codes.view(values.shape), x, here, x.shape)

    if shard.is_static:
        if not rows.shape[1]:
            return as_codes(rows.to(torch.int8)), None
        arguments = smoothing, shard.rotation, shard.input_scale, shard.zero_point
        return as_codes(ops.quantize_activations(rows, *arguments)[0]), None

    smoothed = rotate(rows.float() * smoothing, shard.rotation)
    absmax = smoothed.abs().amax(dim=1) if rows.shape[1] else smoothed.new_zeros(len(rows))
    peaks = [Partial("max") if placement == channels else placement for placement in here]
    absmax = _wrap(absmax.nan_to_num(torch.inf, torch.inf).view(*values.shape[:-1], 1), x, peaks, (*x.shape[:-1], 1))
    absmax = absmax.redistribute(placements=_without_channels(here, x.ndim))
    scale = torch.where(local(absmax).isfinite(), (local(absmax) * (1 / 127)).clamp(min=MIN_SCALE), torch.nan)
    codes = (smoothed * scale.reshape(-1, 1).reciprocal()).round().nan_to_num(0.0).clamp(-128, 127).to(torch.int8)
    return as_codes(codes), _wrap(scale, x, absmax.placements, absmax.shape)


def _shard(weight: DTensor) -> Any:
    shard: Any = local(weight)
    return shard._regular()


def _along(layout: Sequence[Placement], cut: Placement) -> list[Placement]:
    """The layout of a vector that runs along the dimension that `cut` shards."""
    return [Shard(0) if placement == cut else Replicate() for placement in layout]


def _cuts_rotation(weight: DTensor) -> bool:
    """The same on all ranks, which a shard's own format is not."""
    rotation = _shard(weight).rotation
    return rotation > 1 and _cuts_blocks(weight.shape[1], weight, weight.placements, Shard(1), rotation)


def _cuts_blocks(width: int, on: DTensor, layout: Sequence[Placement], cut: Placement, block: int) -> bool:
    for dim, placement in enumerate(layout):
        if placement == cut and on.device_mesh.size(dim) > 1:
            width = -(-width // on.device_mesh.size(dim))
            if width % block:
                return True
    return False


def _without_channels(layout: Sequence[Placement], ndim: int) -> list[Placement]:
    return [Replicate() if placement == Shard(ndim - 1) else placement for placement in layout]


def _wrap(shard: Tensor, on: DTensor, layout: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    return DTensor.from_local(
        shard, on.device_mesh, layout, shape=torch.Size(shape), stride=ViewGeometry.contiguous(shape).stride
    )
