"""Reading a file that ComfyUI's tools or qtensor wrote."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...io.folders import DAMAGE_HINT
from ...io.safetensors_reader import TensorFiles, are_scales
from ...kernels.blocks import MIN_SCALE
from ...ops import FLOAT_DTYPES
from ...tensors.int8.convrot import GROUP_SIZES, from_convrot, input_signs
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import cast
from . import schema
from .names import denoiser_keys, to_model_names
from .schema import key_in

_MAX_MARKER_BYTES = 2**16


class ComfyReader:
    """An open file. Opening it validates the markers, and reads no weights."""

    def __init__(self, path: Path) -> None:
        self.path, target = path, path.resolve()  # people link these files between their programs' folders
        self._files = TensorFiles(target.parent, [target.name])
        version = self._files.metadata.get(schema.VERSION_KEY, str(schema.VERSION))
        if version != str(schema.VERSION):
            raise ValueError(f"{path} has version {version!r} of its format, which is too new. Upgrade qtensor.")
        self._keys = denoiser_keys(self._files.specs)
        markers = self._read_markers()
        self._options = {layer: self._parse(layer, marker) for layer, marker in markers.items()}
        self._clamped = 0
        if not markers:
            raise ValueError(
                f"{path} has no layer in ComfyUI's int8 format. Give the folder of any other checkpoint, "
                "or load float weights with the model's own library."
            )

    def read(self, model: nn.Module) -> dict[str, Tensor]:
        """Read the state dict, with the model's names and dtypes. A file says nothing of the dtype to compute in."""
        parts = schema.WEIGHT, schema.SCALE, schema.MARKER, schema.SMOOTHING, schema.INPUT_SCALE
        quantized = {key_in(layer, part) for layer in self._options for part in parts}
        state = {name: self._read_plain(name) for name in self._keys if name not in quantized}
        state |= {key_in(layer, schema.WEIGHT): self._read_weight(layer) for layer in self._options}
        try:
            state = to_model_names(model, state)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"{self.path} does not hold this {type(model).__name__}, under diffusers' names or the original ones "
                f"({error!r}). Build the model that it was saved from, and load before adding adapters or compiling."
            ) from error
        _fit_to_model(state, model.state_dict(keep_vars=True))
        if self._clamped:
            warnings.warn(
                f"{self._clamped:,} codes of -128 in {self.path} have no place after qtensor's rotation, and were "
                "read as -127. All others are exact.",
                stacklevel=1,
            )
        return state

    def _read_markers(self) -> dict[str, Any]:
        """The marker of each quantized layer. One in a tensor overrides one in the header."""
        header = self._json(schema.HEADER_MARKERS, self._files.metadata.get(schema.HEADER_MARKERS, '{"layers": {}}'))
        if not isinstance(header.get("layers"), dict):
            raise ValueError(f"{schema.HEADER_MARKERS} in {self.path} lists no layers. {DAMAGE_HINT}")
        markers = {name: header["layers"][key] for name, key in denoiser_keys(header["layers"]).items()}
        for name, key in self._keys.items():
            layer, _, part = name.rpartition(".")
            if part == schema.MARKER:
                spec = self._files.spec(key)
                if spec.dtype != torch.uint8 or len(spec.shape) != 1 or spec.nbytes > _MAX_MARKER_BYTES:
                    raise self._files.error(key, f"is {spec}, and must be a short uint8 vector of JSON")
                markers[layer] = self._json(key, bytes(self._files.read(key).tolist()))
        return markers

    def _json(self, name: str, text: str | bytes) -> dict[str, Any]:
        try:
            return dict(**json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{name} in {self.path} is not a JSON object. {DAMAGE_HINT}") from None

    def _parse(self, layer: str, marker: Any) -> tuple[int, bool]:
        """Return a layer's group size, and whether its input stays float."""
        format = marker.get("format") if isinstance(marker, dict) else None
        if format != schema.INT8:
            raise ValueError(
                f"{layer} in {self.path} has the format {format!r}, and qtensor reads only {schema.INT8!r}. "
                "Get the model's int8 file, or quantize its float weights."
            )
        options = marker["params"] | marker if isinstance(marker.get("params"), dict) else marker
        group = options.get("convrot_groupsize", schema.DEFAULT_GROUP_SIZE) if options.get("convrot") else 1
        if type(group) is not int or group not in GROUP_SIZES:
            raise ValueError(
                f"{layer} in {self.path} has convrot_groupsize={group!r}, and qtensor reads 4, 16, 64 and 256. "
                "Quantize the model's float weights."
            )
        return group, bool(options.get("full_precision_matrix_mult"))

    def _read_plain(self, name: str) -> Tensor:
        """Refuse a part of a quantized layer, since diffusers' converters drop the names that they do not know."""
        key, (layer, _, part) = self._keys[name], name.rpartition(".")
        if layer in self._options and part != "bias":
            raise self._files.error(key, "is no part of an int8 layer that qtensor knows")
        if part == schema.SCALE or (part == schema.WEIGHT and self._files.spec(key).dtype == torch.int8):
            raise self._files.error(key, f"is of a quantized layer, which has no {schema.MARKER} to give its format")
        return self._files.read(key)

    def _read_weight(self, layer: str) -> Tensor:
        group, is_float = self._options[layer]
        names = (key_in(layer, part) for part in (schema.WEIGHT, schema.SCALE, schema.SMOOTHING))
        codes_key, scale_key, smoothing_key = (self._keys.get(name, name) for name in names)
        spec = self._files.spec(codes_key)
        if spec.dtype != torch.int8 or len(spec.shape) != 2 or not spec.nbytes or spec.shape[1] % group:
            raise self._files.error(codes_key, f"is {spec}, and must be an int8 matrix in whole groups of {group}")
        rows, width = spec.shape
        self._files.expect(scale_key, FLOAT_DTYPES, (rows, 1), (rows,), (1, 1), (1,), ())
        scale = self._files.read(scale_key).float().flatten().expand(rows)
        if not are_scales(scale[scale != 0]):
            raise self._files.error(scale_key, "has a value that is negative, inf or NaN")
        smoothing = input_signs(width, group)
        if smoothing_key in self._files.specs:
            self._files.expect(smoothing_key, FLOAT_DTYPES, (width,), (1, width))
            smoothing *= self._files.read(smoothing_key).flatten()
            if not are_scales(smoothing.abs()):
                raise self._files.error(smoothing_key, "has a value that is zero, inf or NaN")
        codes = from_convrot(self._files.view(codes_key), group)
        codes[scale == 0] = 0
        scale = scale.where(scale != 0, MIN_SCALE)
        # Rounding in bf16 takes some rows' peaks to −128. Where that has become 128, the row's sign goes to its scale.
        is_negated = codes.amax(dim=1) > 127
        codes[is_negated] *= -1
        self._clamped += int((codes[is_negated] > 127).sum())
        codes, scale = codes.clamp_(max=127).to(torch.int8), scale.where(~is_negated, -scale)
        weight = Int8Weight.from_codes(codes, scale, smoothing=smoothing, rotation=group)
        return weight.dequantize() if is_float else weight


def _fit_to_model(state: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    """Give the tensors the model's dtypes, and keep its ties where the file has the same floats under each name."""
    first_names: dict[int, str] = {}
    for name in filter(state.__contains__, own):
        state[name] = _as_dtype(name, state[name], own[name].dtype)
        first = state[first_names.setdefault(id(own[name]), name)]
        if first is not state[name] and type(first) is type(state[name]) is Tensor and first.equal(state[name]):
            state[name] = first


def _as_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a float tensor. One that is a part of a fused one gets memory of its own."""
    if not (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor
    if isinstance(tensor, Int8Weight):
        return tensor.clone().to(dtype)
    return cast(name, tensor.clone(), dtype)
