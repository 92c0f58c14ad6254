"""Refusing another scheme's codes and scales where floats are expected. A cast would take the codes for weights."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..io.safetensors_reader import TensorFiles, TensorSpec
from ..models.hf.conversions import names_in_model
from ..models.hf.model import is_pretrained

_SCALES = re.compile(
    r"(^|\.)((weight|input|activation|deq|[qkv]|kv|prob)_(scale|zero_point)\w*"
    r"|\w+_proj_(blocks|scale\w*)|weight_packed|qweight|qzeros|SCB)$"
)


class ForeignCodesError(ValueError):
    """A folder has tensors that cannot be interpreted."""


def check_no_fp8(specs: Mapping[str, TensorSpec], source: Path) -> None:
    for key, spec in specs.items():
        if spec.dtype.is_floating_point and spec.dtype.itemsize == 1:
            raise _error(key, spec, source)


def check_no_codes(model: Any, specs: Mapping[str, TensorSpec], source: Path) -> None:
    """Raise for integers in place of a float weight, and for a weight's companion that the model has no place for."""
    suspects = [
        key
        for key, spec in specs.items()
        if not spec.dtype.is_floating_point or _SCALES.search(key) or _accompanied(key, specs)
    ]
    if not suspects:
        return
    own = model.state_dict(keep_vars=True)
    names = names_in_model(model, list(specs)) if is_pretrained(model) else {key: key for key in specs if key in own}
    for key in suspects:
        is_integer = not specs[key].dtype.is_floating_point
        if key in names:
            tensor = own[names[key]]
            is_foreign = is_integer and isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
        else:
            is_codes = is_integer and key.endswith("weight")
            is_foreign = is_codes or bool(_SCALES.search(key)) or _accompanied(key, specs) in names
        if is_foreign:
            raise _error(key, specs[key], source)


def check_weight_files(model: Any, files: Sequence[str]) -> None:
    """Raise unless the files that transformers is about to load into a model hold floats. Only headers are read."""
    if files:
        check_float_specs(model, weight_file_specs(files), Path(files[0]).parent)


def check_float_specs(model: Any, specs: Mapping[str, TensorSpec], source: Path) -> None:
    check_no_fp8(specs, source)
    check_no_codes(model, specs, source)


def weight_file_specs(files: Sequence[str]) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for path in map(Path, files):
        if path.suffix == ".safetensors":
            real = path.resolve()  # transformers follows links
            specs |= TensorFiles(real.parent, [real.name]).specs
        elif path.suffix == ".bin":
            state = torch.load(path, "meta", weights_only=True)
            specs |= {key: TensorSpec.of(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
    return specs


def _accompanied(key: str, specs: Mapping[str, TensorSpec]) -> str | None:
    """The weight matrix that a tensor is stored beside or under, as `X.scale` and `X.weight.absmax` are."""
    parent, _, attribute = key.rpartition(".")
    if attribute == "weight" or attribute.endswith("bias"):
        return None
    return next((name for name in (parent, f"{parent}.weight") if name in specs and len(specs[name].shape) > 1), None)


def _error(key: str, spec: TensorSpec, source: Path) -> ForeignCodesError:
    return ForeignCodesError(
        f"{key} in {source} is {spec}, and belongs to a quantization scheme that qtensor cannot interpret, or that "
        "the config does not describe. Use the model's float release, or dequantize it with the tool that wrote it."
    )
