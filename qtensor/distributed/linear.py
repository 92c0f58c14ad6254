"""An int8 linear layer under tensor parallelism.

Left to itself, DTensor would quantize the addends of a Partial input one by one, scale each token by only this
rank's channels, and send floats where int8 would do.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import ops
from ..kernels.hadamard import rotate
from ..tensors.geometry import contiguous_strides
from ..tensors.int8.backward import SavedWeight, input_gradient
from ..tensors.int8.linear import linear
from ..tensors.int8.weight import Int8Weight
from .dtensor import local


def sharded_linear(x: DTensor, weight: DTensor, bias: Tensor | None, tokens: Placement | None = None) -> Tensor:
    """Run the layer. On mesh dimensions where the weight is replicated, `tokens` overrides the input's placement."""
    if x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        x = cast(DTensor, x.to(torch.get_autocast_dtype(x.device.type)))
    if x.shape[-1] != weight.shape[1] and local(x).shape[-1] == local(weight).shape[1]:
        x = _wrap(x.to_local(), x, x.placements, (*x.shape[:-1], weight.shape[1]))  # a style assumed even shards
    return _ShardedLinear.apply(x, weight, bias, tokens)


class _ShardedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: DTensor, weight: DTensor, bias: DTensor | None, tokens: Placement | None) -> DTensor:
        inputs, outputs = _placements(x, weight, tokens)
        context.saved = SavedWeight(_shard(weight))
        context.layout = weight, inputs, outputs
        output = _local_linear(x, weight, None if bias is None else _local_bias(bias, weight), inputs)
        return _wrap(output, x, outputs, (*x.shape[:-1], weight.shape[0]))

    @staticmethod
    def backward(context: Any, grad: DTensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        to_input, _, to_bias, _ = context.needs_input_grad
        x_grad = _input_gradient(grad, context.saved.unpack(), *context.layout) if to_input else None
        return x_grad, None, grad.sum(dim=tuple(range(grad.ndim - 1))) if to_bias else None, None


def _input_gradient(
    grad: DTensor, shard: Int8Weight, weight: DTensor, inputs: list[Placement], outputs: list[Placement]
) -> DTensor:
    """Multiply on each rank. An addend of the output has the whole gradient, and a replica of the input gets a part."""
    shape = (*grad.shape[:-1], weight.shape[1])
    needed = [Replicate() if placement.is_partial() else placement for placement in outputs]
    results = [Partial() if held.is_shard(0) else given for given, held in zip(inputs, weight.placements, strict=True)]
    rows = grad.redistribute(placements=needed).to_local(grad_placements=outputs)
    if _shards_stand_alone(weight) or not _cuts_rotation(weight):
        return _wrap(input_gradient(rows, shard), grad, results, shape)

    # The rotation is undone once its blocks are whole. Until the smoothing follows, fp16 might not hold the values.
    unrotated = Int8Weight.from_codes(shard.codes, shard.scale)
    product = _wrap(input_gradient(rows.float(), unrotated), grad, results, shape)
    whole = _without_channels(results, grad.ndim)
    smoothing = _wrap(shard.smoothing, grad, _along(weight.placements, Shard(1)), shape[-1:]).full_tensor()
    values = product.redistribute(placements=whole).to_local(grad_placements=_without_channels(inputs, grad.ndim))
    values = (rotate(values, shard.rotation) * smoothing).to(grad.dtype)
    return _wrap(values, grad, whole, shape).redistribute(placements=results)


def _local_bias(bias: DTensor, weight: DTensor) -> Tensor | None:
    """Return this rank's part of the bias. Of the ranks whose outputs are summed, only the first gets one."""
    shard = local(bias.redistribute(placements=_along(weight.placements, Shard(0))))
    summed = [dim for dim, placement in enumerate(weight.placements) if placement.is_shard(1)]
    return None if any(weight.device_mesh.get_local_rank(dim) for dim in summed) else shard


def _placements(x: DTensor, weight: DTensor, tokens: Placement | None) -> tuple[list[Placement], list[Placement]]:
    """Return the placements that the input needs, and those that the output gets."""
    channels = Shard(x.ndim - 1)
    pairs: list[tuple[Placement, Placement]] = []
    for given, held in zip(x.placements, weight.placements, strict=True):
        if held.is_shard(0):
            pairs.append((Replicate(), channels))
        elif held.is_shard(1):
            pairs.append((channels, Partial()))
        elif tokens is not None:
            pairs.append((tokens, tokens))
        else:
            kept = given if given.is_shard() and given != channels else Replicate()
            pairs.append((kept, kept))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _local_linear(x: DTensor, weight: DTensor, bias: Tensor | None, placements: list[Placement]) -> Tensor:
    shard = _shard(weight)
    split = any(placement.is_shard(1) for placement in weight.placements)
    needs_no_other_rank = not split or (shard.is_static and not _cuts_rotation(weight))
    if (
        x.dtype == torch.int8
        or _shards_stand_alone(weight)
        or (needs_no_other_rank and list(x.placements) == placements)
    ):
        return linear(local(x.redistribute(placements=placements)), shard, bias)

    sharded_codes, x_scale = _quantize_locally(x, weight, placements)
    codes = local(sharded_codes.redistribute(placements=placements))
    tokens = codes.shape[:-1]
    if x_scale is None:
        scales = shard.input_scale.expand(tokens.numel())
    else:
        scales = local(x_scale.redistribute(placements=_without_channels(placements, x.ndim))).reshape(-1)
    if not codes.shape[-1]:
        return linear(codes.to(x.dtype), shard, bias)
    rows = codes.reshape(-1, codes.shape[-1])
    output = ops.int8_matmul(rows, scales, shard.zero_point, shard.codes, shard.scale, bias, x.dtype)
    return output.view(*tokens, len(shard.scale))


def _quantize_locally(x: DTensor, weight: DTensor, placements: list[Placement]) -> tuple[DTensor, DTensor | None]:
    """Return the input's codes, and its per-token scales if any, communicating as few floats as possible."""
    shard = _shard(weight)
    channels = Shard(x.ndim - 1)
    # Addends must be summed before they are rounded, and a rotation needs whole blocks.
    here = [wanted if given.is_partial() else given for given, wanted in zip(x.placements, placements, strict=True)]
    is_cut = shard.rotation > 1 and _cuts_blocks(x.shape[-1], x, here, channels, shard.rotation)
    if is_cut and not _is_wide(x, here, shard.rotation):
        here, is_cut = _without_channels(here, x.ndim), False
    x = x.redistribute(placements=here)

    own, needed = _along(weight.placements, Shard(1)), _along(here, channels)
    smoothing = local(_wrap(shard.smoothing, x, own, x.shape[-1:]).redistribute(placements=needed))
    *tokens, width = local(x).shape
    rows, own_channels = local(x).reshape(math.prod(tokens), width), slice(None)
    if is_cut:
        rows, own_channels = _complete_blocks(rows, x, shard.rotation)
        smoothing, _ = _complete_blocks(smoothing, x, shard.rotation)
    quantizer = shard._quantizer._replace(smoothing=smoothing)
    by_token = _without_channels(here, x.ndim)

    def per_token(values: Tensor, placements: list[Placement]) -> DTensor:
        return _wrap(values.view(*tokens, 1), x, placements, (*x.shape[:-1], 1))

    codes, scale = ops.quantize_activations(rows, *quantizer) if width else _no_channels(rows)
    if shard.is_static:
        return _wrap(codes[:, own_channels].contiguous().view(*tokens, width), x, here, x.shape), None
    if channels in here:  # each token takes the largest of its ranks' scales
        partial = [Partial("max") if placement == channels else placement for placement in here]
        scales = per_token(scale.nan_to_num(torch.inf), partial)  # a reduction may drop NaN
        scale = local(scales.redistribute(placements=by_token)).view(-1)
        codes = ops.quantize_activations(rows, *quantizer._replace(input_scale=scale))[0] if width else codes
        scale = scale.masked_fill(scale.isinf(), torch.nan)
    return _wrap(codes[:, own_channels].contiguous().view(*tokens, width), x, here, x.shape), per_token(scale, by_token)


def _is_wide(x: DTensor, placements: list[Placement], block: int) -> bool:
    """Whether one mesh dimension shards the channels, and leaves each rank, the last too, two blocks or more."""
    sizes = [x.device_mesh.size(dim) for dim, placement in enumerate(placements) if placement == Shard(x.ndim - 1)]
    return len(sizes) == 1 and x.shape[-1] // sizes[0] >= 2 * block + sizes[0]


def _complete_blocks(values: Tensor, x: DTensor, block: int) -> tuple[Tensor, slice]:
    """Extend this rank's channels of `x` to whole blocks with its neighbours' edges, and say which are its own."""
    dim = x.placements.index(Shard(x.ndim - 1))
    mesh = x.device_mesh
    rank, ranks, width = mesh.get_local_rank(dim), mesh.size(dim), values.shape[-1]
    own_edges = torch.stack([values[..., :block], values[..., -block:]])[None]
    placements = [Shard(0) if each == dim else Replicate() for each in range(mesh.ndim)]
    edges = _wrap(own_edges, x, placements, (ranks, *own_edges.shape[1:])).full_tensor()
    start = rank * -(-x.shape[-1] // ranks)
    before, after = start % block, (0 if rank == ranks - 1 else -(start + width) % block)
    parts = [edges[rank - 1, 1, ..., block - before :], values, edges[(rank + 1) % ranks, 0, ..., :after]]
    return torch.cat(parts, dim=-1), slice(before, before + width)


def _no_channels(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.to(torch.int8), rows.new_zeros(len(rows), dtype=torch.float32)


def _shard(weight: DTensor) -> Any:
    shard: Any = local(weight)
    return shard._canonical()


def _along(placements: Sequence[Placement], cut: Placement) -> list[Placement]:
    """Return the placements of a vector that runs along the dimension that `cut` shards."""
    return [Shard(0) if placement == cut else Replicate() for placement in placements]


def _shards_stand_alone(weight: DTensor) -> bool:
    """Whether each rank must multiply its own floats, because its codes need not fit those of the others.

    That is so once floats have been written to rotated shards. It is also so if a shard is empty, since that one reads
    no scales and no rotation from a checkpoint.
    """
    lengths = list(weight.shape)
    for dim, placement in enumerate(weight.placements):
        if isinstance(placement, Shard):  # follow the last rank, whose shard is the shortest
            ranks, length = weight.device_mesh.size(dim), lengths[placement.dim]
            lengths[placement.dim] = max(0, length - (ranks - 1) * -(-length // ranks))
    format = _shard(weight)._format
    return 0 in lengths or (format.rotation > 1 and format.rotated_width != weight.shape[1])


def _cuts_rotation(weight: DTensor) -> bool:
    """Whether any rank's shard splits a rotation block. Unlike a shard's own format, this agrees on all ranks."""
    rotation = _shard(weight).rotation
    return rotation > 1 and _cuts_blocks(weight.shape[1], weight, weight.placements, Shard(1), rotation)


def _cuts_blocks(width: int, on: DTensor, placements: Sequence[Placement], cut: Placement, block: int) -> bool:
    for dim, placement in enumerate(placements):
        if placement == cut and on.device_mesh.size(dim) > 1:
            width = -(-width // on.device_mesh.size(dim))
            if width % block:
                return True
    return False


def _without_channels(placements: Sequence[Placement], ndim: int) -> list[Placement]:
    return [Replicate() if placement == Shard(ndim - 1) else placement for placement in placements]


def _wrap(shard: Tensor, on: DTensor, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    stride = contiguous_strides(shape)
    return DTensor.from_local(shard, on.device_mesh, placements, shape=torch.Size(shape), stride=stride)
