"""Helpers that treat a DTensor and a plain tensor alike. None of them is seen by autograd."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from .._compat import dtensor_spec, local_tensor, private
from ..tensors.geometry import contiguous_strides

DTensorSpec = private("torch.distributed.tensor._dtensor_spec:DTensorSpec")
TensorMeta = private("torch.distributed.tensor._dtensor_spec:TensorMeta")
AsyncCollectiveTensor = private("torch.distributed._functional_collectives:AsyncCollectiveTensor")
local_shape_and_offset = private("torch.distributed.tensor._utils:compute_local_shape_and_global_offset")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard itself. `to_local` would make a view of it, which takes longer than a small kernel."""
    if not isinstance(tensor, DTensor):
        return tensor
    shard = local_tensor(tensor)
    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def shard_offset(tensor: Tensor) -> Sequence[int]:
    """Return the global offset of this rank's shard in each dimension."""
    return _offset(dtensor_spec(tensor)) if isinstance(tensor, DTensor) else (0,) * tensor.ndim


@functools.lru_cache(maxsize=4096)
def _offset(spec: Any) -> Sequence[int]:
    return local_shape_and_offset(spec.shape, spec.mesh, spec.placements)[1] or (0,) * spec.ndim


def wrap_like(shard: Tensor, like: Tensor) -> Tensor:
    """Wrap `shard` as this rank's part of a contiguous tensor with the mesh and placements of `like`."""
    if not isinstance(like, DTensor):
        return shard
    # DTensor.from_local would move the shard to the mesh's device, and FSDP2's CPUOffloadPolicy keeps it on the CPU.
    meta = TensorMeta(like.shape, tuple(contiguous_strides(like.shape)), shard.dtype)
    return DTensor(shard, DTensorSpec(like.device_mesh, like.placements, meta), requires_grad=False)


def shard_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Return the part of `tensor` that this rank would hold under the mesh and placements of `like`."""
    if not isinstance(like, DTensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    if isinstance(tensor, DTensor) and tensor.device_mesh == like.device_mesh:
        return local(tensor if tensor.placements == like.placements else tensor.redistribute(None, like.placements))
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return local(distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None))
