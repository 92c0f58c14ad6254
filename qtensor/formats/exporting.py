"""`export`: a quantized model as serving engines read it."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.transformers import is_pretrained, unwrapped, write_configs
from ..io.atomic import replacing_folder
from ..io.folders import write_json
from ..io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from ..models.decoder import EMBEDDING, HEAD, Decoder, Shape, check_alike, check_servable
from ..quantization.algorithms.folding import folded_state_dict
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight
from . import ascend, compressed_tensors
from .hf_checkpoint import FLOAT, SERVED_DTYPES, cast
from .native.state_tree import check_scales, check_whole

FORMATS = (compressed_tensors.FORMAT, ascend.FORMAT)

_ATTENTION_SCALES = (".query_scale", ".key_scale", ".value_scale")
_SMALLEST_SCALE = 2.0**-24  # engines cast scales to the served dtype, and fp16 holds none smaller
_LARGEST_BIAS_STEPS = 2**30  # Ascend keeps the bias in int32, beside the sum


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = compressed_tensors.FORMAT,
    dtype: torch.dtype | None = None,
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Write a quantized transformers model for a serving engine. What the format cannot carry is refused first.

    Args:
        format: "compressed-tensors" for transformers and vLLM, or "ascend" for vllm-ascend.
        dtype: what it will be served in. By default the model's own, but bf16 in place of fp32 on Ascend.
        overwrite, max_part_size: as in `save`.
    """
    writer = Writer(model, format, dtype)
    with replacing_folder(Path(folder), overwrite=overwrite, size=writer.size) as aside:
        writer.write(aside, max_part_size)


def served_dtype(format: str, dtype: torch.dtype | None, model_dtype: torch.dtype) -> torch.dtype:
    if dtype is None:
        dtype = torch.bfloat16 if (format, model_dtype) == (ascend.FORMAT, torch.float32) else model_dtype
    if dtype not in SERVED_DTYPES.values():
        raise ValueError(f"dtype={dtype!r} cannot be served. Use torch.bfloat16, torch.float16 or torch.float32.")
    if format == ascend.FORMAT:
        ascend.check_dtype(dtype)
    return dtype


class Writer:
    """Making one checks that all can be written."""

    def __init__(self, model: Any, format: str, dtype: torch.dtype | None) -> None:
        if format not in FORMATS:
            raise ValueError(f"format={format!r} is not known. Use {' or '.join(map(repr, FORMATS))}, or qtensor.save.")
        self._model = model = unwrapped(model) if isinstance(model, nn.Module) else model
        if not is_pretrained(model):
            raise TypeError(
                f"export needs a transformers model, not a {type(model).__name__}. Merge any adapters into it, "
                "or use qtensor.save."
            )
        dtype = served_dtype(format, dtype, model.dtype)
        is_tied = getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight
        self._config = {"architectures": [type(model).__name__], "tie_word_embeddings": is_tied, "dtype": dtype}
        config = model.config.to_dict() | self._config
        check_servable(config, "The model")
        state = _served_state(model, Decoder(config, "The model"), dtype)
        self._description: dict[str, Any] | None = None
        if format == ascend.FORMAT:
            self._stem = ascend.STEM
            self._tensors, self._description = ascend.encode(state, dtype)
        else:
            self._stem = compressed_tensors.STEM
            linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
            self._tensors, self._config["quantization_config"] = compressed_tensors.encode(state, linears)
        self.size = size_of(self._tensors)

    def write(self, folder: Path, max_part_size: int) -> None:
        write_tensors(folder, self._stem, self._tensors, max_part_size)
        if self._description is not None:
            write_json(folder / ascend.DESCRIPTION, self._description)
        write_configs(self._model, folder, **self._config)


def _served_state(model: nn.Module, decoder: Decoder, dtype: torch.dtype) -> dict[str, Tensor]:
    """Folded, with the float tensors in `dtype`, and a tied head left out."""
    _check(model.state_dict(), decoder)
    state = folded_state_dict(model)
    if decoder.is_tied:
        del state[f"{HEAD}.weight"]
    for key, tensor in state.items():
        if isinstance(tensor, Int8Weight):
            state[key] = _without_tiny_scales(tensor, state.get(key.removesuffix("weight") + "bias"))
        elif not key.endswith(_ATTENTION_SCALES):
            state[key] = cast(key, tensor.dense() if isinstance(tensor, TensorSubclass) else tensor, dtype)
    return state


def _check(state: dict[str, Tensor], decoder: Decoder) -> None:
    expected: dict[str, Shape] = {f"{HEAD}.weight": (decoder.vocabulary, decoder.hidden)}
    for name, shape, has_bias, _ in (member for module in decoder.modules() for member in module.members):
        expected |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if has_bias else {})
    found = {key: tuple(tensor.shape) for key, tensor in state.items() if not key.endswith(_ATTENTION_SCALES)}
    if differences := found.items() ^ expected.items():
        raise ValueError(
            f"The model differs from its config at {min(differences)[0]}, so an engine could not rebuild it. "
            "Merge any adapters and update the config, or use qtensor.save."
        )
    for key, tensor in state.items():
        check_whole(key, tensor)
        check_scales(key, tensor)
        if isinstance(tensor, Int8Weight) and tensor.rotation > 1:
            raise ValueError(f"{key} is rotated, which engines cannot run. Quantize without rotate, or use save.")
    if not any(isinstance(tensor, Int8Weight) for tensor in state.values()):
        raise ValueError("The model has no int8 layers to export. Call qtensor.quantize_ first.")
    if isinstance(state[f"{EMBEDDING}.weight"], Int8Weight):
        raise ValueError(
            f"{EMBEDDING} is int8, since it is tied to {HEAD}, and engines keep embeddings in float. "
            "Quantize without quantize_head, or use qtensor.save."
        )
    for module in decoder.modules():
        check_alike(module, [_recipe(state[f"{member.name}.weight"]) for member in module.members])


def _recipe(weight: Tensor) -> str:
    if not isinstance(weight, Int8Weight):
        return FLOAT
    if weight.input_scale is None or weight.zero_point is None:
        return "dynamic"
    return f"static with scale {weight.input_scale.item():.9g} and zero point {weight.zero_point.item()}"


def _without_tiny_scales(weight: Int8Weight, bias: Tensor | None) -> Int8Weight:
    """A row of zeros, or nearly, has a scale that would vanish in fp16, or make the bias overflow in its steps."""
    floor = torch.full_like(weight.scale, _SMALLEST_SCALE)
    if bias is not None and weight.input_scale is not None:
        floor = floor.maximum(bias.float().abs() / (weight.input_scale * _LARGEST_BIAS_STEPS))
    if not (tiny := weight.scale < floor).any():
        return weight
    codes = weight.codes.clone()
    codes[tiny] = (codes[tiny] * (weight.scale / floor)[tiny, None]).round().to(torch.int8)
    return Int8Weight(
        weight._inner | {"codes": codes, "scale": weight.scale.maximum(floor)}, weight._format, weight.dtype
    )
