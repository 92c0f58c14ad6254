"""Int8 weights in the safetensors files of Accelerate's `save_state` and `save_model`. Accelerate is not imported.

Those pass a state dict straight to safetensors, which takes only plain tensors. So for them alone, a module's state
dict holds each int8 weight as the bytes of its `torch.save`, and its `load_state_dict` turns these back. The key stays
the same, so that any other reader fails on the shape, and does not pass over the weight.

PEFT's `save_pretrained` adds the embedding and the head to an adapter that targets them. It gets those as floats, so
that the adapter loads on any base.

Pickles of whole modules name `pack` and `unpack`, which therefore never move.
"""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import state_dict_hooks
from ..io.dcp_reader import is_intact_archive
from ..models.offloading import offloading_hook
from ..tensors.callers import callers
from ..tensors.int8.packed import check_packed, is_packed, unpack_weight
from ..tensors.int8.weight import Int8Weight
from .torchao import check_not_saving_as_torchao

_MAGIC = b"qtensor weight 1"  # with the version of this layout
_SAFETENSORS_CALLS = ("safetensors.torch.save_model", "safetensors.torch.load_model")  # load_state calls the latter
_ACCELERATE_CALLS = ("accelerate.accelerator.save_state", "accelerate.accelerator.save_model")
_PEFT_CALL = "peft.utils.save_and_load.get_peft_model_state_dict"


def add_state_dict_hooks(model: nn.Module) -> None:
    """Give `pack` and `unpack` to each module that has an int8 weight."""
    for module in model.modules():
        if any(isinstance(parameter, Int8Weight) for parameter in module.parameters(recurse=False)):
            after_saving, before_loading = state_dict_hooks(module)
            after_saving[__name__], before_loading[__name__] = pack, unpack


def resident_buffer(module: nn.Module, name: str) -> Tensor:
    """A module's buffer, on the device that the module runs on, even if Accelerate has offloaded it."""
    buffer, hook = module.get_buffer(name), offloading_hook(module)
    return hook.weights_map[name].to(hook.execution_device) if buffer.is_meta and hook else buffer


def pack(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (convert := _conversion_for_caller(module)) is None:
        return
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(state.get(key := prefix + name), Int8Weight):
            state[key] = convert(state[key])


def unpack(state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, value in list(state.items()):
        if key.startswith(prefix) and _is_packed(value):
            file = io.BytesIO(value[len(_MAGIC) :].cpu().numpy())
            if not is_intact_archive(file):
                raise ValueError(f"{key} is damaged: it does not match its checksum. Load an earlier checkpoint.")
            try:
                state[key] = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # unpickling can raise anything
                raise ValueError(f"{key} is damaged ({error}). Load an earlier checkpoint.") from error
        elif key.startswith(prefix) and is_packed(value):  # from save_pretrained, as Trainer resumes
            check_packed(value, key)
            state[key] = unpack_weight(value, key)


def _is_packed(value: Any) -> bool:
    is_bytes = type(value) is Tensor and value.dtype == torch.uint8 and value.ndim == 1 and not value.is_meta
    return is_bytes and bytes(value[: len(_MAGIC)].tolist()) == _MAGIC


def _to_bytes(weight: Int8Weight) -> Tensor:
    if weight.is_meta:  # offloaded: Accelerate asks again once it has brought the weight back
        return torch.empty(0, dtype=torch.uint8, device="meta")
    torch.save(weight, file := io.BytesIO())
    return torch.frombuffer(bytearray(_MAGIC) + file.getbuffer(), dtype=torch.uint8)


def _conversion_for_caller(module: nn.Module) -> Callable[[Int8Weight], Tensor] | None:
    for name, frame in callers():
        check_not_saving_as_torchao(name)
        if name == _PEFT_CALL:
            return Int8Weight.dequantize if _is_embedding_or_head(module, frame.f_locals["model"]) else None
        if name in _SAFETENSORS_CALLS or (name in _ACCELERATE_CALLS and frame.f_locals["safe_serialization"]):
            return _to_bytes
        if not name.endswith((".state_dict", ".get_state_dict", ".get_state_dict_offloaded_model")):
            break
    return None


def _is_embedding_or_head(module: nn.Module, model: Any) -> bool:
    ends = (
        (model.get_input_embeddings(), model.get_output_embeddings()) if hasattr(model, "get_output_embeddings") else ()
    )
    return any(module in end.modules() for end in ends if end is not None)


torch.serialization.add_safe_globals([pack, unpack])
