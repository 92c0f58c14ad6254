"""The parts of `torch.distributed` that never reach a tensor's handlers, and would lose its scales or misread it."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._compat import private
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


@wraps("torch.distributed.fsdp._fully_shard._fsdp_init:_move_states_to_device")  # under fully_shard
def _keep_frozen(move: Callable, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    """PyTorch unfreezes each tensor subclass that it moves to the mesh's device."""
    frozen = [param for param in params if is_int8(param) and not param.requires_grad]
    move(params, *args, **kwargs)
    for param in frozen:
        param.requires_grad_(False)


@wraps("torch.distributed.tensor.placement_types:mesh_broadcast")  # under distribute_tensor, for a Replicate placement
def _replicate(broadcast: Callable, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int = 0, **options: Any) -> Any:
    """A broadcast sends floats, since a receiver may be plain. Here every rank has an int8 weight."""
    if not isinstance(tensor, Int8Weight) or tensor.is_meta or not tensor._is_packable:
        return broadcast(tensor, mesh, mesh_dim, **options)
    weight = tensor.detach()
    weight.copy_(broadcast_weight(weight, options.get("group_src", 0), mesh.get_group(mesh_dim), weight.device))
    return None


@wraps("torch.distributed.distributed_c10d:_ensure_all_tensors_same_dtype")  # under each collective that takes a list
def _check_lists(check: Callable, *operands: Any) -> None:
    """Dispatch sees only the single tensor of a gather or a scatter, and the list's would be read as plain memory."""
    if any(isinstance(each, Tensor) and not isinstance(each, QuantizedTensor) for each in operands):
        lists = [each for each in operands if isinstance(each, list)]
        if any(isinstance(tensor, QuantizedTensor) for tensors in lists for tensor in tensors):
            raise TypeError(
                "This collective has a list of quantized tensors, so its single tensor must be quantized too. "
                "Pass one, such as torch.zeros_like of an element, or put their .dequantize() in the list."
            )
    check(*operands)
