"""The parts of `torch.distributed` that never reach a tensor's handlers, and would lose its scales or misread it."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat import private, tree_leaves, tree_map_only
from ..distributed.collectives import broadcast_weight
from ..quantization.selection import is_int8
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor
from .wrapping import wraps

_distribute_tensors = private("torch.distributed._state_dict_utils:_distribute_tensors")


@wraps("torch.distributed.checkpoint.state_dict:_broadcast_state_dict")  # under broadcast_from_rank0
def broadcast_state(
    broadcast: Callable, full: dict[str, Any], own: dict[str, Any], device: torch.device, **options: Any
) -> None:
    """PyTorch receives each value in a plain tensor. Int8 weights are sent first, with their scales and rotation."""
    keys = [key for key, value in own.items() if isinstance(value, Tensor) and is_int8(value)]
    if not keys:
        return broadcast(full, own, device, **options)
    group = options.get("pg")
    sent: list[Any] = [{key for key in keys if isinstance(full.get(key), Int8Weight)}]
    dist.broadcast_object_list(sent, src=0, group=group)
    weights = {key: own.pop(key) for key in keys if key in sent[0]}
    for key, old in weights.items():
        new = broadcast_weight(full.get(key), 0, group, device)
        weights[key] = (old, new) if isinstance(old, DTensor) else new
        _distribute_tensors(weights, [key], device, group)
        if options.get("cpu_offload"):
            weights[key] = weights[key].cpu()
    broadcast({key: value for key, value in full.items() if key not in weights}, own, device, **options)
    return own.update(weights)


@wraps("torch.nn.parallel.distributed:_sync_module_states")  # DDP's first broadcast
def _sync_module_states(
    sync: Callable,
    *,
    module: nn.Module,
    process_group: dist.ProcessGroup,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    **options: Any,
) -> None:
    """PyTorch flattens the parameters into floats."""
    parameters = dict(module.named_parameters())
    ignored = {name for name in (*parameters, *dict(module.named_buffers())) if name in params_and_buffers_to_ignore}
    for name, weight in parameters.items():
        if isinstance(weight, Int8Weight) and name not in ignored:
            received = broadcast_weight(weight.detach(), src, process_group, weight.device)
            weight.detach().copy_(received)
            ignored.add(name)
    sync(module=module, process_group=process_group, src=src, params_and_buffers_to_ignore=ignored, **options)


@wraps("torch.distributed.fsdp._flat_param:FlatParamHandle.__init__")
def _refuse_fsdp1(initialize: Callable, handle: Any, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    if any(map(is_int8, params)):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens weights into floats, and cannot hold an Int8Weight. "
            "Shard the model with torch.distributed.fsdp.fully_shard instead."
        )
    initialize(handle, params, *args, **kwargs)


@wraps("torch.distributed:ProcessGroup.allgather")
@wraps("torch.distributed:ProcessGroup.allgather_coalesced", optional=True)
@wraps("torch.distributed:ProcessGroup.gather")
def _gather(collective: Callable, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    """Dispatch does not look into lists of lists. If only they hold quantized tensors, floats are received for them."""
    if not _is_unseen(*args[:2]):
        return collective(group, *args, **kwargs)
    received = tree_map_only(QuantizedTensor, _plain_like, args[0])
    work = collective(group, received, *args[1:], **kwargs)
    if work is not None:
        work.wait()
    for destination, values in zip(tree_leaves(args[0]), tree_leaves(received), strict=True):
        if destination is not values:
            destination.copy_(values)
    return work


@wraps("torch.distributed:ProcessGroup.scatter")
@wraps("torch.distributed:ProcessGroup.reduce_scatter")
def _scatter(collective: Callable, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    """Likewise, their floats are sent."""
    if _is_unseen(*args[1::-1]):
        args = args[0], tree_map_only(QuantizedTensor, lambda tensor: tensor.dense(), args[1]), *args[2:]
    return collective(group, *args, **kwargs)


def _plain_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _is_unseen(lists: Any = (), single: Any = ()) -> bool:
    return _has_quantized(lists) and not _has_quantized(single)


def _has_quantized(tensors: Any) -> bool:
    return any(map(_has_quantized, tensors)) if isinstance(tensors, list) else isinstance(tensors, QuantizedTensor)
