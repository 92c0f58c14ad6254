"""The result of calibration, and its file."""

import json
import math
import os
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import ops
from ..attention.scales import AttentionScales
from ..integrations.torchao import TorchaoConfig
from ..io.atomic import replacing
from .layer_scales import LayerScales

_FORMAT, _VERSION = "qtensor.calibration", 1
_ATTENTION_FIELDS = {"query_scale": 1, "key_scale": 2, "value_scale": 2}  # with their numbers of dimensions


class Int8MeasuredConfig(TorchaoConfig):
    """Scales by layer name, from `calibrate`. `quantize_` applies it to any copy of the model, with no batches."""

    _torchao_base = "FqnToConfig"

    def __init__(
        self, layers: dict[str, LayerScales], attention: dict[str, AttentionScales], skipped: dict[str, str]
    ) -> None:
        self._layers, self._attention, self._skipped = layers, attention, skipped

    @property
    def fqn_to_config(self) -> dict[str, Any]:
        """What `torchao.quantize_` reads."""
        return self._layers | self._attention

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file."""
        tensors, description = self._stored()
        with replacing(Path(path)) as aside:
            safetensors.torch.save_file(tensors, aside, {_FORMAT: description})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with safetensors.safe_open(os.fspath(path), "pt") as file:
                if (description := (file.metadata() or {}).get(_FORMAT)) is None:
                    raise ValueError("it is a safetensors file of another kind")
                return cls._from_stored({key: file.get_tensor(key) for key in file.keys()}, description)  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as measured scales: {error}. Run calibrate again.") from error

    def _stored(self) -> tuple[dict[str, Tensor], str]:
        tensors, numbers = {}, {}
        inputs: list[dict[str, Any]] = []
        for scales in dict.fromkeys(self._layers.values()):
            numbers[scales] = len(inputs)
            if scales.smoothing is not None:
                tensors[f"inputs.{len(inputs)}.smoothing"] = scales.smoothing.clone()
            inputs.append(
                {"rotation": scales.rotation, "input_scale": scales.input_scale, "zero_point": scales.zero_point}
            )
        for name, attention in self._attention.items():
            tensors |= {f"attention.{name}.{field}": scale.clone() for field, scale in vars(attention).items()}
        layers = {name: numbers[scales] for name, scales in self._layers.items()}
        names = {"layers": layers, "attention": list(self._attention), "skipped": self._skipped}
        return tensors, json.dumps({"version": _VERSION, "inputs": inputs} | names)

    @classmethod
    def _from_stored(cls, tensors: dict[str, Tensor], description: str) -> Self:
        fields = json.loads(description)
        if fields["version"] != _VERSION:
            raise ValueError(f"its format version is {fields['version']!r}, and this qtensor reads up to {_VERSION}")

        def positive(key: str, ndim: int) -> Tensor:
            tensor = tensors[key]
            if (tensor.ndim, tensor.dtype) != (ndim, torch.float32) or not ((tensor > 0) & tensor.isfinite()).all():
                raise ValueError(f"{key} is not a {ndim}-D fp32 tensor of finite positive values")
            return tensor

        inputs = {}
        for number, stored in enumerate(fields["inputs"]):
            key = f"inputs.{number}.smoothing"
            inputs[number] = scales = LayerScales(positive(key, 1) if key in tensors else None, **stored)
            ops.check_rotation(scales.rotation)
            if scales.input_scale is not None and not (
                0 < scales.input_scale < math.inf and scales.zero_point in range(-128, 128)
            ):
                raise ValueError(
                    f"input {number} has the scale {scales.input_scale} and the zero point {scales.zero_point}"
                )
        attention = {
            name: AttentionScales(
                *(positive(f"attention.{name}.{field}", ndim) for field, ndim in _ATTENTION_FIELDS.items())
            )
            for name in fields["attention"]
        }
        return cls(
            {name: inputs[number] for name, number in fields["layers"].items()}, attention, dict(fields["skipped"])
        )

    def __reduce__(self) -> Any:
        return rebuild, self._stored()

    def __repr__(self) -> str:
        return f"Int8MeasuredConfig({len(self._layers)} layers, {len(self._attention)} attention layers)"


def rebuild(tensors: dict[str, Tensor], description: str) -> Int8MeasuredConfig:
    """Pickles name this function, so its path and arguments are a stored format."""
    return Int8MeasuredConfig._from_stored(tensors, description)


torch.serialization.add_safe_globals([rebuild])
