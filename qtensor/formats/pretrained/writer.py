"""The tensors and the metadata that `save_pretrained` writes."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...io.checksums import tensors_checksum
from ...models.hf.loading import locate_tensor
from ...models.offloading import stored_value
from ...tensors.base import as_dense
from ...tensors.int8.packed import pack_weight
from ...tensors.int8.weight import Int8Weight
from ..native.state_tree import check_materialized, check_scales
from .schema import CHECKSUMS


def encode(model: nn.Module, state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Pack the int8 weights of a model's state dict, and compute the other tensors' checksums.

    Tied weights stay one object, which is how transformers knows to store them once.
    """
    tensors: dict[str, Tensor] = {}
    checksums: dict[str, str | None] = {}
    packed: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # each holds the weight, so that its address stays taken
    for key, tensor in state.items():
        value = _values(model, key, tensor)
        if isinstance(value, Int8Weight):
            check_scales(key, value)
            if (memory := (value.device, value.codes.data_ptr(), value._geometry)) not in packed:
                packed[memory] = value, pack_weight(value)
            tensors[key], checksums[key] = packed[memory][1], None
        else:  # transformers reads an offloaded float tensor again, when it writes that tensor's file
            tensors[key], checksums[key] = as_dense(tensor), tensors_checksum({key: as_dense(value)})
    return tensors, {CHECKSUMS: json.dumps(checksums)}


def _values(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        raise ValueError(
            f"{key} is sharded over ranks, and save_pretrained writes whole int8 weights. Pass it state_dict="
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), or use "
            "torch.distributed.checkpoint."
        )
    if tensor.is_meta:
        tensor = stored_value(*locate_tensor(model, key))
    check_materialized(key, tensor)
    return tensor
