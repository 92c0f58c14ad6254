"""`export`, which writes a quantized model in a serving engine's format."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..attention.scales import SCALE_NAMES, SMALLEST_SCALE
from ..integrations.transformers import is_pretrained, write_configs
from ..io.atomic import write_folder
from ..io.folders import write_json
from ..io.safetensors_writer import MAX_PART_SIZE, size_of, write_tensors
from ..models.config_view import DecoderSpec
from ..models.module_view import has_tied_head, unwrap
from ..quantization.algorithms.folding import folded_state_dict, with_inner
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight
from .ascend import schema as ascend
from .ascend.writer import encode as encode_ascend
from .compressed_tensors import schema as compressed_tensors
from .compressed_tensors.writer import encode as encode_compressed_tensors
from .hf_checkpoint import FLOAT, SERVED_DTYPES, cast
from .native.state_tree import check_materialized, check_scales

FORMATS = (compressed_tensors.FORMAT, ascend.FORMAT)

_ATTENTION_SCALES = tuple(f".{name}" for name in SCALE_NAMES)
_LARGEST_BIAS_STEPS = 2**30  # Ascend adds the bias to the int32 accumulator


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str = compressed_tensors.FORMAT,
    dtype: torch.dtype | None = None,
    *,
    overwrite: bool = False,
    max_part_size: int = MAX_PART_SIZE,
) -> None:
    """Export a quantized model for a serving engine, atomically. The model is not changed.

    Anything that the format cannot represent raises an error before a file is written.

    Args:
        model: A quantized transformers model of the Llama, Mistral, Qwen2 or Qwen3 family.
        folder: The folder to create.
        format: `"compressed-tensors"` for transformers and vLLM, or `"ascend"` for vllm-ascend.
        dtype: The dtype that the engine will serve in. Defaults to the model's, but to bf16 for fp32 on Ascend.
        overwrite: Whether to replace a folder that is not empty, with all that is in it.
        max_part_size: The most bytes in one file, unless a single tensor is larger.
    """
    writer = ExportWriter(model, format, dtype)
    write_folder(
        Path(folder), lambda staged: writer.write(staged, max_part_size), overwrite=overwrite, size=writer.size
    )


def served_dtype(format: str, dtype: torch.dtype | None, model_dtype: torch.dtype) -> torch.dtype:
    """Validate the requested dtype, or choose the format's default."""
    if dtype is None:
        dtype = torch.bfloat16 if (format, model_dtype) == (ascend.FORMAT, torch.float32) else model_dtype
    if dtype not in SERVED_DTYPES.values():
        raise ValueError(f"dtype={dtype!r} cannot be served. Use torch.bfloat16, torch.float16 or torch.float32.")
    if format == ascend.FORMAT:
        ascend.check_dtype(dtype)
    return dtype


class ExportWriter:
    """Writes a serving format. The constructor validates the model, and sets `size` to its bytes."""

    def __init__(self, model: Any, format: str, dtype: torch.dtype | None) -> None:
        if format not in FORMATS:
            raise ValueError(f"format={format!r} is not known. Use {' or '.join(map(repr, FORMATS))}, or qtensor.save.")
        self._model = model = unwrap(model) if isinstance(model, nn.Module) else model
        if not is_pretrained(model):
            raise TypeError(
                f"export needs a transformers model, not a {type(model).__name__}. Merge any adapters into it, "
                "or use qtensor.save."
            )
        self._config: dict[str, Any] = {"architectures": [type(model).__name__]}
        config = model.config.to_dict() | self._config
        DecoderSpec(config, "The model").check_servable()  # other models may have no token embedding to ask about
        dtype = served_dtype(format, dtype, model.dtype)
        self._config |= {"tie_word_embeddings": has_tied_head(model), "dtype": dtype}
        decoder = DecoderSpec(config | self._config, "The model")
        state, head = _served_state(model, decoder, dtype), decoder.family.head
        self._description: dict[str, Any] | None = None
        if format == ascend.FORMAT:
            self._stem = ascend.STEM
            self._tensors, self._description = encode_ascend(state, head, dtype)
        else:
            self._stem = compressed_tensors.STEM
            linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
            self._tensors, self._config["quantization_config"] = encode_compressed_tensors(state, head, linears)
        self.size = size_of(self._tensors)

    def write(self, folder: Path, max_part_size: int) -> None:
        write_tensors(folder, self._stem, self._tensors, max_part_size)
        if self._description is not None:
            write_json(folder / ascend.DESCRIPTION, self._description)
        write_configs(self._model, folder, **self._config)


