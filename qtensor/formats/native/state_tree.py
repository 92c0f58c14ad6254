"""Encoding a state dict as plain tensors and a JSON tree, and decoding it. docs/formats.md describes the tree."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...io.folders import DAMAGE_HINT
from ...io.safetensors_reader import TensorFiles, are_scales
from ...tensors import pickling
from ...tensors.base import TensorSubclass
from ...tensors.int8.weight import Int8Weight
from ...tensors.quantized import QuantizedTensor


class StateEncoder:
    """Encodes values as JSON trees, and collects their tensors in `tensors`. Tied tensors are stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str = "") -> Any:
        prefix = f"{path}." if path else ""
        if isinstance(value, Tensor):
            return self._encode_tensor(value, path)
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value):
                return {"dict": {key: self.encode(item, prefix + key) for key, item in value.items()}}
            return {"pairs": [[self.encode(key), self.encode(item, f"{prefix}{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{prefix}{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(
            f"{path} is a {type(value).__name__}, which cannot be saved without a pickle. "
            "Keep it as tensors, numbers, strings, lists and dicts, or use torch.save."
        )

    def _encode_tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        check_materialized(path, tensor)
        tensor = tensor.detach()
        if isinstance(tensor, QuantizedTensor) and tensor._view is not None:
            tensor = tensor.clone()
        if not isinstance(tensor, QuantizedTensor):
            return {"tensor": self._store(tensor.dense() if isinstance(tensor, TensorSubclass) else tensor, path)}
        fields = tensor._stored_fields()
        inner = {name: field for name, field in fields.items() if isinstance(field, Tensor)}
        return {
            "quantized": tensor._kind,
            "version": tensor._stored_version,
            "tensors": {name: self._store(field, f"{path}.{name}") for name, field in inner.items()},
            "settings": {name: field for name, field in fields.items() if name not in inner},
        }

    def _store(self, tensor: Tensor, key: str) -> str:
        if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"{key} is neither a dense tensor nor one of qtensor's. Convert it, or use torch.save.")
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in self._keys or not tensor.numel():
            while key in self.tensors:  # {"a.b": x} and {"a": {"b": y}} have one path
                key += "_"
            self._keys[memory], self.tensors[key] = key, tensor
        return self._keys[memory]


class StateDecoder:
    """Decodes `StateEncoder`'s trees. Tied tensors become one object again."""

    def __init__(self, files: TensorFiles, *, copy: bool = True) -> None:
        self._files, self._read = files, files.read if copy else files.view
        self._tensors: dict[str, Tensor] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case None | str() | int() | float():
                return node
            case list():
                return [self.decode(item) for item in node]
            case {"tuple": list(items)}:
                return tuple(self.decode(items))
            case {"dict": dict(items)}:
                return {key: self.decode(item) for key, item in items.items()}
            case {"pairs": list(pairs)}:
                return {self.decode(pair[0]): self.decode(pair[1]) for pair in pairs}
            case {"float": "inf" | "-inf" | "nan" as name}:
                return float(name)
            case {"tensor": _} | {"quantized": _}:
                if (identity := repr(node)) not in self._tensors:
                    self._tensors[identity] = self._read(node["tensor"]) if "tensor" in node else self._rebuild(node)
                return self._tensors[identity]
        raise TypeError(f"an unknown entry, {str(node)[:80]}")

    def _rebuild(self, node: dict[str, Any]) -> Tensor:
        inner = {name: self._read(key) for name, key in node["tensors"].items()}
        name = f"{node['tensors']['codes'].removesuffix('.codes')} in {self._files.folder}"
        try:
            tensor = pickling.rebuild(node["quantized"], node["version"], node["settings"] | inner)
        except ValueError as error:
            raise ValueError(f"{name} cannot be read. {error}") from None
        check_scales(name, tensor)
        return tensor


def check_materialized(name: str, tensor: Tensor) -> None:
    """Raise unless this rank holds all of the tensor's values."""
    if isinstance(tensor, DTensor):
        raise ValueError(
            f"{name} is sharded over ranks, and this format holds full tensors. "
            "Use torch.distributed.checkpoint, or a model that is not sharded."
        )
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to write. Load the weights first.")


def check_scales(name: str, tensor: Tensor) -> None:
    """Raise if a quantized tensor has an invalid scale or zero point."""
    if isinstance(tensor, Int8Weight):
        scales = [tensor.scale, tensor.smoothing, tensor.input_scale]
        if tensor.zero_point is not None and ((tensor.zero_point < -128) | (tensor.zero_point > 127)).any():
            raise ValueError(f"{name} has a zero point that is not an int8. {DAMAGE_HINT}")
    else:
        scales = [tensor.scale] if isinstance(tensor, QuantizedTensor) else []  # type: ignore[attr-defined]
    if not all(are_scales(scale) for scale in scales if scale is not None):
        raise ValueError(f"{name} has a scale that is zero, negative, inf or NaN. {DAMAGE_HINT}")
