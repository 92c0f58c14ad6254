"""The result of calibration, and its file format."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import ops
from ..io.atomic import replacing
from ..io.checksums import check_manifest, tensors_checksum, with_checksum
from ..io.safetensors_reader import are_scales
from ..models.hf.loading import QUANT_METHOD
from .attention_scales import SCALE_NAMES, AttentionScales
from .layer_scales import LayerScales, StackScales

_FORMAT = "qtensor.calibration"
_VERSION = 3
_ATTENTION_NDIMS = dict(zip(SCALE_NAMES, (1, 2, 2), strict=True))


class Details(NamedTuple):
    """What calibration learned besides the scales. Version 3 of the file adds these, and scales for each expert."""

    stacks: Mapping[str, bool] = {}  # the layers that are stacked experts, and whether each is transposed
    rare_experts: Mapping[str, int] = {}
    unfolded: Sequence[str] = ()


class Int8MeasuredConfig:
    """Calibrated scales by layer name, which `quantize_` applies to any copy of the model without batches.

    Get one from `calibrate` or `load`, rather than from the constructor.

    Args:
        layers: The scales of the linear layers, by module name.
        attention: The scales of the attention layers, by module name.
        skipped: The reason that each other linear layer stays float, by module name.
        details: What the report says of experts and of folding.
    """

    quant_method = QUANT_METHOD  # as on the other configs

    def __init__(
        self,
        layers: dict[str, LayerScales],
        attention: dict[str, AttentionScales],
        skipped: dict[str, str],
        details: Details | None = None,
    ) -> None:
        self._details = details or Details()
        self._layers, self._attention, self._skipped = layers, attention, skipped

    @property
    def fqn_to_config(self) -> dict[str, Any]:
        """The config of each module by name, as `torchao.quantize_` reads it."""
        configs: dict[str, Any] = {name: own for name, own in self._layers.items() if name not in self._details.stacks}
        for name, transposed in self._details.stacks.items():
            module, _, attribute = name.rpartition(".")
            configs.setdefault(module, StackScales({})).by_attribute[attribute] = self._layers[name], transposed
        return configs | self._attention

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the scales to one safetensors file, atomically.

        Args:
            path: The file to create or replace.
        """
        tensors, description = self._stored()
        with replacing(Path(path)) as staged:
            safetensors.torch.save_file(tensors, staged, {_FORMAT: description})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the scales that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The config.
        """
        try:
            with safetensors.safe_open(os.fspath(path), "pt") as file:
                description = (file.metadata() or {}).get(_FORMAT)
                if description is None:
                    raise ValueError("it is a safetensors file of another kind")
                loaded = rebuild({key: file.get_tensor(key) for key in file.keys()}, description)  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path} cannot be read as measured scales: {str(error).rstrip('.')}. Run calibrate again."
            ) from error
        return cls(loaded._layers, loaded._attention, loaded._skipped, loaded._details)

    def _stored(self) -> tuple[dict[str, Tensor], str]:
        """The tensors and the JSON description. Scales that layers share are stored once."""
        tensors, inputs = {}, []
        numbers = {scales: number for number, scales in enumerate(dict.fromkeys(self._layers.values()))}
        for scales, number in numbers.items():
            inputs.append({field: getattr(scales, field) for field in ("rotation", "input_scale", "zero_point")})
            if scales.smoothing is not None:
                tensors[f"inputs.{number}.smoothing"] = scales.smoothing.clone()
        for name, attention in self._attention.items():
            tensors |= {f"attention.{name}.{field}": scale.clone() for field, scale in vars(attention).items()}
        layers = {name: numbers[scales] for name, scales in self._layers.items()}
        names = {"layers": layers, "attention": list(self._attention), "skipped": self._skipped}
        details = {key: value for key, value in self._details._asdict().items() if value}
        version = _VERSION if details else 2  # the oldest that holds it all
        fields = {"version": version, "tensors": tensors_checksum(tensors), "inputs": inputs} | names | details
        return tensors, json.dumps(with_checksum(fields))

    def __reduce__(self) -> Any:
        return rebuild, self._stored()

    def __repr__(self) -> str:
        return f"Int8MeasuredConfig({len(self._layers)} layers, {len(self._attention)} attention layers)"


def rebuild(tensors: dict[str, Tensor], description: str) -> Int8MeasuredConfig:
    """Decode a stored config. Pickles name this function, so its path and arguments are a stored format."""
    fields = json.loads(description)
    check_manifest(fields, _VERSION, "its description", hint="Copy the file again.")
    if fields["version"] > 1 and fields["tensors"] != tensors_checksum(tensors):
        raise ValueError("its tensors do not match their checksum")

    def positive(key: str, ndim: int, *, or_negative: bool = False) -> Tensor:
        tensor = tensors[key]
        if (tensor.ndim, tensor.dtype) != (ndim, torch.float32) or not are_scales(
            tensor.abs() if or_negative else tensor
        ):
            raise ValueError(f"{key} is not a {ndim}-D fp32 tensor of finite positive values")
        return tensor

    inputs = {}
    for number, stored in enumerate(fields["inputs"]):
        key = f"inputs.{number}.smoothing"
        ndim = 2 if fields["version"] > 2 and key in tensors and tensors[key].ndim == 2 else 1
        smoothing = positive(key, ndim, or_negative=stored["rotation"] > 1) if key in tensors else None
        inputs[number] = scales = LayerScales(smoothing, **stored)
        ops.check_rotation(scales.rotation)
        scale, zero_point = stored["input_scale"], stored["zero_point"]
        if scale is None:
            continue
        pairs = list(zip(scale, zero_point, strict=True)) if ndim == 2 else [(scale, zero_point)]
        is_whole = ndim == 1 or len(pairs) == len(tensors[key])
        if not (is_whole and all(0 < step < math.inf and zero in range(-128, 128) for step, zero in pairs)):
            raise ValueError(f"input {number} has the scale {scale} and the zero point {zero_point}")
    attention = {}
    for name in fields["attention"]:
        stored = {field: positive(f"attention.{name}.{field}", ndim) for field, ndim in _ATTENTION_NDIMS.items()}
        attention[name] = AttentionScales(**stored)
    layers = {name: inputs[number] for name, number in fields["layers"].items()}
    details = Details(**{key: fields[key] for key in Details._fields if key in fields})
    return Int8MeasuredConfig(layers, attention, dict(fields["skipped"]), details)


torch.serialization.add_safe_globals([rebuild])
