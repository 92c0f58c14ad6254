"""Int8 weights under Accelerate: they are packed for its safetensors files, and kept out of its offload folders."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..models.packed_state import packed_weights, unpack
from ..tensors.quantized import QuantizedTensor
from .wrapping import wraps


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


def pack(*_: Any) -> None:
    """Do nothing. Pickles of whole modules from earlier releases have this and `unpack` as their state dict hooks."""


torch.serialization.add_safe_globals([pack, (unpack, f"{__name__}.unpack")])
