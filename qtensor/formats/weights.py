"""Validating the tensors of qtensor's own format, and writing them to safetensors files."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..io.checksums import FileRecords
from ..io.folders import DAMAGE_HINT
from ..io.safetensors_reader import TensorSpec, are_scales
from ..io.safetensors_writer import write_parts
from ..tensors.base import TensorSubclass, as_dense
from ..tensors.int8.packed import pack_weight, packed_spec, unpack_weight
from ..tensors.int8.weight import Int8Weight
from ..tensors.quantized import QuantizedTensor

OWN_FORMAT = "qtensor"
VERSION = 3  # one series, for transformers models and for all else


def stored_specs(tensors: Mapping[str, Tensor]) -> dict[str, TensorSpec]:
    """The dtype and shape that each tensor has in a file."""
    return {
        key: packed_spec(tensor) if isinstance(tensor, Int8Weight) else TensorSpec.of(tensor)
        for key, tensor in tensors.items()
    }


def write_weights(
    folder: Path,
    stem: str,
    tensors: Mapping[str, Tensor],
    max_part_size: int,
    read_offloaded: Callable[[str], Tensor] | None = None,
) -> FileRecords:
    """Write tensors, with each int8 weight packed. Only one is copied at a time."""

    def stored(key: str) -> Tensor:
        tensor = read_offloaded(key) if read_offloaded and tensors[key].is_meta else tensors[key]
        return pack_weight(tensor) if isinstance(tensor, Int8Weight) else as_dense(tensor)

    return write_parts(folder, stem, stored_specs(tensors), stored, max_part_size)


def read_packed(data: Tensor, name: str) -> Int8Weight:
    """Return the validated weight in a packed tensor, as a view of it."""
    weight = unpack_weight(data, name)
    check_scales(name, weight)
    return weight


def memory_of(tensor: Tensor) -> Hashable:
    """A key that tied tensors share. It is unique only while the tensor is alive."""
    if isinstance(tensor, Int8Weight):
        return tensor.dtype, tensor._format, tensor._geometry, *map(memory_of, tensor._inner.values())
    if type(tensor.detach()) is not Tensor or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def check_materialized(name: str, tensor: Tensor) -> None:
    """Raise unless this rank holds all of the tensor's values."""
    if isinstance(tensor, DTensor):
        raise ValueError(
            f"{name} is sharded over ranks, and this format holds full tensors. Use torch.distributed.checkpoint, or "
            "give save_pretrained the state_dict= that get_model_state_dict returns with full_state_dict=True."
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to write. Load the weights first.")


def check_dense(name: str, tensor: Tensor) -> None:
    """Raise for a sparse tensor, or a subclass of another library."""
    is_foreign = hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, TensorSubclass)
    if is_foreign or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"{name} is neither a dense tensor nor one of qtensor's. Convert it, or use torch.save.")


def check_scales(name: str, tensor: Tensor) -> None:
    """Raise if a quantized tensor has an invalid scale or zero point."""
    if isinstance(tensor, Int8Weight):
        signed = (each.abs() if tensor.rotation > 1 else each for each in (tensor.scale, tensor.smoothing))  # ConvRot
        scales = [*signed, tensor.input_scale]
        if tensor.zero_point is not None and ((tensor.zero_point < -128) | (tensor.zero_point > 127)).any():
            raise ValueError(f"{name} has a zero point that is not an int8. {DAMAGE_HINT}")
    else:
        scales = [tensor.scale] if isinstance(tensor, QuantizedTensor) else []  # type: ignore[attr-defined]
    if not all(are_scales(scale) for scale in scales if scale is not None):
        raise ValueError(f"{name} has a scale that is zero, negative, inf or NaN. {DAMAGE_HINT}")
