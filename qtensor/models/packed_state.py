"""State dicts that hold each int8 weight as a uint8 vector under its own key, for files that take only plain tensors.

Pickles of whole modules name `unpack`, which therefore never moves.
"""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..io.dcp_reader import is_intact_archive
from ..tensors.int8.packed import check_packed, is_packed, pack_weight, unpack_weight
from ..tensors.int8.weight import Int8Weight

_VERSION_1 = b"qtensor weight 1"  # followed by the bytes of the weight's `torch.save`. It is only read.


def packed_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the int8 weights of a state dict, packed."""
    return {key: pack_weight(value) for key, value in state.items() if isinstance(value, Int8Weight)}


def add_unpack_hooks(model: nn.Module) -> None:
    """Let `load_state_dict` read packed weights into each module that has an int8 weight."""
    for module in model.modules():
        if any(isinstance(parameter, Int8Weight) for parameter in module.parameters(recurse=False)):
            # The public call would add the hook again each time, in a wrapper that weights_only=True refuses.
            module._load_state_dict_pre_hooks[__name__] = unpack  # type: ignore[index]


def unpack(state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, value in list(state.items()):
        if not key.startswith(prefix) or not is_packed(value):
            continue
        if bytes(value[: len(_VERSION_1)].tolist()) == _VERSION_1:
            state[key] = _unpack_version_1(value, key)
        else:
            check_packed(value, key)
            state[key] = unpack_weight(value, key)


def _unpack_version_1(data: Tensor, key: str) -> Int8Weight:
    file = io.BytesIO(data[len(_VERSION_1) :].cpu().numpy().data)
    if not is_intact_archive(file):
        raise ValueError(f"{key} is damaged: it does not match its checksum. Load an earlier checkpoint.")
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"{key} is damaged ({error}). Load an earlier checkpoint.") from error


torch.serialization.add_safe_globals([unpack])
