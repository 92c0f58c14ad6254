"""Int8 weights under Accelerate: they are packed for its safetensors files, and kept out of its offload folders."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._compat import private
from ..models.packed_state import packed_weights, unpack
from ..quantization.selection import is_int8
from ..tensors.int8.packed import is_packed
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor
from .torch_distributed import broadcast_state
from .wrapping import wraps

_broadcast_state_dict = private("torch.distributed._state_dict_utils:_broadcast_state_dict")


@wraps("accelerate.checkpointing:save")  # under Accelerator.save_state
def _save(save: Callable, state: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("safe_serialization"):
        state = _with_packed_weights(state)
    return save(state, *args, **kwargs)


@wraps("accelerate.accelerator:clean_state_dict_for_safetensors")  # under Accelerator.save_model
def _clean(clean: Callable, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return clean(_with_packed_weights(state_dict), *args, **kwargs)


def _with_packed_weights(state: dict[str, Any]) -> dict[str, Any]:
    state = copy.copy(state)  # of the same type, since Accelerate looks for ties only in an OrderedDict
    state.update(packed_weights(state))
    return state


@wraps("accelerate.utils.offload:offload_weight")  # under disk_offload and dispatch_model
@wraps("accelerate.utils.modeling:offload_weight")  # under load_checkpoint_in_model
def _offload_weight(offload: Callable, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(weight, QuantizedTensor):
        raise NotImplementedError(
            "Accelerate's disk offload (disk_offload, or 'disk' in a device_map) would write an "
            f"{type(weight).__name__} as floats, without its scales. To keep it on disk, torch.save the state dict, "
            "and call cpu_offload(model, state_dict=torch.load(path, mmap=True))."
        )
    return offload(weight, *args, **kwargs)


@wraps("accelerate.hooks:set_module_tensor_to_device")
def _move_tensor(move: Callable, *args: Any, **kwargs: Any) -> Any:
    """Hooks find tied weights by `data_ptr()`. That is 0 for every wrapper subclass, which would tie them all."""
    tied = kwargs.get("tied_params_map")
    if tied and 0 in tied:
        kwargs["tied_params_map"] = {address: copies for address, copies in tied.items() if address}
    return move(*args, **kwargs)


@wraps("accelerate.utils.fsdp_utils:fsdp2_load_full_state_dict")  # under FSDP2's cpu_ram_efficient_loading
def _load_from_rank0(
    load: Callable, accelerator: Any, model: nn.Module, full_sd: dict[str, Any], **options: Any
) -> nn.Module:
    """Accelerate broadcasts floats, and puts them in the place of the int8 weights."""
    state = model.state_dict()
    if not any(map(is_int8, state.values())):
        return load(accelerator, model, full_sd, **options)
    full = {key: full_sd[key].to(value.dtype) for key, value in state.items()} if accelerator.is_main_process else {}
    broadcast_state(_broadcast_state_dict, full, state, accelerator.device)
    if options.get("cpu_offload"):  # FSDP2 brings back only what it has sharded
        state = {key: value.cpu() if isinstance(value, DTensor) else value for key, value in state.items()}
    model.load_state_dict(state, assign=True)
    return model


@wraps("accelerate.utils.modeling:set_module_tensor_to_device")  # under load_checkpoint_in_model with a device_map
def _load_tensor(move: Callable, module: nn.Module, tensor_name: str, *args: Any, **kwargs: Any) -> Any:
    """This bypasses `load_state_dict`, whose hook unpacks a weight."""
    if is_packed(kwargs.get("value")) and isinstance(module.get_parameter(tensor_name), Int8Weight):
        state = {tensor_name: kwargs["value"]}
        unpack(state, "")
        kwargs["value"] = state[tensor_name]
    return move(module, tensor_name, *args, **kwargs)


def pack(*_: Any) -> None:
    """Do nothing. Pickles of whole modules from earlier releases have this and `unpack` as their state dict hooks."""


torch.serialization.add_safe_globals([pack, (unpack, f"{__name__}.unpack")])
