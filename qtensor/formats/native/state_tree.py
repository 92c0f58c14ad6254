"""Encoding a state dict as plain tensors and a JSON tree, and decoding it."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ...io.safetensors_reader import TensorFiles
from ...tensors import pickling
from ...tensors.base import as_dense
from ...tensors.int8.weight import Int8Weight
from ...tensors.quantized import QuantizedTensor
from ..weights import check_dense, check_materialized, check_scales, memory_of, read_packed


class StateEncoder:
    """Encodes values as JSON trees, and collects their tensors in `tensors`. Tied tensors are stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[Hashable, str] = {}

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
        if isinstance(tensor, Int8Weight):
            return {"packed": self._store(tensor, path)}
        if isinstance(tensor, QuantizedTensor) and tensor._view is not None:
            tensor = tensor.clone()
        if not isinstance(tensor, QuantizedTensor):
            return {"tensor": self._store(as_dense(tensor), path)}
        fields = tensor._stored_fields()
        inner = {name: field for name, field in fields.items() if isinstance(field, Tensor)}
        return {
            "quantized": tensor._kind,
            "version": tensor._stored_version,
            "tensors": {name: self._store(field, f"{path}.{name}") for name, field in inner.items()},
            "settings": {name: field for name, field in fields.items() if name not in inner},
        }

    def _store(self, tensor: Tensor, key: str) -> str:
        check_dense(key, tensor)
        memory = memory_of(tensor)
        if memory not in self._keys:
            while key in self.tensors:  # {"a.b": x} and {"a": {"b": y}} have one path
                key += "_"
            self._keys[memory] = key
            self.tensors[key] = tensor
        return self._keys[memory]


class StateDecoder:
    """Decodes `StateEncoder`'s trees. Tied tensors become one object again."""

    def __init__(self, files: TensorFiles, *, copy: bool = True) -> None:
        self._files, self._copy = files, copy
        self._read = files.read if copy else files.view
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
            case {"tensor": _} | {"packed": _} | {"quantized": _}:
                identity = repr(node)
                if identity not in self._tensors:
                    self._tensors[identity] = self._rebuild(node)
                return self._tensors[identity]
        raise TypeError(f"an unknown entry, {str(node)[:80]}")

    def _rebuild(self, node: dict[str, Any]) -> Tensor:
        if "tensor" in node:
            return self._read(node["tensor"])
        if "packed" in node:
            weight = read_packed(self._files.view(node["packed"]), f"{node['packed']} in {self._files.folder}")
            return weight.clone() if self._copy else weight
        inner = {name: self._read(key) for name, key in node["tensors"].items()}
        name = f"{node['tensors']['codes'].removesuffix('.codes')} in {self._files.folder}"
        try:
            tensor = pickling.rebuild(node["quantized"], node["version"], node["settings"] | inner)
        except ValueError as error:
            raise ValueError(f"{name} cannot be read. {error}") from None
        check_scales(name, tensor)
        return tensor