def _served_state(model: nn.Module, decoder: DecoderSpec, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the folded state dict, with float tensors in `dtype` and without a tied head."""
    _check_exportable(model.state_dict(), decoder)
    state = folded_state_dict(model)
    if decoder.is_tied:
        del state[f"{decoder.family.head}.weight"]
    for key, tensor in state.items():
        if isinstance(tensor, Int8Weight):
            state[key] = _without_tiny_scales(tensor, state.get(key.removesuffix("weight") + "bias"))
        elif not key.endswith(_ATTENTION_SCALES):
            state[key] = cast(key, tensor.dense() if isinstance(tensor, TensorSubclass) else tensor, dtype)
    return state


def _check_exportable(state: dict[str, Tensor], decoder: DecoderSpec) -> None:
    """Raise unless an engine could rebuild this model from its config, and run it."""
    embedding, head = decoder.family.embedding, decoder.family.head
    expected: dict[str, tuple[int, ...]] = {f"{head}.weight": (decoder.sizes["vocabulary"], decoder.sizes["hidden"])}
    for name, shape, _, has_bias in decoder.layers():
        expected |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if has_bias else {})
    found = {key: tuple(tensor.shape) for key, tensor in state.items() if not key.endswith(_ATTENTION_SCALES)}
    if differences := found.items() ^ expected.items():
        raise ValueError(
            f"The model differs from its config at {min(differences)[0]}, so an engine could not rebuild it. "
            "Merge any adapters and update the config, or use qtensor.save."
        )
    for key, tensor in state.items():
        check_materialized(key, tensor)
        check_scales(key, tensor)
        if isinstance(tensor, Int8Weight) and tensor.rotation > 1:
            raise ValueError(f"{key} is rotated, which engines cannot run. Quantize without rotate, or use save.")
    if not any(isinstance(tensor, Int8Weight) for tensor in state.values()):
        raise ValueError("The model has no int8 layers to export. Call qtensor.quantize_ first.")
    if isinstance(state[f"{embedding}.weight"], Int8Weight):
        raise ValueError(
            f"{embedding} is int8, since it is tied to {head}, and engines keep embeddings in float. "
            "Quantize without quantize_head, or use qtensor.save."
        )
    for module in decoder.modules():
        module.check_same_scheme([_scheme(state[f"{layer.name}.weight"]) for layer in module.layers])


def _scheme(weight: Tensor) -> str:
    if not isinstance(weight, Int8Weight):
        return FLOAT
    if weight.input_scale is None or weight.zero_point is None:
        return "dynamic"
    return f"static with scale {weight.input_scale.item():.9g} and zero point {weight.zero_point.item()}"


def _without_tiny_scales(weight: Int8Weight, bias: Tensor | None) -> Int8Weight:
    """Raise the scales of nearly zero rows, which would underflow in fp16 or make the int32 bias overflow."""
    floor = torch.full_like(weight.scale, SMALLEST_SCALE)
    if bias is not None and weight.input_scale is not None:
        floor = floor.maximum(bias.float().abs() / (weight.input_scale * _LARGEST_BIAS_STEPS))
    if not (tiny := weight.scale < floor).any():
        return weight
    codes = weight.codes.clone()
    codes[tiny] = (codes[tiny] * (weight.scale / floor)[tiny, None]).round().to(torch.int8)
    return with_inner(weight, codes=codes, scale=weight.scale.maximum(floor))
